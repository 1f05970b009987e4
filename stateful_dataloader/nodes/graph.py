"""A pipeline as a whole: finding its nodes, and asking each of them something.

A pipeline is known by its last node, the *root*. Nodes do not register their sources, so those are found by looking
through each node's attributes, which works for users' own nodes too:

    source = IterableWrapper(range(8))
    root = Batcher(source, 2)
    sources_of(root)  # [source]
    graph_of(root)  # [root, source]

This file, `tallies.py` and `dataset.py` use `Node` and `NodeHooks`, and never import `BaseNode`. That lets `base.py`
import `PipelineDataset` without an import cycle.
"""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from ..checkpoint.worker_state import Tallies
from ..errors import StateError
from .format import Snapshot, State, thaw
from .held import Held

T = TypeVar("T", covariant=True)
"""The type of a node's items, as in `class Mine(BaseNode[T])`."""

_keeps_saved_weights = ContextVar("keeps_saved_weights", default=False)


class Node(Protocol[T]):
    """What is needed of a node to run it, whether it derives from our `BaseNode` or from torchdata's."""

    def reset(self, initial_state: State | None = None) -> None: ...

    def get_state(self) -> State: ...

    def state_dict(self) -> State: ...

    def __next__(self) -> T: ...


@dataclass(frozen=True)
class Placement:
    """Which copy of a pipeline a node is in. As a loader's dataset, it has a copy in each worker of each rank."""

    rank: int
    world_size: int
    worker: int
    workers: int
    epoch: int  # the loader's epoch
    seed: int  # this node's seed for this epoch, which is the same in every worker and on every rank

    @property
    def index(self) -> int:
        """This worker's number among the workers of all ranks, from 0 to `count - 1`."""
        return self.worker * self.world_size + self.rank

    @property
    def count(self) -> int:
        """The number of workers on all ranks together. Each has its own copy of the pipeline."""
        return self.workers * self.world_size


class NodeHooks:
    """The methods of a built-in node that functions such as `check_state` call as they visit a pipeline's nodes.

    `BuiltinNode` joins this to `BaseNode`. A user's own node has none of these hooks, so each caller has a fallback.
    """

    # Saved under "node" in the state, and part of the node's seed in a loader's dataset, so it must never change.
    _kind: ClassVar[str]
    # Attributes that only a running node needs, such as an open iterator, with the value that each gets instead
    # when a `PipelineDataset` is pickled or copied, as for a worker.
    _RESET_IN_COPIES: ClassVar[dict[str, Any]] = {}
    _placement: Placement | None = None  # None unless the pipeline is running as a loader's dataset
    _is_in_dataset = False
    _held: Held | None = None  # the random generators inside this node's user function or iterable; set at each reset

    def get_state(self) -> State:
        state: State = thaw(self._snapshot())
        return state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | self._RESET_IN_COPIES if self._is_in_dataset else vars(self)

    def _snapshot(self) -> Snapshot:
        raise NotImplementedError

    def _hold(self, code: object) -> Held | None:
        """Set and return `_held`, which tracks the random generators inside the user's function or iterable `code`.

        It is None if the pipeline is a loader's dataset, since the loader then saves those generators itself.
        """
        if code is None or self._is_in_dataset:
            self._held = None
        elif self._held is None or self._held.code is not code:
            self._held = Held(code)
        return self._held

    def _save(self) -> dict[str, Snapshot]:
        """Return a snapshot of this node and its sources. It may be called for every item, so it must be cheap."""
        raise NotImplementedError

    def _check_kind(self, state: object) -> None:
        if not (isinstance(state, Mapping) and state.get("node") == self._kind):
            kind = state.get("node") if isinstance(state, Mapping) else None
            found = f"a {kind!r} one" if kind else reprlib.repr(state)
            raise StateError(
                f"the state is of another pipeline: {type(self).__name__} expected a {self._kind!r} node's, and "
                f"found {found}. Build the pipeline that saved it"
            )

    def _check_own_state(self, state: State, is_replayed: bool) -> list[str]:
        """Raise `StateError` if `state` does not fit this node itself. Else describe each allowed difference."""
        return []

    def _sources_in(self, state: State) -> list[tuple[Any, Any]]:
        """Pair each of this node's sources with its part of `state`."""
        return [(source, state["source"]) for source in sources_of(self)[:1] if "source" in state]

    def _end_pipeline(self) -> None:
        """Called when a loader's epoch ends, if this node or one upstream wraps an iterable that has `state_dict()`.

        That iterable may not be exhausted, since a later `Header` can end the epoch. A node that reads ahead then reads
        on to a fixed limit, so that the iterable's state does not depend on how far the workers happened to get.
        """

    def _replays(self, state: State) -> bool:
        """Whether resuming from `state` makes this node read items from its source that it had already delivered."""
        return False

    def _tallies(self) -> Tallies | None:
        """Return how much each source of a `Mixture` has given, as of the last item that this node delivered.

        None, the default, tells the caller to add up the counts of this node's own sources instead.
        """
        return None

    def _join_dataset(self) -> None:
        """Note that this node is in a `PipelineDataset`. Its pickle then has the values in `_RESET_IN_COPIES`."""
        self._is_in_dataset = True
        self._held = None

    def _place(self, placement: Placement) -> None:
        """Tell the node its worker, rank, epoch and seed, as a loader's epoch begins.

        The node must then give the same items whether or not it ran the previous epoch, as a new worker will not have.
        """
        self._placement = placement


def is_node(value: object) -> bool:
    """Whether `value` has a node's methods. Nodes derived from torchdata's `BaseNode` count too."""
    return all(hasattr(type(value), name) for name in ("reset", "get_state", "state_dict", "__next__"))


def check_node(name: str, value: object) -> None:
    if not is_node(value):
        raise TypeError(f"{name} must be a node, got {type(value).__name__}; wrap an iterable in IterableWrapper")


def sources_of(node: object) -> list[Any]:
    """Return the nodes that `node` holds: as attributes, or in a list, tuple or dict of nodes."""
    found = []
    for value in getattr(node, "__dict__", {}).values():
        for member in _members_of(value):
            if not is_node(member):
                break  # This may be a list of a million samples, so do not scan the rest.
            found.append(member)
    return found


def _members_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if type(value) in (list, tuple) else [value]


def graph_of(root: object) -> list[Any]:
    """Return `root` and every node before it, each once, in an order that is the same in every process."""
    nodes = [root]
    seen = {id(root)}
    for node in nodes:
        for source in sources_of(node):
            if id(source) not in seen:
                seen.add(id(source))
                nodes.append(source)
    return nodes


def held_in(root: object) -> list[Held]:
    """Return the `Held` of `root` and of every node before it: the random generators inside each one's user code."""
    return [node._held for node in graph_of(root) if isinstance(node, NodeHooks) and node._held]


def shut_down(node: Any) -> None:
    """Stop the workers of `node` and of every node before it."""
    if hasattr(type(node), "shutdown"):
        type(node).shutdown(node)
    else:  # A node derived from torchdata's `BaseNode` may lack the method.
        for source in sources_of(node):
            shut_down(source)


def check_state(node: Any, state: Any, is_replayed: bool = False) -> list[str]:
    """Check a state against the pipeline that ends at `node`, without reading any data or changing any node.

    Raises `StateError` if the state does not fit. Otherwise returns a description of each change that is allowed, such
    as new weights. `is_replayed` says that the resume will make delivered items again, which allows fewer changes.
    """
    if not _has_builtin_state(node):
        return _check_past_users_node(node, state, is_replayed)
    node._check_kind(state)
    changes: list[str] = node._check_own_state(state, is_replayed)
    for source, part in node._sources_in(state):
        changes += check_state(source, part, is_replayed or node._replays(state))
    return changes


def _has_builtin_state(node: object) -> bool:
    """Whether `node` is built in and its state has the usual layout, which a subclass's `get_state` may change."""
    return isinstance(node, NodeHooks) and type(node).get_state is NodeHooks.get_state


def _check_past_users_node(node: object, state: Any, is_replayed: bool) -> list[str]:
    """Check `state` against the built-in nodes upstream of a user-written `node`, as `check_state` does.

    Only `node` knows where in `state` it keeps its source's state. So nothing is checked unless it has one source, and
    `state` holds exactly one dict that is marked with that source's kind.
    """
    sources = sources_of(node)
    if len(sources) != 1:
        return []
    [source] = sources
    if not _has_builtin_state(source):
        return _check_past_users_node(source, state, is_replayed)
    found = [part for part in dicts_in(state, stops_at_nodes=True) if _kind_of(part) == source._kind]
    return check_state(source, found[0], is_replayed) if len(found) == 1 else []


def dicts_in(state: Any, stops_at_nodes: bool = False) -> Iterator[Mapping[str, Any]]:
    """Yield `state` and every dict nested in its dicts. With `stops_at_nodes`, skip the inside of built-in nodes."""
    if isinstance(state, Mapping):
        yield state
        if not (stops_at_nodes and _kind_of(state)):
            for part in state.values():
                yield from dicts_in(part, stops_at_nodes)


def _kind_of(state: Mapping[str, Any]) -> str | None:
    kind = state.get("node")
    return kind if isinstance(kind, str) else None


def is_mixture(node: object) -> bool:
    return isinstance(node, NodeHooks) and node._kind == "mixture"


def mixtures_in(root: object) -> list[Any]:
    """Return every `Mixture` in the pipeline that ends at `root`.

    A `Mixture`'s weights can change at a resume, so it is the only node that may give other items from the same state.
    Code that resumes by reading delivered items again has to allow for that.
    """
    return [node for node in graph_of(root) if is_mixture(node)]


@contextlib.contextmanager
def keeping_saved_weights() -> Iterator[None]:
    """Make every `Mixture` that is restored in this block use its saved weights, and not those that it was built with.

    A resume that reads delivered items again needs this, because those items must come as they did the first time.
    """
    token = _keeps_saved_weights.set(True)
    try:
        yield
    finally:
        _keeps_saved_weights.reset(token)


def keeps_saved_weights() -> bool:
    """Whether the caller is inside `keeping_saved_weights()`."""
    return _keeps_saved_weights.get()
