"""A shuffle buffer whose snapshots cost the same at any size."""

from __future__ import annotations

import copy
from typing import Any

from ..checkpoint.generators import derive_seed
from ..errors import check_integer
from .base import BaseNode, State, T
from .snapshots import Deferred, Snapshot, keep, thaw
from .stage import Clock, Placement, Step

_WHAT = "an item in a Shuffler's buffer"


class Shuffler(Step[T]):
    """Yields a random one of the next `buffer_size` items, in another order each time that it starts.

    Without a `seed` it draws one from torch's global generator, once. The buffer is part of the state, since a
    resume could not be exact without it. So `store_buffer`, which torchdata has, changes nothing.
    """

    _kind = "shuffler"
    _buffer: _Buffer
    _yielded: int
    _drained: bool

    def __init__(
        self, source_node: BaseNode[T], buffer_size: int = 1024, seed: int | None = None, *, store_buffer: bool = True
    ) -> None:
        super().__init__(source_node)
        self.buffer_size = check_integer("buffer_size", buffer_size, least=1)
        self.seed = seed
        self.store_buffer = store_buffer
        self._clock = Clock(seed)

    def next(self) -> T:
        self._clock.start()
        buffer = self._buffer
        while not self._drained and len(buffer.cells) < self.buffer_size:
            try:
                buffer.add(next(self.source))
            except StopIteration:
                self._drained = True
        if not buffer.cells:
            raise StopIteration
        self._yielded += 1
        item: T = buffer.remove(derive_seed(self._key, self._yielded) % len(buffer.cells))
        return item

    def _save(self) -> dict[str, Snapshot]:
        own = {"clock": self._clock.save(), "yielded": self._yielded, "drained": self._drained}
        return super()._save() | own | {"buffer": self._buffer.snapshot()}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._clock.restore(state)
        self._key = self._clock.key()
        self._yielded = state["yielded"] if state else 0
        self._drained = state["drained"] if state else False
        self._buffer = _Buffer(copy.deepcopy(state["buffer"]) if state else [])

    def _place(self, placement: Placement) -> None:
        self._clock.place(placement)


class _Cell:
    """An item. It is copied only if it leaves, to be changed perhaps, while a snapshot may still need it."""

    __slots__ = ("content", "snapshots_before")

    def __init__(self, item: Any, snapshots_before: int) -> None:
        self.content: tuple[bool, Any] = False, item  # whether it is kept; one field, as threads race for it
        self.snapshots_before = snapshots_before

    def keep_copy(self) -> None:
        """The item is about to leave."""
        _, item = self.content
        self.content = True, keep(item, _WHAT)

    def read(self) -> Any:
        is_kept, value = self.content
        kept = value if is_kept else keep(value, _WHAT)
        is_kept, value = self.content  # It may have left in the meantime.
        return thaw(value if is_kept else kept)


class _Buffer:
    """Snapshots share one copy of the cells and one journal of the changes since, which only grows."""

    def __init__(self, items: list[Any]) -> None:
        self.cells = [_Cell(item, 0) for item in items]
        self._snapshots = 0
        self._base: tuple[_Cell, ...] = ()
        self._journal: list[_Cell | int] | None = None

    def add(self, item: Any) -> None:
        self._change(_Cell(item, self._snapshots))

    def remove(self, slot: int) -> Any:
        cell = self.cells[slot]
        _, item = cell.content
        if cell.snapshots_before < self._snapshots:
            cell.keep_copy()
        self._change(slot)
        return item

    def snapshot(self) -> Snapshot:
        if self._journal is None:
            self._base = tuple(self.cells)
            self._journal = []
        self._snapshots += 1
        base = self._base
        journal = self._journal
        length = len(self._journal)

        def items() -> list[Any]:
            cells = list(base)
            for change in journal[:length]:
                _apply(cells, change)
            return [cell.read() for cell in cells]

        return Deferred(items)

    def _change(self, change: _Cell | int) -> None:
        _apply(self.cells, change)
        if self._journal is not None:
            self._journal.append(change)
            if len(self._journal) > len(self._base) // 4:
                self._base = ()
                self._journal = None


def _apply(cells: list[_Cell], change: _Cell | int) -> None:
    if isinstance(change, int):
        cells[change] = cells[-1]
        cells.pop()
    else:
        cells.append(change)
