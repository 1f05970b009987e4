"""What the main process asks of a worker, and what comes back. Every request gets one reply, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..checkpoint.check_batches import CheckBatches
from ..checkpoint.frozen import Frozen
from ..checkpoint.generators import States
from ..checkpoint.worker_state import StateUpdate, WorkerState
from .failure import Failure

END: Any = object()  # in place of a step's outcome, if the data has run out


class EpochStart(NamedTuple):
    """What all workers are told about an epoch."""

    number: int = 0  # the loader's
    is_first: bool = True  # as far as the main process knows, so the dataset is as it was built
    seed: int | None = None  # under `seed=`
    shared_seed: int | None = None
    dataset_epoch: int | None = None  # for `set_epoch`, if the main process has a new one
    part_epochs: dict[str, int] = {}  # noqa: RUF012 - likewise
    shard_count: int = 0
    reads_unguarded: bool = False


class Check(NamedTuple):
    """What a worker that resumes is to make again and compare."""

    check_batches: CheckBatches
    is_between_epochs: bool = False  # It is only to check the first of them, and not to begin an epoch.
    carries_over: bool = False  # The dataset that it stands for outlives the epoch.
    saved: Frozen | None = None  # Its snapshot after that epoch.


class Start(NamedTuple):
    """Begin an epoch: from `state`, or from where the worker stands if that is None."""

    worker: int
    epoch: EpochStart
    state: WorkerState | None
    check: Check | None = None


class Task(NamedTuple):
    """Make one batch. A stream needs to be told nothing more."""

    worker: int
    indices: Any = None
    places: Sequence[int] | None = None  # in the epoch's global order, which seed the samples
    positions: Sequence[int] = ()  # in this rank's order
    origin: Any = None  # the reader's note of how it came by the indices, which is not sent
    is_check_batch: bool = False  # A resume may make this batch again, so it needs a fingerprint.


Request = Start | Task


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    offset: int  # in the task
    where: str
    reason: str


# Of one step: the seconds spent on fetching, collating and the snapshot, and the bytes of state that it sent.
Cost = tuple[float, float, float, int]


# For a `CheckBatch`: the batch's fingerprint, its draws, and whether going back over it would open a finished shard.
Evidence = tuple[int, States, bool]


class Timing(NamedTuple):
    """More about a step that was slow enough for this to cost nothing."""

    computing: float  # seconds of CPU
    waiting: float  # seconds in which it had no use for a core
    durations: bytes = b""  # each sample's seconds as a float32, if they were loaded by calls of their own
    is_first: bool = False  # of a new worker, whose dataset may have set itself up
    was_overlapped: bool = False


class Reply(NamedTuple):
    """Everything but `batch` always pickles, so a batch that cannot travel costs nothing else."""

    worker: int
    batch: Any = None
    samples: int = 0  # there is a batch only if this is not 0
    update: StateUpdate | None = None  # None if the worker's state stays as it is
    cost: Cost = (0.0, 0.0, 0.0, 0)
    failure: Failure | None = None
    skipped: Sequence[Skipped] = ()
    warnings: Sequence[str] = ()
    timing: Timing | None = None
    depends_on_worker: bool = False  # It has a state, or under `max_workers` has asked which worker it is.
    evidence: Evidence | None = None
    size: int = 0  # bytes of the batch, if it has come from another process
