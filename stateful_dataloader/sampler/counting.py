"""The base of the samplers whose order depends only on the epoch, so that their state is that epoch and a count."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ..errors import StateError

T = TypeVar("T")


class CountingSampler:
    """A mixin that saves a sampler's epoch and how many indices it has yielded.

    A subclass's `__iter__` returns `self._count(indices_from)`. A loaded position is used by the next iteration only,
    and only if the sampler is still in the epoch that it was saved in. After loading `{"epoch": 3, "yielded": 100}`,
    the next iteration begins at position 100, but after `set_epoch(4)` it would begin at 0.
    """

    epoch: int
    yielded: int = 0
    next_yielded: int | None = None  # the position from `load_state_dict`, until the next iteration starts from it
    _loaded_epoch: int | None = None  # the epoch that `next_yielded` belongs to

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, and how many of its indices have been yielded."""
        if self.next_yielded is None:
            return {"yielded": self.yielded, "epoch": self.epoch}
        return {"yielded": self.next_yielded, "epoch": self._loaded_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on from the saved position, unless `set_epoch` names another epoch first."""
        self.next_yielded = read_count(state_dict, "yielded")
        self.epoch = state_dict.get("epoch", self.epoch)
        self._loaded_epoch = self.epoch

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch's order from the next iteration on."""
        if epoch != self.epoch:
            self.yielded = 0
        self.epoch = epoch

    def _start_count(self) -> int:
        """Begin an iteration, and return the position to begin at: a loaded one, or 0."""
        is_loaded_epoch = self._loaded_epoch in (None, self.epoch)
        self.yielded = (self.next_yielded or 0) if is_loaded_epoch else 0
        self.next_yielded = None
        self._loaded_epoch = None
        return self.yielded

    def _set_count(self, yielded: int) -> None:
        """Set the count of yielded indices. A loader calls this, since it computes the order without iterating."""
        self.yielded = yielded

    def _count(self, indices_from: Callable[[int], Iterable[T]]) -> Iterator[T]:
        """Yield and count the indices of `indices_from(start)`, where `start` is a loaded position or 0."""
        for index in indices_from(self._start_count()):
            self.yielded += 1
            yield index


def read_count(state: Mapping[str, Any], key: str) -> int:
    """Return `state[key]`, or raise `StateError` if that is not an integer of at least 0."""
    count = state.get(key)
    if type(count) is not int or count < 0:
        raise StateError(f"a sampler's state needs a count that is not negative under {key!r}, found {count!r}")
    return count
