"""Which training loaders `ExactResume` takes, and how Lightning is kept from sharing their data out twice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from ..distributed.lockstep import InStep
from ..engine.control.signature import data_rank
from ..loader import StatefulDataLoader
from .doubts import warn_of_doubtful_share
from .lightning_in_step import EveryEpoch
from .lightning_private import Loop


def prepare_loader(loader: Any, share_out: Callable[[Any], Any], before_dropping: Callable[[], object]) -> Any:
    if isinstance(loader, InStep):
        return EveryEpoch(loader, prepare_loader(loader.batches, share_out, before_dropping), before_dropping)
    prepared = loader if _would_be_shared_twice(loader) else share_out(loader)
    if prepared is not loader and isinstance(loader, StatefulDataLoader):
        warn_of_doubtful_share(loader)
    return prepared


def _would_be_shared_twice(loader: object) -> bool:
    """Lightning wraps any sampler but a `DistributedSampler` in one. Such a one inside a batch sampler it replaces."""
    if not isinstance(loader, StatefulDataLoader):
        return False
    share = data_rank(loader._loader_settings())
    is_replaced = isinstance(getattr(loader.batch_sampler, "sampler", None), DistributedSampler)
    return share is not None and share.world_size > 1 and not is_replaced


def loaders_of(loop: Loop) -> list[StatefulDataLoader[Any]]:
    loaders = [each.loader if isinstance(each, EveryEpoch) else each for each in loop.iterables]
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


def may_run_out(loop: Loop) -> bool:
    """Whether this rank can be given None for a batch."""
    return any(isinstance(each, EveryEpoch) and not each.drop_rest for each in loop.iterables)


def is_about_to_cycle(loaders: list[StatefulDataLoader[Any]]) -> bool:
    """Lightning starts the shorter of several loaders again in the middle of its own epoch."""
    progresses = (loader._loader_progress() for loader in loaders)
    return len(loaders) > 1 and any(each.batches >= (each.total_batches or 0) for each in progresses)


def batches_done(loop: Loop, loaders: list[StatefulDataLoader[Any]], saved: int) -> int:
    """Counted from the end where that is known, since the batch size or the number of ranks may have changed."""
    loader, *others = loaders
    progress = loader._loader_progress()
    if others or loop.iterables[0] is not loader or isinstance(loader.dataset, IterableDataset):
        return saved
    if loop.length is None or progress.total_batches is None:
        return saved
    return min(loop.length - 1, len(loader) - (progress.total_batches - progress.batches))
