"""What a checkpoint contains, how it is saved, and how it is checked when it is loaded. Nothing here runs a loader.

`state_dict()` builds a `Checkpoint` and encodes it. `load_state_dict()` decodes the state and validates it against the
loader. If the number of ranks has changed, the rest of the epoch is divided among the new ranks (*resharded*).
Start with `records.py` and `worker_state.py`.

The contents:
    records.py           `Checkpoint`, and the immutable records inside it
    worker_state.py      one worker's last saved dataset state and the batches since, and how each batch updates them
    check_batches.py     delivered batches that a resume makes again, to check that it is exact
    shards.py            what a worker has left of a `ShardedStream`'s epoch

Saving and loading:
    codec.py             `encode` and `decode`: the outer dict, with its version and its checksum
    format.py            how each field of each record is saved. A new field needs one line there.
    schema.py            the field types that `format.py` is written in
    values.py            users' own states, in a form that `torch.load(weights_only=True)` accepts
    migrate/             reads the formats of earlier releases
    validation.py        whether a state fits a loader, and which rank's checkpoint to take from it
    changes.py           the changes to the data that a load accepts and reports, such as appended shards
    resharding.py        makes a checkpoint for another world size or batch size
    sharing.py           the arithmetic of splitting an order, or a `Partitioned` stream, among ranks

Tools that the rest of the package uses too:
    frozen.py            a user's state as an immutable pickle, and the difference between two pickles
    equality.py          exact equality of users' values
    fingerprint.py       a cheap checksum of a batch or a shard
    generators.py        random generators as bytes, and derived seeds
    generator_memory.py  fast access to the memory of those generators
    cuda_generator.py    the GPU's global generator
"""
