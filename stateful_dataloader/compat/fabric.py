"""Lightning Fabric, and the code for rebuilding loaders that Lightning's `Trainer` shares with it.

`fabric.setup_dataloaders` returns a wrapper that counts its own `iter()` calls, and gives that count to the sampler's
`set_epoch`. No checkpoint holds the count, so a resumed run would go through the orders of epochs 0, 1 and so on again.
"""

from __future__ import annotations

from typing import Any

from ..engine.adapter import StateAdapter
from ..protocols import has_epoch, read_epoch
from ..ranks import process_rank
from .callers import find_caller
from .host import Host

_PACKAGES = ("lightning.fabric", "lightning_fabric")
_WRAPPERS = [f"{package}.wrappers" for package in _PACKAGES]
_REBUILDERS = [f"{package}.utilities.data" for package in _PACKAGES]


class FabricHost(Host):
    """Brings the wrapper's count of epochs to that of a loaded state."""

    remedy = (
        "Under Fabric, save the loader that setup_dataloaders() returns, through fabric.save(). "
        "Lightning's Trainer saves its loaders itself, through ExactResume"
    )

    @classmethod
    def after_init(cls, loader: Any) -> None:
        # On several devices, Lightning builds a loader again with a distributed sampler.
        call = find_caller(_REBUILDERS, "_reinstantiate_wrapped_cls") if process_rank().world_size > 1 else None
        original: Any = call and call.f_locals.get("orig_object")
        if hasattr(original, "_loader_replaced"):
            original._loader_replaced("Lightning", cls.remedy)

    @classmethod
    def before_iter(cls, loader: Any) -> None:
        loaded = loader._loader_resumes_from()
        call = loaded and find_caller(_WRAPPERS, "__iter__")
        wrapper: Any = call and call.f_locals.get("self")
        is_ours = getattr(wrapper, "_dataloader", None) is loader
        if not is_ours:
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
