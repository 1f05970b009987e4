"""A two-way link between two Linux processes: a socket for small things, shared memory for large ones.

Each worker has a channel of its own and no lock is shared, so a killed worker blocks nobody. On a
non-blocking socket `send` never waits, which is why two full directions cannot deadlock.
"""

from __future__ import annotations

import array
import contextlib
import errno
import io
import itertools
import marshal
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import codec
from .arena import MAX_FILES_IN_FLIGHT, MIN_SHARED_BYTES, Arena, Placed
from .codec import Parcel
from .mirror import Mirror

_HEADER = struct.Struct("<QQQ")  # the sizes of the manifest, of the label, and of the body if that follows
_READ_BYTES = 1 << 16
# Plain numbers, since an enum costs a microsecond at each use.
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class _Manifest(NamedTuple):
    """The shared-memory bookkeeping that rides with a message. It travels as a plain tuple, which is quicker."""

    new: list[tuple[int, int]]  # the slots, and their sizes, whose files come with it
    buffers: list[Any]  # a slot and a size for each, or the bytes themselves
    freed: list[int]  # the sender's slots that it has let go of
    returned: list[int]  # the receiver's slots that it may use again
    kept: list[int]  # the receiver's slots that it must forget
    mapped: int  # how many of the receiver's files have arrived since the last message


@dataclass(slots=True)
class _Frame:
    """A message in the outbox, in a record that only its channel changes. Once a byte has gone it has no files."""

    data: memoryview  # what is still to be written
    files: Sequence[io.FileIO]  # which go with its first byte

    def close_files(self) -> None:
        for file in self.files:
            file.close()
        self.files = ()


class Channel:
    """Messages arrive whole and in order. Only `arena.allocate` may be called from two threads at once."""

    def __init__(self, connection: socket.SocketType) -> None:
        self.arena = Arena()
        self.outbox: deque[_Frame] = deque()
        self._mirror = Mirror()
        self._socket = connection
        self._inbox = bytearray()
        room_for_files = socket.CMSG_SPACE(4 * (MAX_FILES_IN_FLIGHT + 1))
        self._read_arguments = [(_READ_BYTES, room_for_files, int(socket.MSG_CMSG_CLOEXEC))]
        # C code puts each received descriptor in one of these, so a Ctrl-C cannot come between and leak it.
        self._received: list[Any] = []
        self._files: deque[io.FileIO] = deque()
        self._mapped = 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def holds_memory(self) -> bool:
        return not (self.arena.is_empty() and self._mirror.is_empty())

    def pack(self, content: object, label: bytes = b"") -> Parcel:
        if content is None:
            return Parcel(label, b"", ())
        buffers: list[Placed] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes < MIN_SHARED_BYTES or raw.readonly:
                return True
            placed = self.arena.place(raw)
            if placed is None:
                return True
            buffers.append(placed)
            return False

        try:
            return Parcel(label, codec.dumps_for_process(content, in_band), buffers)
        except BaseException:
            self.arena.take_back(slot for slot, _ in buffers)
            raise

    def send(self, parcel: Parcel, release: bool = False) -> None:
        """With `release`, both ends then let go of all slots. No message may be on its way here."""
        label = parcel.label
        pickled = parcel.pickled
        buffers = list(map(self.arena.detach, parcel.buffers))
        # A long body would fill the socket and stall its sender until the other side reads.
        if len(label) + len(pickled) >= 2 * MIN_SHARED_BYTES:
            placed = self.arena.place_overflow(label + pickled)
            if placed is not None:
                label = pickled = b""
                buffers.append(placed)
        new, files = self.arena.announce(buffers)
        returned: list[int]
        if release:
            self.arena.free_all()
            returned = []
            kept = self._mirror.keep_all()
        else:
            returned, kept = self._mirror.settle()
        manifest = (new, buffers, self.arena.end_message(), returned, kept, self._mapped)
        self._mapped = 0
        self.outbox.append(_Frame(_encode(manifest, len(parcel.label), label, pickled), files))
        self.flush()

    def flush(self) -> None:
        """Write as much of the outbox as the socket takes."""
        while self.outbox:
            frame = self.outbox[0]
            try:
                # Without the flag a dead peer would kill a program that has put SIGPIPE back to its default.
                sent = self._send_files(frame) if frame.files else self._socket.send(frame.data, _NO_SIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(frame.data)  # The peer is gone, and `read` will say so.
                frame.close_files()
            except OSError:
                if not frame.files:
                    raise
                self._inline_files(frame)
                continue
            if sent < len(frame.data):
                frame.data = frame.data[sent:]
            else:
                self.outbox.popleft()

    def _send_files(self, frame: _Frame) -> int:
        descriptors = array.array("i", [file.fileno() for file in frame.files])
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)
        sent = self._socket.sendmsg([frame.data], [rights], _NO_SIGNAL)
        frame.close_files()
        return sent

    def _inline_files(self, frame: _Frame) -> None:
        """The kernel refused the descriptors, as it does once a user has too many in flight: send the bytes."""
        manifest_size, label_size, _ = _HEADER.unpack_from(frame.data)
        end = _HEADER.size + manifest_size
        manifest = _Manifest(*marshal.loads(frame.data[_HEADER.size : end]))
        files = {slot: file for (slot, _), file in zip(manifest.new, frame.files, strict=True)}
        buffers = []
        for buffer in manifest.buffers:
            if type(buffer) is tuple and buffer[0] in files:
                slot, size = buffer
                buffer = files[slot].readall()[:size]
            buffers.append(buffer)
        frame.data = _encode(tuple(manifest._replace(new=[], buffers=buffers)), label_size, frame.data[end:])
        self.arena.confirm(len(files))
        self.arena.forget(files)
        frame.close_files()

    def read(self) -> None:
        """Take in what the socket has. Raises `EOFError` once the peer is gone."""
        try:
            self._received += itertools.starmap(self._socket.recvmsg, self._read_arguments)
        except BlockingIOError:
            return
        except ConnectionError:
            raise EOFError from None
        data, _, flags, _ = self._received[0]
        self._keep_files()
        if flags & _TRUNCATED:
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
        if len(self._inbox) < _HEADER.size:
            return False
        manifest_size, _, body_size = _HEADER.unpack_from(self._inbox)
        return bool(len(self._inbox) >= _HEADER.size + manifest_size + body_size)

    def take(self) -> Parcel:
        """The oldest message, which `has_message` has vouched for."""
        manifest_size, label_size, body_size = _HEADER.unpack_from(self._inbox)
        start = _HEADER.size + manifest_size
        end = start + body_size
        message = memoryview(self._inbox)
        self._inbox = self._inbox[end:]  # mostly nothing, so this copies less than taking the message out would
        self._mirror.begin_message()
        buffers = self._apply(marshal.loads(message[_HEADER.size : start])) if manifest_size else []
        body = message[start:end]
        if buffers and not body_size:  # It was long, and came in a slot.
            body = memoryview(buffers.pop())
        return Parcel(body[:label_size], body[label_size:], buffers)

    def pop(self) -> Any:
        """The content of the oldest message, for a caller that has no use for labels."""
        return self.take().open()

    def _apply(self, manifest: tuple[Any, ...]) -> list[Any]:
        new, places, freed, returned, kept, mapped = manifest
        for slot, size in new:
            with self._files[0] as file:
                self._mirror.map(slot, size, file)
            self._files.popleft()
            self._mapped += 1
        buffers = [self._mirror.borrow(*each) if type(each) is tuple else bytearray(each) for each in places]
        for slot in freed:
            self._mirror.unmap(slot)
        if mapped:
            self.arena.confirm(mapped)
        if returned:
            self.arena.take_back(returned)
        if kept:
            self.arena.forget(kept)
        return buffers

    def hang_up(self) -> None:
        """Close, and have the peer see it even if another process has inherited this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        """Release everything but the memory behind objects that were received and are still alive."""
        self._socket.close()
        while self._received:
            self._keep_files()
        while self.outbox:
            self.outbox.pop().close_files()
        while self._files:
            self._files.pop().close()
        self.arena.close()
        self._mirror.close()


def _encode(manifest: tuple[Any, ...], label_size: int, body: bytes | memoryview, rest: bytes = b"") -> memoryview:
    """The body may come in two parts, which saves a copy."""
    encoded = marshal.dumps(manifest) if any(manifest) else b""
    header = _HEADER.pack(len(encoded), label_size, len(body) + len(rest))
    return memoryview(b"".join((header, encoded, body, rest)))
