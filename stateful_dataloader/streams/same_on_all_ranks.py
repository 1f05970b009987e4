"""Refuses a `Partitioned` whose files differ from rank to rank, as after `files[rank::world_size]`.

A collective would hang a rank that iterates alone, so the ranks leave notes in the process group's store. The first
to start a stream notes a checksum of its files. A later rank whose checksum differs raises.

A program may have several such streams, as for training and validation, and start them in any order. So each rank also
notes all that it has built. Two streams that one rank has both built are not one stream that was split.
"""

from __future__ import annotations

import itertools
import os
import time
import zlib
from typing import Any

from .. import torch_private
from ..checkpoint.fingerprint import fingerprint
from ..compat.hugging_face import HuggingFaceAdapter
from ..ranks import group_rank, is_source
from ..redaction import without_secrets
from ..walk import Walk
from .sharded import ShardedStream
from .shards import without_root

PATIENCE = 5.0  # seconds for the other rank to build this stream too, if it is only behind
_FIRST_BYTES = 4096

_built: set[int] = set()  # the checksums of this process's streams


class FileCheck:
    """For one stream, as it was built."""

    def __init__(self, stream: Any, *settings: int) -> None:
        """Only streams of the same kind, with the same `settings`, are compared."""
        self._kind = f"{type(stream).__qualname__}{settings}"
        self._checksum = _checksum_of_files(stream)
        self._has_passed = False
        _built.add(self._checksum)
        _note_built()

    def compare_with_other_ranks(self) -> None:
        own = group_rank()
        if own is None or self._has_passed:
            return
        store = _note_built()
        for slot in itertools.count():
            note = store.compare_set(f"{self._kind}/{slot}", "", f"{own.rank} {self._checksum}")
            rank, checksum = map(int, note.split())
            if checksum == self._checksum:
                self._has_passed = True
                return
            if checksum not in _built and not _appears(store, f"built/{rank}/{self._checksum}"):
                raise ValueError(
                    f"the stream in Partitioned has other files on rank {own.rank} than on rank {rank}, so most of the "
                    "data would be lost. Give every rank all the files, in one order: Partitioned deals the copies "
                    "out to the ranks. For a stream that is this rank's alone, pass rank=0 and world_size=1"
                )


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
    """Of the shards of our streams and of Hugging Face's, and of the lists of paths that any other stream holds."""
    checksums = [HuggingFaceAdapter(stream).describe_sources() or 0]
    for found in Walk({"": stream}).found:
        value = found.value
        if found.is_global:
            continue
        if isinstance(value, ShardedStream):
            checksums += value._describe_shards().names, _checksum_of_start(value._shards.first)
        elif found.parent and is_source(found.parent.value) and (paths := _paths_in(value)):
            checksums += fingerprint(without_root(paths)), _checksum_of_start(paths[0])
    return fingerprint(checksums)


def _paths_in(value: Any) -> list[str]:
    """Sorted, since a list that was made from a set has another order in each process."""
    if type(value) not in (list, tuple) or not all(isinstance(item, str | os.PathLike) for item in value):
        return []
    paths = sorted(without_secrets(os.fsdecode(item)) for item in value)
    return paths if all("/" in path or "." in path for path in paths) else []


def _checksum_of_start(shard: object) -> int:
    """Nodes may keep one corpus under different roots. This tells that from a folder of other data for each rank."""
    if not isinstance(shard, str | os.PathLike):
        return 0
    if "://" in (path := os.fsdecode(shard)):
        return fingerprint(without_secrets(path))
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return 0
    with open(path, "rb") as file:
        return zlib.crc32(file.read(_FIRST_BYTES))
