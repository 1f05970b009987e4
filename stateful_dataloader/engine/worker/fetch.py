"""Loads the samples of one batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import Subset

from ...probing import is_spent_generator
from ...protocols import loops_over_items
from ..failure import describe_indices
from ..messages import Skipped, Task
from ..pools import Cancellation, Cancelled


class MapFetcher:
    """After a fetch, `skipped` has the samples that were left out. After one that raised, `where` has the index."""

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
        self.where = ""
        self.skipped: Sequence[Skipped] = ()
        self._dataset = dataset
        self._skip_errors = skip_errors
        self._cancellation = cancellation
        self._seed = seed
        self._get_batch = _batch_getter(dataset) if batched else None

    def fetch(self, task: Task) -> tuple[Any, int]:
        """The samples, and how many they are."""
        self.skipped = ()
        if self._get_batch is not None:
            return self._fetch_at_once(self._get_batch, task)
        if task.places is None and not self._skip_errors:
            samples = self._fetch_plainly(task.indices)
        else:
            samples = self._fetch_each(self._dataset, task)
        return samples, len(samples)

    def _fetch_plainly(self, indices: Any) -> list[Any]:
        """`_fetch_each` with nothing to seed or skip. This loop is much of a small batch's time."""
        samples = []
        dataset = self._dataset
        cancellation = self._cancellation
        for index in indices:
            if cancellation.requested:
                raise Cancelled
            try:
                samples.append(dataset[index])
            except Exception:
                self.where = f"while loading index {index!r}"
                raise
        return samples

    def _fetch_each(self, dataset: Any, task: Task) -> list[Any]:
        samples = []
        places = task.places
        cancellation = self._cancellation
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
        try:
            return self._call(get_batch, task, task.indices), len(task.indices)
        except Exception:
            if not self._skip_errors:
                raise
        # The result need not be a list, so find the good indices and then ask for them together.
        good = self._fetch_each(_Trial(get_batch), task)
        if not good:
            return None, 0
        return self._call(get_batch, task, good), len(good)

    def _call(self, get_batch: Callable[[Any], Any], task: Task, indices: Any) -> Any:
        if task.places:
            self._seed("batch", task.places[0])
        try:
            return get_batch(indices)
        except Exception:
            self.where = f"while loading {describe_indices(indices)}"
            raise


def _batch_getter(dataset: Any) -> Callable[[Any], Any] | None:
    # A Subset always has `__getitems__`. Where that is only a loop, ours can also seed, skip and cancel.
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    if loops_over_items(inner) or not getattr(inner, "__getitems__", None):
        return None
    get_batch: Callable[[Any], Any] = dataset.__getitems__
    return get_batch


class _Trial:
    """Gives an index back if `__getitems__` can load it."""

    def __init__(self, get_batch: Callable[[Any], Any]) -> None:
        self._get_batch = get_batch

    def __getitem__(self, index: Any) -> Any:
        self._get_batch([index])
        return index


class StreamFetcher:
    """Once `ended` is set, the iterator has nothing more and must not be asked again."""

    skipped: Sequence[Skipped] = ()

    def __init__(
        self, iterator: Iterator[Any], size: int, drop_last: bool, cancellation: Cancellation, steps: int = 0
    ) -> None:
        """`steps` is how many batches of this epoch came before the iterator's first."""
        self.iterator = iterator
        self.ended = False
        self.was_empty = False  # the last fetch found nothing at all
        self.where = ""
        self._size = size
        self._drop_last = drop_last
        self._cancellation = cancellation
        self._steps = steps

    def fetch(self, task: Task) -> tuple[Any, int]:
        samples = []
        cancellation = self._cancellation
        self._steps += 1
        try:
            for sample in itertools.islice(_Unwrapped(self.iterator), self._size):
                samples.append(sample)
                if cancellation.requested:
                    raise Cancelled
        except Exception:
            self.where = f"while loading item {(self._steps - 1) * self._size + len(samples)} of its stream"
            # A generator that has raised is finished, though a snapshot of its dataset would not say so.
            self.ended = is_spent_generator(self.iterator)
            raise
        self.ended = len(samples) < self._size
        self.was_empty = not samples
        if self.ended and self._drop_last:
            return samples, 0
        return samples, len(samples)


class _Unwrapped:
    """Keeps a loop from calling an iterator's own `__iter__`, which often rewinds it."""

    __slots__ = ("_iterator",)

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator
