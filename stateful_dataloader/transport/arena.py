"""Reusable *slots* of shared memory, which carry large buffers from one process to another.

The sender's `Arena` owns the slots, and the receiver's `Mirror` maps them. A batch of images makes this round trip:

1. `default_collate` stacks the images into a slot that it got from `Arena.allocate`.
2. `Arena.place` marks the slot as away, and the message carries only its number and the size.
3. `Mirror.borrow` gives the receiver a view of the same memory, and the tensor is rebuilt over that.
4. The training loop drops the tensor. `Mirror.settle` sees that, and the next message back returns the slot.

The invariant is that **a slot is written, or its pages are discarded, only while nothing else can read it.** Every view
of a slot holds the slot's `Lease` (see `memory.py`), so once the lease is garbage collected, no view is left.

| A slot is | Who can reach it                | Until                                                       |
|-----------|---------------------------------|-------------------------------------------------------------|
| idle      | nobody                          | it is lent, filled or freed                                 |
| lent      | the code that called `allocate` | its lease ends; if it is sent before that, a copy goes      |
| away      | the receiver                    | the receiver's `Mirror` returns it, or says it will keep it |

Three rules uphold the invariant:

- Every array and tensor over a slot keeps the lease alive, even if torch swaps its storage (`tensors.wrap`).
- A slot that was lent or borrowed when the process forked is never used again, since the child may still read it.
- Any thread may allocate, under the lock. A forked child may not: its copy of the arena is closed.

A slot holds one buffer, so keeping a batch's labels does not keep its images. Nobody waits for a slot: when none is
available, the buffer travels inside its message.
"""

from __future__ import annotations

import ctypes
import io
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .memory import Lease, Segment, create_file

MIN_SHARED_BYTES = 32 * 1024  # smaller buffers are cheaper to send through the socket
MAX_FILES_IN_FLIGHT = 64  # the most descriptors of new slots that may be on their way to the receiver

# An arena's *need* is the most bytes that it has recently had in use at once. It frees idle slots (blocks of shared
# memory) once their total size is over a *budget*, which is a little more than the need.
_MAX_SLOTS = 1024
_MIN_BUDGET_BYTES = 4 << 20  # the smallest budget
_SLACK = 4 / 3  # the budget for all slots, as a multiple of the recent peak of bytes in use (the need)
_NEED_WINDOW = 16  # the need is measured over windows of this many messages, and the last two windows count
_STALE_MESSAGES = 64  # a slot that was not used for this many messages is freed, even within the budget

# If a received buffer is still in use this many messages later, assume that the user has stored its batch. A training
# loop holds two batches at most, or three behind a wrapper that reads ahead.
_KEPT_AFTER_MESSAGES = 3
# Once more bytes than this of received buffers are in use, the sender is told to forget those that the user has stored.
_MAX_OVERDUE_BYTES = 4 << 20
# Linux allows a process 65,530 mappings, and each slot takes two. Past these counts, the receiver copies buffers out.
_MAX_LEASES = 512  # slots in use, of those received from one sender
_MAX_SEGMENTS = 8192  # slots mapped, for the whole process

Placed = tuple[int, int]  # where a buffer lies: the number of its slot, and the buffer's size in bytes
_Loan = tuple[int, int, int]  # a received buffer in use: (slot number, number of the message that brought it, size)


@dataclass(slots=True, eq=False)
class _Slot:
    """One block of shared memory, which holds one buffer at a time. Only its `Arena` reads and writes this record."""

    number: int
    segment: Segment
    file: io.FileIO | None  # the memory's file, until `announce` takes it to be sent to the receiver; then None
    used: int = 0  # the size of the buffer in it, in bytes
    last_message: int = 0  # the arena's count of messages when the slot was last allocated or taken back


class Arena:
    """The sender's blocks of shared memory, or *slots*. It creates them on demand, and frees those it no longer needs.

    A slot is *lent* while code in this process views it, *away* while the receiver has it, and otherwise *idle*. It is
    *new* until its descriptor has been sent to the receiver. `may_be_new` says whether one more descriptor may be sent.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._home: dict[int, _Slot] = {}  # slots that the receiver isn't using, by address, least recently used first
        self._away: dict[int, _Slot] = {}  # slots that the receiver has, by number
        self._freed: list[int] = []  # freed slots that the receiver has not yet been told to unmap
        self._created = 0
        self._messages = 0
        self._total_bytes = 0
        self._away_bytes = 0
        self._need = 0
        self._earlier_need = 0  # `_need`, the peak of bytes in use, for the previous `_NEED_WINDOW` messages
        # Linux refuses to send a descriptor once all of the user's processes together have more in transit than the
        # sender's limit on open files. So use only a small share of that limit.
        self._max_files = min(MAX_FILES_IN_FLIGHT, max(4, os.sysconf("SC_OPEN_MAX") // 128))
        self._files_in_flight = 0  # slots that are going to the receiver for the first time, until it has mapped them
        self._files_at_home = 0  # slots that have never been sent, each of which holds an open descriptor

    def is_empty(self) -> bool:
        return not self._total_bytes

    def allocate(self, size: int) -> memoryview | None:
        """Return `size` bytes of shared memory, which can later be sent without a copy, or None if none can be had."""
        # Never wait for the lock: a finalizer or a signal handler may call this while this thread holds it.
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
        """Put a writable buffer in a slot of shared memory, and return (slot number, size), or None if none is free.

        The buffer is copied, unless it came from `allocate`.
        """
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        size = buffer.nbytes
        with self._lock:
            may_be_new = self._files_in_flight < self._max_files
            slot = self._home.get(address)
            # A small slice of an allocated buffer is copied instead, or the receiver would hold on to the whole slot.
            if slot is not None and 2 * size >= slot.used and (may_be_new or slot.file is None):
                return self._send_away(slot, size)
            return self._copy(address, size, may_be_new)

    def place_body(self, data: bytes) -> Placed | None:
        """Like `place`, for a long message's pickle. It may use a new slot even if many descriptors are in transit."""
        with self._lock:
            return self._copy(np.frombuffer(data, np.uint8).ctypes.data, len(data), may_be_new=True)

    def copy_if_reachable(self, placed: Placed) -> Placed | bytes:
        """Return what to send for a buffer that `place` has put in a slot: that slot, or a copy of the buffer.

        It is copied if this process still has a view of the slot, since a dataset that kept the view could change the
        batch after delivery. The copy is in another slot, or is `bytes` if no slot is available.
        """
        number, size = placed
        segment = self._away[number].segment
        if not segment.is_reachable:
            segment.forget_lease()
            return placed
        with self._lock:
            copied = self._copy(segment.address, size, self._files_in_flight < self._max_files)
        result = copied or (ctypes.c_char * size).from_address(segment.address).raw
        self.take_back([number])
        return result

    def announce(self, buffers: Iterable[Placed | bytes]) -> tuple[list[tuple[int, int]], list[io.FileIO]]:
        """Return the buffers' slots that the receiver has never had, as (number, size), and their files to send."""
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

    def confirm_files(self, files: int) -> None:
        """Note that this many descriptors from `announce` are no longer in flight, so that more may be sent."""
        self._files_in_flight -= files

    def take_back(self, numbers: Iterable[int]) -> None:
        """Make these slots available again, because the receiver has returned them or they were not sent."""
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
        """Drop slots that the receiver will never return, without touching their contents."""
        with self._lock:
            self._forget(set(numbers))

    def end_message(self) -> list[int]:
        """Count a sent message and free any surplus slots. Return the slots that the receiver should unmap."""
        if not (self._total_bytes or self._freed):
            return []
        with self._lock:
            self._messages += 1
            if self._messages % _NEED_WINDOW == 0:
                self._earlier_need = self._need
                self._need = 0
                self._free_unused(since=self._messages - _STALE_MESSAGES)
            if self._away_bytes > self._need:
                self._need = self._away_bytes
            if self._total_bytes > _MIN_BUDGET_BYTES:
                self._trim(0)
            freed = self._freed
            self._freed = []
        return freed

    def free_idle(self) -> None:
        with self._lock:
            self._free_unused(since=self._messages + 1)

    def free_all(self) -> None:
        """Free the unused slots, and forget those that the receiver has. Its tensors over those stay valid."""
        self.free_idle()
        with self._lock:
            self._freed += self._away
            self._forget(set(self._away))

    def close(self) -> None:
        """Drop all slots. This is safe in a forked child, since it takes no lock and does not touch their contents."""
        self._closed = True
        slots = [*self._home.values(), *self._away.values()]
        self._home = {}
        self._away = {}
        for slot in slots:
            if slot.file is not None:
                slot.file.close()

    def _copy(self, address: int, size: int, may_be_new: bool) -> Placed | None:
        """Copy `size` bytes from `address` into a slot and mark it as the receiver's. Return None if none is free."""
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
        """Return the idle slot that fits `size` best, if there is one.

        The buffer must fill at least half of it, because a batch that the user keeps holds on to the whole slot.
        """
        best = None
        limit = 2 * size
        # Try the most recently used first: it is warm in the cache, and surplus slots stay unused until they are freed.
        for slot in reversed(self._home.values()):
            segment = slot.segment
            if size <= segment.size <= limit and not segment.is_reachable and (may_be_new or slot.file is None):
                best = slot
                limit = segment.size - 1
                if limit <= size * 9 // 8:  # Close enough: a new slot could also be an eighth too large.
                    break
        return best

    def _create(self, size: int) -> _Slot | None:
        """Create a slot for `size` bytes. Return None if there are too many slots, or the system refuses."""
        self._trim(size)
        if len(self._home) + len(self._away) >= _MAX_SLOTS:
            return None
        # Round up by at most an eighth, so that batches of slightly different sizes can share slots.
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
        """Free idle slots, least recently used first, until `coming` more bytes fit in the budget.

        The budget is a little more than the most bytes that were recently in use at once.
        """
        if self._total_bytes + coming <= self._budget():
            return
        lent = sum(slot.used for slot in self._home.values() if slot.segment.is_lent)
        self._need = max(self._need, self._away_bytes + lent + coming)
        for slot in list(self._home.values()):
            if self._total_bytes + coming > self._budget() and not slot.segment.is_lent:
                self._free(slot)

    def _budget(self) -> float:
        return max(_MIN_BUDGET_BYTES, _SLACK * self._need, _SLACK * self._earlier_need)

    def _free_unused(self, since: int) -> None:
        """Free the idle slots that were last used before message number `since`."""
        for slot in list(self._home.values()):
            if slot.last_message < since and not slot.segment.is_lent:
                self._free(slot)

    def _free(self, slot: _Slot) -> None:
        del self._home[slot.segment.address]
        self._total_bytes -= slot.segment.size
        if not slot.segment.is_reachable:
            slot.segment.discard()  # Free the pages now, since the receiver may not unmap them for a long time.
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


class Mirror:
    """The receiver's side of an `Arena`: it maps the sender's slots, and tracks which of them are still in use.

    A slot (a block of shared memory) is *returned* to the sender once no tensor or array views it, which shows by its
    `Lease` being garbage collected. If the process forked meanwhile, or the user holds on to the batch, the slot is
    *kept* instead: the sender forgets it, and its memory is freed with its last view.
    """

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}  # the mapped slots, by number
        self._loans: dict[weakref.ref[Lease], _Loan] = {}  # the received buffers that are in use, oldest first
        # The keys in `_loans` of buffers that no tensor or array views any more. `settle` returns them to the sender.
        self._ended: deque[weakref.ref[Lease]] = deque()
        # Blocks of shared memory that the sender will not get back, as when the user stores a batch in a list. Each
        # stays mapped until its tensors are dropped, so it still counts towards `_MAX_LEASES`.
        self._kept: set[weakref.ref[Segment]] = set()
        self._lent_bytes = 0
        self._messages = 0

    def is_empty(self) -> bool:
        return not self._segments

    def map(self, slot: int, size: int, file: io.FileIO) -> None:
        self._segments[slot] = Segment(file, size, private_after_fork=True)

    def unmap(self, slot: int) -> None:
        """Drop a slot that the sender has freed or forgotten. Any tensor that views the slot stays valid."""
        self._segments.pop(slot, None)

    def begin_message(self) -> None:
        self._messages += 1

    def borrow(self, slot: int, size: int) -> memoryview | bytearray:
        """Return a view of a received buffer, or a copy if so many are in use that memory mappings could run out."""
        segment = self._segments[slot]
        memory = segment.lend(size, self._ended.append)
        assert segment.lease is not None
        self._loans[segment.lease] = slot, self._messages, size
        self._lent_bytes += size
        if len(self._loans) + len(self._kept) > _MAX_LEASES or len(Segment.mapped) > _MAX_SEGMENTS:
            return bytearray(memory)
        return memory

    def settle(self) -> tuple[list[int], list[int]]:
        """Return two lists of slots to report to the sender: those that it may reuse, and those that it must forget."""
        returned: list[int] = []
        kept: list[int] = []
        while self._ended:
            loan = self._loans.pop(self._ended.popleft(), None)
            if loan is None:
                continue
            slot, _, size = loan
            self._lent_bytes -= size
            segment = self._segments.get(slot)
            if segment is not None and segment.is_reachable:
                kept.append(self._keep(slot))
            else:
                returned.append(slot)
        while self._lent_bytes > _MAX_OVERDUE_BYTES:
            lease, (slot, message, size) = next(iter(self._loans.items()))
            if self._messages - message < _KEPT_AFTER_MESSAGES:
                break
            del self._loans[lease]
            self._lent_bytes -= size
            kept.append(self._keep(slot))
        return returned, kept

    def keep_all(self) -> list[int]:
        """Stop tracking every slot, and return their numbers. Call it only if no message with a slot is in transit."""
        self._loans.clear()
        self._lent_bytes = 0
        return [self._keep(slot) for slot in list(self._segments)]

    def close(self) -> None:
        self._segments.clear()
        self._loans.clear()
        self._lent_bytes = 0

    def _keep(self, slot: int) -> int:
        """Stop tracking a slot for reuse, and return its number. Its memory is freed with the last tensor over it."""
        segment = self._segments.pop(slot, None)
        if segment is not None:
            self._kept.add(weakref.ref(segment, self._kept.discard))
        return slot
