"""Nameless shared memory that holds no file descriptor once mapped. For Linux.

Python's `mmap` keeps a descriptor for each file that it maps. So it only reserves, and later releases, the
addresses, and the C library maps the file over them. A segment has no name in any file system:
the kernel frees it when the last process unmaps it, however that process ends.

Whatever runs when an object dies is C code here, since Python code in a finalizer could swallow a Ctrl-C.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

_PROT_NONE = 0
_MAP_FIXED = 0x10
_MREMAP_MAYMOVE_AND_FIXED = 3
_MFD_CLOEXEC = 1

_forks: list[None] = []  # only its length counts: it changes at every fork


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    integer = ctypes.c_int
    libc.mmap.restype = pointer
    libc.mremap.restype = pointer
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    libc.mremap.argtypes = [pointer, size, size, integer, pointer]
    libc.mprotect.argtypes = [pointer, size, integer]
    return libc


def create_file(size: int) -> io.FileIO:
    """A nameless file in memory, with every page reserved.

    Reserving up front turns a lack of room into an `OSError` here, instead of a bus error on first write.
    """
    file = open_nameless()
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        file.close()
        raise
    return file


def open_nameless() -> io.FileIO:
    # From libc, because a Python that was built for older systems has no `os.memfd_create`.
    with contextlib.suppress(AttributeError, ValueError):  # libc lacks it, or the kernel refused
        create = _libc().memfd_create
        create.restype = io.FileIO  # so that the descriptor has an owner before a Ctrl-C can strike
        file: io.FileIO = create(b"stateful_dataloader", _MFD_CLOEXEC)
        return file
    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")


def _map(file: io.FileIO, size: int, protection: int, flags: int) -> tuple[mmap.mmap, int]:
    """The owner of a new mapping, and its address."""
    owner = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(owner))
    if _libc().mmap(address, size, protection, flags | _MAP_FIXED, file.fileno(), 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    return owner, address


class Lease(ctypes.Array[ctypes.c_char]):
    """The owner behind every array and tensor made from a segment. It outlives them all."""

    _type_ = ctypes.c_char
    _length_ = 0
    __hash__ = object.__hash__
    segment: Segment


@functools.cache  # Segments come in few sizes.
def _lease_type(size: int) -> type[Lease]:
    return type("Lease", (Lease,), {"_length_": size})


class Segment:
    """One mapping of a shared file, lent to one user at a time. It is unmapped when the last reference goes."""

    mapped: ClassVar[set[weakref.ref[Segment]]] = set()

    def __init__(self, file: io.FileIO, size: int, private_after_fork: bool = False) -> None:
        _watch_forks()
        self.size = size
        self._lease_type = _lease_type(size)
        # One call that maps every page is far cheaper than a fault for each.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self._owner, self.address = _map(file, size, mmap.PROT_READ | mmap.PROT_WRITE, flags)
        # Addresses only, and no memory. It is made now because the descriptor will be gone at the fork.
        self._private = _map(file, size, _PROT_NONE, mmap.MAP_PRIVATE) if private_after_fork else None
        self.lease: weakref.ref[Lease] | None = None
        self._forks_when_lent = 0
        self._is_private = False
        Segment.mapped.add(weakref.ref(self, Segment.mapped.discard))

    def lend(self, size: int, on_end: Callable[[weakref.ref[Lease]], Any] | None = None) -> memoryview:
        """The first `size` bytes. `on_end` is given `self.lease` once nothing here views them any more."""
        lease = self._lease_type.from_address(self.address)
        lease.segment = self
        self._forks_when_lent = len(_forks)
        self.lease = weakref.ref(lease, on_end)
        return memoryview(lease).cast("B")[:size]

    def forget_lease(self) -> None:
        """For one that is not reachable, so that a later fork does not count against a lease that has ended."""
        self.lease = None

    @property
    def is_lent(self) -> bool:
        return self.lease is not None and self.lease() is not None

    @property
    def is_reachable(self) -> bool:
        """It is lent, or was when the process forked: nobody can tell when a child is done with it."""
        lease = self.lease
        if self._is_private:
            return True
        if lease is None:
            return False
        return lease() is not None or self._forks_when_lent != len(_forks)

    def discard(self) -> None:
        """Free the pages now, though another process still maps them. They then read as zeros."""
        with contextlib.suppress(OSError):
            self._owner.madvise(mmap.MADV_REMOVE)

    def make_private(self) -> None:
        """Turn into copy-on-write memory in one step, as ordinary memory is across a fork."""
        private = self._private
        self._private = None
        if private is None:
            return
        self._is_private = True
        owner, address = private
        if _libc().mprotect(address, self.size, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
            # The move vacates the owner's addresses. It must never unmap whatever comes to lie there.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
            _libc().mremap(address, self.size, self.size, _MREMAP_MAYMOVE_AND_FIXED, self.address)


def _make_lent_segments_private() -> None:
    for reference in list(Segment.mapped):
        segment = reference()
        if segment is not None and segment.is_lent:
            segment.make_private()


@functools.cache
def _watch_forks() -> None:
    # Counting on both sides of a fork also covers what another thread lends while it is under way.
    count = functools.partial(_forks.append, None)
    os.register_at_fork(before=count, after_in_parent=count)
    os.register_at_fork(before=_make_lent_segments_private)
