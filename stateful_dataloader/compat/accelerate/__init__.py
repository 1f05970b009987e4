"""Accelerate's own `accelerator.prepare(loader)`, which Transformers' `Trainer` calls too.

That call replaces a loader by one of Accelerate's, so the original never moves. `integrations/` has the alternatives.
With `use_stateful_dataloader=True` and `replace_torchdata()`, the replacement is a wrapper around a new loader of ours.

    splitting.py   how Accelerate divides data among processes, and a warning if it is divided already
    wrapper.py     the state of that wrapper
"""

from __future__ import annotations

from typing import Any

from ..callers import find_caller
from ..host import Host
from .splitting import REMEDY, AccelerateAdapter, warn_if_shared_out_again
from .wrapper import WrapperState, add_hooks


class AccelerateHost(Host):
    """Takes charge of the state of a wrapper that is building the loader."""

    replacers = (("accelerate.data_loader", "prepare_data_loader"), ("accelerate.data_loader", "skip_first_batches"))
    remedy = REMEDY

    @classmethod
    def after_init(cls, loader: Any) -> None:
        building = find_caller(["accelerate.data_loader"], "__init__")
        if building is None or not building.f_locals.get("use_stateful_dataloader"):
            return
        WrapperState(building.f_locals["self"], loader)
        if preparing := find_caller(["accelerate.accelerator"], "prepare_data_loader"):
            add_hooks(preparing.f_locals["self"])


__all__ = ["AccelerateAdapter", "AccelerateHost", "warn_if_shared_out_again"]
