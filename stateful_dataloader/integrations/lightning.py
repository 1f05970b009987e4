"""Exact resume for Lightning's `Trainer.fit`."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, NamedTuple

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import IterableDataset

from ..checkpoint.generators import States
from ..distributed import merge_states
from ..errors import ResumeWarning, StateError
from .generators import GENERATORS
from .lightning_loop import Counts, Loop, rewrite_progress

__all__ = ["ExactResume"]

_KEY = "stateful_dataloader"


class Mark(NamedTuple):
    """A point that one rank can resume from: the model has learnt from every batch before it, and no other."""

    counts: Counts
    states: list[dict[str, Any]]  # by loader
    generators: States
    discard: bool = False  # the epoch is over, and Lightning left the loaders one batch after `states`


class Step(NamedTuple):
    """The batch that Lightning has last asked for."""

    counts: Counts
    states: list[dict[str, Any]]  # just before it asked


class ExactResume(Callback):
    """Makes `Trainer.fit(ckpt_path=...)` go on with exactly the batches of the unbroken run, on every rank."""

    def __init__(self) -> None:
        self._loop: Loop | None = None
        self._step: Step | None = None
        self._mark: Mark | None = None
        self._loaded: list[Mark] = []  # by rank
        self._resumed_generators: States = {}
        self._training_generators: States = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == TrainerFn.FITTING:
            self._mark = None
            self._loaded = []
            self._resumed_generators = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1 and not dist.is_initialized():
            raise ValueError(f"ExactResume needs torch.distributed, which {type(trainer.strategy).__name__} lacks")
        self._loop = Loop(trainer, self._before_batch)
        self._step = None
        loaded = self._loaded
        self._loaded = []
        if loaded:
            other_ranks = len(loaded) != trainer.world_size
            self._mark = self._resume(self._loop, _mark_for(loaded, trainer), other_ranks)
        elif not trainer.global_step:
            self._mark = Mark(Counts(), [], {})

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loop = Loop(trainer, self._before_batch)  # The loaders may have been reloaded.
        self._step = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._training_generators = GENERATORS.read()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning skips a validation that was due at the checkpoint, so training must not depend on its draws.
        if self._step is not None:
            GENERATORS.write(self._training_generators)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._move_mark()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._move_mark()
        self._loop = None
        self._step = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._move_mark(trainer.validating)
        self._loop = None
        self._step = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._move_mark(trainer.validating)
        marks = self._loaded  # if the resumed run had nothing left to do
        if self._mark is not None:
            marks = [self._mark] * trainer.world_size
            if trainer.world_size > 1:
                dist.all_gather_object(marks, self._mark)
        if marks:
            checkpoint[_KEY] = [mark._asdict() | {"counts": mark.counts._asdict()} for mark in marks]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if _KEY in checkpoint:
            self._loaded = _read_marks(checkpoint[_KEY])
            rewrite_progress(checkpoint, self._loaded[0].counts)
        elif checkpoint["global_step"]:
            warnings.warn(
                "The checkpoint was saved without ExactResume, so this resume may lose or repeat batches",
                ResumeWarning,
                stacklevel=2,
            )

    def _before_batch(self) -> None:
        loop = self._loop
        assert loop is not None
        GENERATORS.write(self._resumed_generators)
        self._resumed_generators = {}
        states = [loader.state_dict() for loader in loop.loaders]
        self._move_mark(states=states)
        self._step = Step(loop.counts_after_next_batch(), states)

    def _move_mark(self, validating: bool = False, states: list[dict[str, Any]] | None = None) -> None:
        """Bring the mark to the present if that can be resumed from. `states` are the loaders' present ones."""
        loop = self._loop
        step = self._step
        if loop is None or step is None or not loop.has_learnt_from(step.counts):
            return
        counts = step.counts
        ended = loop.is_on_last_batch
        if loop.is_exhausted or not (ended or loop.reads_ahead):
            states = states or [loader.state_dict() for loader in loop.loaders]
        else:
            states = step.states
        if ended:
            counts = loop.counts_before_next_epoch(counts)
        generators = self._training_generators if validating else GENERATORS.read()
        self._mark = Mark(counts, states, generators, discard=ended and not loop.is_exhausted)

    def _resume(self, loop: Loop, mark: Mark, other_ranks: bool) -> Mark:
        counts = mark.counts
        if mark.states and len(mark.states) != len(loop.loaders):
            raise StateError(
                f"the checkpoint is from {len(mark.states)} training loaders, and there are {len(loop.loaders)} "
                "now; build them as they were"
            )
        loop.set_loaders_epoch(counts.loaders_epoch)
        # Loaders that are about to be reloaded may rightly be for other data.
        replaced = loop.will_reload and not counts.batches
        tolerated = [StateError] if replaced else []
        with contextlib.suppress(*tolerated):
            for loader, state in zip(loop.loaders, mark.states, strict=False):
                loader.load_state_dict(state)
            if other_ranks:
                mark = mark._replace(states=[loader.state_dict() for loader in loop.loaders])
            if mark.discard:
                loop.discard_batch()
        if counts.batches:
            loop.continue_epoch(_batches_done(loop, counts.batches))
            self._resumed_generators = mark.generators
        else:
            loop.await_new_epoch()
            GENERATORS.write(mark.generators)
        return mark


def _read_marks(saved: Any) -> list[Mark]:
    try:
        return [Mark(**mark | {"counts": Counts(**mark["counts"])}) for mark in saved]
    except (TypeError, KeyError) as error:
        raise StateError(f"checkpoint[{_KEY!r}] is not what ExactResume saves: {error!r}") from error


def _mark_for(marks: list[Mark], trainer: Trainer) -> Mark:
    if len(marks) == trainer.world_size:
        return marks[trainer.global_rank]
    states = [merge_states(ranks) for ranks in zip(*(mark.states for mark in marks), strict=True)]
    return marks[0]._replace(states=states, generators={})  # A rank's generators would repeat its draws.


def _batches_done(loop: Loop, saved: int) -> int:
    """Counted from the end where that is known, since the batch size or the number of ranks may have changed."""
    loader, *others = loop.loaders
    progress = loader._loader_progress()
    if others or loop.length is None or progress.total_batches is None or isinstance(loader.dataset, IterableDataset):
        return saved
    return min(loop.length - 1, len(loader) - (progress.total_batches - progress.batches))
