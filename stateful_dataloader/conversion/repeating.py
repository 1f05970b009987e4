"""Loaders that keep their workers by wrapping their sampler in one that repeats it for ever.

They hold one iterator, and their `__iter__` takes an epoch's worth of batches from it. Here those become real epochs on
persistent workers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from ..engine.settings import Settings
from ..loader import StatefulDataLoader
from ..probing import attribute, length_of

CURRENT = "_loader_current_epoch"


def repeats_its_sampler(loader: DataLoader[Any]) -> bool:
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    length = length_of(attribute(outer, "sampler"))
    if length is None or hasattr(outer, "__len__") or type(loader).__iter__ is DataLoader.__iter__:
        return False
    return length_of(loader) == length


class _EpochIsOver(Exception):
    """It is no `StopIteration`, which a generator would turn into an error."""


class CurrentEpoch(Iterator[Any]):
    """Stands in for the endless iterator. A resumed epoch is shorter than its owner expects."""

    epoch: Iterator[Any] | None = None

    @staticmethod
    def of(loader: object) -> CurrentEpoch:
        current: CurrentEpoch = vars(loader)[CURRENT]
        return current

    def __next__(self) -> Any:
        for batch in self.epoch or ():
            return batch
        raise _EpochIsOver

    def __reduce__(self) -> tuple[Any, ...]:
        return CurrentEpoch, ()


class UnderRepeating(StatefulDataLoader[Any]):
    """What such a loader's `super()` is."""

    def __iter__(self) -> Any:
        return CurrentEpoch.of(self)

    def _get_iterator(self) -> Any:
        """They call it to have new workers, which see a change to the dataset."""
        StatefulDataLoader.close(self)
        return CurrentEpoch.of(self)

    def _loader_adjust(self, settings: Settings) -> Settings:
        settings = settings._replace(persistent_workers=settings.num_workers > 0)
        if settings.batch_sampler is None:
            return settings._replace(sampler=settings.sampler.sampler)
        return settings._replace(batch_sampler=settings.batch_sampler.sampler)


class EpochByEpoch:
    """Comes before such a loader's own class."""

    def __iter__(self: Any) -> Iterator[Any]:
        current = CurrentEpoch.of(self)
        epoch = current.epoch = StatefulDataLoader._get_iterator(self)
        try:
            yield from super().__iter__()  # type: ignore[misc]
        except _EpochIsOver:
            return
        next(epoch, None)  # They count batches, and never ask for the end.
