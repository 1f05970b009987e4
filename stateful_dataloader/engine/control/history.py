"""What `state_dict(after_batch=n)` needs: the states before an epoch's last few fetches.

A wrapper such as a prefetcher may have taken batch 12 from the loader while the model is still at batch 10.
"""

from __future__ import annotations

from collections import deque

from ...checkpoint.records import EpochState
from ...errors import StateError
from ..user_state.changes import MAX_ITEMS, ContentsWatch
from .lifecycle import EpochStatus
from .user_objects import UserObjects

MAX_BATCHES_BACK = 16


class History:
    """Keeps the `EpochStatus` from just before each recent fetch, for `state_dict(after_batch=n)`.

    A status is immutable, so it is kept without copying.
    """

    def __init__(self) -> None:
        self._fetches: deque[EpochStatus] = deque()
        self.reach_back(MAX_BATCHES_BACK)

    def reach_back(self, batches: int) -> None:
        self._batches_kept = max(batches, MAX_BATCHES_BACK)
        # One extra entry, for the fetch that finds the epoch's end and delivers no batch.
        self._fetches = deque(self._fetches, maxlen=self._batches_kept + 1)
        self.add = self._fetches.append  # bound here, since it is called for every batch

    def after(self, batches: int, now: EpochStatus) -> EpochStatus | None:
        """Return the status that the epoch had after `batches` batches, or None if the present one, `now`, will do.

        Raises `StateError` if that point is too far back to have been kept, or has not been reached.
        """
        delivered = batches_of(now)
        fetches = list(self._fetches)
        if now.rng_before is not None:
            del fetches[-1:]  # The last fetch is still under way, or has failed.
        if batches == delivered and not now.state.finished:
            return None
        for status in fetches:
            if batches_of(status) == batches and delivered - batches <= self._batches_kept:
                return status
        # The next epoch is yet to begin, so the present state is the one after 0 of its batches.
        if now.state.finished and not (fetches or batches):
            return None
        reached = [count for count in map(batches_of, fetches) if delivered - count <= self._batches_kept]
        raise StateError(
            f"there is no state after {batches} batches: the loader has delivered {delivered} in this epoch, and can "
            f"go back to {min(reached, default=delivered)}. It keeps the last {self._batches_kept}. after_batch counts "
            "from the start of the epoch as loader.progress.batches does, with those from before a resume"
        )


class TrainerChanges:
    """Tells whether the trainer may have changed its dataset or sampler between two fetches.

    The snapshot taken with the last batch lacks such a change, so `state_dict(after_batch=n)` needs a fresh one from
    before the next fetch. A sampler or a map-style dataset that has a `state_dict()` always counts as changed, since
    trainers often adjust those. A stream's state may hold a whole shuffle buffer, which is too costly to snapshot twice
    for each batch, so a stream counts as changed only if its attributes have changed.
    """

    def __init__(self, objects: UserObjects, is_stream: bool) -> None:
        self._objects = objects
        self._is_stream = is_stream
        self._contents: ContentsWatch | None = None
        self._are_pending = True

    def after_fetch(self, state: EpochState) -> None:
        dataset = self._objects.dataset
        if not self._is_stream or state.config.num_workers or not dataset.has_state() or dataset.starts_afresh():
            self._contents = None
            return
        self._contents = self._contents or ContentsWatch(dataset.search.roots)
        # Do not watch a container that has more items than the stream's snapshot has bytes. It cannot be part of the
        # saved state, so it must be the stream's data.
        snapshot = state.workers[0].user_state
        self._contents.note(longest=max(MAX_ITEMS, len(snapshot.data) if snapshot else 0))
        self._are_pending &= bool(state.workers[0].steps_to_replay)

    def are_unsaved(self, state: EpochState) -> bool:
        """Whether `state` may lack a change that the script has made to its dataset or sampler since the last batch."""
        has_dataset = not state.config.num_workers and self._objects.dataset.has_state()
        if not self._is_stream:
            return has_dataset or bool(state.sampler and state.sampler.worker and self._objects.sampler.has_state())
        if self._contents is not None and self._contents.has_changed():
            self._are_pending = True
        return has_dataset and self._are_pending and not self._objects.dataset.starts_afresh()


def batches_of(status: EpochStatus) -> int:
    """Return the epoch's count of delivered batches, and of those that `loader.skip()` has passed or will pass over."""
    return status.state.delivered + status.skip
