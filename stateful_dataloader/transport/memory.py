"""Nameless shared memory that holds no file descriptor once mapped.

Python's `mmap` keeps a descriptor for each file that it maps. So it only reserves, and later releases, the
addresses, and the C library maps the file over them. A segment has no name in any file system:
the kernel frees it when the last process unmaps it, however that process ends.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from typing import ClassVar

_MAP_FIXED = 0x10


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return libc


class Segment:
    """One mapping of a shared file. It is unmapped when the last reference to it goes."""

    mapped: ClassVar[weakref.WeakSet[Segment]] = weakref.WeakSet()

    def __init__(self, descriptor: int, size: int) -> None:
        self._addresses = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address, self.size = ctypes.addressof(ctypes.c_char.from_buffer(self._addresses)), size
        # One call that maps every page is far cheaper than a fault for each.
        flags = mmap.MAP_SHARED | _MAP_FIXED | getattr(mmap, "MAP_POPULATE", 0)
        if _libc().mmap(self.address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) != self.address:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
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
