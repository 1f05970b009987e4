"""Checks that every rank has given `Partitioned` the same files.

`Partitioned` splits the data among the ranks. If a script also gives each rank `files[rank::world_size]`, the data is
split twice and most of it is never read. So each rank takes a checksum of its stream's files, and they are compared.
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

_FIRST_BYTES = 4096  # how much of a list's first file is compared between ranks
# The attributes that hold a `partial`'s arguments and a function's defaults. Such a tuple does not count as a list of
# files, though one of its items may.
_ARGUMENT_TUPLES = ("args", "__defaults__")

# The checksums of the files of the streams built in this process, in order and without repeats. There is one list for
# each stream class and number of copies. `FileCheck` compares these lists between ranks.
_built: defaultdict[str, list[int]] = defaultdict(list)
# The keys in the process group's store under which this rank has already compared a stream's files with other ranks'.
# Later streams skip these keys, or one stream's mismatch would be raised again for each stream built after it.
_compared: set[str] = set()


class FileCheck:
    """A check that the stream in a `Partitioned` has the same files on every rank.

    A collective would hang a rank that iterates alone, so the ranks use the process group's store, and none waits. All
    ranks must build the same streams in the same order. The first rank to start its n-th stream writes a checksum of
    the files under the key n. Any rank whose own n-th stream has another checksum raises as that stream starts.

    Streams are numbered separately for each class and number of copies. A stream that is built again with the same
    files keeps its number.
    """

    def __init__(self, stream: Any, copies: int) -> None:
        self.__setstate__((f"{type(stream).__qualname__}/{copies}", _checksum_of_files(stream)))

    def __getstate__(self) -> tuple[str, int]:
        return self._kind, self._checksum

    def __setstate__(self, state: tuple[str, int]) -> None:
        """Add the stream's checksum to `_built`. This also runs on unpickling, so a spawned rank lists it too."""
        self._kind, self._checksum = state
        self._has_passed = False
        if self._checksum not in _built[self._kind]:
            _built[self._kind].append(self._checksum)

    def compare_with_other_ranks(self) -> None:
        """Raise `ValueError` if another rank has stored a different checksum of this stream's files.

        A rank's n-th stream is compared with the other ranks' n-th. So the streams built before this one are compared
        too: if a rank had built one more or one fewer, this stream would be paired with the wrong one.
        """
        own = group_rank()
        if own is None or self._has_passed:
            return
        built = _built[self._kind]
        for number, checksum in enumerate(built[: built.index(self._checksum) + 1]):
            key = f"{self._kind}/{number}"
            if checksum == self._checksum or key not in _compared:
                _compared.add(key)
                # The store may live in rank 0, which may have exited while this rank iterates alone.
                with contextlib.suppress(RuntimeError):
                    _compare(key, own.rank, checksum)
        self._has_passed = True


def _compare(key: str, rank: int, checksum: int) -> None:
    """Put `checksum` under `key` in the process group's store. Raise if a rank has already put a different one."""
    # torchrun keeps its store when it restarts a job, and the files may have changed by then. So each restart has its
    # own keys, which keeps it from being compared with checksums from before.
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
    """Return a checksum of the shards of our streams and Hugging Face's, and of other lists of files in `stream`."""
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
    """Return a dict's values, a table's columns, a function's closure and arguments, or an object's attributes."""
    value = found.value
    if type(value) is dict or (type(value).__name__ == "DataFrame" and hasattr(value, "items")):
        return [part for _, part in value.items()]
    if found.reference.name in _ARGUMENT_TUPLES:
        return list(value) if type(value) is tuple else []
    return [each.value for each in references_of(value) if not each.is_global and each.name not in _ARGUMENT_TUPLES]


def _lists_files(value: Any) -> bool:
    """Whether `value` is a collection in which every item or key is a path, or a dict, list or tuple with one."""
    is_array = hasattr(type(value), "__array__") and getattr(value, "ndim", 0) == 1
    is_plain = type(value) in (list, tuple, set, frozenset, dict)
    return (is_array or is_plain) and len(value) > 0 and all(map(_path_in, value))


def _checksum_of_list(shards: list[Any]) -> int:
    """Return a checksum of the files' base names, and of the size and first bytes of the first file.

    Directories are left out, because machines may keep the same corpus under different roots.
    """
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
    """Return `value` as text if it looks like a path, by having a slash or a file extension."""
    text = str(os.fsdecode(value)) if isinstance(value, str | os.PathLike) else ""
    return text if re.search(r"/|\.[A-Za-z]", text) else None
