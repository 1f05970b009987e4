"""Every use of Transformers' private names, and whatever differs between its releases.

| from | `Trainer`'s loop                                                                  |
|------|-----------------------------------------------------------------------------------|
| 4.46 | accumulates gradients across the end of an epoch; cannot load its own RNG file    |
| 4.47 | accumulates within an epoch, and also steps the optimizer on batch `len(loader)`  |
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

from ..releases import TRANSFORMERS

# The names that `check_release` looks for in every release.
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
# The loader's arguments that `TrainingArguments` has with the prefix `dataloader_`. Older releases lack some.
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "in_order",
)


def check_release() -> None:
    loop = ["transformers:Trainer._run_epoch"] if has_run_epoch() else []
    loaders = [] if TRANSFORMERS.is_before("4.52") else ["transformers:Trainer._get_dataloader"]
    TRANSFORMERS.check("StatefulTrainer", [*_NAMES, *loop, *loaders])


def has_run_epoch() -> bool:
    """Whether `Trainer` runs each epoch in `_run_epoch`, whose arguments give the epoch's length."""
    return not TRANSFORMERS.is_before("5.3")


def steps_across_epochs() -> bool:
    """Whether `Trainer` accumulates gradients across an epoch's end, so an optimizer step can span two epochs."""
    return TRANSFORMERS.is_before("4.47")


def loader_options(args: TrainingArguments) -> dict[str, Any]:
    """Return the loader's arguments that `args` sets, such as `num_workers` from `dataloader_num_workers`."""
    names = {name: f"dataloader_{name}" for name in _LOADER_OPTIONS}
    return {ours: getattr(args, theirs) for ours, theirs in names.items() if hasattr(args, theirs)}


def worker_init_fn(args: TrainingArguments) -> Callable[[int], None]:
    """Return `Trainer`'s function for seeding workers, with `rank` and `num_workers` bound if it takes them."""
    seed_worker: Callable[..., None] = transformers.trainer_utils.seed_worker
    if "rank" not in inspect.signature(seed_worker).parameters:
        return seed_worker
    return functools.partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index)


def is_batch_sampler(sampler: object) -> bool:
    """Whether the sampler that `Trainer` chose yields whole batches. Always False on old Transformers releases."""
    return isinstance(sampler, getattr(transformers.trainer_pt_utils, "BatchRebalanceSampler", ()))


def training_loader(state: object, given: object) -> object:
    """Return the training loader for a callback.

    Transformers passes it to the callback as an argument (`given`), except in 4.49, which puts it in `state`.
    """
    return getattr(state, "train_dataloader", None) if given is None else given


def splits_model(trainer: Trainer) -> bool:
    """Whether tensor, context or sequence parallelism is on. A kind that this release lacks counts as off."""
    sizes = [getattr(trainer, f"get_{kind}_size", int)() for kind in ("tp", "cp", "sp")]
    return max(*sizes, getattr(trainer.model, "tp_size", None) or 0) > 1


class ResumedStep(int):
    """A checkpoint's `global_step`, with `//` and `%` overridden while `Trainer` works out where to resume.

    `Trainer` takes `step // steps_per_epoch` as the epoch, and skips `step % steps_per_epoch` steps of it. Both are
    wrong for a stream, and most releases keep them in local variables that a subclass cannot reach. So here `//` gives
    the loader's saved epoch, and `%` gives 0.
    """

    find_epoch: Callable[[int], int]  # takes `steps_per_epoch`, and returns the epoch to resume in

    def __floordiv__(self, steps_per_epoch: int) -> int:
        return self.find_epoch(steps_per_epoch)

    def __mod__(self, steps_per_epoch: int) -> int:
        return 0


class NoSampleFilter(logging.Filter):
    """Hides `Trainer`'s warning of an empty dataset, which it also logs for a resumed epoch that has no batch left."""

    logger = logging.getLogger("transformers.trainer")

    def filter(self, record: logging.LogRecord) -> bool:
        return "not to be a single sample" not in record.getMessage()


class HookedTrainer(Trainer):
    """A `Trainer` whose private methods call four hooks, so that `StatefulTrainer` need not override any of them."""

    def _make_training_loader(self, dataset: Any, collate_fn: Any, batch_size: int, sampler: Any) -> Any:
        """Return the training loader. `sampler` is the one that `Trainer` chose, or None, as for a stream."""
        raise NotImplementedError

    def _on_save(self, folder: str) -> None:
        """Add files to a checkpoint. Every process calls this, before the checkpoint is pushed or rotated."""
        raise NotImplementedError

    def _epoch_to_resume(self, steps_per_epoch: int) -> int:
        """Return the epoch in which training resumes. `self.state` has already been loaded from the checkpoint."""
        raise NotImplementedError

    def _shortened_epoch(self) -> int | None:
        """Return how many batches the epoch that is about to run has, or None if it has `len(loader)`."""
        raise NotImplementedError

    def get_train_dataloader(self) -> Any:
        # From Transformers 4.52, the inherited method calls `_get_dataloader`, which we override. Older releases build
        # torch's loader directly, so for them call it ourselves, unless another base class overrides this method.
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
        if _is_hugging_face_dataset(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate_fn = self._get_collator_with_removed_columns(collate_fn, description=description)
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        sampler = None if is_stream or sampler_fn is None else sampler_fn(dataset)
        return self._make_training_loader(dataset, collate_fn, batch_size, sampler)

    def _save_rng_state(self, output_dir: str) -> None:
        # Every process calls this for each checkpoint that can be resumed, so the loader is saved here too.
        super()._save_rng_state(output_dir)
        self._on_save(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # The saved RNG file holds a NumPy array, which `torch.load` refuses unless its types are on the safe list.
        # Transformers 4.46 does not put them there.
        array = np.zeros(1, np.uint32)
        needed: set[Any] = {array.__reduce__()[0], np.ndarray, np.dtype, type(array.dtype)}
        with torch.serialization.safe_globals(list(needed - set(torch.serialization.get_safe_globals()))):
            super()._load_rng_state(checkpoint)

    def _load_callback_state(self) -> None:
        # `Trainer` calls this just before it divides the loaded `global_step` to find the epoch and the batches to
        # skip. `ResumedStep` overrides that division, to give the loader's saved epoch and nothing to skip.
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


def _is_hugging_face_dataset(dataset: object) -> bool:
    """Whether `dataset` is a map-style `datasets.Dataset`. That package need not be installed."""
    if not transformers.utils.import_utils.is_datasets_available():
        return False
    from datasets import Dataset

    return isinstance(dataset, Dataset)
