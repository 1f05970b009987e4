"""Shared memory for Linux that has no name, and holds no file descriptor once it is mapped.

    with create_file(4096) as file:
        segment = Segment(file, 4096)
    view = segment.lend(100)  # `segment.is_lent` until `view`, and all that was made from it, is gone

The kernel frees the memory when the last process unmaps it, however that process ends, so nothing is left behind.

Only C code runs when one of these objects is garbage collected, since Python code in a finalizer could swallow a
Ctrl-C.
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

# From Linux's <sys/mman.h>.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MREMAP_MAYMOVE_AND_FIXED = 3
_MFD_CLOEXEC = 1

# Counts forks by its length. A list is used so that the fork hook can be `list.append`, which runs no Python code.
_forks: list[None] = []


class Segment:
    """One mapping of a shared file, which holds one buffer at a time. It is unmapped when its last reference goes."""

    mapped: ClassVar[set[weakref.ref[Segment]]] = set()  # all live segments of this process

    def __init__(self, file: io.FileIO, size: int, private_after_fork: bool = False) -> None:
        """Map the file. With `private_after_fork`, a segment still viewed at a fork becomes copy-on-write."""
        _watch_forks()
        self.size = size
        self._lease_type = _lease_type(size)
        # MAP_POPULATE maps every page in one call, which is far cheaper than a fault for each.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self._owner, self.address = _map(file, size, mmap.PROT_READ | mmap.PROT_WRITE, flags)
        # A second, copy-on-write mapping, which `make_private` swaps in at a fork. It uses addresses but no memory. It
        # has to be made here, because the file will be closed by the time of a fork.
        self._private = _map(file, size, _PROT_NONE, mmap.MAP_PRIVATE) if private_after_fork else None
        self.lease: weakref.ref[Lease] | None = None
        self._forks_when_lent = 0
        self._is_private = False
        Segment.mapped.add(weakref.ref(self, Segment.mapped.discard))

    def lend(self, size: int, on_end: Callable[[weakref.ref[Lease]], Any] | None = None) -> memoryview:
        """Return a view of the first `size` bytes, and track with a new `Lease` whether they are still in use.

        `on_end` is called with `self.lease` once nothing in this process views the bytes any more.
        """
        lease = self._lease_type.from_address(self.address)
        lease.segment = self
        self._forks_when_lent = len(_forks)
        self.lease = weakref.ref(lease, on_end)
        return memoryview(lease).cast("B")[:size]

    def forget_lease(self) -> None:
        """Forget that the memory was lent, so that a later fork does not count as giving a child a view of it.

        Call this only once all views are gone, so that `is_reachable` is false.
        """
        self.lease = None

    @property
    def is_lent(self) -> bool:
        """Whether anything in this process still views the memory."""
        return self.lease is not None and self.lease() is not None

    @property
    def is_reachable(self) -> bool:
        """Whether this process still views the memory, or has forked since `lend`, so that a child may view it.

        Nobody can tell when a child is done with the memory, so after a fork this stays true.
        """
        lease = self.lease
        if self._is_private:
            return True
        if lease is None:
            return False
        return lease() is not None or self._forks_when_lent != len(_forks)

    def discard(self) -> None:
        """Free the pages now, even though another process still maps them. They then read as zeros."""
        with contextlib.suppress(OSError):
            self._owner.madvise(mmap.MADV_REMOVE)

    def make_private(self) -> None:
        """Atomically replace the shared mapping with a copy-on-write one, at the same address.

        A batch then behaves like ordinary memory across a fork: the parent and the child do not see each other's
        writes.
        """
        private = self._private
        self._private = None
        if private is None:
            return
        self._is_private = True
        owner, address = private
        if _libc().mprotect(address, self.size, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
            # `mremap` moves the mapping away from `owner`'s addresses, which other memory may take later. Leak `owner`,
            # since it would unmap those addresses when garbage collected.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
            _libc().mremap(address, self.size, self.size, _MREMAP_MAYMOVE_AND_FIXED, self.address)


class Lease(ctypes.Array[ctypes.c_char]):
    """The buffer object behind every array and tensor that views a segment.

    They all hold a reference to it, so it dies with the last of them, and a weak reference tells when that is.
    """

    _type_ = ctypes.c_char
    _length_ = 0
    __hash__ = object.__hash__
    segment: Segment


@functools.cache  # `Arena` rounds the sizes of its segments, so this cache stays small.
def _lease_type(size: int) -> type[Lease]:
    return type("Lease", (Lease,), {"_length_": size})


def create_file(size: int) -> io.FileIO:
    """Return a nameless file in memory, with all `size` bytes reserved.

    Reserving them turns a lack of room into an `OSError` here, instead of a bus error at the first write.
    """
    file = open_nameless()
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        file.close()
        raise
    return file


def open_nameless() -> io.FileIO:
    """Return an empty file in memory that has no name: a `memfd`, or failing that an unlinked file in `/dev/shm`."""
    # Call libc directly, because a Python that was built for older systems has no `os.memfd_create`.
    with contextlib.suppress(AttributeError, ValueError):  # libc lacks the function, or the kernel refused it.
        create = _libc().memfd_create
        create.restype = io.FileIO  # ctypes then wraps the descriptor itself, before Ctrl-C could leak it.
        file: io.FileIO = create(b"stateful_dataloader", _MFD_CLOEXEC)
        return file
    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")


def _map(file: io.FileIO, size: int, protection: int, flags: int) -> tuple[mmap.mmap, int]:
    """Map the file. Return an object that unmaps it when garbage-collected, and the mapping's address.

    Python's `mmap` would keep a descriptor open for each file that it maps. So an anonymous `mmap` only reserves the
    addresses, and libc then maps the file over them.
    """
    owner = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(owner))
    if _libc().mmap(address, size, protection, flags | _MAP_FIXED, file.fileno(), 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    return owner, address


@functools.cache
def _watch_forks() -> None:
    """Register the fork handlers. The cache makes sure that this happens once."""
    # A segment compares the count of forks with that at its `lend`, to tell whether a child may view it. Count both
    # before and after a fork, in case another thread calls `lend` while the fork is under way.
    count = functools.partial(_forks.append, None)
    os.register_at_fork(before=count, after_in_parent=count)
    os.register_at_fork(before=_make_lent_segments_private)


def _make_lent_segments_private() -> None:
    for reference in list(Segment.mapped):
        segment = reference()
        if segment is not None and segment.is_lent:
            segment.make_private()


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
