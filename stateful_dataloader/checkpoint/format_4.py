"""The codec of format version 4, as what it adds to version 3, and the step from the earlier versions to it."""

from __future__ import annotations

from . import format_2, format_3
from .records import Checkpoint, EpochConfig, EpochState
from .schema import FLAG, IfAny, Items, Later, OrNone, Record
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
    began_in_format_3=("began_in_format_3", IfAny(FLAG)),
)

_EPOCH_STATE = format_3.EPOCH_STATE.extended(
    EpochState,
    plan=("config", _EPOCH_CONFIG),
    tracks=("workers", Items(_WORKER_STATE)),
)

CHECKPOINT = format_3.CHECKPOINT.extended(
    format_2.checkpoint_of,
    ledger=("state", _EPOCH_STATE),
)


def migrate(checkpoint: Checkpoint) -> Checkpoint:
    """From formats 1 to 3. The epoch that was interrupted goes on by the rules that it began under."""
    state = checkpoint.state
    return checkpoint._replace(state=state._replace(config=state.config._replace(began_in_format_3=True)))
