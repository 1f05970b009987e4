"""Loads the samples of one batch, from a map-style dataset or a stream. These match torch's two fetchers.

    fetcher = StreamFetcher(iter(range(5)), 2, False, cancellation)
    fetcher.fetch(task)    # ([0, 1], 2)
    fetcher.fetch(task)    # ([2, 3], 2)
    fetcher.fetch(task)    # ([4], 1), and `fetcher.ended` is true

Unlike torch's, they can be cancelled between two samples, and they say which sample failed. The map-style one also
seeds, skips, times and awaits samples.
"""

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
from .context import WorkerContext, current_sample, running
from .sample import Sample


class Fetcher:
    """What the two fetchers have in common. `fetch(task)` returns the samples and their count, and sets the fields."""

    iterator: Any = None  # None for a map-style dataset
    steps = 0  # how many batches a stream has been asked for in this epoch
    ended = False  # whether the stream has run out, after which its iterator must not be asked again
    skipped: Sequence[Skipped] = ()  # the samples that `on_error="skip"` left out of the last fetch
    where = ""  # the sample that last raised, as in "while loading index 3"
    is_timed = False  # whether to time each sample, which only a map-style dataset's fetcher does

    def time_samples(self, is_timed: bool) -> None:
        self.is_timed = is_timed

    def durations(self) -> Sequence[float]:
        """Return the seconds that each sample of the last timed fetch took, or `()` if it cannot tell them apart."""
        return ()

    def seed_collation(self, task: Task) -> None:
        """Under `seed=`, seed the generators for `collate_fn`. Streams skip this: they are seeded once per epoch."""


class MapFetcher(Fetcher):
    """Loads a task's indices from a map-style dataset, with `__getitems__` if it has that."""

    def __init__(
        self,
        dataset: Any,
        config: WorkerConfig,
        cancellation: Cancellation,
        seed: Callable[[str, int], None] | None,
        context: WorkerContext,
        collate_awaits: Callable[[], bool] = lambda: False,
    ) -> None:
        """`seed` seeds the generators for each sample, and is None if the loader has no seed.

        An `async` dataset's samples are coroutines, which this class awaits. If `collate_awaits()` says that the user's
        `collate_fn` does that itself, they are passed on to it as they are.
        """
        self._collate_awaits = collate_awaits
        self._context = context
        self._dataset = dataset
        self._skip_errors = config.skip_errors
        self._cancellation = cancellation
        self._seed = seed
        self._gets_many = config.batched and gets_many(dataset)
        self._times: list[float] = []  # when each sample of the last fetch began, and when the last one ended

    def fetch(self, task: Task) -> tuple[Any, int]:
        self.skipped = ()
        if self._gets_many:
            return self._fetch_at_once(task)
        if self._seed is not None or self._skip_errors or self.is_timed:
            samples = self._fetch_each(self._load, task)
            return samples, len(samples)
        # With nothing to seed, skip or time, use an inlined `_fetch_each`: its overhead would dominate a small batch.
        dataset = self._dataset
        cancellation = self._cancellation
        index = None
        samples = []
        try:
            for index in task.indices:
                if cancellation.requested:
                    break
                sample = dataset[index]
                if type(sample) is CoroutineType:
                    sample = self._await(sample)
                samples.append(sample)
        except DATA_ERRORS:
            self.where = f"while loading index {index!r}"
            raise
        if cancellation.requested:
            raise Cancelled
        if samples and is_pending(samples[0]):
            samples = list(map(self._await, samples))
        return samples, len(samples)

    def durations(self) -> Sequence[float]:
        return () if self._gets_many else list(map(sub, self._times[1:], self._times))

    def seed_collation(self, task: Task) -> None:
        if self._seed is not None and task.places:
            self._seed("collate", task.places[0])

    def _fetch_each(self, load: Callable[[Task, int, Any], Any], task: Task) -> list[Any]:
        """Call `load` for each index, timing it, and skipping failures under `on_error="skip"`."""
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
        """Load the batch with one call of `__getitems__`."""
        try:
            return self._call(task, task.indices), len(task.indices)
        except DATA_ERRORS:
            if not self._skip_errors:
                raise
        # Some sample is bad. `__getitems__` need not return a list, so single results cannot be joined: find the good
        # indices one by one, and then ask for those together.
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
        """Return `index` if `__getitems__` can load it alone, and otherwise raise the dataset's error."""
        if self._seed is not None and task.places:
            self._seed("sample", task.places[offset])
        all_awaited(self._dataset.__getitems__([index]), self._await)
        return index

    def _await(self, value: Any) -> Any:
        if not is_pending(value) or self._collate_awaits():
            return value
        # `current_sample` lets `get_worker_info()` find this worker from the event loop's thread.
        token = current_sample.set(Sample(self._context, None, "sample", None))
        try:
            return awaited(value)
        finally:
            current_sample.reset(token)


class StreamFetcher(Fetcher):
    """Takes `size` items at a time from a stream's iterator."""

    def __init__(
        self, iterator: Iterator[Any], size: int, drop_last: bool, cancellation: Cancellation, steps: int = 0
    ) -> None:
        """`steps` counts the epoch's batches before `iterator` began, so that an error can give the item's number."""
        self.iterator = iterator
        self.was_empty = False  # whether the last fetch found no item at all
        self._size = size
        self._drop_last = drop_last
        self._cancellation = cancellation
        self.steps = steps

    def fetch(self, task: Task) -> tuple[Any, int]:
        samples = []
        cancellation = self._cancellation
        size = task.size or self._size
        self.steps += 1
        try:
            for sample in itertools.islice(_Unwrapped(self.iterator), size):
                samples.append(sample)
                if cancellation.requested:
                    raise Cancelled
        except DATA_ERRORS as error:
            item = f"batch {self.steps}" if task.size else f"item {(self.steps - 1) * size + len(samples)}"
            self.where = f"while loading {item} of its stream"
            # A Python generator that has raised yields nothing more. Record that, since `state_dict()` will not.
            self.ended = is_spent_generator(self.iterator)
            # This package's streams take back the samples of the failed batch and yield them again, so that none is
            # lost. Checkpoint formats 1 to 3 dropped those samples, unless the error was an unreachable file. An epoch
            # resumed from such a checkpoint (`has_old_read_rules`) does the same, to stay exact.
            if takes_back(self.iterator):
                loses_batch = running.context is not None and running.context.has_old_read_rules
                self.iterator._take_back([] if loses_batch and not isinstance(error, ShardUnavailable) else samples)
            elif self.ended and not isinstance(error, ShardUnavailable):
                self.where += ", whose generator has ended with that"
            raise
        self.ended = len(samples) < size
        self.was_empty = not samples
        if self.ended and self._drop_last:
            return samples, 0
        return samples, len(samples)


class _Unwrapped:
    """Hands an iterator to a loop without calling the iterator's own `__iter__`, which often rewinds it."""

    __slots__ = ("_iterator",)

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


def gets_many(dataset: Any) -> bool:
    """Whether to load batches with the dataset's `__getitems__`.

    False if `__getitems__` only loops over single items, as in a `Subset` of a plain dataset. The loader then runs the
    loop itself, so that it can seed each sample, skip a failing one, and read several in threads.
    """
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
    """Whether the dataset loads samples with the methods of torch's class `wrapper`, and overrides neither."""
    names = "__getitem__", "__getitems__"
    return all(getattr(type(dataset), name, None) is getattr(wrapper, name) for name in names)
