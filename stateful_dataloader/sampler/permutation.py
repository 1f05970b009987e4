"""A shuffle that is computed on demand, so it takes constant memory and can start at any position.

The index at a position is that position, encrypted. A Feistel network with keys from the seed is a one-to-one map on
all numbers of some number of bits. A result beyond the length is encrypted again until it is in range, which keeps the
map one-to-one ("cycle walking").

For a length of 5,000, the network works on 13 bits, or `range(8192)`. If it maps 7 to 6,100 and 6,100 to 42, then
position 7 holds index 42.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from ..checkpoint.generators import derive_seed
from ..errors import check_integer
from .counting import CountingSampler

_BLOCK = 4096  # indices that are computed at once, to spread the cost of each NumPy call
_ROUNDS = 6  # rounds of the Feistel network

_Words = NDArray[np.uint64]


class PermutationSampler(CountingSampler, Sampler[int]):
    """A sampler that shuffles in constant memory and seeks in constant time.

    The loader uses it for `shuffle=True` when it has a `seed`. If you use the sampler on its own, a position from
    `load_state_dict` applies only to the epoch that it was saved in. Call `set_epoch` to begin the next epoch.

    Args:
        data_source: A dataset, or a length below 2**63.
        seed: Decides the order, together with the length and the epoch.

    Examples:
        >>> sampler = PermutationSampler(10**12, seed=0)
        >>> sampler[0] == next(iter(sampler))  # sampler[i] is the index at position i
        True
    """

    _is_loaders_own = False  # True if a loader made this sampler for `shuffle=True`, and so sets its epoch itself.

    def __init__(self, data_source: Sized | int, seed: int = 0) -> None:
        if isinstance(data_source, int) and not 0 <= data_source <= sys.maxsize:
            raise ValueError(f"a length must be from 0 to {sys.maxsize}, got {data_source}")
        self.data_source = data_source
        self.seed = check_integer("seed", seed)
        self.epoch = 0

    def __len__(self) -> int:
        return self.data_source if isinstance(self.data_source, int) else len(self.data_source)

    def __getitem__(self, position: int) -> int:
        """Return the index at `position` in this epoch's order."""
        take = self._order_in(self.epoch)
        position = range(len(self))[position]  # counts a negative one from the end, and checks the bounds
        return take([position])[0]

    def __iter__(self) -> Iterator[int]:
        return self._count(self._indices_from)

    @classmethod
    def _for_loader(cls, dataset: Any, seed: int) -> PermutationSampler:
        sampler = cls(dataset, seed)
        sampler._is_loaders_own = True
        return sampler

    def _follows_loader(self) -> bool:
        return self._is_loaders_own

    def _order_in(self, epoch: int) -> Callable[[Sequence[int]], list[int]]:
        """Return a function that maps positions in that epoch's order to indices."""
        return Permutation(len(self), self.seed, epoch).take

    def _indices_from(self, start: int) -> Iterator[int]:
        length = len(self)
        take = self._order_in(self.epoch)
        for first in range(start, length, _BLOCK):
            yield from take(range(first, min(length, first + _BLOCK)))


class Permutation:
    """A random permutation of `range(length)`. The same length and `key` always give the same one."""

    def __init__(self, length: int, *key: int | str) -> None:
        self._length = length
        self._keys = [np.uint64(derive_seed(*key, round)) for round in range(_ROUNDS)]
        self._block: tuple[int, list[int]] = (-1, [])  # the number and the values of the last block computed

    def take(self, positions: Sequence[int]) -> list[int]:
        """Return the values at `positions`, each of which must be below the length.

        If `positions` is a `range` within one block of `_BLOCK` positions, the whole block is computed and cached,
        which makes reading in order fast.
        """
        if isinstance(positions, range) and positions.step == 1 and positions:
            first, offset = divmod(positions.start, _BLOCK)
            if offset + len(positions) <= _BLOCK:
                return self._read_block(first)[offset : offset + len(positions)]
        if self._length <= _BLOCK:
            values = self._read_block(0)
            return [values[position] for position in positions]
        return self._walk(np.array(positions, np.uint64))

    def _read_block(self, number: int) -> list[int]:
        held, values = self._block
        if held != number:
            positions = np.arange(min(_BLOCK, self._length - number * _BLOCK), dtype=np.uint64)
            # The cipher that `_walk` uses shuffles a short range unevenly, so such a range is sorted by a hash instead.
            if self._length <= _BLOCK:
                values = np.argsort(_mix(_mix(positions + self._keys[0]) ^ self._keys[1])).tolist()
            else:
                values = self._walk(positions + np.uint64(number * _BLOCK))
            self._block = number, values
        return values

    def _walk(self, positions: _Words) -> list[int]:
        """Map positions to their values in the permutation.

        `_encrypt` permutes a range whose size is a power of two, so a result may be past the length. Such a result is
        encrypted again until it is not (cycle walking), which keeps the mapping one-to-one.
        """
        values = self._encrypt(positions)
        length = np.uint64(self._length)
        outside = np.flatnonzero(values >= length)
        while outside.size:
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= length]
        return list(values.tolist())

    def _encrypt(self, words: _Words) -> _Words:
        """Map the numbers one-to-one, within the bits that the length needs, by a Feistel network (a simple cipher).

        Each round splits a number's bits in two halves. For an odd number of bits, one half has one bit more.
        """
        bits = (self._length - 1).bit_length()
        low = bits // 2
        high = bits - bits // 2
        for key in self._keys:
            left = words >> np.uint64(low)
            right = words & np.uint64((1 << low) - 1)
            mixed: _Words = left ^ _mix(right + key) >> np.uint64(64 - high)
            words = right * np.uint64(1 << high) + mixed
            low, high = high, low
        return words


def _mix(words: _Words) -> _Words:
    """Hash each word with SplitMix64's finaliser, a bijection in which every input bit affects every output bit."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
