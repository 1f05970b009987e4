"""The names under which a checkpoint is saved. `migrate/` brings the states of earlier releases to this format.

On the left of each line is the saved name, and on the right the attribute that it is read into.
"""

from __future__ import annotations

from typing import Any, get_args

from . import records
from .check_batches import CheckBatch, CheckBatches
from .generators import GLOBAL_NAMES
from .schema import (
    BYTES,
    COUNT,
    FLAG,
    INTEGER,
    AsText,
    ByName,
    Choice,
    IfAny,
    Items,
    Later,
    Name,
    OrNone,
    Record,
    Row,
    TaskField,
    UserValue,
)
from .worker_state import Proof, Tally, WorkerState

GENERATORS = ByName(BYTES)
_EPOCHS = ByName(INTEGER)
_SNAPSHOT = OrNone(UserValue(frozen=True))
_INDICES = OrNone(UserValue(frozen=False))
_NAMES = Items(Choice(*sorted(GLOBAL_NAMES)))
_A_WORKER = Later(lambda: _WORKER_STATE)

_SIGNATURE = Record(
    records.Signature,
    kind=("kind", Choice(*get_args(records.DatasetKind))),
    length=("length", OrNone(COUNT)),
    order=("order", Choice(*get_args(records.OrderKind))),
    order_length=("order_length", OrNone(COUNT)),
    order_seed=("order_seed", OrNone(INTEGER)),
    distributed=("distributed", FLAG),
    seed=("seed", OrNone(INTEGER)),
    rank=("rank", COUNT),
    world_size=("world_size", COUNT),
    shards=("shards", OrNone(COUNT)),
    buffer_size=("buffer_size", COUNT),
    shard_names=("shard_names", IfAny(COUNT)),
    partitions=("partitions", IfAny(COUNT)),
    unpadded=("unpadded", IfAny(FLAG)),
)

_PROOF = Record(
    Proof,
    lead=("lead", _A_WORKER),
    generators=("generators", ByName(COUNT)),
    epoch_start=("epoch_start", OrNone(_A_WORKER)),
)

_WORKER_STATE: Record = Record(
    WorkerState,
    opened=("started", FLAG),
    ended=("ended", FLAG),
    steps=("steps", COUNT),
    epoch=("epoch", OrNone(INTEGER)),
    objects=("user_state", _SNAPSHOT),
    generators=("generators", GENERATORS),
    inside=("mid_epoch", FLAG),
    after_end=("after_end", FLAG),
    opening=("generators_at_iter", GENERATORS),
    lead_in=("previous_epoch_tail", OrNone(_A_WORKER)),
    since=("steps_to_replay", COUNT),
    fingerprint=("fingerprint", OrNone(COUNT)),
    tasks=("tasks", _INDICES),
    draws=("draws", OrNone(Items(GENERATORS, list))),
    mark=("progress_mark", COUNT),
    part_epochs=("part_epochs", IfAny(_EPOCHS)),
    converted=("converted", IfAny(FLAG)),
    proof=("proof", IfAny(_PROOF)),
    first_uses=("first_uses", IfAny(_INDICES)),
    present=("present", IfAny(_SNAPSHOT)),
    tallies=("tallies", IfAny(ByName(Row(Tally, COUNT)))),
    reads_unguarded=("reads_unguarded", IfAny(FLAG)),
)

_WITNESS = Record(
    CheckBatch,
    before=("before", OrNone(_WORKER_STATE)),
    step=("step", COUNT),
    task=("task", OrNone(TaskField())),
    draws=("draws", GENERATORS),
    fingerprint=("fingerprint", COUNT),
)

_WITNESSES = Record(CheckBatches, first=("first", OrNone(_WITNESS)), last=("last", OrNone(_WITNESS)))

_PULL_AGAIN = Record(
    records.PullAgain,
    worker=("worker", _WORKER_STATE),
    pulled=("pulled", COUNT),
    draws=("draws", Items(GENERATORS)),
    fingerprint=("fingerprint", COUNT),
)

_SAMPLER_STATE = Record(
    records.SamplerState,
    pulled=("pulled", COUNT),
    owed=("undelivered", Items(COUNT)),
    drawn=("generator", OrNone(BYTES)),
    check=("fingerprint", OrNone(COUNT)),
    overrun=("overrun", FLAG),
    deal=("remaining", Record(records.Remaining, start=("start", COUNT), holes=("holes", Items(COUNT)))),
    direct=("shuffled_directly", FLAG),
    track=("worker", OrNone(_WORKER_STATE)),
    pull_size=("pull_size", OrNone(COUNT)),
    keys=("undelivered_indices", _INDICES),
    pull_again=("pull_again", IfAny(_PULL_AGAIN)),
    length=("length", IfAny(COUNT)),
    check_batches=("check_batches", IfAny(AsText(_WITNESSES))),
)

_EPOCH_CONFIG = Record(
    records.EpochConfig,
    epoch=("epoch", INTEGER),
    workers=("num_workers", COUNT),
    persistent=("persistent", FLAG),
    batch_size=("batch_size", OrNone(COUNT)),
    base_seed=("base_seed", COUNT),
    pipe_seed=("shared_seed", OrNone(COUNT)),
    epochs=("object_epochs", _EPOCHS),
    announce_epoch=("announce_epoch", FLAG),
    template=("main_dataset_state", _SNAPSHOT),
    announced_parts=("announced_parts", IfAny(Items(Name()))),
    main_generators=("main_generators", IfAny(GENERATORS)),
    shard_count=("shard_count", IfAny(COUNT)),
    variant=("variant", IfAny(COUNT)),
    reads_unguarded=("reads_unguarded", IfAny(FLAG)),
)

_EPOCH_STATE = Record(
    records.EpochState,
    plan=("config", _EPOCH_CONFIG),
    place=("sampler", OrNone(_SAMPLER_STATE)),
    tracks=("workers", Items(_WORKER_STATE)),
    turn=("turn", COUNT),
    batches=("batches", COUNT),
    samples=("samples", COUNT),
    failures=("failures", COUNT),
    finished=("finished", FLAG),
    check_batches=("check_batches", AsText(Items(_WITNESSES))),
)

_DATA_RNG = Record(
    records.SeedingNotes,
    first_seed=("first_seed", OrNone(COUNT)),
    built_seed=("built_seed", OrNone(COUNT)),
    seed=("seed", COUNT),
    epoch_seed=("epoch_seed", OrNone(COUNT)),
    first_found=("checksums_at_first_epoch", ByName(COUNT)),
    came_from=("checksums_at_last_batch", ByName(COUNT)),
    found=("checksums_at_epoch", ByName(COUNT)),
    before_epoch=("seeded_before_epoch", OrNone(_NAMES)),
    streaks=("seeded_steps", IfAny(ByName(COUNT))),
    pending=("not_taken_over", IfAny(_NAMES)),
    seeded=("just_seeded", IfAny(GENERATORS)),
    drawn=("drawn", IfAny(_NAMES)),
    shared=("shared", IfAny(_NAMES)),
    order=("order_generator", IfAny(BYTES)),
)

_LEFT = Record(
    records.EarlyExit,
    is_over=("is_over", FLAG),
    is_among_ranks=("is_among_ranks", IfAny(FLAG)),
    dataset=("dataset", OrNone(_WORKER_STATE)),
    sampler=("sampler", OrNone(_WORKER_STATE)),
)


def _checkpoint(**fields: Any) -> records.Checkpoint:
    rng = {name: fields.pop(name) for name in records.RngState._fields if name in fields}
    return records.Checkpoint(rng=records.RngState(**rng), **fields)


CHECKPOINT = Record(
    _checkpoint,
    signature=("signature", _SIGNATURE),
    ledger=("state", _EPOCH_STATE),
    next_epoch=("next_epoch", INTEGER),
    skip=("skip", COUNT),
    epochs=("object_epochs", _EPOCHS),
    salt=("rng.salt", COUNT),
    generators=("rng.generators", GENERATORS),
    seeds_private=("rng.seeds_private", FLAG),
    named_epoch=("rng.named_epoch", IfAny(INTEGER)),
    before_naming=("rng.before_naming", IfAny(GENERATORS)),
    data_rng=("rng.data", OrNone(_DATA_RNG)),
    identity=("identity", Record(records.Identity, first=("first", ByName(COUNT)), changed=("changed", ByName(COUNT)))),
    shard_orders=("shard_orders", AsText(Items(Items(COUNT)))),
    left=("early_exit", OrNone(_LEFT)),
)
