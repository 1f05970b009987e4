"""Turns a pipeline into something to loop over, epoch after epoch, and to checkpoint."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from ..checkpoint.codec import unseal
from ..checkpoint.values import UnloadableCheck
from ..errors import DATA_ERRORS, StateError, log_changes
from ..ranks import Rank
from .ahead import ReadAhead
from .base import BaseNode, State, T, check_node, shut_down
from .checks import check_rank, check_state, rank_of
from .format import decode, encode, rank_in
from .snapshots import Snapshot, keep, thaw
from .stage import snapshot_of

# The one way to read an item ahead, to learn whether there is one, and still have a state that excludes it.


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


class Loader(Generic[T]):
    """What you loop over. Each `iter()` begins the next epoch of a pipeline, or the rest of the one that was loaded.

    Workers stop at the end of an epoch, on `shutdown()`, on leaving a `with` block, and when it is dropped.

    Args:
        root: The pipeline's last node.
        restart_on_stop_iteration: If the loaded epoch has no item left, goes on to the next instead of being empty.
    """

    def __init__(self, root: BaseNode[T], restart_on_stop_iteration: bool = True) -> None:
        check_node("root", root)
        self.root = root
        self.restart_on_stop_iteration = restart_on_stop_iteration
        self._loaded: Snapshot = None  # until a pass has begun from it
        self._iterator: _LoaderIterator[T] | None = None
        self._is_unclaimed = False  # `state_dict` began the pass, and the next `iter()` takes it over

    def __iter__(self) -> _LoaderIterator[T]:
        if self._iterator is None:
            self._iterator = _LoaderIterator(self.root)
        iterator = self._iterator
        if self._loaded is not None:
            iterator.begin(thaw(self._loaded), self.restart_on_stop_iteration)
        elif not self._is_unclaimed:
            iterator.begin(None, False)
        self._loaded = None
        self._is_unclaimed = False
        return iterator

    def state_dict(self) -> State:
        """The state as of the last delivered item, for `torch.save`. It belongs to one rank, so save one for each.

        A signal handler can call it in the middle of `next()` only if the last node is a `Prefetcher`, a `PinMemory`
        or a `ParallelMapper` with workers. Otherwise it raises `StateError` there.
        """
        if self._loaded is not None:
            return encode(thaw(self._loaded), rank_of(self.root))
        if self._iterator is None:
            iterator = iter(self)
            self._is_unclaimed = True
            return iterator.state_dict()
        return self._iterator.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on from a state. `{}` means no state.

        Raises `StateError`, and changes nothing, if the state is of another pipeline or another rank. Any rank takes
        one that holds only a `StatefulDistributedSampler`'s position. The data itself is checked as it is read.
        """
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        state = decode(state_dict)
        changes = check_state(self.root, state)
        if (rank := rank_in(state_dict)) is not None:
            check_rank(self.root, state, rank)
        self._loaded = keep(state, "the loaded state")
        log_changes(changes)

    def shutdown(self) -> None:
        """Stop the workers. The state stays, and the loader can be iterated again."""
        shut_down(self.root)

    def __enter__(self) -> Loader[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _as_stream(self, seed: int) -> Any:
        return self.root._as_stream(seed) if isinstance(self.root, BaseNode) else self


class _LoaderIterator(Iterator[T]):
    """Its `state_dict` is as of the last delivered item, or raises: it never saves nodes in mid-step."""

    def __init__(self, root: BaseNode[T]) -> None:
        self.root = root
        self._unloadable = UnloadableCheck()
        self._lock = threading.RLock()  # Another thread's `state_dict` waits until the item is made.
        self._in_flux = False  # the nodes are, or were left, between two states
        self._has_committed_state = False  # the root's state is right even then
        self._first: Lookahead[Snapshot, T] | None = None  # an item read only to see that there is one
        self._rank: Rank | None = None  # looked up once in a pass, and late, since the process group may be joined late

    def begin(self, state: State | None, restart_if_empty: bool) -> None:
        with self._lock:
            self._in_flux = True
            self._has_committed_state = False
            self._first = self._rank = None
            self.root.reset(state)
            if restart_if_empty:
                self._look_ahead()
            self._has_committed_state = isinstance(self.root, ReadAhead) and self.root._lookahead > 0
            self._in_flux = False

    def _look_ahead(self) -> None:
        first = Lookahead(snapshot_of(self.root), self.root.__next__)
        if first.is_end:
            self.root.reset(None)
        elif isinstance(first.error, StateError):
            first.take()
        else:
            self._first = first

    def __next__(self) -> T:
        with self._lock:
            if self._first is not None:
                return self._deliver_first()
            # An interrupt may have cost an item, so the mark that it leaves stays until the next pass.
            was_in_flux = self._in_flux
            self._in_flux = True
            try:
                item = next(self.root)
            except DATA_ERRORS:
                self._in_flux = was_in_flux
                raise
            self._in_flux = was_in_flux
            return item

    def _deliver_first(self) -> T:
        first = self._first
        assert first is not None
        self._first = None
        return first.take()

    def state_dict(self) -> State:
        with self._lock:
            if self._in_flux and not self._has_committed_state:
                raise StateError(
                    "no checkpoint can be taken, because next() or iter() was interrupted or is still running. Save "
                    "between two items, or end the pipeline with a Prefetcher, whose state is right at any moment"
                )
            snapshot = snapshot_of(self.root) if self._first is None else self._first.state
            self._rank = self._rank or rank_of(self.root)
            state = encode(thaw(snapshot), self._rank)
            self._unloadable.warn_of(unseal(state)[1]["root"])
            return state
