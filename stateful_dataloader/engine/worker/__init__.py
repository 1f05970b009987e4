"""A logical worker, and all that runs inside one: fetching, collating, snapshots and the user's own objects."""

from .config import WorkerConfig
from .factory import WorkerFactory, make_local_worker
from .worker import Worker

__all__ = ["Worker", "WorkerConfig", "WorkerFactory", "make_local_worker"]
