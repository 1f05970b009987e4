"""The saved format of a checkpoint: one line for each field of each record, with its type from `schema.py`.

A record is saved as a dict whose keys are its attribute names. So `Remaining(start=8, holes=(5,))`, whose format is
`Record(Remaining, start=COUNT, holes=Items(COUNT))`, is saved as `{"start": 8, "holes": [5]}`.

To add a field, give the record an attribute with a default, and add a line for it here. Importing this module fails
until that line exists. As a rule the line is one of these:

    retries=IfAny(COUNT),  # left out while it is 0, so states from before the field existed still load
    cache=NEVER_SAVED,     # it only matters in a running loader

Once a format is released, renaming an attribute or adding a required field makes a new format: see `codec.VERSION`.
"""

from __future__ import annotations

from typing import get_args

from . import records
from .batch_sizes import Resize
from .check_batches import CheckBatch, CheckBatches
from .generators import GLOBAL_NAMES
from .schema import (
    BYTES,
    COUNT,
    FLAG,
    INTEGER,
    NEVER_SAVED,
    TEXT,
    AsText,
    ByName,
    Choice,
    Flattened,
    IfAny,
    Items,
    Later,
    OrNone,
    Record,
    Row,
    SavedAs,
    TaskField,
    UserValue,
)
from .worker_state import Proof, Tally, WorkerState

GENERATORS = ByName(BYTES)
_EPOCHS = ByName(INTEGER)
_CHECKSUMS = ByName(COUNT)
_SNAPSHOT = OrNone(UserValue(frozen=True))
_INDICES = OrNone(UserValue(frozen=False))
_GLOBAL_NAMES = Items(Choice(*sorted(GLOBAL_NAMES)))
_RESIZES = IfAny(Items(Row(Resize, COUNT)))
_NESTED_WORKER_STATE = Later(lambda: _WORKER_STATE)

_SIGNATURE = Record(
    records.Signature,
    kind=Choice(*get_args(records.DatasetKind)),
    length=OrNone(COUNT),
    order=Choice(*get_args(records.OrderKind)),
    order_length=OrNone(COUNT),
    order_seed=OrNone(INTEGER),
    distributed=FLAG,
    seed=OrNone(INTEGER),
    rank=COUNT,
    world_size=COUNT,
    shards=OrNone(COUNT),
    buffer_size=COUNT,
    shard_names=IfAny(COUNT),
    partitions=IfAny(COUNT),
    unpadded=IfAny(FLAG),
)

_PROOF = Record(
    Proof,
    lead=_NESTED_WORKER_STATE,
    generators=_CHECKSUMS,
    epoch_start=OrNone(_NESTED_WORKER_STATE),
)

_WORKER_STATE: Record = Record(
    WorkerState,
    started=FLAG,
    ended=FLAG,
    steps=COUNT,
    epoch=OrNone(INTEGER),
    part_epochs=IfAny(_EPOCHS),
    user_state=_SNAPSHOT,
    generators=GENERATORS,
    mid_epoch=FLAG,
    after_end=FLAG,
    converted=IfAny(FLAG),
    generators_at_iter=GENERATORS,
    previous_epoch_tail=OrNone(_NESTED_WORKER_STATE),
    has_old_read_rules=IfAny(FLAG),
    proof=IfAny(_PROOF),
    first_uses=IfAny(_INDICES),
    steps_to_replay=COUNT,
    fingerprint=OrNone(COUNT),
    tasks=_INDICES,
    draws=OrNone(Items(GENERATORS, list)),
    progress_mark=COUNT,
    present=IfAny(_SNAPSHOT),
    last_state=IfAny(_SNAPSHOT),
    tallies=IfAny(ByName(Row(Tally, COUNT))),
    resizes=_RESIZES,
    replaced=NEVER_SAVED,
    epoch_start=NEVER_SAVED,
    problem=NEVER_SAVED,
)

_CHECK_BATCH = Record(
    CheckBatch,
    before=OrNone(_WORKER_STATE),
    step=COUNT,
    task=OrNone(TaskField()),
    draws=GENERATORS,
    fingerprint=COUNT,
)

_CHECK_BATCHES = Record(CheckBatches, first=OrNone(_CHECK_BATCH), last=OrNone(_CHECK_BATCH))

_PULL_AGAIN = Record(
    records.PullAgain,
    worker=_WORKER_STATE,
    pulled=COUNT,
    draws=Items(GENERATORS),
    fingerprint=OrNone(COUNT),
)

_SAMPLER_STATE = Record(
    records.SamplerState,
    pulled=COUNT,
    undelivered=Items(COUNT),
    generator=OrNone(BYTES),
    fingerprint=OrNone(COUNT),
    overrun=FLAG,
    remaining=Record(records.Remaining, start=COUNT, holes=Items(COUNT)),
    shuffled_directly=FLAG,
    length=IfAny(COUNT),
    worker=OrNone(_WORKER_STATE),
    pull_size=OrNone(COUNT),
    undelivered_indices=_INDICES,
    pull_again=IfAny(_PULL_AGAIN),
    check_batches=IfAny(AsText(_CHECK_BATCHES)),
    signals=IfAny(Items(COUNT)),
    origin=NEVER_SAVED,
)

_EPOCH_CONFIG = Record(
    records.EpochConfig,
    epoch=INTEGER,
    num_workers=COUNT,
    persistent=FLAG,
    batch_size=OrNone(COUNT),
    base_seed=COUNT,
    shared_seed=OrNone(COUNT),
    object_epochs=_EPOCHS,
    announce_epoch=FLAG,
    announced_parts=IfAny(Items(TEXT)),
    set_again=IfAny(Items(TEXT)),
    main_dataset_state=_SNAPSHOT,
    main_generators=IfAny(GENERATORS),
    shard_count=IfAny(COUNT),
    variant=IfAny(COUNT),
    has_old_read_rules=IfAny(FLAG),
    resizes=_RESIZES,
    start_up_size=IfAny(COUNT),
)

_EPOCH_STATE = Record(
    records.EpochState,
    config=_EPOCH_CONFIG,
    sampler=OrNone(_SAMPLER_STATE),
    workers=Items(_WORKER_STATE),
    turn=COUNT,
    batches=COUNT,
    samples=COUNT,
    failures=COUNT,
    finished=FLAG,
    prefetched=NEVER_SAVED,
    check_batches=AsText(Items(_CHECK_BATCHES)),
    left_out=IfAny(COUNT),
    spare=IfAny(TaskField()),
)

_SEEDING_NOTES = Record(
    records.SeedingNotes,
    built_seed=OrNone(COUNT),
    first_seed=OrNone(COUNT),
    epoch_seed=OrNone(COUNT),
    seed=COUNT,
    checksums_at_first_epoch=_CHECKSUMS,
    checksums_at_epoch=_CHECKSUMS,
    checksums_at_last_batch=_CHECKSUMS,
    seeded_before_epoch=OrNone(_GLOBAL_NAMES),
    seeded_steps=IfAny(ByName(COUNT)),
    not_taken_over=IfAny(_GLOBAL_NAMES),
    just_seeded=IfAny(GENERATORS),
    drawn=IfAny(_GLOBAL_NAMES),
    shared=IfAny(_GLOBAL_NAMES),
    order_generator=IfAny(BYTES),
)

_RNG_STATE = Record(
    records.RngState,
    generators=GENERATORS,
    data=SavedAs("seeding", OrNone(_SEEDING_NOTES)),
    salt=COUNT,
    seeds_private=FLAG,
    has_set_epoch=IfAny(FLAG),
    set_epoch_number=IfAny(INTEGER),
    before_set_epoch=IfAny(GENERATORS),
    earlier_set_epoch=IfAny(Record(records.SetEpochCall, epoch=INTEGER, before=GENERATORS)),
)

_EARLY_EXIT = Record(
    records.EarlyExit,
    is_over=FLAG,
    waits_for_ranks=IfAny(FLAG),
    dataset=OrNone(_WORKER_STATE),
    sampler=OrNone(_WORKER_STATE),
)

CHECKPOINT = Record(
    records.Checkpoint,
    signature=_SIGNATURE,
    state=_EPOCH_STATE,
    next_epoch=INTEGER,
    skip=COUNT,
    object_epochs=_EPOCHS,
    rng=Flattened(_RNG_STATE),
    early_exit=OrNone(_EARLY_EXIT),
    identity=Record(records.Identity, first=_CHECKSUMS, changed=_CHECKSUMS),
    shard_orders=AsText(Items(Items(COUNT))),
    batch_size_set=IfAny(COUNT),
)
