"""The one lookup of ranks: which process this is, and whether some data is already shared out among them."""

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

_reads_for_all = ContextVar("reads_for_all", default=False)
_has_read_for_all = threading.Event()
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


class Rank(NamedTuple):
    """One of `world_size` readers, numbered from 0."""

    rank: int
    world_size: int


ONLY_RANK = Rank(0, 1)
RankReader = Callable[[Any], Rank | None]


def group_rank() -> Rank | None:
    """This process's, if it has joined a process group."""
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size())
    return None


def process_rank() -> Rank:
    return group_rank() or ONLY_RANK


def launched_rank() -> Rank:
    """As `process_rank`, but going by what the launcher has set if the group is yet to be joined."""
    return group_rank() or Rank(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


def shown_rank(owner: object, size_names: Sequence[str] = ("num_replicas", "world_size")) -> Rank | None:
    """The share that a sampler or stream says it reads."""
    rank = attribute(owner, "rank")
    for name in size_names:
        size = attribute(owner, name)
        if isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size:
            return Rank(rank, size)
    return None


@contextlib.contextmanager
def reading_for_all() -> Iterator[None]:
    """What is read meanwhile, also by workers that start meanwhile, will be shared out afterwards."""
    _has_read_for_all.set()
    token = _reads_for_all.set(True)
    try:
        yield
    finally:
        _reads_for_all.reset(token)


def reads_for_all() -> bool:
    return _reads_for_all.get()


def may_read_for_all() -> bool:
    """A thread does not know what the one that started it is reading for."""
    return _has_read_for_all.is_set() and threading.current_thread() is not threading.main_thread()


class Sighting(NamedTuple):
    """A stream or sampler that reads one rank's share, inside another."""

    share: Rank
    found: Found
    is_read: bool  # The way to it is one by which a wrapper holds its data. Otherwise it may be anybody's.


def find_rank(source: object, readers: Sequence[RankReader] = (), outside: Iterable[object] = ()) -> Rank | None:
    """The share that a stream or sampler reads, if it or anything that it wraps says so. The outermost wins."""
    return next((each.share for each in find_shares(source, readers, outside) if each.is_read), None)


def find_shares(source: object, readers: Sequence[RankReader], outside: Iterable[object]) -> Iterator[Sighting]:
    """`readers` know where other libraries keep their ranks. What is `outside` is not looked into."""
    for found in Walk({"": source}, outside).found:
        if found.parent is None or is_source(found.value):
            ranks = (read(found.value) for read in (shown_rank, *readers))
            if share := next((rank for rank in ranks if rank and rank.world_size > 1), None):
                yield Sighting(share, found, not found.is_global and all(map(_is_wrapping, found.ancestors())))


def _is_wrapping(step: Found) -> bool:
    """Any other object may be a job or a data module, which has other data too. One in a list is a source's record."""
    value = step.value
    if step.parent is None or is_source(value) or is_container(value) or issubclass(type(value), _CALLABLES):
        return True
    return is_container(step.parent.value) and step.parent.reference.name not in ("args", "keywords", "__defaults__")


def is_source(value: object) -> bool:
    """Not a job's configuration, which often has a rank too, nor a table of samples."""
    kind = type(value)
    if issubclass(kind, Sampler) or IterableDataset in kind.__mro__:
        return True
    return hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__")
