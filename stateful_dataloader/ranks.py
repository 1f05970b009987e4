"""The one lookup of ranks: which process this is, and whether some data is already shared out among them."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler

from .holdings import holdings_of
from .probing import attribute, unless_it_raises
from .walk import Found, Walk

_reads_for_all = ContextVar("reads_for_all", default=False)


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
    token = _reads_for_all.set(True)
    try:
        yield
    finally:
        _reads_for_all.reset(token)


def reads_for_all() -> bool:
    return _reads_for_all.get()


def find_rank(source: object, readers: Sequence[RankReader] = (), outside: Iterable[object] = ()) -> Rank | None:
    """The share that a stream or sampler reads, if it or anything that it wraps says so. The outermost wins.

    `readers` know where other libraries keep that. What is `outside` is not looked into.
    """
    for found in Walk({"": source}, outside).found:
        if found.parent is None or _is_source(found.value):
            ranks = (read(found.value) for read in (shown_rank, *readers))
            share = next((rank for rank in ranks if rank and rank.world_size > 1), None)
            if share and not unless_it_raises(False, _lies_beside, found):
                return share
    return None


def _lies_beside(found: Found) -> bool:
    """The way to it leads back out through an owner, such as a data module, which has other data too."""
    way = list(found.ancestors())
    for place, step in enumerate(way):
        wrappers = {id(outer.value) for outer in way[place + 1 :] if _is_source(outer.value)}
        if isinstance(step.value, torch.nn.Module) or _holds_any(step.value, wrappers):
            return True
    return False


def _holds_any(holder: object, wrappers: set[int]) -> bool:
    is_object = not (_is_source(holder) or isinstance(holder, type | types.FunctionType))
    return is_object and any(id(holding.value) in wrappers for holding in holdings_of(holder))


def _is_source(value: object) -> bool:
    """Not a job's configuration, which often has a rank too, nor a table of samples."""
    kind = type(value)
    if issubclass(kind, Sampler) or IterableDataset in kind.__mro__:
        return True
    return hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__")
