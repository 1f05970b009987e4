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

    Every process must prepare the same loaders in the same order.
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
