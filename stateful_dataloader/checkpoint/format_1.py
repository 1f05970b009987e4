"""The codec of format version 1: the only place that knows its saved names. They never change.

On the left of each line is the saved name, and on the right the attribute that it is read into.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .generators import GLOBAL_NAMES, States
from .records import Checkpoint, DataRng, EpochConfig, EpochState, Remaining, RngState, SamplerState, Signature
from .schema import BYTES, COUNT, FLAG, INTEGER, ByName, Choice, Items, Later, OrNone, Record, UserValue
from .worker_state import WorkerState


def _worker_state(**fields: Any) -> WorkerState:
    # This format has no field for it, but a converted snapshot lacks a fingerprint or, at an epoch's end, generators.
    if fields["mid_epoch"]:
        converted = fields["fingerprint"] is None
    else:
        converted = fields["after_end"] and not fields["generators"]
    return WorkerState(converted=converted, steps_of_format_1=fields["steps_to_replay"], **fields)


class _Seeds(NamedTuple):
    """Formats 1 to 3 drew later epochs from a copy of torch's generator, and the data drew from the program's."""

    copy: bytes
    seed: int
    first_seed: int
    renew: bool


def checkpoint_of(generators: States, seeds: _Seeds | None, **fields: Any) -> Checkpoint:
    """For formats 1 to 3. The program's generators that they hold become the data's."""
    generators = generators | next(iter(fields.pop("read_ahead", ())), {})
    data = None
    if seeds is not None:
        shared = tuple(sorted(GLOBAL_NAMES.intersection(generators)))
        order = seeds.copy if "torch" in shared else None
        data = DataRng(first_seed=seeds.first_seed, seed=seeds.seed, shared=shared, order=order)
        generators = {"torch": seeds.copy} | generators
    rng: dict[str, Any] = {"seeds_private": False}
    rng |= {name: fields.pop(name) for name in RngState._fields if name in fields}
    return Checkpoint(rng=RngState(generators, data, **rng), **fields)


GENERATORS = ByName(BYTES)
EPOCHS = ByName(INTEGER)
SNAPSHOT = OrNone(UserValue(frozen=True))
INDICES = OrNone(UserValue(frozen=False))

SIGNATURE = Record(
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

WORKER_STATE: Record = Record(
    _worker_state,
    opened=("started", FLAG),
    ended=("ended", FLAG),
    steps=("steps", COUNT),
    epoch=("epoch", OrNone(INTEGER)),
    objects=("user_state", SNAPSHOT),
    generators=("generators", GENERATORS),
    inside=("mid_epoch", FLAG),
    after_end=("after_end", FLAG),
    opening=("generators_at_iter", GENERATORS),
    lead_in=("previous_epoch_tail", OrNone(Later(lambda: WORKER_STATE))),
    since=("steps_to_replay", COUNT),
    fingerprint=("fingerprint", OrNone(COUNT)),
    tasks=("tasks", INDICES),
    draws=("draws", OrNone(Items(GENERATORS, list))),
    mark=("progress_mark", COUNT),
)

_REMAINING = Record(
    Remaining,
    start=("start", COUNT),
    holes=("holes", Items(COUNT)),
)

SAMPLER_STATE = Record(
    SamplerState,
    pulled=("pulled", COUNT),
    owed=("undelivered", Items(COUNT)),
    drawn=("generator", OrNone(BYTES)),
    check=("fingerprint", OrNone(COUNT)),
    overrun=("overrun", FLAG),
    deal=("remaining", _REMAINING),
    direct=("shuffled_directly", FLAG),
    track=("worker", OrNone(WORKER_STATE)),
    pull_size=("pull_size", OrNone(COUNT)),
    keys=("undelivered_indices", INDICES),
)

EPOCH_CONFIG = Record(
    EpochConfig,
    epoch=("epoch", INTEGER),
    workers=("num_workers", COUNT),
    persistent=("persistent", FLAG),
    batch_size=("batch_size", OrNone(COUNT)),
    base_seed=("base_seed", COUNT),
    pipe_seed=("shared_seed", OrNone(COUNT)),
    epochs=("object_epochs", EPOCHS),
    announce_epoch=("announce_epoch", FLAG),
    template=("main_dataset_state", SNAPSHOT),
)

EPOCH_STATE = Record(
    EpochState,
    plan=("config", EPOCH_CONFIG),
    place=("sampler", OrNone(SAMPLER_STATE)),
    tracks=("workers", Items(WORKER_STATE)),
    turn=("turn", COUNT),
    batches=("batches", COUNT),
    samples=("samples", COUNT),
    failures=("failures", COUNT),
    finished=("finished", FLAG),
)

_SEEDS = Record(
    _Seeds,
    copy=("copy", BYTES),
    seed=("seed", COUNT),
    first_seed=("first_seed", COUNT),
    renew=("renew", FLAG),
)

CHECKPOINT = Record(
    checkpoint_of,
    signature=("signature", SIGNATURE),
    ledger=("state", EPOCH_STATE),
    next_epoch=("next_epoch", INTEGER),
    skip=("skip", COUNT),
    epochs=("object_epochs", EPOCHS),
    seeds=("rng.seeds", OrNone(_SEEDS)),
    salt=("rng.salt", COUNT),
    generators=("rng.generators", GENERATORS),
)
