"""Exact resume for Transformers' `Trainer`, with nothing read twice."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler
from transformers.trainer_utils import get_last_checkpoint

from ..loader import StatefulDataLoader
from . import accelerate_private
from . import transformers_private as private
from .prepared import PreparedLoader
from .transformers_run import AfterOthers, Run

__all__ = ["StatefulTrainer"]


class StatefulTrainer(private.HookedTrainer):
    """A `Trainer` whose checkpoints hold the training loader's state. It takes `Trainer`'s arguments.

    To combine it with another subclass, put it first: `class Mine(StatefulTrainer, SFTTrainer)`. An override of
    `get_train_dataloader` must return `prepare(self.accelerator, loader)`.

    - Data is shared out as by `prepare`, but the default and the sequential order use a `DistributedSampler`. Each
      full step has the samples that it has under `Trainer`, spread differently over the processes.
    - Evaluation is `Trainer`'s own, and shares any stream out. Give a `ShardedStream` for it `rank=0, world_size=1`.
    - A checkpoint from inside a step, as `enable_jit_checkpoint` saves one, resumes with that step's batches.
    - Before 4.52, `Trainer` can leave out an epoch's last batches when it accumulates gradients. This trains on all.
    - Before 5.27 for a stream, and in 4.46 for any data, `Trainer` carries an epoch's last gradients into the next. A
      checkpoint between the two lacks them, and warns: save by steps. In 4.46 an epoch needs at least one whole step.
    - Older releases cannot resume on several CPU processes, since they load the optimizer onto `cpu:0`.
    - Tensor, context and sequence parallelism are refused.

    Args:
        loader_options: More arguments for `StatefulDataLoader`, such as `{"seed": 0}`.
    """

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        private.check_release()
        accelerate_private.check_release("StatefulTrainer")
        super().__init__(*args, **kwargs)
        self.loader_options = dict(loader_options or {})
        self.__run = Run(self.args, None)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:  # Found once, so that the weights and the data are from the same.
            checkpoint = get_last_checkpoint(self.args.output_dir) or True  # type: ignore[no-untyped-call]
        run = self.__run = Run(self.args, checkpoint)
        last = AfterOthers(run)
        self.callback_handler.callbacks.insert(0, run)
        self.add_callback(last)
        try:
            return super().train(checkpoint, *args, **kwargs)
        finally:
            run.close()
            self.pop_callback(run)
            self.pop_callback(last)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Any:
        num_batches = self.__run.begin_step() if self.is_in_train else num_batches
        return super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is there already, so nothing is skipped."""
        return dataloader

    def _make_training_loader(self, dataset: Any, collate_fn: Any, batch_size: int, sampler: Any) -> PreparedLoader:
        if private.splits_model(self):
            raise ValueError("StatefulTrainer does not support tensor, context or sequence parallelism; use Trainer")
        options = private.loader_options(self.args)
        options.update(batch_size=batch_size, collate_fn=collate_fn)
        if not isinstance(dataset, IterableDataset):
            options["worker_init_fn"] = private.worker_seeding(self.args)
            options |= self._order_options(SequentialSampler(dataset) if sampler is None else sampler)
        return PreparedLoader(self.accelerator, StatefulDataLoader(dataset, **options | self.loader_options))

    def _order_options(self, sampler: Any) -> dict[str, Any]:
        args = self.args
        if private.yields_batches(sampler):
            return {"batch_sampler": sampler, "batch_size": 1}
        shuffles = type(sampler) is RandomSampler and not sampler.replacement and self.accelerator.use_seedable_sampler
        is_plain = (shuffles or type(sampler) is SequentialSampler) and len(sampler) == len(sampler.data_source)
        if is_plain and not self.accelerator.split_batches:
            # Each step has the samples that it has under `Trainer`, and the loader can enter this order
            # anywhere, on any number of processes.
            seed = args.seed if args.data_seed is None else args.data_seed
            sampler = DistributedSampler(
                sampler.data_source, args.world_size, args.process_index, shuffles, seed, args.dataloader_drop_last
            )
        return {"sampler": sampler, "drop_last": args.dataloader_drop_last}

    def _on_save(self, folder: str) -> None:
        self.__run.save(folder)

    def _epoch_to_resume(self, steps_per_epoch: int) -> int:
        return self.__run.epoch_to_resume(int(self.state.global_step), steps_per_epoch)

    def _shortened_epoch(self) -> int | None:
        return self.__run.shortened_to
