"""The receiver's side of an arena, whose invariant is in `arena`."""

from __future__ import annotations

import io
import weakref
from collections import deque

from .memory import Lease, Segment

# A buffer that is still in use after this many messages is being kept. A loop holds two at the most, and three
# behind a wrapper that reads ahead.
_PASSING_MESSAGES = 3
_MAX_OVERDUE_BYTES = 4 << 20  # of kept buffers that may still be returned
# Linux allows a process 65,530 mappings, and a slot takes two. Past these counts the receiver copies.
_MAX_LEASES = 512
_MAX_SEGMENTS = 8192

_Loan = tuple[int, int, int]  # the slot, the message that it came with, and its bytes


class Mirror:
    """Returns a slot only after its lease has ended, and only if the process has not forked meanwhile.

    It *keeps* any other: the sender forgets it, and its memory goes the moment that its last user does.
    """

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}
        self._loans: dict[weakref.ref[Lease], _Loan] = {}  # the oldest first
        self._ended: deque[weakref.ref[Lease]] = deque()
        self._kept: set[weakref.ref[Segment]] = set()
        self._lent_bytes = 0
        self._messages = 0

    def is_empty(self) -> bool:
        return not self._segments

    def map(self, slot: int, size: int, file: io.FileIO) -> None:
        self._segments[slot] = Segment(file, size, private_after_fork=True)

    def unmap(self, slot: int) -> None:
        """The sender has let go of it. Whatever views it stays valid."""
        self._segments.pop(slot, None)

    def begin_message(self) -> None:
        self._messages += 1

    def borrow(self, slot: int, size: int) -> memoryview | bytearray:
        segment = self._segments[slot]
        memory = segment.lend(size, self._ended.append)
        assert segment.lease is not None
        self._loans[segment.lease] = slot, self._messages, size
        self._lent_bytes += size
        if len(self._loans) + len(self._kept) > _MAX_LEASES or len(Segment.mapped) > _MAX_SEGMENTS:
            return bytearray(memory)
        return memory

    def settle(self) -> tuple[list[int], list[int]]:
        """The slots to return, and those that are kept."""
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
            if self._messages - message < _PASSING_MESSAGES:
                break
            del self._loans[lease]
            self._lent_bytes -= size
            kept.append(self._keep(slot))
        return returned, kept

    def keep_all(self) -> list[int]:
        """Have done with every slot. No message that names one may be on its way here."""
        self._loans.clear()
        self._lent_bytes = 0
        return [self._keep(slot) for slot in list(self._segments)]

    def close(self) -> None:
        self._segments.clear()
        self._loans.clear()
        self._lent_bytes = 0

    def _keep(self, slot: int) -> int:
        segment = self._segments.pop(slot, None)
        if segment is not None:
            self._kept.add(weakref.ref(segment, self._kept.discard))
        return slot
