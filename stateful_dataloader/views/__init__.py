"""Lazy views of map-style datasets, a list in shared memory, and batches as NumPy arrays."""

from .collate import numpy_collate
from .shared_list import SharedList
from .view import View

__all__ = ["SharedList", "View", "numpy_collate"]
