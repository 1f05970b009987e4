"""Pools: the places where lanes run. Lane `n` runs on host `n % hosts`."""

from .inline import InlinePool
from .pool import HostDied, Pool
from .processes import ProcessPool
from .threads import ThreadPool

__all__ = ["HostDied", "InlinePool", "Pool", "ProcessPool", "ThreadPool"]
