"""The nodes that a pipeline starts from: wrappers around an iterable, a sampler or a map-style dataset.

A wrapper makes a `Cursor` for each iteration, which saves and restores the position. The wrapper itself decides the
iterable's seed and epoch, and which of the items this copy of the pipeline yields. For example, in the second of three
copies, `IterableWrapper(range(7))` reads all seven items and yields 1 and 4.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from ..checkpoint.generators import GeneratorSet, TorchGenerator
from ..compat import ADAPTERS, RANK_READERS
from ..engine.adapter import AllAdapters
from ..errors import StateError
from ..protocols import checks_state, sharding_of
from ..ranks import find_rank
from ..sampler import PermutationSampler, RandomSampler, ShardedSampler, TokenBudgetSampler
from ..streams import ShardedStream
from ..views import View
from .base import BaseNode, BuiltinNode, PassClock
from .cursor import Cursor
from .format import Snapshot, State
from .graph import Placement, T
from .held import Held
from .parallel import ParallelMapper

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_SAMPLERS = (*_RANDOM_SAMPLERS, data.SequentialSampler, PermutationSampler, RandomSampler, TokenBudgetSampler)
# Types that raise no errors and need no check for draws from a global generator, so they can be read in bulk.
_PLAIN = frozenset({*_SAMPLERS, data.DistributedSampler, list, tuple, range})
_INDEXED = (Sequence, np.ndarray, torch.Tensor, View)


class IterableWrapper(BuiltinNode[T]):
    """A node that yields the items of an iterable.

    An iterable with `state_dict` and `load_state_dict` resumes through those. Any other is replayed: it is read again
    from its start, and the items that had been delivered are discarded.

    Args:
        sharded: Matters only when the pipeline is a loader's dataset. Pass True if the iterable yields only this
            worker's and rank's share. Pass False if it yields the same items everywhere, to have them dealt out.
            Sequences, torch's samplers and the other types that `PipelineDataset` lists need neither.
        verify: Whether to check that a replay gives the same items as the first time.
    """

    _kind = "source"
    _RESET_IN_COPIES = {"_cursor": None}  # noqa: RUF012
    _turn: Turn | None = None  # which of a `Mixture`'s cycles through this source is running; None outside a mixture
    _next_turn: Turn | None = None

    def __init__(self, iterable: Iterable[T], *, sharded: bool | None = None, verify: bool = True) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise TypeError(f"{type(self).__name__} needs an iterable, got {type(iterable).__name__}")
        self.iterable = iterable
        self.sharded = sharded
        self.verify = verify
        self._clock = PassClock(None)
        self._cursor: Cursor | None = None
        self._share = 0, 1  # (index, count): this worker yields every count-th item, from the index-th

    def next(self) -> T:
        self._clock.start()
        cursor = self._cursor
        assert cursor is not None
        index, count = self._share
        item: T = cursor.step()
        if count > 1:
            # If the items do not divide evenly, some workers get one fewer. In a `Mixture`, rotate who does each cycle.
            if self._turn is not None:
                index = (index + self._turn.number) % count
            if cursor.global_draws and not self._clock.passes:
                raise ValueError(
                    f"{type(self.iterable).__name__} drew from a global random generator, so its order differs "
                    "between workers and dealing it out would repeat and lose items. Give it a seed of its own"
                )
            while (cursor.steps - 1) % count != index:
                item = cursor.step()
        return item

    def _read_many(self, count: int) -> list[Any]:
        is_plain = type(self.iterable) in _PLAIN and type(self).next is IterableWrapper.next
        if is_plain and self._cursor and self._share[1] == 1:
            return self._cursor.take(count)
        return []

    def _save(self) -> dict[str, Snapshot]:
        assert self._cursor is not None
        saved = {"clock": self._clock.save(), "share": self._share, **self._cursor.save()}
        return saved if self._turn is None else saved | {"turn": self._turn}

    def _check_own_state(self, state: State, is_replayed: bool) -> list[str]:
        objects = state["objects"] or {}
        return self.iterable._check_state(objects.get("iterator"), is_replayed) if checks_state(self.iterable) else []

    def _deal_anew_from(self, turn: int) -> None:
        """Divide the source among the workers differently each time that it starts, numbering those cycles from `turn`.

        A `Mixture` calls this on its sources when it is reset.
        """
        sharding = sharding_of(self.iterable)
        self._next_turn = Turn(turn, sharding.shards if sharding else 0)

    def _has_new_share_each_pass(self) -> bool:
        return self._share[1] > 1 or sharding_of(self.iterable) is not None

    def _restore(self, state: State | None) -> None:
        if state and tuple(state["share"]) != self._share:
            raise StateError(
                f"the state is of share {state['share']} of the source, but this is {list(self._share)}. "
                "Resume with the ranks and workers that it was saved with"
            )
        earlier = self._cursor.leave() if self._cursor and not state else None
        held = self._cursor.held if self._cursor else None
        self._cursor = None
        self._set_epoch(state)
        inner = _innermost(self.iterable)
        # torch's random samplers draw from the global generator, which the model moves too, so a copy of the sampler
        # gets a generator from us. In a loader's dataset, ours also replaces a generator that the sampler has, so
        # that all workers and ranks get the same order.
        supplies_generator = isinstance(inner, _RANDOM_SAMPLERS) and (
            inner.generator is None or self._placement is not None
        )
        self._clock.restore(state, needs_seed=supplies_generator)
        iterable = self.iterable
        if supplies_generator:
            # The first iteration uses the seed as it was drawn, which gives the order that torch's RandomSampler would.
            seed = self._clock.pass_seed() if self._clock.passes else self._clock.seed
            iterable = _with_generator(iterable, torch.Generator().manual_seed(seed or 0))
        own = GeneratorSet({}) if supplies_generator else _generators_of(inner)
        # `held` tracks the random generators inside the iterable. In a loader's dataset the loader saves them, so
        # `_hold` would return None. But a replay needs them as they were before `iter()`, so the cursor still gets one.
        if type(inner) in _PLAIN or not self._is_in_dataset:
            held = self._hold(None if type(inner) in _PLAIN else self.iterable)
        elif held is None or held.code is not self.iterable:
            held = Held(self.iterable)
        may_draw = type(inner) not in _PLAIN and type(inner) is not ShardedStream
        self._turn = Turn(*state["turn"]) if state and "turn" in state else self._next_turn
        if self._turn is not None:
            self._next_turn = self._turn._replace(number=self._turn.number + 1)
            if isinstance(iterable, ShardedStream) and sharding_of(iterable):
                iterable = StreamInTurn(iterable, self._turn, self._clock.seed or 0)
        self._cursor = Cursor(iterable, own, may_draw, earlier, held, self._is_in_dataset)
        if state:
            self._cursor.restore(state, self.verify)

    def _set_epoch(self, state: State | None) -> None:
        """A hook that runs before an iteration begins or is restored. `SamplerWrapper` calls `set_epoch` in it."""

    def _place(self, placement: Placement) -> None:
        """Decide which items this worker yields, given any split by worker or rank that the iterable makes itself."""
        super()._place(placement)
        self._clock.place(placement, shared=True)
        inner = _innermost(self.iterable)
        if isinstance(inner, ShardedStream) and (self.sharded is False or inner.world_size < placement.world_size):
            raise ValueError(
                f"a ShardedStream shards itself, for its own {inner.world_size} ranks: leave out sharded=False, and "
                f"give it the rank and the world size of the pipeline, which has {placement.world_size}"
            )
        if self.sharded or isinstance(inner, ShardedStream):
            self._share = 0, 1
        elif AllAdapters(inner, ADAPTERS).splits_by_worker():
            self._share = _share_after_own_sharding(inner, placement)
        elif self.sharded is None and isinstance(inner, data.DistributedSampler | ShardedSampler):
            self._share = placement.worker, placement.workers
        elif self.sharded is False or _is_unsharded(inner) or placement.count == 1:
            self._share = placement.index, placement.count
        else:
            raise TypeError(
                f"the pipeline runs in {placement.count} copies, and it is not known whether {type(inner).__name__} "
                f"shards itself. Pass sharded=True to {type(self).__name__} if it yields only the share of its worker "
                "and rank, or sharded=False if it yields the same items everywhere, to have them dealt out"
            )


class SamplerWrapper(IterableWrapper[T]):
    """An `IterableWrapper` that calls `set_epoch` on its sampler or stream, if it has that, each time that it starts.

    The first epoch is `initial_epoch`. `epoch_updater` computes each later epoch from the one before, and by default
    adds 1.
    """

    _kind = "sampler"

    def __init__(
        self,
        sampler: Iterable[T],
        initial_epoch: int = 0,
        epoch_updater: Callable[[int], int] | None = None,
        *,
        sharded: bool | None = None,
        verify: bool = True,
    ) -> None:
        super().__init__(sampler, sharded=sharded, verify=verify)
        self.sampler = sampler
        self.epoch = initial_epoch
        self.epoch_updater = epoch_updater or _one_more
        self._initial_epoch = initial_epoch

    def _save(self) -> dict[str, Snapshot]:
        return super()._save() | {"epoch": self.epoch}

    def _set_epoch(self, state: State | None) -> None:
        if state:
            self.epoch = state["epoch"]
        elif self._clock.started:
            self.epoch = self.epoch_updater(self.epoch)
        # torch's BatchSampler does not forward the epoch to its sampler, so every pass would have the same order.
        target = self.sampler if hasattr(self.sampler, "set_epoch") else _innermost(self.sampler)
        if hasattr(target, "set_epoch"):
            target.set_epoch(self.epoch)

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        # Work the epoch out from the loader's, since this worker may not have run the earlier epochs.
        self.epoch = self._initial_epoch
        for _ in range(placement.epoch):
            self.epoch = self.epoch_updater(self.epoch)


def MapStyleWrapper(map_dataset: Any, sampler: Iterable[Any], *, num_workers: int = 0) -> BaseNode[Any]:
    """Return a node that yields `map_dataset[index]` for each index of `sampler`, in `num_workers` threads if any."""
    return ParallelMapper(SamplerWrapper(sampler), map_dataset.__getitem__, num_workers)


class Turn(NamedTuple):
    """Which of a `Mixture`'s cycles through a source this is. Each divides the source among the workers differently."""

    number: int
    first_count: int  # how many shards the source had when the mixture began, or 0 if it has no shards


@dataclass(frozen=True)
class StreamInTurn:
    """An iterable over the shards of a `ShardedStream` that this worker gets in one of a `Mixture`'s cycles."""

    stream: ShardedStream[Any]
    turn: Turn
    seed: int  # the same in every worker and on every rank

    def __iter__(self) -> Iterator[Any]:
        return self.stream._iterate_cycle(self.turn.number, self.turn.first_count, self.seed)


def _share_after_own_sharding(stream: object, placement: Placement) -> tuple[int, int]:
    """Return (index, count): after a library's stream has sharded itself, keep every count-th item from the index-th.

    Such a stream splits itself by worker if torch's `get_worker_info()` is not None, and by rank if it was given a
    rank. The result covers only the splits that it does not make.
    """
    if data.get_worker_info() is not None:
        placement = dataclasses.replace(placement, worker=0, workers=1)
    if find_rank(stream, RANK_READERS):
        placement = dataclasses.replace(placement, rank=0, world_size=1)
    return placement.index, placement.count


def _one_more(epoch: int) -> int:
    return epoch + 1


def _innermost(iterable: Any) -> Any:
    """Return the sampler inside any `BatchSampler`s, or else `iterable` itself."""
    return _innermost(iterable.sampler) if isinstance(iterable, data.BatchSampler) else iterable


def _generators_of(sampler: Any) -> GeneratorSet:
    generator = getattr(sampler, "generator", None)
    if isinstance(generator, torch.Generator):
        return GeneratorSet({"generator": TorchGenerator(generator)})
    return GeneratorSet({})


def _with_generator(sampler: Any, generator: torch.Generator) -> Any:
    """Return a shallow copy of `sampler` that draws from `generator`. The user's sampler is left as it is."""
    sampler = copy.copy(sampler)
    if isinstance(sampler, data.BatchSampler):
        sampler.sampler = _with_generator(sampler.sampler, generator)
    else:
        sampler.generator = generator
    return sampler


def _is_unsharded(iterable: Any) -> bool:
    """Whether `iterable` is of a type that yields all of its items in every worker and on every rank."""
    # The exact type, because a subclass of one of torch's samplers may shard itself.
    return type(iterable) in _SAMPLERS or isinstance(iterable, _INDEXED) or not hasattr(iterable, "__iter__")
