"""Nodes that gather items into batches, and take batches apart.

Items that have been read but not yielded are part of the state, so an error in the source loses none of them.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from torch.utils.data import default_collate

from ..errors import DATA_ERRORS, check_integer
from .base import BaseNode, BuiltinNode, OneSourceNode, call_user_fn
from .format import Deferred, Snapshot, State, frozen_copy, thaw
from .graph import T


class _Gatherer(OneSourceNode[T]):
    """The base of the batching nodes. Items that are read and not yet yielded wait in `_pending`, which is saved."""

    _kind = "batcher"
    _pending: list[Any]

    def _gather(self, size: int, drop_last: bool) -> list[Any]:
        """Return the next `size` items. If fewer are left, return those, or raise `StopIteration` under `drop_last`."""
        pending = self._pending
        source = self.source
        # For speed: lists and samplers can give a batch in one call.
        if isinstance(source, BuiltinNode) and not pending:
            pending += source._read_many(size)
        try:
            for _ in range(size - len(pending)):
                pending.append(next(source))
        except StopIteration:
            if drop_last or not pending:
                pending.clear()
                raise
        return self._release(size)

    def _release(self, size: int) -> list[Any]:
        """Remove the first `size` pending items and return them."""
        batch = self._pending[:size]
        self._pending = self._pending[size:]
        return batch

    def _save(self) -> dict[str, Snapshot]:
        pending = frozen_copy(self._pending, "an item that waits for its batch") if self._pending else ()
        return super()._save() | {"pending": pending}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._pending = copy.deepcopy(state["pending"]) if state else []


class Batcher(_Gatherer[list[T]]):
    """Yields lists of `batch_size` items. A shorter last list is dropped unless `drop_last` is False."""

    def __init__(self, source: BaseNode[T], batch_size: int, drop_last: bool = True) -> None:
        super().__init__(source)
        self.batch_size = check_integer("batch_size", batch_size, least=1)
        self.drop_last = drop_last

    def next(self) -> list[T]:
        return self._gather(self.batch_size, self.drop_last)


class Collator(_Gatherer[Any]):
    """Batches like `Batcher`, and passes each list through `collate_fn`, by default torch's `default_collate`."""

    def __init__(
        self,
        source: BaseNode[Any],
        batch_size: int,
        drop_last: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__(source)
        self.batch_size = check_integer("batch_size", batch_size, least=1)
        self.drop_last = drop_last
        self.collate_fn = default_collate if collate_fn is None else collate_fn

    def next(self) -> Any:
        return call_user_fn(self.collate_fn, self._gather(self.batch_size, self.drop_last))

    def _function(self) -> object:
        return self.collate_fn


class DynamicBatcher(_Gatherer[list[T]]):
    """Yields lists of items, each as long as `strategy` allows, as in `DynamicBatcher(source, TokenBudget(4096))`."""

    def __init__(self, source: BaseNode[T], strategy: BatchStrategy, drop_last: bool = False) -> None:
        super().__init__(source)
        self.strategy = strategy
        self.drop_last = drop_last

    def next(self) -> list[T]:
        pending = self._pending
        size = 0
        self._strategy.clear()
        while True:
            if size == len(pending):
                try:
                    pending.append(next(self.source))
                except StopIteration:
                    if pending and not self.drop_last:
                        return self._release(size)
                    pending.clear()
                    raise
            if not self._admit(size):
                return self._release(size)
            size += 1

    def _admit(self, offset: int) -> bool:
        """Ask the strategy whether the pending item at `offset` joins the items before it."""
        try:
            admitted = call_user_fn(self._strategy.admit, self._pending[offset])
            if not (admitted or offset):
                raise ValueError(f"{type(self.strategy).__name__} refused an item for an empty batch, so it fits none")
        except DATA_ERRORS:
            del self._pending[offset]  # As in any node, the item that caused an error is dropped.
            raise
        return admitted

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._strategy = copy.deepcopy(self.strategy)  # A copy, as several nodes may be given the same strategy.

    def _function(self) -> object:
        return self._strategy


class BatchStrategy(Protocol):
    """Decides where each batch of a `DynamicBatcher` ends.

    A strategy needs no `state_dict`: after a resume, it is offered the items of the unfinished batch again.
    """

    def clear(self) -> None:
        """Forget the last batch, as a new one begins."""

    def admit(self, item: Any, /) -> bool:
        """Return whether `item` joins the batch. If not, the batch ends and `item` is offered first to the next one."""


class TokenBudget:
    """A `BatchStrategy` for batches of at most `max_tokens` tokens.

    Args:
        length_fn: Returns the number of tokens in an item.
        padded: Counts every item as being as long as the batch's longest, as it would be in a padded tensor.
        max_items: The most items in a batch, if that is to be limited too.
        oversized: What to do with an item that is over the budget by itself: "raise" a `ValueError`, or put it "alone"
            in a batch of its own.
    """

    def __init__(
        self,
        max_tokens: int,
        length_fn: Callable[[Any], int] = len,
        *,
        padded: bool = True,
        max_items: int | None = None,
        oversized: Literal["raise", "alone"] = "raise",
    ) -> None:
        if oversized not in ("raise", "alone"):
            raise ValueError(f'oversized must be "raise" or "alone", got {oversized!r}')
        self.max_tokens = check_integer("max_tokens", max_tokens, least=1)
        self.length_fn = length_fn
        self.max_items = None if max_items is None else check_integer("max_items", max_items, least=1)
        self.padded = padded
        self.oversized = oversized
        self.clear()

    def clear(self) -> None:
        """Forget the last batch, as a new one begins."""
        self._items = 0
        self._total = 0
        self._longest = 0

    def admit(self, item: Any) -> bool:
        """Return whether `item` still fits the batch, and count its tokens if it does."""
        length = self.length_fn(item)
        if length > self.max_tokens and self.oversized == "raise":
            raise ValueError(
                f"an item has {length} tokens, more than max_tokens={self.max_tokens}. "
                'Filter or truncate it first, or pass oversized="alone"'
            )
        items = self._items + 1
        total = self._total + length
        longest = max(self._longest, length)
        cost = items * longest if self.padded else total
        if self._items and (cost > self.max_tokens or self._items == self.max_items):
            return False
        self._items = items
        self._total = total
        self._longest = longest
        return True


class Unbatcher(OneSourceNode[T]):
    """Yields the items of each batch one by one. A batch must support `len()` and indexing."""

    _kind = "unbatcher"

    def __init__(self, source: BaseNode[Sequence[T]]) -> None:
        super().__init__(source)

    def next(self) -> T:
        while self._offset >= len(self._batch):
            batch = next(self.source)
            if not (hasattr(batch, "__len__") and hasattr(batch, "__getitem__")):
                raise TypeError(f"Unbatcher needs batches with a length and indices, got {type(batch).__name__}")
            self._begin(batch)
        self._offset += 1
        return self._batch[self._offset - 1]

    def _begin(self, batch: Sequence[T]) -> None:
        self._batch = batch
        self._offset = 0
        # (offset, a copy of the batch's items from that offset on). The first `_save` in this batch makes the copy, and
        # later saves reuse it.
        self._kept: tuple[int, Snapshot] | None = None

    def _save(self) -> dict[str, Snapshot]:
        if self._kept is None:
            rest = [self._batch[offset] for offset in range(self._offset, len(self._batch))]
            self._kept = self._offset, frozen_copy(rest, "the rest of an Unbatcher's batch")
        start, kept = self._kept
        gone = self._offset - start
        return super()._save() | {"rest": Deferred(lambda: thaw(kept)[gone:])}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._begin(copy.deepcopy(state["rest"]) if state else [])
