"""The sender's reusable slots of shared memory, one for each large buffer in flight.

The invariant: **a slot is written, or its pages are discarded, only while nothing else can read it.**

| a slot is | who can reach it                | until                                                      |
|-----------|---------------------------------|------------------------------------------------------------|
| idle      | nobody                          | it is lent, filled or freed                                |
| lent      | the code that called `allocate` | its lease ends; if it is sent before that, a copy goes     |
| away      | the receiver                    | the receiver's `Mirror` returns it, or says it will keep it |

Three rules uphold it:

- Every array and tensor over a slot keeps its lease alive, also if torch swaps its storage (`tensors.wrap`).
- A slot that was lent or borrowed at a fork is never used again, since the child may still read it.
- Any thread may allocate, under the lock. A forked child may not: its copy of the arena is closed.

A slot holds one buffer, so keeping a batch's labels never pins its images. Nobody waits for a slot: when there
is none to be had, the buffer travels inside its message.
"""

from __future__ import annotations

import ctypes
import io
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .memory import Segment, create_file

MIN_SHARED_BYTES = 32 * 1024  # smaller buffers are cheaper through the socket
MAX_FILES_IN_FLIGHT = 64
_MAX_SLOTS = 1024
_FREE_BYTES = 4 << 20  # an arena this small is within its budget
_SLACK = 4 / 3  # its size, at most, over what it has lately needed at once
_LATELY = 16  # messages; a need is remembered for up to twice as many
_STALE = 64  # messages, after which an unused slot is freed even in a small arena

Placed = tuple[int, int]  # where a buffer lies: its slot's number, and its size


@dataclass(slots=True, eq=False)
class _Slot:
    """A record that only its arena sees and writes. It holds one buffer at a time."""

    number: int
    segment: Segment
    file: io.FileIO | None  # open until it is announced to the receiver
    used: int = 0  # bytes
    last_message: int = 0  # at which it was lent or came home


class Arena:
    """Each slot is in `_home` or in `_away`. Idle slots are freed once the arena outgrows its recent need."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._home: dict[int, _Slot] = {}  # by address, the longest unused first
        self._away: dict[int, _Slot] = {}  # by number
        self._freed: list[int] = []  # which the receiver has yet to hear of
        self._created = 0
        self._messages = 0
        self._total_bytes = 0
        self._away_bytes = 0
        self._need = 0
        self._earlier_need = 0
        # Linux counts a user's descriptors in flight against each sender's limit, so leave most of it to others.
        self._max_files = min(MAX_FILES_IN_FLIGHT, max(4, os.sysconf("SC_OPEN_MAX") // 128))
        self._files_in_flight = 0
        self._files_at_home = 0

    def is_empty(self) -> bool:
        return not self._total_bytes

    def allocate(self, size: int) -> memoryview | None:
        """Lend memory that can be sent without a copy, or None if there is none to be had."""
        # Never waits, because a finalizer or a signal handler may call this inside another method.
        if self._closed or not self._lock.acquire(blocking=False):
            return None
        try:
            slot = self._find(size, may_be_new=True)
            if slot is None and self._files_at_home < self._max_files:
                slot = self._create(size)
            if slot is None:
                return None
            slot.used = size
            slot.last_message = self._messages
            return slot.segment.lend(size)
        finally:
            self._lock.release()

    def place(self, buffer: memoryview) -> Placed | None:
        """Put a writable buffer in a slot, unless `allocate` already did."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        size = buffer.nbytes
        with self._lock:
            may_be_new = self._files_in_flight < self._max_files
            slot = self._home.get(address)
            if slot is not None and 2 * size >= slot.used and (may_be_new or slot.file is None):
                return self._send_away(slot, size)
            return self._copy(address, size, may_be_new)

    def place_overflow(self, data: bytes) -> Placed | None:
        """Put a message's own bytes in a slot. That may take one descriptor more than `place` would."""
        with self._lock:
            return self._copy(np.frombuffer(data, np.uint8).ctypes.data, len(data), may_be_new=True)

    def detach(self, placed: Placed) -> Placed | bytes:
        """Send a copy if the sender's own code can still reach the memory, and so could change it later."""
        number, size = placed
        segment = self._away[number].segment
        if not segment.is_reachable:
            segment.forget_lease()
            return placed
        with self._lock:
            copied = self._copy(segment.address, size, self._files_in_flight < self._max_files)
        detached = copied or (ctypes.c_char * size).from_address(segment.address).raw
        self.take_back([number])
        return detached

    def announce(self, buffers: Iterable[Placed | bytes]) -> tuple[list[tuple[int, int]], list[io.FileIO]]:
        """Of these buffers' slots, those that the receiver has yet to map: their numbers and sizes, and their files."""
        new = []
        files = []
        for buffer in buffers:
            if type(buffer) is not tuple:
                continue
            slot = self._away[buffer[0]]
            if slot.file is not None:
                new.append((slot.number, slot.segment.size))
                files.append(slot.file)
                slot.file = None
        return new, files

    def confirm(self, files: int) -> None:
        """So many announced files are not in flight any more."""
        self._files_in_flight -= files

    def take_back(self, numbers: Iterable[int]) -> None:
        with self._lock:
            for number in numbers:
                slot = self._away.pop(number, None)
                if slot is not None:
                    self._away_bytes -= slot.used
                    slot.last_message = self._messages
                    self._home[slot.segment.address] = slot
                    if slot.file is not None:
                        self._files_in_flight -= 1
                        self._files_at_home += 1

    def forget(self, numbers: Iterable[int]) -> None:
        """Let go of slots that the receiver will not return, and leave their contents alone."""
        with self._lock:
            self._forget(set(numbers))

    def end_message(self) -> list[int]:
        """Count a message, and return the slots that the receiver should unmap."""
        if not (self._total_bytes or self._freed):
            return []
        with self._lock:
            self._messages += 1
            if self._messages % _LATELY == 0:
                self._earlier_need = self._need
                self._need = 0
                self._free_unused(since=self._messages - _STALE)
            if self._away_bytes > self._need:
                self._need = self._away_bytes
            if self._total_bytes > _FREE_BYTES:
                self._trim(0)
            freed = self._freed
            self._freed = []
        return freed

    def free_idle(self) -> None:
        with self._lock:
            self._free_unused(since=self._messages + 1)

    def free_all(self) -> None:
        """Let go of every announced slot too. What the receiver has, or is about to get, is then its own."""
        self.free_idle()
        with self._lock:
            self._freed += self._away
            self._forget(set(self._away))

    def close(self) -> None:
        """Safe in a forked child: it takes no lock and leaves the memory's contents alone."""
        self._closed = True
        slots = [*self._home.values(), *self._away.values()]
        self._home = {}
        self._away = {}
        for slot in slots:
            if slot.file is not None:
                slot.file.close()

    def _copy(self, address: int, size: int, may_be_new: bool) -> Placed | None:
        slot = self._find(size, may_be_new)
        if slot is None and may_be_new:
            slot = self._create(size)
        if slot is None:
            return None
        slot.segment.forget_lease()
        ctypes.memmove(slot.segment.address, address, size)
        return self._send_away(slot, size)

    def _send_away(self, slot: _Slot, size: int) -> Placed:
        del self._home[slot.segment.address]
        self._away[slot.number] = slot
        slot.used = size
        self._away_bytes += size
        if slot.file is not None:
            self._files_at_home -= 1
            self._files_in_flight += 1
        return slot.number, size

    def _find(self, size: int, may_be_new: bool) -> _Slot | None:
        """The idle slot that fits best. A kept batch pins its whole slot, so it must fill half."""
        best = None
        limit = 2 * size
        # The newest first: it is warm in the cache, and the surplus goes idle and is freed.
        for slot in reversed(self._home.values()):
            segment = slot.segment
            if size <= segment.size <= limit and not segment.is_reachable and (may_be_new or slot.file is None):
                best = slot
                limit = segment.size - 1
                if limit <= size * 9 // 8:
                    break
        return best

    def _create(self, size: int) -> _Slot | None:
        self._trim(size)
        if len(self._home) + len(self._away) >= _MAX_SLOTS:
            return None
        # Up to an eighth spare, so that batches of varying size share slots.
        step = max(4096, 1 << (size.bit_length() - 4))
        size = -(-size // step) * step
        try:
            file = create_file(size)
        except OSError:
            return None
        try:
            slot = _Slot(self._created, Segment(file, size), file)
        except OSError:
            file.close()
            return None
        self._created += 1
        self._files_at_home += 1
        self._total_bytes += size
        self._home[slot.segment.address] = slot
        return slot

    def _trim(self, coming: int) -> None:
        """Free idle slots, the longest unused first, until `coming` more bytes fit the budget."""
        if self._total_bytes + coming <= self._budget():
            return
        lent = sum(slot.used for slot in self._home.values() if slot.segment.is_lent)
        self._need = max(self._need, self._away_bytes + lent + coming)
        for slot in list(self._home.values()):
            if self._total_bytes + coming > self._budget() and not slot.segment.is_lent:
                self._free(slot)

    def _budget(self) -> float:
        return max(_FREE_BYTES, _SLACK * self._need, _SLACK * self._earlier_need)

    def _free_unused(self, since: int) -> None:
        for slot in list(self._home.values()):
            if slot.last_message < since and not slot.segment.is_lent:
                self._free(slot)

    def _free(self, slot: _Slot) -> None:
        del self._home[slot.segment.address]
        self._total_bytes -= slot.segment.size
        if not slot.segment.is_reachable:
            slot.segment.discard()  # The receiver may not read its next message for a long time.
        if slot.file is None:
            self._freed.append(slot.number)
        else:
            slot.file.close()
            self._files_at_home -= 1

    def _forget(self, numbers: set[int]) -> None:
        for slot in [*self._away.values(), *self._home.values()]:
            if slot.number in numbers:
                self._total_bytes -= slot.segment.size
                self._home.pop(slot.segment.address, None)
                if self._away.pop(slot.number, None) is not None:
                    self._away_bytes -= slot.used
