"""Opens a shard's file, wherever it is, so that a passing fault costs a wait and no data."""

from __future__ import annotations

import errno
import io
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from ..errors import StateError, logger

FIRST_PAUSE = 0.05  # seconds, doubled at each failure
LONGEST_PAUSE = 10.0
RETRIES = 10
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz")
_FOR_ZSTD = "For .zst, install the `files` extra, with fsspec 2026.1 or later"
_CHUNK = 1 << 16
_SKIPPED_AT_ONCE = 1 << 20
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_MISUSE = (ImportError, ValueError, TypeError, NotImplementedError)
_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
_BUSY = (408, 429)  # the only HTTP statuses below 500 that pass


class UnreadableShard(OSError):
    """A reader has given its file up, and has ended."""


class MissingShard(UnreadableShard, FileNotFoundError):
    """The same, because it is not there."""


class ForbiddenShard(UnreadableShard, PermissionError):
    """The same, because it may not be read."""


class ShardIsFolder(UnreadableShard, IsADirectoryError):
    """The same, because it is no file."""


_KINDS = {FileNotFoundError: MissingShard, PermissionError: ForbiddenShard, IsADirectoryError: ShardIsFolder}


def is_the_files_fault(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, StateError | ImportError | MemoryError)


class ShardFile(NamedTuple):
    """A path or a URL, and how to reach it."""

    path: str
    retries: int
    storage_options: Mapping[str, Any] | None

    def open(self, compression: str | None = None) -> BinaryIO:
        """Retrying is beneath the decompression, which would otherwise have to start from the top."""
        file = io.BufferedReader(_Reopening(self), _CHUNK)
        name = self.path.partition("?")[0] if "://" in self.path else self.path
        if compression is None or (compression == "infer" and not name.endswith(_COMPRESSED)):
            return file
        if not file.peek(1):  # which gzip would take for a whole file
            raise EOFError("it has no bytes at all")
        return _decompressed(file, name, compression)

    def connect(self, can_seek: bool) -> Any:
        if "://" not in self.path:
            return open(self.path, "rb", buffering=0)
        import fsspec

        system, path = fsspec.url_to_fs(self.path, **self.storage_options or {})
        return system.open(path, "rb", block_size=None if can_seek else 0)

    def given_up(self, error: BaseException, where: str = "") -> OSError:
        """What to raise, once, for a file that cannot be read on."""
        cause = _cause_of(error)
        for kind, own_kind in _KINDS.items():
            if isinstance(cause, kind):
                number = cause.errno or (errno.ENOENT if kind is FileNotFoundError else errno.EACCES)
                return own_kind(number, f"{os.strerror(number)}, so reading on passes over this shard", self.path)
        problem = "is truncated" if isinstance(error, EOFError) else "cannot be read"
        return UnreadableShard(f"{self.path} {problem}{where}: {cause!r}. Reading on passes over the rest of it")


def _decompressed(file: BinaryIO, path: str, compression: str) -> BinaryIO:
    import fsspec.compression
    import fsspec.utils

    name = fsspec.utils.infer_compression(path) if compression == "infer" else compression
    decompress = fsspec.compression.compr.get(name or "")
    if decompress is None:
        raise ImportError(f"fsspec cannot decompress {path} as {name or compression!r}. {_FOR_ZSTD}")
    if decompress.__name__ == "zstandard_file":
        warnings.warn(f"The zstandard package takes a truncated file for a whole one. {_FOR_ZSTD}.", stacklevel=1)
    decompressed: BinaryIO = decompress(file, mode="rb")
    return decompressed


class _Reopening(io.RawIOBase):
    """A file that is connected at the first read, and again at the same byte after a fault that may pass."""

    _connection: Any = None

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        self._position = 0
        self._reached = 0  # by the connection
        self._size: int | None = None
        self._can_seek = True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = {io.SEEK_SET: 0, io.SEEK_CUR: self._position}.get(whence)
        self._position = offset + (self._length() if start is None else start)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._read_patiently(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _length(self) -> int:
        self._read_patiently(0)
        if self._size is not None:
            return self._size
        if "://" in self._file.path:
            raise NotImplementedError("its server does not tell its size")
        return int(self._connection.seek(0, io.SEEK_END))

    def _read_patiently(self, count: int) -> bytes:
        failures = 0
        while True:
            try:
                return self._read(count)
            except Exception as error:
                self._disconnect()
                if failures >= self._file.retries or not _may_pass(error):
                    raise
                pause = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(failures, 16))
                logger.warning(
                    "Reading %s failed at byte %d: %r. Trying again in %.2f s.",
                    *(self._file.path, self._position, _cause_of(error), pause),
                )
                time.sleep(pause)
                failures += 1

    def _read(self, count: int) -> bytes:
        if not self._can_seek and self._reached > self._position:
            self._disconnect()
        if self._connection is None:
            self._connect()
        if self._can_seek:
            try:
                self._connection.seek(self._position)
                return self._checked(self._connection.read(count), count)
            except ValueError:  # as fsspec says that a server gives only whole files
                self._can_seek = False
                self._disconnect()
                self._connect()
        while self._reached < self._position and self._read_on(min(_SKIPPED_AT_ONCE, self._position - self._reached)):
            pass
        return self._read_on(count) if count else b""

    def _read_on(self, count: int) -> bytes:
        data = self._checked(self._connection.read(count), count)
        self._reached += len(data)
        return data

    def _checked(self, data: bytes, count: int) -> bytes:
        if count and not data and self._position < (self._size or 0):
            raise ConnectionError(f"it ended before byte {self._size}")
        return data

    def _connect(self) -> None:
        self._connection = self._file.connect(self._can_seek)
        self._reached = 0
        size = getattr(self._connection, "size", None)  # A local file has none, and may grow.
        if None not in (size, self._size) and size != self._size:
            raise ValueError(f"its size has changed from {self._size} to {size} bytes while it was being read")
        self._size = self._size if size is None else size

    def _disconnect(self) -> None:
        connection = self._connection
        self._connection = None
        if connection is not None:
            connection.close()


def _cause_of(error: BaseException) -> BaseException:
    """fsspec reports any failure to look a URL up as a missing file."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    is_disguised = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    return cause if cause and is_disguised and getattr(cause, "status", None) != 404 else error


def _may_pass(error: Exception) -> bool:
    cause = _cause_of(error)
    status = getattr(cause, "status", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in _BUSY
    return not (isinstance(cause, _LASTING + _MISUSE) or getattr(cause, "errno", None) in _BAD_PATH)
