"""`Loader`, which turns a pipeline into something to loop over, epoch after epoch, and to checkpoint.

A node is an iterator that has to be reset by hand. `Loader` resets it at each `iter()`, and adds a version, a checksum
and the rank to its state:

    loader = Loader(IterableWrapper("abc"))
    next(iter(loader))  # "a"
    loader.load_state_dict(loader.state_dict())
    list(loader)  # ["b", "c"]
    list(loader)  # ["a", "b", "c"]
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple

from torch.utils.data import DistributedSampler

from ..checkpoint.codec import unseal
from ..checkpoint.values import UnloadableCheck
from ..compat import RANK_READERS
from ..errors import DATA_ERRORS, ResumeWarning, StateError, WarnOnce, log_changes
from ..protocols import counts_indices
from ..ranks import Rank, find_rank, process_rank
from .ahead import ReadAhead
from .base import BaseNode, snapshot_of
from .batch import Batcher, Collator, Unbatcher
from .flow import Cycler, Header
from .format import Snapshot, State, decode, encode, frozen_copy, rank_in, thaw
from .graph import T, check_node, check_state, dicts_in, graph_of, held_in, shut_down
from .held import Held
from .mix import MultiNodeRoundRobinSampler, MultiNodeWeightedSampler
from .parallel import ParallelMapper, Prefetcher
from .sources import IterableWrapper

# Nodes that are taken to read their sources at the same pace on every rank, unlike a `Filter` or a `Packer`.
_KEEP_PACE = (Batcher, Collator, Cycler, Header, MultiNodeRoundRobinSampler, ParallelMapper, Prefetcher, Unbatcher)
_GLOBAL_DRAW = (
    "A Mapper's function draws from a global random generator, which this state does not hold. Unless your script "
    "restores that, a resume draws other numbers. Give the function a generator of its own, or make the pipeline the "
    "dataset of a StatefulDataLoader."
)
_CONTESTED = (
    "A resume from this state may not be exact: a node that reads ahead has the random generator {} before it, and a "
    "node elsewhere holds that too. Give each its own generator."
)


class Loader(Generic[T]):
    """An iterable over a pipeline. Each `iter()` begins the next epoch, or the rest of the epoch that was loaded.

    The pipeline's workers stop at the end of an epoch, on `shutdown()`, on leaving a `with` block, and when the loader
    is garbage collected.

    Args:
        root: The pipeline's last node.
        restart_on_stop_iteration: If the loaded epoch has no item left, `iter()` begins the next epoch instead of being
            empty.
    """

    def __init__(self, root: BaseNode[T], restart_on_stop_iteration: bool = True) -> None:
        check_node("root", root)
        self.root = root
        self.restart_on_stop_iteration = restart_on_stop_iteration
        self._loaded: Snapshot = None  # what `load_state_dict` was given, until `iter()` resumes from it
        self._iterator: _LoaderIterator[T] | None = None
        # Set if `state_dict()` was called before any `iter()`, and so had to begin an epoch. The next `iter()` then
        # goes on with that epoch, instead of beginning another.
        self._is_unclaimed = False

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
        """Return the state as of the last delivered item, for `torch.save`. Each rank must save its own.

        A signal handler can call this in the middle of `next()` only if the last node is a `Prefetcher`, a `PinMemory`
        or a `ParallelMapper` with workers. With any other last node, such a call raises `StateError`.
        """
        if self._loaded is not None:
            return encode(thaw(self._loaded), rank_of(self.root))
        if self._iterator is None:
            iterator = iter(self)
            self._is_unclaimed = True
            return iterator.state_dict()
        return self._iterator.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` resume from a state. `{}` is ignored.

        Raises `StateError`, and changes nothing, if the state is from another pipeline or another rank. Another rank's
        state is accepted only if it holds nothing but a `StatefulDistributedSampler`'s position, which is the same on
        every rank. The data itself is checked later, as it is read.
        """
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        state = decode(state_dict)
        changes = check_state(self.root, state)
        if (rank := rank_in(state_dict)) is not None:
            check_rank(self.root, state, rank)
        self._loaded = frozen_copy(state, "the loaded state")
        log_changes(changes)

    def shutdown(self) -> None:
        """Stop the workers. The state is kept, and the loader can be iterated again."""
        shut_down(self.root)

    def __enter__(self) -> Loader[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _as_stream(self, seed: int) -> Any:
        """Return the pipeline as a dataset, for a `StatefulDataLoader` or `Partitioned` that was given this loader."""
        return self.root._as_stream(seed) if isinstance(self.root, BaseNode) else self


class _FirstRead(NamedTuple):
    """The first item or error after a load, which has been read but not yet delivered."""

    before: Snapshot  # the pipeline just before the read, which a checkpoint saves until the item is delivered
    item: Any
    error: Exception | None


class _LoaderIterator(Iterator[T]):
    """A `Loader`'s only iterator, which every epoch reuses. It refuses to save while the nodes are making an item."""

    def __init__(self, root: BaseNode[T]) -> None:
        self.root = root
        self._unloadable = UnloadableCheck()
        self._warn = WarnOnce()
        self._lock = threading.RLock()  # makes another thread's `state_dict()` wait until the item is made
        self._in_flux = False  # whether the nodes are halfway through a call, or were left so by Ctrl-C
        # Whether the last node reads ahead. Such a node's state is right even in the middle of `next()`.
        self._has_committed_state = False
        self._first: _FirstRead | None = None
        # The rank is looked up only at an epoch's first `state_dict()`, since the process group may be joined late.
        self._rank: Rank | None = None
        # Random generators that are shared between the source of a node that reads ahead and some other node. A save
        # warns if one has been drawn from. Looked up together with `_rank`.
        self._contested: list[tuple[Held, str]] = []

    def begin(self, state: State | None, restart_if_empty: bool) -> None:
        """Resume from `state`, or start a new epoch if it is None."""
        with self._lock:
            self._in_flux = True
            self._has_committed_state = False
            self._first = self._rank = None
            self.root.reset(state)
            if restart_if_empty and not self._read_first():
                self.root.reset(None)
            self._has_committed_state = isinstance(self.root, ReadAhead) and self.root._lookahead > 0
            self._in_flux = False

    def _read_first(self) -> bool:
        """Return whether the loaded epoch has anything left, by reading one item. `_first` keeps it for `next()`."""
        before = snapshot_of(self.root)
        try:
            self._first = _FirstRead(before, next(self.root), None)
        except StopIteration:
            return False
        except StateError:  # The resume itself has failed, so raise now instead of at the first `next()`.
            raise
        except Exception as error:
            self._first = _FirstRead(before, None, error)
        return True

    def __next__(self) -> T:
        with self._lock:
            if self._first is not None:
                return self._deliver_first()
            # `_in_flux` makes `state_dict()` refuse while the nodes are making an item. If an earlier Ctrl-C left it
            # set, an item may have been lost, so it stays set for this epoch.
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
        assert self._first is not None
        item: T
        _, item, error = self._first
        self._first = None
        if error is None:
            return item
        try:
            raise error
        finally:
            del error  # A reference cycle through its traceback would keep the workers alive.

    def state_dict(self) -> State:
        with self._lock:
            if self._in_flux and not self._has_committed_state:
                raise StateError(
                    "no checkpoint can be taken, because next() or iter() was interrupted or is still running. Save "
                    "between two items, or end the pipeline with a Prefetcher, whose state is right at any moment"
                )
            snapshot = snapshot_of(self.root) if self._first is None else self._first.before
            if self._rank is None:
                self._rank = rank_of(self.root)
                self._contested = list(_contested_generators(self.root))
                if any(isinstance(node, ParallelMapper) and node._draws_globally for node in graph_of(self.root)):
                    self._warn.log(_GLOBAL_DRAW)
            if drawn := [name for held, name in self._contested if name in held.drawn()]:
                self._contested = []
                warnings.warn(_CONTESTED.format(drawn[0]), ResumeWarning, stacklevel=2)
            state = encode(thaw(snapshot), self._rank)
            self._unloadable.warn_of(unseal(state)[1]["root"])
            return state


def _contested_generators(root: object) -> Iterator[tuple[Held, str]]:
    """Yield each random generator that is held both upstream of a node that reads ahead and elsewhere in the pipeline.

    Each comes as (the `Held` of the upstream node, the generator's name in it). Reading ahead changes the order in
    which the two places draw from the generator, so a resume may not be exact.
    """
    everywhere = held_in(root)
    for node in graph_of(root):
        if isinstance(node, ReadAhead) and node._lookahead:
            before = held_in(node.source)
            others = {id(each) for held in everywhere if held not in before for each in held.found.values()}
            yield from ((held, name) for held in before for name, each in held.found.items() if id(each) in others)


def rank_of(root: object) -> Rank:
    """Return the rank that the pipeline's samplers or streams read for, or else this process's rank."""
    return find_rank(root, RANK_READERS) or process_rank()


def check_rank(root: object, state: Any, saved: Rank) -> None:
    """Raise `StateError` if `state` was saved by another rank, unless every rank would have saved the same state."""
    here = rank_of(root)
    if saved != here and not (saved.world_size == here.world_size and _is_the_same_on_all_ranks(root, state)):
        raise StateError(
            f"the state is from rank {saved.rank} of {saved.world_size}, and this pipeline is rank {here.rank} of "
            f"{here.world_size}. Load each rank's own state. To change the number of ranks, make the pipeline the "
            "dataset of a StatefulDataLoader, inside Partitioned"
        )


def _is_the_same_on_all_ranks(root: object, state: Any) -> bool:
    """Whether ranks that have delivered the same number of items are sure to have the same state.

    That needs sources whose state is only a count, nodes that read equally many items on every rank (a `Filter` does
    not), no buffered items, and no saved generators.
    """
    for node in graph_of(root):
        if isinstance(node, IterableWrapper):
            if not (isinstance(node.iterable, DistributedSampler) and counts_indices(node.iterable)):
                return False
        elif isinstance(node, MultiNodeWeightedSampler):
            if node.world_size > 1 and len(node.source_nodes) > 1:  # Each rank picks sources in its own order.
                return False
        elif not isinstance(node, _KEEP_PACE):
            return False
    keys = ("pending", "ahead", "rest", "function", "held")
    return not any(part.get(key) for part in dicts_in(state) for key in keys)
