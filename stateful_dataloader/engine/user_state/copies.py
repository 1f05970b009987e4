"""Deep copies of a dataset that share its large, fixed parts, as forked processes would.

Those are read-only arrays, Arrow's tables and arrays, and whatever is mapped from a file. A private mapping, as from
`torch.load(mmap=True)`, may be written to. So each copy maps that file again, and shares only its unwritten pages.
"""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import gc
import io
import itertools
import math
import mmap
import os
import re
import stat
import sys
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ...introspection.probing import cache_by_class, call_or_default
from ...transport.tensors import is_plain

T = TypeVar("T")
Test = Callable[[Any], bool]

# `deepcopy` does not look into these either, and they lead to the whole program.
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType, weakref.ref)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_LOCKS: dict[type, Callable[[], object]] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_HEAD = 1 << 16  # bytes
_FILES = io.TextIOWrapper, io.BufferedReader
_FEW = 1024
_LONGEST_ORDER = 1 << 22  # items
_QUICK = 50_000  # objects
_NEVER_FINALIZED: list[object] = []
_ARROW_TYPES = ("Table", "RecordBatch", "ChunkedArray", "Array", "Buffer")


class _Mapping(NamedTuple):
    """A range of addresses that views a file."""

    start: int
    end: int
    offset: int  # in the file
    path: str
    is_copy_on_write: bool


def copy_of(dataset: T, shared: Iterable[object] = (), made: dict[int, Any] | None = None) -> T:
    """`made` has the copies that exist already, by the ids of their originals. The new ones are added to it."""
    memory = FixedMemory()
    kept = {id(part): part for part in shared} | (made or {})
    parts = list(_parts_that(lambda part: id(part) in kept or _has_numbers(part) or memory.holds(part), dataset))
    stand_ins = ((part, memory.stand_in_for(part)) for part in parts if id(part) not in kept and memory.holds(part))
    memo = {} if made is None else made
    memo.update({id(part): stand_in for part, stand_in in stand_ins if stand_in is not None} | kept)
    memo.update(_copies_of_views([part for part in parts if _has_numbers(part) and id(part) not in memo], memo))
    return copy.deepcopy(dataset, memo)


def _has_numbers(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _copies_of_views(arrays: list[Any], memo: dict[int, Any]) -> Iterator[tuple[int, Any]]:
    """Arrays that share memory share it in the copy too, as tensors do. `deepcopy` alone would part them."""
    bases = Counter(id(_base_of(array)) for array in arrays)
    for array in arrays:
        base = _base_of(array)
        if array is not base and bases[id(base)] > 1 and base.flags.owndata and base.flags.forc and array.size:
            numbers = copy.deepcopy(base, memo).ravel(order="K")
            offset = array.ctypes.data - base.ctypes.data
            yield id(array), np.ndarray(array.shape, array.dtype, numbers, offset, array.strides)


def holds_samples(value: object) -> bool:
    """It is an array, a tensor or a long container."""
    kind = type(value)
    return issubclass(kind, np.ndarray | torch.Tensor) or (kind in (list, tuple, dict) and len(value) > _FEW)  # type: ignore[arg-type]


def is_huge(value: Any) -> bool:
    return issubclass(type(value), np.ndarray | torch.Tensor) and math.prod(value.shape) > _LONGEST_ORDER


def light_copy_of(whole: T, dataset: object, made: dict[int, Any] | None = None, is_shared: Test = holds_samples) -> T:
    """The samples in `dataset` are shared.

    A list, or an array of one dimension, may be an order that is shuffled in place. So the copy has its own.
    """
    made = {} if made is None else made
    found = _parts_that(lambda part: id(part) in made or is_shared(part) or _is_plain_list(part), dataset)
    samples = [part for part in found if id(part) not in made]
    made.update({id(part): part.copy() for part in samples if type(part) is list})
    return copy_of(whole, itertools.filterfalse(_may_be_an_order, samples), made)


def _is_plain_list(value: Any) -> bool:
    """`deepcopy` takes a hundred times as long over it as `list.copy` does."""
    return type(value) is list and len(value) > _FEW and _SCALARS.issuperset(map(type, value))


def _may_be_an_order(value: Any) -> bool:
    is_of_numbers = _has_numbers(value) or (type(value) is torch.Tensor and is_plain(value))
    return is_of_numbers and value.ndim == 1 and len(value) <= _LONGEST_ORDER


def is_quick_to_copy(whole: object, is_shared: Test) -> bool:
    """By `light_copy_of`."""
    visited = itertools.count()
    found = _parts_that(lambda part: is_shared(part) or next(visited) >= _QUICK, whole)
    return all(map(is_shared, found))


def copies_of_handles(whole: object) -> dict[int, Any]:
    """For what `deepcopy` refuses: a new lock for each lock, and each plain file that is being read opened again."""
    kinds = (*_LOCKS, *_FILES, threading.Condition)
    found = _parts_that(lambda part: type(part) in kinds or holds_samples(part), whole)
    handles = [each for each in found if type(each) in kinds]
    if any(type(each) is threading.Condition for each in handles):  # as in a queue, whose copy nobody would fill
        return {}
    copies = {id(each): call_or_default(None, _copy_of_handle, each) for each in handles}
    return {key: each for key, each in copies.items() if each is not None}


def _copy_of_handle(handle: Any) -> Any:
    if type(handle) in _LOCKS:
        return _LOCKS[type(handle)]()
    if handle.closed:
        return handle
    found = os.fstat(handle.fileno())
    if handle.mode not in ("r", "rb") or not stat.S_ISREG(found.st_mode):
        return None
    position = handle.tell()
    with open(handle.name, "rb") as file:
        # A text file does not say how it treats line ends, which matters only if it has any of another kind.
        if not os.path.sameopenfile(file.fileno(), handle.fileno()) or (
            handle.mode == "r" and b"\r" in file.read(_HEAD)
        ):
            return None
    options = {"encoding": handle.encoding, "errors": handle.errors} if handle.mode == "r" else {}
    again = open(handle.name, handle.mode, **options)  # noqa: SIM115 - `throwaway` closes it
    again.seek(position)
    return again


@contextlib.contextmanager
def throwaway(made: dict[int, Any]) -> Iterator[dict[int, Any]]:
    """For copies that are used once. Their `__del__` never runs: it may remove files that the originals need."""
    try:
        yield made
    finally:
        for original, each in made.items():
            if type(each) in _FILES and id(each) != original:
                each.close()
            if id(each) != original and type(getattr(type(each), "__del__", None)) is types.FunctionType:
                try:
                    object.__setattr__(each, "__class__", _without_finalizer(type(each)))
                except TypeError:  # Its class cannot be derived from.
                    _NEVER_FINALIZED.append(each)


@cache_by_class
def _without_finalizer(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda self: None})


class FixedMemory:
    """Says which values are read-only or mapped from a file. It is for one moment, since mappings come and go."""

    def __init__(self) -> None:
        arrow = sys.modules.get("pyarrow")
        self._arrow_types = tuple(getattr(arrow, name) for name in _ARROW_TYPES) if arrow else ()
        self._mapped_again: dict[str, torch.Tensor] = {}  # the bytes of whole files

    def holds(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            base = _base_of(value)  # A read-only view can still change through it.
            if not base.flags.writeable or getattr(base, "mode", None) in ("r+", "w+"):
                return True
        is_constant = issubclass(kind, self._arrow_types) or (kind is memoryview and value.readonly)
        return is_constant or self._mapping_of(value) is not None

    def stand_in_for(self, value: Any) -> Any:
        """What a copy holds in place of a value that this `holds`, or None for an ordinary copy."""
        mapping = self._mapping_of(value)
        if mapping is None or not (mapping.is_copy_on_write or type(value) is mmap.mmap):
            return value
        if type(value) not in (np.ndarray, np.memmap, torch.Tensor, mmap.mmap) or not os.path.isfile(mapping.path):
            return None
        if mapping.is_copy_on_write and mapping.path in self._written_files:
            return None
        return self._map_again(value, mapping.path, mapping.offset + _address_of(value) - mapping.start)

    def _map_again(self, value: Any, path: str, offset: int) -> Any:
        if type(value) is mmap.mmap:  # It has a position, which copies cannot share.
            with open(path, "rb") as file:
                again = mmap.mmap(file.fileno(), len(value), access=mmap.ACCESS_READ, offset=offset)
            again.seek(value.tell())
            return again
        if path not in self._mapped_again:
            self._mapped_again[path] = torch.from_file(path, False, os.path.getsize(path), dtype=torch.uint8)
        data = self._mapped_again[path].numpy()
        if isinstance(value, np.ndarray):
            return np.ndarray(value.shape, value.dtype, data, offset, value.strides).view(type(value))
        storage = torch.from_numpy(data[offset:]).untyped_storage()
        return value.new_empty(0).set_(storage, 0, value.shape, value.stride())

    def _mapping_of(self, value: Any) -> _Mapping | None:
        if not (address := _address_of(value)):
            return None
        before = bisect.bisect_right(self._mappings, address, key=lambda mapping: mapping.start)
        return self._mappings[before - 1] if before and address < self._mappings[before - 1].end else None

    @functools.cached_property
    def _mappings(self) -> list[_Mapping]:
        """Of files, in order. A tensor cannot say what it views, but Linux can."""
        lines = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
        mappings = []
        for addresses, access, offset, _, _, *path in (line.split(maxsplit=5) for line in lines):
            if path and path[0].startswith(b"/") and not _is_memory(path[0]):
                start, end = (int(edge, 16) for edge in addresses.split(b"-"))
                mappings.append(_Mapping(start, end, int(offset, 16), os.fsdecode(path[0]), access == b"rw-p"))
        return mappings

    @functools.cached_property
    def _written_files(self) -> set[str]:
        """Those with a private mapping that has been written to. Linux counts such pages as anonymous."""
        sizes = re.findall(rb"^(\w+)-.*?^Anonymous: +(\d+)", Path("/proc/self/smaps").read_bytes(), re.M | re.S)
        written = {int(start, 16) for start, kilobytes in sizes if int(kilobytes)}
        return {mapping.path for mapping in self._mappings if mapping.start in written}


def _base_of(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address_of(value: Any) -> int:
    """Of an array's, a tensor's or a read-only `mmap`'s first number. It is 0 for anything else."""
    kind = type(value)
    if kind is mmap.mmap and not value.closed and memoryview(value).readonly:
        return int(np.frombuffer(value, np.uint8).ctypes.data)
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject and not _base_of(value).flags.owndata:
        return int(value.ctypes.data)
    return int(value.data_ptr()) if kind is torch.Tensor and is_plain(value) else 0


def _is_memory(path: bytes) -> bool:
    """Linux lists shared memory as files too. Such a tensor is often a counter or a cache, and no corpus."""
    return path.startswith((b"/dev/zero", b"/memfd:", b"/dev/shm/torch_", b"/SYSV", b"/anon_hugepage"))


def _parts_that(is_wanted: Callable[[object], bool], root: object) -> Iterator[object]:
    seen = {id(root)}
    waiting: list[Any] = [root]
    while waiting:
        value = waiting.pop()
        if is_wanted(value):
            yield value
            continue
        is_of_objects = type(value) is np.ndarray and value.dtype == object
        for part in np.ravel(value) if is_of_objects else gc.get_referents(value):
            if type(part) not in _SCALARS and id(part) not in seen and not issubclass(type(part), _NOT_ENTERED):
                seen.add(id(part))
                waiting.append(part)
