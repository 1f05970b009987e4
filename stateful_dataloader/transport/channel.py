"""A two-way link between two Linux processes: a socket for small things, and shared memory for large ones.

    worker.send(worker.pack({"image": image}))  # the image goes in shared memory, and the rest through the socket
    while not trainer.has_message():
        trainer.read()
    batch = trainer.take().open()

On the socket, a message is a header, a `_Manifest` of shared-memory bookkeeping, and a *body*: the label and then the
pickle. `arena.py` explains the slots of shared memory.

Each worker has its own channel, and no lock is shared, so a killed worker cannot block the others. On a non-blocking
socket `send` never waits, so the two ends cannot deadlock when both directions are full.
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
from .arena import MAX_FILES_IN_FLIGHT, MIN_SHARED_BYTES, Arena, Mirror, Placed
from .codec import Parcel

# Three sizes: of a message's `_Manifest`, of its label (the loader's own fields, such as the worker's number), and of
# its body (the label, and then the pickle of the user's objects). The last is 0 if the body travels in shared memory.
_HEADER = struct.Struct("<QQQ")
_READ_BYTES = 1 << 16
# Plain ints, because the enum members cost a microsecond at each use.
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class Channel:
    """One end of a two-way link between two processes. Messages arrive whole and in order.

    It is not thread-safe, except that any thread may call `arena.allocate`.
    """

    def __init__(self, connection: socket.SocketType) -> None:
        self.arena = Arena()
        self.outbox: deque[_Frame] = deque()  # messages that the socket has not yet fully accepted
        self._mirror = Mirror()
        self._socket = connection
        self._inbox = bytearray()
        room_for_files = socket.CMSG_SPACE(4 * (MAX_FILES_IN_FLIGHT + 1))
        self._read_arguments = [(_READ_BYTES, room_for_files, int(socket.MSG_CMSG_CLOEXEC))]
        # Results of `recvmsg` whose descriptors are not yet wrapped in file objects. `read` appends them through
        # `starmap`, so no Python code runs between receiving and storing, where Ctrl-C could leak a descriptor.
        self._received: list[Any] = []
        self._files: deque[io.FileIO] = deque()  # received shared-memory files, until `take` maps them
        self._mapped = 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def holds_memory(self) -> bool:
        return not (self.arena.is_empty() and self._mirror.is_empty())

    def pack(self, content: object, label: bytes = b"") -> Parcel:
        """Pickle `content` for `send`, and place its large buffers in shared memory."""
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
        """Queue a packed message, and write as much as the socket accepts. `flush` writes the rest.

        With `release`, both ends then free the shared memory that they keep for reuse. Pass it only when no message is
        on its way to this end, since such a message could refer to memory that has been unmapped.
        """
        label = parcel.label
        pickled = parcel.pickled
        buffers = list(map(self.arena.copy_if_reachable, parcel.buffers))
        # A long pickle goes in shared memory too, or it would fill the socket and stall its sender until it is read.
        if len(label) + len(pickled) >= 2 * MIN_SHARED_BYTES:
            placed = self.arena.place_body(label + pickled)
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
        """Write as much of the queued messages as the socket accepts."""
        while self.outbox:
            frame = self.outbox[0]
            try:
                # Without `_NO_SIGNAL`, a dead peer would kill a script that has reset SIGPIPE to its default.
                sent = self._send_files(frame) if frame.files else self._socket.send(frame.data, _NO_SIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(frame.data)  # The peer is gone, so drop the message. `read` will raise `EOFError`.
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
        """Rewrite an unsent message to carry the contents of its shared-memory files, and not their descriptors.

        This is for when the kernel refuses the descriptors, as it does once a user has too many in flight.
        """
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
        self.arena.confirm_files(len(files))
        self.arena.forget(files)
        frame.close_files()

    def read(self) -> None:
        """Read once from the socket into the inbox. Raises `EOFError` once the peer is gone."""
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
        """Wrap the descriptors of the oldest `recvmsg` result in file objects, which can then close them."""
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
        """Remove and return the oldest message. Call this only if `has_message` is true."""
        manifest_size, label_size, body_size = _HEADER.unpack_from(self._inbox)
        start = _HEADER.size + manifest_size
        end = start + body_size
        message = memoryview(self._inbox)
        self._inbox = self._inbox[end:]  # Copy what follows the message, which is usually empty, and not the message.
        self._mirror.begin_message()
        buffers = self._apply(marshal.loads(message[_HEADER.size : start])) if manifest_size else []
        body = message[start:end]
        if buffers and not body_size:  # The pickle was long, so it came in shared memory, as the last buffer.
            body = memoryview(buffers.pop())
        return Parcel(body[:label_size], body[label_size:], buffers)

    def _apply(self, manifest: tuple[Any, ...]) -> list[Any]:
        """Map, unmap and reclaim shared memory as a received `_Manifest` says, and return the message's buffers."""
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
            self.arena.confirm_files(mapped)
        if returned:
            self.arena.take_back(returned)
        if kept:
            self.arena.forget(kept)
        return buffers

    def hang_up(self) -> None:
        """Close the channel so that the peer notices, even if another process has inherited this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        """Release the socket and all shared memory. Received objects that are still alive keep their memory."""
        self._socket.close()
        while self._received:
            self._keep_files()
        while self.outbox:
            self.outbox.pop().close_files()
        while self._files:
            self._files.pop().close()
        self.arena.close()
        self._mirror.close()


class _Manifest(NamedTuple):
    """The shared-memory bookkeeping that goes with a message. It is sent as a plain tuple, for speed."""

    new: list[tuple[int, int]]  # (number, size) of each slot (block of shared memory) whose descriptor comes along
    buffers: list[Any]  # each large buffer, as (slot, size) or as the bytes themselves
    freed: list[int]  # slots that the sender created and has freed, which the receiver should unmap
    returned: list[int]  # slots that the receiver created and sent earlier, and may now use again
    kept: list[int]  # slots that the receiver created and must forget, because they will never be returned
    mapped: int  # acknowledges this many of the receiver's descriptors, so that it may send more


@dataclass(slots=True)
class _Frame:
    """An encoded message in the outbox. Only its `Channel` changes this record."""

    data: memoryview  # the bytes that are still to be written
    files: Sequence[io.FileIO]  # shared-memory files to send along with the first byte; empty once sent

    def close_files(self) -> None:
        for file in self.files:
            file.close()
        self.files = ()


def _encode(manifest: tuple[Any, ...], label_size: int, body: bytes | memoryview, rest: bytes = b"") -> memoryview:
    """Return a message's bytes for the socket. Its body is `body + rest`, passed in two parts to save a copy."""
    encoded = marshal.dumps(manifest) if any(manifest) else b""
    header = _HEADER.pack(len(encoded), label_size, len(body) + len(rest))
    return memoryview(b"".join((header, encoded, body, rest)))
