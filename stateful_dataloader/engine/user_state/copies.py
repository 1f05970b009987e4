"""Deep copies of a dataset that share its large, unchanging data, as forked processes would.

`copy_of` is for a worker that needs its own dataset but has no process of its own. The copy shares read-only arrays,
Arrow's tables and arrays, and data mapped from a file. A copy-on-write mapping, as from `torch.load(mmap=True)`, may be
written to. So each copy maps that file again, and shares only the pages that it does not write.

`light_copy_of` is for a short trial, such as making one batch again. It shares the samples too:

    with throwaway(copies_of_handles(dataset)) as made:   # new locks, and open files opened again
        trial = light_copy_of(dataset, dataset, made)
        trial[0]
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
Predicate = Callable[[Any], bool]

# Types that `_find_objects` does not look inside. Classes, functions and modules lead to nearly every object.
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType, weakref.ref)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_LOCKS: dict[type, Callable[[], object]] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_HEAD_BYTES = 1 << 16  # how many bytes of a text file are checked for carriage returns
_FILES = io.TextIOWrapper, io.BufferedReader
_LONG_CONTAINER = 1024  # A container with more entries than this is assumed to hold the dataset's samples.
_LONGEST_ORDER = 1 << 22  # A longer 1-D array is assumed to hold data, and not indices that are shuffled in place.
_MAX_QUICK_OBJECTS = 50_000  # a dataset of more objects is too slow to copy just to check a resume
_NEVER_FINALIZED: list[object] = []
_ARROW_TYPES = ("Table", "RecordBatch", "ChunkedArray", "Array", "Buffer")


class _Mapping(NamedTuple):
    """A range of memory addresses that is mapped from a file."""

    start: int
    end: int
    offset: int  # where in the file the range begins
    path: str
    is_copy_on_write: bool


def copy_of(dataset: T, shared: Iterable[object] = (), made: dict[int, Any] | None = None) -> T:
    """Return a deep copy of `dataset` that shares its read-only and file-mapped data, and the objects in `shared`.

    `made` is `deepcopy`'s memo: it maps the ids of originals to copies that exist already, and the new copies are added
    to it.
    """
    memory = FixedMemory()
    kept = {id(part): part for part in shared} | (made or {})

    def is_special(part: object) -> bool:
        return id(part) in kept or _is_numeric_array(part) or memory.is_fixed(part) or _is_optimizer(part)

    parts = list(_find_objects(is_special, dataset))
    kept = {id(part): _copy_of_optimizer(part) for part in parts if _is_optimizer(part)} | kept
    versions = (
        (part, memory.version_for_copy(part)) for part in parts if id(part) not in kept and memory.is_fixed(part)
    )
    memo = {} if made is None else made
    memo.update({id(part): version for part, version in versions if version is not None} | kept)
    memo.update(_copies_of_views([part for part in parts if _is_numeric_array(part) and id(part) not in memo], memo))
    return copy.deepcopy(dataset, memo)


def _is_optimizer(value: Any) -> bool:
    return issubclass(type(value), torch.optim.Optimizer)


def _copy_of_optimizer(optimizer: Any) -> Any:
    """Return a copy that shares the model's weights, and has lists of its own, such as a queue that a sampler fills.

    `deepcopy` would copy every weight. It would also have torch patch the optimizer's class, which breaks some.
    """
    copied = object.__new__(type(optimizer))
    vars(copied).update({name: each[:] if type(each) is list else each for name, each in vars(optimizer).items()})
    return copied


def _is_numeric_array(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _copies_of_views(arrays: list[Any], memo: dict[int, Any]) -> Iterator[tuple[int, Any]]:
    """Yield entries for `deepcopy`'s memo, so that NumPy arrays which share memory also share it in the copy.

    `deepcopy` keeps such sharing for tensors, but gives each NumPy view memory of its own.
    """
    bases = Counter(id(_base_of(array)) for array in arrays)
    for array in arrays:
        base = _base_of(array)
        if array is not base and bases[id(base)] > 1 and base.flags.owndata and base.flags.forc and array.size:
            numbers = copy.deepcopy(base, memo).ravel(order="K")
            offset = array.ctypes.data - base.ctypes.data
            yield id(array), np.ndarray(array.shape, array.dtype, numbers, offset, array.strides)


def holds_samples(value: Any) -> bool:
    """Whether `value` probably holds samples: it is an array, a tensor or a long container."""
    kind = type(value)
    return issubclass(kind, np.ndarray | torch.Tensor) or (kind in (list, tuple, dict) and len(value) > _LONG_CONTAINER)


def is_huge(value: Any) -> bool:
    """Whether `value` is an array or a tensor that is too large to copy for a short trial on a copy of the dataset."""
    return issubclass(type(value), np.ndarray | torch.Tensor) and math.prod(value.shape) > _LONGEST_ORDER


def light_copy_of(
    whole: T, dataset: object, made: dict[int, Any] | None = None, is_shared: Predicate = holds_samples
) -> T:
    """Return a deep copy of `whole` that shares the objects inside `dataset` for which `is_shared` is true.

    A list or a one-dimensional array may be shuffled in place, so it is copied even if `is_shared`. A list's items are
    still shared. `made` is `deepcopy`'s memo, which maps the ids of originals to their copies.
    """
    made = {} if made is None else made
    found = _find_objects(lambda part: id(part) in made or is_shared(part) or _is_plain_list(part), dataset)
    samples = [part for part in found if id(part) not in made]
    made.update({id(part): part.copy() for part in samples if type(part) is list})
    return copy_of(whole, itertools.filterfalse(_may_be_an_order, samples), made)


def _is_plain_list(value: Any) -> bool:
    """Whether `value` is a long list of scalars, which `list.copy` copies a hundred times faster than `deepcopy`."""
    return type(value) is list and len(value) > _LONG_CONTAINER and _SCALARS.issuperset(map(type, value))


def _may_be_an_order(value: Any) -> bool:
    is_of_numbers = _is_numeric_array(value) or (type(value) is torch.Tensor and is_plain(value))
    return is_of_numbers and value.ndim == 1 and len(value) <= _LONGEST_ORDER


def is_quick_to_copy(whole: object, is_shared: Predicate) -> bool:
    """Whether `whole` has few enough objects for `light_copy_of`, not counting those inside shared ones."""
    visited = itertools.count()
    found = _find_objects(lambda part: is_shared(part) or next(visited) >= _MAX_QUICK_OBJECTS, whole)
    return all(map(is_shared, found))


def copies_of_handles(whole: object) -> dict[int, Any]:
    """Return a `deepcopy` memo that replaces each lock and open file in `whole`, which cannot be copied, by a new one.

    Only regular files that are open for reading can be opened again.
    """
    kinds = (*_LOCKS, *_FILES, threading.Condition)
    found = _find_objects(lambda part: type(part) in kinds or holds_samples(part), whole)
    handles = [each for each in found if type(each) in kinds]
    # A `Condition` suggests a queue that another thread fills. Nothing would fill the copy of that queue, so reading it
    # would hang. Return no entries, so that `deepcopy` raises instead.
    if any(type(each) is threading.Condition for each in handles):
        return {}
    copies = {id(each): call_or_default(None, _copy_of_handle, each) for each in handles}
    return {key: each for key, each in copies.items() if each is not None}


def _copy_of_handle(handle: Any) -> Any:
    """Return a new lock, or the same file opened again at the same position, or None if that is not safe."""
    if type(handle) in _LOCKS:
        return _LOCKS[type(handle)]()
    if handle.closed:
        return handle
    found = os.fstat(handle.fileno())
    if handle.mode not in ("r", "rb") or not stat.S_ISREG(found.st_mode):
        return None
    position = handle.tell()
    with open(handle.name, "rb") as file:
        # Give up if the name leads to another file. Also give up on text with carriage returns: how those are read
        # depends on the handle's `newline=` argument, which cannot be read back.
        if not os.path.sameopenfile(file.fileno(), handle.fileno()) or (
            handle.mode == "r" and b"\r" in file.read(_HEAD_BYTES)
        ):
            return None
    options = {"encoding": handle.encoding, "errors": handle.errors} if handle.mode == "r" else {}
    again = open(handle.name, handle.mode, **options)  # noqa: SIM115 - `throwaway` closes it
    again.seek(position)
    return again


@contextlib.contextmanager
def throwaway(made: dict[int, Any]) -> Iterator[dict[int, Any]]:
    """Yield `made`, a `deepcopy` memo for copies that are used once, and dispose of the copies after the block.

    Files that were opened again are closed. The copies' `__del__` never runs, since it may remove files that the
    originals need.
    """
    try:
        yield made
    finally:
        for original, each in made.items():
            if type(each) in _FILES and id(each) != original:
                each.close()
            if id(each) != original and type(getattr(type(each), "__del__", None)) is types.FunctionType:
                try:
                    object.__setattr__(each, "__class__", _without_finalizer(type(each)))
                except TypeError:  # Its class cannot be subclassed, so keep it alive instead.
                    _NEVER_FINALIZED.append(each)


@cache_by_class
def _without_finalizer(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda self: None})


class FixedMemory:
    """Tells which values are read-only or memory-mapped, so that a copy of a dataset need not copy their bytes.

    It reads the process's list of memory maps only once, so make a new one for each copy.
    """

    def __init__(self) -> None:
        arrow = sys.modules.get("pyarrow")
        self._arrow_types = tuple(getattr(arrow, name) for name in _ARROW_TYPES) if arrow else ()
        # A copy of the dataset needs its own memory map of a file that is mapped copy-on-write, or it would see the
        # original's writes. These are those new maps, by the file's path, so that each file is mapped only once.
        self._mapped_again: dict[str, torch.Tensor] = {}

    def is_fixed(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            base = _base_of(value)  # Ask the base, since a read-only view of a writable array can still change.
            if not base.flags.writeable or getattr(base, "mode", None) in ("r+", "w+"):
                return True
        is_constant = issubclass(kind, self._arrow_types) or (kind is memoryview and value.readonly)
        return is_constant or self._mapping_of(value) is not None

    def version_for_copy(self, value: Any) -> Any:
        """Return what a copy of the dataset should hold in place of `value`, which is read-only or mapped from a file.

        That is `value` itself if it is safe to share, or else a new mapping of its file. None means to deep-copy it.
        """
        mapping = self._mapping_of(value)
        if mapping is None or not (mapping.is_copy_on_write or type(value) is mmap.mmap):
            return value
        if type(value) not in (np.ndarray, np.memmap, torch.Tensor, mmap.mmap) or not os.path.isfile(mapping.path):
            return None
        if mapping.is_copy_on_write and mapping.path in self._written_files:
            return None
        return self._map_again(value, mapping.path, mapping.offset + _address_of(value) - mapping.start)

    def _map_again(self, value: Any, path: str, offset: int) -> Any:
        if type(value) is mmap.mmap:  # An `mmap` has a read position, which copies must not share.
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
        """This process's file mappings, sorted by address. Only its address shows that a tensor is in one."""
        lines = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
        mappings = []
        for addresses, access, offset, _, _, *path in (line.split(maxsplit=5) for line in lines):
            if path and path[0].startswith(b"/") and not _is_shared_memory(path[0]):
                start, end = (int(edge, 16) for edge in addresses.split(b"-"))
                mappings.append(_Mapping(start, end, int(offset, 16), os.fsdecode(path[0]), access == b"rw-p"))
        return mappings

    @functools.cached_property
    def _written_files(self) -> set[str]:
        """The files with a copy-on-write mapping that has been written to. Linux counts such pages as anonymous."""
        sizes = re.findall(rb"^(\w+)-.*?^Anonymous: +(\d+)", Path("/proc/self/smaps").read_bytes(), re.M | re.S)
        written = {int(start, 16) for start, kilobytes in sizes if int(kilobytes)}
        return {mapping.path for mapping in self._mappings if mapping.start in written}


def _base_of(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address_of(value: Any) -> int:
    """Return the data's address for a tensor, a read-only `mmap` or an array that may be mapped, and otherwise 0."""
    kind = type(value)
    if kind is mmap.mmap and not value.closed and memoryview(value).readonly:
        return int(np.frombuffer(value, np.uint8).ctypes.data)
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject and not _base_of(value).flags.owndata:
        return int(value.ctypes.data)
    return int(value.data_ptr()) if kind is torch.Tensor and is_plain(value) else 0


def _is_shared_memory(path: bytes) -> bool:
    """Whether a mapping's `path` is shared memory, which Linux also lists as a file.

    A tensor in shared memory is often a counter or a cache that changes, so it must not be treated as a file's data.
    """
    return path.startswith((b"/dev/zero", b"/memfd:", b"/dev/shm/torch_", b"/SYSV", b"/anon_hugepage"))


def _find_objects(is_wanted: Callable[[object], bool], root: object) -> Iterator[object]:
    """Yield the objects reachable from `root` for which `is_wanted` is true, without looking inside those."""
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
