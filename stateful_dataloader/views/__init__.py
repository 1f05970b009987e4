"""Tools for map-style datasets: lazy views, a list in shared memory, and batches as NumPy arrays."""

# The docstring is part of the user's reference, so the map of the files is here.
#
#   view.py          View: the public methods, and the checks of their arguments
#   layers.py        what a view is made of: one layer for each slice, shuffle, map and so on
#   shared_list.py   SharedList
#   collate.py       numpy_collate

from .collate import numpy_collate
from .shared_list import SharedList
from .view import View

__all__ = ["SharedList", "View", "numpy_collate"]
