"""Exact resume through Accelerate's `save_state` and `load_state`."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..errors import ResumeWarning, logger
from ..loader import StatefulDataLoader
from .accelerate_private import allow_generators_file
from .prepared import PreparedLoader

__all__ = ["PreparedLoader", "prepare"]

_numbers: weakref.WeakKeyDictionary[Accelerator, Iterator[int]] = weakref.WeakKeyDictionary()


def prepare(accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> PreparedLoader:
    """Use in place of `accelerator.prepare(loader)`. `save_state` and `load_state` then include the loader.

    Every process must prepare the same unused loaders in the same order. The data is shared out like this:

    - Map-style data: as by the newest `accelerator.prepare`. A custom sampler must give the same order on every
      process, or have a `generator` attribute.
    - A stream: the main process reads it and sends each its batch, padding a short step with its own samples. With
      `dispatch_batches=False`, every process reads all of it, so it must be the same on each.
    - Data that shows its `rank` and `world_size` is used as it is, and must give every process as many batches.
      A distributed sampler, `ShardedStream`, `Partitioned` and a stream from `split_dataset_by_node` show them.
      Hugging Face's `.shard()` does not, so it is shared out again, with a warning if it is a stream.
    - A `ShardedStream` that your dataset opens as it goes reads every shard, and is shared out as any stream. Given a
      `rank`, it raises, except in a spawned worker. On a thread of your own it reads one share, and warns.

    `gather_for_metrics` drops the padding of an epoch's last step. It keeps a `DistributedSampler`'s, that of a stream
    with `batch_size=None`, and that of the earlier short steps of a stream with several workers.

    XLA and Megatron-LM are not supported.
    """
    prepared = PreparedLoader(accelerator, loader)
    numbers = _numbers.setdefault(accelerator, itertools.count())
    name = f"stateful_dataloader_{next(numbers)}"

    def save(models: object, weights: object, folder: str) -> None:
        if prepared._position.in_epoch and not accelerator.sync_gradients:
            warnings.warn(
                "save_state() was called while gradients are being accumulated. Accelerate does not save them, so "
                "a resume loses those batches; save only when accelerator.sync_gradients is true",
                ResumeWarning,
                stacklevel=3,
            )
        prepared._save(Path(folder, name))

    def load(models: object, folder: str) -> None:
        allow_generators_file()
        prepared._load(Path(folder, name))
        if prepared._position.in_epoch and not prepared._position.ahead:
            logger.warning("Epoch %d has no batch left, because it was saved on its last one", prepared.epoch)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return prepared
