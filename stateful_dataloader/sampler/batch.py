"""A batch sampler that can save its place."""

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
    """torch's `BatchSampler`, with an iterator that saves its place, through the sampler's state if it has any.

    It is for code that asks for that state itself. The loader resumes torch's own as it is.
    """

    def __iter__(self) -> _BatchIterator:
        return _BatchIterator(self.sampler, self.batch_size, self.drop_last)

    def _same_order_as(self) -> type:
        return torch.utils.data.BatchSampler


class _BatchIterator(Iterator[list[int]]):
    """As torch's does, it calls `iter(sampler)` only when that is needed, since the sampler may draw there."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.samples_yielded = 0
        self._exhausted = False  # a sampler may rewind itself at its end, so its state cannot say this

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
