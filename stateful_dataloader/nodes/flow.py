"""Nodes that choose which items get through, and how often."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import check_integer
from .base import BaseNode, State, T
from .snapshots import Snapshot
from .stage import Step, call


class Filter(Step[T]):
    """The items of `source_node` for which `filter_fn(item)` is true."""

    _kind = "filter"

    def __init__(self, source_node: BaseNode[T], filter_fn: Callable[[T], object]) -> None:
        super().__init__(source_node)
        self.filter_fn = filter_fn

    def next(self) -> T:
        while True:
            item: T = next(self.source)
            if call(self.filter_fn, item):
                return item


class Header(Step[T]):
    """The first `n` items of the source, each time that it starts."""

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


class Cycler(Step[T]):
    """The source `max_cycles` times over, or without end. It ends if the source is empty."""

    _kind = "cycler"
    _cycle: int
    _is_empty: bool  # so far, in this cycle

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
