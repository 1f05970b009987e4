"""Ray Train, whose `prepare_data_loader` builds torch's loader in place of ours if it adds a distributed sampler."""

from __future__ import annotations

from .host import Host


class RayHost(Host):
    """Names that function, so that the loader which it has replaced refuses to be saved."""

    replacers = (
        ("ray.train.torch.train_loop_utils", "with_sampler"),
        ("ray.train.v2.torch.train_loop_utils", "with_sampler"),
    )
    remedy = "Give the loader a DistributedSampler and device= yourself, and iterate it without prepare_data_loader()"
