"""One call of `Trainer.train`: keeps its epochs and its optimizer steps in line with the loader's position."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers import TrainingArguments as Arguments

from ..errors import ResumeWarning, StateError
from ..introspection.probing import length_of
from . import transformers_private as private
from .prepared import PreparedLoader
from .prepared_files import read_own_file

_NAME = "stateful_dataloader"


class Run(TrainerCallback):
    """To `Trainer`, a resumed epoch is a new and shorter one. This comes before all other callbacks, and hides that."""

    def __init__(self, args: Arguments, checkpoint: Any) -> None:
        self.shortened_to: int | None = None  # batches, for the epoch that is resumed
        self._args = args
        self._checkpoint = checkpoint
        self._resumes_data = False
        self._length: int | None = None  # of a whole epoch
        self._done = 0  # batches of this epoch that the model has seen
        self._unstepped = 0  # batches, of any epoch, whose gradients wait for the optimizer
        self._unsaved = 0  # those of them that a checkpoint would count as done
        self._epoch = 0
        self._is_miscounted = False  # this epoch, by `Trainer`
        self._is_empty = False  # a resumed epoch with no batch left, which runs for the sake of its end
        self._filter = private.NoSampleFilter()

    def epoch_to_resume(self, global_step: int, steps_per_epoch: int) -> int:
        args = self._args
        checkpoint = self._checkpoint
        if global_step >= (args.max_steps if args.max_steps > 0 else args.num_train_epochs * steps_per_epoch):
            return sys.maxsize  # `Trainer` would take one more step before it noticed.
        if not any(Path(checkpoint).glob(f"{_NAME}_*")):
            raise StateError(
                f"{checkpoint} has no loader state: it was saved by a plain Trainer or with "
                "save_only_model. Pass ignore_data_skip=True to start its epoch's data from the beginning"
            )
        self._resumes_data = True
        return read_own_file(Path(checkpoint, _NAME), args.process_index, args.world_size).position.epoch

    def begin_step(self) -> int:
        """Returns how many batches the step has. Before 4.52, `Trainer` can leave out an epoch's last few."""
        self._prepared._hold()
        self._unsaved = self._unstepped
        batches = self._args.gradient_accumulation_steps
        if private.steps_across_epochs():
            batches -= self._unstepped
        return batches if self._length is None else min(batches, self._length - self._done)

    def save(self, folder: str) -> None:
        if self._unsaved:
            warnings.warn(
                f"This checkpoint lacks the gradients of an epoch's last {self._unsaved} batches, which Trainer keeps "
                "for the next epoch's first step. A resume from it will differ; save by steps instead",
                ResumeWarning,
                stacklevel=2,
            )
        self._prepared._save(Path(folder, _NAME))

    def close(self) -> None:
        self._filter.logger.removeFilter(self._filter)

    def show_length(self) -> None:
        """Releases before 5.3 take `len(loader)` as each epoch begins, between two rounds of callbacks."""
        if self._length is None or private.has_epoch_method():
            return
        if private.steps_across_epochs():  # It needs a spare step, to finish the one that the last epoch began.
            self._prepared._show_length(self._length + self._args.gradient_accumulation_steps)
        else:
            self._prepared._show_length(self.shortened_to)

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        state.global_step = int(state.global_step)
        prepared = private.training_loader(state, kwargs["train_dataloader"])
        if not isinstance(prepared, PreparedLoader):
            raise TypeError(
                f"get_train_dataloader() returned a {type(prepared).__name__}, whose state cannot be saved. "
                "Return prepare(self.accelerator, StatefulDataLoader(...)), from integrations.accelerate"
            )
        self._prepared = prepared
        self._length = length_of(prepared)
        self._done = self._unstepped = self._unsaved = 0
        accumulation = args.gradient_accumulation_steps
        if private.steps_across_epochs() and self._length is not None and self._length < accumulation:
            raise ValueError(
                f"an epoch has {self._length} batches and a step {accumulation}, which transformers 4.46 counts "
                "wrongly; lower gradient_accumulation_steps, or use a later release"
            )
        prepared.loader._loader_expect_read_ahead(accumulation + 1)
        if self._resumes_data:
            self._resume()

    def on_epoch_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._prepared._show_length(None)
        self._epoch = self._prepared.epoch
        self._is_miscounted = self._done > 0 or self.shortened_to is not None or private.steps_across_epochs()
        if self._is_empty:
            self._filter.logger.addFilter(self._filter)

    def on_substep_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._done += 1
        self._unstepped += 1

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._done += 1
        self._unstepped = self._unsaved = 0
        self._prepared._release()
        if self._is_miscounted:
            whole = args.max_steps * args.gradient_accumulation_steps if self._length is None else self._length
            state.epoch = self._epoch + self._done / whole

    def on_epoch_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._is_empty:
            control.should_training_stop = False
        prepared = self._prepared
        if not (control.should_training_stop and self._unstepped):
            prepared._release()
            self._unsaved = self._unstepped
            # `Trainer` counts a sized loader's batches and never asks for one more, so the loader must be told.
            if prepared.end_of_dataloader or not control.should_training_stop:
                prepared._end_epoch()
        self.shortened_to = None
        self._done = 0
        self._is_empty = False
        self.close()

    def _resume(self) -> None:
        prepared = self._prepared
        prepared._load(Path(self._checkpoint, _NAME))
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
        """Counted from the end where that is known, since the batch size or the world size may have changed."""
        prepared = self._prepared
        progress = prepared.loader._loader_progress()
        if progress.total_batches is None or isinstance(prepared.dataset, IterableDataset):
            return max(0, length - prepared._position.batches)
        return progress.total_batches - progress.batches


class AfterOthers(TrainerCallback):
    """The last callback, so that the others see the loader's true length."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_begin(self, *arguments: Any, **kwargs: Any) -> None:
        self._run.show_length()

    def on_epoch_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not control.should_training_stop:
            self._run.show_length()
