"""The two messages of every batch as plain tuples, since pickling a named one looks up its class."""

from __future__ import annotations

from typing import Any

from ..messages import Cost, Open, Reply, Request, Task


def flatten_request(request: Request) -> Any:
    return request if isinstance(request, Open) else request[:3]


def rebuild_request(message: Any) -> Request:
    return message if isinstance(message, Open) else Task(*message)


def flatten_reply(reply: Reply, transport_seconds: float) -> Any:
    return reply[:4], tuple(reply.cost), reply[5:], transport_seconds


def rebuild_reply(message: Any) -> tuple[Reply, float]:
    head, cost, tail, transport_seconds = message
    return Reply._make((*head, Cost._make(cost), *tail)), transport_seconds
