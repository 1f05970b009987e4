"""Pickling that treats tensors and arrays as raw buffers. Anything else pickles its own way."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..probing import attribute
from .tensors import reduce_tensor

BufferSink = Callable[[pickle.PickleBuffer], bool]

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


@dataclass(slots=True)
class Parcel:
    """A pickled message, which holds no reference to the original. Its label can be read even if it cannot."""

    label: Any  # bytes, or a view of them
    pickled: Any  # likewise; empty for None
    buffers: Sequence[Any]

    def open(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers) if self.pickled else None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return NotImplemented
        if kind is np.ndarray:
            return _reduce_array(value)
        if issubclass(kind, torch.Tensor):
            reduced = reduce_tensor(value)
            return self._reduce_other(value) if reduced is NotImplemented else reduced
        # torch would pass a descriptor for each storage, which only a living sender can hand over.
        return value.__reduce__() if issubclass(kind, _STORAGES) else self._reduce_other(value)

    def _reduce_other(self, value: Any) -> Any:
        return NotImplemented


class _ProcessPickler(_Pickler):
    """Adds the reducers that libraries register with `multiprocessing`, such as torch's for CUDA tensors."""

    _reducers: Mapping[type, Callable[[Any], Any]] | None = None  # made late, since most batches need none

    def _reduce_other(self, value: Any) -> Any:
        if self._reducers is None:
            self._reducers = ForkingPickler(io.BytesIO()).dispatch_table
        reduce = self._reducers.get(type(value))
        return NotImplemented if reduce is None else reduce(value)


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


def find_unpicklable(value: object, path: str, depth: int = 32) -> str:
    """The path to the innermost part of `value` that cannot be pickled."""
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"[{index}]", part) for index, part in enumerate(value)]
    else:
        parts = [(f".{name}", part) for name, part in (attribute(value, "__dict__") or {}).items()]
    for step, part in parts if depth else ():
        try:
            dumps(part)
        except Exception:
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
        return _array, (pickle.PickleBuffer(array), dtype.str, array.shape, order)
    return _array, (pickle.PickleBuffer(array.ravel(order).view(np.uint8)), dtype, array.shape, order)


def _array(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, buffer, order=order)
