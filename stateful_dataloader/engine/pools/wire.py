"""Splits each message into a label, which always unpickles, and the user's objects, which may not.

The labels of every batch are plain tuples, since pickling a named one looks up its class.
"""

from __future__ import annotations

import pickle
from typing import Any

from ...checkpoint.records import new_record
from ...introspection.probing import raise_unless_it_recurs
from ...transport.codec import Parcel
from ..failure import Failure, describe_indices
from ..messages import EpochStart, Reply, Request, Start, Task

_INT = frozenset({int})


def split_request(request: Request) -> tuple[Any, bytes]:
    if isinstance(request, Start):
        # Plain values need no pickler of ours, and the next epoch waits for this.
        if request.state is None and request.check is None:
            return None, pickle.dumps((request.worker, None, None, False, *request.epoch), 5)
        return request, pickle.dumps((request.worker, None, None, False), 5)
    indices = request.indices
    if type(indices) is list and _INT.issuperset(map(type, indices)):  # no buffers to look for, and nothing to fail
        return None, pickle.dumps((request.worker, indices, request.places, request.is_check_batch), 5)
    return indices, pickle.dumps((request.worker, None, request.places, request.is_check_batch), 5)


def join_request(parcel: Parcel) -> Request | Reply:
    """The request, or the reply to one that cannot be read."""
    worker, indices, places, is_check_batch, *epoch = pickle.loads(parcel.label)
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
    return new_record(Task, (worker, indices if content is None else content, places, (), None, is_check_batch))


def split_reply(reply: Reply, transport_seconds: float) -> tuple[Any, bytes]:
    """The label has all fields but the batch and its size. Those that `join_reply` only passes on go in two runs."""
    label = reply.worker, reply.samples, reply.failure, transport_seconds, reply[3:5], reply[6:-1]
    return reply.batch, pickle.dumps(label, 5)


def join_reply(parcel: Parcel, request: Request) -> tuple[Reply, float, bool]:
    """The reply, its time in transport, and whether its batch could be read."""
    worker, samples, failure, seconds, before_failure, after_failure = pickle.loads(parcel.label)
    batch = None
    is_whole = True
    try:
        batch = parcel.open()
    except Exception as cause:
        raise_unless_it_recurs(cause, parcel.open)
        is_whole = False
        samples = 0
        failure = _unreadable(worker, request, cause)
    size = sum(map(len, parcel.buffers), len(parcel.pickled))
    fields = (worker, batch, samples, *before_failure, failure, *after_failure, size)
    return new_record(Reply, fields), seconds, is_whole


def _unreadable(worker: int, request: Request, cause: Exception) -> Failure:
    what = describe_indices(getattr(request, "indices", None))
    error = TypeError(f"what worker {worker} loaded for {what} pickles but cannot be unpickled: {cause!r}")
    error.__cause__ = cause.with_traceback(None)  # whose frames would keep the workers alive
    return Failure(error, "while receiving a batch", None)
