"""Pools: the places where lanes run. Lane `n` runs on host `n % hosts`."""

from .choice import start_processes
from .inline import InlinePool
from .lingering import await_busy_workers
from .pool import HostDied, Pool
from .threads import ThreadPool

__all__ = ["HostDied", "InlinePool", "Pool", "ThreadPool", "await_busy_workers", "start_processes"]
