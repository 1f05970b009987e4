"""`BaseNode`, which users subclass, and what the built-in nodes share on top of it.

A node is an iterator that reads from other nodes, its sources. Its state holds theirs, so saving or resetting the
last node does the same to the whole pipeline:

    node = Batcher(IterableWrapper("abcd"), 2)
    next(node)  # ["a", "b"]
    state = node.state_dict()  # {"node": "batcher", "source": {"node": "source", "steps": 2, ...}, "pending": []}
    node.reset()  # starts again from "a"
    node.reset(state)
    next(node)  # ["c", "d"]

A *pass* is one run of a node over its data, from a `reset()` to its end. It is not always an epoch: a `Cycler`, for
example, makes many passes over its source within one epoch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..checkpoint.generators import derive_seed, draw_seed
from ..errors import check_integer
from .dataset import PipelineDataset
from .format import Snapshot, State, frozen_copy, unsavable
from .graph import NodeHooks, Placement, T, check_node, shut_down, sources_of

Result = TypeVar("Result")


class BaseNode(Iterator[T]):
    """The base class of nodes: an iterator that can start again, from the beginning or from a saved state.

    Subclasses write `reset`, `next` and `get_state`. Callers use `reset`, `next(node)` and `state_dict`.

    Keep a node's sources in attributes, or in a list or dict of nodes, where `shutdown()` and sharding can find them.
    A later node that reads ahead, such as a `Prefetcher`, copies your node's state for every item. If your state is
    large, raise that node's `snapshot_frequency`.

    Examples:
        >>> class Numbered(BaseNode):
        ...     def __init__(self, source):
        ...         super().__init__()
        ...         self.source = source
        ...
        ...     def reset(self, initial_state=None):
        ...         super().reset(initial_state)
        ...         self.source.reset(initial_state["source"] if initial_state else None)
        ...         self.count = initial_state["count"] if initial_state else 0
        ...
        ...     def next(self):
        ...         item = next(self.source)
        ...         self.count += 1
        ...         return self.count, item
        ...
        ...     def get_state(self):
        ...         return {"source": self.source.state_dict(), "count": self.count}
        >>> list(Numbered(IterableWrapper("ab")))
        [(1, 'a'), (2, 'b')]
    """

    __was_reset = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, initial_state: State | None = None) -> None:
        """Start again from the first item, or go to `initial_state`. An override must call this one."""
        self.__was_reset = True

    def next(self) -> T:
        """Return the next item, or raise `StopIteration` at the end."""
        raise NotImplementedError(f"{type(self).__name__} must define next()")

    def get_state(self) -> State:
        """Return all that `reset` needs to come back to this point, including the states of the node's sources."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state()")

    def shutdown(self) -> None:
        """Stop the threads and processes of this node and of every node upstream of it."""
        for source in sources_of(self):
            shut_down(source)

    def state_dict(self) -> State:
        """Return a state for `reset`. For a checkpoint, use `Loader.state_dict()`, which adds a version and checks."""
        if not self.__was_reset:
            self.__first_reset()
        return self.get_state()

    def __next__(self) -> T:
        if not self.__was_reset:
            self.__first_reset()
        return self.next()

    def _as_stream(self, seed: int) -> Any:
        """Wrap the pipeline that ends here, for a `StatefulDataLoader` or `Partitioned` that was given this node."""
        return PipelineDataset(self, seed=seed)

    def __first_reset(self) -> None:
        self.reset(None)
        if not self.__was_reset:
            raise NotImplementedError(f"{type(self).__name__}.reset() must call super().reset(initial_state)")


class BuiltinNode(NodeHooks, BaseNode[T]):
    """The base class of this package's nodes. A subclass sets `_kind`, and writes `next`, `_save` and `_restore`."""

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state is not None:
            self._check_kind(initial_state)
        super().reset(initial_state)
        self._restore(initial_state)
        function = self._function()
        if function is not None and (held := self._hold(function)) and initial_state:
            held.write(initial_state.get("function", {}))

    def _snapshot(self) -> Snapshot:
        snapshot = {"node": self._kind, **self._save()}
        if self._held and (generators := self._held.read()) and self._function() is not None:
            snapshot["function"] = generators
        return snapshot

    def _function(self) -> object:
        """Return the user's function that `next` calls, if any. Its random generators are saved with the node."""
        return None

    def _restore(self, state: State | None) -> None:
        """Take this node and its sources to `state`, which is `thaw(self._save())`, or start afresh if it is None."""
        raise NotImplementedError

    def _read_many(self, count: int) -> list[Any]:
        """Return up to `count` items if that is quicker than calling `next` and cannot fail, or else no items."""
        return []


class OneSourceNode(BuiltinNode[T]):
    """A node with one source, which it reads only when it is asked for an item."""

    def __init__(self, source: BaseNode[Any]) -> None:
        check_node(f"the source of {type(self).__name__}", source)
        self.source = source

    def _save(self) -> dict[str, Snapshot]:
        return {"source": snapshot_of(self.source)}

    def _restore(self, state: State | None) -> None:
        self.source.reset(None if state is None else state["source"])


class PassClock:
    """A node's seed and its count of passes over the data, which together give each pass its own random order.

    A pass runs from one `reset()` of the node to the next. It counts only if an item was asked for, so calling
    `reset()` twice in a row skips no order.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = None if seed is None else check_integer("seed", seed)
        self._users_seed = self.seed
        self.passes = 0  # the number of the current pass, from 0
        self.started = False  # whether an item has been asked for in the current pass

    def start(self) -> None:
        self.started = True

    def place(self, placement: Placement, shared: bool = False) -> None:
        """Begin a loader's epoch: zero the count of passes, and derive a new seed from that epoch's `placement.seed`.

        Each worker and rank gets a different seed, unless `shared`.
        """
        self.seed = derive_seed(placement.seed, str(self._users_seed), "all" if shared else placement.index)
        self.passes = 0
        self.started = False

    def save(self) -> Snapshot:
        return {"seed": self.seed, "passes": self.passes, "started": self.started}

    def restore(self, state: State | None, needs_seed: bool = True) -> None:
        """Load the "clock" entry of a node's `state`. With None, as in `reset()`, begin the next pass over the data.

        If there is no seed yet and the node `needs_seed`, one is drawn from torch's global generator.
        """
        if state is None:
            if self.started:
                self.passes += 1
            self.started = False
        else:
            saved = state["clock"]
            self.passes = saved["passes"]
            self.started = saved["started"]
            if saved["seed"] is not None:
                self.seed = saved["seed"]
        if self.seed is None and needs_seed:
            self.seed = draw_seed(torch.default_generator)

    def pass_seed(self, *more: int) -> int:
        """Return a seed that is new each time that the node starts its data afresh, mixed with `more`."""
        assert self.seed is not None
        return derive_seed(self.seed, self.passes, *more)


def snapshot_of(node: Any) -> Snapshot:
    """Return an unchanging record of a node's state, for `thaw`. If a user wrote `get_state`, the state is pickled."""
    if type(node).get_state is NodeHooks.get_state:
        return node._snapshot()
    try:
        return frozen_copy(node.state_dict(), f"the state of {type(node).__name__}")
    except Exception as error:
        return unsavable(f"{type(node).__name__}.get_state() raised {error!r}")


def call_user_fn(function: Callable[[Any], Result], argument: object) -> Result:
    """Call a user's function. Its `StopIteration` becomes an error, so that it cannot pass for the end of the data."""
    try:
        return function(argument)
    except StopIteration as error:
        raise RuntimeError(f"{function!r} raised StopIteration, but only a source can end. Catch it there") from error
