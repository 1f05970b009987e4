"""What the adapters for libraries of streams have in common."""

from __future__ import annotations

import sys
from typing import Any, ClassVar

from torch.utils.data import IterableDataset

from ..engine.adapter import StateAdapter
from ..introspection.walk import walk
from ..protocols import read_epoch

REPLAYED = "A resume reads the epoch again up to the checkpoint, which is exact but takes as long as loading it did."


class LibraryAdapter(StateAdapter):
    """Knows the library's objects that a stream is, or holds, by their paths from it.

    These libraries count epochs deep inside, where no `state_dict` looks, so it saves those counts.
    """

    package: ClassVar[str]
    epoch_attribute: ClassVar[str]

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._found: dict[str, Any] = {}
        self.look_again()

    def look_again(self) -> None:
        if self.package in sys.modules and isinstance(self._target, IterableDataset):
            self._found = {path: part for path, part in walk(self._target) if self._is_librarys(part)}

    def read_epochs(self) -> dict[str, int]:
        if not self._found:
            return {}
        is_in_charge = read_epoch(self._target) is not None  # of the parts that have `set_epoch` too
        epochs = {}
        for path, part in self._found.items():
            epoch = getattr(part, self.epoch_attribute, None)
            if type(epoch) is int and not (is_in_charge and hasattr(part, "set_epoch")):
                epochs[path] = epoch
        return epochs

    def write_epochs(self, epochs: dict[str, int]) -> None:
        for path in epochs.keys() & self._found.keys():
            self._write_epoch(self._found[path], epochs[path])

    def _is_librarys(self, value: object) -> bool:
        return any(str(kind.__module__).partition(".")[0] == self.package for kind in type(value).__mro__)

    def _write_epoch(self, part: Any, epoch: int) -> None:
        setattr(part, self.epoch_attribute, epoch)
