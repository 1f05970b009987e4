"""Finds out which rank this process is, and which rank's share of the data a stream or a sampler reads.

The two can differ. Under tensor parallelism, process 3 of 4 may read share 1 of 2. And a dataset that nobody has split
has no rank of its own, which the loader must know before it splits that data or merges states.

A share is recognised by `rank` and `world_size` (or `num_replicas`) attributes, also inside wrappers. For example,
`find_rank(BatchSampler(DistributedSampler(data, num_replicas=2, rank=1), 8, False))` is `Rank(1, 2)`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler

from .introspection.probing import attribute
from .introspection.references import is_container
from .introspection.walk import Found, Walk

_reads_for_all = ContextVar("reads_for_all", default=False)  # true inside `reading_for_all`
_has_read_for_all = threading.Event()  # set once any thread has entered `reading_for_all`
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


class Rank(NamedTuple):
    """A rank, numbered from 0, and the number of ranks."""

    rank: int
    world_size: int


ONLY_RANK = Rank(0, 1)

# Returns the rank of another library's stream or sampler, or None for an object that it does not know.
RankReader = Callable[[Any], Rank | None]


# Which process this is.


def group_rank() -> Rank | None:
    """Return this process's rank in the default process group, or None if that is not initialised."""
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size())
    return None


def process_rank() -> Rank:
    """Return this process's rank in the default process group, or rank 0 of 1 without one."""
    return group_rank() or ONLY_RANK


def launched_rank() -> Rank:
    """Return this process's rank, going by the launcher's `RANK` and `WORLD_SIZE` until there is a process group."""
    return group_rank() or Rank(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


# Which rank's share of the data a stream or a sampler reads.


def shown_rank(owner: object, size_names: Sequence[str] = ("num_replicas", "world_size")) -> Rank | None:
    """Return the rank that `owner` has in its own attributes, `rank` and one of `size_names`, if those are valid."""
    rank = attribute(owner, "rank")
    for name in size_names:
        size = attribute(owner, name)
        if isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size:
            return Rank(rank, size)
    return None


class FoundShare(NamedTuple):
    """A stream or sampler that reads one rank's share of some data, as found by `find_shares`."""

    share: Rank
    found: Found  # the stream or sampler, and the path to it
    # Whether the dataset or sampler that was searched seems to get its data from `found`. False if the path to `found`
    # leads through a global variable or an unrelated object: it may then be other data, such as the validation set.
    is_read: bool


def find_rank(source: object, readers: Sequence[RankReader] = (), outside: Iterable[object] = ()) -> Rank | None:
    """Return which rank's share of the data `source` reads, going by the outermost stream or sampler that has a rank.

    Returns None if the data is not split among several ranks. The arguments are those of `find_shares`.
    """
    return next((each.share for each in find_shares(source, readers, outside) if each.is_read), None)


def find_shares(source: object, readers: Sequence[RankReader], outside: Iterable[object]) -> Iterator[FoundShare]:
    """Yield each stream or sampler in `source`, itself included, whose world size is above 1, outermost first.

    Args:
        readers: Functions that know where other libraries keep their ranks.
        outside: Objects not to look into, such as the dataset when `source` is a sampler.
    """
    for found in Walk({"": source}, outside).found:
        if found.parent is None or _is_source(found.value):
            ranks = (read(found.value) for read in (shown_rank, *readers))
            if share := next((rank for rank in ranks if rank and rank.world_size > 1), None):
                yield FoundShare(share, found, not found.is_global and all(map(_may_wrap_data, found.ancestors())))


def _is_source(value: object) -> bool:
    """Whether `value` looks like a stream or a sampler.

    A job's configuration or a table of samples may have `rank` and `world_size` attributes too, and must not count.
    """
    kind = type(value)
    if issubclass(kind, Sampler) or IterableDataset in kind.__mro__:
        return True
    return hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__")


def _may_wrap_data(step: Found) -> bool:
    """Whether `step`, an object on the path from a dataset to an inner stream or sampler, may pass on that one's data.

    True for streams, samplers, containers and functions. Any other object could be a trainer or a data module, which
    also holds unrelated data such as the validation set. So it gets True only if it is an item of a container, like a
    record in a list of sources, and that container is not a function's arguments or defaults.
    """
    value = step.value
    if step.parent is None or _is_source(value) or is_container(value) or issubclass(type(value), _CALLABLES):
        return True
    return is_container(step.parent.value) and step.parent.reference.name not in ("args", "keywords", "__defaults__")


# Telling streams not to split by rank, because their reader (such as the Accelerate integration) splits their data.


@contextlib.contextmanager
def reading_for_all() -> Iterator[None]:
    """Make our streams read the data of all ranks, because the caller will divide it among the ranks itself.

    This applies to streams that were given no explicit rank, also in workers that are started inside the block.
    """
    _has_read_for_all.set()
    token = _reads_for_all.set(True)
    try:
        yield
    finally:
        _reads_for_all.reset(token)


def reads_for_all() -> bool:
    """Whether the caller is inside `reading_for_all`."""
    return _reads_for_all.get()


def may_read_for_all() -> bool:
    """Whether this may be a thread that was started inside `reading_for_all`.

    That context tells streams not to split by rank, through a context variable, which a new thread does not inherit. So
    this is a guess: true on any thread but the main one, once `reading_for_all` has been used in this process.
    """
    return _has_read_for_all.is_set() and threading.current_thread() is not threading.main_thread()
