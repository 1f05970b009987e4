"""The state of a sampler whose order follows from its epoch: that epoch, and a count."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ..errors import StateError

T = TypeVar("T")


def read_count(state: Mapping[str, Any], key: str) -> int:
    count = state.get(key)
    if type(count) is not int or count < 0:
        raise StateError(f"a sampler's state needs a count that is not negative under {key!r}, found {count!r}")
    return count


class CountingSampler:
    """A loaded position is used once, and only in the epoch that it was saved in."""

    epoch: int
    yielded: int = 0
    next_yielded: int | None = None  # where the next epoch starts, after a load
    _loaded_epoch: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how much of it has been yielded."""
        if self.next_yielded is None:
            return {"yielded": self.yielded, "epoch": self.epoch}
        return {"yielded": self.next_yielded, "epoch": self._loaded_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on from there, unless `set_epoch` names another epoch first."""
        self.next_yielded = read_count(state_dict, "yielded")
        self.epoch = state_dict.get("epoch", self.epoch)
        self._loaded_epoch = self.epoch

    def set_epoch(self, epoch: int) -> None:
        """Give this epoch's order from now on."""
        if epoch != self.epoch:
            self.yielded = 0
        self.epoch = epoch

    def _start_count(self) -> int:
        is_loaded_epoch = self._loaded_epoch in (None, self.epoch)
        self.yielded = (self.next_yielded or 0) if is_loaded_epoch else 0
        self.next_yielded = None
        self._loaded_epoch = None
        return self.yielded

    def _set_count(self, yielded: int) -> None:
        self.yielded = yielded

    def _count(self, indices_from: Callable[[int], Iterable[T]]) -> Iterator[T]:
        for index in indices_from(self._start_count()):
            self.yielded += 1
            yield index
