"""Exact resume for Lightning's `Trainer.fit`, in the packages `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from ..checkpoint.generators import States
from ..errors import ResumeWarning, StateError, logger
from ..loader import StatefulDataLoader
from . import lightning_private as private
from .generators import GENERATORS
from .lightning_in_step import after_first_step, sit_out
from .lightning_loaders import batches_done, is_about_to_cycle, loaders_of, may_run_out, prepare_loader
from .lightning_marks import KEY, Bookmark, Place, mark_for, read_marks, write_marks
from .lightning_private import Counts, Loop, Overrides

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["ExactResume"]

_NEW_DATA = "To go on with this model on other data, pass ExactResume(data_version=...) a new value"


class Step(NamedTuple):
    """The batch that Lightning has last asked for."""

    counts: Counts
    delivered: int  # by the first loader, just before it asked


class ExactResume(private.Callback):
    """A callback that makes `Trainer.fit(ckpt_path=...)` go on with exactly the batches of the unbroken run.

    It works with `lightning.pytorch` and `pytorch_lightning`. The checkpoint gains every rank's loader state and its
    Python, NumPy and torch CPU generators, but no GPU generator.

    - Gradients are not saved, so a checkpoint from inside a step or an accumulation resumes at the last optimizer step.
    - One from an epoch's last batch onwards resumes at the next epoch, and skips the validation and
      `on_train_epoch_end` if they had yet to run. So the generators are put back after each validation within `fit`.
    - From Lightning 2.5, a resume in mid-epoch skips a validation that was due, and `on_train_epoch_start`.
      `GradientAccumulationScheduler` is still applied.
    - Lightning saves an epoch's checkpoint before it steps `ReduceLROnPlateau`, so a resume from that loses one step.
    - A stream without state that has a length or `limit_train_batches` is replayed even between epochs.
    - Several training loaders must be map-style, and combined as a list or dict or with `mode="min_size"`.
    - A sampler that has one rank's share is not given another, but Lightning replaces a `DistributedSampler` inside a
      `batch_sampler` by its own.

    Under `in_step(loader)`, a rank that has run out adds a zero gradient, and `training_step` is not called.
    `on_before_batch_transfer` gets None for such a batch, and the hooks at its start and end get `()`. Logging each
    step with `sync_dist=True`, `SyncBatchNorm`, manual optimization and strategies other than DDP then raise, and a
    collective of your own would hang. Use `drop_rest=True`, or turn that None into a batch whose loss is zero.

    Args:
        data_version: A name for the training data, which checkpoints keep. From one with another name, or none, the
            model, the optimizer and the step count resume, and the epoch starts again on the new data.
    """

    def __init__(self, *, data_version: str | int | None = None) -> None:
        private.check_release()
        if not isinstance(data_version, str | int | None):
            raise TypeError(f"data_version must be a str, an int or None, got {data_version!r}")
        self.data_version = data_version
        self._loop: Loop | None = None
        self._loaders: list[StatefulDataLoader[Any]] = []
        self._step: Step | None = None
        self._mark: Bookmark | None = None
        self._loaded: list[Bookmark] = []  # by rank
        self._resumed: Bookmark | None = None  # until its epoch's next batch
        self._training_generators: States = {}
        self._must_check_step = False
        self._for_fit = Overrides()
        self._for_step = Overrides()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        private.check_release(trainer)
        self._mark = self._resumed = None
        self._loaded = []
        self._for_fit.undo()
        self._for_fit.of_loaders(trainer, functools.partial(prepare_loader, before_dropping=self._take_states))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._for_fit.undo()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1 and not dist.is_initialized():
            raise ValueError(f"ExactResume needs torch.distributed, which {type(trainer.strategy).__name__} lacks")
        loop = self._follow(trainer)
        loaded = self._loaded
        self._loaded = []
        if loaded:
            mark = mark_for(loaded, trainer.global_rank, trainer.world_size)
            self._mark = self._resume(loop, mark, other_ranks=len(loaded) != trainer.world_size)
            if self._resumed is not None:
                _schedule_accumulation(trainer, pl_module)
        elif not trainer.global_step:
            self._mark = Bookmark(Counts(), [], {})

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow(trainer)  # The loaders may have been reloaded.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._for_step.undo()
        self._training_generators = GENERATORS.read()
        if self._must_check_step:
            self._must_check_step = False
            after_first_step(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning skips a validation that was due at the checkpoint, so training must not depend on its draws.
        if self._step is not None:
            GENERATORS.write(self._training_generators)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._for_step.undo()
        self._move_mark()
        self._take_states()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave(validating=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._for_step.undo()
        self._for_fit.undo()
        self._leave(trainer.validating)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._move_mark(trainer.validating)
        self._take_states()
        marks = self._loaded  # if the resumed run had nothing left to do
        if self._mark is not None:
            own = self._mark._replace(data_version=self.data_version)
            marks = [own] * trainer.world_size
            if trainer.world_size > 1:
                dist.all_gather_object(marks, own)
        if marks:
            checkpoint[KEY] = write_marks(marks)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        marks = read_marks(checkpoint[KEY]) if KEY in checkpoint else []
        if (marks[0].data_version if marks else None) != self.data_version:
            marks = self._marks_for_new_data(trainer, checkpoint, marks)
        if marks:
            self._loaded = marks
            private.rewrite_progress(trainer, checkpoint, marks[0].counts)
        elif checkpoint["global_step"]:
            warnings.warn(
                "The checkpoint was saved without ExactResume, so this resume may lose or repeat batches",
                ResumeWarning,
                stacklevel=2,
            )

    def _marks_for_new_data(self, trainer: Trainer, checkpoint: dict[str, Any], old: list[Bookmark]) -> list[Bookmark]:
        counts = old[0].counts if old else private.counts_in(checkpoint)
        message = (
            f"The checkpoint is for data_version={old[0].data_version if old else None!r} and this is "
            f"{self.data_version!r}, so epoch {counts.epoch} starts at the data's beginning."
        )
        if self.data_version is None:  # It was more likely forgotten than changed.
            warnings.warn(message, ResumeWarning, stacklevel=2)
        else:
            logger.warning(message)
        generators = old[trainer.global_rank].generators if len(old) == trainer.world_size else {}
        counts = counts._replace(batches=0, loaders_epoch=counts.epoch)
        return [Bookmark(counts, [], generators, data_version=self.data_version)] * trainer.world_size

    def _follow(self, trainer: Trainer) -> Loop:
        loop = Loop(trainer, self._before_batch, functools.partial(self._after_batch, trainer))
        self._loaders = loaders_of(loop)
        self._must_check_step = trainer.world_size > 1 and may_run_out(loop)
        self._expect_read_ahead(loop)
        self._loop = loop
        self._step = None
        return loop

    def _expect_read_ahead(self, loop: Loop) -> None:
        for loader in self._loaders:
            loader._loader_expect_read_ahead(loop.accumulation + 2)

    def _leave(self, validating: bool) -> None:
        self._move_mark(validating)
        self._loop = self._step = None
        self._loaders = []
        self._take_states()

    def _before_batch(self) -> None:
        loop = self._loop
        assert loop is not None
        if self._resumed is not None:
            GENERATORS.write(self._resumed.generators)
            loop.end_restart(self._resumed.counts)
            self._resumed = None
        self._move_mark()
        if is_about_to_cycle(self._loaders):
            self._take_states()
        if self._step is None:  # A hook may have changed the accumulation for this epoch.
            self._expect_read_ahead(loop)
        self._step = Step(loop.counts_after_next_batch(), self._loaders[0]._loader_delivered())

    def _after_batch(self, trainer: Trainer, batch: Any) -> None:
        assert self._loop is not None
        if batch is None and may_run_out(self._loop):
            sit_out(trainer.lightning_module, self._for_step)

    def _move_mark(self, validating: bool = False) -> None:
        """Bring the mark to the present if that can be resumed from."""
        loop = self._loop
        step = self._step
        if loop is None or step is None or not loop.has_learnt_from(step.counts):
            return
        ended = loop.is_on_last_batch
        counts = loop.counts_before_next_epoch(step.counts) if ended else step.counts
        places = [_place_of(loader, loop, step) for loader in self._loaders]
        generators = self._training_generators if validating else GENERATORS.read()
        self._mark = Bookmark(counts, [], generators, discard=ended and not loop.is_exhausted, places=places)

    def _take_states(self) -> None:
        """For a checkpoint, or because a loader is about to leave the mark out of reach."""
        if self._mark is not None:
            self._mark = self._mark.with_states()

    def _resume(self, loop: Loop, mark: Bookmark, other_ranks: bool) -> Bookmark:
        counts = mark.counts
        loop.set_loaders_epoch(counts.loaders_epoch)
        # Before the load too: if they first moved after the discarded batch, a loader could take that for seeding.
        GENERATORS.write(mark.generators)
        try:
            self._load(mark.states)
            if other_ranks:
                mark = mark._replace(states=[loader.state_dict() for loader in self._loaders])
            if mark.discard:
                loop.discard_batch()
        except StateError as error:
            # Loaders that are about to be reloaded may rightly be for other data.
            if counts.batches or not loop.will_reload or len(mark.states) != len(self._loaders):
                raise StateError(f"{error}. {_NEW_DATA}") from error
        if counts.batches:
            loop.continue_epoch(batches_done(loop, self._loaders, counts.batches))
            self._resumed = mark
        else:
            if counts.epoch and not mark.states:  # Lightning has read from them already, and will start them again.
                for loader in self._loaders:
                    loader._loader_undo_look()
            loop.await_new_epoch()
            GENERATORS.write(mark.generators)
        return mark

    def _load(self, states: list[dict[str, Any]]) -> None:
        if states and len(states) != len(self._loaders):
            raise StateError(
                f"the checkpoint is from {len(states)} training loaders, and there are {len(self._loaders)} "
                "now; build them as they were"
            )
        for loader, state in zip(self._loaders, states, strict=False):
            loader.load_state_dict(state)


def _schedule_accumulation(trainer: Trainer, module: LightningModule) -> None:
    """`GradientAccumulationScheduler` acts as an epoch starts, and from 2.5 a resumed epoch does not."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if hasattr(callback, "get_accumulate_grad_batches"):
            callback.on_train_epoch_start(trainer, module)


def _place_of(loader: StatefulDataLoader[Any], loop: Loop, step: Step) -> Place:
    """Where Lightning has read ahead, or will leave the epoch unfinished, a resume makes its last fetch again."""
    if loop.is_exhausted:
        return Place(loader, None)
    if loop.reads_ahead or (loop.is_on_last_batch and len(loop.iterables) == 1):
        return Place(loader, step.delivered)
    return Place(loader, loader._loader_delivered() - loop.is_on_last_batch)
