"""Refuses a `Partitioned` whose files differ from rank to rank, as after `files[rank::world_size]`.

A collective would hang a rank that iterates alone, so the ranks leave notes in the process group's store. The first
to start a stream notes a checksum of its files. A later rank whose checksum differs raises.

A program may have several such streams, as for training and validation, and start them in any order. So each rank also
notes all that it has built. Two streams that one rank has both built are not one stream that was split.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterable
from typing import Any

from .. import torch_private
from ..checkpoint.fingerprint import fingerprint
from ..compat.hugging_face import HuggingFaceAdapter
from ..holdings import own_attributes
from ..ranks import Rank, group_rank
from ..walk import Walk
from .sharded import ShardedStream
from .shards import unsigned

PATIENCE = 5.0  # seconds for the other rank to build this stream too, if it is only behind
_FIRST_BYTES = 4096

_built: set[int] = set()  # the checksums of this process's streams


class FileCheck:
    """For one stream, as it was built."""

    def __init__(self, stream: Any, copies: int) -> None:
        """Only streams of the same kind, with as many copies, are compared."""
        self._kind = f"{type(stream).__qualname__}/{copies}"
        self._checksum = _checksum_of_files(stream)
        self._has_passed = False
        _built.add(self._checksum)
        with _unless_store_is_gone():
            _note_built()

    def compare_with_other_ranks(self) -> None:
        own = group_rank()
        if own is not None and not self._has_passed:
            with _unless_store_is_gone():
                self._compare(own)
            self._has_passed = True

    def _compare(self, own: Rank) -> None:
        store = _note_built()
        for slot in itertools.count():
            note = store.compare_set(f"{self._kind}/{slot}", "", f"{own.rank} {self._checksum}")
            rank, checksum = map(int, note.split())
            if checksum == self._checksum:
                return
            if checksum not in _built and not _appears(store, f"built/{rank}/{self._checksum}"):
                raise ValueError(
                    f"the stream in Partitioned has other files on rank {own.rank} than on rank {rank}, so most of the "
                    "data would be lost. Give every rank all the files, in one order: Partitioned deals the copies "
                    "out to the ranks. For a stream that only one of them reads, pass rank=0 and world_size=1"
                )


def _unless_store_is_gone() -> contextlib.AbstractContextManager[None]:
    """It may live in rank 0, which has ended while this rank iterates alone. torch then raises `RuntimeError`."""
    return contextlib.suppress(RuntimeError)


def _note_built() -> Any:
    """Returns the store, or None if there is no process group yet."""
    own = group_rank()
    if own is None:
        return None
    # torchrun keeps its store when it restarts a job, whose files may have changed.
    store = torch_private.store_under(f"stateful_dataloader/files/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}")
    for checksum in list(_built):
        store.set(f"built/{own.rank}/{checksum}", "1")
    return store


def _appears(store: Any, key: str) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not store.check([key]):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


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
