"""An epoch's last few fetches, for a trainer that is behind the loader because a wrapper reads ahead."""

from __future__ import annotations

from collections import deque

from ..errors import StateError
from .lifecycle import EpochStatus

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


def batches_of(status: EpochStatus) -> int:
    return status.state.batches + status.skip
