"""An epoch's last few fetches, for a trainer that is behind the loader because a wrapper reads ahead."""

from __future__ import annotations

from collections import deque

from ...checkpoint.records import EpochState
from ...errors import StateError
from ..user_state.changes import MAX_ITEMS, ContentsWatch
from .lifecycle import EpochStatus
from .user_objects import UserObjects

MAX_BATCHES_BACK = 16


class History:
    """Each entry is the status as a fetch began. The states are values, so keeping them costs no copy."""

    def __init__(self) -> None:
        self._fetches: deque[EpochStatus] = deque()
        self.reach_back(MAX_BATCHES_BACK)

    def reach_back(self, batches: int) -> None:
        self._reach = max(batches, MAX_BATCHES_BACK)
        self._fetches = deque(self._fetches, maxlen=self._reach + 1)  # and the one that met the end
        self.add = self._fetches.append

    def after(self, batches: int, now: EpochStatus) -> EpochStatus | None:
        """None if that is the present. Raises `StateError` if it is out of reach."""
        delivered = batches_of(now)
        fetches = list(self._fetches)
        if now.rng_before is not None:
            del fetches[-1:]  # It has not delivered.
        if batches == delivered and not now.state.finished:
            return None
        for status in fetches:
            if batches_of(status) == batches and delivered - batches <= self._reach:
                return status
        if now.state.finished and not (fetches or batches):  # The epoch is yet to begin.
            return None
        reached = [count for count in map(batches_of, fetches) if delivered - count <= self._reach]
        raise StateError(
            f"there is no state after {batches} batches: the loader has delivered {delivered} in this epoch, and can "
            f"go back to {min(reached, default=delivered)}. It keeps the last {self._reach}. after_batch counts "
            "from the start of the epoch as loader.progress.batches does, with those from before a resume"
        )


class TrainerChanges:
    """Tells whether the trainer may have changed its dataset or sampler between two fetches.

    A state from before a wrapper's read-ahead must hold such a change, and the last step's snapshot does not.
    A sampler or a map-style dataset often has its state for the trainer to steer it by, so it always counts as changed.
    A stream's may be a whole shuffle buffer, too much to take for each batch, so the stream is watched.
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
        # What has more items than the snapshot has bytes is no part of the state. It is the stream's data.
        snapshot = state.workers[0].user_state
        self._contents.note(longest=max(MAX_ITEMS, len(snapshot.data) if snapshot else 0))
        self._are_pending &= bool(state.workers[0].steps_to_replay)

    def are_unsaved(self, state: EpochState) -> bool:
        """Whether the committed `state` may lack some. Asked as a fetch begins."""
        has_dataset = not state.config.num_workers and self._objects.dataset.has_state()
        if not self._is_stream:
            return has_dataset or bool(state.sampler and state.sampler.worker and self._objects.sampler.has_state())
        if self._contents is not None and self._contents.has_changed():
            self._are_pending = True
        return has_dataset and self._are_pending and not self._objects.dataset.starts_afresh()


def batches_of(status: EpochStatus) -> int:
    return status.state.batches + status.skip
