"""A user's state held as a pickle, so that nothing can change it afterwards."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..transport import codec
from .equality import is_equal


@dataclass(frozen=True, slots=True)
class Frozen:
    """Only `freeze` makes the bytes, here or in a worker. They never come from, or go into, a saved state."""

    data: bytes

    def thaw(self) -> Any:
        return pickle.loads(self.data)

    def matches(self, other: Frozen | None) -> bool:
        """Equality of the values. Their pickles may differ in which equal parts are one object."""
        return other is not None and (self == other or is_equal(self.thaw(), other.thaw()))


def freeze(value: object) -> Frozen:
    return Frozen(codec.dumps(value))


# The difference between two pickles of a state.
#
# Comparing bytes, not live objects, sees every change: in place, of type, of order, or inside a user's own
# class. The work done is in proportion to what changed, apart from one comparison of what did not.


# Each piece is new bytes, or the (start, stop) of bytes to copy from the old pickle.
Delta = tuple[bytes | tuple[int, int], ...]

_MIN_MATCH = 48
_MIN_BYTES = 512  # a state this small is sent whole
_MAX_PIECES = 4096
_TRIAL_PIECES = 64


def diff(old: bytes, new: bytes) -> Delta:
    if old == new:
        return ((0, len(old)),)
    if min(len(old), len(new)) < _MIN_BYTES:
        return (new,)
    pieces: list[bytes | tuple[int, int]] = []
    covered = 0
    expected = 0  # where in `old` the bytes at `covered` would lie
    copied = 0
    skipped = 0
    while covered + skipped + _MIN_MATCH <= len(new) and len(pieces) < _MAX_PIECES:
        at = covered + skipped
        source = _find_near(old, new[at : at + _MIN_MATCH], expected + skipped, reach=1024 + 8 * skipped)
        if source < 0:
            skipped += 16 + skipped // 2
            continue
        length = _match_length(old, source, new, at)
        if skipped:
            pieces.append(new[covered:at])
        pieces.append((source, source + length))
        covered = at + length
        expected = source + length
        skipped = 0
        copied += length
        if len(pieces) > _TRIAL_PIECES and copied < max(covered // 2, 128 * len(pieces)):
            break  # So much has changed that sending is cheaper than searching.
    return (*pieces, new[covered:])


def patch(old: bytes, delta: Delta) -> bytes:
    if len(delta) == 1:
        only = delta[0]
        return only if isinstance(only, bytes) else old[only[0] : only[1]]
    view = memoryview(old)
    return b"".join(piece if isinstance(piece, bytes) else view[piece[0] : piece[1]] for piece in delta)


def size_of(delta: Delta) -> int:
    """About how many bytes it takes to send."""
    return sum(len(piece) if isinstance(piece, bytes) else 12 for piece in delta)


def _find_near(old: bytes, probe: bytes, expected: int, reach: int) -> int:
    ahead = old.find(probe, expected, expected + reach)
    if ahead >= 0:
        return ahead
    return old.rfind(probe, max(0, expected - reach), expected + len(probe))


def _match_length(old: bytes, source: int, new: bytes, at: int) -> int:
    left = np.frombuffer(old, np.uint8, offset=source)
    right = np.frombuffer(new, np.uint8, offset=at)
    limit = min(len(left), len(right))
    length = 0
    block = 8192
    while length < limit:
        stop = min(limit, length + block)
        differs = left[length:stop] != right[length:stop]
        first = int(differs.argmax())
        if differs[first]:
            return length + first
        length = stop
        block = min(2 * block, 1 << 18)
    return limit
