"""Refuses a `Partitioned` whose files differ from rank to rank, as after `files[rank::world_size]`.

The rule is that all ranks build the same streams in the same order. A collective would hang a rank that iterates alone,
so the ranks leave notes in the process group's store instead, and none waits for another. The first rank to start its
n-th stream notes a checksum of the files. A rank whose n-th stream has another checksum raises at its start.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .. import torch_private
from ..checkpoint.fingerprint import fingerprint
from ..compat.hugging_face import HuggingFaceAdapter
from ..introspection.references import references_of
from ..introspection.walk import Found, Walk
from ..ranks import group_rank
from .sharded import ShardedStream
from .shards import unsigned

_FIRST_BYTES = 4096
_ARGUMENTS = ("args", "__defaults__")  # tuples that are no lists of files, though they may hold some

_built: defaultdict[str, list[int]] = defaultdict(list)  # for each kind of stream, the checksums in their order
_compared: set[str] = set()  # the keys of those that this rank has compared. A refusal must not fail later ones too.


class FileCheck:
    """For one stream, as it was built. Building it again does not count as another."""

    def __init__(self, stream: Any, copies: int) -> None:
        """Only streams of the same kind, with as many copies, are compared."""
        self.__setstate__((f"{type(stream).__qualname__}/{copies}", _checksum_of_files(stream)))

    def __getstate__(self) -> tuple[str, int]:
        return self._kind, self._checksum

    def __setstate__(self, state: tuple[str, int]) -> None:
        """A stream that is sent to a spawned rank counts as built there."""
        self._kind, self._checksum = state
        self._has_passed = False
        if self._checksum not in _built[self._kind]:
            _built[self._kind].append(self._checksum)

    def compare_with_other_ranks(self) -> None:
        """The streams that were built before it too, since one more or less would shift its number."""
        own = group_rank()
        if own is None or self._has_passed:
            return
        built = _built[self._kind]
        for number, checksum in enumerate(built[: built.index(self._checksum) + 1]):
            key = f"{self._kind}/{number}"
            if checksum == self._checksum or key not in _compared:
                _compared.add(key)
                # The store may live in rank 0, which has ended while this rank iterates alone.
                with contextlib.suppress(RuntimeError):
                    _compare(key, own.rank, checksum)
        self._has_passed = True


def _compare(key: str, rank: int, checksum: int) -> None:
    # torchrun keeps its store when it restarts a job, whose files may have changed.
    store = torch_private.store_under(f"stateful_dataloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}")
    first, noted = map(int, store.compare_set(key, "", f"{rank} {checksum}").split())
    if noted != checksum:
        raise ValueError(
            f"the stream in Partitioned has other files on rank {rank} than on rank {first}, so most of the data would "
            "be lost. Give every rank all the files, and build the same streams in the same order: Partitioned deals "
            "the copies out to the ranks. Any list of paths that the stream holds counts, so keep a rank's own log or "
            "cache as a single path. For a stream that only one rank builds, pass rank=0 and world_size=1"
        )


def _checksum_of_files(stream: Any) -> int:
    """Of the shards of our streams and of Hugging Face's, and of the lists of files that any other stream holds."""
    lists = HuggingFaceAdapter(stream).list_shards()
    for found in Walk({"": stream}).found:
        if found.is_global:
            continue
        if isinstance(found.value, ShardedStream):
            lists += found.value._shards.columns()
            continue
        held = filter(_lists_files, _values_in(found))
        # Sorted, since a list that was made from a set has another order in each process.
        lists += [sorted(unsigned(list(files)), key=_checksum_of_name) for files in held]
    return fingerprint(sorted({_checksum_of_list(shards) for shards in lists}))


def _values_in(found: Found) -> list[Any]:
    """A dict's values, a table's columns, a function's closure and arguments, or an object's attributes."""
    value = found.value
    if type(value) is dict or (type(value).__name__ == "DataFrame" and hasattr(value, "items")):
        return [part for _, part in value.items()]
    if found.reference.name in _ARGUMENTS:
        return list(value) if type(value) is tuple else []
    return [each.value for each in references_of(value) if not each.is_global and each.name not in _ARGUMENTS]


def _lists_files(value: Any) -> bool:
    """Whether every item or key is a path, or a record with one."""
    is_array = hasattr(type(value), "__array__") and getattr(value, "ndim", 0) == 1
    is_plain = type(value) in (list, tuple, set, frozenset, dict)
    return (is_array or is_plain) and len(value) > 0 and all(map(_path_in, value))


def _checksum_of_list(shards: list[Any]) -> int:
    """Nodes may keep one corpus under different roots, so only names count, and what the first file begins with."""
    shards = unsigned(shards)
    first = _path_in(shards[0]) if shards else None
    start: object = None
    if first is not None and os.path.isfile(first) and os.access(first, os.R_OK):
        with open(first, "rb") as file:
            start = file.read(_FIRST_BYTES), os.path.getsize(first)
    elif first is not None and not os.path.isabs(first):  # a URL, or a name that `read` looks up
        start = first
    return fingerprint([start, *map(_checksum_of_name, shards)])


def _checksum_of_name(shard: Any) -> int:
    names = [os.path.basename(path) if (path := _as_path(field)) else field for field in _fields_of(shard)]
    return fingerprint(names)


def _path_in(shard: Any) -> str | None:
    return next(filter(None, map(_as_path, _fields_of(shard))), None)


def _fields_of(shard: Any) -> Iterable[Any]:
    if type(shard) is dict:
        return shard.values()
    return shard if isinstance(shard, list | tuple) else [shard]


def _as_path(value: object) -> str | None:
    text = str(os.fsdecode(value)) if isinstance(value, str | os.PathLike) else ""
    return text if re.search(r"/|\.[A-Za-z]", text) else None
