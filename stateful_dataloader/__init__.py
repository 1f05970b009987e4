"""A fast drop-in replacement for PyTorch's `DataLoader` that resumes exactly from a checkpoint."""

from .conversion import make_stateful
from .engine.worker.context import get_worker_info
from .errors import ResumeWarning, StateError
from .loader import StatefulDataLoader
from .protocols import Stateful
from .saved_datasets import dataset_states
from .streams import ShardedStream
from .torchdata_alias import replace_torchdata

DataLoader = StatefulDataLoader

__all__ = [
    "DataLoader",
    "ResumeWarning",
    "ShardedStream",
    "StateError",
    "Stateful",
    "StatefulDataLoader",
    "dataset_states",
    "get_worker_info",
    "make_stateful",
    "replace_torchdata",
]
