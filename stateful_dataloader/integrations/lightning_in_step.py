"""`in_step(loader)` as a training loader of Lightning's, for ranks with unequal shares."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..distributed.lockstep import InStep, one_epoch
from .lightning_private import Overrides, log_as_step, logged_by_step

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_NO_BATCH = ()  # what the hooks get on a rank that has run out
_NEUTRAL = {torch.max: -torch.inf, torch.min: torch.inf}
_HOOK = "on_before_batch_transfer"


class EveryEpoch:
    """`in_step` for each `iter()`. It has no length, since no rank knows the others'."""

    def __init__(self, steps: InStep[Any], loader: Any, before_dropping: Callable[[], object] | None) -> None:
        self.loader = loader
        self.drop_rest = steps.drop_rest
        self._group = steps.group
        self._before_dropping = before_dropping
        # Lightning sets the samplers' epochs, and programs look for the dataset.
        self.dataset = getattr(loader, "dataset", None)
        self.sampler = getattr(loader, "sampler", None)
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def __iter__(self) -> Iterator[Any]:
        return one_epoch(self.loader, self._group, self.drop_rest, self._before_dropping)

    @property
    def worker_init_fn(self) -> Any:
        """Which `seed_everything(workers=True)` sets."""
        return self.loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        self.loader.worker_init_fn = function


def sit_out(module: LightningModule, overrides: Overrides) -> None:
    """Until the overrides are undone, a step without a batch gives a zero gradient, as the other ranks await one."""

    def zero_loss(*arguments: Any, **keywords: Any) -> torch.Tensor:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        return torch.stack([weight.reshape(-1)[:0].sum().real.float() for weight in weights]).sum()

    def stand_in() -> Any:
        _refuse_obstacles(module.trainer, module)  # A hook may have let None through after all.
        overrides.put(module, "training_step", zero_loss)
        return _NO_BATCH

    overrides.of_missing_batch(module, stand_in)


def after_first_step(trainer: Trainer, module: LightningModule) -> None:
    """Of an epoch or a resume, on every rank. That is mostly long before a rank runs out and the others would hang."""
    if not any(_defines_hook(owner) for owner in (module, getattr(trainer, "datamodule", None))):
        _refuse_obstacles(trainer, module)
    _join_epoch_metrics(trainer, module)


def _join_epoch_metrics(trainer: Trainer, module: LightningModule) -> None:
    """A rank that starts with no batch left must still take part when they are reduced, at the epoch's end."""
    own = logged_by_step(trainer)
    ranks = [own] * trainer.world_size
    dist.all_gather_object(ranks, own)
    for logged in [] if own else max(ranks, key=len):
        if logged["on_epoch"] and logged["metric_attribute"]:
            log_as_step(module, module.get_submodule(logged["metric_attribute"]), logged)
        elif logged["on_epoch"] and logged["sync_dist"] and not logged["on_step"]:
            log_as_step(module, _NEUTRAL.get(logged["reduce_fx"], 0.0), logged | {"batch_size": 0})


def _refuse_obstacles(trainer: Trainer, module: LightningModule) -> None:
    synced = [logged["name"] for logged in logged_by_step(trainer) if logged["on_step"] and logged["sync_dist"]]
    obstacles = [f"logs {name!r} with sync_dist=True" for name in synced]
    if not module.automatic_optimization:
        obstacles.append("steps the optimizer itself")
    if any(isinstance(part, torch.nn.SyncBatchNorm) for part in module.modules()):
        obstacles.append("uses SyncBatchNorm")
    if not isinstance(trainer.strategy.model, DistributedDataParallel):
        obstacles.append(f"runs under {type(trainer.strategy).__name__}")
    if obstacles:
        raise ValueError(
            f"a rank that has run out of batches cannot sit out a step, since training_step {obstacles[0]}. Use "
            f"in_step(loader, drop_rest=True), or have {_HOOK} turn None into a batch whose loss is zero"
        )


def _defines_hook(owner: object) -> bool:
    hook = getattr(type(owner), _HOOK, None)
    return hook is not None and not hook.__qualname__.startswith("DataHooks.")
