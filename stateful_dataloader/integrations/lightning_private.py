"""All that `ExactResume` uses of Lightning that is private, or differs between its releases or its two packages."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ..introspection.probing import cache_by_class
from .releases import LIGHTNING, Releases

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_NAMES = (
    "loops.fetchers:_PrefetchDataFetcher.__next__",
    "loops.fit_loop:_FitLoop._should_reload_train_dl",
    "loops.training_epoch_loop:_TrainingEpochLoop._should_accumulate",
    "trainer.connectors.data_connector:_DataConnector._prepare_dataloader",
    "core.module:LightningModule._apply_batch_transfer_handler",
    "utilities.combined_loader:CombinedLoader.flattened",
)
_LOG_ARGUMENTS = (
    *("name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)
_IN_USE = [releases for releases in LIGHTNING if releases.package in sys.modules]  # by the program, before this


def _import_callbacks() -> dict[Releases, type]:
    """Each package's `Trainer` takes only callbacks of its own. One of the two is often there unused, or broken."""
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
        """A callback for either package."""


def check_release(trainer: Trainer | None = None) -> None:
    """Of the `trainer`'s package or, before there is one, of the package that the program will most likely use."""
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    trainers = [releases for releases in LIGHTNING if releases.package in packages]
    likeliest = [*trainers, *_IN_USE, *_CALLBACKS][0]
    likeliest.check("ExactResume", (f"{_MODULES[likeliest.package]}.{name}" for name in _NAMES))


class Counts(NamedTuple):
    """The loop's counters after a batch."""

    epoch: int = 0
    batches: int = 0  # of `epoch`; 0 if that has not begun
    total_batches: int = 0
    logger_step: int = 0
    loaders_epoch: int = 0  # when `train_dataloader()` was last called


class Overrides:
    """Methods that are replaced on single objects, until `undo`. No class is changed."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()
        self.undo = self._undoing.close

    def of_loaders(self, trainer: Trainer, prepare: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
        """`prepare` gets each loader, and the function by which Lightning would give it a distributed sampler."""
        original = trainer._data_connector._prepare_dataloader

        def replacement(loader: Any, *args: Any, **kwargs: Any) -> Any:
            return prepare(loader, lambda inner: original(inner, *args, **kwargs))

        self.put(trainer._data_connector, "_prepare_dataloader", replacement)

    def of_missing_batch(self, module: LightningModule, stand_in: Callable[[], Any]) -> None:
        """For a batch that is still None after `on_before_batch_transfer`, at which Lightning would skip the step."""
        original = module._apply_batch_transfer_handler

        def replacement(batch: Any, *args: Any, **kwargs: Any) -> Any:
            return stand_in() if batch is None else original(batch, *args, **kwargs)

        self.put(module, "_apply_batch_transfer_handler", replacement)

    def put(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        """`method` is called without `self`."""
        attributes = vars(owner)
        if name in attributes:
            self._undoing.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._undoing.callback(attributes.pop, name, None)
        attributes[name] = method


class _Calling:
    """Mixed into Lightning's fetcher, to make calls around each batch. No hook comes that close."""

    before_batch: Callable[[], None]
    after_batch: Callable[[Any], None]

    def __next__(self) -> Any:
        self.before_batch()
        fetched = super().__next__()  # type: ignore[misc]
        self.after_batch(fetched[0])
        return fetched


@cache_by_class
def _calling(kind: type) -> Any:
    return kind if issubclass(kind, _Calling) else type("Fetcher", (_Calling, kind), {})


class Loop:
    """The fit loop, with the training loaders that it has now."""

    def __init__(self, trainer: Trainer, before_batch: Callable[[], None], after_batch: Callable[[Any], None]) -> None:
        self._fit = trainer.fit_loop
        self._epoch: Any = self._fit.epoch_loop  # whose annotations leave out half of the counters
        fetcher: Any = self._fit._data_fetcher
        if not hasattr(fetcher, "prefetch_batches"):
            raise TypeError(
                "ExactResume cannot tell which batches a training_step(dataloader_iter) has used; "
                "write training_step(batch) instead"
            )
        self._fetcher = self._fit._data_fetcher = _calling(type(fetcher))()
        vars(self._fetcher).update(vars(fetcher), before_batch=before_batch, after_batch=after_batch)
        self._combined = fetcher.combined_loader
        self.iterables: list[Any] = self._combined.flattened
        self.mode: str = self._combined._mode
        self.length: int | None = fetcher.length

    @property
    def reads_ahead(self) -> bool:
        return self.length is None

    @property
    def is_exhausted(self) -> bool:
        """Whether the loader has been driven to its end."""
        return self.reads_ahead and self._fetcher.done

    @property
    def is_on_last_batch(self) -> bool:
        return bool(self._epoch.batch_progress.is_last_batch or self._declined)

    @property
    def accumulation(self) -> int:
        return self._fit.trainer.accumulate_grad_batches

    @property
    def will_reload(self) -> bool:
        return bool(self._fit._should_reload_train_dl)

    @property
    def _declined(self) -> int:
        """Batches for which `on_train_batch_start` has returned -1, which ends the epoch."""
        batches = self._epoch.batch_progress.current
        return int(batches.processed - batches.started) if batches.processed == batches.ready else 0

    def has_learnt_from(self, counts: Counts) -> bool:
        """Whether the loop stands at `counts`, and no gradient is waiting for more."""
        epoch = self._fit.epoch_progress.current.completed
        batches = self._epoch.batch_progress.current.processed
        is_settled = self._declined or not self._epoch._should_accumulate()
        return (epoch, batches) == (counts.epoch, counts.batches) and bool(is_settled)

    def counts_after_next_batch(self) -> Counts:
        batches = self._epoch.batch_progress
        return Counts(
            self._fit.epoch_progress.current.completed,
            batches.current.ready + 1,
            batches.total.processed + 1,
            self._epoch._batches_that_stepped + 1,
            int(self._fit._last_train_dl_reload_epoch),
        )

    def counts_before_next_epoch(self, counts: Counts) -> Counts:
        return counts._replace(epoch=counts.epoch + 1, batches=0, logger_step=counts.logger_step - self._declined)

    def set_loaders_epoch(self, epoch: int) -> None:
        self._fit._last_train_dl_reload_epoch = epoch

    def end_restart(self, counts: Counts) -> None:
        """At a resumed epoch's first batch. Lightning would end that epoch with the wrong scheduler steps."""
        self._fit._restarting = False
        self._epoch._batches_that_stepped = counts.logger_step

    def discard_batch(self) -> None:
        next(iter(self._combined), None)

    def await_new_epoch(self) -> None:
        """Forget the restart, so that the epoch begins as any other: with its hooks, and then `iter()`."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            if _has_restart_stages(self._fit):
                loop.on_iteration_done()

    def continue_epoch(self, batches: int) -> None:
        progress = self._epoch.batch_progress.current
        progress.ready = progress.started = progress.processed = batches
        progress.completed = batches - _has_restart_stages(self._fit)  # as `rewrite_progress` left it
        iter(self._fetcher)


def _has_restart_stages(fit_loop: object) -> bool:
    """From 2.5, Lightning works out which hook a checkpoint is from, and completes the batch that it was in."""
    return hasattr(fit_loop, "on_iteration_done")


def rewrite_progress(trainer: Trainer, checkpoint: dict[str, Any], counts: Counts) -> None:
    """Make a checkpoint look as if it were saved before an epoch, or at the end of a batch within one.

    Lightning miscounts after a restart from anywhere else, such as an epoch's last batch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    within = int(counts.batches > 0)
    to_complete = within if _has_restart_stages(trainer.fit_loop) else 0

    def tracker(begun: int, processed: int, completed: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": processed, "completed": completed}

    def batches(count: int) -> dict[str, int]:
        return tracker(count, count, count - to_complete)

    epochs = tracker(counts.epoch + within, counts.epoch, counts.epoch)
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    loop["epoch_loop.batch_progress"] = {
        "total": batches(counts.total_batches),
        "current": batches(counts.batches),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = counts.logger_step - within
    validation = loop["epoch_loop.val_loop.batch_progress"]
    validated = validation["total"]["completed"]
    validation["total"] = tracker(validated, validated, validated)
    validation["current"] = tracker(0, 0, 0)
    loop["state_dict"].pop("combined_loader", None)  # the first rank's states, and perhaps a batch ahead


def counts_in(checkpoint: dict[str, Any]) -> Counts:
    """Those of the start of the epoch that a checkpoint of Lightning's own is in, or has just ended."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    has_ended = batches["is_last_batch"] and epochs["started"] > epochs["processed"]
    epoch = epochs["processed"] + has_ended
    return Counts(
        epoch, 0, batches["total"]["processed"], loop["epoch_loop.state_dict"]["_batches_that_stepped"], epoch
    )


def logged_by_step(trainer: Trainer) -> list[dict[str, Any]]:
    """The arguments, but for the value, with which `training_step` has called `log` in this epoch."""
    metas = [metric.meta for metric in trainer.fit_loop.epoch_loop._results.values() if not metric.has_reset]
    return [
        {name: getattr(meta, name) for name in _LOG_ARGUMENTS}
        | {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
        for meta in metas
        if meta.fx == "training_step"
    ]


def log_as_step(module: LightningModule, value: Any, arguments: dict[str, Any]) -> None:
    hook = module._current_fx_name
    module._current_fx_name = "training_step"
    try:
        module.log(value=value, **arguments)
    finally:
        module._current_fx_name = hook
