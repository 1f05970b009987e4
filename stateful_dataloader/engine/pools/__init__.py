"""Runs workers inline, in threads or in processes, and replaces those that die or stall.

Nothing here knows about datasets. A worker is any `Handler`, an object that turns a request into a reply, so the loader
and the parallel nodes share these pools.

| File            | What it does                                                                      |
|-----------------|-----------------------------------------------------------------------------------|
| `pool.py`       | defines `Pool` and `Handler`, and the inline pool; read it first                  |
| `supervisor.py` | matches requests with replies, and sends requests again after a restart           |
| `restarts.py`   | decides when a silent worker has stalled, and whether a dead one is restarted     |
| `heartbeat.py`  | lets a worker show that it is making progress during a long resume                |
| `threads.py`    | the pool of threads                                                               |
| `processes.py`  | what both pools of processes share: starting, receiving, stopping                 |
| `linux.py`      | the pool of processes that uses sockets and shared memory                         |
| `portable.py`   | the pool of processes that uses pipes, for macOS and Windows                      |
| `child.py`      | starts, watches and ends one process                                              |
| `spawning.py`   | pickles the dataset for processes that are not forked                             |
| `serve.py`      | the main loop of a worker process                                                 |
| `signals.py`    | keeps the job's signals away from workers, and reads the stack of a stuck process |
"""

from __future__ import annotations

import os
import sys
from typing import Any

from .pool import (
    Cancellation,
    Cancelled,
    Handler,
    HandlerFactory,
    InlinePool,
    Pool,
    ProcessDied,
    QueueAware,
    Queued,
    Where,
)
from .portable import PortablePool
from .processes import await_busy_workers
from .supervisor import Supervisor, TimedOut
from .threads import ThreadPool

__all__ = [
    "Cancellation",
    "Cancelled",
    "Handler",
    "HandlerFactory",
    "InlinePool",
    "Pool",
    "ProcessDied",
    "QueueAware",
    "Queued",
    "Supervisor",
    "ThreadPool",
    "TimedOut",
    "Where",
    "await_busy_workers",
    "start_processes",
]

_TRANSPORT_VARIABLE = "STATEFUL_DATALOADER_TRANSPORT"


def start_processes(factory: HandlerFactory, count: int, context: Any) -> Pool:
    """Start a pool of `count` processes: the Linux pool where possible, and otherwise the portable one.

    `context` is a `multiprocessing` context, or None for the default.
    """
    transport = os.environ.get(_TRANSPORT_VARIABLE) or "auto"
    if transport not in ("auto", "portable"):
        raise ValueError(f'{_TRANSPORT_VARIABLE} must be "auto" or "portable", got {transport!r}')
    if transport == "portable" or sys.platform != "linux":
        return PortablePool(factory, count, context)
    from .linux import LinuxPool  # Imported here, because it needs modules that only Linux has.

    return LinuxPool(factory, count, context)
