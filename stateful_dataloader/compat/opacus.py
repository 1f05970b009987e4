"""Opacus, whose `BatchMemoryManager` cuts each logical batch into several physical ones.

As its sampler yields a physical batch, it queues a signal in the optimizer: whether to only accumulate that batch's
gradients, or to step. A resume iterates the sampler again, so the queue has to be put right afterwards.
"""

from __future__ import annotations

from typing import Any

from ..engine.adapter import StateAdapter
from .host import Host, instances_of
from .library import is_from

_MID_BATCH = (
    "A resume from this state will not be exact: Opacus is inside a logical batch, whose gradients no checkpoint "
    "holds. Save only after a step that the optimizer has not skipped, which optimizer.attach_step_hook() can tell."
)


class OpacusAdapter(StateAdapter):
    """Gives the engine the optimizer's queue, if the target is the sampler of a `BatchMemoryManager`."""

    def __init__(self, target: Any) -> None:
        self._optimizer = target.optimizer if is_from(target, "opacus.utils.batch_memory_manager") else None

    def read_signals(self) -> tuple[int, ...] | None:
        return None if self._optimizer is None else tuple(map(int, self._optimizer._step_skip_queue))

    def write_signals(self, signals: tuple[int, ...]) -> None:
        if self._optimizer is not None:
            self._optimizer._step_skip_queue[:] = map(bool, signals)

    def why_save_is_inexact(self) -> str | None:
        return _MID_BATCH if self._optimizer is not None and self._optimizer._is_last_step_skipped else None


class OpacusHost(Host):
    """Finds the loader that `make_private` builds in place of the one that it is given."""

    library = "Opacus"
    remedy = "Convert the loader that Opacus returns with make_stateful(), and save that"

    @classmethod
    def has_replaced(cls, loader: Any) -> bool:
        theirs = instances_of(["opacus.data_loader"], "DPDataLoader")
        is_theirs = (
            any(each is loader for each in theirs) or OpacusAdapter(loader.batch_sampler).read_signals() is not None
        )
        return not is_theirs and any(vars(each).get("dataset") is loader.dataset for each in theirs)
