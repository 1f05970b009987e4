"""Nameless shared memory that holds no file descriptor once mapped.

Python's `mmap` keeps a descriptor for each mapping, so this calls the C library. A segment has no name
in any file system: the kernel frees it when the last process unmaps it, however that process ends.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from typing import ClassVar

_MAP_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class Segment:
    """One mapping of a shared file. It is unmapped when the last reference to it goes."""

    mapped: ClassVar[weakref.WeakSet[Segment]] = weakref.WeakSet()

    def __init__(self, descriptor: int, size: int) -> None:
        # One call that maps every page is far cheaper than a fault for each.
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
        self.address: int = address
        self.size = size
        # Exit handlers may still read their batches.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        Segment.mapped.add(self)


class Lease:
    """The owner behind every array and tensor made from a segment, which outlives them all."""

    __slots__ = ("__array_interface__", "__weakref__", "segment")

    def __init__(self, segment: Segment, size: int) -> None:
        self.segment = segment
        self.__array_interface__ = {"data": (segment.address, False), "shape": (size,), "typestr": "|u1", "version": 3}


def create_file(size: int) -> int:
    """Return the descriptor of a nameless file with every page reserved.

    Reserving up front turns a lack of room into an `OSError` here, instead of a bus error on first write.
    """
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("stateful_dataloader")
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor
    with tempfile.TemporaryFile() as file:
        file.write(bytes(size))
        file.flush()
        return os.dup(file.fileno())
