"""The `shards` argument: checked, and turned into calls of `read`."""

from __future__ import annotations

import copy
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..checkpoint.fingerprint import describe_unread, fingerprint
from ..checkpoint.migrate import checksum_of_shards
from ..checkpoint.shards import MAX_SHARDS
from ..errors import ResumeWarning, without_secrets


class Shards:
    """At least one shard, numbered from 0. The lists are copied, so `count` and `checksums` stay true."""

    are_dealt_to_ranks = False

    def __init__(self, read: Callable[..., Iterable[Any]], shards: Sequence[Any] | Mapping[str, Any]) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function that takes a shard, got {type(read).__name__}")
        self._read = read
        self._arguments: list[Any] | None = None
        self._split: dict[str, list[Any]] = {}
        self._shared: dict[str, Any] = {}
        if isinstance(shards, Mapping):
            if not all(isinstance(key, str) for key in shards):
                raise TypeError(f"the keys of shards are read's argument names, so strings, got {list(shards)}")
            self._split = {key: value[:] for key, value in shards.items() if isinstance(value, list)}
            self._shared = {key: value for key, value in shards.items() if key not in self._split}
            self.count = _checked(_common_length(self._split))
        elif isinstance(shards, str | bytes) or not (hasattr(shards, "__len__") and hasattr(shards, "__getitem__")):
            raise TypeError(
                "shards must be a sequence that has the same order in every process, or a dict of keyword "
                f"arguments, got {type(shards).__name__}. Pass a list, such as [path] or sorted(paths)"
            )
        else:
            self.count = _checked(len(shards))
            self._arguments = list(shards)
        self._checksums = {self.count: self._checksums_of(self.count)}

    def dealt_to_ranks(self) -> Shards:
        """The same shards, for a reader that has some to itself among several ranks."""
        shards = copy.copy(self)
        shards.are_dealt_to_ranks = True
        return shards

    def read(self, index: int) -> Iterable[Any]:
        if self._arguments is not None:
            return self._read(self._arguments[index])
        return self._read(**self._shared, **self._own_keywords(index))

    def describe(self, index: int) -> str:
        """Anything but a path, a number or a range may hold credentials, and is not shown. Nor is a command line."""
        shard = self._arguments[index] if self._arguments else None
        if isinstance(shard, os.PathLike) or (isinstance(shard, str) and not re.search(r"\s|^pipe:", shard)):
            return f"the shard {without_secrets(os.fsdecode(shard))!r:.200}"
        return f"the shard {shard!r}" if isinstance(shard, int | range) else f"the shard at index {index}"

    def checksums(self, count: int) -> tuple[int, int]:
        """Of the first `count` shards: as they are, and without their common directory and their URLs' queries."""
        if count not in self._checksums:
            self._checksums[count] = self._checksums_of(count)
        return self._checksums[count]

    def _checksums_of(self, count: int) -> tuple[int, int]:
        """Shared arguments are left out, so that a root directory or an access token may change between runs."""
        checksum = names = 0
        unread: set[str] = set()
        for column in (whole[:count] for whole in self.columns()):
            names = _checksum_of_names(column, names)
            for shard in column:
                checksum = fingerprint(shard, checksum, unread)
        if unread:
            warnings.warn(
                f"A resume cannot check that the shards are the same: {describe_unread(unread)}. "
                "Give the shards as paths or other plain values, and open them in `read`.",
                ResumeWarning,
                stacklevel=4,
            )
        shards = (shard for column in self.columns() for shard in column[:count])
        return checksum_of_shards(shards, checksum), names + 1  # 0 stands for a state that has none

    def columns(self) -> list[list[Any]]:
        """The list of shards, or each keyword's list."""
        if self._arguments:
            return [self._arguments]
        return [self._split[key] for key in sorted(self._split)]

    def _own_keywords(self, index: int) -> dict[str, Any]:
        return {key: values[index] for key, values in self._split.items()}


def _without_root(paths: list[str]) -> list[str]:
    paths = [path.replace(os.sep, "/") for path in paths]
    root = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - these may be URLs
    return [path[root:] for path in paths]


def _checksum_of_names(column: list[Any], checksum: int) -> int:
    column = unsigned(column)
    paths = [os.fspath(shard) for shard in column if isinstance(shard, str | os.PathLike)]
    if len(paths) < len(column) or not all(isinstance(path, str) for path in paths):
        return functools.reduce(lambda before, shard: fingerprint(shard, before), column, checksum)
    return fingerprint(_without_root(paths), checksum)


def unsigned(column: list[Any]) -> list[Any]:
    """Signatures expire, so a query is left out, unless it is what tells two shards apart, as in `get?file=7`."""
    urls: dict[str, str] = {}

    def strip(value: Any) -> Any:
        if isinstance(value, str) and "://" in value:
            return urls.setdefault(value, without_secrets(value))
        if type(value) is dict:
            return {key: strip(part) for key, part in value.items()}
        return list(map(strip, value)) if isinstance(value, list | tuple) else value

    stripped = list(map(strip, column))
    return stripped if urls and len(set(urls.values())) == len(urls) else column


def _common_length(lists: Mapping[str, list[Any]]) -> int:
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{key!r} has {len(values)}" for key, values in lists.items())
        raise ValueError(
            f"the lists in shards are split in step, so they need one length, but {lengths}. "
            "Make a tuple of any that every call should get whole"
        )
    return max(map(len, lists.values()), default=1)


def _checked(count: int) -> int:
    if not count:
        raise ValueError("shards is empty, and a stream needs at least one. Check the pattern that lists them")
    if count > MAX_SHARDS:
        raise ValueError(f"there are {count} shards, and a stream takes at most {MAX_SHARDS}. Group them")
    return count
