"""Makes the state of Accelerate's wrapper exact, under `use_stateful_dataloader=True`.

Left alone, that wrapper would get three things wrong:

- It reads a step ahead, and corrects for that by editing the keys of torchdata's state.
- It gives its own count of epochs to the sampler and the dataset, and does not save that count.
- `save_state` has every process write its state to the same file, so all but one are lost.

So the wrapper's methods for its state are set on the instance, and each process writes a file of its own.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...errors import StateError, check_integer
from ...ranks import process_rank
from .padding import Padding

_ATTRIBUTE = "_stateful_dataloader_state"  # the wrapper's attribute that holds its `WrapperState`
_EPOCH = "accelerate_iteration"  # the key, beside the loader's own, of the wrapper's count of epochs
_FILES = "stateful_dataloader_files"  # the only key in Accelerate's own file, if each process has written another
_PADDING = "accelerate_padding"  # the key of `Padding.samples`, for a dispatcher that pads

_hooked: weakref.WeakSet[Any] = weakref.WeakSet()  # the accelerators that have our hooks


class WrapperState:
    """Saves and loads one `DataLoaderShard` or `DataLoaderDispatcher`, in place of its own methods."""

    def __init__(self, wrapper: Any, loader: Any) -> None:
        self.files_stem: str | None = None  # set from our hook for `save_state` until Accelerate asks for the state
        self.folder: Path | None = None  # where `load_state` is loading from
        self._wrapper = wrapper
        self._loader = loader
        self._is_dispatcher = type(wrapper).__name__ == "DataLoaderDispatcher"
        self._batches_at_load = 0  # how many batches the loader had delivered, in all epochs, at the last load
        self._loaded: Mapping[str, Any] | None = None  # the last state that was loaded, until a second loop begins
        self._padding = Padding(self._is_past_first_step)

    def install(self) -> None:
        """Put this object's methods in the place of the wrapper's."""
        # The wrapper's `_update_state_dict` takes a state for every batch, which `state_dict` below does not need.
        # `dict` stands in for it as a function that does nothing and can be pickled.
        methods = {"state_dict": self.state_dict, "load_state_dict": self.load_state_dict, "begin": self._begin}
        vars(self._wrapper).update(methods, _update_state_dict=dict, **{_ATTRIBUTE: self})

    def state_dict(self) -> dict[str, Any]:
        """Return the state as of the last step that the training loop has been given."""
        if (stem := self.files_stem) is not None:
            self.files_stem = None
            return {_FILES: stem}  # It is the same in every process, so their writes cannot garble the file.
        wrapper = self._wrapper
        after_batch = None
        if self._batches_since_load() and not wrapper.end_of_dataloader:
            step = self._batches_in_step()
            after_batch = max(0, self._loader._loader_delivered() - 1) // step * step
        # On an epoch's last batch the loader has ended, but the wrapper has yet to count that epoch.
        is_in_loop = any(each is wrapper for each in wrapper.gradient_state.dataloader_references)
        epoch = wrapper.iteration + (wrapper.end_of_dataloader and is_in_loop)
        state: dict[str, Any] = self._loader.state_dict(after_batch=after_batch)
        return state | {_EPOCH: epoch} | ({_PADDING: self._padding.samples} if self._pads() else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if _FILES in state_dict:
            state_dict = self._read_own_file(state_dict[_FILES])
        if not state_dict:
            return
        wrapper = self._wrapper
        if not (self._is_dispatcher and process_rank().rank):  # Otherwise process 0 reads for this one.
            self._loader.load_state_dict(state_dict)
            self._padding.samples = state_dict.get(_PADDING)
        wrapper.iteration = check_integer(_EPOCH, state_dict.get(_EPOCH, wrapper.iteration))
        wrapper.end_of_dataloader = False
        self._loaded = state_dict
        self._batches_at_load = self._loader._loader_manager().meter.batches

    def _begin(self) -> None:
        """Run as a loop over the wrapper begins. If the first loop after a load took only one step, undo that."""
        wrapper, loaded = self._wrapper, self._loaded
        step = self._batches_in_step()
        if loaded is not None and (batches := self._batches_since_load()):
            is_same_epoch = loaded.get(_EPOCH) == wrapper.iteration
            if batches <= 2 * step and is_same_epoch:
                self.load_state_dict(loaded)
            self._loaded = None
        self._loader._loader_expect_read_ahead(step + 1)
        if self._pads():
            self._padding.begin_loop(wrapper)
        type(wrapper).begin(wrapper)

    def _pads(self) -> bool:
        return self._is_dispatcher and process_rank().world_size > 1 and not self._wrapper._drop_last

    def _is_past_first_step(self) -> bool:
        return bool(self._loader._loader_delivered() > self._batches_in_step())

    def _batches_since_load(self) -> int:
        return int(self._loader._loader_manager().meter.batches) - self._batches_at_load

    def _batches_in_step(self) -> int:
        """Return how many of the loader's batches the wrapper takes for one training step."""
        wrapper = self._wrapper
        joins = self._is_dispatcher and not (wrapper.split_batches or getattr(wrapper, "submesh_tp", None))
        return process_rank().world_size if joins else 1

    def _read_own_file(self, stem: str) -> Any:
        """Return this process's state, or process 0's if `save_state` was called there alone."""
        files = [_file_of(self.folder, stem, rank) for rank in (process_rank().rank, 0) if self.folder is not None]
        for file in filter(Path.exists, files):
            return torch.load(file, weights_only=True)
        raise StateError(
            f"the loader's state is in the files {stem}_rank*.bin. Load them with accelerator.load_state()"
        )


def add_hooks(accelerator: Any) -> None:
    """Have `save_state` and `load_state` keep a file for each process."""
    if accelerator not in _hooked and "_save_model_state_pre_hook" in vars(accelerator):  # It is fully built.
        _hooked.add(accelerator)
        accelerator.register_save_state_pre_hook(functools.partial(_before_save, accelerator))
        accelerator.register_load_state_pre_hook(functools.partial(_before_load, accelerator))


def _before_save(accelerator: Any, models: object, weights: object, folder: str) -> None:
    for number, state in _states_in(accelerator).items() if accelerator.num_processes > 1 else ():
        stem = f"dl_state_dict_{number}"
        state.files_stem = None
        torch.save(state.state_dict(), _file_of(Path(folder), stem, process_rank().rank))
        state.files_stem = stem


def _before_load(accelerator: Any, models: object, folder: str) -> None:
    for state in _states_in(accelerator).values():
        state.folder = Path(folder)


def _states_in(accelerator: Any) -> dict[int, WrapperState]:
    """Return the `WrapperState` of each loader that `accelerator` has prepared, by that loader's number."""
    wrappers = enumerate(accelerator._dataloaders)
    return {number: vars(wrapper)[_ATTRIBUTE] for number, wrapper in wrappers if _ATTRIBUTE in vars(wrapper)}


def _file_of(folder: Path, stem: str, rank: int) -> Path:
    return folder / f"{Path(stem).name}_rank{rank}.bin"
