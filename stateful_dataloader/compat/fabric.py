"""Lightning Fabric, and the code for rebuilding loaders that Lightning's `Trainer` shares with it.

`fabric.setup_dataloaders` returns a wrapper that counts its own `iter()` calls, and gives that count to the sampler's
`set_epoch`. No checkpoint holds the count, so a resumed run would go through the orders of epochs 0, 1 and so on again.
"""

from __future__ import annotations

import sys
from typing import Any

from ..engine.adapter import StateAdapter
from ..protocols import has_epoch, read_epoch
from ..ranks import process_rank
from .host import Host, even_if_frozen, instances_of

_PACKAGES = ("lightning.fabric", "lightning_fabric")
_WRAPPERS = [f"{package}.wrappers" for package in _PACKAGES]
_CALLS = "__pl_attrs_record"


class FabricHost(Host):
    """Brings the wrapper's count of epochs to that of a loaded state."""

    library = "Lightning"
    remedy = (
        "Under Fabric, save the loader that setup_dataloaders() returns, through fabric.save(). "
        "Lightning's Trainer saves its loaders itself, through ExactResume"
    )
    probe = "__pl_saved_args"

    @classmethod
    def is_probing(cls) -> bool:
        # On several devices, Lightning builds a loader again with a distributed sampler.
        return process_rank().world_size > 1

    @classmethod
    def before_replacing(cls, loader: Any) -> None:
        # Lightning passes on only the arguments that the loader's class takes, which after `make_stateful` are not
        # ours. It then calls `function(new_loader, *arguments)` for each pair in this list.
        carry_over = (loader,), type(loader)._loader_take_arguments
        vars(loader)[_CALLS] = [*vars(loader).get(_CALLS, ()), carry_over]

    @classmethod
    def before_iter(cls, loader: Any) -> None:
        loaded = loader._loader_resumes_from()
        wrapper = loaded and _running_wrapper(loader)
        if wrapper is None:
            return
        state = loaded.checkpoint.state
        count = state.config.object_epochs.get("sampler", state.config.epoch)  # the wrapper's, in the saved epoch
        if state.finished:
            count = 0 if state.is_before_first_epoch else count + 1
        else:
            _set_epoch(loader, count)  # First, since a higher number would make the loader leave the saved epoch.
            count += loader._loader_progress().epoch > state.config.epoch
        _set_epoch(loader, count)
        wrapper._num_iter_calls = count + 1


def _running_wrapper(loader: Any) -> Any:
    """Return Fabric's wrapper around `loader`, if that is what is iterating it, and otherwise None."""
    # The wrapper's `__iter__` is a generator. Look for a running one first, to spare other callers the slower search.
    classes = [sys.modules[module]._FabricDataLoader for module in _WRAPPERS if module in sys.modules]
    generators = instances_of(["types"], "GeneratorType") if classes else []
    if not any(each.gi_running and each.gi_code is kind.__iter__.__code__ for each in generators for kind in classes):
        return None

    def search() -> list[Any]:
        return [each for each in instances_of(_WRAPPERS, "_FabricDataLoader") if each._dataloader is loader]

    return next(iter(even_if_frozen(search)), None)


def _set_epoch(loader: Any, epoch: int) -> None:
    """Give `epoch` to the samplers to which the wrapper has just given its own count."""
    samplers = {id(each): each for each in (loader.sampler, getattr(loader.batch_sampler, "sampler", None))}
    for sampler in samplers.values():
        if has_epoch(sampler) and read_epoch(sampler) != epoch:
            sampler.set_epoch(epoch)


class FabricAdapter(StateAdapter):
    """Recognises the wrapper with which Lightning divides any sampler among the ranks. Fabric saves only rank 0's."""

    def shares_one_order(self) -> bool:
        kind = type(self._target)
        return kind.__module__.startswith(_PACKAGES) and kind.__name__ == "DistributedSamplerWrapper"
