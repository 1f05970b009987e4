"""`StatefulTrainer`, and the callback that keeps `Trainer`'s epochs and optimizer steps in line with the loader.

`Trainer` resumes by working out the epoch from its step count and skipping batches. Here the loader is restored from
its own state instead, and `Trainer` is told to skip nothing. It then sees the rest of the epoch as a new, shorter
epoch, and `Run` corrects what it would count wrongly.

For example, an epoch has 10 batches, and the checkpoint is from after batch 6 of epoch 1. `Trainer` is told that epoch
1 has 4 batches. After the first of them it would report `state.epoch` as 1.25, and `Run` changes that to 1.7.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers import TrainingArguments as Arguments
from transformers.trainer_utils import get_last_checkpoint

from ...errors import ResumeWarning, StateError
from ...introspection.probing import length_of
from ...loader import StatefulDataLoader
from ..accelerate import private as accelerate_private
from ..accelerate.prepared import PreparedLoader, read_own_file
from . import private, rollouts
from .epoch_ends import EpochEnds

_FILE_STEM = "stateful_dataloader"  # how the names of the loader's files in a checkpoint's folder begin


class StatefulTrainer(private.HookedTrainer):
    """A `Trainer` whose checkpoints hold the training loader's state. It takes `Trainer`'s arguments.

    To combine it with another subclass, put it first: `class Mine(StatefulTrainer, SFTTrainer)`. If you override
    `get_train_dataloader`, return `prepare(self.accelerator, loader)`.

    - Data is split between the processes as `prepare` splits it, except that the default shuffle and the sequential
      order use a `DistributedSampler`. Each full step has the same samples as under `Trainer`, but they are spread
      differently over the processes.
    - Evaluation uses `Trainer`'s own loader, which splits any stream between the processes. So give a `ShardedStream`
      for evaluation `rank=0, world_size=1`.
    - A checkpoint from inside a step, such as `enable_jit_checkpoint` saves, resumes with that step's batches.
    - If processes have unequal shares, each begins its next epoch as its own share ends. What you log, evaluate or save
      by epochs happens at the step on which the last one finishes.
    - A checkpoint from between two uses of one of TRL's rollouts, as in GRPO, cannot be exact, and warns.
    - Tensor, context and sequence parallelism are refused.

    With older releases of Transformers:

    - Before 4.52, `Trainer` can leave out an epoch's last batches when it accumulates gradients. `StatefulTrainer`
      trains on all of them.
    - Before 5.27 for a stream, and in 4.46 for any data, `Trainer` carries the gradients of an epoch's last batches
      into the next epoch. A checkpoint from between the two epochs lacks those gradients, and warns. Save by steps to
      avoid that.
    - In 4.46, an epoch must have at least the batches of one optimizer step.
    - Older releases cannot resume on several CPU processes, since they load the optimizer onto `cpu:0`.

    Args:
        loader_options: More arguments for the training `StatefulDataLoader`, such as `{"seed": 0}`.
    """

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        private.check_release()
        accelerate_private.check_release("StatefulTrainer")
        super().__init__(*args, **kwargs)
        self.loader_options = dict(loader_options or {})
        self.__run = Run(self.args, None)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:  # True means the latest. Find it once, so weights and loader load from the same folder.
            checkpoint = get_last_checkpoint(self.args.output_dir) or True  # type: ignore[no-untyped-call]
        run = self.__run = Run(self.args, checkpoint)
        last, epoch_ends = AfterOthers(run), EpochEnds()
        self.callback_handler.callbacks.insert(0, run)
        self.add_callback(epoch_ends)
        self.add_callback(last)
        try:
            return super().train(checkpoint, *args, **kwargs)
        finally:
            run.remove_log_filter()
            for callback in (run, epoch_ends, last):
                self.pop_callback(callback)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Any:
        num_batches = self.__run.begin_step() if self.is_in_train else num_batches
        return super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return `dataloader` without skipping any batch, since its loaded state has put it at the right one."""
        return dataloader

    def _make_training_loader(self, dataset: Any, collate_fn: Any, batch_size: int, sampler: Any) -> PreparedLoader:
        if private.splits_model(self):
            raise ValueError("StatefulTrainer does not support tensor, context or sequence parallelism; use Trainer")
        options = private.loader_options(self.args)
        options.update(batch_size=batch_size, collate_fn=collate_fn)
        if not isinstance(dataset, IterableDataset):
            options["worker_init_fn"] = private.worker_init_fn(self.args)
            options |= self._sampler_options(SequentialSampler(dataset) if sampler is None else sampler)
        return PreparedLoader(self.accelerator, StatefulDataLoader(dataset, **options | self.loader_options))

    def _sampler_options(self, sampler: Any) -> dict[str, Any]:
        """Return the loader's arguments for reading a map-style dataset in the order of `Trainer`'s `sampler`."""
        args = self.args
        if private.is_batch_sampler(sampler):
            return {"batch_sampler": sampler, "batch_size": 1}
        shuffles = type(sampler) is RandomSampler and not sampler.replacement and self.accelerator.use_seedable_sampler
        is_plain = (shuffles or type(sampler) is SequentialSampler) and len(sampler) == len(sampler.data_source)
        if is_plain and not self.accelerator.split_batches:
            # A `DistributedSampler` gives each step the same samples as `Trainer` would, and the loader can resume it
            # at any position, on any number of processes.
            seed = args.seed if args.data_seed is None else args.data_seed
            sampler = DistributedSampler(
                sampler.data_source, args.world_size, args.process_index, shuffles, seed, args.dataloader_drop_last
            )
        return {"sampler": sampler, "drop_last": args.dataloader_drop_last}

    def _on_save(self, folder: str) -> None:
        rollouts.warn_if_inside_one(self)
        self.__run.save(folder)

    def _epoch_to_resume(self, steps_per_epoch: int) -> int:
        return self.__run.epoch_to_resume(int(self.state.global_step), steps_per_epoch)

    def _shortened_epoch(self) -> int | None:
        return self.__run.shortened_to


class Run(TrainerCallback):
    """The bookkeeping for one call of `Trainer.train`: it saves and loads the loader, and counts its batches.

    `Trainer` runs the rest of a resumed epoch as if it were a whole, shorter epoch. This callback runs before all
    others, and corrects `state.epoch` and the loader's length, so that the others see an unbroken run's values.
    """

    _prepared: PreparedLoader  # the training loader, from `on_train_begin` on

    def __init__(self, args: Arguments, checkpoint: Any) -> None:
        self.shortened_to: int | None = None  # in a resumed epoch of known length, the batches left at the resume
        self._args = args
        self._checkpoint = checkpoint
        self._resumes_data = False  # whether to load the loader's state from `_checkpoint`
        self._length: int | None = None  # batches in a whole epoch, if the loader has a length
        self._done = 0  # batches of this epoch that the model has seen
        self._unstepped = 0  # batches, of any epoch, whose gradients are waiting for the optimizer
        # How many of an epoch's last batches have gradients that `Trainer` keeps for the next epoch's first step. Until
        # that step ends, a checkpoint would count those batches as done, but would not hold their gradients.
        self._lost_if_saved = 0
        self._epoch = 0
        self._is_miscounted = False  # whether `Trainer` computes `state.epoch` wrongly in this epoch
        # Whether this is a resumed epoch with no batch left. It still runs, to trigger `on_epoch_end` callbacks.
        self._is_empty = False
        self._log_filter = private.NoSampleFilter()

    def epoch_to_resume(self, global_step: int, steps_per_epoch: int) -> int:
        """Return the epoch that the checkpoint's loader was in, and note that its state is to be loaded."""
        args = self._args
        checkpoint = self._checkpoint
        if global_step >= (args.max_steps if args.max_steps > 0 else args.num_train_epochs * steps_per_epoch):
            # The checkpoint is from the end of training, so return an epoch past the last. `Trainer` compares its step
            # count with the limit only after a step, so in any real epoch it would train one step too many.
            return sys.maxsize
        if not any(Path(checkpoint).glob(f"{_FILE_STEM}_*")):
            raise StateError(
                f"{checkpoint} has no loader state: it was saved by a plain Trainer or with "
                "save_only_model. Pass ignore_data_skip=True to start its epoch's data from the beginning"
            )
        self._resumes_data = True
        return read_own_file(Path(checkpoint, _FILE_STEM), args.process_index, args.world_size).position.epoch

    def begin_step(self) -> int:
        """Return how many batches this optimizer step has, and make a checkpoint inside it resume at its first batch.

        `Trainer`'s own count is not used, since before 4.52 it can leave out an epoch's last few batches.
        """
        self._prepared._pin()
        self._lost_if_saved = self._unstepped
        batches = self._args.gradient_accumulation_steps
        if private.steps_across_epochs():
            batches -= self._unstepped
        return batches if self._length is None else min(batches, self._length - self._done)

    def save(self, folder: str) -> None:
        if self._lost_if_saved:
            warnings.warn(
                f"This checkpoint lacks the gradients of an epoch's last {self._lost_if_saved} batches, which Trainer "
                "keeps for the next epoch's first step. A resume from it will differ; save by steps instead",
                ResumeWarning,
                stacklevel=2,
            )
        self._prepared._save(Path(folder, _FILE_STEM))

    def remove_log_filter(self) -> None:
        self._log_filter.logger.removeFilter(self._log_filter)

    def override_length(self) -> None:
        """Before Transformers 5.3, make `len(loader)` the batch count of the coming epoch, which a resume shortens.

        Those releases read the length just before they call `on_epoch_begin`, where the true length is restored.
        """
        if self._length is None or private.has_run_epoch():
            return
        # In 4.46 an optimizer step can span two epochs. Add one step's batches to the length, so that `Trainer` also
        # has room to finish a step that the previous epoch began.
        if private.steps_across_epochs():
            self._prepared._override_length(self._length + self._args.gradient_accumulation_steps)
        else:
            self._prepared._override_length(self.shortened_to)

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # After a load, `global_step` is a `ResumedStep`: an int whose `//` and `%` steer `Trainer` to the saved epoch.
        # `Trainer` has chosen its epoch by this point, so make it a plain int again.
        state.global_step = int(state.global_step)
        prepared = private.training_loader(state, kwargs["train_dataloader"])
        if not isinstance(prepared, PreparedLoader):
            raise TypeError(
                f"get_train_dataloader() returned a {type(prepared).__name__}, whose state cannot be saved. "
                "Return prepare(self.accelerator, StatefulDataLoader(...)), from integrations.accelerate"
            )
        self._prepared = prepared
        self._length = length_of(prepared)
        self._done = self._unstepped = self._lost_if_saved = 0
        accumulation = args.gradient_accumulation_steps
        if private.steps_across_epochs() and self._length is not None and self._length < accumulation:
            raise ValueError(
                f"an epoch has {self._length} batches and a step {accumulation}, which transformers 4.46 counts "
                "wrongly; lower gradient_accumulation_steps, or use a later release"
            )
        prepared.loader._loader_expect_read_ahead(accumulation + 1)  # `PreparedLoader` reads 1 past a step's batches
        prepared.loader._loader_rely_on_length()
        if self._resumes_data:
            self._resume()

    def on_epoch_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._prepared._override_length(None)
        self._epoch = self._prepared.epoch
        self._is_miscounted = self._done > 0 or self.shortened_to is not None or private.steps_across_epochs()
        if self._is_empty:
            self._log_filter.logger.addFilter(self._log_filter)

    def on_substep_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._done += 1
        self._unstepped += 1

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._done += 1
        self._unstepped = self._lost_if_saved = 0
        self._prepared._unpin()
        if self._is_miscounted:
            whole = args.max_steps * args.gradient_accumulation_steps if self._length is None else self._length
            state.epoch = self._epoch + self._done / whole

    def on_epoch_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._is_empty:  # `Trainer` has taken the empty epoch for an empty dataset, and wants to stop.
            control.should_training_stop = False
        prepared = self._prepared
        # If training stops inside an optimizer step, checkpoints keep the position from the step's start, so that a
        # resume repeats the step's batches.
        if not (control.should_training_stop and self._unstepped):
            prepared._unpin()
            self._lost_if_saved = self._unstepped
            # `Trainer` counts a sized loader's batches and never reaches `StopIteration`, so end the epoch here.
            if prepared.end_of_dataloader or not control.should_training_stop:
                prepared._end_epoch()
        self.shortened_to = None
        self._done = 0
        self._is_empty = False
        self.remove_log_filter()

    def _resume(self) -> None:
        """Load the loader's state, and work out how much of its epoch is left."""
        prepared = self._prepared
        prepared._load(Path(self._checkpoint, _FILE_STEM))
        position = prepared._position
        if not position.in_epoch:
            return
        self._done = position.batches
        if self._length is not None:
            left = self._batches_left(self._length) if position.ahead else 0
            self.shortened_to = left
            self._done = self._length - left
        self._is_empty = not position.ahead or self.shortened_to == 0

    def _batches_left(self, length: int) -> int:
        """Return how many batches the loaded epoch has left, where a whole epoch has `length`.

        For a stream that is `length` minus the saved batch count. For a map-style dataset it comes from the loader's
        progress, since the saved count is wrong if the batch size or the world size has changed.
        """
        prepared = self._prepared
        progress = prepared.loader._loader_progress()
        if progress.total_batches is None or isinstance(prepared.dataset, IterableDataset):
            return max(0, length - prepared._position.batches)
        return progress.total_batches - progress.batches


class AfterOthers(TrainerCallback):
    """Calls `Run.override_length` as the last callback, so that all others see the loader's true length."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_begin(self, *arguments: Any, **kwargs: Any) -> None:
        self._run.override_length()

    def on_epoch_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not control.should_training_stop:
            self._run.override_length()
