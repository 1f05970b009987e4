"""The weighted and round-robin mixers that torchdata has too, and the rules for when they and `Mixture` stop."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..checkpoint.generators import TorchGenerator, generator_at
from ..errors import StateError
from ..ranks import launched_rank
from .base import BaseNode, BuiltinNode, PassClock, snapshot_of
from .format import Snapshot, State
from .graph import Placement, T, check_node

_DRAWS_AT_ONCE = 1000  # as in torchdata, so that the same seed chooses the same sources


class StopCriteria:
    """The values of `stop_criteria`, which says when a node that mixes several sources ends.

    Attributes:
        CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED: Once every source has ended at least once. Those that end early start again.
        ALL_DATASETS_EXHAUSTED: Once every source has ended. Each item comes exactly once.
        FIRST_DATASET_EXHAUSTED: As soon as one source ends.
        CYCLE_FOREVER: Never. A source that ends starts again.
    """

    CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED = "CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED"
    ALL_DATASETS_EXHAUSTED = "ALL_DATASETS_EXHAUSTED"
    FIRST_DATASET_EXHAUSTED = "FIRST_DATASET_EXHAUSTED"
    CYCLE_FOREVER = "CYCLE_FOREVER"


_CRITERIA = [name for name in vars(StopCriteria) if name.isupper()]


def check_stop_criteria(stop_criteria: str) -> str:
    if stop_criteria not in _CRITERIA:
        raise ValueError(f"stop_criteria must be one of {_CRITERIA}, got {stop_criteria!r}")
    return stop_criteria


def should_stop(stop_criteria: str, ended: int, sources: int) -> bool:
    """Whether mixing is over, when `ended` of the `sources` have reached their end at least once."""
    if not ended or stop_criteria == StopCriteria.CYCLE_FOREVER:
        return False
    return stop_criteria == StopCriteria.FIRST_DATASET_EXHAUSTED or ended == sources


def restarts_sources(stop_criteria: str) -> bool:
    """Whether a source that has ended starts again, for as long as mixing goes on."""
    return stop_criteria != StopCriteria.ALL_DATASETS_EXHAUSTED


def tagged(name: str, item: Any) -> dict[str, Any]:
    return {"dataset_key": name, "data": item}


class _Mixer(BuiltinNode[T]):
    """The base of the weighted and round-robin mixers, which differ in how `_choose` picks each item's source."""

    _exhausted: tuple[str, ...]  # the sources that have ended since the last reset, even if they have started again

    def __init__(self, source_nodes: Mapping[str, BaseNode[Any]], stop_criteria: str, tag_output: bool) -> None:
        check_stop_criteria(stop_criteria)
        if not source_nodes:
            raise ValueError("source_nodes is empty, and a mixture needs at least one source")
        for name, source in source_nodes.items():
            check_node(f"source_nodes[{name!r}]", source)
        self.source_nodes = dict(source_nodes)
        self.stop_criteria = stop_criteria
        self.tag_output = tag_output
        self.dataset_names = list(source_nodes)

    def next(self) -> Any:
        name, item = self._next_named()
        return tagged(name, item) if self.tag_output else item

    def _choose(self) -> str:
        raise NotImplementedError

    def _next_named(self) -> tuple[str, Any]:
        """Return the next item, with the name of its source first."""
        while not (self._exhausted and self._is_over()):
            name = self._choose()
            if name not in self._exhausted or restarts_sources(self.stop_criteria):
                try:
                    return name, next(self.source_nodes[name])
                except StopIteration:
                    if name not in self._exhausted:
                        self._exhausted += (name,)
                if restarts_sources(self.stop_criteria) and not self._is_over():
                    return name, self._start_again(name)
        raise StopIteration

    def _is_over(self) -> bool:
        return should_stop(self.stop_criteria, len(self._exhausted), len(self.source_nodes))

    def _start_again(self, name: str) -> Any:
        """Reset a source that has ended, and return its first item."""
        self.source_nodes[name].reset(None)
        try:
            return next(self.source_nodes[name])
        except StopIteration:
            raise ValueError(
                f"{self.stop_criteria} started the source {name!r} again, but it has no items. It may be a generator, "
                "which runs once, or have fewer items than there are workers. Mend it, or use ALL_DATASETS_EXHAUSTED; "
                "a Mixture deals a small source out by rows"
            ) from None

    def _save(self) -> dict[str, Snapshot]:
        sources = {name: snapshot_of(source) for name, source in self.source_nodes.items()}
        return {"sources": sources, "exhausted": self._exhausted}

    def _check_own_state(self, state: State, is_replayed: bool) -> list[str]:
        if state["sources"].keys() != self.source_nodes.keys():
            raise StateError(
                f"the state is of a mixture of {list(state['sources'])}, but this one has {self.dataset_names}. "
                "Only a Mixture can change its sources"
            )
        return []

    def _sources_in(self, state: State) -> list[tuple[Any, Any]]:
        return [(source, state["sources"][name]) for name, source in self.source_nodes.items()]

    def _restore(self, state: State | None) -> None:
        if state:
            self._check_own_state(state, False)
        self._exhausted = tuple(state["exhausted"]) if state else ()
        for name, source in self.source_nodes.items():
            source.reset(state["sources"][name] if state else None)


class MultiNodeWeightedSampler(_Mixer[T]):
    """Mixes sources at random: each item's source is drawn with a probability in proportion to its weight.

    The draws depend on `seed`, the rank and the epoch. This node does not shard the sources. With `tag_output`, each
    item comes as `{"dataset_key": name, "data": item}`. `stop_criteria`, one of `StopCriteria`, says when it ends.

    Unlike in a `Mixture`, the weights always count items, the sources cannot change at a resume, and each worker keeps
    its own shards when a source starts again.
    """

    _kind = "weighted"
    _choices: list[str]  # the sources of the next items, drawn in advance
    _offset: int  # how many of `_choices` have been used

    def __init__(
        self,
        source_nodes: Mapping[str, BaseNode[T]],
        weights: Mapping[str, float],
        stop_criteria: str = StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        *,
        tag_output: bool = False,
    ) -> None:
        super().__init__(source_nodes, stop_criteria, tag_output)
        if weights.keys() != source_nodes.keys():
            raise ValueError(
                f"the keys of source_nodes and weights must be the same, got {list(source_nodes)} and {list(weights)}"
            )
        if not all(isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf for weight in weights.values()):
            raise ValueError(f"weights must be finite numbers above 0, got {weights}; a Mixture also takes 0")
        if rank is None or world_size is None:
            rank, world_size = launched_rank()
        self.rank = rank
        self.world_size = world_size
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be from 0 to world_size - 1, got {self.rank} of {self.world_size}")
        self.weights = weights
        self.seed = seed
        self._clock = PassClock(seed)

    def next(self) -> T:
        self._clock.start()
        item: T = super().next()
        return item

    def _choose(self) -> str:
        if self._offset == _DRAWS_AT_ONCE:
            self._draw(self._generator, 0)
        self._offset += 1
        return self._choices[self._offset - 1]

    def _draw(self, generator: torch.Generator, offset: int) -> None:
        """Draw the sources of the next `_DRAWS_AT_ONCE` items, and count the first `offset` of those as used.

        The generator's state from before the draw is kept in `_drawn_from`, so that a resume can repeat the draw.
        """
        self._generator = generator
        self._drawn_from = TorchGenerator(generator).read()
        self._offset = offset
        names = list(self.weights)
        weights = torch.tensor(list(self.weights.values()), dtype=torch.float64)
        drawn = torch.multinomial(weights, _DRAWS_AT_ONCE, replacement=True, generator=generator)
        self._choices = [names[number] for number in drawn.tolist()]

    def _generator_of_pass(self) -> torch.Generator:
        """Return the generator to use until the next reset. Outside a loader's dataset, seed it as in torchdata."""
        generator = torch.Generator()
        if self._placement is not None:
            return generator.manual_seed(self._clock.pass_seed())
        assert self._clock.seed is not None
        generator.manual_seed((self._clock.seed * self.world_size + self.rank) % 2**64)
        seed_of_each_pass = torch.randint(2**32 - 1, (self._clock.passes + 1,), generator=generator)
        return generator.manual_seed(int(seed_of_each_pass[-1]))

    def _save(self) -> dict[str, Snapshot]:
        return super()._save() | {"clock": self._clock.save(), "generator": self._drawn_from, "offset": self._offset}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._clock.restore(state)
        if state:
            self._draw(generator_at(state["generator"]), state["offset"])
        else:
            self._draw(self._generator_of_pass(), 0)

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._clock.place(placement)

    def _only_seeds_by_rank(self) -> None:
        """Mark that this node does not split its data by `rank`, so that `Partitioned` accepts it.

        `rank` only seeds the choice of sources, and is ignored when the node is in a loader's dataset.
        """


class MultiNodeRoundRobinSampler(_Mixer[Any]):
    """Mixes sources by taking one item from each in turn.

    Sources in a list are named "ds_0", "ds_1" and so on. With `tag_output`, each item comes as
    `{"dataset_key": name, "data": item}`. `stop_criteria`, one of `StopCriteria`, says when it ends.
    """

    _kind = "round_robin"
    _turn: int  # the index of the source that comes next

    def __init__(
        self,
        source_nodes: Mapping[str, BaseNode[Any]] | Sequence[BaseNode[Any]],
        stop_criteria: str = StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED,
        tag_output: bool = False,
    ) -> None:
        if not isinstance(source_nodes, Mapping):
            source_nodes = {f"ds_{number}": source for number, source in enumerate(source_nodes)}
        super().__init__(source_nodes, stop_criteria, tag_output)

    def _choose(self) -> str:
        name = self.dataset_names[self._turn]
        self._turn = (self._turn + 1) % len(self.dataset_names)
        return name

    def _save(self) -> dict[str, Snapshot]:
        return super()._save() | {"turn": self.dataset_names[self._turn]}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._turn = self.dataset_names.index(state["turn"]) if state else 0
