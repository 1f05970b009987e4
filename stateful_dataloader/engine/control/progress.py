"""How far an epoch has come."""

from __future__ import annotations

from typing import NamedTuple

from ...checkpoint.batch_sizes import size_at
from ...checkpoint.records import EpochState
from ...introspection.probing import length_of
from ..order import Batching, batching_of
from ..settings import Settings


class Progress(NamedTuple):
    """This rank's progress through an epoch, from `loader.progress`.

    Attributes:
        epoch: The epoch in progress or about to start.
        batches: The batches done in this epoch, including any that raised or that `skip()` passed over. One that
            `on_error="skip"` left out does not count, here or in `total_batches`.
        samples: The samples done in this epoch, including those of such batches.
        total_batches: How many batches the epoch has, or None if the data cannot say.
        total_samples: How many samples the epoch has, or None if the data cannot say.
    """

    epoch: int
    batches: int
    samples: int
    total_batches: int | None
    total_samples: int | None


def progress_of(settings: Settings, epoch: int, state: EpochState, skip: int) -> Progress:
    """Return the progress at `state`. The `skip` batches that are waiting to be skipped count as done."""
    measure = _of_stream if settings.is_stream else _of_map_style
    progress, batch_size = measure(settings, Progress(epoch, state.delivered, state.samples, None, None), state)
    if not skip:
        return progress
    return progress._replace(
        batches=_at_most(progress.batches + skip, progress.total_batches),
        samples=_at_most(progress.samples + skip * batch_size, progress.total_samples),
    )


def samples_left(settings: Settings, state: EpochState) -> int | None:
    """Return how many samples a map-style epoch has left, or None if the sampler cannot say.

    For a batch sampler it counts batches. `state` must already list its prefetched indices as undelivered, as after
    `Epoch.put_back`.
    """
    if settings.is_stream or state.sampler is None:
        return None
    batching = batching_of(settings)
    order = batching.seekable
    if order and (order.kind != "sharded" or state.sampler.length):
        length: int | None = order.slice_of(state.sampler.remaining, state.sampler.length).size
    elif batching.yields_batches:
        return None
    else:
        length = length_of(batching.sampler)
    if length is None:
        return None
    left = max(0, length - state.sampler.pulled) + len(state.sampler.undelivered)
    return left - left % _size_of_batch(batching, state, state.batches) if batching.drop_last else left


def _of_stream(settings: Settings, progress: Progress, state: EpochState) -> tuple[Progress, int]:
    size = settings.batch_size or 1
    samples = None if settings.partitions else length_of(settings.dataset)
    if samples is None:
        return progress, size
    if settings.drop_last:
        samples -= samples % size
    return progress._replace(total_batches=-(-samples // size), total_samples=samples), size


def _of_map_style(settings: Settings, progress: Progress, state: EpochState) -> tuple[Progress, int]:
    batching = batching_of(settings)
    left = samples_left(settings, state)
    if batching.yields_batches:
        return progress._replace(
            total_batches=length_of(batching.sampler) if left is None else state.delivered + left
        ), 0
    if left is None:
        return progress, batching.size
    # Add what is left to what is done. Dividing the epoch's length by the batch size would be wrong if a resume has
    # changed the batch size or the world size.
    total_batches = state.delivered + _batches_for(left, batching, state)
    return progress._replace(total_batches=total_batches, total_samples=state.samples + left), batching.size


def _size_of_batch(batching: Batching, state: EpochState, number: int) -> int:
    config = state.config
    return size_at(config.resizes, number, config.batch_size) if config.batch_size else batching.size


def _batches_for(samples: int, batching: Batching, state: EpochState) -> int:
    """Return how many batches the next `samples` make. The prefetched ones may still have an earlier batch size."""
    number = state.batches
    while samples > 0 and state.config.resizes and number < state.config.resizes[-1].first:
        samples -= _size_of_batch(batching, state, number)
        number += 1
    return number - state.batches + -(-max(0, samples) // _size_of_batch(batching, state, number))


def _at_most(count: int, total: int | None) -> int:
    return count if total is None else min(count, total)
