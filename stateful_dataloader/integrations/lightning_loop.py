"""All that `ExactResume` knows of the inside of Lightning's fit loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from torch.utils.data import IterableDataset

from ..loader import StatefulDataLoader


class Counts(NamedTuple):
    """The loop's counters after a batch."""

    epoch: int = 0
    batches: int = 0  # of `epoch`; 0 if that has not begun
    total_batches: int = 0
    logger_step: int = 0
    loaders_epoch: int = 0  # when `train_dataloader()` was last called


class Fetcher(_PrefetchDataFetcher):
    """Takes over from Lightning's fetcher, to make a call before each batch. No hook comes that late."""

    def __init__(self, original: _PrefetchDataFetcher, before_batch: Callable[[], None]) -> None:
        vars(self).update(vars(original))
        self._before_batch = before_batch

    def __next__(self) -> Any:
        self._before_batch()
        return super().__next__()


class Loop:
    """The fit loop, with the training loaders that it has now."""

    def __init__(self, trainer: Trainer, before_batch: Callable[[], None]) -> None:
        self._fit = trainer.fit_loop
        self._epoch: Any = self._fit.epoch_loop  # whose annotations leave out half of the counters
        fetcher = self._fit._data_fetcher
        if not isinstance(fetcher, _PrefetchDataFetcher):
            raise TypeError(
                "ExactResume cannot tell which batches a training_step(dataloader_iter) has used; "
                "write training_step(batch) instead"
            )
        self._combined = fetcher.combined_loader
        self.loaders: list[StatefulDataLoader[Any]] = self._combined.flattened
        self.length = fetcher.length
        self._check_loaders()
        self._fetcher = Fetcher(fetcher, before_batch)
        self._fit._data_fetcher = self._fetcher

    @property
    def reads_ahead(self) -> bool:
        return self.length is None

    @property
    def is_exhausted(self) -> bool:
        """Whether the loader has been driven to its end."""
        return self.reads_ahead and self._fetcher.done

    @property
    def is_on_last_batch(self) -> bool:
        return bool(self._epoch.batch_progress.is_last_batch)

    @property
    def will_reload(self) -> bool:
        return bool(self._fit._should_reload_train_dl)

    def has_learnt_from(self, counts: Counts) -> bool:
        """Whether the loop stands at `counts`, and no gradient is waiting for more."""
        epoch = self._fit.epoch_progress.current.completed
        batches = self._epoch.batch_progress.current.processed
        return (epoch, batches) == (counts.epoch, counts.batches) and not self._epoch._should_accumulate()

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
        batches = self._epoch.batch_progress.current
        declined = batches.ready - batches.started  # by an `on_train_batch_start` that returned -1
        return counts._replace(epoch=counts.epoch + 1, batches=0, logger_step=counts.logger_step - declined)

    def set_loaders_epoch(self, epoch: int) -> None:
        self._fit._last_train_dl_reload_epoch = epoch

    def discard_batch(self) -> None:
        next(iter(self._combined), None)

    def await_new_epoch(self) -> None:
        """Forget the restart, so that the epoch begins as any other: with its hooks, and then `iter()`."""
        self._fit.on_iteration_done()
        self._epoch.on_iteration_done()
        self._epoch.val_loop.on_iteration_done()

    def continue_epoch(self, batches: int) -> None:
        progress = self._epoch.batch_progress.current
        progress.ready = progress.started = progress.processed = batches
        progress.completed = batches - 1  # as `rewrite_progress` left it
        iter(self._fetcher)

    def _check_loaders(self) -> None:
        for loader in self.loaders:
            if not isinstance(loader, StatefulDataLoader):
                raise TypeError(
                    f"ExactResume needs every training loader to be a stateful_dataloader.StatefulDataLoader, "
                    f"but one is a {type(loader)}"
                )
        mode = self._combined._mode
        streams = sum(isinstance(each.dataset, IterableDataset) for each in self.loaders)
        if len(self.loaders) > 1 and (streams or self.reads_ahead or mode not in ("min_size", "max_size_cycle")):
            raise ValueError(
                "ExactResume can combine loaders only if all are map-style with a length, and mode is 'min_size' or "
                f"'max_size_cycle'; found mode={mode!r} and {streams} iterable datasets. Mix streams in one dataset"
            )


def rewrite_progress(checkpoint: dict[str, Any], counts: Counts) -> None:
    """Make a checkpoint look as if it were saved before an epoch, or at the end of a batch within one.

    Lightning miscounts after a restart from anywhere else, such as an epoch's last batch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    within = int(counts.batches > 0)

    def tracker(begun: int, processed: int, completed: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": processed, "completed": completed}

    def batches(count: int) -> dict[str, int]:
        return tracker(count, count, count - within)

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
