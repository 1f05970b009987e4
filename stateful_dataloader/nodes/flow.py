"""Nodes that choose which items get through, how often, and in what order."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ..checkpoint.generators import derive_seed
from ..errors import check_integer
from .base import BaseNode, OneSourceNode, PassClock, call_user_fn
from .format import Deferred, Snapshot, State, frozen_copy, thaw
from .graph import Placement, T

_BUFFERED_ITEM = "an item in a Shuffler's buffer"  # how the error names an item that cannot be pickled


class Filter(OneSourceNode[T]):
    """Yields the items of `source_node` for which `filter_fn(item)` is true."""

    _kind = "filter"

    def __init__(self, source_node: BaseNode[T], filter_fn: Callable[[T], object]) -> None:
        super().__init__(source_node)
        self.filter_fn = filter_fn

    def next(self) -> T:
        while True:
            item: T = next(self.source)
            if call_user_fn(self.filter_fn, item):
                return item

    def _function(self) -> object:
        return self.filter_fn


class Header(OneSourceNode[T]):
    """Yields only the first `n` items of the source, each time that it starts."""

    _kind = "header"

    def __init__(self, source_node: BaseNode[T], n: int) -> None:
        super().__init__(source_node)
        self.n = check_integer("n", n, least=0)

    def next(self) -> T:
        if self._yielded >= self.n:
            raise StopIteration
        item: T = next(self.source)
        self._yielded += 1
        return item

    def _save(self) -> dict[str, Snapshot]:
        return super()._save() | {"yielded": self._yielded}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._yielded: int = state["yielded"] if state else 0


class Cycler(OneSourceNode[T]):
    """Repeats the source `max_cycles` times, or for ever if that is None. It stops early if a cycle has no items."""

    _kind = "cycler"
    _cycle: int
    _is_empty: bool  # whether the current cycle has yielded nothing so far

    def __init__(self, source_node: BaseNode[T], max_cycles: int | None = None) -> None:
        super().__init__(source_node)
        self.max_cycles = None if max_cycles is None else check_integer("max_cycles", max_cycles, least=1)

    def next(self) -> T:
        while True:
            try:
                item: T = next(self.source)
            except StopIteration:
                if self._is_empty or (self.max_cycles is not None and self._cycle + 1 >= self.max_cycles):
                    raise
            else:
                self._is_empty = False
                return item
            self.source.reset(None)
            self._cycle += 1
            self._is_empty = True

    def _save(self) -> dict[str, Snapshot]:
        return super()._save() | {"cycle": self._cycle, "empty": self._is_empty}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._cycle = state["cycle"] if state else 0
        self._is_empty = state["empty"] if state else True


class Shuffler(OneSourceNode[T]):
    """Shuffles by yielding a random one of the next `buffer_size` items, in a new order each time that it starts.

    Without a `seed`, it draws one from torch's global generator, once. The buffer is always part of the state, since a
    resume could not be exact without it. `store_buffer` is accepted because torchdata has it, and changes nothing.
    """

    _kind = "shuffler"
    _buffer: _Buffer
    _yielded: int
    _drained: bool  # whether the source has ended, so that only the buffer is left

    def __init__(
        self, source_node: BaseNode[T], buffer_size: int = 1024, seed: int | None = None, *, store_buffer: bool = True
    ) -> None:
        super().__init__(source_node)
        self.buffer_size = check_integer("buffer_size", buffer_size, least=1)
        self.seed = seed
        self.store_buffer = store_buffer
        self._clock = PassClock(seed)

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
        item: T = buffer.remove(derive_seed(self._pass_seed, self._yielded) % len(buffer.cells))
        return item

    def _save(self) -> dict[str, Snapshot]:
        own = {"clock": self._clock.save(), "yielded": self._yielded, "drained": self._drained}
        return super()._save() | own | {"buffer": self._buffer.snapshot()}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._clock.restore(state)
        self._pass_seed = self._clock.pass_seed()
        self._yielded = state["yielded"] if state else 0
        self._drained = state["drained"] if state else False
        self._buffer = _Buffer(copy.deepcopy(state["buffer"]) if state else [])

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._clock.place(placement)


class _Buffer:
    """A shuffle buffer whose snapshots cost the same on average at any size.

    Snapshots share one earlier copy of the buffer, and one journal of the additions and removals since that copy. The
    journal only grows, so a snapshot just notes its length, and rebuilds the buffer only if it is turned into a state.
    """

    def __init__(self, items: list[Any]) -> None:
        self.cells = [_Cell(item, 0) for item in items]
        self._snapshots = 0  # how many have been taken
        self._base: tuple[_Cell, ...] = ()  # the cells as they were when the journal began
        self._journal: list[_Cell | int] | None = None  # None until the next snapshot begins a new one

    def add(self, item: Any) -> None:
        self._change(_Cell(item, self._snapshots))

    def remove(self, slot: int) -> Any:
        cell = self.cells[slot]
        _, item = cell.content
        if cell.snapshots_before < self._snapshots:  # A snapshot holds this item, which the consumer may modify.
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
            if len(self._journal) > len(self._base) // 4:  # A long journal would keep yielded items in memory.
                self._base = ()
                self._journal = None


class _Cell:
    """One buffered item.

    If a snapshot includes the item, the cell keeps a copy when it is yielded, since the consumer may then modify it.
    """

    __slots__ = ("content", "snapshots_before")

    def __init__(self, item: Any, snapshots_before: int) -> None:
        # (False, the item) or (True, a copy of it). One field, so that another thread never sees half of a change.
        self.content: tuple[bool, Any] = False, item
        self.snapshots_before = snapshots_before  # how many snapshots the buffer had taken when the item came in

    def keep_copy(self) -> None:
        """Replace the item with a copy, just before the item is yielded."""
        _, item = self.content
        self.content = True, frozen_copy(item, _BUFFERED_ITEM)

    def read(self) -> Any:
        """Return a copy of the item as it was in the buffer."""
        is_kept, value = self.content
        kept = value if is_kept else frozen_copy(value, _BUFFERED_ITEM)
        # Read it again: if another thread yielded the item while it was being copied, use the copy that thread kept.
        is_kept, value = self.content
        return thaw(value if is_kept else kept)


def _apply(cells: list[_Cell], change: _Cell | int) -> None:
    """Append a cell, or remove the cell at an index by moving the last one into its slot."""
    if isinstance(change, int):
        cells[change] = cells[-1]
        cells.pop()
    else:
        cells.append(change)
