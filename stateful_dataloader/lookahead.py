"""The one way to read an item ahead, to learn whether there is one, and still have a state that excludes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

StateT = TypeVar("StateT")
ItemT = TypeVar("ItemT")


class Lookahead(Generic[StateT, ItemT]):
    """The outcome of one read that nobody has been given yet: an item, an error or the end.

    Resuming from `state` gives that outcome again.
    """

    def __init__(self, state: StateT, read: Callable[[], ItemT]) -> None:
        """`state` is the reader's, taken just now. `read` raises `StopIteration` at the end."""
        self.state = state
        self.is_end = False
        self.error: Exception | None = None
        try:
            self._item = read()
        except StopIteration:
            self.is_end = True
        except Exception as error:
            self.error = error

    def take(self) -> ItemT:
        """Return or raise what the read did."""
        if self.is_end:
            raise StopIteration
        if self.error is None:
            return self._item
        try:
            raise self.error
        finally:
            self.discard()

    def discard(self) -> None:
        self.error = None  # A cycle through its traceback would keep the reader's workers alive.
