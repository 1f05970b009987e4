"""The places where handlers run: inline, in threads or in processes. A pool knows nothing of datasets.

A *host* is one thread or one process. Logical worker `n` runs on host `n % hosts`.
"""

from .choice import start_processes
from .inline import InlinePool
from .lingering import await_busy_workers
from .pool import Cancellation, Cancelled, Handler, HandlerFactory, HostDied, Pool, Where
from .supervisor import Supervisor, TimedOut
from .threads import ThreadPool

__all__ = [
    "Cancellation",
    "Cancelled",
    "Handler",
    "HandlerFactory",
    "HostDied",
    "InlinePool",
    "Pool",
    "Supervisor",
    "ThreadPool",
    "TimedOut",
    "Where",
    "await_busy_workers",
    "start_processes",
]
