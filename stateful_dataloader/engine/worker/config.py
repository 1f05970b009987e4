"""What a worker is told once, for its whole life."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...checkpoint.sharing import copies_of
from ...ranks import ONLY_RANK, Rank
from ..settings import Interval, Partitions, Resume


class WorkerConfig(NamedTuple):
    """It is the same for all of a loader's workers. Under `spawn` it is pickled."""

    collate_fn: Callable[[Any], Any]
    role: str = "dataset"  # for messages
    is_stream: bool = False
    batched: bool = False  # `collate_fn` takes a list of samples, not one
    batch_size: int = 1  # of a stream
    drop_last: bool = False
    worker_init_fn: Callable[[int], None] | None = None
    num_workers: int = 0  # 0 for the one that works on the user's own object, in the main process
    base_seed: int = 0
    seeded: bool = False  # `seed=` was given
    seeds_private: bool = True  # and then it also seeds the generators that a map-style dataset holds
    rank: Rank = ONLY_RANK
    interval: Interval = "auto"  # between snapshots
    resume: Resume = "auto"
    keeps_check_batches: bool = False  # A resume may make its batches again.
    skip_errors: bool = False
    carries_over: bool = False  # the workers outlive an epoch, so what they end with matters
    has_mid_epoch_state: bool = True  # if not, the object's own state holds between epochs only
    partitions: Partitions | None = None
    threads: int = 1  # reads in flight
    max_workers: int | None = None

    @property
    def shown_workers(self) -> int:
        """How many workers the dataset is told that there are."""
        return self.partitions.copies if self.partitions else self.num_workers

    def shown_id(self, number: int) -> int:
        """And which of them it is told that it is."""
        return copies_of(self.partitions.rank, self.partitions.copies)[number] if self.partitions else number

    @property
    def seeds_each_sample(self) -> bool:
        return self.seeded and not self.is_stream
