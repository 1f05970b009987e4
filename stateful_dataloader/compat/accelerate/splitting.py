"""How `accelerator.prepare(loader)` divides data among processes. It does so even if that is divided already."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from ...engine.adapter import StateAdapter
from ...introspection.walk import walk
from ...ranks import Rank

REMEDY = (
    "Use prepare(accelerator, loader) from stateful_dataloader.integrations.accelerate, or StatefulTrainer from "
    "stateful_dataloader.integrations.transformers"
)


class AccelerateAdapter(StateAdapter):
    """Recognises the batch sampler with which Accelerate gives each process its part of every step."""

    def shares_one_order(self) -> bool:
        kind = type(self._target)
        return (kind.__module__, kind.__name__) == ("accelerate.data_loader", "BatchSamplerShard")


def warn_if_shared_out_again(stream: object, share: Rank) -> None:
    """Warn if `stream` reads only one rank's `share`, and the Accelerate loader that is iterating splits it again."""
    if share.world_size == 1 or not is_running():
        return
    loader = sys.modules["accelerate.state"].GradientState().active_dataloader
    is_accelerates = type(loader).__module__.startswith("accelerate.")
    if is_accelerates and _shares_out(loader) and any(part is stream for _, part in walk(loader.dataset)):
        warnings.warn(
            f"Most of the data will never be read: this {type(stream).__name__} reads one rank's share, and "
            f"accelerator.prepare(), which the plain Trainer calls too, shares that out again. {REMEDY}. "
            "For a Trainer's evaluation, give the stream rank=0 and world_size=1",
            stacklevel=4,
        )


def is_running() -> bool:
    """Whether the training script has set Accelerate up, as by creating an `Accelerator`. This imports nothing."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def _shares_out(loader: Any) -> bool:
    """Whether one of Accelerate's loaders splits its stream between the processes, by dispatching or by sharding."""
    return type(loader).__name__ == "DataLoaderDispatcher" or type(loader.dataset).__name__ == "IterableDatasetShard"
