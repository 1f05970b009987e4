"""`AutomaticResume`: the `ExactResume` that joins a `Trainer` without being passed, so that the import is enough.

The user has not asked for it, so it stops a run only where a checkpoint would be wrong:

| the run has                                     | the callback                                      |
|-------------------------------------------------|---------------------------------------------------|
| an `ExactResume` of the user's                  | does nothing                                      |
| no training loader of ours                      | does nothing                                      |
| a set-up that `ExactResume` would refuse        | leaves the loaders to Lightning; a save says why  |
| a loader that cannot be saved                   | trains, and raises at the first save              |
| anything else                                   | is an `ExactResume`                               |
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from ...errors import ResumeWarning
from . import private
from .callback import KEY, ExactResume
from .loaders import has_our_loader

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

# The hooks of `ExactResume` that take `(trainer, pl_module, ...)`, and that run only while it is in charge.
_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")
_UNSUPPORTED = "A resume from this checkpoint may lose or repeat batches: {0}"
_UNUSED = "The checkpoint holds the position of its training loaders, which this run cannot use: {0}"
_NOT_OURS = "no training loader is a stateful_dataloader.StatefulDataLoader"


class AutomaticResume(private.Callback):
    """Runs an `ExactResume` wherever that can work."""

    def __init__(self) -> None:
        self._resume: ExactResume | None = None  # None if the callback does nothing in this `fit`
        self._inner: ExactResume | None = None  # `_resume`, while that is in charge of the present loaders
        self._obstacle: str | None = None  # why the run's loaders are ours, and yet cannot be resumed exactly
        self._gives_way = True
        self._has_loaded = False  # whether `fit` was given a checkpoint that `ExactResume` had saved

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._resume = self._inner = self._obstacle = None
        self._has_loaded = False
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        first = next((each for each in callbacks if isinstance(each, AutomaticResume)), self)
        self._gives_way = first is not self or any(isinstance(each, ExactResume) for each in callbacks)
        if self._gives_way:
            return
        try:
            private.check_release(trainer)
            self._resume = self._inner = ExactResume()
        except RuntimeError as error:
            self._obstacle = str(error)
        else:
            self._inner.setup(trainer, pl_module, stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._resume is not None:
            self._resume.teardown(trainer, pl_module, stage)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._resume is not None:
            self._resume.on_exception(trainer, pl_module, exception)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._inner is not None and KEY in checkpoint and trainer.state.fn == "fit":
            self._has_loaded = True
            self._inner.on_load_checkpoint(trainer, pl_module, checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._gives_way:
            return
        is_in_charge = self._check_loaders(trainer)
        if self._has_loaded and not is_in_charge:
            warnings.warn(_UNUSED.format(self._obstacle or _NOT_OURS), ResumeWarning, stacklevel=2)
        elif trainer.ckpt_path and trainer.global_step and not self._has_loaded and has_our_loader(trainer):
            ExactResume._warn_of_foreign_checkpoint()
        if self._inner is not None:
            self._inner.on_train_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `reload_dataloaders_every_n_epochs` may have replaced the loaders.
        if self._inner is None and not self._obstacle and has_our_loader(trainer):
            self._inner = self._resume
        if self._inner is not None and self._check_loaders(trainer):
            self._inner.on_train_epoch_start(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._inner is not None:
            self._inner.on_save_checkpoint(trainer, pl_module, checkpoint)
        elif self._obstacle and has_our_loader(trainer):
            warnings.warn(_UNSUPPORTED.format(self._obstacle), ResumeWarning, stacklevel=2)

    def _check_loaders(self, trainer: Trainer) -> bool:
        """Return whether `ExactResume` can follow the present loaders. If not, leave them to Lightning."""
        if self._inner is None:
            return False
        try:
            self._inner._supported_loaders(trainer, private.FitLoop(trainer))
        except (TypeError, ValueError) as error:
            self._obstacle = str(error) if has_our_loader(trainer) else None
            self._inner._stand_down(trainer)
            self._inner = None
        return self._inner is not None


def _forwarding(name: str) -> Any:
    def hook(self: AutomaticResume, *args: Any, **kwargs: Any) -> None:
        if self._inner is not None:
            getattr(self._inner, name)(*args, **kwargs)

    return hook


for _name in _HOOKS:
    setattr(AutomaticResume, _name, _forwarding(_name))
