"""What the main process asks of a worker, and what comes back. Every request gets one `Reply`, in order.

    Start(worker=0, epoch=EpochStart(), state=None)  ->  Reply(worker=0)
    Task(worker=0, indices=[4, 5])                   ->  Reply(worker=0, batch=tensor([4, 5]), samples=2)

To cross to another process, a message is split in two. The *label* holds our own fields, and can always be unpickled.
The *content* holds the user's objects, which may fail to unpickle, and then only that one batch is lost. Labels are
plain tuples for speed, since pickling a named tuple looks up its class.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..checkpoint.check_batches import CheckBatches
from ..checkpoint.frozen import Frozen
from ..checkpoint.generators import States
from ..checkpoint.records import new_record
from ..checkpoint.worker_state import StateUpdate, WorkerState
from ..introspection.probing import raise_unless_it_recurs
from ..transport.codec import Parcel
from .failure import Failure, describe_indices

END: Any = object()  # stands in for an item when the data has run out, as in `next(iterator, END)`

_INT = frozenset({int})


class EpochStart(NamedTuple):
    """What every worker is told about the epoch that begins."""

    number: int = 0  # the loader's epoch number
    is_first: bool = True  # No earlier epoch is known to have run, so the dataset is still as it was built.
    seed: int | None = None  # derived from the loader's `seed=` and the epoch; None without `seed=`
    shared_seed: int | None = None  # the same on all ranks, for a dataset that asks for such a seed
    dataset_epoch: int | None = None  # if set, the epoch number to pass to `set_epoch` on the worker's dataset
    # The epochs to set on objects inside the dataset that have their own `set_epoch`, by name.
    part_epochs: dict[str, int] = {}  # noqa: RUF012
    # Objects that need a `set_epoch` call even if their epoch attribute already has the right number.
    set_again: tuple[str, ...] = ()
    # The generators that the trainer's `set_epoch` for this epoch drew from, as they were before that call.
    before_set_epoch: States = {}  # noqa: RUF012
    # The script is blocked until the workers have started, so a thread worker may briefly set the global generators.
    trainer_waits: bool = False
    shard_count: int = 0  # how many shards a `ShardedStream` had when the epoch began, if it has more now; else 0
    # The epoch was resumed from checkpoint format 1 to 3, and keeps the behaviour of those formats until it ends: in a
    # `ShardedStream`'s `read`, `get_worker_info()` gives the real worker and not worker 0 of 1, and a batch that fails
    # loses its samples.
    has_old_read_rules: bool = False


class FinishedEpoch(NamedTuple):
    """What a worker needs to check a resume from the very end of an epoch, by making one of its batches again."""

    carries_over: bool = False  # The next epoch would have reused the saved worker's dataset, and not a new copy.
    saved: Frozen | None = None  # the dataset's state at the end of the epoch
    # The saved run may have called the dataset's `set_epoch` in a way that the load could not repeat. If the batch
    # comes out differently, that may be the only cause, so the worker just logs it.
    may_lack_set_epoch: bool = False


class Check(NamedTuple):
    """Asks a resuming worker to make an already delivered batch again, to verify that its restored state is right."""

    check_batches: CheckBatches  # the batches to make again, with the checksums that they should have
    # Set if the saved epoch has no batch left. The worker then only checks `check_batches.first`, and begins no epoch.
    finished: FinishedEpoch | None = None


class Start(NamedTuple):
    """A request to begin or resume an epoch: from `state`, or from where the worker stands if that is None."""

    worker: int
    epoch: EpochStart
    state: WorkerState | None
    check: Check | None = None


class Task(NamedTuple):
    """A request to make one batch. For an iterable dataset, only `worker` and `size` are set."""

    worker: int
    indices: Any = None  # what the sampler gave for this batch
    places: Sequence[int] | None = None  # each sample's position in the epoch over all ranks, which seeds it
    positions: Sequence[int] = ()  # where the indices stand in this rank's own order; not sent to a process
    # the sampler's state before this batch, from which a resume can redraw it; not sent to a process
    origin: Any = None
    size: int = 0  # a stream's batch size, if the script has changed it
    is_check_batch: bool = False  # A resume may make this batch again to verify itself, so it needs a checksum.


Request = Start | Task


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    offset: int  # its position in the task's indices
    where: str  # such as "index 13"
    reason: str  # the error that it raised, as text


# What one batch cost: the seconds spent on fetching, on collating and on the snapshot, and the bytes of state sent.
Cost = tuple[float, float, float, int]

# What a later resume needs to make a batch again and compare it (see `CheckBatch`): the batch's checksum, the states of
# the main process's generators that it drew from, and whether making it again would reopen a finished shard.
Evidence = tuple[int, States, bool]


class Timing(NamedTuple):
    """Detailed timings of one batch. Only slow batches have them, since measuring would slow a fast one down."""

    computing: float  # seconds on a CPU
    waiting: float  # seconds blocked, as on I/O; time spent queueing for a core is not included
    durations: bytes = b""  # each sample's seconds as a float32, if the samples were loaded and timed one by one
    is_first: bool = False  # It is a new worker's first batch, so it may include the dataset's lazy set-up.
    was_overlapped: bool = False  # Its samples were read concurrently, as under `threads_per_worker`.


class Reply(NamedTuple):
    """A worker's answer to a `Start` or a `Task`.

    Every field but `batch` can always be pickled, so a batch that cannot be sent does not lose the state update.
    `split_reply` and `join_reply` depend on the order of the fields.
    """

    worker: int
    batch: Any = None
    samples: int = 0  # how many samples the batch has; 0 means that there is no batch
    update: StateUpdate | None = None  # how the worker's state changed, or None if it did not
    cost: Cost = (0.0, 0.0, 0.0, 0)
    failure: Failure | None = None  # the error to raise in the trainer in place of the batch
    skipped: Sequence[Skipped] = ()
    warnings: Sequence[str] = ()  # for the trainer to issue
    timing: Timing | None = None
    # Whether another worker might have made a different batch from the same task, because this worker has state, or
    # because the dataset asked which worker it is in.
    depends_on_worker: bool = False
    evidence: Evidence | None = None  # set if a resume may make this batch again to verify itself
    size: int = 0  # the batch's pickled size in bytes if it came from another process, or else 0


def split_request(request: Request) -> tuple[Any, bytes]:
    """Split a request for sending to a process: the user's objects (or None), and a pickled *label* with the rest."""
    if isinstance(request, Start):
        # Fast path, since a new epoch waits for this message. Without `state` and `check`, the request holds none of
        # the user's objects, so all of it goes into the label.
        if request.state is None and request.check is None:
            return None, pickle.dumps((request.worker, None, None, 0, False, *request.epoch), 5)
        return request, pickle.dumps((request.worker, None, None, 0, False), 5)
    indices = request.indices
    if type(indices) is list and _INT.issuperset(map(type, indices)):  # Fast path: a list of ints is safe in the label.
        return None, pickle.dumps((request.worker, indices, request.places, 0, request.is_check_batch), 5)
    return indices, pickle.dumps((request.worker, None, request.places, request.size, request.is_check_batch), 5)


def join_request(parcel: Parcel) -> Request | Reply:
    """Rebuild a request in the worker. If it cannot be unpickled, return the failed `Reply` to send back instead."""
    worker, indices, places, size, is_check_batch, *epoch = pickle.loads(parcel.label)
    if epoch:
        return Start(worker, EpochStart(*epoch), None)
    try:
        content = parcel.open()
    except Exception as cause:
        error = TypeError(f"what was sent to a worker pickles but cannot be unpickled: {cause!r}")
        error.__cause__ = cause
        return Reply(worker, failure=Failure(error, "while receiving a task", worker))
    if isinstance(content, Start):
        return content
    return new_record(Task, (worker, indices if content is None else content, places, (), None, size, is_check_batch))


def split_reply(reply: Reply, transport_seconds: float) -> tuple[Any, bytes]:
    """Split a reply for sending to the trainer: its batch, and a pickled *label* with all the other fields."""
    # `join_reply` passes the two slices on unread. They hold the fields between `samples` and `failure`, and the fields
    # between `failure` and `size`.
    label = reply.worker, reply.samples, reply.failure, transport_seconds, reply[3:5], reply[6:-1]
    return reply.batch, pickle.dumps(label, 5)


def join_reply(parcel: Parcel, request: Request) -> tuple[Reply, float, bool]:
    """Rebuild the reply to `request`. Also return the worker's `transport_seconds`, and whether the batch unpickled.

    If the batch could not be unpickled, the reply has a `failure` in its place, but still has the state `update`.
    """
    worker, samples, failure, seconds, before_failure, after_failure = pickle.loads(parcel.label)
    batch = None
    is_readable = True
    try:
        batch = parcel.open()
    except Exception as cause:
        raise_unless_it_recurs(cause, parcel.open)
        is_readable = False
        samples = 0
        failure = _unreadable(worker, request, cause)
    size = sum(map(len, parcel.buffers), len(parcel.pickled))
    fields = (worker, batch, samples, *before_failure, failure, *after_failure, size)
    return new_record(Reply, fields), seconds, is_readable


def _unreadable(worker: int, request: Request, cause: Exception) -> Failure:
    what = describe_indices(getattr(request, "indices", None))
    error = TypeError(f"what worker {worker} loaded for {what} pickles but cannot be unpickled: {cause!r}")
    error.__cause__ = cause.with_traceback(None)  # The traceback's frames would keep the workers alive.
    return Failure(error, "while receiving a batch", None)
