"""torch's `DistributedSampler`, with `state_dict` and `load_state_dict` added.

The loader resumes torch's own sampler as it is. This one is for code that asks the sampler for its state itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch.utils.data import DistributedSampler

from .counting import CountingSampler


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
