"""A distributed sampler that can save its place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch.utils.data import DistributedSampler

from .counting import CountingSampler


class StatefulDistributedSampler(CountingSampler, DistributedSampler[int]):
    """torch's `DistributedSampler`, with the same arguments and order, that saves its epoch and its position.

    Outside a loader, a loaded position holds only for the saved epoch, so call `set_epoch` for the next.
    """

    def __iter__(self) -> Iterator[int]:
        return self._count(lambda start: itertools.islice(DistributedSampler.__iter__(self), start, None))

    def _same_order_as(self) -> type:
        return DistributedSampler
