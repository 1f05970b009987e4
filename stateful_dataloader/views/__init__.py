"""Lazy views of map-style datasets, and batches as NumPy arrays."""

from .collate import numpy_collate
from .view import View

__all__ = ["View", "numpy_collate"]
