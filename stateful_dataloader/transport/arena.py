"""Reusable slots of shared memory, one for each large buffer in flight.

The sender's `Arena` owns the slots. It writes to one again only after the receiver's `Mirror` has given
it back, which happens when the last array or tensor that views it has died. A slot holds one buffer, so
keeping a batch's labels never pins its images. Nobody waits for a slot: the arena grows, and when it
cannot, the buffer travels through the socket.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .memory import Lease, Segment, create_file

MIN_SHARED_BYTES = 32 * 1024  # smaller buffers are cheaper through the socket
MAX_NEW_SLOTS = 32  # in one message, since each costs a descriptor until it is mapped
_MAX_SLOTS = 1024
_IDLE_MESSAGES = 64  # a slot unused for this long is freed
# Linux allows a process 65,530 mappings. Past these counts the receiver copies, and holds no more slots.
_MAX_LEASES = 512
_MAX_MAPPINGS = 16_384


class Placed(NamedTuple):
    """Where a buffer lies."""

    slot: int
    size: int


@dataclass(slots=True, eq=False)
class _Slot:
    number: int
    segment: Segment
    descriptor: int | None  # open until the receiver has been sent it
    last_used: int = 0
    away: bool = False
    writer: weakref.ref[Lease] | None = None

    def has_writer(self) -> bool:
        return self.writer is not None and self.writer() is not None


class Arena:
    """The sending side."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._at_home: dict[int, _Slot] = {}  # by address
        self._created = 0
        self._unannounced = 0
        self._messages = 0
        self._freed: list[int] = []

    def allocate(self, size: int) -> NDArray[np.uint8] | None:
        """Lend memory that can be sent without a copy, or None if there is none to be had."""
        slot = self._free_slot(size)
        if slot is None:
            return None
        lease = Lease(slot.segment, size)
        slot.writer = weakref.ref(lease)
        return np.asarray(lease)

    def place(self, buffer: memoryview) -> Placed | None:
        """Put a writable buffer in a slot, unless `allocate` already did."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        slot = self._at_home.pop(address, None)
        if slot is None:
            return self._copy(address, buffer.nbytes)
        slot.away = True
        return Placed(slot.number, buffer.nbytes)

    def detach(self, placed: Placed) -> Placed:
        """Send a copy if the sender's own code still holds the memory, and so could change it later."""
        slot = self._slots[placed.slot]
        if not slot.has_writer():
            return placed
        copied = self._copy(slot.segment.address, placed.size, must=True)
        assert copied is not None
        self.take_back(slot.number)
        return copied

    def announce(self, placed: list[Placed]) -> tuple[list[tuple[int, int]], list[int]]:
        """The slots that the receiver has yet to map, with their sizes, and their descriptors."""
        new, descriptors = [], []
        for number, _ in placed:
            slot = self._slots[number]
            if slot.descriptor is not None:
                new.append((number, slot.segment.size))
                descriptors.append(slot.descriptor)
                slot.descriptor = None
                self._unannounced -= 1
        return new, descriptors

    def take_back(self, number: int) -> None:
        slot = self._slots[number]
        slot.away, slot.last_used = False, self._messages
        self._at_home[slot.segment.address] = slot

    def free(self, number: int) -> None:
        slot = self._slots.pop(number)
        self._at_home.pop(slot.segment.address, None)
        if slot.descriptor is None:
            self._freed.append(number)
        else:
            os.close(slot.descriptor)
            self._unannounced -= 1

    def sweep(self) -> list[int]:
        """Count a message, free idle slots, and return those that the receiver should unmap."""
        self._messages += 1
        if self._messages % _IDLE_MESSAGES == 0:
            for slot in list(self._at_home.values()):
                if self._messages - slot.last_used > _IDLE_MESSAGES and not slot.has_writer():
                    self.free(slot.number)
        freed, self._freed = self._freed, []
        return freed

    def close(self) -> None:
        for number in list(self._slots):
            self.free(number)

    def _copy(self, address: int, size: int, must: bool = False) -> Placed | None:
        slot = self._free_slot(size) or (self._create(size) if must else None)
        if slot is None:
            return None
        ctypes.memmove(slot.segment.address, address, size)
        del self._at_home[slot.segment.address]
        slot.away = True
        return Placed(slot.number, size)

    def _free_slot(self, size: int) -> _Slot | None:
        # The newest first: it is warm in the cache, and the surplus goes idle and is freed.
        for slot in reversed(self._at_home.values()):
            if size <= slot.segment.size <= 3 * size and not slot.has_writer():
                slot.last_used = self._messages
                return slot
        if len(self._slots) >= _MAX_SLOTS or self._unannounced >= MAX_NEW_SLOTS:
            return None
        try:
            return self._create(size)
        except OSError:
            return None

    def _create(self, size: int) -> _Slot:
        # Up to an eighth spare, so that batches of varying size share slots.
        step = max(4096, 1 << size.bit_length() - 4)
        size = -(-size // step) * step
        descriptor = create_file(size)
        try:
            slot = _Slot(self._created, Segment(descriptor, size), descriptor, self._messages)
        except OSError:
            os.close(descriptor)
            raise
        self._created += 1
        self._unannounced += 1
        self._slots[slot.number] = self._at_home[slot.segment.address] = slot
        return slot


class _Loan(weakref.ref[Lease]):
    __slots__ = ("forks", "slot")
    forks: int
    slot: int


class Mirror:
    """The receiving side."""

    forks = 0  # of this process so far

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}
        self._loans: dict[int, _Loan] = {}
        # Filled by a C-level callback: Python code run by a finalizer could swallow a Ctrl-C.
        self._ended: deque[Any] = deque()

    def map(self, slot: int, size: int, descriptor: int) -> None:
        self._segments[slot] = Segment(descriptor, size)

    def unmap(self, slot: int) -> None:
        del self._segments[slot]

    def borrow(self, slot: int, size: int) -> NDArray[np.uint8]:
        lease = Lease(self._segments[slot], size)
        loan = self._loans[slot] = _Loan(lease, self._ended.append)
        loan.slot, loan.forks = slot, Mirror.forks
        view: NDArray[np.uint8] = np.asarray(lease)
        if len(self._loans) > _MAX_LEASES or len(Segment.mapped) > _MAX_MAPPINGS:
            return view.copy()
        return view

    def settle(self) -> tuple[list[int], list[int]]:
        """The slots to give back, and those to free because a forked child may still read them."""
        returned: list[int] = []
        retired: list[int] = []
        while self._ended:
            loan = self._ended.popleft()
            del self._loans[loan.slot]
            (returned if loan.forks == Mirror.forks else retired).append(loan.slot)
        return returned, retired

    def close(self) -> None:
        self._segments.clear()
        self._loans.clear()
