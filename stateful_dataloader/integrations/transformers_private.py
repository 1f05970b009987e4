"""All that `StatefulTrainer` uses of Transformers that is private, or differs between its releases.

| from | `Trainer`'s loop                                                                  |
|------|-----------------------------------------------------------------------------------|
| 4.46 | steps every so many batches, counted across epochs; cannot load its own RNG file  |
| 4.47 | counts within the epoch, and also steps on the batch that `len(loader)` names     |
| 4.52 | builds all its loaders in `_get_dataloader`                                       |
| 5.3  | takes `len(loader)` once, and passes it to `_run_epoch`                           |
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from transformers import Trainer, TrainingArguments

from .releases import TRANSFORMERS

_NAMES = tuple(
    f"transformers:Trainer.{name}"
    for name in (
        "get_batch_samples",
        "_get_train_sampler",
        "_get_collator_with_removed_columns",
        "_remove_unused_columns",
        "_load_callback_state",
        "_load_rng_state",
        "_save_rng_state",
    )
)
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "in_order",
)


def check_release() -> None:
    loop = ["transformers:Trainer._run_epoch"] if has_epoch_method() else []
    loaders = [] if TRANSFORMERS.is_before("4.52") else ["transformers:Trainer._get_dataloader"]
    TRANSFORMERS.check("StatefulTrainer", [*_NAMES, *loop, *loaders])


def has_epoch_method() -> bool:
    return not TRANSFORMERS.is_before("5.3")


def steps_across_epochs() -> bool:
    return TRANSFORMERS.is_before("4.47")


def loader_options(args: TrainingArguments) -> dict[str, Any]:
    names = {name: f"dataloader_{name}" for name in _LOADER_OPTIONS}
    return {ours: getattr(args, theirs) for ours, theirs in names.items() if hasattr(args, theirs)}


def worker_seeding(args: TrainingArguments) -> Callable[[int], None]:
    seed_worker: Callable[..., None] = transformers.trainer_utils.seed_worker
    if "rank" not in inspect.signature(seed_worker).parameters:
        return seed_worker
    return functools.partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index)


def yields_batches(sampler: object) -> bool:
    return isinstance(sampler, getattr(transformers.trainer_pt_utils, "BatchRebalanceSampler", ()))


def training_loader(state: object, given: object) -> object:
    """The one that a callback is `given`, which 4.49 puts in the state instead."""
    return getattr(state, "train_dataloader", None) if given is None else given


def splits_model(trainer: Trainer) -> bool:
    sizes = [getattr(trainer, f"get_{kind}_size", int)() for kind in ("tp", "cp", "sp")]
    return max(*sizes, getattr(trainer.model, "tp_size", None) or 0) > 1


class ResumedStep(int):
    """The global step of a checkpoint, for as long as `Trainer` is working out where to go on from.

    It takes `step // steps_per_epoch` for the epoch and skips `step % steps_per_epoch` steps of that. Both are wrong
    for a stream, and most releases keep them in local variables. So this number gives the true epoch, and no skip.
    """

    find_epoch: Callable[[int], int]

    def __floordiv__(self, steps_per_epoch: int) -> int:
        return self.find_epoch(steps_per_epoch)

    def __mod__(self, steps_per_epoch: int) -> int:
        return 0


class NoSampleFilter(logging.Filter):
    """`Trainer` takes a resumed epoch that has no batch left for an empty dataset, and says that it will stop."""

    logger = logging.getLogger("transformers.trainer")

    def filter(self, record: logging.LogRecord) -> bool:
        return "not to be a single sample" not in record.getMessage()


class HookedTrainer(Trainer):
    """Turns the private methods in which `Trainer` builds its loader, saves and resumes into a few hooks."""

    def _make_training_loader(self, dataset: Any, collate_fn: Any, batch_size: int, sampler: Any) -> Any:
        raise NotImplementedError

    def _on_save(self, folder: str) -> None:
        """On every process, before the checkpoint is pushed or rotated."""
        raise NotImplementedError

    def _epoch_to_resume(self, steps_per_epoch: int) -> int:
        """Asked once `state` is the checkpoint's."""
        raise NotImplementedError

    def _shortened_epoch(self) -> int | None:
        """How many batches the epoch that is about to run has, if that is not `len(loader)`."""
        raise NotImplementedError

    def get_train_dataloader(self) -> Any:
        inherited = super().get_train_dataloader
        is_trainers = getattr(inherited, "__func__", None) is Trainer.get_train_dataloader
        if hasattr(Trainer, "_get_dataloader") or not is_trainers or self.train_dataset is None:
            return inherited()
        batch_size = self._train_batch_size
        return self._get_dataloader(
            self.train_dataset, "training", batch_size, lambda _: self._get_train_sampler(), True
        )

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if not is_training:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, dataloader_key)
        collate_fn = self.data_collator
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate_fn = self._get_collator_with_removed_columns(collate_fn, description=description)
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        sampler = None if is_stream or sampler_fn is None else sampler_fn(dataset)
        return self._make_training_loader(dataset, collate_fn, batch_size, sampler)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self._on_save(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # The file holds a NumPy array, which 4.46 does not tell `torch.load` to expect.
        array = np.zeros(1, np.uint32)
        needed: set[Any] = {array.__reduce__()[0], np.ndarray, np.dtype, type(array.dtype)}
        with torch.serialization.safe_globals(list(needed - set(torch.serialization.get_safe_globals()))):
            super()._load_rng_state(checkpoint)

    def _load_callback_state(self) -> None:
        super()._load_callback_state()
        if not self.args.ignore_data_skip:
            step = self.state.global_step = ResumedStep(self.state.global_step)
            step.find_epoch = self._epoch_to_resume

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        batches = self._shortened_epoch()
        if batches is not None:
            steps = -(-batches // self.args.gradient_accumulation_steps)
            kwargs |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]


def _is_table(dataset: object) -> bool:
    if not transformers.utils.import_utils.is_datasets_available():
        return False
    from datasets import Dataset

    return isinstance(dataset, Dataset)
