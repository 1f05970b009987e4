"""Each library's loaders, built as its tutorials build them. A file's `PROGRAMS` take a folder and a worker count."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Program(NamedTuple):
    loader: Any
    values: Callable[[Any], Any]  # the tensor in a batch that shows its order and its augmentation
    reader: Any = None  # what the loop iterates, if that is a wrapper which reads ahead of it
