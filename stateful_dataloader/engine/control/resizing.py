"""Follows a script that sets `loader.batch_sampler.batch_size`, as for a ramp-up.

torch's `BatchSampler` reads that attribute for each batch, and torch's loader has asked it for some batches in advance.
So with 2 workers, which prefetch 2 batches each:

    next(batches)                             # batch 0
    loader.batch_sampler.batch_size = 8       # Batches 1 to 4 keep the old size, and batch 5 has 8 samples.

This loader may prefetch further, and a resume starts with nothing prefetched. So the change is recorded by the batch's
number, in `EpochConfig.resizes`, and the scheduler goes by that record. With `drop_last=True`, torch reads the
attribute only once in each epoch, so a change waits for the next.
"""

from __future__ import annotations

from ...checkpoint.batch_sizes import Resize, Resizes, from_batch, with_resize
from ...checkpoint.records import Checkpoint, EpochConfig, EpochState
from ...errors import check_integer
from ..order import torchs_batch_sampler
from ..settings import Settings
from .user_objects import UserObjects

_KEPT = 1024  # for how many past batches the sizes are kept, for `state_dict(after_batch=n)`


def size_now(settings: Settings) -> int | None:
    """Return the batch sampler's present `batch_size`, or None unless it groups indices as torch's does."""
    batch_sampler = torchs_batch_sampler(settings)
    return None if batch_sampler is None else check_integer("batch_size", batch_sampler.batch_size, least=1)


def resizes_at_start(settings: Settings, built: int | None) -> Resizes:
    """Return the record that a new epoch begins with. `built` is the size that the loader was built with."""
    size = size_now(settings)
    return () if size is None or size == built else (Resize(0, size),)


def resized(state: EpochState, settings: Settings) -> EpochConfig | None:
    """Return the epoch's config with the batch sampler's present size recorded, or None if that changes nothing."""
    config, size = state.config, size_now(settings)
    if size is None or size == config.latest_batch_size:
        return None
    next_batch = state.batches
    if settings.is_stream:  # Number a stream's batches as if no worker had run out.
        next_batch = state.workers[state.turn].steps * len(state.workers) + state.turn
    first = next_batch + config.num_workers * (settings.prefetch_factor or 2)
    if first and settings.index_sampler.drop_last:
        return None
    return config._replace(resizes=with_resize(from_batch(config.resizes, next_batch - _KEPT), first, size))


def is_same_script(checkpoint: Checkpoint, built: int | None) -> bool:
    """Whether this loader was built with the saved loader's batch size, or with the one that the script had set."""
    return built in (checkpoint.state.config.batch_size, checkpoint.batch_size_set or None)


def for_this_loader(checkpoint: Checkpoint, settings: Settings, built: int | None) -> Checkpoint:
    """Return `checkpoint` with its batch sizes stated for a loader that was built with the size `built`.

    A map-style loader that was built with a new size uses it at once, for the prefetched batches too.
    """
    config = checkpoint.state.config
    if settings.is_stream or config.batch_size in (None, built):
        return checkpoint
    resizes = resizes_at_start(settings, built)
    if is_same_script(checkpoint, built) and config.batch_size:
        resizes = (Resize(0, config.batch_size), *config.resizes)
    config = config._replace(batch_size=built, resizes=resizes)
    return checkpoint._replace(state=checkpoint.state._replace(config=config))


def start_up_size(objects: UserObjects, settings: Settings) -> int:
    """Return the size that this run's script set before its first epoch or load, or 0 if none. Call it at both."""
    if objects.start_up_size is None:
        size = size_now(settings)
        objects.start_up_size = 0 if size is None or size == objects.built_batch_size else size
    return objects.start_up_size


def with_start_up_size(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Return `checkpoint` with this run's `start_up_size`, if it has one, for its own checkpoints to hold."""
    state = checkpoint.state
    config = state.config._replace(start_up_size=size or state.config.start_up_size)
    return checkpoint._replace(state=state._replace(config=config))


def restore_size(checkpoint: Checkpoint, settings: Settings, built: int | None, start_up: int) -> None:
    """Give the batch sampler the size that it had at the save, unless the script has chosen another for this run.

    It has chosen one if its `start_up_size`, which is `start_up`, is not the saved run's.
    """
    config, size = checkpoint.state.config, size_now(settings)
    if size is not None and built == config.batch_size:
        wanted = start_up if start_up not in (0, config.start_up_size) else checkpoint.batch_size_set or built
        if wanted != size:
            settings.index_sampler.batch_size = wanted
