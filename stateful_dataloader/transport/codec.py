"""Pickles tensors and arrays by value, as raw buffers that can travel outside the pickle.

torch's own pickling for `multiprocessing` sends a descriptor of shared memory, which can be loaded only while the
sender lives. A CPU tensor from here loads even after its worker has died. Other objects are pickled as usual.

    buffers = []
    pickled = dumps_for_process({"x": torch.ones(100_000)}, buffers.append)  # small: the 400 KB are in `buffers`
    batch = Parcel(b"", pickled, buffers).open()
"""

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

BufferSink = Callable[[pickle.PickleBuffer], bool]  # returns True to leave the buffer inside the pickle
Reducer = Callable[[Any], Any]

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


@dataclass(slots=True)
class Parcel:
    """A pickled message, in two parts: a label with fields such as the worker's number, and content such as a batch.

    The label can be read even if the content fails to unpickle.
    """

    label: Any  # bytes, or a view of them
    pickled: Any  # the content's pickle, as bytes or a view; empty if the content is None
    buffers: Sequence[Any]  # the content's large buffers, which were left out of the pickle

    def open(self) -> Any:
        """Unpickle and return the content."""
        return pickle.loads(self.pickled, buffers=self.buffers) if self.pickled else None


def dumps(value: object) -> bytes:
    """Return a self-contained pickle of `value`, which can be loaded any number of times."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def dumps_for_process(value: object, in_band: BufferSink | None = None) -> bytes:
    """Return a pickle for another process to load once. It may use the reducers registered with `multiprocessing`.

    Buffers for which `in_band` returns a false value are left out, and the caller must pass them to `pickle.loads`.
    """
    file = io.BytesIO()
    _ProcessPickler(file, 5, buffer_callback=in_band).dump(value)
    return file.getvalue()


def size_of_batch(batch: object) -> int:
    """Return about how many bytes the batch holds. Its buffers are measured, and not copied into a pickle."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(batch)
    return file.tell() + sum(buffer.raw().nbytes for buffer in buffers)


def find_unpicklable(value: object, path: str, depth: int = 32) -> str:
    """Return the path to the innermost part of `value` that cannot be pickled, such as `batch[1]['meta']`.

    `path` is the name of `value` itself, and `depth` limits the search.
    """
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


class _Pickler(pickle.Pickler):
    """Pickles CPU tensors and NumPy arrays by value, so that they load even after the sending process has died."""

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
        # torch's reducers for storages and parameters pass a file descriptor, which the receiver can get only while the
        # sending process is alive. So pickle these by value.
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
        """Reduce a tensor that is on a GPU or has Python attributes."""
        return reduce_tensor(tensor)


class _ProcessPickler(_Pickler):
    """Also uses the reducers that libraries register with `multiprocessing`, such as torch's for CUDA tensors."""

    _reducers: Mapping[type, Reducer] | None = None  # built on first use, since most batches need none

    def _registry(self) -> Mapping[type, Reducer]:
        if self._reducers is None:
            self._reducers = ForkingPickler(io.BytesIO()).dispatch_table
        return self._reducers

    def _reduce_unusual(self, tensor: torch.Tensor) -> Any:
        if not tensor.__dict__:
            return _own_copy, self._registry()[torch.Tensor](tensor)
        if _can_pickle([part for part in tensor.__dict__.values() if not isinstance(part, torch.Tensor)]):
            return reduce_tensor(tensor)
        # One of the tensor's attributes cannot be pickled. Drop them all instead of failing, as torch's loader does.
        return methodcaller("requires_grad_", tensor.requires_grad), (tensor.detach(),)


def _can_pickle(value: object) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True


def _own_copy(rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...]) -> torch.Tensor:
    """Rebuild a CUDA tensor and copy it: torch rebuilds a view of the sender's memory, which dies with the sender."""
    shared = rebuild(*arguments)
    return shared.detach().clone().requires_grad_(shared.requires_grad)


def _reduce_array(array: Any) -> Any:
    """Reduce an array to one writable, contiguous buffer. An array of Python objects is pickled as usual."""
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
