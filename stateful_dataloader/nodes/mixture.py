"""A mixture that holds its shares exactly, and can be changed at a resume."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..checkpoint.generators import derive_seed
from ..checkpoint.worker_state import Tallies
from ..compat import RANK_READERS
from ..engine.messages import END
from ..engine.worker.context import running
from ..errors import Advice, StateError, check_integer
from ..ranks import ONLY_RANK, find_rank
from .base import BaseNode, State, T, graph_of, is_node
from .mix import StopCriteria, check_stop_criteria, tagged
from .plan import Period, Plan, Stages, Weights, describe_changes, holds_saved_plans, plan_of
from .snapshots import Snapshot, keep
from .sources import IterableWrapper, SamplerWrapper
from .stage import Clock, Placement, Stage, call, snapshot_of, steering_nodes
from .tallies import of_mixture, tallies_of

_REPLAYED = "its snapshot is some items old, and those have to be made again. Until the next checkpoint, keep"
_STAGES_RESTART = (
    "An endless Mixture starts again from its first stage: its totals count from the start of each epoch, and a new "
    "one has begun. To keep to the stages, take all your steps from one iterator."
)


class _Account(NamedTuple):
    """What one source has given in this pass. Its first three fields are a `Tally`."""

    items: int = 0
    tokens: int = 0
    epochs: int = 0
    served: int = 0  # in the unit of the weights, since they last changed
    empty_epochs: int = 0  # in a row, counting the one in progress if it is empty so far


class Mixture(Stage[T]):
    """Takes each item from the source that is furthest behind its share. Nothing is drawn at random.

    **At a resume**, sources may be added, dropped, reweighted or reordered, and the others go on from their places. A
    dropped one keeps its place, and items that later nodes had buffered still come. The nodes around it must stay.
    While the pipeline's state is under 2 MiB, it takes a snapshot after every batch. With rarer ones, a resume makes
    the batches since the last again, under the old weights. It then refuses to drop a source: give that the weight 0.
    With no snapshots or `resume="replay"` nothing can change, and a replay cannot cycle into appended shards.

    **A `ShardedStream`, list or sampler** is dealt anew in each cycle, so no reader stays with a short shard. That
    needs `Partitioned`, or the same `num_workers` on every rank. Whole shards even out only over several cycles. With
    fewer shards than readers, up to 16 readers, or as many as there are for each shard, read the same shards and keep
    their own rows. So `read` must give all the same rows, and costly work belongs in a `Mapper`. Any other stream
    keeps its share, and needs a shard for each copy.

    Args:
        sources: Nodes or iterables, by name. The name is what a resume knows each by.
        weights: Numbers from 0, by name. Or stages, as `[(0, weights), (total, later_weights), ...]`, where a total
            counts over all ranks and workers, and a source that a stage leaves out has the weight 0. New weights do
            not make up for the past. Totals start again in each epoch, so train by steps in a single one, without
            Lightning's `limit_train_batches`.
        size_fn: An item's tokens, such as `len`. Weights and totals then count those, and not items. A copy's count
            can be off by half of its longest item: with up to 2,048 tokens, under 0.1% after a million.
        stop_criteria: By default it never ends, and a source that has ended starts again.
        tag_output: Yields `{"dataset_key": name, "data": item}`.

    Examples:
        >>> stages = [(0, {"web": 1}), (3, {"web": 1, "books": 1})]
        >>> "".join(Header(Mixture({"web": "abcdef", "books": "XYZ"}, stages), 7))
        'abcXdYe'
    """

    _kind = "mixture"
    _IDLE = {"_peeked": {}, "_saved": {}}  # noqa: RUF012
    _shares: dict[str, float]  # those in force
    _given_up: tuple[str, ...]  # sources that had nothing to give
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
        self.has_changed = False  # since the state that it was last restored from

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
            return tagged(name, item) if self.tag_output else item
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
        account = self._accounts[name]
        if name not in self._peeked and (self.size_fn is not None or not account.items):
            self._peeked[name] = self._read(name)
        item, size = self._peeked.get(name, (None, 0))
        if item is END and not account.items:  # A source that is empty says so at once, however rare it is.
            return -1
        part = self._offsets[name] if self.size_fn is None else size / 2
        return (account.served + part) / self._shares[name]

    def _names_left(self) -> Iterable[str]:
        names = [name for name in self._shares if name not in self._given_up] if self._given_up else self._shares
        if self.stop_criteria == StopCriteria.CYCLE_FOREVER:
            return names
        unfinished = [name for name in names if not self._accounts[name].epochs]
        if self.stop_criteria == StopCriteria.ALL_DATASETS_EXHAUSTED:
            return unfinished
        needed = len(names) if self.stop_criteria == StopCriteria.FIRST_DATASET_EXHAUSTED else 1
        return names if len(unfinished) >= needed else ()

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
            self._given_up += (name,)
            self._accounts[name] = account._replace(empty_epochs=0)
            raise ValueError(
                f"the source {name!r} has nothing to give. It may be empty, or a generator, which runs once, or shard "
                "itself among more workers than it has shards. Reading on leaves it out until a resume"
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
            "given_up": self._given_up,
            "accounts": self._accounts.copy(),
            "sources": {name: self._saved[name] for name in sorted(self._saved)},
        }

    def _restore(self, state: State | None) -> None:
        self._clock.restore(state)
        self._restore_plan(state)
        self._find_place()
        if state is None:
            self._warn_if_stages_restart()
        accounts = {name: _Account(*account) for name, account in state["accounts"].items()} if state else {}
        self._accounts = dict.fromkeys(self.sources, _Account(empty_epochs=1)) | accounts
        self._total = sum(account.items if self.size_fn is None else account.tokens for account in accounts.values())
        saved = state["sources"] if state else {}
        self._saved = {name: keep(saved[name], "a dropped source") for name in saved if name not in self.sources}
        self._peeked = {}
        for name in self.sources:
            self._restore_source(name, saved.get(name))

    def _restore_plan(self, state: State | None) -> None:
        self._plan = self._own_plan
        self._shares = {}
        self._next_change = 0
        self._given_up = ()
        self.has_changed = state is not None and (_plan_in(state) != self._own_plan or bool(state["given_up"]))
        if state is None:
            return
        is_replayed = holds_saved_plans()
        self._check(state, is_replayed)
        if is_replayed:
            self._plan = _plan_in(state)
            self._given_up = tuple(state["given_up"])
        has_same_unit = state["sized"] == (self.size_fn is not None)
        self.has_changed |= not has_same_unit
        if has_same_unit and len(self._given_up) == len(state["given_up"]):  # Otherwise the counts start again.
            self._shares = dict(state["shares"])

    def _restore_source(self, name: str, saved: State | None) -> None:
        source = self.sources[name]
        for wrapper in _wrappers_in(source):
            wrapper._deal_anew_from(self._first_turn())
        source.reset(saved["source"] if saved else None)
        for item in copy.deepcopy(saved["peeked"]) if saved else ():
            self._peeked[name] = item, self._size_of(item)

    def _warn_if_stages_restart(self) -> None:
        if len(self._plan) > 1 and self.stop_criteria == StopCriteria.CYCLE_FOREVER and self._first_turn():
            context = running.context
            (context.say if context else warnings.warn)(Advice(_STAGES_RESTART))

    def _first_turn(self) -> int:
        return self._clock.passes + (self._placement.epoch if self._placement else 0)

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
        return of_mixture(self._accounts, {name: tallies_of(self.sources[name]) for name in self._nesting})

    def _steers(self) -> bool:
        return True

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._clock.place(placement)


def _plan_in(state: State) -> Plan:
    return tuple(Period(start, dict(shares)) for start, shares in state["plan"])


def _wrappers_in(source: object) -> list[IterableWrapper[Any]]:
    return [node for node in graph_of(source) if isinstance(node, IterableWrapper)]


def _is_dealt_anew(source: object) -> bool:
    return any(wrapper._has_new_share_each_pass() for wrapper in _wrappers_in(source))
