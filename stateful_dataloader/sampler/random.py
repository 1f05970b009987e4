"""torch's `RandomSampler`, with `state_dict` and `load_state_dict` added.

The loader resumes torch's own sampler as it is. This one is for code that asks the sampler for its state itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch

from .counting import read_count

_DRAWS_AT_ONCE = 32  # With replacement, torch draws this many at once. So must we, to get the same indices.


class RandomSampler(torch.utils.data.RandomSampler):
    """torch's `RandomSampler`, with an iterator that has `state_dict` and `load_state_dict`.

    You need it only if your own code asks for that state, since the loader resumes torch's sampler as it is. Without a
    `generator` it makes its own, seeded by one draw from torch's global generator.

    Examples:
        >>> sampler = RandomSampler(range(10))
        >>> indices = iter(sampler)
        >>> first, state = next(indices), indices.state_dict()
        >>> resumed = iter(sampler)
        >>> resumed.load_state_dict(state)
        >>> list(resumed) == list(indices)
        True
    """

    generator: torch.Generator

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(data_source, replacement, num_samples, generator)
        # A generator made here, and not by the user, may differ from rank to rank, so `ShardedSampler` reseeds it.
        self._made_its_generator = generator is None
        if generator is None:
            self.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))

    def __iter__(self) -> _RandomIterator:
        return _RandomIterator(self)


class _RandomIterator(Iterator[int]):
    """An iterator whose state is the generator's state before its first draw, and the number of indices yielded."""

    def __init__(self, sampler: RandomSampler) -> None:
        self._sampler = sampler
        self._start(0)

    def __next__(self) -> int:
        if self.yielded >= self._sampler.num_samples:
            raise StopIteration
        self.yielded += 1
        return next(self._indices)

    def state_dict(self) -> dict[str, Any]:
        return {"yielded": self.yielded, "generator": self._first_state.clone()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        yielded = read_count(state_dict, "yielded")
        self._sampler.generator.set_state(state_dict["generator"])
        self._start(yielded)

    def _start(self, position: int) -> None:
        """Begin drawing from the generator's present state, and skip the first `position` indices."""
        self._first_state = self._sampler.generator.get_state()
        self.yielded = position
        drawn = self._draw()
        while position > len(drawn):
            position -= len(drawn)
            drawn = self._draw()
        later = (self._draw().tolist() for _ in itertools.count())
        self._indices: Iterator[int] = itertools.chain(drawn[position:].tolist(), itertools.chain.from_iterable(later))

    def _draw(self) -> torch.Tensor:
        length = len(self._sampler.data_source)
        generator = self._sampler.generator
        if self._sampler.replacement:
            return torch.randint(length, (_DRAWS_AT_ONCE,), generator=generator)
        if not length:
            raise ValueError("cannot sample from an empty dataset")
        return torch.randperm(length, generator=generator)
