"""Plain `accelerator.prepare(loader)`, which Transformers' `Trainer` calls too, where it can be seen from here."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from ..errors import ResumeWarning
from ..introspection.walk import walk
from ..ranks import Rank

_ADAPTERS = (
    "Use prepare(accelerator, loader) from stateful_dataloader.integrations.accelerate, or StatefulTrainer from "
    "stateful_dataloader.integrations.transformers"
)


class ReplacementProbe:
    """Stands for the attribute that Accelerate looks for on a loader just before it builds one of its own instead."""

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: object, kind: type | None = None) -> Any:
        if loader is not None and _is_running():
            warnings.warn(
                "accelerator.prepare() replaces a StatefulDataLoader by another loader, so this one's state_dict() "
                f"will not move, and a resume will repeat data. {_ADAPTERS}. "
                "A loader that needs no state can be torch's",
                ResumeWarning,
                stacklevel=2,
            )
        raise AttributeError(self._name)


def warn_if_shared_out_again(stream: object, share: Rank) -> None:
    """Accelerate's own loaders take any stream for the whole data."""
    if share.world_size == 1 or not _is_running():
        return
    loader = sys.modules["accelerate.state"].GradientState().active_dataloader
    is_accelerates = type(loader).__module__.startswith("accelerate.")
    if is_accelerates and _shares_out(loader) and any(part is stream for _, part in walk(loader.dataset)):
        warnings.warn(
            f"Most of the data will never be read: this {type(stream).__name__} reads one rank's share, and "
            f"accelerator.prepare(), which the plain Trainer calls too, shares that out again. {_ADAPTERS}. "
            "For a Trainer's evaluation, give the stream rank=0 and world_size=1",
            stacklevel=4,
        )


def _is_running() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def _shares_out(loader: Any) -> bool:
    return type(loader).__name__ == "DataLoaderDispatcher" or type(loader.dataset).__name__ == "IterableDatasetShard"
