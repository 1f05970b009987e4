"""What the package's own nodes have in common."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

from ..checkpoint.generators import derive_seed, draw_seed
from ..checkpoint.worker_state import Tallies
from ..errors import StateError, check_integer
from .base import BaseNode, State, T, check_node, graph_of, sources_of
from .snapshots import Snapshot, keep, thaw, unsavable

Result = TypeVar("Result")


@dataclass(frozen=True)
class Placement:
    """Which copy of a pipeline a node is in, when the pipeline is a loader's dataset."""

    rank: int
    world_size: int
    worker: int
    workers: int
    epoch: int  # the loader's
    seed: int  # this node's for this epoch, the same in every copy

    @property
    def index(self) -> int:
        return self.worker * self.world_size + self.rank

    @property
    def count(self) -> int:
        return self.workers * self.world_size


class Stage(BaseNode[T]):
    """A node that can take a snapshot. Its state is marked with its `_kind`, which never changes."""

    _kind: ClassVar[str]
    _IDLE: ClassVar[dict[str, Any]] = {}  # what stands in a copy for the attributes that only a running pass needs
    _placement: Placement | None = None
    _is_in_dataset = False  # Each copy then starts afresh.

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state is not None:
            self._check_kind(initial_state)
        super().reset(initial_state)
        self._restore(initial_state)

    def get_state(self) -> State:
        state: State = thaw(self._snapshot())
        return state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | self._IDLE if self._is_in_dataset else vars(self)

    def _check_kind(self, state: object) -> None:
        if not (isinstance(state, Mapping) and state.get("node") == self._kind):
            kind = state.get("node") if isinstance(state, Mapping) else None
            found = f"a {kind!r} one" if kind else reprlib.repr(state)
            raise StateError(
                f"the state is of another pipeline: {type(self).__name__} expected a {self._kind!r} node's, and "
                f"found {found}. Build the pipeline that saved it"
            )

    def _check(self, state: State, is_replayed: bool) -> list[str]:
        """Raises `StateError` unless its own part of `state` fits it. Says what has changed, if it takes that."""
        return []

    def _sources_in(self, state: State) -> list[tuple[Any, Any]]:
        """Each source with its state."""
        return [(source, state["source"]) for source in sources_of(self)[:1] if "source" in state]

    def _replays(self, state: State) -> bool:
        """Whether it would go on from `state` by reading some items again."""
        return False

    def _tallies(self) -> Tallies | None:
        """Of the mixtures before it, unless those are simply its sources'."""
        return None

    def _steers(self) -> bool:
        """It may go on differently from a state than it first did, so nothing after it should read items again."""
        return False

    def _snapshot(self) -> Snapshot:
        return {"node": self._kind, **self._save()}

    def _save(self) -> dict[str, Snapshot]:
        raise NotImplementedError

    def _restore(self, state: State | None) -> None:
        raise NotImplementedError

    def _read_many(self, count: int) -> list[Any]:
        """Up to `count` items, if that is quicker than `next` and cannot fail."""
        return []

    def _place(self, placement: Placement) -> None:
        """Called before each of a loader's epochs, which must not depend on what this copy did in the last."""
        self._placement = placement


class Step(Stage[T]):
    """A stage with one source, which it reads only when it is asked for an item."""

    def __init__(self, source: BaseNode[Any]) -> None:
        check_node(f"the source of {type(self).__name__}", source)
        self.source = source

    def _save(self) -> dict[str, Snapshot]:
        return {"source": snapshot_of(self.source)}

    def _restore(self, state: State | None) -> None:
        self.source.reset(None if state is None else state["source"])


def steering_nodes(root: object) -> list[Any]:
    return [node for node in graph_of(root) if isinstance(node, Stage) and node._steers()]


def snapshot_of(node: BaseNode[Any]) -> Snapshot:
    if type(node).get_state is Stage.get_state:
        return node._snapshot()  # type: ignore[attr-defined]
    try:
        return keep(node.state_dict(), f"the state of {type(node).__name__}")
    except Exception as error:
        return unsavable(f"{type(node).__name__}.get_state() raised {error!r}")


class Clock:
    """A node's seed, and the number of its pass. A pass from which nothing was asked does not count."""

    def __init__(self, seed: int | None) -> None:
        self.seed = None if seed is None else check_integer("seed", seed)
        self._given = self.seed
        self.passes = 0
        self.started = False

    def start(self) -> None:
        self.started = True

    def place(self, placement: Placement, shared: bool = False) -> None:
        self.seed = derive_seed(placement.seed, str(self._given), "all" if shared else placement.index)
        self.passes = 0
        self.started = False

    def save(self) -> Snapshot:
        return {"seed": self.seed, "passes": self.passes, "started": self.started}

    def restore(self, state: State | None, needs_seed: bool = True) -> None:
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

    def key(self, *more: int) -> int:
        assert self.seed is not None
        return derive_seed(self.seed, self.passes, *more)


def call(function: Callable[[Any], Result], argument: object) -> Result:
    """Call a user's function, whose `StopIteration` would otherwise look like the end of the data."""
    try:
        return function(argument)
    except StopIteration as error:
        raise RuntimeError(f"{function!r} raised StopIteration, but only a source can end. Catch it there") from error
