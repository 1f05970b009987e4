"""Checks a state against a pipeline as it is loaded. Nothing is read, and no node is changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from ..compat import RANK_READERS
from ..errors import StateError
from ..protocols import counts_indices
from ..ranks import Rank, find_rank, process_rank
from .base import graph_of, sources_of
from .batch import Batcher, Collator, Unbatcher
from .flow import Cycler, Header
from .map import ParallelMapper
from .mix import MultiNodeRoundRobinSampler, MultiNodeWeightedSampler
from .prefetch import Prefetcher
from .sources import IterableWrapper
from .stage import Stage

# These keep pace with their sources, whatever the items.
_KEEP_PACE = (Batcher, Collator, Cycler, Header, MultiNodeRoundRobinSampler, ParallelMapper, Prefetcher, Unbatcher)


def check_state(node: Any, state: Any, is_replayed: bool = False) -> list[str]:
    """Raises `StateError`, or says what has changed. `is_replayed` if items after `state` are to be made again."""
    if not _is_ours(node):
        return _check_behind(node, state, is_replayed)
    node._check_kind(state)
    changes: list[str] = node._check(state, is_replayed)
    for source, part in node._sources_in(state):
        changes += check_state(source, part, is_replayed or node._replays(state))
    return changes


def rank_of(root: object) -> Rank:
    return find_rank(root, RANK_READERS) or process_rank()


def check_rank(root: object, state: Any, saved: Rank) -> None:
    here = rank_of(root)
    if saved != here and not (saved.world_size == here.world_size and _is_the_same_on_all_ranks(root, state)):
        raise StateError(
            f"the state is from rank {saved.rank} of {saved.world_size}, and this pipeline is rank {here.rank} of "
            f"{here.world_size}. Load each rank's own state. To change the number of ranks, make the pipeline the "
            "dataset of a StatefulDataLoader, inside Partitioned"
        )


def _is_the_same_on_all_ranks(root: object, state: Any) -> bool:
    """Ranks that take the same steps then have the same state."""
    for node in graph_of(root):
        if isinstance(node, IterableWrapper):
            if not (isinstance(node.iterable, DistributedSampler) and counts_indices(node.iterable)):
                return False
        elif isinstance(node, MultiNodeWeightedSampler):
            if node.world_size > 1 and len(node.source_nodes) > 1:  # Each rank draws its own sources.
                return False
        elif not isinstance(node, _KEEP_PACE):
            return False
    return not any(part.get(key) for part in _dicts_in(state) for key in ("pending", "ahead", "rest"))


def _is_ours(node: object) -> bool:
    """A subclass that saves more has a state of its own shape."""
    return isinstance(node, Stage) and type(node).get_state is Stage.get_state


def _check_behind(node: object, state: Any, is_replayed: bool) -> list[str]:
    """Only the user's node knows where its state has its source's. If there is one of each, that is it."""
    sources = sources_of(node)
    if len(sources) != 1:
        return []
    [source] = sources
    if not _is_ours(source):
        return _check_behind(source, state, is_replayed)
    found = [part for part in _dicts_in(state, stops_at_nodes=True) if _kind_of(part) == source._kind]
    return check_state(source, found[0], is_replayed) if len(found) == 1 else []


def _dicts_in(state: Any, stops_at_nodes: bool = False) -> Iterator[Mapping[str, Any]]:
    if isinstance(state, Mapping):
        yield state
        if not (stops_at_nodes and _kind_of(state)):
            for part in state.values():
                yield from _dicts_in(part, stops_at_nodes)


def _kind_of(state: Mapping[str, Any]) -> str | None:
    kind = state.get("node")
    return kind if isinstance(kind, str) else None
