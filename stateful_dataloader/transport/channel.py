"""A two-way link between two processes: a socket for small things, shared memory for large ones.

Each worker has a channel of its own and no lock is shared, so a killed worker blocks nobody. On a
non-blocking socket `send` never waits, which is why two full directions cannot deadlock.
"""

from __future__ import annotations

import array
import errno
import io
import itertools
import marshal
import os
import pickle
import socket
import struct
from collections import deque
from typing import Any, NamedTuple

from . import codec
from .arena import MAX_NEW_SLOTS, MIN_SHARED_BYTES, Arena, Mirror, Placed

_HEADER = struct.Struct("<QQ")  # the sizes of the manifest and of the pickle
_READ_BYTES = 1 << 16
_MAX_DESCRIPTORS = 2 * MAX_NEW_SLOTS + 1  # each buffer may be detached, and the pickle may need a slot


class Parcel(NamedTuple):
    """A pickled message. It holds no reference to the original."""

    pickled: bytes
    buffers: list[Placed]


class _Manifest(NamedTuple):
    """The shared-memory bookkeeping that rides with a message."""

    new: list[tuple[int, int]]
    buffers: list[tuple[int, int]]
    freed: list[int]
    returned: list[int]
    retired: list[int]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.arena = Arena()
        self._mirror = Mirror()
        self._socket = connection
        self._inbox = bytearray()
        self._read_sizes = [(_READ_BYTES, socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS))]
        # C code puts each received descriptor in one of these, so a Ctrl-C cannot come between and leak it.
        self._received: list[Any] = []
        self._files: deque[io.FileIO] = deque()
        self.outbox: deque[tuple[memoryview, list[int]]] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def pack(self, message: object) -> Parcel:
        buffers: list[Placed] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            placed = raw.nbytes >= MIN_SHARED_BYTES and not raw.readonly and self.arena.place(raw)
            if placed:
                buffers.append(placed)
            return not placed

        try:
            return Parcel(codec.dumps(message, in_band), buffers)
        except BaseException:
            for placed in buffers:
                self.arena.take_back(placed.slot)
            raise

    def send(self, parcel: Parcel) -> None:
        pickled, buffers = parcel.pickled, [self.arena.detach(placed) for placed in parcel.buffers]
        # A long pickle would fill the socket and stall its sender until the other side reads.
        if len(pickled) >= 2 * MIN_SHARED_BYTES:
            placed = self.arena.place(memoryview(bytearray(pickled)))
            if placed:
                pickled, buffers = b"", [*buffers, placed]
        new, descriptors = self.arena.announce(buffers)
        manifest = (new, list(map(tuple, buffers)), self.arena.sweep(), *self._mirror.settle())
        encoded = marshal.dumps(manifest) if any(manifest) else b""
        frame = b"".join((_HEADER.pack(len(encoded), len(pickled)), encoded, pickled))
        self.outbox.append((memoryview(frame), descriptors))
        self.flush()

    def flush(self) -> None:
        """Write as much of the outbox as the socket takes."""
        while self.outbox:
            data, descriptors = self.outbox[0]
            try:
                if descriptors:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
                    sent = self._socket.sendmsg([data], [rights])
                else:
                    sent = self._socket.send(data)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(data)  # The peer is gone, and `read` will say so.
            if sent < len(data):
                self.outbox[0] = (data[sent:], [])
            else:
                self.outbox.popleft()
            for descriptor in descriptors:
                os.close(descriptor)

    def read(self) -> None:
        """Take in what the socket has. Raises `EOFError` once the peer is gone."""
        try:
            self._received += itertools.starmap(self._socket.recvmsg, self._read_sizes)
        except BlockingIOError:
            return
        except ConnectionError:
            raise EOFError from None
        data, _, flags, _ = self._received[0]
        self._keep_files()
        if flags and flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "too many open files to receive a batch; raise `ulimit -n`")
        if not data:
            raise EOFError
        self._inbox += data

    def _keep_files(self) -> None:
        ancillary = self._received[0][1]
        if ancillary:
            self._files += map(io.FileIO, array.array("i", b"".join(rights for _, _, rights in ancillary)))
        del self._received[0]

    def has_message(self) -> bool:
        inbox = self._inbox
        return len(inbox) >= _HEADER.size and len(inbox) >= _HEADER.size + sum(_HEADER.unpack_from(inbox))

    def pop(self) -> Any:
        """Decode the oldest message, which `has_message` has vouched for."""
        manifest_size, pickle_size = _HEADER.unpack_from(self._inbox)
        start = _HEADER.size + manifest_size
        manifest, pickled = self._inbox[_HEADER.size : start], self._inbox[start : start + pickle_size]
        del self._inbox[: start + pickle_size]
        buffers = self._apply(_Manifest(*marshal.loads(manifest))) if manifest else []
        return pickle.loads(pickled or buffers.pop(), buffers=buffers)

    def _apply(self, manifest: _Manifest) -> list[Any]:
        for slot, size in manifest.new:
            with self._files[0] as file:
                self._mirror.map(slot, size, file.fileno())
            self._files.popleft()
        for slot in manifest.freed:
            self._mirror.unmap(slot)
        for slot in manifest.returned:
            self.arena.take_back(slot)
        for slot in manifest.retired:
            self.arena.free(slot)
        return [self._mirror.borrow(slot, size) for slot, size in manifest.buffers]

    def close(self) -> None:
        """Release everything but the memory behind objects that were received and are still alive."""
        self._socket.close()
        while self._received:
            self._keep_files()
        while self.outbox:
            self._files += map(io.FileIO, self.outbox.pop()[1])
        while self._files:
            self._files.pop().close()
        self.arena.close()
        self._mirror.close()
