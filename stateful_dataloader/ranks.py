"""The one lookup of ranks: which process this is, and whether some data is already shared out among them."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler

from .probing import attribute

MAX_WRAPPERS = 8
_MAX_OBJECTS = 256  # that one search looks at
_MAX_PARTS = 64  # of a list or dict of streams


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


def find_rank(source: object, readers: Sequence[RankReader] = ()) -> Rank | None:
    """The share that a stream or sampler reads, if it or anything that it wraps says so. The outermost wins.

    `readers` know where other libraries keep that.
    """
    for wrapped in _outermost_first(source):
        for read in (shown_rank, *readers):
            found = read(wrapped)
            if found and found.world_size > 1:
                return found
    return None


def _outermost_first(source: object) -> Iterator[object]:
    waiting = deque([(source, 0)])
    seen = {id(source)}
    while waiting:
        value, depth = waiting.popleft()
        yield value
        if depth == MAX_WRAPPERS:
            continue
        for part in _wrapped_by(value):
            if id(part) not in seen and len(seen) < _MAX_OBJECTS:
                seen.add(id(part))
                waiting.append((part, depth + 1))


def _wrapped_by(wrapper: object) -> Iterator[object]:
    attributes = attribute(wrapper, "__dict__")
    if type(attributes) is not dict:
        return
    for value in list(attributes.values()):  # a copy, since a background thread may be changing it
        if type(value) is dict:
            parts = list(itertools.islice(value.values(), _MAX_PARTS))
        elif type(value) in (list, tuple):
            parts = value[:_MAX_PARTS]
        else:
            parts = [value]
        yield from itertools.takewhile(_is_source, parts)


def _is_source(value: object) -> bool:
    """Not a job's configuration, which often has a rank too, nor a table of samples."""
    kind = type(value)
    if issubclass(kind, Sampler) or IterableDataset in kind.__mro__:
        return True
    return hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__")
