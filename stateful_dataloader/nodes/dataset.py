"""A pipeline as the dataset of a `StatefulDataLoader`: one copy for each worker of each rank."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoint.generators import derive_seed
from ..checkpoint.shards import RETURNED, returned_in
from ..checkpoint.worker_state import Tallies
from ..engine.worker.context import get_worker_info, running
from ..errors import check_integer
from ..streams.ranked import RankedDataset
from .base import BaseNode, State, T, check_node, graph_of, sources_of
from .checks import check_state
from .format import label, unlabel
from .mixture import Mixture
from .plan import holding_saved_plans
from .stage import Placement, Stage, steering_nodes
from .tallies import tallies_of


class PipelineDataset(RankedDataset[T]):
    """A pipeline as a loader's dataset. The loader wraps a bare node in one, with its own `seed`.

    Each worker of each rank runs a copy of the pipeline, and each item of a source is in exactly one of them. Shares
    are not padded, and `Header` and `drop_last` apply to each copy.

    - Sequences, map-style datasets and samplers are dealt item by item: a distributed sampler over its rank's workers.
    - A `ShardedStream` shards itself. A Hugging Face stream does among workers, and is dealt item by item over ranks
      unless it is split by node.
    - Any other iterable needs the `sharded` of `IterableWrapper`.
    - A source node of your own needs `set_shard(index, count)`, which is called before each epoch.

    Args:
        root: The pipeline's last node.
        seed: With the loader's epoch, decides every random order, in place of a sampler's `generator` too. The same
            on every rank.
        rank: The data-parallel one. By default that of `torch.distributed`, or 0.
        world_size: Likewise. Pass both or neither.
    """

    def __init__(
        self, root: BaseNode[T], *, seed: int = 0, rank: int | None = None, world_size: int | None = None
    ) -> None:
        check_node("root", root)
        super().__init__(rank, world_size)
        self.root = root
        self.seed = check_integer("seed", seed)
        self._passes = 0
        for node in graph_of(root):
            if isinstance(node, Stage):
                node._is_in_dataset = True

    def __iter__(self) -> _PipelineIterator[T]:
        self._check_share()
        info = get_worker_info()
        context = running.context
        worker = info.id if info else 0
        workers = info.num_workers if info else 1
        epoch = context.epoch if context else self._passes
        self._passes += 1
        for node, name in _named(self.root):
            seed = derive_seed(self.seed, epoch, *name)
            _place(node, Placement(self.rank, self.world_size, worker, workers, epoch, seed))
        return _MixedIterator(self) if steering_nodes(self.root) else _PipelineIterator(self)

    def _check_state(self, state: Any, is_replayed: bool) -> list[str]:
        return check_state(self.root, unlabel(state), is_replayed)

    def _keeps_its_parts(self) -> None:
        """Its nodes save their sources, and take the epoch from their placement."""


def _named(root: object) -> Iterator[tuple[Any, tuple[str | int, ...]]]:
    """Each node, numbered among its own kind within its mixture's source.

    So adding a Prefetcher changes no order, and neither does adding a source.
    """
    scopes: dict[int, tuple[str, ...]] = {id(root): ()}
    counts: Counter[tuple[str, ...]] = Counter()
    for node in graph_of(root):
        scope = scopes[id(node)]
        for name, source in node.sources.items() if isinstance(node, Mixture) else ():
            scopes.setdefault(id(source), (*scope, name))
        for source in sources_of(node):
            scopes.setdefault(id(source), scope)
        kind = (*scope, node._kind if isinstance(node, Stage) else "")
        counts[kind] += 1
        yield node, (*kind, counts[kind])


def _place(node: Any, placement: Placement) -> None:
    if isinstance(node, Stage):
        node._place(placement)
    elif hasattr(node, "set_shard"):
        node.set_shard(placement.index, placement.count)
    elif placement.count > 1 and not sources_of(node):
        raise TypeError(
            f"each of the pipeline's {placement.count} copies would yield all of {type(node).__name__}. "
            "Give it set_shard(index, count), and have it yield that share alone"
        )


class _PipelineIterator(Iterator[T]):
    """The state is here and not on the dataset, because every epoch starts afresh."""

    def __init__(self, dataset: PipelineDataset[T]) -> None:
        self._dataset = dataset
        self._pass = dataset._passes
        self._has_begun = False
        self._returned: deque[T] = deque()  # the items of a batch that failed

    def __next__(self) -> T:
        return self._returned.popleft() if self._returned else next(self._root())

    def state_dict(self) -> State:
        return label(self._root().state_dict()) | ({RETURNED: list(self._returned)} if self._returned else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._dataset.root.reset(unlabel(state_dict))
        self._has_begun = True
        self._returned = deque(returned_in(state_dict))

    def _take_back(self, samples: list[T]) -> None:
        self._returned.extendleft(reversed(samples))

    def _root(self) -> BaseNode[T]:
        if self._pass != self._dataset._passes:
            raise RuntimeError("a pipeline has one position, and a newer iterator has taken it over; use that one")
        if not self._has_begun:
            self._dataset.root.reset(None)
            self._has_begun = True
        return self._dataset.root


class _MixedIterator(_PipelineIterator[T]):
    """Where the loader makes batches again to resume, the mixtures take up their new weights only after those."""

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restoring = running.context.restoring if running.context else None
        with holding_saved_plans() if restoring and restoring.will_replay else contextlib.nullcontext():
            super().load_state_dict(state_dict)
        if restoring and any(node.has_changed for node in steering_nodes(self._dataset.root)):
            restoring.change_course = functools.partial(self._take_up_new_weights, restoring.will_replay)

    def _take_up_new_weights(self, were_held: bool) -> None:
        if were_held:
            root = self._root()
            root.reset(root.state_dict())

    def _tallies(self) -> Tallies:
        return tallies_of(self._dataset.root)
