"""Looks for signs that a stream splits itself by rank, which inside `Partitioned` or `read` would lose data."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from torch.utils.data import IterableDataset

from ..compat import ADAPTERS, RANK_READERS
from ..engine.adapter import AllAdapters
from ..introspection.walk import walk
from ..protocols import only_seeds_by_rank
from ..ranks import find_shares, launched_rank, reading_for_all

_LOOKUPS = ({"get_rank", "get_world_size"}, {"RANK", "WORLD_SIZE"})
_KNOWN_PACKAGES = ("torch", "datasets", "webdataset", __name__.partition(".")[0])
_SPLITTING_LIBRARIES = ("datasets", "litdata", "webdataset")
_LEADS_TO_STREAMS = (IterableDataset, Iterator, FrameType, tuple)  # `map` keeps its iterators in a tuple.
_MAX_WRAPPERS = 8
_MAX_PARTS = 64  # that are looked into, at each depth
_REMEDY = "Let it split by worker alone: Partitioned deals the copies out to the ranks"


def refuse_split_by_rank(stream: object) -> None:
    """For the stream in `Partitioned`, on one rank too, since it may resume on several."""
    with reading_for_all():  # Our own streams then show only a rank that they were given.
        shown = _shown_split(stream, "in Partitioned")
    if complaint := shown or _split_by_library(stream, "in Partitioned"):
        raise ValueError(f"{complaint}. {_REMEDY}")


def refuse_split_of_shard(stream: object) -> None:
    """For the stream that `read` has returned, of a shard that no other rank opens."""
    has_other_ranks = launched_rank().world_size > 1
    where = "that `read` returns"
    if complaint := _shown_split(stream, where) or (has_other_ranks and _split_by_library(stream, where)):
        raise ValueError(f"{complaint}. Let it read the whole shard, which is one rank's already")


def refuse_split_behind(iterator: object) -> None:
    """The same for a library's stream that `read` loops over. It shows once the generator has begun."""
    layer = [iterator]
    for _ in range(_MAX_WRAPPERS):
        layer = [part for part in gc.get_referents(*layer) if issubclass(type(part), _LEADS_TO_STREAMS)]
        for part in layer:
            if isinstance(part, IterableDataset) and type(part).__module__.partition(".")[0] in _SPLITTING_LIBRARIES:
                refuse_split_of_shard(part)
        layer = [part for part in layer if not isinstance(part, IterableDataset)][:_MAX_PARTS]


def _shown_split(stream: object, where: str) -> str | None:
    for share, found, is_read in find_shares(stream, RANK_READERS, ()):
        if is_read and not only_seeds_by_rank(found.value):
            return (
                f"the {type(found.value).__name__} {where} reads only the share of rank {share.rank} of "
                f"{share.world_size}, so most of the data would be lost"
            )
    return None


def _split_by_library(stream: object, where: str) -> str | None:
    reason = AllAdapters(stream, ADAPTERS).why_split_by_rank()
    return reason and f"the stream {where} splits itself by rank: {reason}"


def warn_of_rank_lookups(stream: object) -> None:
    """Only a warning, since a stream may ask for its rank to log it."""
    for _, part in walk(stream):
        words = set().union(*(_words_in(function.__code__) for function in _users_functions(part)))
        if lookup := next((lookup for lookup in _LOOKUPS if lookup <= words), None):
            warnings.warn(
                f"{getattr(part, '__name__', type(part).__name__)} looks up {' and '.join(sorted(lookup))}. If it "
                f"splits its data by them, most is lost inside Partitioned. {_REMEDY}",
                stacklevel=5,
            )
            return


def _users_functions(part: object) -> list[FunctionType]:
    """The part itself if it is a function, or the methods of an iterable."""
    members = [part]
    if hasattr(type(part), "__iter__"):
        members = [member for kind in type(part).__mro__ for member in vars(kind).values()]
    functions = [member for member in members if type(member) is FunctionType]
    return [function for function in functions if str(function.__module__).partition(".")[0] not in _KNOWN_PACKAGES]


def _words_in(code: CodeType) -> set[str]:
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
