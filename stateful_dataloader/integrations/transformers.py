"""Exact resume for Transformers' `Trainer`, with nothing read twice."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler
from transformers.trainer_utils import seed_worker
from transformers.utils.import_utils import is_datasets_available

from ..errors import StateError
from ..loader import StatefulDataLoader
from .prepared import PreparedLoader

__all__ = ["StatefulTrainer"]

_NAME = "stateful_dataloader"


class _EpochEnd(TrainerCallback):
    """`Trainer` counts a sized loader's batches and never asks for one more, so the loader must be told."""

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        prepared = kwargs["train_dataloader"]
        if prepared.end_of_dataloader or not control.should_training_stop:
            prepared._end_epoch()


class StatefulTrainer(Trainer):
    """A `Trainer` whose checkpoints hold the training loader's state.

    To combine it with another subclass, put it first: `class Mine(StatefulTrainer, Seq2SeqTrainer)`.

    Args:
        loader_options: More arguments for `StatefulDataLoader`, such as `{"seed": 0}`.
    """

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loader_options = dict(loader_options or {})
        self._generators_restored = False
        self.add_callback(_EpochEnd)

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
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError("StatefulTrainer does not support tensor, context or sequence parallelism; use Trainer")
        args = self.args
        collate_fn = self.data_collator
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate_fn = self._get_collator_with_removed_columns(collate_fn, description=description)
        options: dict[str, Any] = {
            "batch_size": batch_size,
            "collate_fn": collate_fn,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "in_order": args.dataloader_in_order,
        }
        if not isinstance(dataset, IterableDataset):
            sampler = sampler_fn(dataset) if sampler_fn else SequentialSampler(dataset)
            options |= self._map_style_options(sampler)
        return PreparedLoader(self.accelerator, StatefulDataLoader(dataset, **options | self.loader_options))

    def _map_style_options(self, sampler: Any) -> dict[str, Any]:
        args = self.args
        seeding = functools.partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index)
        if isinstance(sampler, BatchRebalanceSampler):
            return {"worker_init_fn": seeding, "batch_sampler": sampler, "batch_size": 1}
        shuffles = type(sampler) is RandomSampler and not sampler.replacement and self.accelerator.use_seedable_sampler
        is_plain = (shuffles or type(sampler) is SequentialSampler) and len(sampler) == len(sampler.data_source)
        if is_plain and not self.accelerator.split_batches:
            # Each step has the samples that it has under `Trainer`, and the loader can enter this order
            # anywhere, on any number of processes.
            seed = args.seed if args.data_seed is None else args.data_seed
            sampler = DistributedSampler(
                sampler.data_source, args.world_size, args.process_index, shuffles, seed, args.dataloader_drop_last
            )
        return {"worker_init_fn": seeding, "sampler": sampler, "drop_last": args.dataloader_drop_last}

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, PreparedLoader):
            raise TypeError(
                f"get_train_dataloader() returned a {type(dataloader).__name__}, whose state cannot be saved. "
                "Return prepare(self.accelerator, StatefulDataLoader(...)), from integrations.accelerate"
            )
        self._prepared = dataloader
        return values

    def _save_rng_state(self, output_dir: str) -> None:
        # The one part of saving that runs on every process, before the checkpoint is pushed or rotated.
        super()._save_rng_state(output_dir)
        self._prepared._save(Path(output_dir, _NAME))

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """The epoch and the batch to go on from. `Trainer` can only guess them for a stream."""
        guess = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        self._generators_restored = False
        if resume_from_checkpoint is None or self.args.ignore_data_skip:
            return guess
        if self.state.global_step >= max_steps:
            return num_train_epochs, 0  # `Trainer` would take one more step before it noticed.
        prepared = self._prepared
        if not any(Path(resume_from_checkpoint).glob(f"{_NAME}_*")):
            raise StateError(
                f"{resume_from_checkpoint} has no loader state: it was saved by a plain Trainer or with "
                "save_only_model. Pass ignore_data_skip=True to start its epoch's data from the beginning"
            )
        prepared._load(Path(resume_from_checkpoint, _NAME))
        return prepared.epoch, self._batches_done()

    def _batches_done(self) -> int:
        """Of the loaded epoch. The batch size, the accumulation or the number of processes may have changed."""
        prepared = self._prepared
        accumulation = self.args.gradient_accumulation_steps
        position = prepared._position
        progress = prepared.loader._loader_progress()
        batches = position.batches
        if not (position.in_epoch and position.ahead):
            return batches
        if progress.total_batches is None:  # `Trainer` ends such an epoch after `max_steps` steps of its own
            batches = min(batches, self.state.global_step * accumulation)
        elif not isinstance(prepared.dataset, IterableDataset):
            batches = len(prepared) - (progress.total_batches - progress.batches)
        return batches - batches % accumulation

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is there already, so nothing is skipped."""
        return dataloader

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # `Trainer` restores the generators after the first step's batches are read, which is too late for a
        # dataset that draws from them.
        self._load_rng_state(kwargs["resume_from_checkpoint"])
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._generators_restored:
            super()._load_rng_state(checkpoint)
            self._generators_restored = True


def _is_table(dataset: object) -> bool:
    if not is_datasets_available():
        return False
    from datasets import Dataset

    return isinstance(dataset, Dataset)
