"""Every use of Lightning's private names, and whatever differs between its releases or between its two packages.

Lightning counts a batch or an epoch in four stages: `ready` before its start hooks, `started` after them, `processed`
after the work itself, and `completed` after its end hooks. On a restart it works out from those counters where to go
on. Much of this file reads them, or sets them so that it goes on at the right batch.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ...introspection.probing import cache_by_class
from ..releases import LIGHTNING, Releases

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
# The private names that `check_release` looks for, relative to `lightning.pytorch` or `pytorch_lightning`.
_NAMES = (
    "loops.fetchers:_PrefetchDataFetcher.__next__",
    "loops.fit_loop:_FitLoop._should_reload_train_dl",
    "loops.training_epoch_loop:_TrainingEpochLoop._should_accumulate",
    "trainer.connectors.data_connector:_DataConnector._prepare_dataloader",
    "core.module:LightningModule._apply_batch_transfer_handler",
    "utilities.combined_loader:CombinedLoader.flattened",
)
# The arguments of `LightningModule.log` that a logged metric keeps under the same name.
_LOG_ARGUMENTS = (
    *("name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)
# Which of `lightning` and `pytorch_lightning` the training script has imported, before `_import_callbacks` loads both.
_IN_USE = [releases for releases in LIGHTNING if releases.package in sys.modules]


def _import_callbacks() -> dict[Releases, type]:
    """Return the `Callback` class of each package that can be imported, and raise if neither can.

    Each package's `Trainer` accepts only its own callbacks. One of the two is often installed but unused, or broken.
    """
    callbacks = {}
    errors = []
    for releases in LIGHTNING:
        try:
            callbacks[releases] = importlib.import_module(_MODULES[releases.package]).Callback
        except Exception as error:
            errors.append(error)
    if not callbacks:
        raise errors[0]
    return callbacks


_CALLBACKS = _import_callbacks()

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*_CALLBACKS.values()):
        """A base class that both packages' trainers accept as a callback."""


def check_release(trainer: Trainer | None = None) -> None:
    """Raise if the installed release of `lightning` or `pytorch_lightning` is not supported.

    Only one of the two is checked: the `trainer`'s own, or with no trainer, preferably one that the script imported.
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    trainers = [releases for releases in LIGHTNING if releases.package in packages]
    likeliest = [*trainers, *_IN_USE, *_CALLBACKS][0]
    likeliest.check("ExactResume", (f"{_MODULES[likeliest.package]}.{name}" for name in _NAMES))


class Counts(NamedTuple):
    """The fit loop's counters between two batches. The names of the fields are keys in checkpoints."""

    epoch: int = 0
    batches: int = 0  # batches trained on in `epoch`; 0 if it has not begun
    total_batches: int = 0  # batches trained on in all epochs
    logger_step: int = 0  # the step number that loggers get, which is Lightning's `_batches_that_stepped`
    loaders_epoch: int = 0  # the epoch in which `train_dataloader()` was last called


class Overrides:
    """Replaces methods on individual objects, until `undo()` is called. No class is changed."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()
        self.undo = self._undoing.close

    def intercept_loaders(self, trainer: Trainer, prepare: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
        """Have the trainer call `prepare(loader, share_out)` for each loader, and iterate the result.

        `share_out` is Lightning's own preparation, which may give a loader a distributed sampler.
        """
        original = trainer._data_connector._prepare_dataloader

        def replacement(loader: Any, *args: Any, **kwargs: Any) -> Any:
            return prepare(loader, lambda inner: original(inner, *args, **kwargs))

        self.replace(trainer._data_connector, "_prepare_dataloader", replacement)

    def fill_missing_batch(self, module: LightningModule, stand_in: Callable[[], Any]) -> None:
        """Replace a batch that is still None after `on_before_batch_transfer` by `stand_in()`.

        Lightning skips the training step for a batch of None, which would leave other ranks waiting for gradients.
        """
        original = module._apply_batch_transfer_handler

        def replacement(batch: Any, *args: Any, **kwargs: Any) -> Any:
            return stand_in() if batch is None else original(batch, *args, **kwargs)

        self.replace(module, "_apply_batch_transfer_handler", replacement)

    def replace(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        """Set `owner.name` to `method`. As an attribute of the instance, it is called without `self`."""
        attributes = vars(owner)
        if name in attributes:
            self._undoing.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._undoing.callback(attributes.pop, name, None)
        attributes[name] = method


class _FetchHooks:
    """A mixin for Lightning's data fetcher that makes a call just before and just after each fetch.

    None of Lightning's own hooks runs at those two moments.
    """

    before_fetch: Callable[[], None]
    after_fetch: Callable[[Any], None]  # is given the batch

    def __next__(self) -> Any:
        self.before_fetch()
        fetched = super().__next__()  # type: ignore[misc]
        self.after_fetch(fetched[0])
        return fetched


@cache_by_class
def _with_fetch_hooks(kind: type) -> Any:
    return kind if issubclass(kind, _FetchHooks) else type("Fetcher", (_FetchHooks, kind), {})


class FitLoop:
    """Access to the trainer's fit loop and its present training loaders."""

    def __init__(self, trainer: Trainer) -> None:
        self._fit = trainer.fit_loop
        self._epoch: Any = self._fit.epoch_loop  # `Any`, since Lightning's annotations lack half of the counters
        fetcher: Any = self._fit._data_fetcher
        if not hasattr(fetcher, "prefetch_batches"):
            raise TypeError(
                "ExactResume cannot tell which batches a training_step(dataloader_iter) has used; "
                "write training_step(batch) instead"
            )
        self._fetcher = fetcher
        self._combined = fetcher.combined_loader
        self.iterables: list[Any] = self._combined.flattened  # the training loaders, as `prepare_loader` returned them
        self.mode: str = self._combined._mode  # how several loaders are combined, such as "min_size"
        self.length: int | None = fetcher.length  # batches in an epoch, if Lightning knows that

    def hook_fetches(self, before_fetch: Callable[[], None], after_fetch: Callable[[Any], None]) -> None:
        """Replace the loop's data fetcher by a copy that calls these two around each fetch."""
        fetcher = self._fetcher
        self._fetcher = self._fit._data_fetcher = _with_fetch_hooks(type(fetcher))()
        vars(self._fetcher).update(vars(fetcher), before_fetch=before_fetch, after_fetch=after_fetch)

    @property
    def reads_ahead(self) -> bool:
        """Whether Lightning fetches one batch ahead, as it does to spot the last batch of a loader with no length."""
        return self.length is None

    @property
    def is_exhausted(self) -> bool:
        """Whether the loader has raised `StopIteration`. Lightning never reads a loader with a length that far."""
        return self.reads_ahead and self._fetcher.done

    @property
    def is_on_last_batch(self) -> bool:
        return bool(self._epoch.batch_progress.is_last_batch or self._declined)

    @property
    def accumulation(self) -> int:
        return self._fit.trainer.accumulate_grad_batches

    @property
    def will_reload(self) -> bool:
        """Whether Lightning will call `train_dataloader()` again before the next epoch."""
        return bool(self._fit._should_reload_train_dl)

    @property
    def _declined(self) -> int:
        """1 if `on_train_batch_start` has returned -1, which skips its batch and ends the epoch. Otherwise 0."""
        batches = self._epoch.batch_progress.current
        return int(batches.processed - batches.started) if batches.processed == batches.ready else 0

    def has_learnt_from(self, counts: Counts) -> bool:
        """Whether the loop has trained exactly up to `counts`, and no gradients are waiting for an optimizer step."""
        epoch = self._fit.epoch_progress.current.completed
        batches = self._epoch.batch_progress.current.processed
        is_settled = self._declined or not self._epoch._should_accumulate()
        return (epoch, batches) == (counts.epoch, counts.batches) and bool(is_settled)

    def counts_after_next_batch(self) -> Counts:
        """Return the counters as they will be after the next batch, if the optimizer steps on it."""
        batches = self._epoch.batch_progress
        return Counts(
            self._fit.epoch_progress.current.completed,
            batches.current.ready + 1,
            batches.total.processed + 1,
            self._epoch._batches_that_stepped + 1,
            int(self._fit._last_train_dl_reload_epoch),
        )

    def counts_before_next_epoch(self, counts: Counts) -> Counts:
        """Return the counters at the start of the next epoch, given the `counts` after this epoch's last batch."""
        return counts._replace(epoch=counts.epoch + 1, batches=0, logger_step=counts.logger_step - self._declined)

    def read_lengths(self) -> dict[str, Any]:
        """Return the numbers that Lightning has worked out from the loaders' lengths. The keys are in checkpoints."""
        fit = self._fit
        numbers = {"limits": self._combined.limits, "max_batches": fit.max_batches, "length": self._fetcher.length}
        return numbers | {"val_check_batch": fit.trainer.val_check_batch}

    def read_limits(self) -> list[Any]:
        """Return the trainer's arguments that those numbers depend on."""
        return [self._fit.trainer.limit_train_batches, self._fit.trainer.val_check_interval]

    def write_lengths(self, numbers: dict[str, Any]) -> None:
        self._combined.limits = numbers["limits"]
        self._fit.max_batches = numbers["max_batches"]
        self._fetcher.length = numbers["length"]
        self._fit.trainer.val_check_batch = numbers["val_check_batch"]

    def set_loaders_epoch(self, epoch: int) -> None:
        """Restore the epoch in which the loaders were built, from which `reload_dataloaders_every_n_epochs` counts."""
        self._fit._last_train_dl_reload_epoch = epoch

    def end_restart(self, counts: Counts) -> None:
        """Tell Lightning, at a resumed epoch's first batch, that the restart is over.

        Otherwise it treats the whole epoch as a restart, and ends it with the wrong steps of the LR schedulers.
        """
        self._fit._restarting = False
        self._epoch._batches_that_stepped = counts.logger_step

    def discard_batch(self) -> None:
        next(iter(self._combined), None)

    def await_new_epoch(self) -> None:
        """Clear Lightning's flags for a resumed run, so that the next epoch begins as usual: hooks, then `iter()`."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            if _has_restart_stages(self._fit):
                loop.on_iteration_done()

    def continue_epoch(self, batches: int) -> None:
        """Set the batches that are done in this epoch. Call `restart_loaders` before its next fetch."""
        progress = self._epoch.batch_progress.current
        progress.ready = progress.started = progress.processed = batches
        # From 2.5, Lightning adds 1 to `completed` when it resumes in mid-epoch, so subtract 1 on those releases.
        progress.completed = batches - _has_restart_stages(self._fit)

    def restart_loaders(self) -> None:
        """Start iterating the loaders from their loaded states.

        This must wait for Lightning's `set_epoch` on the samplers. It reads a batch ahead from a loader with no length,
        and a `set_epoch` after that could rewind the sampler.
        """
        iter(self._fetcher)
        self._fetcher.fetched += self._epoch.batch_progress.current.ready


def unhook_fetches(trainer: Trainer) -> None:
    """Stop the calls that `FitLoop.hook_fetches` has set up, if any."""
    fetcher = trainer.fit_loop._data_fetcher
    if isinstance(fetcher, _FetchHooks):
        vars(fetcher).update(before_fetch=lambda: None, after_fetch=lambda batch: None)


def training_loaders(trainer: Trainer) -> list[Any]:
    """Return the present training loaders, or none if `fit` has not set them up."""
    combined = getattr(trainer.fit_loop, "_combined_loader", None)
    return [] if combined is None else list(combined.flattened)


def _has_restart_stages(fit_loop: object) -> bool:
    """Whether Lightning is 2.5 or later, in which a resume in mid-epoch adds 1 to the count of completed batches."""
    return hasattr(fit_loop, "on_iteration_done")


def rewrite_progress(trainer: Trainer, checkpoint: dict[str, Any], counts: Counts) -> None:
    """Set the counters in `checkpoint` to `counts`, in place, before Lightning reads them.

    The checkpoint then looks as if it was saved before an epoch, or at the end of a batch in mid-epoch. Lightning
    miscounts after a restart from anywhere else, such as an epoch's last batch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    mid_epoch = int(counts.batches > 0)
    to_complete = mid_epoch if _has_restart_stages(trainer.fit_loop) else 0

    def tracker(begun: int, processed: int, completed: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": processed, "completed": completed}

    def batches(count: int) -> dict[str, int]:
        return tracker(count, count, count - to_complete)

    epochs = tracker(counts.epoch + mid_epoch, counts.epoch, counts.epoch)
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    loop["epoch_loop.batch_progress"] = {
        "total": batches(counts.total_batches),
        "current": batches(counts.batches),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = counts.logger_step - mid_epoch
    validation = loop["epoch_loop.val_loop.batch_progress"]
    validated = validation["total"]["completed"]
    validation["total"] = tracker(validated, validated, validated)
    validation["current"] = tracker(0, 0, 0)
    # Drop the loaders' states that Lightning itself saved: they are only rank 0's, and may be a batch too far on.
    loop["state_dict"].pop("combined_loader", None)


def counts_in(checkpoint: dict[str, Any]) -> Counts:
    """Return the counters for a checkpoint that was saved without `ExactResume`, moved to the start of an epoch.

    That is the epoch that the checkpoint is in, or the next one if it was saved after the last batch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    has_ended = batches["is_last_batch"] and epochs["started"] > epochs["processed"]
    epoch = epochs["processed"] + has_ended
    return Counts(
        epoch, 0, batches["total"]["processed"], loop["epoch_loop.state_dict"]["_batches_that_stepped"], epoch
    )


def logged_by_step(trainer: Trainer) -> list[dict[str, Any]]:
    """For each metric that `training_step` has logged in this epoch, return the arguments of `log` except the value."""
    metas = [metric.meta for metric in trainer.fit_loop.epoch_loop._results.values() if not metric.has_reset]
    return [
        {name: getattr(meta, name) for name in _LOG_ARGUMENTS}
        | {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
        for meta in metas
        if meta.fx == "training_step"
    ]


def log_as_step(module: LightningModule, value: Any, arguments: dict[str, Any]) -> None:
    """Call `module.log` as if from `training_step`, since Lightning files a metric under the hook that logs it."""
    hook = module._current_fx_name
    module._current_fx_name = "training_step"
    try:
        module.log(value=value, **arguments)
    finally:
        module._current_fx_name = hook
