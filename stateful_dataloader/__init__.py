"""A fast drop-in replacement for PyTorch's `DataLoader` that resumes exactly from a checkpoint."""

from .engine.lanes.worker_info import get_worker_info
from .errors import ResumeWarning, StateError
from .loader import StatefulDataLoader
from .state.protocol import Stateful
from .streams import ShardedStream

DataLoader = StatefulDataLoader

__all__ = [
    "DataLoader",
    "ResumeWarning",
    "ShardedStream",
    "StateError",
    "Stateful",
    "StatefulDataLoader",
    "get_worker_info",
]
