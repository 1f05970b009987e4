"""litdata's `StreamingDataset`."""

from __future__ import annotations

from ..introspection.probing import attribute
from ..protocols import needs_arguments
from .library import REPLAYED, LibraryAdapter

_ARGUMENTS = (
    "The dataset's own state is not used: its state_dict() takes arguments, as litdata's does, which only its own "
    f"loader can supply. {REPLAYED} For a fast resume, use that loader"
)


class LitDataAdapter(LibraryAdapter):
    """The adapter for litdata's streams, which are resumed by reading the epoch again.

    Their `state_dict` takes counts that only litdata's own loader keeps, so it cannot be called from here.
    """

    package = "litdata"
    epoch_attribute = "current_epoch"
    first_count = 1

    def why_split_by_rank(self) -> str | None:
        is_split = any(hasattr(part, "distributed_env") for part in self._objects.values())
        return "litdata's streams always do" if is_split else None

    def why_replayed(self) -> str | None:
        # This covers any dataset whose `state_dict` takes arguments, such as a user's wrapper that forwards them.
        return _ARGUMENTS if needs_arguments(attribute(self._target, "state_dict")) else None
