"""Runs handlers in the caller's own thread."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable

from ..messages import Reply, Request
from .pool import Handler, Pool, show_queue


class InlinePool(Pool):
    """Each request is handled at the moment that its reply is asked for."""

    is_inline = True

    def __init__(self, handlers: Iterable[Handler]) -> None:
        self._handlers = list(handlers)
        self._requests: list[deque[Request]] = [deque() for _ in self._handlers]
        super().__init__(len(self._handlers), 1)
        for handler, requests in zip(self._handlers, self._requests, strict=True):
            show_queue(handler, functools.partial(list, requests))

    def send(self, request: Request) -> None:
        self._requests[request.worker].append(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        assert worker is not None
        return self._handlers[worker].handle(self._requests[worker].popleft())

    def close(self) -> None:
        self._handlers.clear()
