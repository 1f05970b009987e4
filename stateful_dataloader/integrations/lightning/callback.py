"""`ExactResume`, and the bookmarks that it saves in Lightning's checkpoints.

Lightning can save at any moment, but a run can be resumed exactly only from a point where the optimizer has stepped on
every batch so far. So the callback keeps a `Bookmark` of the latest such point, and saves that in place of the present.
On a load, it rewrites Lightning's counters to match the bookmark, and loads the bookmark's states into the loaders.

For example, with `accumulate_grad_batches=4`, a checkpoint is saved after batch 6. The gradients of batches 5 and 6
are not in it, so it holds the bookmark from after batch 4, and the resumed run starts with batch 5.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from ...checkpoint.generators import GlobalGenerators, States
from ...distributed import merge_states
from ...errors import ResumeWarning, StateError, logger
from ...loader import StatefulDataLoader
from . import private
from .loaders import (
    after_first_step,
    asked_of,
    batches_done,
    is_about_to_cycle,
    is_resized,
    loaders_of,
    may_run_out,
    prepare_loader,
    sit_out,
)
from .private import Counts, FitLoop, Overrides

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

KEY = "stateful_dataloader"  # the key under which `ExactResume` saves its data in Lightning's checkpoint
_GENERATORS = GlobalGenerators()  # saved for the model's own draws, such as dropout
_NEW_DATA = "To go on with this model on other data, pass ExactResume(data_version=...) a new value"


class ExactResume(private.Callback):
    """A callback that makes `Trainer.fit(ckpt_path=...)` go on with exactly the batches of the unbroken run.

    A `Trainer` that trains on this package's loader gets one without being asked. Pass your own to set `data_version`,
    or to get an error in place of a warning for loaders that cannot be resumed exactly.

    It works with `lightning.pytorch` and `pytorch_lightning`. It adds each rank's loader state to the checkpoint, with
    that rank's Python, NumPy and torch CPU generators. GPU generators are not saved.

    Where a run resumes:

    - Gradients are not saved. So a checkpoint from inside a step, or from the middle of a gradient accumulation,
      resumes after the last optimizer step.
    - A checkpoint from an epoch's last batch or later resumes at the next epoch. If the validation and
      `on_train_epoch_end` had yet to run, they are skipped. So that a skipped validation cannot change the training,
      the generators are put back after every validation within `fit`.
    - From Lightning 2.5, a resume in mid-epoch skips `on_train_epoch_start`, and a validation that was due.
      `GradientAccumulationScheduler` is still applied.
    - Lightning saves an epoch's checkpoint before it steps `ReduceLROnPlateau`, so a resume from that checkpoint loses
      one step of the scheduler.

    Loaders:

    - Lightning stops short of a stream's `StopIteration` if it has a length or `limit_train_batches` cuts it off. If
      such a stream has no `state_dict()`, a resume reads the whole epoch again, even from a checkpoint at its end.
    - If there are several training loaders, all must be map-style. Combine them as a list, as a dict, or with
      `mode="min_size"`.
    - A sampler that already reads one rank's share is not wrapped in a distributed sampler. The exception is a
      `DistributedSampler` inside a `batch_sampler`, which Lightning replaces by its own.

    Under `in_step(loader)`, a rank that has run out of batches adds a zero gradient, without calling `training_step`.
    For such a step, `on_before_batch_transfer` gets None, and `on_train_batch_start` and `on_train_batch_end` get `()`.
    That rank would miss any other collective in the step. So these raise an error: logging each step with
    `sync_dist=True`, `SyncBatchNorm`, manual optimization, and any strategy but DDP. A collective of your own in
    `training_step` would hang. In these cases, pass `drop_rest=True`, or have `on_before_batch_transfer` turn None into
    a batch whose loss is zero.

    Args:
        data_version: A name for the training data, which is saved in checkpoints. Change it to go on with a model on
            new data. If the checkpoint has another name, or none, the model, the optimizer and the step count resume,
            and the epoch starts again at the beginning of the new data.
    """

    def __init__(self, *, data_version: str | int | None = None) -> None:
        private.check_release()
        if not isinstance(data_version, str | int | None):
            raise TypeError(f"data_version must be a str, an int or None, got {data_version!r}")
        self.data_version = data_version
        self._loop: FitLoop | None = None  # None outside `fit`
        self._loaders: list[StatefulDataLoader[Any]] = []
        self._step: Step | None = None  # None until this epoch's first fetch
        self._bookmark: Bookmark | None = None  # the latest point that this rank can resume from
        self._loaded: list[Bookmark] = []  # each rank's saved point to resume from, until training starts
        self._resumed: Bookmark | None = None  # after a resume in mid-epoch, the loaded point; None after a fetch
        self._training_generators: States = {}  # the global generators at the end of the last training batch
        self._held_warnings: dict[str, type[Warning]] = {}  # messages for the next checkpoint, with their categories
        self._must_check_step = False  # whether to call `after_first_step` (for `in_step`) after the next batch
        self._fit_overrides = Overrides()  # methods of Lightning's that we replace until `fit` ends
        self._step_overrides = Overrides()  # methods of the module that we replace for one step without a batch

    # Lightning's hooks:

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        private.check_release(trainer)
        self._bookmark = self._resumed = None
        self._loaded = []
        self._held_warnings = {}
        self._fit_overrides.undo()
        prepare = functools.partial(prepare_loader, before_dropping=self._capture_states)
        self._fit_overrides.intercept_loaders(trainer, prepare)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fit_overrides.undo()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = self._attach(trainer)
        loaded = self._loaded
        self._loaded = []
        if loaded:
            bookmark = _bookmark_for_rank(loaded, trainer.global_rank, trainer.world_size)
            self._bookmark = self._resume(loop, bookmark, world_size_changed=len(loaded) != trainer.world_size)
            if self._resumed is not None:
                _apply_accumulation_schedule(trainer, pl_module)
        elif not trainer.global_step:  # Until a new run's first step, a checkpoint resumes at the very beginning.
            self._bookmark = Bookmark(Counts(), [], {})

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attach(trainer)  # `reload_dataloaders_every_n_epochs` may have replaced the loaders.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._step_overrides.undo()
        self._training_generators = _GENERATORS.read()
        if self._must_check_step:
            self._must_check_step = False
            after_first_step(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Undo the validation's random draws. A resume skips a validation that was due at the checkpoint, so a resumed
        # run would otherwise train with other random numbers than the unbroken run.
        if self._step is not None:
            _GENERATORS.write(self._training_generators)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_overrides.undo()
        self._advance_bookmark()
        self._capture_states()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach(validating=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._step_overrides.undo()
        self._fit_overrides.undo()
        self._detach(trainer.validating)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._advance_bookmark(trainer.validating)
        self._capture_states()
        while self._held_warnings:
            warnings.warn(*self._held_warnings.popitem(), stacklevel=2)
        if self._bookmark is not None and self._bookmark.error is not None:
            raise StateError(self._bookmark.error)
        bookmarks = self._loaded  # A resumed run that had nothing left to train saves what it loaded.
        if self._bookmark is not None:
            own = self._bookmark._replace(data_version=self.data_version)
            bookmarks = [own] * trainer.world_size
            if trainer.world_size > 1:
                dist.all_gather_object(bookmarks, own)
        if bookmarks:
            checkpoint[KEY] = _encode_bookmarks(bookmarks)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        bookmarks = _decode_bookmarks(checkpoint[KEY]) if KEY in checkpoint else []
        if (bookmarks[0].data_version if bookmarks else None) != self.data_version:
            bookmarks = self._bookmarks_for_new_data(trainer, checkpoint, bookmarks)
        if bookmarks:
            self._loaded = bookmarks
            private.rewrite_progress(trainer, checkpoint, bookmarks[0].counts)
        elif checkpoint["global_step"]:
            self._warn_of_foreign_checkpoint()

    # For `AutomaticResume`:

    @staticmethod
    def _warn_of_foreign_checkpoint() -> None:
        message = "The checkpoint was saved without ExactResume, so this resume may lose or repeat batches"
        warnings.warn(message, ResumeWarning, stacklevel=3)

    @staticmethod
    def _supported_loaders(trainer: Trainer, loop: FitLoop) -> list[StatefulDataLoader[Any]]:
        """Return the loop's loaders. Raise `TypeError` or `ValueError` unless they can be resumed exactly."""
        loaders = loaders_of(loop)
        if trainer.world_size > 1 and not dist.is_initialized():
            raise ValueError(f"ExactResume needs torch.distributed, which {type(trainer.strategy).__name__} lacks")
        return loaders

    def _stand_down(self, trainer: Trainer) -> None:
        """Stop following the training. Loaders are still prepared as before, so none is shared out twice."""
        self._loop = self._step = self._bookmark = None
        self._loaded = []
        private.unhook_fetches(trainer)

    # Following the training:

    def _attach(self, trainer: Trainer) -> FitLoop:
        """Check the trainer's present loaders, and have `_before_fetch` and `_after_fetch` called for each batch."""
        loop = FitLoop(trainer)
        self._loaders = self._supported_loaders(trainer, loop)
        loop.hook_fetches(self._before_fetch, functools.partial(self._after_fetch, trainer))
        for loader in self._loaders if loop.length is not None else ():
            loader._loader_rely_on_length()
        self._must_check_step = trainer.world_size > 1 and may_run_out(loop)
        self._expect_read_ahead(loop)
        self._loop = loop
        self._step = None
        return loop

    def _expect_read_ahead(self, loop: FitLoop) -> None:
        """Have the loaders keep enough past states for a checkpoint to go back to the last optimizer step.

        That is up to `accumulate_grad_batches` batches back, plus 2 for batches fetched ahead of the training.
        """
        for loader in self._loaders:
            loader._loader_expect_read_ahead(loop.accumulation + 2)

    def _detach(self, validating: bool) -> None:
        """Let go of the loop and the loaders. Keep the point to resume from, as a checkpoint may follow `fit`."""
        self._advance_bookmark(validating)
        self._loop = self._step = None
        self._loaders = []
        self._capture_states()

    def _before_fetch(self) -> None:
        loop = self._loop
        assert loop is not None
        if self._resumed is not None:  # This is the first fetch after a resume in mid-epoch.
            loop.restart_loaders()
            if self._resumed.lengths:
                loop.write_lengths(self._resumed.lengths)
            _GENERATORS.write(self._resumed.generators)
            loop.end_restart(self._resumed.counts)
            self._resumed = None
        self._advance_bookmark()
        if is_about_to_cycle(self._loaders):
            self._capture_states()
        if self._step is None:  # At an epoch's first fetch, a hook may just have changed `accumulate_grad_batches`.
            self._expect_read_ahead(loop)
        self._step = Step(loop.counts_after_next_batch(), self._loaders[0]._loader_delivered())

    def _after_fetch(self, trainer: Trainer, batch: Any) -> None:
        assert self._loop is not None
        if batch is None and may_run_out(self._loop):
            sit_out(trainer.lightning_module, self._step_overrides)

    def _advance_bookmark(self, validating: bool = False) -> None:
        """Move the point to resume from past the last fetched batch, if the optimizer has stepped on that batch."""
        loop = self._loop
        step = self._step
        if loop is None or step is None or not loop.has_learnt_from(step.counts):
            return
        ended = loop.is_on_last_batch
        counts = loop.counts_before_next_epoch(step.counts) if ended else step.counts
        places = [_place_of(loader, loop, step) for loader in self._loaders]
        generators = self._training_generators if validating else _GENERATORS.read()
        lengths = None
        if any(map(is_resized, self._loaders)):
            lengths = loop.read_lengths() | {"asked": asked_of(loop, self._loaders)}
        discard = ended and not loop.is_exhausted
        self._bookmark = Bookmark(counts, [], generators, discard, lengths=lengths, places=places)

    def _capture_states(self) -> None:
        """Store the loaders' states in `_bookmark`, the point to resume from. This is too slow to do for every batch.

        Until then the bookmark has only batch counts, for `state_dict(after_batch=n)`. So this runs for a checkpoint,
        and before a loader moves on so far, as to a new epoch, that it can no longer give the state for that count.
        """
        if self._bookmark is None or not self._bookmark.places:
            return
        # The run may never save, so hold back what `state_dict()` has to say until it does.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self._bookmark = self._bookmark.with_states()
        self._held_warnings |= {str(each.message): each.category for each in caught}

    # Resuming:

    def _bookmarks_for_new_data(
        self, trainer: Trainer, checkpoint: dict[str, Any], saved: list[Bookmark]
    ) -> list[Bookmark]:
        """Return bookmarks that start the checkpoint's epoch again with no loader state, and tell the user so."""
        counts = saved[0].counts if saved else private.counts_in(checkpoint)
        message = (
            f"The checkpoint is for data_version={saved[0].data_version if saved else None!r} and this is "
            f"{self.data_version!r}, so epoch {counts.epoch} starts at the data's beginning."
        )
        if self.data_version is None:  # The argument was more likely forgotten than removed on purpose.
            warnings.warn(message, ResumeWarning, stacklevel=2)
        else:
            logger.warning(message)
        generators = saved[trainer.global_rank].generators if len(saved) == trainer.world_size else {}
        counts = counts._replace(batches=0, loaders_epoch=counts.epoch)
        return [Bookmark(counts, [], generators, data_version=self.data_version)] * trainer.world_size

    def _resume(self, loop: FitLoop, bookmark: Bookmark, world_size_changed: bool) -> Bookmark:
        """Bring the loaders and the loop to `bookmark`. Return the bookmark to save until training moves on."""
        counts = bookmark.counts
        loop.set_loaders_epoch(counts.loaders_epoch)
        # The global generators are restored again below or at the first fetch. Restore them before any batch is read
        # too: if they first changed after `discard_batch()`, the loader could take that for a `manual_seed` call.
        _GENERATORS.write(bookmark.generators)
        try:
            self._load_states(bookmark.states)
            if world_size_changed:  # The loaded states hold all old ranks. Later saves need only this rank's share.
                bookmark = bookmark._replace(states=[loader.state_dict() for loader in self._loaders])
            if bookmark.discard:
                loop.discard_batch()
        except StateError as error:
            # Raise, unless this is between two epochs and Lightning is about to call `train_dataloader()` again. The
            # present loaders are then thrown away, and may rightly be for other data than the checkpoint's.
            if counts.batches or not loop.will_reload or len(bookmark.states) != len(self._loaders):
                raise StateError(f"{error}. {_NEW_DATA}") from error
        is_same_script = (bookmark.lengths or {}).get("asked") == asked_of(loop, self._loaders)
        if world_size_changed or not (is_same_script and any(map(is_resized, self._loaders))):
            bookmark = bookmark._replace(lengths=None)
        if bookmark.lengths:
            loop.write_lengths(bookmark.lengths)
        if counts.batches:
            done = counts.batches if bookmark.lengths else batches_done(loop, self._loaders, counts.batches)
            loop.continue_epoch(done)
            self._resumed = bookmark
        else:
            if counts.epoch and not bookmark.states:
                # `data_version` has changed, so no state was loaded. Lightning has already called `iter()` on each
                # loader, and will again for the epoch. Undo the first call, or it would count as an epoch.
                for loader in self._loaders:
                    loader._loader_undo_look()
            loop.await_new_epoch()
            _GENERATORS.write(bookmark.generators)
        return bookmark

    def _load_states(self, states: list[dict[str, Any]]) -> None:
        if states and len(states) != len(self._loaders):
            raise StateError(
                f"the checkpoint is from {len(states)} training loaders, and there are {len(self._loaders)} "
                "now; build them as they were"
            )
        for loader, state in zip(self._loaders, states, strict=False):
            loader.load_state_dict(state)


def _apply_accumulation_schedule(trainer: Trainer, module: LightningModule) -> None:
    """Call `GradientAccumulationScheduler.on_train_epoch_start`, which Lightning 2.5+ skips on a mid-epoch resume."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if hasattr(callback, "get_accumulate_grad_batches"):
            callback.on_train_epoch_start(trainer, module)


class Step(NamedTuple):
    """The training batch that Lightning fetched last."""

    counts: Counts  # Lightning's counters as they will be once it has trained on the batch
    delivered: int  # how many batches the first loader had delivered just before the fetch


class Place(NamedTuple):
    """A point in a loader's current epoch. Noting it is cheap, because the state is not taken until it is needed."""

    loader: StatefulDataLoader[Any]
    after_batch: int | None  # for `state_dict`; None once the epoch has been read to its end

    def state(self) -> dict[str, Any]:
        return self.loader.state_dict(after_batch=self.after_batch)


class Bookmark(NamedTuple):
    """A point that one rank can resume from: the model has learnt from every batch before it, and from no other.

    The names of the fields, apart from `places` and `error`, are keys in checkpoints.
    """

    counts: Counts
    states: list[dict[str, Any]]  # one for each loader; empty if the loaders are to start from the beginning
    generators: States  # Python's, NumPy's and torch's global ones
    # Whether a resume must fetch one batch and drop it. Lightning ends an epoch of known length after its last batch,
    # without reading on to `StopIteration`. To put the loaders in that same condition, `states` are taken from before
    # the last fetch, and a resume repeats that fetch.
    discard: bool = False
    data_version: str | int | None = None
    # Lightning measures the loaders only when it sets them up. If the script has changed a batch size, a resumed run
    # would measure other lengths. So in that case this has the saved run's, which hold while `asked_of` is the same.
    lengths: dict[str, Any] | None = None
    places: Sequence[Place] = ()  # each loader's position, until `with_states` turns them into `states`
    error: str | None = None  # why `with_states` could not do that

    def with_states(self) -> Bookmark:
        try:
            return self._replace(states=[place.state() for place in self.places], places=())
        except StateError as error:
            return self._replace(error=str(error), places=())


def _place_of(loader: StatefulDataLoader[Any], loop: FitLoop, step: Step) -> Place:
    """Return the point that `loader` should resume from, once the model has learnt from `step`.

    Usually that is the loader's present position. It is one batch earlier if Lightning has read ahead, or is leaving
    the epoch before the loader has raised `StopIteration`. In those two cases a resume fetches that batch again.
    """
    if loop.is_exhausted:
        return Place(loader, None)
    if loop.reads_ahead or (loop.is_on_last_batch and len(loop.iterables) == 1):
        return Place(loader, step.delivered)
    return Place(loader, loader._loader_delivered() - loop.is_on_last_batch)


def _bookmark_for_rank(bookmarks: list[Bookmark], rank: int, world_size: int) -> Bookmark:
    """Return this rank's saved point to resume from. On another number of ranks, merge all saved ranks' into one."""
    if len(bookmarks) == world_size:
        return bookmarks[rank]
    states = [merge_states(ranks) for ranks in zip(*(bookmark.states for bookmark in bookmarks), strict=True)]
    # Drop the generators' states. Every new rank would get those of old rank 0, and all would draw the same numbers.
    return bookmarks[0]._replace(states=states, generators={})


def _encode_bookmarks(bookmarks: Sequence[Bookmark]) -> list[dict[str, Any]]:
    """Return the bookmarks as plain dicts, which `torch.load(weights_only=True)` accepts."""
    saved = [bookmark._asdict() | {"counts": bookmark.counts._asdict()} for bookmark in bookmarks]
    for fields in saved:
        del fields["places"], fields["error"]
    return saved


def _decode_bookmarks(saved: Any) -> list[Bookmark]:
    try:
        return [Bookmark(**fields | {"counts": Counts(**fields["counts"])}) for fields in saved]
    except (TypeError, KeyError) as error:
        raise StateError(f"checkpoint[{KEY!r}] is not what ExactResume saves: {error!r}") from error
