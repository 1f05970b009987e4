"""Tells whether the trainer may have changed its dataset or sampler between two fetches."""

from __future__ import annotations

from ..checkpoint.records import EpochState
from .contents import MAX_ITEMS, Contents
from .user_objects import UserObjects


class TrainerChanges:
    """A state from before a wrapper's read-ahead must hold them, and the last step's snapshot does not.

    A sampler or a map-style dataset often has its state for the trainer to steer it by, so it always counts as changed.
    A stream's may be a whole shuffle buffer, too much to take for each batch, so the stream is watched.
    """

    def __init__(self, objects: UserObjects, is_stream: bool) -> None:
        self._objects = objects
        self._is_stream = is_stream
        self._contents: Contents | None = None
        self._are_pending = True

    def after_fetch(self, state: EpochState) -> None:
        dataset = self._objects.dataset
        if not self._is_stream or state.config.num_workers or not dataset.has_state() or dataset.starts_afresh():
            self._contents = None
            return
        if self._contents is None or self._contents.is_outdated():
            self._contents = Contents(dataset.search.roots)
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
