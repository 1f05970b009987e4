"""The immutable records that hold a loader's state. A running loader uses them too, and `format.py` saves them.

    Checkpoint                one rank's loader
        Signature             what must match for the checkpoint to be loaded
        EpochState            the epoch, as of its last delivered batch
            EpochConfig       what was fixed when the epoch began
            SamplerState      how far the sampler has got, for a map-style dataset
            WorkerState ...   one for each worker: see `worker_state.py`
        RngState              the random generators of the main process

Say a shuffled loader with `batch_size=2` has delivered three batches and prefetched two more. Its `EpochState` has
`batches=3` and `samples=6`. A *position* counts the samples in this rank's order for the epoch, so a resume begins with
the sample at position 6: prefetched batches count as not delivered, and are made again.

A *part* is an object with `state_dict()` or `set_epoch()` inside a dataset or a sampler, such as a transform.
A *private* generator is a random generator that a dataset or a sampler holds. Both are named by their attribute paths.
A *fingerprint* is a checksum of data, such as a batch. To *reshard* is to divide a saved epoch among other ranks.
No dict in a record is ever changed in place, so the shared `{}` defaults are safe.
"""

# ruff: noqa: RUF012

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from ..ranks import Rank
from .batch_sizes import Resizes
from .check_batches import CheckBatches
from .frozen import Frozen
from .generators import States, derive_seed, initial_seed_of
from .worker_state import WorkerState

DatasetKind = Literal["map-style", "iterable"]
OrderKind = Literal[
    "none", "sequential", "shuffled", "sampled", "sampler", "batch_sampler", "sharded", "sharded_batches"
]

ShardOrders = tuple[tuple[int, ...], ...]  # For each of a stream's lists of shards, the shards' fingerprints in order.

# `new_record(SamplerState, fields)` builds a named tuple from a tuple of all its fields, in order. It is twice as fast
# as calling the class, which matters for records that are made for every batch.
new_record = tuple.__new__


class Signature(NamedTuple):
    """The facts about a loader that are compared with a checkpoint's before the checkpoint is loaded."""

    kind: DatasetKind = "iterable"
    length: int | None = None  # `len(dataset)`, if the dataset has one
    order: OrderKind = "none"  # how the samples are ordered; "none" for an iterable dataset, except a ShardedStream
    order_length: int | None = None  # samples in an epoch over all ranks, or a ShardedStream's number of shards
    order_seed: int | None = None  # the seed of the sampler or of the ShardedStream
    # True if the ranks split one global order (a distributed sampler or a ShardedStream). The state can then be loaded
    # on another number of ranks.
    distributed: bool = False
    seed: int | None = None  # the loader's `seed=`
    rank: int = 0
    world_size: int = 1
    shards: int | None = None  # a checksum of a ShardedStream's shards
    buffer_size: int = 0  # the size of a ShardedStream's shuffle buffer
    shard_names: int = 0  # like `shards`, but ignoring the directory that all their paths share; 0 if unknown
    partitions: int = 0  # how many copies a Partitioned stream has over all ranks, or 0 for other data
    unpadded: bool = False  # The sampler has `pad=False`, so some ranks may get one item fewer than others.

    @property
    def ranks(self) -> Rank:
        return Rank(self.rank, self.world_size)

    def on(self, ranks: Rank) -> Signature:
        """Return a copy with another rank and world size."""
        return self._replace(rank=ranks.rank, world_size=ranks.world_size)


class Remaining(NamedTuple):
    """The part of an epoch's sample order that the ranks split: the offsets in `holes`, then all from `start` on.

    Normally that is the whole order. After a resume on another number of ranks, it is what the old ranks had not yet
    delivered. If some old ranks were behind the others, `holes` lists their undelivered offsets below `start`.
    """

    start: int = 0
    holes: tuple[int, ...] = ()


class PullAgain(NamedTuple):
    """What a resume needs to make a sampler yield again the indices of batches that were prefetched but not delivered.

    It is saved in place of those indices when they are instances of the user's own classes.
    """

    worker: WorkerState  # the sampler's state before it yielded the first undelivered index
    pulled: int  # how many samples' indices had been taken from the sampler at that point
    draws: tuple[States, ...]  # the random generators' states before each request for indices from that point on
    # A checksum of the undelivered indices, to verify that the sampler yields the same ones again. None if the state
    # is another rank's, whose indices were others.
    fingerprint: int | None


class SamplerState(NamedTuple):
    """How far an epoch of a map-style dataset has got through its order.

    A position counts samples in this rank's order for the epoch, from 0. Every position below `pulled` has been
    delivered to the training loop, unless it is listed in `undelivered`.
    """

    pulled: int = 0  # how many positions have been taken from the order, including prefetched ones
    undelivered: tuple[int, ...] = ()

    # For torch's samplers and ours, whose order the loader computes itself:
    generator: bytes | None = None  # the state of the torch generator that the order was drawn from
    fingerprint: int | None = None  # a checksum of the order, which shows whether a resume has rebuilt the same one
    # torch's RandomSampler draws once more when it is read past its end. The result is unused, but the draw advances
    # the generator, so the loader makes it too. True once the loader has done so.
    overrun: bool = False
    # What a distributed sampler's ranks share out between them. That is the epoch's whole order, except after a resume
    # on another number of ranks, when it is the samples that the old ranks had not delivered.
    remaining: Remaining = Remaining()
    # True in a state converted from torchdata, which shuffles with `generator` itself, not with a seed drawn from it.
    shuffled_directly: bool = False
    length: int = 0  # the length of a ShardedSampler's global order, which is known only once the order is built

    # For any other sampler, which has to be iterated:
    worker: WorkerState | None = None  # the sampler's last snapshot, and how many reads a resume repeats from it
    pull_size: int | None = None  # how many items are taken from the sampler in one read
    undelivered_indices: Any = None  # what the sampler yielded at the `undelivered` positions
    pull_again: PullAgain | None = None  # saved instead of `undelivered_indices` if those are the user's own objects
    check_batches: CheckBatches | None = None  # indices that it gave earlier, which a resume asks for again
    signals: tuple[int, ...] = ()  # what the sampler had queued for its latest batches; see `StateAdapter.read_signals`
    # The sampler's state before it yielded the undelivered indices. It is not saved, but used to build `pull_again`.
    origin: Any = None


class EpochConfig(NamedTuple):
    """The settings that are fixed when an epoch starts."""

    epoch: int = -1
    # How many workers the epoch has. A resume with a lower `num_workers` may keep them all, several in one process.
    num_workers: int = 0
    persistent: bool = False
    batch_size: int | None = None  # the size that the loader was built with; see `resizes`
    base_seed: int = 0  # as in torch, where each worker is seeded with `base_seed + id`
    shared_seed: int | None = None  # a seed that is the same on all ranks, which a torch DataPipe needs to shuffle
    object_epochs: dict[str, int] = {}  # the epoch set on the dataset, each sampler and each object inside them
    announce_epoch: bool = False  # Persistent workers must call `set_epoch` on their copies of the dataset.
    # The attribute paths of the objects inside the dataset on which persistent workers must call `set_epoch`.
    announced_parts: tuple[str, ...] = ()
    # The objects that `loader.set_epoch` has given the same number as in the last epoch. A persistent worker usually
    # skips `set_epoch` on an object that has the number already, but must call it on these. For example, a new dataset
    # has `epoch == 0` before `set_epoch(0)` has done its work.
    set_again: tuple[str, ...] = ()
    main_dataset_state: Frozen | None = None  # the state of the main process's dataset, which new workers copy
    main_generators: States = {}  # the random generators held by the main process's dataset when the epoch began
    shard_count: int = 0  # how many shards a ShardedStream had at the epoch's start, if it has more by now; else 0
    # Nonzero if `iter(loader)` was called again under the same epoch number. It is mixed into the seeds that come from
    # `seed=`, since the new iterator would otherwise repeat the previous one's batches.
    variant: int = 0
    # True for an epoch that was resumed from a checkpoint of format version 1 to 3. To give the saved run's batches,
    # the epoch keeps two rules of those versions: in a ShardedStream's `read`, `get_worker_info()` gives the actual
    # worker and not worker 0 of 1, and the samples of a batch that failed are lost.
    has_old_read_rules: bool = False
    resizes: Resizes = ()  # the sizes that the script has set on the batch sampler. This alone changes in mid-epoch.
    start_up_size: int = 0  # the size that the script had set before the run's first epoch, or 0 if none

    @property
    def latest_batch_size(self) -> int | None:
        """The size of the batches that are asked for from now on."""
        return self.resizes[-1].size if self.resizes else self.batch_size

    @property
    def seed_number(self) -> int:
        """The number that is hashed with the loader's `seed=` for this epoch: `epoch`, mixed with any `variant`."""
        return derive_seed(self.epoch, self.variant) if self.variant else self.epoch

    @property
    def workers_carry_over(self) -> bool:
        """Whether the next epoch uses the same dataset objects, so that their state at the end of this one matters."""
        return self.persistent or not self.num_workers


class EpochState(NamedTuple):
    """An epoch as of its last delivered batch. The loader replaces it whole, so it is never seen half changed."""

    config: EpochConfig
    sampler: SamplerState | None = None
    workers: tuple[WorkerState, ...] = ()
    turn: int = 0  # the worker whose batch is delivered next
    batches: int = 0
    samples: int = 0
    failures: int = 0  # how many samples in a row `on_error="skip"` has skipped
    finished: bool = False
    # The request (`Task`) for each prefetched batch that is not delivered yet. A save marks their samples as
    # undelivered in `sampler`, so that a resume makes those batches again.
    prefetched: tuple[Any, ...] = ()
    check_batches: tuple[CheckBatches, ...] = ()  # for each worker, the batches that a resume makes again as a check
    left_out: int = 0  # how many of `batches` were never delivered, because `on_error="skip"` dropped all their samples
    # Under `on_error="skip"`, if the sampler has to be iterated: `[indices, their offsets]` of the last delivered
    # batch, which can stand in for one that loses all its samples.
    spare: Any = None

    @property
    def delivered(self) -> int:
        """The count that the training loop sees: `batches`, without those that were left out."""
        return self.batches - self.left_out

    @property
    def is_before_first_epoch(self) -> bool:
        # `epoch` is -1 before the first epoch, but also after `set_epoch(-1)`. Only an epoch that ran has a base seed.
        return self.finished and self.config.epoch < 0 and not self.config.base_seed

    @property
    def steps_to_replay(self) -> int:
        return sum(worker.steps_to_replay for worker in self.workers)


class SeedingNotes(NamedTuple):
    """When and how the training script has seeded the global generators: "python", "numpy" and "torch".

    Without `seed=`, the sampler and the dataset draw from the loader's copy of each global generator, so that batches
    do not depend on what the model draws. When the script seeds a generator, the loader copies the new state.

    After a load, these notes let the loader tell two kinds of seeding apart. A `manual_seed(0)` at the top of the
    restarted script must be ignored, but a `manual_seed(epoch)` that the saved run would also have made must take
    effect. See `engine/rng/`.
    """

    # `torch.initial_seed()` at several moments. If a resumed script seeds with one of these numbers, it may just be
    # running its start-up code again, which must not affect the batches.
    built_seed: int | None = None  # the seed when the run's loader was built
    first_seed: int | None = None  # the seed when the run's first epoch began
    epoch_seed: int | None = None  # the seed when the latest epoch began
    seed: int = 0  # the seed when the loader last copied torch's generator

    # Checksums of the script's generators' states, by name. If a resumed script's generator has the same checksum, it
    # was seeded with the same number as in the saved run.
    checksums_at_first_epoch: dict[str, int] = {}
    checksums_at_epoch: dict[str, int] = {}  # checksums from when the latest epoch began
    checksums_at_last_batch: dict[str, int] = {}  # checksums from when the previous epoch's last batch was made

    # The generators that the script seeded before the latest epoch, or None if that epoch is the run's first.
    seeded_before_epoch: tuple[str, ...] | None = None
    # For each generator that the script has seeded in mid-epoch: how many of the latest batches in a row were preceded
    # by such seeding, capped at 2. At 2, a resume expects the script to seed before every batch.
    seeded_steps: dict[str, int] = {}

    # The global generators whose state the loader had yet to copy from the script at the save, as when the script had
    # just seeded them. The state to copy is in `just_seeded`, or failing that in `RngState.generators`.
    not_taken_over: tuple[str, ...] = ()
    just_seeded: States = {}  # the states of the generators that the script had seeded since the loader last ran

    # The generators that the sampler or the dataset has drawn from, through the loader's copies. The script's own
    # generators of these names have been moved to unrelated states, so that the model does not draw the same numbers.
    drawn: tuple[str, ...] = ()
    # The script's own generators that the sampler or the dataset drew from, instead of the loader's copies. That
    # happens on a thread that did not build the loader, where swapping in the copies would race with the model's draws.
    shared: tuple[str, ...] = ()
    # The state of a separate torch generator for shuffles and workers' base seeds. Those usually come from the
    # loader's copy of torch's generator. They get this one when that copy cannot be relied on: if the loader is read on
    # another thread while the model draws, or the copy was moved to differ from that of a zipped loader.
    order_generator: bytes | None = None

    @property
    def last_seed(self) -> int:
        """The last number that the run gave `torch.manual_seed`."""
        return initial_seed_of(self.just_seeded["torch"]) if "torch" in self.just_seeded else self.seed


class SetEpochCall(NamedTuple):
    """A call of `loader.set_epoch`."""

    epoch: int
    before: States  # the random generators that the call drew from, in their states from before the call


class RngState(NamedTuple):
    """All the random state of the main process that a resume needs."""

    # Generators' states by name: the loader's copies of the three global generators (Python's, NumPy's and torch's),
    # those passed as `generator=`, and those that the dataset or a sampler holds as attributes.
    generators: States = {}
    data: SeedingNotes | None = None  # None under `seed=`, where the script's seeding does not affect the batches
    salt: int = 0  # Mixed into base seeds, so that ranks resumed from one state draw different augmentations.
    # Whether `seed=` also seeds the generators that a dataset or a sampler holds. False for a run that began under
    # version 1 of the checkpoint format, which did not seed them.
    seeds_private: bool = True

    # A user's `set_epoch` may draw random numbers. If it is called again after a load, it must draw the same ones.
    has_set_epoch: bool = False  # `loader.set_epoch` has been called, as `epochs()` and `cycle()` do.
    set_epoch_number: int = 0  # the argument of the last such call
    # The generators that the last `set_epoch` drew from, as they were before the call. `set_epoch_draws.py` adds keys
    # such as "<sampler>python", for their states part of the way through it.
    before_set_epoch: States = {}
    # If the script had already called `set_epoch` for the next epoch at the save, this is its earlier call, for the
    # saved epoch. None if that call drew no random numbers.
    earlier_set_epoch: SetEpochCall | None = None

    def was_last_set(self, epoch: int) -> bool:
        """Whether the run's last call of `loader.set_epoch` was for this epoch."""
        return (self.has_set_epoch or bool(self.before_set_epoch)) and self.set_epoch_number == epoch

    @property
    def drawing_calls(self) -> list[SetEpochCall]:
        """The recorded calls of `loader.set_epoch` that drew random numbers, oldest first."""
        calls = self.earlier_set_epoch, SetEpochCall(self.set_epoch_number, self.before_set_epoch)
        return [call for call in calls if call and call.before]


class EarlyExit(NamedTuple):
    """Records that the training loop had left an epoch before its end, as with `break`, when the state was saved."""

    # The script was done with this epoch, as when it had called `set_epoch` for a later one. A resume skips the rest.
    is_over: bool = False
    # True if the state was merged from all ranks or re-divided among them, and they may have unequal numbers of batches
    # left. A rank with none left must still resume in this epoch, or it would be an epoch ahead of the others.
    waits_for_ranks: bool = False
    dataset: WorkerState | None = None  # a stateful dataset's state to start the next epoch from, if `num_workers=0`
    sampler: WorkerState | None = None  # a stateful sampler's state to start the next epoch from


class Identity(NamedTuple):
    """Checksums of the lists that decide which sample an index means, such as file names, by their attribute paths."""

    first: dict[str, int] = {}  # the checksums when the run's first loader was built
    changed: dict[str, int] = {}  # the checksums at the save, of the lists whose checksum is not the one in `first`


class Checkpoint(NamedTuple):
    """The whole state of one rank's loader."""

    signature: Signature
    state: EpochState
    next_epoch: int
    skip: int = 0  # how many batches are still to be skipped because of a call of `skip()`
    object_epochs: dict[str, int] = {}  # the next epoch's number for the dataset, each sampler and objects inside them
    rng: RngState = RngState()
    early_exit: EarlyExit | None = None  # set if the epoch is unfinished and the loop had left it
    identity: Identity = Identity()
    # The order of the shards, if the dataset is another library's stream that shuffled them when it was built. It is
    # saved because, if that shuffle had no seed, a restarted script builds the stream with another order.
    shard_orders: ShardOrders = ()
    batch_size_set: int = 0  # the batch sampler's size at the save, or 0 if that is the size that it was built with

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one if the checkpoint is from between two epochs."""
        return self.next_epoch if self.state.finished else self.state.config.epoch

    def on(self, ranks: Rank) -> Checkpoint:
        """Return a copy that is labelled with another rank and world size. The data is not divided anew."""
        return self._replace(signature=self.signature.on(ranks))

    def without_check_batches(self) -> Checkpoint:
        """Return a copy without the checksums of delivered batches, which a resume compares to verify that it is exact.

        The checksums are of this rank's batches, so the comparison would fail on any other rank.
        """
        sampler = self.state.sampler and self.state.sampler._replace(check_batches=None)
        return self._replace(state=self.state._replace(sampler=sampler, check_batches=()))


class Saved(NamedTuple):
    """The contents of a state dict: one rank's checkpoint, or every rank's if it is `merged`.

    If the ranks' checkpoints differ only in their rank, a merged state holds a single one that stands for them all.
    """

    checkpoints: tuple[Checkpoint, ...]
    merged: bool = False
    was_migrated: bool = False  # The state was read from an earlier format.


class Destination(NamedTuple):
    """The facts about the loader that is loading a state, for checking that state and fitting it to the ranks.

    `validate` gets this record instead of the loader, so that refusing a state leaves the loader unchanged.
    """

    signature: Signature
    # The `rank` attribute of the loader's sampler or stream, or else the process's rank. If that sampler or stream
    # wraps a distributed one, `signature.ranks` is the inner one's and may differ. A checkpoint is looked up under
    # both, since a state from an older release may be labelled with `outer_rank`.
    outer_rank: Rank
    dataset: Any
    batch_size: int | None
    num_workers: int
    persistent_workers: bool
    resume: str
    generators: tuple[str, ...]  # which `generator=` arguments were passed: "generator", "sampler.generator", ...
    # If the user passed torch's global generator as an argument, that argument's name. It is "generator" after
    # `generator=torch.manual_seed(0)`, since `manual_seed` returns the global one. `generators` leaves this name out.
    global_generator: str | None
    seeds: tuple[int | None, int]  # `torch.initial_seed()` when the loader was built, and at the load
    globals_at: tuple[States, ...]  # the script's global generators when the loader was built, and at the load
    # The present state of the objects inside a map-style dataset, such as a vocabulary, if the dataset has no other
    # state. A load on another number of ranks drops their saved state, and warns only if it differs from this.
    parts: Frozen | None
    # Whether a framework's sampler gives this rank its part of an order that all ranks go through together.
    shares_one_order: bool

    @property
    def is_stream(self) -> bool:
        return self.signature.kind == "iterable"


def new_workers(num_workers: int) -> tuple[WorkerState, ...]:
    """Return the states of workers that have not started. With `num_workers=0` there is one, in the main process."""
    return (WorkerState(),) * max(1, num_workers)
