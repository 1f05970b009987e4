"""Which rank a stream serves, and checks that its data is not split by rank twice.

A second split silently loses data. If a `ShardedStream` gives rank 0 of 2 half of the shards, and a library inside
`read` keeps only rank 0's half of each, then the two ranks together never read half of the data.

`RankedDataset` is the base of our streams, and raises if a wrapper splits its share again. The functions after it look
for a second split inside a `Partitioned` or a `ShardedStream`'s `read`.
"""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from ..compat import ADAPTERS, RANK_READERS
from ..compat.accelerate import warn_if_shared_out_again
from ..engine.adapter import AllAdapters
from ..engine.worker.context import running
from ..engine.worker.shard_context import reads_one_ranks_shard
from ..errors import check_integer
from ..introspection.walk import walk
from ..protocols import only_seeds_by_rank
from ..ranks import (
    ONLY_RANK,
    Rank,
    find_shares,
    group_rank,
    launched_rank,
    may_read_for_all,
    reading_for_all,
    reads_for_all,
)

T_co = TypeVar("T_co", covariant=True)

# Code that names both words of one of these pairs probably splits its data by rank.
_RANK_LOOKUPS = ({"get_rank", "get_world_size"}, {"RANK", "WORLD_SIZE"})
# The code of these packages is not searched for the words in `_RANK_LOOKUPS`.
_KNOWN_PACKAGES = ("torch", "datasets", "webdataset", __name__.partition(".")[0])
_SPLITTING_LIBRARIES = ("datasets", "litdata", "streaming", "webdataset")
# The types to look through to get from an iterator to the stream that it loops over. A generator keeps its variables
# in a frame, and `map` keeps its iterators in a tuple.
_LEADS_TO_STREAMS = (IterableDataset, Iterator, FrameType, tuple)
_MAX_WRAPPERS = 8  # how many references deep to look inside an iterator for a stream
_MAX_PARTS = 64  # how many objects to look into at each depth
_REMEDY = "Let it split by worker alone: Partitioned deals the copies out to the ranks"


class RankedDataset(IterableDataset[T_co]):
    """An iterable dataset with a `rank` and a `world_size`.

    Unless the user passes them, they come from the main process's `torch.distributed` group, even inside a worker.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given_ranks = _checked_ranks(rank, world_size)
        self._pickled_ranks = ONLY_RANK

    @property
    def rank(self) -> int:
        return self._ranks().rank

    @property
    def world_size(self) -> int:
        return self._ranks().world_size

    def __getstate__(self) -> dict[str, Any]:
        warn_if_shared_out_again(self, self._ranks())
        return vars(self) | {"_pickled_ranks": self._ranks()}  # A spawned worker has no process group to ask.

    def _ranks(self) -> Rank:
        """Return the rank and the world size whose share this stream reads.

        Unless the user gave them, they are 0 and 1 inside a wrapper that splits by rank itself, such as `Partitioned`.
        """
        if self._given_ranks is None and is_shared_out():
            return ONLY_RANK
        # Looked up at each use, since a dataset is often built before the process group.
        return self._given_ranks or group_rank() or self._pickled_ranks

    def _check_share(self) -> None:
        """Raise or warn if this stream reads one rank's share, and something around it splits that by rank again.

        Subclasses call this as an iteration starts.
        """
        ranks = self._ranks()
        # `Partitioned` gives each copy of its stream to a single rank, which is a split by rank already.
        is_in_copy = running.context is not None and running.context.is_partition
        if ranks.world_size > 1 and (
            is_in_copy or reads_one_ranks_shard() or (reads_for_all() and ranks == group_rank())
        ):
            raise ValueError(
                f"a {type(self).__name__} for rank {ranks.rank} of {ranks.world_size} was opened inside a dataset that "
                "is being shared out again, so other ranks' data would be lost. Leave out its rank and world_size, "
                "or give that dataset attributes of these names"
            )
        if ranks.world_size > 1 and may_read_for_all() and not reads_for_all() and running.context is None:
            warnings.warn(
                f"A thread has opened a {type(self).__name__} for one rank's share, while prepare() or Partitioned "
                "shares a stream out. If the thread is that stream's, most of the data is lost: keep this one in an "
                "attribute of it",
                stacklevel=3,
            )
        warn_if_shared_out_again(self, ranks)


def is_shared_out() -> bool:
    """Whether something around the stream that is being read divides the data among the ranks.

    That is a `Partitioned`, Accelerate's `prepare()`, or a `ShardedStream` whose `read` has opened the stream.
    """
    return reads_for_all() or reads_one_ranks_shard()


def _checked_ranks(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError(f"pass both rank and world_size or neither, got rank={rank} and world_size={world_size}")
    rank = check_integer("rank", rank, bits=64)
    world_size = check_integer("world_size", world_size, bits=64)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, got rank={rank} and world_size={world_size}")
    return Rank(rank, world_size)


def refuse_split_by_rank(stream: object) -> None:
    """Raise `ValueError` if the stream in a `Partitioned` splits itself by rank.

    This applies on a single rank too, since the run may resume on several.
    """
    with reading_for_all():  # In here, a `ShardedStream` is rank 0 of 1 unless the user gave it a rank.
        shown = _split_by_attributes(stream, "in Partitioned")
    if complaint := shown or _split_by_library(stream, "in Partitioned"):
        raise ValueError(f"{complaint}. {_REMEDY}")


def refuse_split_of_shard(stream: object) -> None:
    """Raise `ValueError` if `stream`, which a `ShardedStream`'s `read` function has returned, splits itself by rank.

    No other rank opens this shard, so the other ranks' parts of it would be lost.
    """
    has_other_ranks = launched_rank().world_size > 1
    where = "that `read` returns"
    if complaint := _split_by_attributes(stream, where) or (has_other_ranks and _split_by_library(stream, where)):
        raise ValueError(f"{complaint}. Let it read the whole shard, which is one rank's already")


def refuse_split_inside_iterator(iterator: object) -> None:
    """Raise `ValueError` if `iterator` loops over another library's stream that splits itself by rank.

    `iterator` comes from a `ShardedStream`'s `read` function, which may be a generator with `yield from
    load_dataset(...)`. The stream then exists only in the generator's frame, where the garbage collector can find it
    once the generator has begun.
    """
    layer = [iterator]
    for _ in range(_MAX_WRAPPERS):
        layer = [part for part in gc.get_referents(*layer) if issubclass(type(part), _LEADS_TO_STREAMS)]
        for part in layer:
            if isinstance(part, IterableDataset) and type(part).__module__.partition(".")[0] in _SPLITTING_LIBRARIES:
                refuse_split_of_shard(part)
        layer = [part for part in layer if not isinstance(part, IterableDataset)][:_MAX_PARTS]


def _split_by_attributes(stream: object, where: str) -> str | None:
    """Return an error text if `stream`, or something that it wraps, reads one rank's share, going by its attributes."""
    for share, found, is_read in find_shares(stream, RANK_READERS, ()):
        if is_read and not only_seeds_by_rank(found.value):
            return (
                f"the {type(found.value).__name__} {where} reads only the share of rank {share.rank} of "
                f"{share.world_size}, so most of the data would be lost"
            )
    return None


def _split_by_library(stream: object, where: str) -> str | None:
    """Return an error text if `stream` is another library's, such as webdataset's, and splits itself by rank."""
    reason = AllAdapters(stream, ADAPTERS).why_split_by_rank()
    return reason and f"the stream {where} splits itself by rank: {reason}"


def warn_of_rank_lookups(stream: object) -> None:
    """Warn if the user's code in `stream` looks up the rank and world size. That is no error: it may just log them."""
    for _, part in walk(stream):
        words = set().union(*(_words_in(function.__code__) for function in _users_functions(part)))
        if lookup := next((lookup for lookup in _RANK_LOOKUPS if lookup <= words), None):
            warnings.warn(
                f"{getattr(part, '__name__', type(part).__name__)} looks up {' and '.join(sorted(lookup))}. If it "
                f"splits its data by them, most is lost inside Partitioned. {_REMEDY}",
                stacklevel=5,
            )
            return


def _users_functions(part: object) -> list[FunctionType]:
    """Return `part` if it is a function, or its methods if it is iterable, leaving out those of known packages."""
    members = [part]
    if hasattr(type(part), "__iter__"):
        members = [member for kind in type(part).__mro__ for member in vars(kind).values()]
    functions = [member for member in members if type(member) is FunctionType]
    return [function for function in functions if str(function.__module__).partition(".")[0] not in _KNOWN_PACKAGES]


def _words_in(code: CodeType) -> set[str]:
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
