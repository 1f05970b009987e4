"""All that the adapters use of Accelerate that is private, or differs between its releases."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from accelerate import Accelerator

from .releases import ACCELERATE

_NAMES = (
    "accelerate.state:GradientState._add_dataloader",
    "accelerate.state:GradientState._remove_dataloader",
    "accelerate.data_loader:BatchSamplerShard",
    "accelerate.data_loader:SeedableRandomSampler",
    "accelerate.utils:DataLoaderConfiguration.data_seed",
    "accelerate:Accelerator.register_save_state_pre_hook",
    "accelerate:Accelerator.register_load_state_pre_hook",
)


def check_release(adapter: str) -> None:
    ACCELERATE.check(adapter, _NAMES)


@contextlib.contextmanager
def active_loader(accelerator: Accelerator, loader: object) -> Iterator[None]:
    """Meanwhile its `end_of_dataloader` and `remainder` decide when gradients are synced and what metrics drop."""
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)


def allow_generators_file() -> None:
    """With NumPy 1.24, Accelerate's `torch.load` refuses the generators that it saved, and it goes on without them."""
    if not hasattr(np, "dtypes"):
        torch.serialization.add_safe_globals([type(np.dtype(np.uint32))])


def splits_model(accelerator: Accelerator) -> bool:
    """By tensor, context or sequence parallelism, under which several processes read the same data."""
    parallelism = getattr(accelerator, "parallelism_config", None)  # from 1.10
    if parallelism and parallelism.non_data_parallel_size > 1:
        return True
    return any(getattr(accelerator.state, name, None) is not None for name in ("torch_tp_plugin", "ds_device_mesh"))
