"""`TokenBudgetSampler`, which makes batches of samples with similar lengths.

The samples are sorted into *buckets* whose lengths are within 4% of each other, the longest first. That sequence is cut
into batches once, at places that fit the budget in any order within buckets. Each epoch shuffles the samples within
their buckets, and then the batches, so the number of batches never changes.

For the lengths [3, 8, 3, 8, 8] and 16 tokens, the sequence is 8, 8, 8, 3, 3, and the cuts give [8, 8], [8] and [3, 3].
The third 8 stays alone, because padding a 3 to 8 would waste too much.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from ..errors import StateError, check_integer
from .counting import CountingSampler
from .permutation import Permutation

_BUCKET_RATIO = 1.04  # The longest sample in a bucket is at most this many times the shortest.
_MOST_PADDING = 0.1  # Padding stays under this fraction of a batch.

_Integers = NDArray[np.int64]


class TokenBudgetSampler(CountingSampler, Sampler[list[int]]):
    """A batch sampler that groups samples of similar lengths, so that under 10% of each batch is padding.

    Every epoch has the same number of batches. `set_epoch` changes their order, and regroups samples whose lengths are
    within 4% of each other. Lightning calls `set_epoch` only if this sampler is inside a `ShardedSampler`.

    A state from between two epochs loads even if the arguments below have changed. A state from mid-epoch does not.

    Args:
        lengths: The number of tokens in each sample of the dataset. One above `max_tokens` raises `ValueError`.
        max_tokens: The most tokens in a batch, once its samples are padded to the longest. Samples of rare lengths get
            smaller batches.
        shuffle: If False, the batches come in order from the longest samples to the shortest.
        seed: Seeds the order. It must be the same on every rank.

    Examples:
        >>> list(TokenBudgetSampler([3, 8, 3, 8, 8], max_tokens=16, shuffle=False))
        [[1, 3], [4], [0, 2]]
    """

    def __init__(self, lengths: Sequence[int] | Any, max_tokens: int, *, shuffle: bool = True, seed: int = 0) -> None:
        self.max_tokens = check_integer("max_tokens", max_tokens, least=1)
        self.lengths = _checked_lengths(lengths, self.max_tokens)
        self.shuffle = shuffle
        self.seed = check_integer("seed", seed)
        self.epoch = 0
        self._checksum = zlib.crc32(self.lengths.tobytes())
        self._buckets = _buckets_of(self.lengths)
        self._bounds = _batch_bounds(self.lengths, self._buckets, self.max_tokens)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return self._count(self._batches_from)

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, the position in it, and the arguments that decide its batches."""
        return super().state_dict() | {"batches": len(self), "arguments": self._arguments()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position. Raise `StateError` if that is in mid-epoch and the arguments have changed."""
        is_at_end = state_dict.get("yielded") == state_dict.get("batches")
        if state_dict.get("yielded") and not is_at_end and state_dict.get("arguments") != self._arguments():
            raise StateError(
                f"the state is from the middle of an epoch of a TokenBudgetSampler with {state_dict.get('arguments')}, "
                f"and this one has {self._arguments()}. Finish that epoch as it was"
            )
        # An epoch that had yielded its last batch stays finished, even if new arguments give more batches.
        super().load_state_dict({**state_dict, "yielded": len(self)} if is_at_end else state_dict)

    def _arguments(self) -> dict[str, Any]:
        own = {"max_tokens": self.max_tokens, "shuffle": bool(self.shuffle), "seed": self.seed}
        return own | {"checksum of the lengths": self._checksum}

    def _batches_from(self, start: int) -> Iterator[list[int]]:
        indices = self._permuted(len(self.lengths), "samples")
        indices = indices[np.argsort(self._buckets[indices], kind="stable")]
        for batch in self._permuted(len(self), "batches")[start:]:
            yield indices[self._bounds[batch] : self._bounds[batch + 1]].tolist()
        self.yielded = 0

    def _permuted(self, count: int, what: str) -> _Integers:
        """Return `range(count)` in this epoch's order.

        `what` is "samples" or "batches". It goes into the seed, so that the two are shuffled independently.
        """
        if not self.shuffle:
            return np.arange(count)
        return np.array(Permutation(count, self.seed, self.epoch, what).take(range(count)), np.int64)


def _checked_lengths(lengths: Any, max_tokens: int) -> _Integers:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"lengths must be a flat sequence of integers from 0, got {array!r:.200}")
    if len(oversized := np.flatnonzero(array > max_tokens)):
        raise ValueError(
            f"{len(oversized)} samples are longer than max_tokens={max_tokens}, such as index {oversized[0]} with "
            f"{array[oversized[0]]}. Truncate them or leave them out, or raise max_tokens"
        )
    return array.astype(np.int64)


def _buckets_of(lengths: _Integers) -> _Integers:
    """Return each sample's bucket: a group of nearly equal lengths, numbered from 0 for the longest samples."""
    distinct, inverse = np.unique(lengths, return_inverse=True)
    numbers = np.zeros(len(distinct), np.int64)
    stop = len(distinct)
    while stop:
        start = int(np.searchsorted(distinct, distinct[stop - 1] / _BUCKET_RATIO))
        numbers[:start] += 1
        stop = start
    return numbers[inverse]


def _batch_bounds(lengths: _Integers, buckets: _Integers, max_tokens: int) -> list[int]:
    """Return where each batch begins and the last one ends, among the samples sorted by bucket.

    A bucket is a group of samples of nearly equal lengths, which each epoch puts in a new order. The bounds must suit
    every such order, so they assume the worst: a batch is as wide as the longest sample of its first bucket, and each
    of its samples is as short as the shortest of its bucket.
    """
    descending = np.sort(lengths)[::-1]
    in_order = np.sort(buckets)
    longest = descending[np.searchsorted(in_order, in_order, "left")]
    shortest = descending[np.searchsorted(in_order, in_order, "right") - 1]
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        width = int(longest[start])
        fitting = shortest[start : start + max_tokens // max(1, width)]
        padded = width * np.arange(1, len(fitting) + 1)
        is_dense = padded - fitting.cumsum() < _MOST_PADDING * padded  # for 1, 2, ... samples: is the padding small?
        bounds.append(start + (int(is_dense.sum()) if width else len(fitting)))
    return bounds
