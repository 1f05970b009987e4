"""The settings that a worker is given once, for its whole life."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...checkpoint.sharing import copies_of
from ...ranks import ONLY_RANK, Rank
from ..settings import Interval, Partitions, Resume


class WorkerConfig(NamedTuple):
    """The settings that all of a loader's workers have in common. Under `spawn` they are pickled."""

    collate_fn: Callable[[Any], Any]
    role: str = "dataset"  # what the worker runs, "dataset" or "sampler"; also used in error messages
    is_stream: bool = False
    batched: bool = False  # `collate_fn` takes a list of samples, not one
    batch_size: int = 1  # for a stream only; a map-style dataset's tasks list their indices
    drop_last: bool = False
    worker_init_fn: Callable[[int], None] | None = None
    num_workers: int = 0  # 0 for the worker that runs on the user's own object, in the main process
    base_seed: int = 0
    seeded: bool = False  # `seed=` was given
    seeds_private: bool = True  # whether `seed=` also seeds the generators that a map-style dataset holds
    rank: Rank = ONLY_RANK
    interval: Interval = "auto"  # `snapshot_every_n_steps`, or None for no snapshots in mid-epoch
    resume: Resume = "auto"
    skip_errors: bool = False  # `on_error="skip"`
    carries_over: bool = False  # whether the next epoch reuses this worker's dataset, as with `persistent_workers`
    has_mid_epoch_state: bool = True  # False if the user's `state_dict()` is valid only between epochs
    # Set if the dataset is a `Partitioned`, which runs a fixed number of copies of a stream, spread over the ranks.
    # Each copy then counts as one worker, even if several share a process.
    partitions: Partitions | None = None
    threads: int = 1  # `threads_per_worker`
    max_workers: int | None = None

    @property
    def shown_workers(self) -> int:
        """The `num_workers` that the dataset sees in `get_worker_info()`."""
        return self.partitions.copies if self.partitions else self.num_workers

    def shown_id(self, number: int) -> int:
        """Return the `id` that worker `number` sees in `get_worker_info()`.

        Each copy of a `Partitioned` stream is one worker, and its `id` counts over the copies of all ranks.
        """
        return copies_of(self.partitions.rank, self.partitions.copies)[number] if self.partitions else number

    @property
    def seeds_each_sample(self) -> bool:
        return self.seeded and not self.is_stream
