"""Loads the samples of one batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from ...probing import attribute, is_spent_generator
from ..messages import Skipped, Task
from .failure import describe_indices


class Cancelled(BaseException):
    """The pool is closing. It is no `Exception`, so that nothing mistakes it for a bad sample."""


@dataclass(slots=True)
class Cancellation:
    requested: bool = False


def _batch_getter(dataset: Any) -> Callable[[Any], Any] | None:
    # A Subset always has `__getitems__`. Where that is only a loop, ours can also seed, skip and cancel.
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    if attribute(inner, "_gets_one_by_one") is True:  # a View of such a dataset
        return None
    return dataset.__getitems__ if getattr(inner, "__getitems__", None) else None


class MapFetcher:
    ended = False
    iterator = None

    def __init__(
        self,
        dataset: Any,
        batched: bool,
        skip_errors: bool,
        cancellation: Cancellation,
        seed: Callable[[str, int], None],
    ) -> None:
        self._dataset, self._skip_errors = dataset, skip_errors
        self._cancellation, self._seed = cancellation, seed
        self._get_batch = _batch_getter(dataset) if batched else None
        self.where = ""  # of the last failure
        self.skipped: Sequence[Skipped] = ()

    def fetch(self, task: Task) -> tuple[Any, int]:
        """The samples, and how many they are."""
        self.skipped = ()
        if self._get_batch is not None:
            return self._fetch_at_once(self._get_batch, task)
        samples = self._fetch_each(self._dataset, task)
        return samples, len(samples)

    def _fetch_each(self, dataset: Any, task: Task) -> list[Any]:
        samples, places, cancellation = [], task.places, self._cancellation
        for offset, index in enumerate(task.indices):
            if cancellation.requested:
                raise Cancelled
            if places is not None:
                self._seed("sample", places[offset])
            try:
                samples.append(dataset[index])
            except Exception as error:
                self.where = f"while loading index {index!r}"
                if not self._skip_errors:
                    raise
                self.skipped = [*self.skipped, Skipped(offset, f"index {index!r}", repr(error))]
        return samples

    def _fetch_at_once(self, get_batch: Callable[[Any], Any], task: Task) -> tuple[Any, int]:
        indices = task.indices
        try:
            return self._call(get_batch, task, indices), len(indices)
        except Exception:
            if not self._skip_errors:
                raise
        # The result need not be a list, so find the good indices and then ask for them together.
        good = self._fetch_each(_Trial(get_batch), task)
        return self._call(get_batch, task, good) if good else None, len(good)

    def _call(self, get_batch: Callable[[Any], Any], task: Task, indices: Any) -> Any:
        if task.places:
            self._seed("batch", task.places[0])
        try:
            return get_batch(indices)
        except Exception:
            self.where = f"while loading {describe_indices(indices)}"
            raise


class _Trial:
    """Gives an index back if `__getitems__` can load it."""

    def __init__(self, get_batch: Callable[[Any], Any]) -> None:
        self._get_batch = get_batch

    def __getitem__(self, index: Any) -> Any:
        self._get_batch([index])
        return index


class StreamFetcher:
    skipped: Sequence[Skipped] = ()

    def __init__(self, iterator: Iterator[Any], size: int, drop_last: bool, cancellation: Cancellation) -> None:
        self.iterator = iterator
        self._size, self._drop_last, self._cancellation = size, drop_last, cancellation
        self.ended = False
        self.was_empty = False  # the last fetch found nothing at all
        self.where = ""
        self.steps = 0

    def fetch(self, task: Task) -> tuple[Any, int]:
        samples, cancellation = [], self._cancellation
        self.steps += 1
        try:
            for sample in itertools.islice(_Unwrapped(self.iterator), self._size):
                samples.append(sample)
                if cancellation.requested:
                    raise Cancelled
        except Exception:
            self.where = f"while loading item {(self.steps - 1) * self._size + len(samples)} of its stream"
            # A generator that has raised is finished, though a snapshot of its dataset would not say so.
            self.ended = is_spent_generator(self.iterator)
            raise
        self.ended, self.was_empty = len(samples) < self._size, not samples
        return samples, 0 if self.ended and self._drop_last else len(samples)


class _Unwrapped:
    """Keeps a loop from calling an iterator's own `__iter__`, which often rewinds it."""

    __slots__ = ("_iterator",)

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator
