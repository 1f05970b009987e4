"""A mixture that holds its shares exactly, and can be changed at a resume."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..checkpoint.generators import derive_seed
from ..checkpoint.worker_state import Tallies, Tally
from ..compat import RANK_READERS
from ..errors import StateError
from ..integers import check_integer
from ..ranks import ONLY_RANK, find_rank
from .ahead import END
from .base import BaseNode, State, T, graph_of, is_node
from .mix import StopCriteria, check_stop_criteria
from .plan import Period, Plan, Stages, Weights, describe_changes, holds_saved_plans, plan_of
from .snapshots import Snapshot, keep
from .sources import IterableWrapper, SamplerWrapper
from .stage import Clock, Placement, Stage, call, snapshot_of, steering_nodes
from .tallies import nested, tallies_of


class _Account(NamedTuple):
    """What one source has given in this pass. Its first three fields are a `Tally`."""

    items: int = 0
    tokens: int = 0
    epochs: int = 0
    served: int = 0  # in the unit of the weights, since they last changed
    empty_epochs: int = 0  # in a row, counting the one in progress if it is empty so far


class Mixture(Stage[T]):
    """Takes each item from the source that is furthest behind its share. Nothing is drawn at random.

    At a resume, sources may be added, dropped, reweighted or reordered, and the others go on from their places.

    Args:
        sources: Nodes or iterables, by name. The name is what a resume knows each by.
        weights: Numbers from 0, by name. Or stages, as `[(0, weights), (total, later_weights), ...]`, where a total
            counts over all ranks and workers, and a source that a stage leaves out has the weight 0.
        size_fn: An item's tokens, such as `len`. Weights and totals then count those, and not items.
        stop_criteria: By default it never ends, and a source that has ended starts again.
        tag_output: Yields `{"dataset_key": name, "data": item}`.
    """

    _kind = "mixture"
    _IDLE = {"_peeked": {}, "_saved": {}}  # noqa: RUF012
    _shares: dict[str, float]  # those in force
    _next_change: float  # the total at which to look at the plan again

    def __init__(
        self,
        sources: Mapping[str, BaseNode[T] | Iterable[T]],
        weights: Weights | Stages,
        *,
        size_fn: Callable[[T], int] | None = None,
        stop_criteria: str = StopCriteria.CYCLE_FOREVER,
        tag_output: bool = False,
    ) -> None:
        if not (isinstance(sources, Mapping) and all(isinstance(name, str) for name in sources)):
            raise TypeError(f"sources must be a dict from names to nodes or iterables, got {type(sources).__name__}")
        self.sources: dict[str, Any] = {
            name: source if is_node(source) else SamplerWrapper(source) for name, source in sources.items()
        }
        if len(set(map(id, self.sources.values()))) < len(self.sources):
            raise ValueError("one node is among the sources twice, but it has only one position; build it twice")
        self.weights = weights
        self.size_fn = size_fn
        self.stop_criteria = check_stop_criteria(stop_criteria)
        self.tag_output = tag_output
        self._own_plan = self._plan = plan_of(weights, self.sources)
        self._nesting = [name for name, source in self.sources.items() if steering_nodes(source)]
        self._clock = Clock(0)
        self._accounts: dict[str, _Account] = {}  # of dropped sources too
        self._peeked: dict[str, tuple[Any, int]] = {}  # each source's next item or END, with its size
        self._saved: dict[str, Snapshot] = {}  # of the sources that have not moved since, and of dropped ones
        self.is_held = False  # to saved weights, which are not its own

    def next(self) -> Any:
        self._clock.start()
        if self._total >= self._next_change:
            self._follow_plan()
        while (name := min(self._names_left(), key=self._due_at, default=None)) is not None:
            item, size = self._peeked.pop(name) if name in self._peeked else self._read(name)
            self._saved.pop(name, None)
            if item is END:
                self._end_epoch(name)
                continue
            self._count(name, size)
            return {"dataset_key": name, "data": item} if self.tag_output else item
        raise StopIteration

    def _follow_plan(self) -> None:
        starts = [math.ceil(period.start / self._readers) for period in self._plan]
        reached = sum(start <= self._total for start in starts)
        self._next_change = starts[reached] if reached < len(starts) else math.inf
        shares = self._plan[reached - 1].shares
        if shares != self._shares:  # New shares hold from here on, and do not make up for the past.
            self._shares = shares
            self._accounts = {name: account._replace(served=0) for name, account in self._accounts.items()}

    def _due_at(self, name: str) -> float:
        """When its next item is half given, on a clock that runs for each source at the pace of its share."""
        if self.size_fn is not None and name not in self._peeked:
            self._peeked[name] = self._read(name)
        part = self._offsets[name] if self.size_fn is None else self._peeked[name][1] / 2
        return (self._accounts[name].served + part) / self._shares[name]

    def _names_left(self) -> Iterable[str]:
        if self.stop_criteria == StopCriteria.CYCLE_FOREVER:
            return self._shares
        unfinished = [name for name in self._shares if not self._accounts[name].epochs]
        if self.stop_criteria == StopCriteria.ALL_DATASETS_EXHAUSTED:
            return unfinished
        needed = len(self._shares) if self.stop_criteria == StopCriteria.FIRST_DATASET_EXHAUSTED else 1
        return self._shares if len(unfinished) >= needed else ()

    def _read(self, name: str) -> tuple[Any, int]:
        self._saved.pop(name, None)
        item = next(self.sources[name], END)
        return item, 0 if item is END else self._size_of(item)

    def _size_of(self, item: Any) -> int:
        return 1 if self.size_fn is None else check_integer("what size_fn returns", call(self.size_fn, item), least=0)

    def _count(self, name: str, size: int) -> None:
        items, tokens, epochs, served, empty_epochs = self._accounts[name]
        tokens += 0 if self.size_fn is None else size
        self._accounts[name] = _Account(items + 1, tokens, epochs, served + size, 0 if size else empty_epochs)
        self._total += size

    def _end_epoch(self, name: str) -> None:
        account = self._accounts[name]
        # Any reader gets every part of a source that is dealt anew within this many epochs.
        allowed = 2 * self._readers if self._readers > 1 and _is_dealt_anew(self.sources[name]) else 1
        if account.empty_epochs > allowed:
            raise ValueError(
                f"the source {name!r} has nothing to give{'' if self.size_fn is None else ' of any size'}. It may be "
                "empty, or a generator, which runs once, or shard itself among more workers than it has shards. "
                "Mend it, or give it the weight 0"
            )
        self._accounts[name] = account._replace(epochs=account.epochs + 1, empty_epochs=account.empty_epochs + 1)
        if self.stop_criteria != StopCriteria.ALL_DATASETS_EXHAUSTED:
            self.sources[name].reset(None)

    # State:

    def _save(self) -> dict[str, Snapshot]:
        for name, source in self.sources.items():
            if name not in self._saved:
                item, _ = self._peeked.get(name, (END, 0))
                peeked = () if item is END else keep([item], f"the next item of the source {name!r}")
                self._saved[name] = {"source": snapshot_of(source), "peeked": peeked}
        return {
            "clock": self._clock.save(),
            "names": tuple(self.sources),
            "plan": self._plan,
            "sized": self.size_fn is not None,
            "shares": self._shares,
            "accounts": self._accounts.copy(),
            "sources": {name: self._saved[name] for name in sorted(self._saved)},
        }

    def _restore(self, state: State | None) -> None:
        is_replayed = state is not None and holds_saved_plans()
        self.is_held = state is not None and is_replayed and _plan_in(state) != self._own_plan
        if state is not None:
            self._check(state, is_replayed)
        self._plan = _plan_in(state) if state and is_replayed else self._own_plan
        self._clock.restore(state)
        self._find_place()
        accounts = {name: _Account(*account) for name, account in state["accounts"].items()} if state else {}
        self._accounts = dict.fromkeys(self.sources, _Account(empty_epochs=1)) | accounts
        self._total = sum(account.items if self.size_fn is None else account.tokens for account in accounts.values())
        has_same_unit = state is not None and state["sized"] == (self.size_fn is not None)
        self._shares = dict(state["shares"]) if state and has_same_unit else {}
        self._next_change = 0
        saved = state["sources"] if state else {}
        self._saved = {name: keep(saved[name], "a dropped source") for name in saved if name not in self.sources}
        self._peeked = {}
        for name in self.sources:
            self._restore_source(name, saved.get(name))

    def _restore_source(self, name: str, saved: State | None) -> None:
        source = self.sources[name]
        turn = self._clock.passes + (self._placement.epoch if self._placement else 0)
        for wrapper in _wrappers_in(source):
            wrapper._deal_anew_from(turn)
        source.reset(saved["source"] if saved else None)
        for item in copy.deepcopy(saved["peeked"]) if saved else ():
            self._peeked[name] = item, self._size_of(item)

    def _find_place(self) -> None:
        placement = self._placement
        if placement is None:
            reader, self._readers = find_rank(self, RANK_READERS) or ONLY_RANK
        else:
            reader, self._readers = placement.index, placement.count
        # Or else every reader would give a rare source's item at the same step.
        self._offsets = {name: (0.5 + reader * derive_seed(name) / 2**63) % 1 for name in self.sources}

    def _check(self, state: State, is_replayed: bool) -> list[str]:
        saved = _plan_in(state)
        changes = describe_changes(saved, self._own_plan, state["names"], list(self.sources))
        needed = sorted({name for period in saved for name in period.shares} - self.sources.keys())
        if state["sized"] != (self.size_fn is not None):
            changes.append(f"they count {'items' if state['sized'] else 'tokens'} now")
            if is_replayed:
                raise StateError(f"size_fn cannot be added or taken away at this state: {_REPLAYED} it as it was")
        if needed and is_replayed:
            raise StateError(f"the sources {needed} cannot be dropped at this state: {_REPLAYED} them, with weight 0")
        return [f"the Mixture: {', '.join(changes)}"] if changes else []

    def _sources_in(self, state: State) -> list[tuple[Any, Any]]:
        saved = state["sources"]
        return [(source, saved[name]["source"]) for name, source in self.sources.items() if name in saved]

    def _tallies(self) -> Tallies:
        own = {name: Tally(*account[:3]) for name, account in self._accounts.items()}
        return nested(own, {name: tallies_of(self.sources[name]) for name in self._nesting})

    def _steers(self) -> bool:
        return True

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._clock.place(placement)


_REPLAYED = "its snapshot is some items old, and those have to be made again. Until the next checkpoint, keep"


def _plan_in(state: State) -> Plan:
    return tuple(Period(start, dict(shares)) for start, shares in state["plan"])


def _wrappers_in(source: object) -> list[IterableWrapper[Any]]:
    return [node for node in graph_of(source) if isinstance(node, IterableWrapper)]


def _is_dealt_anew(source: object) -> bool:
    return any(wrapper._has_new_share_each_pass() for wrapper in _wrappers_in(source))
