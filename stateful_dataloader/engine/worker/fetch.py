"""Loads the samples of one batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import sub
from time import perf_counter
from types import CoroutineType
from typing import Any, TypeGuard

from torch.utils.data import StackDataset, Subset

from ...errors import DATA_ERRORS, ShardUnavailable, describe_error
from ...introspection.probing import is_spent_generator
from ...protocols import loops_over_items, takes_back
from ..failure import describe_indices
from ..messages import Skipped, Task
from ..pools import Cancellation, Cancelled
from .awaiting import all_awaited, awaited, is_pending
from .config import WorkerConfig
from .context import Sample, WorkerContext, current_sample, running


class Fetcher:
    iterator: Any = None
    ended = False
    skipped: Sequence[Skipped] = ()
    where = ""
    is_timed = False

    def time_samples(self, is_timed: bool) -> None:
        self.is_timed = is_timed

    def durations(self) -> Sequence[float]:
        return ()

    def seed_collation(self, task: Task) -> None:
        """x"""


class MapFetcher(Fetcher):
    """After a fetch, `skipped` has the samples that were left out. After one that raised, `where` has the index."""

    def __init__(
        self,
        dataset: Any,
        config: WorkerConfig,
        cancellation: Cancellation,
        seed: Callable[[str, int], None] | None,
        context: WorkerContext,
        collate_awaits: Callable[[], bool] = lambda: False,
    ) -> None:
        """`seed` is given under `seed=`. Coroutines are left as they are for a `collate_fn` that awaits them."""
        self._collate_awaits = collate_awaits
        self._context = context
        self._dataset = dataset
        self._skip_errors = config.skip_errors
        self._cancellation = cancellation
        self._seed = seed
        self._gets_many = config.batched and gets_many(dataset)
        self._times: list[float] = []  # at which each sample was begun, and the last one ended

    def fetch(self, task: Task) -> tuple[Any, int]:
        """The samples, and how many they are."""
        self.skipped = ()
        if self._gets_many:
            return self._fetch_at_once(task)
        if self._seed is not None or self._skip_errors or self.is_timed:
            samples = self._fetch_each(self._load, task)
            return samples, len(samples)
        # The same with nothing to seed, skip or time. This loop is much of a small batch's time.
        dataset = self._dataset
        cancellation = self._cancellation
        index = None
        try:
            samples = [
                sample if type(sample := dataset[index := each]) is not CoroutineType else self._await(sample)
                for each in task.indices
                if not cancellation.requested
            ]
        except DATA_ERRORS:
            self.where = f"while loading index {index!r}"
            raise
        if cancellation.requested:
            raise Cancelled
        if samples and is_pending(samples[0]):
            samples = list(map(self._await, samples))
        return samples, len(samples)

    def durations(self) -> Sequence[float]:
        """The seconds that each sample of the last fetch took, if each had a call of its own."""
        return () if self._gets_many else list(map(sub, self._times[1:], self._times))

    def seed_collation(self, task: Task) -> None:
        if self._seed is not None and task.places:
            self._seed("collate", task.places[0])

    def _fetch_each(self, load: Callable[[Task, int, Any], Any], task: Task) -> list[Any]:
        samples = []
        cancellation = self._cancellation
        times = self._times = [perf_counter()]
        for offset, index in enumerate(task.indices):
            if cancellation.requested:
                raise Cancelled
            try:
                samples.append(load(task, offset, index))
            except DATA_ERRORS as error:
                self.where = f"while loading index {index!r}"
                if not self._skip_errors:
                    raise
                self.skipped = [*self.skipped, Skipped(offset, f"index {index!r}", describe_error(error))]
            times.append(perf_counter())
        return samples

    def _fetch_at_once(self, task: Task) -> tuple[Any, int]:
        try:
            return self._call(task, task.indices), len(task.indices)
        except DATA_ERRORS:
            if not self._skip_errors:
                raise
        # The result need not be a list, so find the good indices and then ask for them together.
        good = self._fetch_each(self._try_alone, task)
        if not good:
            return None, 0
        return self._call(task, good), len(good)

    def _call(self, task: Task, indices: Any) -> Any:
        try:
            return self._load_all(task, indices)
        except DATA_ERRORS:
            self.where = f"while loading {describe_indices(indices)}"
            raise

    def _load(self, task: Task, offset: int, index: Any) -> Any:
        if self._seed is not None and task.places:
            self._seed("sample", task.places[offset])
        sample = self._dataset[index]
        return self._await(sample) if is_pending(sample) else sample

    def _load_all(self, task: Task, indices: Any) -> Any:
        if self._seed is not None and task.places:
            self._seed("batch", task.places[0])
        return all_awaited(self._dataset.__getitems__(indices), self._await)

    def _try_alone(self, task: Task, offset: int, index: Any) -> Any:
        """Gives the index back if `__getitems__` can load it."""
        if self._seed is not None and task.places:
            self._seed("sample", task.places[offset])
        all_awaited(self._dataset.__getitems__([index]), self._await)
        return index

    def _await(self, value: Any) -> Any:
        if not is_pending(value) or self._collate_awaits():
            return value
        # The event loop's thread learns through this which worker it is running for.
        token = current_sample.set(Sample(self._context, None, "sample", None))
        try:
            return awaited(value)
        finally:
            current_sample.reset(token)


class StreamFetcher(Fetcher):
    """Once `ended` is set, the iterator has nothing more and must not be asked again."""

    def __init__(
        self, iterator: Iterator[Any], size: int, drop_last: bool, cancellation: Cancellation, steps: int = 0
    ) -> None:
        """`steps` is how many batches of this epoch came before the iterator's first."""
        self.iterator = iterator
        self.was_empty = False  # the last fetch found nothing at all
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
        except DATA_ERRORS as error:
            self.where = f"while loading item {(self._steps - 1) * self._size + len(samples)} of its stream"
            # A generator that has raised is finished, though a snapshot of its dataset would not say so.
            self.ended = is_spent_generator(self.iterator)
            if takes_back(self.iterator):
                loses_batch = running.context is not None and running.context.reads_unguarded
                self.iterator._take_back([] if loses_batch and not isinstance(error, ShardUnavailable) else samples)
            elif self.ended and not isinstance(error, ShardUnavailable):
                self.where += ", whose generator has ended with that"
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


def gets_many(dataset: Any) -> bool:
    """Whether its `__getitems__` is more than a loop over single items, which the loader can run for itself."""
    while is_plain_subset(dataset):
        dataset = dataset.dataset
    if _keeps_methods_of(StackDataset, dataset):
        return any(
            map(gets_many, dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
        )
    return not loops_over_items(dataset) and bool(getattr(dataset, "__getitems__", None))


def is_plain_subset(dataset: object) -> TypeGuard[Subset[Any]]:
    return _keeps_methods_of(Subset, dataset)


def _keeps_methods_of(wrapper: type, dataset: object) -> bool:
    """A subclass counts for as long as it leaves torch's ways of loading alone."""
    names = "__getitem__", "__getitems__"
    return all(getattr(type(dataset), name, None) is getattr(wrapper, name) for name in names)
