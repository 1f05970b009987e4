"""Warnings for a plain `accelerator.prepare(loader)`, which Transformers' `Trainer` calls too.

That call does two harmful things silently. It replaces our loader by one of Accelerate's, so our `state_dict()` never
advances. And it splits a stream between the ranks even if it is split already. `integrations/` has the replacements.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

from ..errors import ResumeWarning
from ..introspection.walk import walk
from ..ranks import Rank

_REMEDY = (
    "Use prepare(accelerator, loader) from stateful_dataloader.integrations.accelerate, or StatefulTrainer from "
    "stateful_dataloader.integrations.transformers"
)


class ReplacementProbe:
    """A descriptor that warns when Accelerate is about to replace the loader. Reading it raises `AttributeError`.

    It is the loader's attribute `_is_accelerate_prepared`, which `accelerator.prepare` reads just before it builds a
    loader of its own.
    """

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: object, kind: type | None = None) -> Any:
        if loader is not None and _is_running():
            warnings.warn(
                "accelerator.prepare() replaces a StatefulDataLoader by another loader, so this one's state_dict() "
                f"will not move, and a resume will repeat data. {_REMEDY}. "
                "A loader that needs no state can be torch's",
                ResumeWarning,
                stacklevel=2,
            )
        raise AttributeError(self._name)


def warn_if_shared_out_again(stream: object, share: Rank) -> None:
    """Warn if `stream` reads only one rank's `share`, and the Accelerate loader that is iterating splits it again."""
    if share.world_size == 1 or not _is_running():
        return
    loader = sys.modules["accelerate.state"].GradientState().active_dataloader
    is_accelerates = type(loader).__module__.startswith("accelerate.")
    if is_accelerates and _shares_out(loader) and any(part is stream for _, part in walk(loader.dataset)):
        warnings.warn(
            f"Most of the data will never be read: this {type(stream).__name__} reads one rank's share, and "
            f"accelerator.prepare(), which the plain Trainer calls too, shares that out again. {_REMEDY}. "
            "For a Trainer's evaluation, give the stream rank=0 and world_size=1",
            stacklevel=4,
        )


def _is_running() -> bool:
    """Whether the training script has set Accelerate up, as by creating an `Accelerator`. This imports nothing."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def _shares_out(loader: Any) -> bool:
    """Whether one of Accelerate's loaders splits its stream between the processes, by dispatching or by sharding."""
    return type(loader).__name__ == "DataLoaderDispatcher" or type(loader.dataset).__name__ == "IterableDatasetShard"
