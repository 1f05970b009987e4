"""`Mixture`, which holds its sources to exact shares and can be changed at a resume.

Each source has an *account*: counts of what it has given. After n items, its next is due when the mixture's total
reaches (n + 0.5) / share, and the source that is due first goes next. With shares of 3/4 for "a" and 1/4 for "b":

    a's items are due at 0.5 / 0.75 = 0.67, 2, 3.33, 4.67, ...
    b's items are due at 0.5 / 0.25 = 2, 6, ...

So the order is a, a, b, a, a, a, b, a, with ties going to the first name. The accounts are all that a resume needs to
go on, so sources and weights can change at a resume. The weights are kept as a *plan*: a tuple of stages.
"""

from __future__ import annotations

import copy
import math
import numbers
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..checkpoint.generators import derive_seed
from ..checkpoint.worker_state import Tallies
from ..compat import RANK_READERS
from ..engine.messages import END
from ..engine.worker.context import running
from ..errors import Advice, StateError, check_integer
from ..ranks import ONLY_RANK, find_rank
from .base import BaseNode, BuiltinNode, PassClock, call_user_fn, snapshot_of
from .format import Snapshot, State, frozen_copy
from .graph import Placement, T, graph_of, held_in, is_node, keeps_saved_weights, mixtures_in
from .mix import StopCriteria, check_stop_criteria, restarts_sources, should_stop, tagged
from .sources import IterableWrapper, SamplerWrapper
from .tallies import of_mixture, tallies_of

Weights = Mapping[str, float]
Stages = Sequence[tuple[float, Weights]] | Mapping[int, Weights]

# The shared middle of two error messages in `_check_own_state`. Each goes on to say what the user must keep.
_REPLAYED = "its snapshot is some items old, and those have to be made again. Until the next checkpoint, keep"
_STAGES_RESTART = (
    "An endless Mixture starts again from its first stage: its totals count from the start of each epoch, and a new "
    "one has begun. To keep to the stages, take all your steps from one iterator."
)


class Stage(NamedTuple):
    """One stage of a mixture's weights."""

    start: int  # The stage begins once all workers and ranks together have yielded this many items or tokens.
    shares: dict[str, float]  # fractions that add up to 1, sorted by name, without the sources whose weight is 0


Plan = tuple[Stage, ...]


class _Account(NamedTuple):
    """What has been taken from one source since the mixture started. The first three fields are those of a `Tally`."""

    items: int = 0
    tokens: int = 0
    epochs: int = 0
    served: int = 0  # items, or tokens if there is a `size_fn`, since the weights last changed
    empty_epochs: int = 0  # successive epochs that gave nothing, including the current one if it is empty so far


class Mixture(BuiltinNode[T]):
    """Mixes sources in exact shares, by taking each item from the source that is furthest behind. Nothing is random.

    **Changing it at a resume.** Sources may be added, dropped, reweighted or reordered, and the others go on from their
    positions. The state remembers a dropped source's position, and its items that later nodes had buffered still come.
    The nodes around the mixture must stay the same. The rest depends on how often the loader takes a snapshot:

    - While the pipeline's state is under 2 MiB, there is a snapshot after every batch, and changes apply at once.
    - With rarer snapshots, a resume first makes the batches since the last one again, under the old weights. It then
      refuses to drop a source: give that source the weight 0 instead.
    - With no snapshots, or with `resume="replay"`, nothing can change, and a replay cannot cycle into appended shards.

    **Small sources.** A `ShardedStream`, list or sampler is dealt out to the workers differently each time that it
    starts again, so no worker is stuck with a short shard. That needs `Partitioned`, or the same `num_workers` on every
    rank. Whole shards even out only over several cycles. Any other stream keeps its share, and needs a shard for each
    copy of the pipeline, of which every worker of every rank runs one.

    If a `ShardedStream` has fewer shards than there are copies, several copies read the same shards and each keeps its
    own rows. At most 16 copies share a shard, unless there are too few shards for that. So `read` must give every copy
    the same rows, and costly work belongs in a `Mapper` after it.

    Args:
        sources: Nodes or iterables, by name. A resume matches them to their saved positions by these names.
        weights: A number from 0 up for each source, by name. To change them during training, pass stages, as in
            `[(0, weights), (total, later_weights), ...]`. A stage begins once all ranks and workers together have
            taken `total` items, and a source that it leaves out has the weight 0. New weights apply to later items,
            whatever came before. Totals start again in each epoch, so train by steps within one epoch, without
            Lightning's `limit_train_batches`.
        size_fn: Returns an item's number of tokens, as `len` does. Weights and totals then count tokens instead of
            items. One copy's count can be off by half of its longest item, which for items of up to 2,048 tokens is
            under 0.1% after a million tokens.
        stop_criteria: One of `StopCriteria`. By default the mixture never ends, and a source that ends starts again.
        tag_output: Yields `{"dataset_key": name, "data": item}` instead of the bare item.

    Examples:
        >>> stages = [(0, {"web": 1}), (3, {"web": 1, "books": 1})]
        >>> "".join(Header(Mixture({"web": "abcdef", "books": "XYZ"}, stages), 7))
        'abcXdYe'
    """

    _kind = "mixture"
    _RESET_IN_COPIES = {"_peeked": {}, "_saved": {}}  # noqa: RUF012
    _shares: dict[str, float]  # each source's fraction in the current stage of the weights; may be empty until `next()`
    _given_up: tuple[str, ...]  # sources that turned out to be empty, which are left out until a reset or resume
    _next_change: float  # the `_total` at which the next stage begins
    _total: int  # the items that the mixture has yielded in this worker, or their tokens if there is a `size_fn`
    _readers: int  # how many copies of the pipeline there are: one for each worker of each rank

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
        # `_plan` has the weights in force, as stages. They are those of the `weights` argument (`_own_plan`), except
        # while a resume makes delivered items again under the saved weights.
        self._own_plan = self._plan = plan_of(weights, self.sources)
        self._sources_with_mixtures = [name for name, source in self.sources.items() if mixtures_in(source)]
        self._clock = PassClock(0)
        self._accounts: dict[str, _Account] = {}  # by name, including sources that were dropped at a resume
        self._peeked: dict[str, tuple[Any, int]] = {}  # by source: its next item (or END) and size, if read early
        # Snapshots by source: cached until that source is next read, or kept for a source dropped at a resume.
        self._saved: dict[str, Snapshot] = {}
        self.has_changed = False  # whether the mixture may go on differently from the run whose state it last loaded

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
        """Switch to the shares of the stage that this worker's `_total` of items or tokens has reached.

        A stage's start counts the output of all workers on all ranks. With 4 workers in all, a stage at 1,000 begins
        when this worker has yielded 250.
        """
        starts = [math.ceil(stage.start / self._readers) for stage in self._plan]
        reached = sum(start <= self._total for start in starts)
        self._next_change = starts[reached] if reached < len(starts) else math.inf
        shares = self._plan[reached - 1].shares
        if shares != self._shares:  # Count from 0 again, so that no source catches up on the earlier stages.
            self._shares = shares
            self._accounts = {name: account._replace(served=0) for name, account in self._accounts.items()}

    def _due_at(self, name: str) -> float:
        """Return at what count of the mixture's items, or tokens, this source's next item is due. The lowest is taken.

        A source with a share of 1/4 gets one item in every 4, due in the middle of each span: at 0.5 / 0.25 = 2, then
        at 6, 10 and so on. With a `size_fn`, the item is read ahead to learn its size. Without one, each worker and
        rank has its own offset in place of the 0.5, so that they do not all give a rare source's item at the same step.
        """
        account = self._accounts[name]
        if name not in self._peeked and (self.size_fn is not None or not account.items):
            self._peeked[name] = self._read(name)
        item, size = self._peeked.get(name, (None, 0))
        if item is END and not account.items:  # Find out at once that a source is empty, however small its share.
            return -1
        part = self._offsets[name] if self.size_fn is None else size / 2
        return (account.served + part) / self._shares[name]

    def _names_left(self) -> Iterable[str]:
        """Return the sources that may give the next item, or none if the mixture has ended."""
        names = [name for name in self._shares if name not in self._given_up] if self._given_up else self._shares
        if self.stop_criteria == StopCriteria.CYCLE_FOREVER:  # For speed: this runs for every item.
            return names
        unfinished = [name for name in names if not self._accounts[name].epochs]
        if should_stop(self.stop_criteria, len(names) - len(unfinished), len(names)):
            return ()
        return names if restarts_sources(self.stop_criteria) else unfinished

    def _read(self, name: str) -> tuple[Any, int]:
        """Return a source's next item with its size, or END with 0."""
        self._saved.pop(name, None)
        item = next(self.sources[name], END)
        return item, 0 if item is END else self._size_of(item)

    def _size_of(self, item: Any) -> int:
        return (
            1
            if self.size_fn is None
            else check_integer("what size_fn returns", call_user_fn(self.size_fn, item), least=0)
        )

    def _count(self, name: str, size: int) -> None:
        items, tokens, epochs, served, empty_epochs = self._accounts[name]
        tokens += 0 if self.size_fn is None else size
        self._accounts[name] = _Account(items + 1, tokens, epochs, served + size, 0 if size else empty_epochs)
        self._total += size

    def _end_epoch(self, name: str) -> None:
        """Count a source's finished epoch, and restart it if `stop_criteria` says so. Raises if it stays empty."""
        account = self._accounts[name]
        # A small source that is divided among the workers differently in each epoch may give this worker nothing for a
        # while. After `allowed` epochs the worker has had every share, so only then is the source known to be empty.
        allowed = 2 * self._readers if self._readers > 1 and _is_dealt_anew(self.sources[name]) else 1
        if account.empty_epochs > allowed:
            self._given_up += (name,)
            self._accounts[name] = account._replace(empty_epochs=0)
            raise ValueError(
                f"the source {name!r} has nothing to give. It may be empty, or a generator, which runs once, or shard "
                "itself among more workers than it has shards. Reading on leaves it out until a resume"
            )
        self._accounts[name] = account._replace(epochs=account.epochs + 1, empty_epochs=account.empty_epochs + 1)
        if restarts_sources(self.stop_criteria):
            self.sources[name].reset(None)

    # Saving and restoring:

    def _function(self) -> object:
        return self.size_fn

    def _save(self) -> dict[str, Snapshot]:
        for name, source in self.sources.items():
            if name not in self._saved or name in self._holding:
                item, _ = self._peeked.get(name, (END, 0))
                peeked = () if item is END else frozen_copy([item], f"the next item of the source {name!r}")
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
        self._find_copies()
        if state is None:
            self._warn_if_stages_restart()
        accounts = {name: _Account(*account) for name, account in state["accounts"].items()} if state else {}
        self._accounts = dict.fromkeys(self.sources, _Account(empty_epochs=1)) | accounts
        self._total = sum(account.items if self.size_fn is None else account.tokens for account in accounts.values())
        saved = state["sources"] if state else {}
        self._saved = {name: frozen_copy(saved[name], "a dropped source") for name in saved if name not in self.sources}
        self._peeked = {}
        for name in self.sources:
            self._restore_source(name, saved.get(name))
        # Note the sources that hold a random generator. Another source may draw from the same one, so their snapshots
        # can change even while they are not read, and must not be cached.
        self._holding = {name for name, node in self.sources.items() if any(held.found for held in held_in(node))}

    def _restore_plan(self, state: State | None) -> None:
        """Choose between this mixture's own weights and the saved ones, and note whether they differ."""
        self._plan = self._own_plan
        self._shares = {}
        self._next_change = 0
        self._given_up = ()
        self.has_changed = state is not None and (_plan_in(state) != self._own_plan or bool(state["given_up"]))
        if state is None:
            return
        is_replayed = keeps_saved_weights()
        self._check_own_state(state, is_replayed)
        if is_replayed:
            self._plan = _plan_in(state)
            self._given_up = tuple(state["given_up"])
        has_same_unit = state["sized"] == (self.size_fn is not None)
        self.has_changed |= not has_same_unit
        # Each source's `served` counts what it has given under the current shares, and restarts from 0 if `_shares` is
        # left empty. Restore the shares to keep those counts, except in two cases. If `size_fn` was added or removed,
        # the counts are in the wrong unit (items or tokens). If a source that was given up as empty gets another try,
        # its count is far behind, and it would crowd out the others to catch up.
        if has_same_unit and len(self._given_up) == len(state["given_up"]):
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
        """Return how many times the mixture has started before, counting the loader's earlier epochs.

        Sources are divided among the workers by this number, so that a worker gets other items at each start.
        """
        return self._clock.passes + (self._placement.epoch if self._placement else 0)

    def _find_copies(self) -> None:
        """Work out how many workers run this mixture on all ranks, and this worker's offset for each source."""
        placement = self._placement
        if placement is None:
            reader, self._readers = find_rank(self, RANK_READERS) or ONLY_RANK
        else:
            reader, self._readers = placement.index, placement.count
        # An offset, from 0 to 1, shifts when a source's items are due (see `_due_at`). Each worker has its own, or else
        # all would yield a rare source's item at the same training step.
        self._offsets = {name: (0.5 + reader * derive_seed(name) / 2**63) % 1 for name in self.sources}

    def _check_own_state(self, state: State, is_replayed: bool) -> list[str]:
        saved = _plan_in(state)
        changes = describe_changes(saved, self._own_plan, state["names"], list(self.sources))
        needed = sorted({name for stage in saved for name in stage.shares} - self.sources.keys())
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
        return of_mixture(
            self._accounts, {name: tallies_of(self.sources[name]) for name in self._sources_with_mixtures}
        )

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._clock.place(placement)


def _wrappers_in(source: object) -> list[IterableWrapper[Any]]:
    return [node for node in graph_of(source) if isinstance(node, IterableWrapper)]


def _is_dealt_anew(source: object) -> bool:
    """Whether this worker gets a different share of `source` each time that the source starts again."""
    return any(wrapper._has_new_share_each_pass() for wrapper in _wrappers_in(source))


def plan_of(weights: Weights | Stages, names: Collection[str]) -> Plan:
    """Check a `Mixture`'s `weights` against the `names` of its sources, and return them as stages."""
    stages = _stages_in(weights)
    starts = [start for start, _ in stages]
    are_counts = all(isinstance(start, numbers.Real) and math.isfinite(start) for start in starts)
    if not (are_counts and starts[:1] == [0] and starts == sorted(set(starts))):
        raise ValueError(f"the stages must start at totals that rise from 0, got {starts}")
    named = {name for _, each in stages for name in each}
    if named != set(names):
        raise ValueError(
            f"the weights must name every source and nothing else, but they name {sorted(named, key=str)} and the "
            f"sources are {sorted(names)}. Give a source the weight 0 to pause it"
        )
    return tuple(Stage(math.ceil(start), _shares_of(each)) for start, each in stages)


def _stages_in(weights: Any) -> list[tuple[Any, Weights]]:
    """Return `weights` as (total, weights) pairs, whether it is one dict, a dict of dicts or a list of pairs."""
    if isinstance(weights, Mapping):
        is_staged = any(isinstance(each, Mapping) for each in weights.values())
        weights = list(weights.items()) if is_staged else [(0, weights)]
    is_pairs = isinstance(weights, Sequence) and all(isinstance(each, Sequence) and len(each) == 2 for each in weights)
    if not (is_pairs and all(isinstance(each, Mapping) for _, each in weights)):
        raise TypeError(
            f"weights must be a dict by source, or a list of stages such as [(0, {{...}}), (10**9, {{...}})], "
            f"got {weights!r}"
        )
    return [(start, each) for start, each in weights]


def _shares_of(weights: Weights) -> dict[str, float]:
    are_numbers = all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in weights.values())
    if not (are_numbers and any(weights.values())):
        raise ValueError(f"weights must be finite numbers from 0, and not all 0, got {dict(weights)}")
    total = math.fsum(weights.values())
    return {name: float(weights[name]) / total for name in sorted(weights) if weights[name]}


def _plan_in(state: State) -> Plan:
    return tuple(Stage(start, dict(shares)) for start, shares in state["plan"])


def describe_changes(saved: Plan, plan: Plan, saved_names: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return a phrase for the log about each difference between the saved sources and weights and the present ones."""
    changes = [f"{name!r} is added" for name in names if name not in saved_names]
    changes += [f"{name!r} is dropped" for name in saved_names if name not in names]
    if [name for name in names if name in saved_names] != [name for name in saved_names if name in names]:
        changes.append("the sources are reordered, which has no effect")
    if saved != plan:
        changes.append(f"the weights were {_describe(saved, saved_names)} and are {_describe(plan, names)}")
    return changes


def _describe(plan: Plan, names: Sequence[str]) -> str:
    def of_stage(stage: Stage) -> str:
        shares = ", ".join(f"{name} {100 * stage.shares.get(name, 0):.4g}%" for name in names)
        return f"({shares}) from {stage.start:,}" if stage.start else f"({shares})"

    return " then ".join(map(of_stage, plan))
