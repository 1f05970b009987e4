"""Pickling that treats plain tensors and arrays as raw buffers. Anything unusual pickles its own way."""

from __future__ import annotations

import copyreg
import ctypes
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

BufferSink = Callable[[pickle.PickleBuffer], bool]


def dumps(value: object, in_band: BufferSink | None = None) -> bytes:
    """Pickle `value`. Buffers for which `in_band` returns False are left out, to be given to `loads`."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=5, buffer_callback=in_band)
    pickler.dispatch_table = copyreg.dispatch_table | _REDUCERS
    pickler.dump(value)
    return file.getvalue()


def find_unpicklable(value: object, path: str, depth: int = 32) -> str:
    """The path to the innermost part of `value` that cannot be pickled."""
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"[{index}]", part) for index, part in enumerate(value)]
    else:
        parts = [(f".{name}", part) for name, part in getattr(value, "__dict__", {}).items()]
    for step, part in parts if depth else ():
        try:
            dumps(part)
        except Exception:
            return find_unpicklable(part, path + step, depth - 1)
    return path


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether dtype, shape and memory say all there is to say about `tensor`."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg() or tensor.__dict__)
        and tensor.data_ptr() != 0
    )


class _Window(ctypes.Array[ctypes.c_char]):
    _type_ = ctypes.c_char
    _length_ = sys.maxsize // 2
    owner: torch.Tensor


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a plain contiguous tensor. `.numpy()` refuses some dtypes and forbids later resizing."""
    window = _Window.from_address(tensor.data_ptr())
    window.owner = tensor
    return memoryview(window)[: tensor.nbytes]


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not is_plain(tensor):
        return tensor.__reduce_ex__(5)
    if tensor.is_contiguous():
        return _tensor, (pickle.PickleBuffer(memory_of(tensor)), tensor.dtype, *tensor.shape)
    # Keeps dense layouts such as channels-last, and never sends the gaps of a slice.
    dense = torch.empty_like(tensor).copy_(tensor)
    return _strided, (dense.as_strided((dense.numel(),), (1,)), tuple(dense.shape), dense.stride())


def _tensor(buffer: Any, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    tensor = torch.frombuffer(buffer, dtype=dtype)
    return tensor if len(shape) == 1 else tensor.resize_(shape)


def _strided(flat: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return flat.as_strided_(shape, strides)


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


_REDUCERS: dict[type, Callable[[Any], Any]] = {torch.Tensor: _reduce_tensor, np.ndarray: _reduce_array}
