"""The codec of format version 2, as what it adds to version 1. Its saved names never change.

On the left of each line is the saved name, and on the right the attribute that it is read into.
"""

from __future__ import annotations

from typing import Any

from . import format_1
from .format_1 import EPOCHS, GENERATORS, INDICES, SNAPSHOT
from .records import EpochConfig, EpochState, PullAgain, SamplerState
from .schema import COUNT, FLAG, INTEGER, ByName, IfAny, Items, Later, Name, OrNone, Record
from .worker_state import Proof, WorkerState

_A_WORKER = Later(lambda: WORKER_STATE)

PROOF = Record(
    Proof,
    lead=("lead", _A_WORKER),
    generators=("generators", ByName(COUNT)),
    epoch_start=("epoch_start", OrNone(_A_WORKER)),
)

WORKER_STATE: Record = format_1.WORKER_STATE.extended(
    WorkerState,
    lead_in=("previous_epoch_tail", OrNone(_A_WORKER)),
    part_epochs=("part_epochs", IfAny(EPOCHS)),
    converted=("converted", IfAny(FLAG)),
    proof=("proof", IfAny(PROOF)),
    first_uses=("first_uses", IfAny(INDICES)),
    steps_of_format_1=("steps_of_format_1", IfAny(COUNT)),
    present=("present", IfAny(SNAPSHOT)),
)

_PULL_AGAIN = Record(
    PullAgain,
    worker=("worker", WORKER_STATE),
    pulled=("pulled", COUNT),
    draws=("draws", Items(GENERATORS)),
    fingerprint=("fingerprint", COUNT),
)

SAMPLER_STATE = format_1.SAMPLER_STATE.extended(
    SamplerState,
    track=("worker", OrNone(WORKER_STATE)),
    pull_again=("pull_again", IfAny(_PULL_AGAIN)),
)

EPOCH_CONFIG = format_1.EPOCH_CONFIG.extended(
    EpochConfig,
    announced_parts=("announced_parts", IfAny(Items(Name()))),
    main_generators=("main_generators", IfAny(GENERATORS)),
)


def epoch_state_of(waiting: object = (), **fields: Any) -> EpochState:
    """Formats 2 and 3 had fingerprints of batches that were yet to be delivered."""
    return EpochState(**fields)


EPOCH_STATE = format_1.EPOCH_STATE.extended(
    epoch_state_of,
    plan=("config", EPOCH_CONFIG),
    place=("sampler", OrNone(SAMPLER_STATE)),
    tracks=("workers", Items(WORKER_STATE)),
    waiting=("waiting", IfAny(Items(Items(COUNT)))),
)

CHECKPOINT = format_1.CHECKPOINT.extended(
    format_1.checkpoint_of,
    ledger=("state", EPOCH_STATE),
    seeds_private=("rng.seeds_private", FLAG),
    named_epoch=("rng.named_epoch", IfAny(INTEGER)),
    before_naming=("rng.before_naming", IfAny(GENERATORS)),
    read_ahead=("read_ahead", IfAny(Items(GENERATORS))),
)
