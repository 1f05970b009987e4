"""Ray Train, whose `prepare_data_loader` builds torch's loader in place of ours if it adds a distributed sampler."""

from __future__ import annotations

from typing import Any

from .host import Host, instances_of

_MODULES = ("ray.train.torch.train_loop_utils", "ray.train.v2.torch.train_loop_utils")


class RayHost(Host):
    """Finds that loader inside Ray's wrapper."""

    library = "Ray Train"
    remedy = "Give the loader a DistributedSampler and device= yourself, and iterate it without prepare_data_loader()"

    @classmethod
    def has_replaced(cls, loader: Any) -> bool:
        inner = [vars(wrapper).get("_dataloader") for wrapper in instances_of(_MODULES, "_WrappedDataLoader")]
        on_same_data = [each for each in inner if getattr(each, "dataset", None) is loader.dataset]
        return bool(on_same_data) and all(each is not loader for each in on_same_data)
