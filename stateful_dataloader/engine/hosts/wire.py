"""Splits each message into a label, which always unpickles, and the user's objects, which may not.

The labels of every batch are plain tuples, since pickling a named one looks up its class.
"""

from __future__ import annotations

import pickle
from typing import Any

from ...probing import raise_unless_it_recurs
from ...transport.codec import Parcel
from ..lanes.failure import Failure, describe_indices
from ..messages import Cost, Open, Reply, Request, Task

_INT = frozenset({int})


def split_request(request: Request) -> tuple[Any, bytes]:
    if isinstance(request, Open):
        return request, pickle.dumps((request.lane, None, None), 5)
    indices = request.indices
    if type(indices) is list and _INT.issuperset(map(type, indices)):  # no buffers to look for, and nothing to fail
        return None, pickle.dumps((request.lane, indices, request.places), 5)
    return indices, pickle.dumps((request.lane, None, request.places), 5)


def join_request(parcel: Parcel) -> Request | Reply:
    """The request, or the reply to one that cannot be read."""
    lane, indices, places = pickle.loads(parcel.label)
    try:
        content = parcel.open()
    except Exception as cause:
        error = TypeError(f"what was sent to a worker pickles but cannot be unpickled: {cause!r}")
        error.__cause__ = cause
        return Reply(lane, failure=Failure(error, "while receiving a task", lane))
    if isinstance(content, Open):
        return content
    return Task(lane, indices if content is None else content, places)


def split_reply(reply: Reply, transport_seconds: float) -> tuple[Any, bytes]:
    lane, batch, samples, report, cost, failure, skipped, warning = reply
    return batch, pickle.dumps((lane, samples, report, tuple(cost), failure, skipped, warning, transport_seconds), 5)


def join_reply(parcel: Parcel, request: Request) -> tuple[Reply, float, bool]:
    """The reply, its time in transport, and whether its batch could be read."""
    lane, samples, report, cost, failure, skipped, warning, transport_seconds = pickle.loads(parcel.label)
    try:
        batch, is_whole = parcel.open(), True
    except Exception as cause:
        raise_unless_it_recurs(cause, parcel.open)
        batch, is_whole = None, False
        samples, failure = 0, _unreadable(lane, request, cause)
    return Reply(lane, batch, samples, report, Cost._make(cost), failure, skipped, warning), transport_seconds, is_whole


def _unreadable(lane: int, request: Request, cause: Exception) -> Failure:
    what = describe_indices(getattr(request, "indices", None))
    error = TypeError(f"what worker {lane} loaded for {what} pickles but cannot be unpickled: {cause!r}")
    error.__cause__ = cause.with_traceback(None)  # whose frames would keep the workers alive
    return Failure(error, "while receiving a batch", None)
