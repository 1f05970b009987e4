"""The codec of format version 4, as what it adds to version 3, and the step from the earlier versions to it."""

from __future__ import annotations

from typing import Any

from . import format_1, format_2, format_3
from .generators import GLOBAL_NAMES
from .records import Checkpoint, DataRng, EpochConfig, EpochState, Identity, Left, RngState
from .schema import BYTES, COUNT, FLAG, AsText, ByName, Choice, IfAny, Items, Later, OrNone, Record, TaskField
from .witnesses import Witness, Witnesses
from .worker_state import Proof, WorkerState

_WORKER_STATE: Record = format_3.WORKER_STATE.extended(
    WorkerState,
    lead_in=("previous_epoch_tail", OrNone(Later(lambda: _WORKER_STATE))),
    proof=("proof", IfAny(Later(lambda: _PROOF))),
    began_in_format_3=("began_in_format_3", IfAny(FLAG)),
)

_PROOF: Record = format_2.PROOF.extended(
    Proof,
    lead=("lead", _WORKER_STATE),
    epoch_start=("epoch_start", OrNone(_WORKER_STATE)),
)

_EPOCH_CONFIG = format_3.EPOCH_CONFIG.extended(
    EpochConfig,
    variant=("variant", IfAny(COUNT)),
    began_in_format_3=("began_in_format_3", IfAny(FLAG)),
)

_WITNESS = Record(
    Witness,
    before=("before", OrNone(_WORKER_STATE)),
    step=("step", COUNT),
    task=("task", OrNone(TaskField())),
    draws=("draws", format_1.GENERATORS),
    fingerprint=("fingerprint", COUNT),
)

_WITNESSES = Record(Witnesses, first=("first", OrNone(_WITNESS)), last=("last", OrNone(_WITNESS)))

_EPOCH_STATE = format_3.EPOCH_STATE.without("waiting").extended(
    EpochState,
    witnesses=("witnesses", AsText(Items(_WITNESSES))),
    plan=("config", _EPOCH_CONFIG),
    tracks=("workers", Items(_WORKER_STATE)),
)

_NAMES = Items(Choice(*sorted(GLOBAL_NAMES)))

_DATA_RNG = Record(
    DataRng,
    first_seed=("first_seed", OrNone(COUNT)),
    built_seed=("built_seed", OrNone(COUNT)),
    seed=("seed", COUNT),
    epoch_seed=("epoch_seed", OrNone(COUNT)),
    first_found=("first_found", ByName(COUNT)),
    came_from=("came_from", ByName(COUNT)),
    found=("found", ByName(COUNT)),
    before_epoch=("before_epoch", OrNone(_NAMES)),
    streaks=("streaks", IfAny(ByName(COUNT))),
    pending=("pending", IfAny(_NAMES)),
    seeded=("seeded", IfAny(ByName(BYTES))),
    drawn=("drawn", IfAny(_NAMES)),
    shared=("shared", IfAny(_NAMES)),
    order=("order", IfAny(BYTES)),
)

_LEFT = Record(
    Left,
    is_over=("is_over", FLAG),
    is_among_ranks=("is_among_ranks", IfAny(FLAG)),
    dataset=("dataset", OrNone(_WORKER_STATE)),
    sampler=("sampler", OrNone(_WORKER_STATE)),
)


def _checkpoint(**fields: Any) -> Checkpoint:
    rng = {name: fields.pop(name) for name in RngState._fields if name in fields}
    return Checkpoint(rng=RngState(**rng), **fields)


CHECKPOINT = format_3.CHECKPOINT.without("seeds", "read_ahead").extended(
    _checkpoint,
    ledger=("state", _EPOCH_STATE),
    data_rng=("rng.data", OrNone(_DATA_RNG)),
    identity=("identity", Record(Identity, first=("first", ByName(COUNT)), changed=("changed", ByName(COUNT)))),
    shard_orders=("shard_orders", AsText(Items(Items(COUNT)))),
    left=("left", OrNone(_LEFT)),
)


def migrate(checkpoint: Checkpoint) -> Checkpoint:
    """From formats 1 to 3. The epoch that was interrupted goes on by the rules that it began under."""
    state = checkpoint.state
    return checkpoint._replace(state=state._replace(config=state.config._replace(began_in_format_3=True)))
