"""A pipeline as the dataset of a `StatefulDataLoader`: one copy for each worker of each rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoint.generators import derive_seed
from ..engine.worker.context import get_worker_info, running
from ..integers import check_integer
from ..streams.ranked import RankedDataset
from .base import BaseNode, State, T, check_node, graph_of, sources_of
from .format import label, unlabel
from .loader import Loader
from .stage import Placement, Stage


class PipelineDataset(RankedDataset[T]):
    """Shares the items of the pipeline's sources out among the copies, so that each item is in exactly one.

    A source node of your own must have `set_shard(index, count)`, which is called before each epoch.

    Args:
        seed: With the loader's epoch, decides every random order in the pipeline. It must be the same on all ranks.
        rank, world_size: The default is the process group's.
    """

    def __init__(
        self, root: BaseNode[T], *, seed: int = 0, rank: int | None = None, world_size: int | None = None
    ) -> None:
        check_node("root", root)
        super().__init__(rank, world_size)
        self.root = root
        self.seed = check_integer("seed", seed)
        self._passes = 0

    def __iter__(self) -> _PipelineIterator[T]:
        self._check_share()
        info = get_worker_info()
        context = running.context
        worker = info.id if info else 0
        workers = info.num_workers if info else 1
        epoch = context.epoch if context else self._passes
        self._passes += 1
        # Numbered among their own kind, so that adding a Prefetcher changes no order.
        kinds: list[str] = []
        for node in graph_of(self.root):
            kind = node._kind if isinstance(node, Stage) else ""
            kinds.append(kind)
            seed = derive_seed(self.seed, epoch, kind, kinds.count(kind))
            _place(node, Placement(self.rank, self.world_size, worker, workers, epoch, seed))
        return _PipelineIterator(self)

    def _keeps_its_parts(self) -> None:
        """Its nodes save their sources, and take the epoch from their placement."""


def as_dataset(dataset: Any, seed: int | None) -> Any:
    """`dataset`, unless it is a pipeline and needs wrapping."""
    root = dataset.root if isinstance(dataset, Loader) else dataset
    return PipelineDataset(root, seed=seed or 0) if isinstance(root, BaseNode) else dataset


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

    def __next__(self) -> T:
        return next(self._root())

    def state_dict(self) -> State:
        return label(self._root().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._dataset.root.reset(unlabel(state_dict))
        self._has_begun = True

    def _root(self) -> BaseNode[T]:
        if self._pass != self._dataset._passes:
            raise RuntimeError("a pipeline has one position, and a newer iterator has taken it over; use that one")
        if not self._has_begun:
            self._dataset.root.reset(None)
            self._has_begun = True
        return self._dataset.root
