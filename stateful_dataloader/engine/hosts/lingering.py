"""Gives stopped workers time to finish what they do in the background, while the trainer goes on."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic

_LINGER = 5.0  # seconds, as under torch
_MAX_POOLS = 8  # that linger at once; short epochs must not pile up processes

_reapers: deque[threading.Thread] = deque()


def linger(finishers: Sequence[Callable[[float], None]]) -> None:
    """Each finisher waits for one worker until a deadline, and then ends it."""
    deadline = monotonic() + _LINGER

    def finish_all() -> None:
        for finish in finishers:
            finish(deadline)

    # At exit `multiprocessing` waits for its children, and this thread goes on running while it does.
    reaper = threading.Thread(target=finish_all, name="stateful_dataloader-reaper", daemon=True)
    try:
        reaper.start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        finish_all()
        return
    _reapers.append(reaper)
    if len(_reapers) > _MAX_POOLS and (oldest := _reapers.popleft()) is not threading.current_thread():
        oldest.join()
