"""A user's state held as a pickle, so that nothing can change it, and the difference between two such pickles.

A worker sends the main process only what has changed in its dataset's state:

    old = freeze(dataset.state_dict())
    new = freeze(dataset.state_dict())  # one batch later
    delta = diff(old.data, new.data)  # for example ((0, 900), b"...", (916, 4000))
    assert patch(old.data, delta) == new.data

Comparing bytes instead of live objects catches every change: in place, of type, of order, or inside a user's own class.
Apart from one comparison of the unchanged bytes, the work is in proportion to what has changed.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..transport import codec
from .equality import is_equal

# Each piece is either new bytes, or the (start, stop) of bytes to copy from the old pickle.
Delta = tuple[bytes | tuple[int, int], ...]

_MIN_MATCH = 48  # the fewest equal bytes that are worth copying from the old pickle
_MIN_BYTES = 512  # A pickle that is smaller than this is sent whole.
_MAX_PIECES = 4096
_TRIAL_PIECES = 64  # Past this many pieces, `diff` stops searching if too few bytes have matched.


@dataclass(frozen=True, slots=True)
class Frozen:
    """A pickled value.

    The bytes always come from `freeze`, in this process or in a worker. They never go into or come from a saved state,
    so loading a state never unpickles bytes found in it.
    """

    data: bytes

    def thaw(self) -> Any:
        """Return a new copy of the value."""
        return pickle.loads(self.data)

    def matches(self, other: Frozen | None) -> bool:
        """Whether the two values are equal. Their pickles may still differ, as in the order of a set."""
        return other is not None and (self == other or is_equal(self.thaw(), other.thaw()))


def freeze(value: object) -> Frozen:
    return Frozen(codec.dumps(value))


def diff(old: bytes, new: bytes) -> Delta:
    """Return a delta from which `patch(old, delta)` rebuilds `new`."""
    if old == new:
        return ((0, len(old)),)
    if min(len(old), len(new)) < _MIN_BYTES:
        return (new,)
    pieces: list[bytes | tuple[int, int]] = []
    covered = 0  # bytes of `new` that `pieces` account for
    expected = 0  # the offset in `old` that corresponds to `covered` in `new`
    copied = 0  # bytes that `pieces` take from `old`
    skipped = 0  # bytes of `new` after `covered` for which no match was found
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
            break  # So much has changed that sending the rest is cheaper than searching.
    return (*pieces, new[covered:])


def patch(old: bytes, delta: Delta) -> bytes:
    if len(delta) == 1:
        only = delta[0]
        return only if isinstance(only, bytes) else old[only[0] : only[1]]
    view = memoryview(old)
    return b"".join(piece if isinstance(piece, bytes) else view[piece[0] : piece[1]] for piece in delta)


def size_of(delta: Delta) -> int:
    """Return roughly how many bytes it takes to send `delta`."""
    return sum(len(piece) if isinstance(piece, bytes) else 12 for piece in delta)


def _find_near(old: bytes, probe: bytes, expected: int, reach: int) -> int:
    """Return the offset of `probe` in `old` within `reach` of `expected`, looking ahead first, or -1."""
    ahead = old.find(probe, expected, expected + reach)
    if ahead >= 0:
        return ahead
    return old.rfind(probe, max(0, expected - reach), expected + len(probe))


def _match_length(old: bytes, source: int, new: bytes, at: int) -> int:
    """Return the length of the common prefix of `old[source:]` and `new[at:]`."""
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
