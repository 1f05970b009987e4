"""Every use of Accelerate's private names, and whatever differs between its releases."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from accelerate import Accelerator

from ..releases import ACCELERATE

# The names that `check_release` looks for.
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
    """Raise if the installed Accelerate is not supported. `adapter` is the name of the caller, for the message."""
    ACCELERATE.check(adapter, _NAMES)


@contextlib.contextmanager
def active_loader(accelerator: Accelerator, loader: object) -> Iterator[None]:
    """Register `loader` with Accelerate as the one that is being iterated.

    Accelerate reads two of its attributes. While `end_of_dataloader` is true, it syncs the gradients, and
    `gather_for_metrics` keeps only the first `remainder` samples, which drops the padding.
    """
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)


def allow_generators_file() -> None:
    """Let `load_state` read the global generators that Accelerate saved.

    With NumPy 1.24, `torch.load` refuses a dtype in that file, and Accelerate then goes on without the generators.
    """
    if not hasattr(np, "dtypes"):
        torch.serialization.add_safe_globals([type(np.dtype(np.uint32))])


def splits_model(accelerator: Accelerator) -> bool:
    """Whether tensor, context or sequence parallelism is on, under which several processes read the same data."""
    parallelism = getattr(accelerator, "parallelism_config", None)  # Accelerate has this from 1.10.
    if parallelism and parallelism.non_data_parallel_size > 1:
        return True
    return any(getattr(accelerator.state, name, None) is not None for name in ("torch_tp_plugin", "ds_device_mesh"))
