"""MosaicML's `StreamingDataset`."""

from __future__ import annotations

from .library import REPLAYED, LibraryAdapter, is_from

_ARGUMENTS = (
    "The dataset's own state is not used: MosaicML's state_dict() takes counts that only its own loader keeps. "
    f"{REPLAYED} For a fast resume, use that loader"
)


class MosaicAdapter(LibraryAdapter):
    """The adapter for MosaicML's streams, which are resumed by reading the epoch again.

    Such a stream keeps the number of its next epoch in memory that all workers on a machine share. They wait for each
    other at their first item, and one of them then adds 1 to it.
    """

    package = "streaming"
    epoch_attribute = "next_epoch"
    first_count = 0

    def starts_together(self) -> bool:
        return bool(self._objects)

    def why_replayed(self) -> str | None:
        return _ARGUMENTS if self._objects else None

    def why_split_by_rank(self) -> str | None:
        return "MosaicML's streams always do" if self._objects else None

    def _belongs_to_library(self, value: object) -> bool:
        return is_from(value, "streaming.base.dataset")
