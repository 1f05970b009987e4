"""Three of torch's samplers, with `state_dict` and `load_state_dict` added.

The loader resumes torch's own samplers as they are. These are for code that asks a sampler, or its iterator, for the
state itself.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ..protocols import is_stateful
from .counting import CountingSampler, read_count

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
        """Begin drawing from the generator as it stands, and skip the first `position` indices."""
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


class BatchSampler(torch.utils.data.BatchSampler):
    """torch's `BatchSampler`, with an iterator that has `state_dict` and `load_state_dict`.

    The state includes those of the inner sampler and its iterator. If neither has one, a load iterates the sampler
    again and skips ahead. You need this class only if your own code asks for that state, since the loader resumes
    torch's batch sampler as it is.

    Examples:
        >>> batches = iter(BatchSampler(range(5), batch_size=2, drop_last=False))
        >>> next(batches)
        [0, 1]
        >>> resumed = iter(BatchSampler(range(5), batch_size=2, drop_last=False))
        >>> resumed.load_state_dict(batches.state_dict())
        >>> list(resumed)
        [[2, 3], [4]]
    """

    def __iter__(self) -> _BatchIterator:
        return _BatchIterator(self.sampler, self.batch_size, self.drop_last)

    def _same_order_as(self) -> type:
        return torch.utils.data.BatchSampler


class _BatchIterator(Iterator[list[int]]):
    """The iterator of a `BatchSampler`. Like torch's, it puts off `iter(sampler)`, which may draw random numbers."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.samples_yielded = 0
        self._exhausted = False  # A sampler may rewind itself at its end, so its own state cannot show this.

    @functools.cached_property
    def sampler_iter(self) -> Any:
        return iter(self.sampler)

    def __next__(self) -> list[int]:
        if self._exhausted:
            raise StopIteration
        batch = list(itertools.islice(self.sampler_iter, self.batch_size))
        self.samples_yielded += len(batch)
        self._exhausted = len(batch) < self.batch_size
        if not batch or (self._exhausted and self.drop_last):
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"samples_yielded": self.samples_yielded, "exhausted": self._exhausted}
        if is_stateful(self.sampler) and self.sampler is not self.sampler_iter:
            state["sampler_state"] = self.sampler.state_dict()
        if is_stateful(self.sampler_iter):
            state["sampler_iter_state"] = self.sampler_iter.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.samples_yielded = read_count(state_dict, "samples_yielded")
        self._exhausted = state_dict.get("exhausted", False)
        if "sampler_state" in state_dict:
            self.sampler.load_state_dict(state_dict["sampler_state"])
            self.sampler_iter = iter(self.sampler)
        if "sampler_iter_state" in state_dict:
            self.sampler_iter.load_state_dict(state_dict["sampler_iter_state"])
        elif "sampler_state" not in state_dict:
            self.sampler_iter = iter(self.sampler)
            deque(itertools.islice(self.sampler_iter, self.samples_yielded), maxlen=0)


class StatefulDistributedSampler(CountingSampler, DistributedSampler[int]):
    """torch's `DistributedSampler`, with the same arguments and order, that also saves its epoch and position.

    Outside a loader, a loaded position applies only to the epoch that was saved. Call `set_epoch` to begin the next.

    Examples:
        >>> sampler = StatefulDistributedSampler(range(6), num_replicas=2, rank=0, shuffle=False)
        >>> next(iter(sampler))
        0
        >>> sampler.load_state_dict(sampler.state_dict())
        >>> list(sampler)
        [2, 4]
    """

    def __iter__(self) -> Iterator[int]:
        return self._count(lambda start: itertools.islice(DistributedSampler.__iter__(self), start, None))

    def _same_order_as(self) -> type:
        return DistributedSampler
