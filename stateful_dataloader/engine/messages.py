"""What the main process asks of a lane, and what comes back. Every request gets one reply, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..state.track import Report, Track
from .lanes.failure import Failure


class Opening(NamedTuple):
    """What all lanes are told about a pass."""

    number: int = 0  # the loader's epoch
    seed: int | None = None  # under `seed=`
    pipe_seed: int | None = None
    dataset_epoch: int | None = None  # for `set_epoch`, if the main process has a new one


class Open(NamedTuple):
    """Begin a pass: from `track`, or from where the lane stands if that is None."""

    lane: int
    opening: Opening
    track: Track | None


class Task(NamedTuple):
    """Make one batch. A stream needs to be told nothing more."""

    lane: int
    indices: Any = None
    places: Sequence[int] | None = None  # in the epoch's global order, which seed the samples
    positions: Sequence[int] = ()  # in this rank's order


class Skipped(NamedTuple):
    offset: int  # in the task
    where: str
    reason: str


class Cost(NamedTuple):
    """Seconds spent on one step, and the bytes of state that it sent."""

    fetch: float = 0.0
    collate: float = 0.0
    snapshot: float = 0.0
    delta_bytes: int = 0


class Reply(NamedTuple):
    lane: int
    batch: Any = None
    samples: int = 0  # there is a batch only if this is not 0
    report: Report | None = None  # None if the lane's track stays as it is
    cost: Cost = Cost()
    failure: Failure | None = None
    skipped: Sequence[Skipped] = ()
    warning: str | None = None


Request = Open | Task
