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
_PREPARE = "_prepare_dataloader"  # the method of Lightning's data connector that adds a distributed sampler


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
    """Waits for a sign that the run uses the package, which a script may import only as it builds its loaders."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and _PACKAGE in sys.modules:
            self._hand_over(trainer)
        elif stage == "fit" and hasattr(connector := getattr(trainer, "_data_connector", None), _PREPARE):
            # No hook runs between `train_dataloader()` and the step in which Lightning may split a loader's data again.
            setattr(connector, _PREPARE, functools.partial(self._prepare, trainer))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and _PACKAGE in checkpoint:
            self._hand_over(trainer).on_load_checkpoint(trainer, pl_module, checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if _PACKAGE in sys.modules:
            self._hand_over(trainer).on_train_start(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _stop_waiting(trainer)

    def _prepare(self, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        connector = trainer._data_connector
        if _PACKAGE in sys.modules and self in trainer.callbacks:
            self._hand_over(trainer)
            return getattr(connector, _PREPARE)(*args, **kwargs)
        return getattr(type(connector), _PREPARE)(connector, *args, **kwargs)

    def _hand_over(self, trainer: Any) -> Any:
        from stateful_dataloader.integrations.lightning.automatic import AutomaticResume

        _stop_waiting(trainer)
        callback = trainer.callbacks[trainer.callbacks.index(self)] = AutomaticResume()
        callback.setup(trainer, trainer.lightning_module, "fit")
        return callback


def _stop_waiting(trainer: Any) -> None:
    """Take our stand-in for Lightning's preparation of a loader away, if it is there."""
    attributes = getattr(getattr(trainer, "_data_connector", None), "__dict__", {})
    if isinstance(attributes.get(_PREPARE), functools.partial):
        del attributes[_PREPARE]
