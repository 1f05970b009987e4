"""Our workers' states, made from torchdata's snapshots."""

from __future__ import annotations

from typing import Any

from ...checkpoint.frozen import freeze
from ...checkpoint.worker_state import WorkerState
from ...errors import StateError
from .read import Parts

_SAME_LOADER = "Build the loader as it was, or start without the state"


def refusal(why: str, remedy: str = _SAME_LOADER) -> StateError:
    return StateError(f"this loader cannot finish the epoch in torchdata's state: {why}. {remedy}")


def in_mid_epoch(parts: Parts, steps: int, steps_to_replay: int = 0, tasks: Any = None) -> WorkerState:
    """A worker whose snapshot was taken after `steps`. There is no fingerprint to check the replay by."""
    return WorkerState(
        started=True,
        steps=steps + steps_to_replay,
        user_state=freeze(parts),
        mid_epoch=True,
        converted=True,
        steps_to_replay=steps_to_replay,
        fingerprint=None,
        tasks=tasks,
    )


def at_end(parts: Parts) -> WorkerState:
    """An exhausted worker. Its iterator's state is loaded too, since that may reach what outlives the epoch."""
    user_state = freeze({"object": parts["object"]}) if "object" in parts else None
    tail = in_mid_epoch(parts, 0) if "iterator" in parts else None
    return WorkerState(ended=True, after_end=True, converted=True, user_state=user_state, previous_epoch_tail=tail)


def played_to_end(parts: Parts, steps: int, since_snapshot: int) -> WorkerState:
    """A worker that has ended, though its snapshot is from before that."""
    return WorkerState(ended=True, previous_epoch_tail=in_mid_epoch(parts, steps, since_snapshot + 1))
