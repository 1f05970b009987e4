"""Gives stopped workers time to finish what they are doing, while the trainer goes on.

Killing one in mid-sample could leave a lock held, or a cache file half written.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Protocol

from .pool import LINGER

_MAX_REAPERS = 8  # short epochs must not leave ever more processes behind


class Stopped(Protocol):
    """A worker that has been told to stop, and that no pool will use again."""

    def finish(self, deadline: float) -> None:
        """Wait for the worker until the deadline, and then end it."""

    def kill(self) -> None:
        """Any thread may call this."""


class _Reaper(threading.Thread):
    """When it ends, so have all of its workers. One that is still busy after `LINGER` seconds is killed."""

    def __init__(self, workers: Sequence[Stopped], busy_with: int | None) -> None:
        # At exit `multiprocessing` waits for its children, and a daemon goes on running while it does.
        super().__init__(name="stateful_dataloader-reaper", daemon=True)
        self.workers = workers
        self.busy_with = busy_with
        self._deadline = monotonic() + LINGER

    def run(self) -> None:
        for worker in self.workers:
            worker.finish(self._deadline)
        self.workers = ()


_reapers: deque[_Reaper] = deque()


def linger(workers: Sequence[Stopped], busy_with: int | None = None) -> None:
    """`busy_with` is the `id` of what they work on, if they are still at it."""
    if not workers:
        return
    reaper = _Reaper(workers, busy_with)
    try:
        reaper.start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        reaper.run()
        return
    _reapers.append(reaper)
    if len(_reapers) > _MAX_REAPERS:
        oldest = _reapers.popleft()
        if oldest is not threading.current_thread():
            oldest.join()


def await_busy_workers(subject: object, kill: bool = False) -> None:
    """See off the stopped workers that are still at work on `subject`."""
    for reaper in list(_reapers):
        if reaper.busy_with == id(subject) and reaper.is_alive():  # In a forked child it is not.
            if kill:
                for worker in reaper.workers:
                    worker.kill()
            reaper.join()
