"""A `ShardedStream`'s list of shards, and the arithmetic that says which shard is read when.

`Shards` holds the user's `shards` argument. It calls `read`, and has the checksums that a resume compares.

An iterator's state does not list shards, but ranges of *positions* in the shuffled order, which take little space.
An assignment turns a position into the index of a shard: `EpochAssignment` in an ordinary epoch, and `CycleAssignment`
under a `Mixture`. If an epoch's order is [2, 0, 3, 1], a worker with the positions 1 and 3 reads the shards 0 and 1.
"""

from __future__ import annotations

import functools
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..checkpoint.fingerprint import describe_unread, fingerprint
from ..checkpoint.generators import derive_seed
from ..checkpoint.migrate import checksum_of_shards
from ..checkpoint.shards import MAX_SHARDS
from ..engine.user_state.identity import common_prefix
from ..errors import ResumeWarning, without_secrets
from ..protocols import Sharding
from ..sampler.permutation import Permutation

# When a `Mixture`'s source has fewer shards than there are workers on all ranks, several workers read each shard. This
# is the most workers that share one shard, unless there are too few shards even for that. Sharing is wasteful, since
# each of those workers parses every sample, and only one keeps it.
_READERS_PER_SHARD = 16


class Shards:
    """Validates and holds the `read` and `shards` arguments of a `ShardedStream`. The shards are numbered from 0.

    The user's lists are copied, so that changing them later cannot make `count` or `checksums` wrong.
    """

    def __init__(self, read: Callable[..., Iterable[Any]], shards: Sequence[Any] | Mapping[str, Any]) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function that takes a shard, got {type(read).__name__}")
        self._read = read
        self._arguments: list[Any] | None = None  # the shards, if they were given as a sequence
        self._split: dict[str, list[Any]] = {}  # if `shards` is a dict: its lists, which have an item for each shard
        self._shared: dict[str, Any] = {}  # that dict's other values, which go to every call of `read`
        if isinstance(shards, Mapping):
            if not all(isinstance(key, str) for key in shards):
                raise TypeError(f"the keys of shards are read's argument names, so strings, got {list(shards)}")
            self._split = {key: value[:] for key, value in shards.items() if isinstance(value, list)}
            self._shared = {key: value for key, value in shards.items() if key not in self._split}
            self.count = _checked_count(_common_length(self._split))
        elif isinstance(shards, str | bytes) or not (hasattr(shards, "__len__") and hasattr(shards, "__getitem__")):
            raise TypeError(
                "shards must be a sequence that has the same order in every process, or a dict of keyword "
                f"arguments, got {type(shards).__name__}. Pass a list, such as [path] or sorted(paths)"
            )
        else:
            self.count = _checked_count(len(shards))
            self._arguments = list(shards)
        self._checksums = {self.count: self._checksums_of(self.count)}

    def read(self, index: int) -> Iterable[Any]:
        if self._arguments is not None:
            return self._read(self._arguments[index])
        return self._read(**self._shared, **self._own_keywords(index))

    def describe(self, index: int) -> str:
        """Name a shard for a message, without showing any secret.

        Only a path, a URL, a number or a range is shown. Anything else, such as a command line, may hold credentials.
        """
        shard = self._arguments[index] if self._arguments else None
        if isinstance(shard, os.PathLike) or (isinstance(shard, str) and not re.search(r"\s|^pipe:", shard)):
            return f"the shard {without_secrets(os.fsdecode(shard))!r:.200}"
        return f"the shard {shard!r}" if isinstance(shard, int | range) else f"the shard at index {index}"

    def checksums(self, count: int) -> tuple[int, int]:
        """Return two checksums of the first `count` shards.

        The first covers them exactly as they are. The second leaves out their common directory and the passwords and
        queries of URLs, so it still matches after the corpus has been moved or its signed URLs renewed.
        """
        if count not in self._checksums:
            self._checksums[count] = self._checksums_of(count)
        return self._checksums[count]

    def _checksums_of(self, count: int) -> tuple[int, int]:
        """Return two checksums of the first `count` shards: an exact one, and one that ignores moves and signatures.

        Arguments that are the same for every shard, such as a root folder or a token, are left out, so they may change.
        """
        checksum = names = 0
        unread: set[str] = set()  # kinds of object that cannot be fingerprinted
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
        # Add 1 so that the second checksum is never 0, which in a saved state means that it is unknown.
        return checksum_of_shards(shards, checksum), names + 1

    def columns(self) -> list[list[Any]]:
        """Return the list of shards as one column, or for a dict of keyword arguments one column for each list."""
        if self._arguments:
            return [self._arguments]
        return [self._split[key] for key in sorted(self._split)]

    def _own_keywords(self, index: int) -> dict[str, Any]:
        return {key: values[index] for key, values in self._split.items()}


def _checksum_of_names(column: list[Any], checksum: int) -> int:
    """Add a list of shards to `checksum`, leaving out the paths' common directory and the URLs' signatures."""
    column = unsigned(column)
    paths = [os.fspath(shard) for shard in column if isinstance(shard, str | os.PathLike)]
    if len(paths) < len(column) or not all(isinstance(path, str) for path in paths):
        return functools.reduce(lambda before, shard: fingerprint(shard, before), column, checksum)
    return fingerprint(_without_root(paths), checksum)


def _without_root(paths: list[str]) -> list[str]:
    paths = [path.replace(os.sep, "/") for path in paths]
    root = common_prefix(paths).rfind("/") + 1
    return [path[root:] for path in paths]


def unsigned(column: list[Any]) -> list[Any]:
    """Return the shards without the passwords and queries of their URLs, since signatures expire and are renewed.

    If that would make two URLs equal, as with `get?file=7` and `get?file=8`, the column is returned unchanged.
    """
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


def _checked_count(count: int) -> int:
    if not count:
        raise ValueError("shards is empty, and a stream needs at least one. Check the pattern that lists them")
    if count > MAX_SHARDS:
        raise ValueError(f"there are {count} shards, and a stream takes at most {MAX_SHARDS}. Group them")
    return count


class EpochAssignment:
    """The order of the shards in one epoch, for a stream that is not in a `Mixture`.

    All workers take their shards from this one order, and no two read the same shard.
    """

    readers_per_shard = 1

    def __init__(self, sharding: Sharding, epoch: int) -> None:
        self._sharding = sharding
        self._epoch = epoch
        self._order = Permutation(sharding.shards, sharding.seed, epoch, "shards")

    def shard_at(self, position: int) -> int | None:
        return self._order.take([position])[0] if self._sharding.shuffle else position

    def seed_at(self, position: int, seed: int) -> int:
        """Return the seed for the random draws made while reading the shard at `position`."""
        return derive_seed(seed, self._sharding.seed, self._epoch, position)

    def keeps(self, shard: int, row: int) -> bool:
        return True


class Cycle(NamedTuple):
    """One pass of a `Mixture` through a stream, as one reader sees it. A reader is one worker of one rank."""

    turn: int  # the number of this pass through the stream
    reader: int  # this reader's number, counted over all ranks
    readers: int  # the number of readers on all ranks together
    first_count: int  # how many shards the stream had when the mixture began


class CycleAssignment:
    """One reader's shards in one pass of a `Mixture`, which goes through a stream again and again.

    A reader is one worker of one rank. The shards are cut into blocks, and each reader takes one shard from each block.
    Position n is the n-th block that this reader visits. In each pass a reader takes the next shard of each block, so
    that none is left with a short shard for ever. With 8 shards, 4 readers and no shuffling, reader 1 takes the shards
    1 and 5 in pass 0, and 2 and 6 in pass 1.

    With fewer shards than readers, the blocks are narrower. A group of readers then opens the same shards, and each of
    them keeps every n-th sample.

    Appending shards never gives an old shard to another reader. So readers that are in different passes at a resume
    need not agree on when the new shards join.
    """

    def __init__(self, sharding: Sharding, epoch: int, cycle: Cycle) -> None:
        turn, reader, readers, first_count = cycle
        self._sharding = sharding
        self._cycle = cycle
        self._width = readers  # shards in a block
        if first_count < readers:
            self._width = min(first_count, math.ceil(readers / _READERS_PER_SHARD))
        self._place_in_group, self._column = divmod((reader + turn) % readers, self._width)
        self.readers_per_shard = len(range(self._column, readers, self._width))
        self.blocks = math.ceil(sharding.shards / self._width)
        self._order = Permutation(self.blocks, sharding.seed, epoch, turn, reader, "blocks")

    def shard_at(self, position: int) -> int | None:
        """Return the index of this reader's shard at `position`, or None if that would be past the last shard."""
        block = position
        column = self._column
        if self._sharding.shuffle:
            [block] = self._order.take([position])
            # `column` picks this reader's shard within the block, and grows by one in each pass through the stream. The
            # random offset changes only every `readers` passes, so every reader still gets every shard of the block.
            column += derive_seed(self._sharding.seed, self._cycle.turn // self._cycle.readers, block)
        shard = block * self._width + column % self._width
        return shard if shard < self._sharding.shards else None

    def seed_at(self, position: int, seed: int) -> int:
        """Return the seed for the random draws made while reading the shard at `position`.

        All workers that read that shard get this seed. Without that, a `read` that shuffles would give each of them
        a different order, and they could not divide its samples between them.
        """
        return derive_seed(seed, self._sharding.seed, self._cycle.turn, str(self.shard_at(position)))

    def keeps(self, shard: int, row: int) -> bool:
        """Whether this worker keeps sample number `row` of `shard`. If several read the shard, exactly one does."""
        return (shard + row) % self.readers_per_shard == self._place_in_group
