"""The codec of format version 1: the only place that knows its saved names. They never change.

On the left of each line is the saved name, and on the right the attribute that it is read into.
"""

from __future__ import annotations

from typing import Any

from .generators import States
from .records import Checkpoint, EpochConfig, EpochState, Remaining, RngState, SamplerState, Seeds, Signature
from .schema import BYTES, COUNT, FLAG, INTEGER, ByName, Choice, Items, Later, OrNone, Record, UserValue
from .worker_state import WorkerState


def _worker_state(**fields: Any) -> WorkerState:
    # This format has no field for it, but only a converted snapshot was taken in mid-epoch and has no fingerprint.
    converted = fields["mid_epoch"] and fields["fingerprint"] is None
    return WorkerState(converted=converted, **fields)


def _checkpoint(generators: States, seeds: Seeds | None, salt: int, **fields: Any) -> Checkpoint:
    return Checkpoint(rng=RngState(generators, seeds, salt), **fields)


_GENERATORS = ByName(BYTES)
_EPOCHS = ByName(INTEGER)
_SNAPSHOT = OrNone(UserValue(frozen=True))
_INDICES = OrNone(UserValue(frozen=False))

_SIGNATURE = Record(
    Signature,
    kind=("kind", Choice("map-style", "iterable")),
    length=("length", OrNone(COUNT)),
    order=("order", Choice("none", "sequential", "shuffled", "sampled", "sampler", "batch_sampler")),
    order_length=("order_length", OrNone(COUNT)),
    order_seed=("order_seed", OrNone(INTEGER)),
    distributed=("distributed", FLAG),
    seed=("seed", OrNone(INTEGER)),
    rank=("rank", COUNT),
    world_size=("world_size", COUNT),
    shards=("shards", OrNone(COUNT)),
    buffer_size=("buffer_size", COUNT),
)

_WORKER_STATE: Record = Record(
    _worker_state,
    opened=("started", FLAG),
    ended=("ended", FLAG),
    steps=("steps", COUNT),
    epoch=("epoch", OrNone(INTEGER)),
    objects=("user_state", _SNAPSHOT),
    generators=("generators", _GENERATORS),
    inside=("mid_epoch", FLAG),
    after_end=("after_end", FLAG),
    opening=("generators_at_iter", _GENERATORS),
    lead_in=("previous_epoch_tail", OrNone(Later(lambda: _WORKER_STATE))),
    since=("steps_to_replay", COUNT),
    fingerprint=("fingerprint", OrNone(COUNT)),
    tasks=("tasks", _INDICES),
    draws=("draws", OrNone(Items(_GENERATORS, list))),
    mark=("progress_mark", COUNT),
)

_REMAINING = Record(
    Remaining,
    start=("start", COUNT),
    holes=("holes", Items(COUNT)),
)

_SAMPLER_STATE = Record(
    SamplerState,
    pulled=("pulled", COUNT),
    owed=("undelivered", Items(COUNT)),
    drawn=("generator", OrNone(BYTES)),
    check=("fingerprint", OrNone(COUNT)),
    overrun=("overrun", FLAG),
    deal=("remaining", _REMAINING),
    direct=("shuffled_directly", FLAG),
    track=("worker", OrNone(_WORKER_STATE)),
    pull_size=("pull_size", OrNone(COUNT)),
    keys=("undelivered_indices", _INDICES),
)

_EPOCH_CONFIG = Record(
    EpochConfig,
    epoch=("epoch", INTEGER),
    workers=("num_workers", COUNT),
    persistent=("persistent", FLAG),
    batch_size=("batch_size", OrNone(COUNT)),
    base_seed=("base_seed", COUNT),
    pipe_seed=("shared_seed", OrNone(COUNT)),
    epochs=("object_epochs", _EPOCHS),
    announce_epoch=("announce_epoch", FLAG),
    template=("main_dataset_state", _SNAPSHOT),
)

_EPOCH_STATE = Record(
    EpochState,
    plan=("config", _EPOCH_CONFIG),
    place=("sampler", OrNone(_SAMPLER_STATE)),
    tracks=("workers", Items(_WORKER_STATE)),
    turn=("turn", COUNT),
    batches=("batches", COUNT),
    samples=("samples", COUNT),
    failures=("failures", COUNT),
    finished=("finished", FLAG),
)

_SEEDS = Record(
    Seeds,
    copy=("copy", BYTES),
    seed=("seed", COUNT),
    first_seed=("first_seed", COUNT),
    renew=("renew", FLAG),
)

CHECKPOINT = Record(
    _checkpoint,
    signature=("signature", _SIGNATURE),
    ledger=("state", _EPOCH_STATE),
    next_epoch=("next_epoch", INTEGER),
    skip=("skip", COUNT),
    epochs=("object_epochs", _EPOCHS),
    seeds=("rng.seeds", OrNone(_SEEDS)),
    salt=("rng.salt", COUNT),
    generators=("rng.generators", _GENERATORS),
)
