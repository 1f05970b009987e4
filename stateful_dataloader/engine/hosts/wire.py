"""The two messages of every batch as plain tuples, since pickling a named one looks up its class."""

from __future__ import annotations

import pickle
from typing import Any

from ...transport.channel import Channel, Parcel
from ..messages import Cost, Open, Reply, Request, Task


def pack_request(channel: Channel, request: Request) -> Parcel:
    if isinstance(request, Open):
        return channel.pack(request)
    indices = request.indices
    if indices is None or (type(indices) is list and indices and type(indices[0]) is int):
        return Parcel(pickle.dumps(request[:3], 5), [])  # no buffers to look for
    return channel.pack(request[:3])


def rebuild_request(message: Any) -> Request:
    return message if isinstance(message, Open) else Task(*message)


def flatten_reply(reply: Reply, transport_seconds: float) -> Any:
    return reply[:4], tuple(reply.cost), reply[5:], transport_seconds


def rebuild_reply(message: Any) -> tuple[Reply, float]:
    head, cost, tail, transport_seconds = message
    return Reply._make((*head, Cost._make(cost), *tail)), transport_seconds
