"""The places where handlers run: inline, in threads or in processes. A pool knows nothing of datasets.

Of `count` threads or processes, number `n % count` runs logical worker `n`.
"""

from .choice import start_processes
from .inline import InlinePool
from .lingering import await_busy_workers
from .pool import Cancellation, Cancelled, Handler, HandlerFactory, Pool, ProcessDied, Where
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
    "Supervisor",
    "ThreadPool",
    "TimedOut",
    "Where",
    "await_busy_workers",
    "start_processes",
]
