"""Takes tensors of every kind apart into raw buffers, and rebuilds them over memory that they do not own.

Each kind of CPU tensor is reduced to *plain* ones (see `is_plain`) where possible, and a plain tensor to its bytes:

    reduce_tensor(torch.ones(2, 3))  # (wrap, (<a buffer of 24 bytes>, "float32", 2, 3))

Unpickling then calls `wrap`, which makes a tensor over the received buffer without copying it.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import torch

from .. import torch_private

# A view whose elements share memory, as from `expand()`, is normally copied into a dense tensor to be sent. Above this
# many bytes, its underlying memory and its strides are sent instead.
_MAX_EXPANDED_BYTES = 1 << 30
# dtypes are sent by name, for speed: pickling one would go through the import system on both sides.
_DTYPES: dict[Any, Any] = {name: value for name, value in vars(torch).items() if type(value) is torch.dtype}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """Return a `__reduce__` value for the elements that `tensor` views, without the rest of its storage."""
    if is_plain(tensor):
        return _reduce_plain(tensor)
    if type(tensor) is not torch.Tensor or tensor.__dict__:
        return torch_private.reduce_around_bare_tensor(tensor)
    if not tensor.is_cpu or tensor.is_nested:
        return tensor.__reduce_ex__(5)
    if tensor.requires_grad:
        return torch.Tensor.requires_grad_, (tensor.detach(),)
    if tensor.is_quantized:
        return tensor.clone().__reduce_ex__(5)
    if tensor.is_mkldnn:
        return torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    parts = sparse_parts(tensor)
    if parts:
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return _sparse, (parts, tuple(tensor.shape), str(tensor.layout), coalesced)
    if not tensor.numel():
        return _empty, (tuple(tensor.shape), tensor.dtype)
    resolved = tensor.resolve_conj().resolve_neg()
    return _reduce_plain(resolved) if is_plain(resolved) else tensor.__reduce_ex__(5)


def reduce_storage(storage: torch.UntypedStorage) -> Any:
    """Return a `__reduce__` value for a CPU storage, since `pickle.loads` cannot load torch's own pickle of one.

    Such storages turn up when a library pickles its tensor subclass.
    """
    return torch.Tensor.untyped_storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage),)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is an ordinary CPU tensor, fully described by its dtype, shape, strides and memory."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg() or tensor.__dict__)
        and tensor.data_ptr() != 0
    )


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the dense index and value tensors of a sparse tensor, or an empty tuple for any other tensor."""
    if tensor.layout not in _SPARSE_LAYOUTS:
        return ()
    if tensor.layout is torch.sparse_coo:
        return torch_private.coo_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def wrap(memory: Any, dtype: torch.dtype | str, *shape: int) -> torch.Tensor:
    """Return a tensor over `memory`, which stays alive for as long as any view or export of the tensor can reach it."""
    tensor = torch.frombuffer(memory, dtype=_DTYPES.get(dtype, dtype))
    # torch drops its own reference to `memory` when `share_memory_()` moves the storage, although an earlier `.numpy()`
    # still views it. So the storage's Python object holds a reference too.
    tensor.untyped_storage().wrapped = memory  # type: ignore[attr-defined]
    # A DLPack export keeps only the tensor alive, and `set_` or `.data =` would drop the tensor's storage from under
    # the export. So the tensor itself holds a reference as well.
    attributes = _Attributes()
    attributes.memory = memory
    attributes.address = tensor.data_ptr()
    tensor.__dict__ = attributes
    if len(shape) > 1:
        return tensor.resize_(*shape)  # Passing the shape as one tuple would take twice as long.
    return tensor if shape else tensor.resize_(())


class _Attributes(dict[str, Any]):
    """A tensor's `__dict__` that also keeps its memory alive, through `__slots__` that copies and pickles leave out."""

    __slots__ = ("address", "memory")
    address: int
    memory: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `torch.load` would refuse our own class.


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a plain, contiguous tensor: a view, or a copy if another thread could move its storage.

    `.numpy()` would not do, since it refuses some dtypes and forbids resizing the tensor afterwards.
    """
    own = tensor.__dict__
    if type(own) is _Attributes and own.address == tensor.data_ptr() and len(own.memory) == tensor.nbytes:
        return memoryview(own.memory)  # The tensor still covers exactly the memory that `wrap` gave it.
    if threading.active_count() > 1 and not hasattr(tensor.untyped_storage(), "wrapped"):
        return memoryview(_read_at_once(tensor, memoryview, itemgetter(slice(tensor.nbytes)), bytearray))
    window = _Window.from_address(tensor.data_ptr())
    window.owner = tensor
    return memoryview(window)[: tensor.nbytes]


def every_nth_byte(tensor: torch.Tensor, step: int) -> bytes:
    """Return every `step`-th byte of a plain, contiguous tensor."""
    return bytes(_read_at_once(tensor, itemgetter(slice(0, tensor.nbytes, step))))


class _Window(ctypes.Array[ctypes.c_char]):
    """Gives access to the bytes at any address. Its length is made up, so always slice it.

    Set `owner` to keep the tensor that owns the bytes alive.
    """

    _type_ = ctypes.c_char
    _length_ = sys.maxsize // 2
    owner: torch.Tensor


def _read_at_once(tensor: torch.Tensor, *steps: Callable[[Any], Any]) -> Any:
    """Pass a view of the tensor's bytes through each function in `steps`, which must be C code, and return the result.

    No Python code runs between taking the address and reading from it, so no other thread can run either. Otherwise, if
    the tensor was put on a `multiprocessing` queue, the queue's thread could move its storage to shared memory in
    between, and free the memory at that address.
    """
    results: Iterator[Any] = map(torch.Tensor.data_ptr, [tensor])
    for step in (_Window.from_address, *steps):
        results = map(step, results)
    return next(results)


def _reduce_plain(tensor: torch.Tensor) -> Any:
    if tensor.is_contiguous():
        return wrap, (pickle.PickleBuffer(memory_of(tensor)), _NAMES.get(tensor.dtype, tensor.dtype), *tensor.shape)
    # How many elements of storage lie between the first and the last element of the view, inclusive.
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.nbytes <= _MAX_EXPANDED_BYTES or span >= tensor.numel():
        tensor = _dense_copy(tensor)
        span = tensor.numel()
    return _strided, (tensor.as_strided((span,), (1,)), tuple(tensor.shape), tensor.stride())


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy without gaps or overlaps between its elements. A layout such as channels-last is kept."""
    address = tensor.data_ptr()
    copy = torch.empty_like(tensor).copy_(tensor)
    # If another thread moved the storage to shared memory during the copy, copy again. It cannot be moved twice.
    if tensor.data_ptr() != address:
        copy.copy_(tensor)
    return copy


def _strided(flat: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return flat.as_strided_(shape, strides)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _sparse(parts: tuple[Any, ...], shape: tuple[int, ...], layout_name: str, coalesced: bool) -> torch.Tensor:
    # Avoid torch's unpickling, which can keep every sparse tensor in a list that only `torch.load` empties.
    layout = getattr(torch, layout_name.removeprefix("torch."))
    options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": False}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)
