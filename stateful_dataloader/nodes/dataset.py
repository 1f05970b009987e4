"""A pipeline as the dataset of a `StatefulDataLoader`, with one copy for each worker of each rank.

At the start of an epoch, each copy gives every node a `Placement`, from which a source takes its share of the items
and a random node takes its seed. With two workers on one rank, `IterableWrapper(range(6))` yields 0, 2, 4 in the first
worker and 1, 3, 5 in the second.
"""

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
from ..protocols import is_stateful
from ..streams.ranked import RankedDataset
from .format import State, root_in, with_header
from .graph import (
    Node,
    NodeHooks,
    Placement,
    T,
    check_node,
    check_state,
    graph_of,
    is_mixture,
    keeping_saved_weights,
    mixtures_in,
    sources_of,
)
from .tallies import tallies_of


class PipelineDataset(RankedDataset[T]):
    """A pipeline as the dataset of a `StatefulDataLoader`. The loader wraps a bare node in one, with its own `seed`.

    Each worker of each rank runs a copy of the pipeline, and each item of a source goes to exactly one copy. The shares
    are not padded to one length, and `Header` and `drop_last` apply to each copy separately. How a source is shared out
    depends on its type:

    - Sequences, map-style datasets and samplers are dealt to the copies item by item. A distributed sampler is already
      split by rank, so it is dealt only among its rank's workers.
    - A `ShardedStream` shards itself.
    - A Hugging Face stream shards itself among workers. It is dealt item by item among ranks, unless it has been split
      by node.
    - For any other iterable, pass `sharded` to its `IterableWrapper`.
    - A source node of your own needs `set_shard(index, count)`, which is called before each epoch.

    Args:
        root: The pipeline's last node.
        seed: Together with the loader's epoch, decides every random order, and overrides a sampler's `generator`. Pass
            the same on every rank.
        rank: The data-parallel rank. The default is that of `torch.distributed`, or 0.
        world_size: The number of data-parallel ranks. Pass both this and `rank`, or neither.
    """

    def __init__(self, root: Node[T], *, seed: int = 0, rank: int | None = None, world_size: int | None = None) -> None:
        check_node("root", root)
        super().__init__(rank, world_size)
        self.root = root
        self.seed = check_integer("seed", seed)
        self._passes = 0  # calls of `iter()` so far, used as the epoch number when there is no loader
        for node in graph_of(root):
            if isinstance(node, NodeHooks):
                node._join_dataset()

    def __iter__(self) -> _PipelineIterator[T]:
        self._check_share()
        info = get_worker_info()
        context = running.context
        worker = info.id if info else 0
        workers = info.num_workers if info else 1
        epoch = context.epoch if context else self._passes
        self._passes += 1
        for node, name in _seed_names(self.root):
            seed = derive_seed(self.seed, epoch, *name)
            _place(node, Placement(self.rank, self.world_size, worker, workers, epoch, seed))
        return _MixturePipelineIterator(self) if mixtures_in(self.root) else _PipelineIterator(self)

    def _check_state(self, state: Any, is_replayed: bool) -> list[str]:
        return check_state(self.root, root_in(state), is_replayed)

    def _has_stateful_source(self) -> bool:
        return _has_stateful_source(self.root)


def _has_stateful_source(root: object) -> bool:
    return any(is_stateful(getattr(node, "iterable", None)) for node in graph_of(root))


def _seed_names(root: object) -> Iterator[tuple[Any, tuple[str | int, ...]]]:
    """Yield each node with the name that its seed is derived from.

    A name such as `("web", "shuffler", 1)` means the first `Shuffler` inside a mixture's source "web". Nodes are
    numbered only within their kind and their source, so adding a `Prefetcher` or another source changes no other node's
    seed.
    """
    scopes: dict[int, tuple[str, ...]] = {id(root): ()}
    counts: Counter[tuple[str, ...]] = Counter()
    for node in graph_of(root):
        scope = scopes[id(node)]
        for name, source in node.sources.items() if is_mixture(node) else ():
            scopes.setdefault(id(source), (*scope, name))
        for source in sources_of(node):
            scopes.setdefault(id(source), scope)
        kind = (*scope, node._kind if isinstance(node, NodeHooks) else "")
        counts[kind] += 1
        yield node, (*kind, counts[kind])


def _place(node: Any, placement: Placement) -> None:
    """Tell `node` which worker and rank it runs in. Refuse a user's source that every worker would read whole."""
    if isinstance(node, NodeHooks):
        node._place(placement)
    elif hasattr(node, "set_shard"):
        node.set_shard(placement.index, placement.count)
    elif placement.count > 1 and not sources_of(node):
        raise TypeError(
            f"each of the pipeline's {placement.count} copies would yield all of {type(node).__name__}. "
            "Give it set_shard(index, count), and have it yield that share alone"
        )


class _PipelineIterator(Iterator[T]):
    """One epoch of the pipeline in one worker.

    `state_dict()` is on this iterator and not on the dataset, since nothing carries over from one epoch to the next.
    """

    def __init__(self, dataset: PipelineDataset[T]) -> None:
        self._dataset = dataset
        self._pass = dataset._passes  # how many `iter(dataset)` calls there have been, to detect a newer iterator
        self._has_begun = False
        self._returned: deque[T] = deque()  # items of a batch that failed, which are yielded again first

    def __next__(self) -> T:
        try:
            return self._returned.popleft() if self._returned else next(self._root())
        except StopIteration:
            for node in graph_of(self._dataset.root):
                if isinstance(node, NodeHooks) and _has_stateful_source(node):
                    node._end_pipeline()
            raise

    def state_dict(self) -> State:
        return with_header(self._root().state_dict()) | ({RETURNED: list(self._returned)} if self._returned else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._dataset.root.reset(root_in(state_dict))
        self._has_begun = True
        self._returned = deque(returned_in(state_dict))

    def _take_back(self, samples: list[T]) -> None:
        self._returned.extendleft(reversed(samples))

    def _root(self) -> Node[T]:
        """Return the pipeline's final node. On first use, reset it to the epoch's start, unless a state was loaded."""
        if self._pass != self._dataset._passes:
            raise RuntimeError("a pipeline has one position, and a newer iterator has taken it over; use that one")
        if not self._has_begun:
            self._dataset.root.reset(None)
            self._has_begun = True
        return self._dataset.root


class _MixturePipelineIterator(_PipelineIterator[T]):
    """The iterator of a pipeline that has a `Mixture`, whose weights may have changed since the state was saved.

    If the loader resumes by making the batches since its last snapshot again, the mixtures keep their saved weights for
    those batches, and take up the new ones afterwards.
    """

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restoring = running.context.restoring if running.context else None
        with keeping_saved_weights() if restoring and restoring.will_replay else contextlib.nullcontext():
            super().load_state_dict(state_dict)
        if restoring and any(node.has_changed for node in mixtures_in(self._dataset.root)):
            restoring.after_replay = functools.partial(self._take_up_new_weights, restoring.will_replay)

    def _take_up_new_weights(self, kept_saved_weights: bool) -> None:
        # This runs once a resume has replayed the batches since its snapshot. If each `Mixture` kept its saved weights
        # for that replay, reload the present state: an ordinary load switches it to the weights it was built with.
        if kept_saved_weights:
            root = self._root()
            root.reset(root.state_dict())

    def _tallies(self) -> Tallies:
        return tallies_of(self._dataset.root)
