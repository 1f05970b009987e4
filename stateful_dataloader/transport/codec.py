"""Pickling that treats tensors and arrays as raw buffers. Anything else pickles its own way."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..introspection.probing import attribute
from .tensors import reduce_storage, reduce_tensor

BufferSink = Callable[[pickle.PickleBuffer], bool]
Reducer = Callable[[Any], Any]

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


@dataclass(slots=True)
class Parcel:
    """A pickled message. Its label can be read even if it cannot."""

    label: Any  # bytes, or a view of them
    pickled: Any  # likewise; empty for None
    buffers: Sequence[Any]

    def open(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers) if self.pickled else None


class _Pickler(pickle.Pickler):
    """Pickles a CPU tensor or an array by value, so that loading it needs no living sender."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return NotImplemented
        if kind is np.ndarray:
            return _reduce_array(value)
        if kind is torch.Tensor:
            if value.is_cuda or value.__dict__:
                return self._reduce_unusual(value)
            return reduce_tensor(value)
        # For these torch registers reducers that pass a descriptor, which only a living sender can supply.
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return reduce_storage(value)
        if kind is torch.nn.Parameter or issubclass(kind, _STORAGES):
            return value.__reduce_ex__(5)
        registered = self._registry().get(kind)
        if registered:
            return registered(value)
        return reduce_tensor(value) if issubclass(kind, torch.Tensor) else NotImplemented

    def _registry(self) -> Mapping[type, Reducer]:
        return copyreg.dispatch_table

    def _reduce_unusual(self, tensor: torch.Tensor) -> Any:
        """A tensor that is on a GPU, or has attributes."""
        return reduce_tensor(tensor)


class _ProcessPickler(_Pickler):
    """Adds the reducers that libraries register with `multiprocessing`, such as torch's for CUDA tensors."""

    _reducers: Mapping[type, Reducer] | None = None  # made late, since most batches need none

    def _registry(self) -> Mapping[type, Reducer]:
        if self._reducers is None:
            self._reducers = ForkingPickler(io.BytesIO()).dispatch_table
        return self._reducers

    def _reduce_unusual(self, tensor: torch.Tensor) -> Any:
        if not tensor.__dict__:
            return _own_copy, self._registry()[torch.Tensor](tensor)
        if _can_pickle([part for part in tensor.__dict__.values() if not isinstance(part, torch.Tensor)]):
            return reduce_tensor(tensor)
        # torch's loader drops a tensor's attributes, and so never minds what they are.
        return methodcaller("requires_grad_", tensor.requires_grad), (tensor.detach(),)


def _can_pickle(value: object) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True


def _own_copy(rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...]) -> torch.Tensor:
    """torch's reducer gives a view of the sender's memory, which lasts no longer than the sender."""
    shared = rebuild(*arguments)
    return shared.detach().clone().requires_grad_(shared.requires_grad)


def dumps(value: object) -> bytes:
    """A pickle that is a copy of `value`, complete in itself."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def dumps_for_process(value: object, in_band: BufferSink | None = None) -> bytes:
    """A pickle to be loaded once, elsewhere. Buffers for which `in_band` returns False are left out of it."""
    file = io.BytesIO()
    _ProcessPickler(file, 5, buffer_callback=in_band).dump(value)
    return file.getvalue()


def size_of_batch(batch: object) -> int:
    """About the bytes that it holds. Its large buffers are not copied for this."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(batch)
    return file.tell() + sum(buffer.raw().nbytes for buffer in buffers)


def find_unpicklable(value: object, path: str, depth: int = 32) -> str:
    """The path to the innermost part of `value` that cannot be pickled."""
    if not depth:
        return path
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"[{index}]", part) for index, part in enumerate(value)]
    else:
        parts = [(f".{name}", part) for name, part in (attribute(value, "__dict__") or {}).items()]
    for step, part in parts:
        if not _can_pickle(part):
            return find_unpicklable(part, path + step, depth - 1)
    return path


def _reduce_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.hasobject:
        return array.__reduce__()
    if not array.nbytes:
        return np.empty, (array.shape, dtype)
    if not (array.flags.forc and array.flags.writeable):
        array = array.copy()
    order = "C" if array.flags.c_contiguous else "F"
    if dtype.kind in "biufc" and not dtype.metadata:
        c_ordered = array if order == "C" else array.T
        return _array, (pickle.PickleBuffer(c_ordered), dtype.str, array.shape, order)
    return _array, (pickle.PickleBuffer(array.ravel(order).view(np.uint8)), dtype, array.shape, order)


def _array(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, buffer, order=order)
