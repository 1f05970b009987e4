"""Splits a loader's data between an `Accelerator`'s processes.

`accelerator.prepare` wraps the dataset and the loader in classes of its own, which hide their state. Here the loader is
built again around the user's own dataset. Map-style data gets Accelerate's `BatchSamplerShard`. A stream is read a
whole step at a time, and `RoundCollator` cuts each step into a batch for each process.

For example, with 2 processes and `batch_size=2`, a stream of the samples 0 to 6 gives two rounds. The first has the
batches [0, 1] and [2, 3]. The second has [4, 5] and [6, 4], and a remainder of 3, since its last sample is padding.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedType, data_loader
from accelerate.utils import broadcast_object_list, gather_object
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from ...compat.hugging_face import HuggingFaceAdapter
from ...engine.control.signature import data_rank
from ...loader import StatefulDataLoader
from ..doubts import warn_if_maybe_sharded
from .private import splits_model

_ARGUMENTS = tuple(inspect.signature(StatefulDataLoader).parameters)
_UNKNOWN = -1  # Accelerate's `remainder` when it is unknown how many of the last step's samples are not padding


class Share(NamedTuple):
    """The loader from which one process gets its share of the data, and how to read that loader."""

    loader: StatefulDataLoader[Any]
    yields_rounds: bool = False  # whether the loader yields a `Round` for each step, and not this process's batch
    dispatched: bool = False  # whether only the main process reads, and broadcasts each step's batches
    # How many real samples the epoch's last step has over all processes, before it is padded by repeating some.
    # 0 if that step needs no padding, and `_UNKNOWN` if this cannot be worked out.
    remainder: int = 0
    generator: torch.Generator | None = None  # the sampler's, to be synced between the processes before each epoch


class Round(NamedTuple):
    """The batches of one training step."""

    batches: list[Any]  # one for each process if `RoundCollator` made them, or else just this process's batch
    remainder: int  # how many samples `gather_for_metrics` keeps, if this is the epoch's last step


class RoundCollator(NamedTuple):
    """A `collate_fn` that cuts one step's samples into a batch for each process, repeating some to make them equal.

    Do not rename the fields. Checkpoints name a generator inside the user's `collate_fn` by its attribute path, which
    leads through this tuple.
    """

    collate_fn: Callable[[Any], Any]
    processes: int
    batched: bool  # False for `batch_size=None`, where each item of the stream is a batch already
    only: int | None  # the one process whose batch is collated, or None for every process's

    def __call__(self, items: list[Any]) -> Round:
        size = -(-len(items) // self.processes)
        batches: list[Any] = [None] * self.processes
        wanted = range(self.processes) if self.only is None else [self.only]
        for process in wanted:
            own = [items[at % len(items)] for at in range(process * size, (process + 1) * size)]
            batches[process] = self.collate_fn(own if self.batched else own[0])
        return Round(batches, len(items) if self.batched else _UNKNOWN)


def share_of(accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> Share:
    """Return what this process should read. That is `loader` itself if nothing has to change, or else a new loader."""
    if accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise ValueError(
            f"{accelerator.distributed_type.value} reads data through loaders of its own, which cannot resume "
            "exactly; use accelerator.prepare(loader)"
        )
    if shards_itself(loader, accelerator.num_processes):
        return Share(loader, remainder=_UNKNOWN)
    if splits_model(accelerator):
        raise ValueError(
            "with tensor, context or sequence parallelism several processes must read the same data; give the "
            "loader a DistributedSampler or a ShardedStream with the data-parallel rank and size"
        )
    if accelerator.num_processes > 1:
        warn_if_maybe_sharded(loader)
    if isinstance(loader.dataset, IterableDataset):
        return _share_stream(accelerator, loader)
    return _share_indices(accelerator, loader)


def shards_itself(loader: StatefulDataLoader[Any], processes: int) -> bool:
    """Whether the loader's stream or sampler takes its own rank's share, so that it must not be split again."""
    found = data_rank(loader._loader_settings())
    return found is not None and (found.world_size > 1 or processes == 1)


def _share_stream(accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> Share:
    processes = accelerator.num_processes
    size = loader.batch_size
    if processes == 1:
        return Share(loader)
    dispatched = accelerator.dispatch_batches is not False
    if not dispatched and loader._loader_settings().seed is not None:
        raise ValueError(
            "dispatch_batches=False needs the same stream on every process, but seed= gives each its own "
            "generators; leave one of them out"
        )
    if accelerator.split_batches and (size is None or size % processes):
        raise ValueError(f"split_batches=True needs a batch size that is a multiple of {processes}, got {size}")
    _warn_of_unlike_streams(loader)
    only = None if dispatched else accelerator.process_index
    collate = RoundCollator(loader.collate_fn, processes, batched=size is not None, only=only)
    step_size = size if accelerator.split_batches else (size or 1) * processes
    device = None if dispatched else loader.device  # Other processes' batches must not go to the main one's device.
    rounds = _rebuild(loader, batch_size=step_size, collate_fn=collate, sampler=None, batch_sampler=None, device=device)
    return Share(rounds, yields_rounds=True, dispatched=dispatched)


def _warn_of_unlike_streams(loader: StatefulDataLoader[Any]) -> None:
    """Warn if the processes' Hugging Face streams read different files, as after `.shard()`. All ranks must call it."""
    sources = HuggingFaceAdapter(loader.dataset).fingerprint_sources()
    if sources is not None and len(set(gather_object([sources]))) > 1:
        warnings.warn(
            "The processes' Hugging Face streams have different sources, and are being shared out as if they were one. "
            "If each is a share already, as from .shard(), most of the data will be lost: use split_dataset_by_node",
            stacklevel=2,
        )


def _share_indices(accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> Share:
    """Split a map-style loader's batches between the processes, as `accelerator.prepare` does."""
    processes = accelerator.num_processes
    # Copy the batch sampler, since its inner `sampler` may be replaced below. With `batch_size=None`, the user may have
    # passed the batch sampler as `sampler=`.
    batches: Any = copy.copy(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    sampler = getattr(batches, "sampler", None)
    reseeds = accelerator.use_seedable_sampler and isinstance(sampler, RandomSampler)
    if processes == 1 and not reseeds:
        return Share(loader)
    if accelerator.dispatch_batches and processes > 1:
        raise ValueError("dispatch_batches=True is supported for iterable datasets only; leave it unset")
    if loader.batch_sampler is None and not isinstance(batches, BatchSampler):
        raise ValueError("with batch_size=None there are no batches to share out; give the loader a DistributedSampler")
    generator = None
    if reseeds:
        batches.sampler = _seedable(sampler, accelerator.dataloader_config.data_seed)
    elif sampler is not None and hasattr(sampler, "generator"):
        generator = sampler.generator
        if generator is None:  # Give the sampler a generator that can be synced, so all processes shuffle alike.
            batches.sampler = copy.copy(sampler)
            seed = int(torch.empty((), dtype=torch.int64).random_())
            generator = torch.Generator().manual_seed(seed)
            batches.sampler.generator = generator
    remainder = 0
    if processes > 1:
        remainder = _remainder(batches, 1 if accelerator.split_batches else processes)
        batches = data_loader.BatchSamplerShard(
            batches, processes, accelerator.process_index, accelerator.split_batches, accelerator.even_batches
        )
    if loader.batch_sampler is None:
        shared = _rebuild(loader, sampler=batches)
    else:
        shared = _rebuild(loader, batch_sampler=batches, sampler=None, batch_size=1, drop_last=False)
    return Share(shared, remainder=remainder, generator=generator)


def _seedable(sampler: Any, seed: int | None) -> Any:
    """Return the sampler that `use_seedable_sampler` puts in a `RandomSampler`'s place, with process 0's seed."""
    [seed] = broadcast_object_list([torch.initial_seed() if seed is None else seed])
    return data_loader.SeedableRandomSampler(
        sampler.data_source, sampler.replacement, sampler.num_samples, data_seed=seed
    )


def _remainder(batches: Any, batches_in_step: int) -> int:
    """Return how many samples the epoch's last step has before it is padded, or 0 if that step is full."""
    try:
        if batches.drop_last:
            return 0
        return int(len(batches.sampler) % (batches.batch_size * batches_in_step))
    except (AttributeError, TypeError):  # A custom batch sampler need not have those attributes, or a length.
        return _UNKNOWN


def _rebuild(loader: StatefulDataLoader[Any], **changes: Any) -> StatefulDataLoader[Any]:
    """Return a new loader with the class and the arguments of `loader`, apart from `changes`."""
    kind = type(loader)
    if kind.__init__ is not StatefulDataLoader.__init__:
        raise TypeError(
            f"the loader has to be built again to share its data out, but {kind.__name__} has an __init__ of "
            "its own; give it a DistributedSampler or a ShardedStream, and it is used as it is"
        )
    arguments: dict[str, Any] = {name: getattr(loader, name) for name in _ARGUMENTS}
    arguments.update(changes, shuffle=None)  # `shuffle=True` has already become the loader's sampler.
    return kind(**arguments)
