"""The base class of the adapters for libraries of streams."""

from __future__ import annotations

import sys
from typing import Any, ClassVar

from torch.utils.data import IterableDataset

from ..engine.adapter import StateAdapter
from ..introspection.walk import walk
from ..protocols import read_epoch

# A sentence for the warning that `why_replayed` returns.
REPLAYED = "A resume reads the epoch again up to the checkpoint, which is exact but takes as long as loading it did."


def is_from(value: object, module: str) -> bool:
    """Whether the class of `value`, or one of its base classes, is defined in `module` or in a module below it."""
    return any(f"{kind.__module__}.".startswith(f"{module}.") for kind in type(value).__mro__)


class LibraryAdapter(StateAdapter):
    """An adapter that finds its library's objects in a user's stream, and saves their epoch counters.

    These libraries count epochs in objects deep inside a stream, and no `state_dict()` includes those counters. A
    subclass sets the two class attributes, and its hooks inspect `_objects`.
    """

    package: ClassVar[str]  # the name under which the library is imported
    epoch_attribute: ClassVar[str]  # the attribute in which the library's objects count their epochs
    # If they advance that attribute themselves with each pass: its value before the first. Otherwise None.
    first_count: ClassVar[int | None] = None

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        # The library's objects in the dataset `target`, itself included, by attribute path. Empty if it is map-style.
        self._objects: dict[str, Any] = {}
        self.rescan()

    def rescan(self) -> None:
        if self.package in sys.modules and isinstance(self._target, IterableDataset):
            self._objects = {path: part for path, part in walk(self._target) if self._belongs_to_library(part)}

    def read_epochs(self) -> dict[str, int]:
        if not self._objects:
            return {}
        # If the user's dataset has `set_epoch` and an epoch attribute, the loader saves that epoch. We assume that the
        # dataset forwards `set_epoch` to inner objects that have the method, so their counters are left out here.
        target_has_epoch = read_epoch(self._target) is not None
        epochs = {}
        for path, part in self._objects.items():
            epoch = getattr(part, self.epoch_attribute, None)
            if type(epoch) is int and not (target_has_epoch and hasattr(part, "set_epoch")):
                epochs[path] = epoch
        return epochs

    def write_epochs(self, epochs: dict[str, int]) -> None:
        for path in epochs.keys() & self._objects.keys():
            self._write_epoch(self._objects[path], epochs[path])

    def align_epochs(self, number: int, is_new_copy: bool, was_set: bool) -> None:
        # Never lower a count. A stream that repeats itself within an epoch is ahead of the loader, and setting it back
        # would give an order that it has given before.
        for path, part in self._objects.items() if self.first_count is not None else ():
            count = getattr(part, self.epoch_attribute, None)
            if type(count) is int and not (was_set and hasattr(part, "set_epoch")):
                wanted = self._count_in_epoch_0(path, is_new_copy) + number
                if count < wanted:
                    self._write_epoch(part, wanted)

    def _count_in_epoch_0(self, path: str, is_new_copy: bool) -> int:
        assert self.first_count is not None
        return self.first_count

    def _belongs_to_library(self, value: object) -> bool:
        return is_from(value, self.package)

    def _write_epoch(self, part: Any, epoch: int) -> None:
        setattr(part, self.epoch_attribute, epoch)
