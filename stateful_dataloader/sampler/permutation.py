"""A shuffle that is computed, not stored: a keyed Feistel network with cycle walking."""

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

_BLOCK = 4096  # indices computed at once, to spread NumPy's cost for each call
_ROUNDS = 6

_Words = NDArray[np.uint64]


def _mix(words: _Words) -> _Words:
    """The finaliser of SplitMix64, a bijection in which every input bit reaches every output bit."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


class Permutation:
    """A permutation of `range(length)`, chosen by `key`."""

    def __init__(self, length: int, *key: int | str) -> None:
        self._length = length
        self._keys = [np.uint64(derive_seed(*key, round)) for round in range(_ROUNDS)]
        self._block: tuple[int, list[int]] = (-1, [])

    def take(self, positions: Sequence[int]) -> list[int]:
        """The values at `positions`, which must lie within the length."""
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
            if self._length <= _BLOCK:  # A Feistel network over a few bits is far from uniform.
                values = np.argsort(_mix(_mix(positions + self._keys[0]) ^ self._keys[1])).tolist()
            else:
                values = self._walk(positions + np.uint64(number * _BLOCK))
            self._block = number, values
        return values

    def _walk(self, positions: _Words) -> list[int]:
        values = self._encrypt(positions)
        length = np.uint64(self._length)
        outside = np.flatnonzero(values >= length)
        while outside.size:
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= length]
        return list(values.tolist())

    def _encrypt(self, words: _Words) -> _Words:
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


class PermutationSampler(CountingSampler, Sampler[int]):
    """Shuffles in constant memory, and seeks in constant time: `sampler[i]` is the index at position `i`.

    It is what `shuffle=True` uses under the loader's `seed`. Outside a loader, a loaded position holds only for the
    saved epoch, so call `set_epoch` for the next.

    Args:
        data_source: A dataset, or a length below 2**63.
        seed: With the length and the epoch, decides the order.
    """

    _is_loaders_own = False

    def __init__(self, data_source: Sized | int, seed: int = 0) -> None:
        if isinstance(data_source, int) and not 0 <= data_source <= sys.maxsize:
            raise ValueError(f"a length must be from 0 to {sys.maxsize}, got {data_source}")
        self.data_source = data_source
        self.seed = check_integer("seed", seed)
        self.epoch = 0

    def __len__(self) -> int:
        return self.data_source if isinstance(self.data_source, int) else len(self.data_source)

    def __getitem__(self, position: int) -> int:
        """The index at `position` of this epoch's order."""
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
        return Permutation(len(self), self.seed, epoch).take

    def _indices_from(self, start: int) -> Iterator[int]:
        length = len(self)
        take = self._order_in(self.epoch)
        for first in range(start, length, _BLOCK):
            yield from take(range(first, min(length, first + _BLOCK)))
