"""The callback that Lightning adds to every `Trainer` once this package is installed, through its entry points.

It lies outside the package, so that a run which does not use the loader does not pay for importing it. If the script
has imported the package, the callback replaces itself by `integrations.lightning.automatic.AutomaticResume`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

_PACKAGE = "stateful_dataloader"  # also the key under which `ExactResume` saves in a checkpoint


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(module: str) -> Any:
    return _callback_class(module)()


@functools.cache
def _callback_class(module: str) -> type:
    """Return `_Waiting` as a callback of that package, whose `Trainer` accepts only its own."""
    bases = _Waiting, importlib.import_module(module).Callback
    return type("StatefulDataLoaderResume", bases, {"__reduce__": lambda self: (_callback, (module,))})


class _Waiting:
    """Waits for a sign that the run uses the package. A script may import it as late as in `train_dataloader()`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and _PACKAGE in sys.modules:
            self._hand_over(trainer, pl_module)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and _PACKAGE in checkpoint:
            self._hand_over(trainer, pl_module).on_load_checkpoint(trainer, pl_module, checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if _PACKAGE in sys.modules:
            self._hand_over(trainer, pl_module).on_train_start(trainer, pl_module)

    def _hand_over(self, trainer: Any, pl_module: Any) -> Any:
        from stateful_dataloader.integrations.lightning.automatic import AutomaticResume

        callback = trainer.callbacks[trainer.callbacks.index(self)] = AutomaticResume()
        callback.setup(trainer, pl_module, "fit")
        return callback
