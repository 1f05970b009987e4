"""The places where handlers run: inline, in threads or in processes. A pool knows nothing of datasets.

Of `count` threads or processes, number `n % count` runs logical worker `n`.
"""

from .choice import start_processes
from .inline import InlinePool
from .lingering import await_busy_workers
from .pool import Cancellation, Cancelled, Handler, HandlerFactory, LooksAhead, Pool, ProcessDied, Queued, Where
from .supervisor import Supervisor, TimedOut
from .threads import ThreadPool

__all__ = [
    "Cancellation",
    "Cancelled",
    "Handler",
    "HandlerFactory",
    "InlinePool",
    "LooksAhead",
    "Pool",
    "ProcessDied",
    "Queued",
    "Supervisor",
    "ThreadPool",
    "TimedOut",
    "Where",
    "await_busy_workers",
    "start_processes",
]
