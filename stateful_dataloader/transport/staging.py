"""Pins batches and copies them to a device, ahead of the trainer where it can.

Pinned blocks come from torch's caching host allocator, which reuses a block once the copies that read it
have finished. So a steady run makes no new pinned allocation, and a kept batch is never overwritten.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from .. import torch_private


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Rebuild `value`, with its types kept, around `function` of each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        parts = [map_tensors(function, part) for part in value]
        if isinstance(value, torch.nn.utils.rnn.PackedSequence):
            parts[1] = value.batch_sizes  # must stay on the CPU
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: map_tensors(function, part) for key, part in value.items()})
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(function, getattr(value, field.name)))
        return record
    return value


def can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type != "mps"


class _Staged(NamedTuple):
    batch: Any
    copied: list[torch.Tensor]
    done: torch.cuda.Event | None


class Stager:
    def __init__(self, pin_memory: bool, device: torch.device | str | int | None) -> None:
        if pin_memory and not can_pin():
            warnings.warn(
                "pin_memory=True has no effect: no accelerator is found that takes pinned memory", stacklevel=2
            )
        # An empty tensor gives the device its index, or torch's own error if there is no such device.
        self._device = None if device is None else torch.empty(0, device=device).device
        on_cuda = self._device is not None and self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if on_cuda else None
        self._pin = on_cuda or (pin_memory and can_pin())
        self._device_index = torch.accelerator.current_device_index() if self._pin else None
        self._thread: ThreadPoolExecutor | None = None
        self._ahead: tuple[Any, Future[_Staged]] | None = None
        self.has_work = self._pin or self._device is not None

    def start(self, batch: Any) -> None:
        """Begin on a batch that `finish` will be asked for next."""
        self._thread = self._thread or ThreadPoolExecutor(1, "stateful_dataloader-stager")
        self._ahead = batch, self._thread.submit(self._stage_in_thread, batch)

    def finish(self, batch: Any) -> Any:
        ahead, self._ahead = self._ahead, None
        staged = ahead[1].result() if ahead and ahead[0] is batch else self._stage(batch)
        if staged.done is not None:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(staged.done)
            for tensor in staged.copied:
                tensor.record_stream(consumer)  # or the side stream could reuse memory still being read
        return staged.batch

    def close(self) -> None:
        thread, self._thread, self._ahead = self._thread, None, None
        if thread:
            thread.shutdown(wait=False, cancel_futures=True)

    def _stage_in_thread(self, batch: Any) -> _Staged:
        if self._device_index is not None:
            torch.accelerator.set_device_index(self._device_index)  # a new thread starts on device 0
        return self._stage(batch)

    def _stage(self, batch: Any) -> _Staged:
        copied: list[torch.Tensor] = []

        def move(tensor: torch.Tensor) -> torch.Tensor:
            copied.append(tensor.to(self._device, non_blocking=self._stream is not None))
            return copied[-1]

        if self._pin:
            batch = torch_private.pin(batch)
        if self._stream is not None:
            with torch.cuda.stream(self._stream):
                return _Staged(map_tensors(move, batch), copied, self._stream.record_event())
        return _Staged(batch if self._device is None else map_tensors(move, batch), copied, None)
