"""The training loaders under `ExactResume`: which ones it accepts, and what `in_step(loader)` needs.

When ranks have unequal shares, `in_step` yields None on a rank that has run out. Lightning would skip that step, and
the other ranks would wait for its gradients for ever. So the rank *sits out* the step: it runs it with a zero loss.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, IterableDataset

from ...distributed.lockstep import InStep, one_epoch
from ...engine.control.resizing import size_now
from ...engine.control.signature import data_rank
from ...introspection.probing import length_of
from ...loader import StatefulDataLoader
from ..doubts import warn_if_maybe_sharded
from .private import FitLoop, Overrides, log_as_step, logged_by_step, training_loaders

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_NO_BATCH = ()  # the batch that Lightning's hooks get on a rank that has run out
# For a metric that is reduced by max or min (its `reduce_fx`), a value to log that cannot change the result.
_NEUTRAL = {torch.max: -torch.inf, torch.min: torch.inf}
# The Lightning hook in which a user can replace the None that a rank gets once it has run out of batches.
_HOOK = "on_before_batch_transfer"


def prepare_loader(loader: Any, share_out: Callable[[Any], Any], before_dropping: Callable[[], object]) -> Any:
    """Return what Lightning should iterate in place of `loader`.

    Args:
        loader: Any loader of the user's, or `in_step` of one.
        share_out: Lightning's own preparation, which on several ranks builds the loader again with a distributed
            sampler. It is left out if the loader already reads one rank's share.
        before_dropping: Called before `in_step(drop_rest=True)` reads and drops the rest of an epoch.
    """
    if isinstance(loader, InStep):
        return InStepLoader(loader, prepare_loader(loader.batches, share_out, before_dropping), before_dropping)
    prepared = loader if _would_be_shared_twice(loader) else share_out(loader)
    if prepared is not loader and isinstance(loader, StatefulDataLoader):
        warn_if_maybe_sharded(loader)
    return prepared


def _would_be_shared_twice(loader: object) -> bool:
    """Whether the loader reads one rank's share, which Lightning would split again by wrapping its sampler.

    False for a `DistributedSampler` inside a batch sampler, because Lightning replaces that one instead of wrapping it.
    """
    if not isinstance(loader, StatefulDataLoader):
        return False
    share = data_rank(loader._loader_settings())
    is_replaced = isinstance(getattr(loader.batch_sampler, "sampler", None), DistributedSampler)
    return share is not None and share.world_size > 1 and not is_replaced


def has_our_loader(trainer: Trainer) -> bool:
    return any(isinstance(each, StatefulDataLoader | InStepLoader | InStep) for each in training_loaders(trainer))


def loaders_of(loop: FitLoop) -> list[StatefulDataLoader[Any]]:
    """Return the training loaders, without any `in_step` around them. Raise if they cannot be resumed exactly."""
    loaders = [each.loader if isinstance(each, InStepLoader) else each for each in loop.iterables]
    for loader in loaders:
        if not isinstance(loader, StatefulDataLoader):
            raise TypeError(
                f"ExactResume needs every training loader to be a stateful_dataloader.StatefulDataLoader, or "
                f"in_step() of one, but one is a {type(loader)}"
            )
    streams = sum(isinstance(each.dataset, IterableDataset) for each in loaders)
    if len(loaders) > 1 and (streams or loop.reads_ahead or loop.mode not in ("min_size", "max_size_cycle")):
        raise ValueError(
            "ExactResume can combine loaders only if all are map-style with a length, and mode is 'min_size' or "
            f"'max_size_cycle'; found mode={loop.mode!r} and {streams} iterable datasets. Mix streams in one dataset"
        )
    return loaders


def is_about_to_cycle(loaders: list[StatefulDataLoader[Any]]) -> bool:
    """Whether one of several loaders has no batch left, so that Lightning may start it again at the next fetch."""
    progresses = (loader._loader_progress() for loader in loaders)
    return len(loaders) > 1 and any(each.batches >= (each.total_batches or 0) for each in progresses)


def is_resized(loader: StatefulDataLoader[Any]) -> bool:
    """Whether the script has set another batch size on the loader's batch sampler, now or earlier in this epoch."""
    manager = loader._loader_manager()
    config = manager.current.status.state.config
    return bool(config.resizes) or size_now(loader._loader_settings()) not in (None, manager.objects.built_batch_size)


def asked_of(loop: FitLoop, loaders: list[StatefulDataLoader[Any]]) -> list[Any]:
    """Return the script's choices that Lightning's lengths depend on: the trainer's limits, and start-up sizes."""
    sizes = [loader._loader_manager().current.status.state.config.start_up_size for loader in loaders]
    return [*(each if isinstance(each, int | float) else str(each) for each in loop.read_limits()), *sizes]


def batches_done(loop: FitLoop, loaders: list[StatefulDataLoader[Any]], saved: int) -> int:
    """Return how many batches of a resumed epoch Lightning should count as done. The checkpoint says `saved`.

    Lightning ends an epoch when its count reaches the loader's length, and that length changes with the batch size and
    the number of ranks. So for a single map-style loader, the count is its length minus the batches that it has left.

    Lightning also steps the optimizer when its count is a multiple of `accumulate_grad_batches`, which a user changes
    with the number of ranks. So without a length, the count is rounded to such a multiple, and every step stays whole.
    """
    loader, *others = loaders
    if loop.length is None or length_of(loader) is None:  # `limit_train_batches` gives the loop a length.
        whole = saved - saved % loop.accumulation or loop.accumulation
        return whole if loop.length is None or whole < loop.length else saved
    progress = loader._loader_progress()
    if others or loop.iterables[0] is not loader or isinstance(loader.dataset, IterableDataset):
        return saved
    if progress.total_batches is None:
        return saved
    return min(loop.length - 1, len(loader) - (progress.total_batches - progress.batches))


# Ranks with unequal shares:


class InStepLoader:
    """Wraps `in_step(loader)` so that Lightning can iterate it in every epoch. `in_step` itself lasts for one epoch.

    It has no `__len__`, since no rank knows how many batches the others have.
    """

    def __init__(self, steps: InStep[Any], loader: Any, before_dropping: Callable[[], object]) -> None:
        self.loader = loader
        self.drop_rest = steps.drop_rest
        self._group = steps.group
        self._before_dropping = before_dropping
        # Lightning calls `set_epoch` on the samplers, and users' code reads `trainer.train_dataloader.dataset`.
        self.dataset = getattr(loader, "dataset", None)
        self.sampler = getattr(loader, "sampler", None)
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def __iter__(self) -> Iterator[Any]:
        return one_epoch(self.loader, self._group, self.drop_rest, self._before_dropping)

    @property
    def worker_init_fn(self) -> Any:
        """The loader's `worker_init_fn`, which Lightning sets after `seed_everything(workers=True)`."""
        return self.loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        self.loader.worker_init_fn = function


def may_run_out(loop: FitLoop) -> bool:
    """Whether `in_step` may give this rank None in place of a batch."""
    return any(isinstance(each, InStepLoader) and not each.drop_rest for each in loop.iterables)


def sit_out(module: LightningModule, overrides: Overrides) -> None:
    """Make a training step give zero gradients if its batch is None, which means that this rank has run out of data.

    The step cannot be skipped, since the other ranks wait for its gradients. This lasts until `overrides` are undone.
    """

    def zero_loss(*arguments: Any, **keywords: Any) -> torch.Tensor:
        # DDP waits for a gradient for every weight, so each must be in the loss. Summing an empty slice of it gives 0
        # even if the weight has a NaN, which multiplying by 0 would not.
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        return torch.stack([weight.reshape(-1)[:0].sum().real.float() for weight in weights]).sum()

    def stand_in() -> Any:
        # Raise if this rank cannot do without its `training_step`. `after_first_step` normally checks that on all
        # ranks, but not if the user has an `on_before_batch_transfer`, which might have replaced the None by a batch.
        _check_can_sit_out(module.trainer, module)
        overrides.replace(module, "training_step", zero_loss)
        return _NO_BATCH

    overrides.fill_missing_batch(module, stand_in)


def after_first_step(trainer: Trainer, module: LightningModule) -> None:
    """Prepare for a rank running out of batches. Every rank must call this after an epoch's or a resume's first step.

    A rank without a batch skips `training_step`, so this raises if that has collectives, such as synced metrics. Those
    are known only after a step. Raising when a rank runs out would be too late: the other ranks would hang.
    """
    if not any(_defines_hook(owner) for owner in (module, getattr(trainer, "datamodule", None))):
        _check_can_sit_out(trainer, module)
    _join_epoch_metrics(trainer, module)


def _join_epoch_metrics(trainer: Trainer, module: LightningModule) -> None:
    """On a rank that has logged nothing, log the other ranks' epoch metrics with values that change no result.

    A rank that starts with no batch left never runs `training_step`, but must take part when those metrics are
    reduced at the epoch's end.
    """
    own = logged_by_step(trainer)
    ranks = [own] * trainer.world_size
    dist.all_gather_object(ranks, own)
    for logged in [] if own else max(ranks, key=len):
        if logged["on_epoch"] and logged["metric_attribute"]:  # a torchmetrics object
            log_as_step(module, module.get_submodule(logged["metric_attribute"]), logged)
        elif logged["on_epoch"] and logged["sync_dist"] and not logged["on_step"]:
            log_as_step(module, _NEUTRAL.get(logged["reduce_fx"], 0.0), logged | {"batch_size": 0})


def _check_can_sit_out(trainer: Trainer, module: LightningModule) -> None:
    """Raise unless a rank that has run out of batches can replace its `training_step` by a zero loss.

    Such a rank joins DDP's reduction of gradients and nothing else, so any other collective in a step would hang.
    """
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
    """Whether a module or a data module overrides `on_before_batch_transfer`."""
    hook = getattr(type(owner), _HOOK, None)
    return hook is not None and not hook.__qualname__.startswith("DataHooks.")
