"""Pins batches and copies them to a device, in two steps, so that the first can run ahead in a thread.

Pinned blocks come from torch's caching host allocator, which reuses a block once the copies that read it
have finished. So a steady run makes no new pinned allocation, and a kept batch is never overwritten.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import torch_private
from .containers import map_movable

Streams = dict[torch.device, torch.cuda.Stream]


@dataclass(slots=True)
class Staged:
    """A batch whose copies have begun. Only `Stager.deliver` makes it safe to use."""

    batch: Any
    copied: Sequence[torch.Tensor] = ()  # on the side stream
    done: torch.cuda.Event | None = None
    is_complete: bool = True  # no part is left to be moved on delivery
    pin_error: Exception | None = None  # in place of the batch

    def take_error(self) -> Exception:
        """Letting go of it avoids a cycle through the traceback, which would keep the workers alive."""
        error = self.pin_error
        assert error is not None
        self.pin_error = None
        return error


class _PinOnlyHostMemory(TorchFunctionMode):
    """Also inside a batch's own `pin_memory()`, it leaves alone what is on a device, and fills out what is expanded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            if not args[0].is_cpu:
                return args[0]
            args = (_without_overlap(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _without_overlap(tensor: torch.Tensor) -> torch.Tensor:
    """torch pins by copying into a tensor of the same strides, which it refuses where one of them is 0."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return tensor.contiguous() if is_dense and 0 in tensor.stride() else tensor


class Stager:
    """The side stream gets only copies of plain CPU tensors, each of which is recorded on the trainer's stream.

    A batch's own `to()`, and copies from another device, may do anything, so they run on the trainer's stream.
    """

    def __init__(
        self,
        pin_memory: bool,
        pin_memory_device: str = "",
        device: torch.device | str | int | None = None,
        streams: Streams | None = None,
    ) -> None:
        """`streams` outlives the stager, because torch caches device memory for each stream apart."""
        self._pin = torch_private.pin_function(pin_memory, pin_memory_device)
        # An empty tensor gives the device its index, or torch's own error if there is no such device.
        self._device = None if device is None else torch.empty(0, device=device).device
        self._stream = _side_stream(self._device, {} if streams is None else streams)
        self._device_index = _accelerator_index(self._device) if self._pin or self._stream else None
        self._thread: threading.Thread | None = None
        self.has_work = self._pin is not None or self._device is not None
        if self.has_work:
            torch.get_num_threads()  # fixes this thread's count, which would otherwise follow the staging thread's

    def stage_in_thread(self, batch: Any) -> Staged:
        """`stage`, for a thread of the loader's own, which it first sets up."""
        if self._thread is not threading.current_thread():
            if self._pin or self._stream:
                torch.set_num_threads(1)  # or each copy would take every core from the trainer and the workers
            if self._device_index is not None:
                torch.accelerator.set_device_index(self._device_index)  # a new thread starts on device 0
            self._thread = threading.current_thread()
        return self.stage(batch)

    def stage(self, batch: Any) -> Staged:
        """Pin the batch and start its copies. Any thread may call this."""
        copied: list[torch.Tensor] = []
        left: list[Any] = []

        def move(part: Any) -> Any:
            if type(part) is torch.Tensor and part.is_cpu and part.layout is torch.strided and not part.is_nested:
                source = part.pin_memory() if self._stream else part
                copied.append(source.to(self._device, non_blocking=self._stream is not None))
                return copied[-1]
            left.append(part)
            if self._stream and not self._pin:
                return torch_private.pin(part)
            return part

        # Entering the stream also makes its device the current one, which is the one that pinning sets up.
        on_side_stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        with on_side_stream, _PinOnlyHostMemory():
            try:
                if self._pin is not None:
                    batch = self._pin(batch)
            except Exception as error:
                return Staged(None, pin_error=error)
            if self._device is not None:
                batch = map_movable(move, batch)
        done = self._stream.record_event() if self._stream else None
        return Staged(batch, copied, done, is_complete=not left)

    def deliver(self, staged: Staged) -> Any:
        """The batch, ready for the calling thread's stream."""
        if staged.pin_error is not None:
            raise staged.take_error()
        if staged.done is not None:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(staged.done)
            for tensor in staged.copied:
                tensor.record_stream(consumer)  # or the side stream could reuse memory still being read
        if staged.is_complete:
            return staged.batch
        return map_movable(self._move_now, staged.batch)

    def _move_now(self, part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            with contextlib.suppress(TypeError):
                part = copy.copy(part)  # It may be the dataset's own object, and many a `to()` works in place.
        if self._stream is not None and (isinstance(part, torch.Tensor) or _takes_non_blocking(part.to)):
            moved = part.to(self._device, non_blocking=True)
        else:
            moved = part.to(self._device)
        return part if moved is None else moved  # Some move themselves in place and return nothing.


def _side_stream(device: torch.device | None, streams: Streams) -> torch.cuda.Stream | None:
    if device is None or device.type != "cuda":
        return None
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    return streams[device]


def _accelerator_index(device: torch.device | None) -> int | None:
    """The device that was asked for, or else the calling thread's."""
    if device is not None and device.index is not None:
        return device.index
    return torch.accelerator.current_device_index() if torch.accelerator.is_available() else None


def _takes_non_blocking(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None, non_blocking=True)
    except (TypeError, ValueError):
        return False
    return True
