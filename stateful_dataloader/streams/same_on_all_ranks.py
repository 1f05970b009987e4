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
from ..holdings import own_attributes
from ..ranks import group_rank
from ..walk import Walk
from .sharded import ShardedStream
from .shards import unsigned

_FIRST_BYTES = 4096

_built: defaultdict[str, dict[int, int]] = defaultdict(dict)  # for each kind of stream, the number of each checksum


class FileCheck:
    """For one stream, as it was built. Building it again does not count as another."""

    def __init__(self, stream: Any, copies: int) -> None:
        """Only streams of the same kind, with as many copies, are compared."""
        self._kind = f"{type(stream).__qualname__}/{copies}"
        self._checksum = _checksum_of_files(stream)
        self._has_passed = False
        self._key()

    def _key(self) -> str:
        """A stream that was built in another process takes its number as it starts."""
        numbers = _built[self._kind]
        return f"{self._kind}/{numbers.setdefault(self._checksum, len(numbers))}"

    def compare_with_other_ranks(self) -> None:
        own = group_rank()
        if own is None or self._has_passed:
            return
        # The store may live in rank 0, which has ended while this rank iterates alone.
        with contextlib.suppress(RuntimeError):
            # torchrun keeps its store when it restarts a job, whose files may have changed.
            store = torch_private.store_under(f"stateful_dataloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}")
            rank, checksum = map(int, store.compare_set(self._key(), "", f"{own.rank} {self._checksum}").split())
            if checksum != self._checksum:
                raise ValueError(
                    f"the stream in Partitioned has other files on rank {own.rank} than on rank {rank}, so most of the "
                    "data would be lost. Give every rank all the files, and build the same streams in the same order: "
                    "Partitioned deals the copies out to the ranks. For a stream that only one rank builds, pass "
                    "rank=0 and world_size=1"
                )
        self._has_passed = True


def _checksum_of_files(stream: Any) -> int:
    """Of the shards of our streams and of Hugging Face's, and of the lists of files that any other stream holds."""
    lists = HuggingFaceAdapter(stream).list_shards()
    for found in Walk({"": stream}).found:
        if found.is_global:
            continue
        if isinstance(found.value, ShardedStream):
            lists += found.value._shards.columns()
            continue
        held = found.value if type(found.value) is dict else own_attributes(found.value) or {}
        # Sorted, since a list that was made from a set has another order in each process.
        lists += [sorted(unsigned(list(part)), key=_checksum_of_name) for part in held.values() if _lists_files(part)]
    return fingerprint(sorted({_checksum_of_list(shards) for shards in lists}))


def _lists_files(value: Any) -> bool:
    """Whether every item is a path, or a record with one."""
    is_array = hasattr(type(value), "__array__") and getattr(value, "ndim", 0) == 1
    return (is_array or type(value) in (list, tuple, set, frozenset)) and len(value) > 0 and all(map(_path_in, value))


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
