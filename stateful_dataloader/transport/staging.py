"""Pins batches and copies them to a device, in two steps, so that the first step can run ahead in a thread.

    stager = Stager(pin_memory=True, device="cuda")
    staged = stager.stage_in_thread(batch)  # pins the batch, and starts its copies on a side stream
    batch = stager.deliver(staged)  # in the trainer: makes its stream wait for those copies

Pinned blocks come from torch's caching host allocator, which reuses a block only once it is dropped and the copies that
read it have finished. So a steady run makes no new pinned allocation, and a kept batch is never overwritten.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
import threading
from collections import UserString
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .. import torch_private

# for each device, the extra CUDA stream on which batches are copied to it
Streams = dict[torch.device, torch.cuda.Stream]

# Never searched or moved: sequences that hold no tensor, and things whose `to()` is not about devices, such as an array
# with a physical unit.
_INERT = (str, bytes, bytearray, memoryview, range, UserString, np.ndarray, type)


@dataclasses.dataclass(slots=True)
class Staged:
    """A batch whose copies to the device have begun. It is safe to use only after `Stager.deliver`."""

    batch: Any
    copied: Sequence[torch.Tensor] = ()  # the device tensors that are being filled on the side stream
    done: torch.cuda.Event | None = None  # marks the end of those copies, unless they had ended when `stage` returned
    is_complete: bool = True  # False if `deliver` still has to move some parts
    pin_error: Exception | None = None  # what pinning raised; then there is no batch

    def take_error(self) -> Exception:
        """Return `pin_error` and drop it here, because a cycle through its traceback would keep the workers alive."""
        error = self.pin_error
        assert error is not None
        self.pin_error = None
        return error


class Stager:
    """Applies `pin_memory=` and `device=` to batches.

    On CUDA, plain CPU tensors are copied early, on a side stream. A batch's own `to()` method and a copy from another
    device may do anything, so those run in `deliver`, on the trainer's stream.
    """

    def __init__(
        self,
        pin_memory: bool,
        pin_memory_device: str = "",
        device: torch.device | str | int | None = None,
        streams: Streams | None = None,
    ) -> None:
        """Give each epoch's stager the same `streams` dict, so that they all copy on the same CUDA stream.

        torch caches device memory separately for each stream, so a new stream could not reuse the old one's.
        """
        self._pin = torch_private.pin_function(pin_memory, pin_memory_device)
        # Making an empty tensor turns "cuda" into, say, "cuda:0", and raises torch's own error for a missing device.
        self._device = None if device is None else torch.empty(0, device=device).device
        self._stream = _side_stream(self._device, {} if streams is None else streams)
        self._device_index = _accelerator_index(self._device) if self._pin or self._stream else None
        self._thread: threading.Thread | None = None
        self.has_work = self._pin is not None or self._device is not None  # If not, callers can skip the stager.
        if self.has_work:
            # torch fixes each thread's number of intra-op threads at first use. Trigger that now for this thread, or it
            # would inherit the `set_num_threads(1)` that `stage_in_thread` calls in another.
            torch.get_num_threads()

    def stage_in_thread(self, batch: Any) -> Staged:
        """Call `stage` from one of the loader's own threads. The first call in a thread sets that thread up."""
        if self._thread is not threading.current_thread():
            if self._pin or self._stream:
                torch.set_num_threads(1)  # Otherwise each copy would take every core from the trainer and workers.
            if self._device_index is not None:
                torch.accelerator.set_device_index(self._device_index)  # A new thread starts on device 0.
            self._thread = threading.current_thread()
        return self.stage(batch, non_blocking=self._stream is not None)

    def stage(self, batch: Any, non_blocking: bool = False) -> Staged:
        """Pin the batch and copy it to the device. Any thread may call this.

        With `non_blocking`, the copies have only begun on return, so nothing may write to the batch any more. It is
        not used without workers, where the dataset may refill one pinned buffer for every batch.
        """
        copied: list[torch.Tensor] = []
        unmoved: list[Any] = []

        def move(part: Any) -> Any:
            if type(part) is torch.Tensor and part.is_cpu and part.layout is torch.strided and not part.is_nested:
                source = _without_overlap(part).pin_memory() if non_blocking else part
                copied.append(source.to(self._device, non_blocking=non_blocking))
                return copied[-1]
            unmoved.append(part)
            if non_blocking and not self._pin:
                with _PinOnlyHostMemory():
                    return torch_private.pin(part)
            return part

        # Entering the stream also makes its device current, so pinning initialises that device and not another.
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            if self._pin is not None:
                try:
                    with _PinOnlyHostMemory():
                        batch = self._pin(batch)
                except Exception as error:
                    return Staged(None, pin_error=error)
            if self._device is not None:
                batch = _map_movable(move, batch)
        done = self._stream.record_event() if self._stream and non_blocking else None
        return Staged(batch, copied, done, is_complete=not unmoved)

    def deliver(self, staged: Staged) -> Any:
        """Return the batch, ready to use on the calling thread's stream. Raises the error from pinning, if any."""
        if staged.pin_error is not None:
            raise staged.take_error()
        if self._stream is not None:
            consumer = torch.cuda.current_stream(self._device)
            if staged.done is not None:
                consumer.wait_event(staged.done)
            for tensor in staged.copied:
                tensor.record_stream(consumer)  # Otherwise the side stream could reuse memory that is still being read.
        if staged.is_complete:
            return staged.batch
        return _map_movable(functools.partial(self._move_now, non_blocking=staged.done is not None), staged.batch)

    def _move_now(self, part: Any, non_blocking: bool) -> Any:
        """Move one part of a batch to the device with its own `to()`, on the current stream."""
        if not isinstance(part, torch.Tensor):
            with contextlib.suppress(TypeError):
                part = copy.copy(part)  # It may be the dataset's own object, and many `to()` methods work in place.
        if non_blocking and (isinstance(part, torch.Tensor) or _takes_non_blocking(part.to)):
            moved = part.to(self._device, non_blocking=True)
        else:
            moved = part.to(self._device)
        return part if moved is None else moved  # Some objects move in place and return None.


class _PinOnlyHostMemory(TorchFunctionMode):
    """Makes `Tensor.pin_memory` accept two kinds of tensor that torch refuses.

    A tensor that is on a device is returned as it is, and one from `expand()` is made contiguous first. As a
    `TorchFunctionMode`, this also catches the calls inside a custom batch's own `pin_memory()` method.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            if not args[0].is_cpu:
                return args[0]
            args = (_without_overlap(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _without_overlap(tensor: torch.Tensor) -> torch.Tensor:
    """Make an expanded tensor contiguous. torch pins by copying with the same strides, and refuses a stride of 0."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return tensor.contiguous() if is_dense and 0 in tensor.stride() else tensor


def _side_stream(device: torch.device | None, streams: Streams) -> torch.cuda.Stream | None:
    if device is None or device.type != "cuda":
        return None
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    return streams[device]


def _accelerator_index(device: torch.device | None) -> int | None:
    """Return the index of `device`, or else of the calling thread's accelerator, if there is one."""
    if device is not None and device.index is not None:
        return device.index
    return torch.accelerator.current_device_index() if torch.accelerator.is_available() else None


def _takes_non_blocking(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None, non_blocking=True)
    except (TypeError, ValueError):
        return False
    return True


def _map_movable(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in it, and to each other object with a `to()` method.

    Mappings, sequences and dataclasses are rebuilt with their own types. One in which nothing changes is not copied.
    """
    if isinstance(value, _INERT):
        return value
    if callable(getattr(type(value), "to", None)):
        return function(value)
    if isinstance(value, Mapping):
        names = list(value)
        parts = list(value.values())
        rebuild = _rebuild_mapping
    elif isinstance(value, Sequence):
        names = list(range(len(value)))
        parts = list(value)
        rebuild = _rebuild_sequence
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        parts = [getattr(value, name) for name in names]
        rebuild = _rebuild_record
    else:
        return value
    mapped = [_map_movable(function, part) for part in parts]
    if all(map(operator.is_, parts, mapped)):
        return value
    return rebuild(value, dict(zip(names, mapped, strict=True)))


def _rebuild_mapping(value: Any, parts: dict[Any, Any]) -> Any:
    try:
        if isinstance(value, MutableMapping):
            return _updated(value, parts)
        return type(value)(parts)
    except TypeError:
        return parts  # The type has a custom constructor. torch's pinning gives a dict in that case too.


def _rebuild_sequence(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, MutableSequence):
        return _updated(value, parts)
    try:
        if hasattr(value, "_fields"):
            return type(value)(*parts.values())
        return type(value)(list(parts.values()))
    except TypeError:
        return list(parts.values())


def _rebuild_record(value: Any, parts: dict[Any, Any]) -> Any:
    record = copy.copy(value)
    for name, part in parts.items():
        object.__setattr__(record, name, part)  # The dataclass may be frozen.
    return record


def _updated(container: Any, parts: dict[Any, Any]) -> Any:
    """Return a shallow copy of a mutable container, with these items replaced."""
    updated = copy.copy(container)
    for key, part in parts.items():
        updated[key] = part
    return updated
