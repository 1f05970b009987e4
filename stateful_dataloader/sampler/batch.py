"""torch's `BatchSampler`, with `state_dict` and `load_state_dict` added.

The loader resumes torch's own sampler as it is. This one is for code that asks the sampler for its state itself.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..protocols import is_stateful
from .counting import read_count


class BatchSampler(torch.utils.data.BatchSampler):
    """torch's `BatchSampler`, with an iterator that has `state_dict` and `load_state_dict`.

    The state includes those of the inner sampler and its iterator. If neither has any, a load iterates the sampler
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
    """The iterator of a `BatchSampler`.

    Like torch's, it calls `iter(sampler)` only when that is first needed, so any random draws happen at the same point.
    """

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.samples_yielded = 0
        # Whether the sampler has run out. Its own state cannot tell, since it may reset its position at its end.
        self._exhausted = False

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
