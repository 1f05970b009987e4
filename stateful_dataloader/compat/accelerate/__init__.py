"""Accelerate's own `accelerator.prepare(loader)`, which Transformers' `Trainer` calls too.

That call replaces a loader by one of Accelerate's, so the original never moves. `integrations/` has the alternatives.
With `use_stateful_dataloader=True` and `replace_torchdata()`, the replacement is a wrapper around a new loader of ours.

    splitting.py   how Accelerate divides data among processes, and a warning if it is divided already
    wrapper.py     the state of that wrapper
    padding.py     the samples with which that wrapper pads an epoch's last step
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from ...engine.settings import samplers_in
from ..host import Host, even_if_frozen, instances_of
from ..torchdata import is_replaced_by
from .splitting import REMEDY, AccelerateAdapter, is_running, warn_if_shared_out_again
from .wrapper import WrapperState, add_hooks

_MODULES = ["accelerate.data_loader"]


class AccelerateHost(Host):
    """Notices that Accelerate replaces the loader, or takes charge of the state of a wrapper that has built it."""

    library = "Accelerate"
    remedy = REMEDY
    probe = "_is_accelerate_prepared"
    _original: ClassVar[Callable[[], Any]] = type(None)  # returns the loader that is being replaced, or None

    @classmethod
    def is_probing(cls) -> bool:
        return is_running()

    @classmethod
    def before_replacing(cls, loader: Any) -> None:
        cls._original = weakref.ref(loader)

    @classmethod
    def has_replaced(cls, loader: Any) -> bool:
        # `skip_first_batches` does not read the probe, but builds its loader around our batch sampler.
        if loader.batch_sampler is None or not is_running():
            return False
        skipping = instances_of(_MODULES, "SkipBatchSampler")
        return any(link is loader.batch_sampler for each in skipping for link in samplers_in(each).values())

    @classmethod
    def before_first_save(cls, loader: Any) -> None:
        # A wrapper takes a state as soon as it has built its loader.
        wrappers = instances_of(_MODULES, "DataLoaderAdapter") if is_replaced_by(type(loader)) else []
        for wrapper in wrappers:
            if vars(wrapper).get("base_dataloader") is loader:
                original, cls._original = cls._original(), type(None)
                # Accelerate passes on only torch's arguments. It may have wrapped the dataset, to share it out.
                datasets = loader.dataset, getattr(loader.dataset, "dataset", None)
                if original is not None and any(each is original.dataset for each in datasets):
                    loader._loader_take_arguments(original)
                WrapperState(wrapper, loader).install()
                for accelerator in even_if_frozen(lambda: instances_of(["accelerate.accelerator"], "Accelerator")):
                    add_hooks(accelerator)


__all__ = ["AccelerateAdapter", "AccelerateHost", "warn_if_shared_out_again"]
