"""A file that connects again at the same byte after a fault that may pass, so that the fault costs only a wait."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Mapping
from time import sleep
from typing import Any, TypeVar

from ..engine.pools.heartbeat import report_progress
from ..errors import logger, without_secrets
from .connections import HttpFile, LocalFile, RemoteFile, Version
from .faults import Fault, fault_of
from .seekable import SeekableReader

T = TypeVar("T")
Connection = LocalFile | RemoteFile | HttpFile

FIRST_PAUSE = 0.05  # seconds, doubled at each failure
LONGEST_PAUSE = 10.0
_LOCAL_BLOCK = 1 << 16
_REMOTE_BLOCK = 1 << 23
_PROBED_BYTES = 8


class RetryingFile(SeekableReader):
    """It connects at the first read. Once a read has failed for good, `fault` says why."""

    _connection: Connection | None = None

    def __init__(
        self, url: str, options: Mapping[str, Any], retries: int, version: Version, reads_ahead: bool = True
    ) -> None:
        self.fault: Fault | None = None
        self._url = url
        self._options = options
        self._retries = retries
        self._version = version
        self._is_local = "://" not in url or url.startswith("file://")
        self._has_ranges = options.get("block_size") != 0  # which is how fsspec is asked for one long request
        self._block = b""  # the last that was fetched
        self._block_start = 0
        block_size = options.get("block_size") or options.get("default_block_size")
        self._block_size = (_LOCAL_BLOCK if self._is_local else block_size or _REMOTE_BLOCK) if reads_ahead else 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = {io.SEEK_SET: 0, io.SEEK_CUR: self._position}.get(whence)
        position = offset + (self._size() or 0 if start is None else start)
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position - self._block_start < len(self._block):
            self._fetch(self._position, max(len(buffer), self._block_size))
        offset = self._position - self._block_start
        data = memoryview(self._block)[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        self._block = b""
        super().close()

    def can_jump(self) -> bool:
        """Whether its end can be read without all that comes before. Parquet files and archives are read from there."""
        size = self._size()
        if size is not None and self._has_ranges:
            self._block_start = max(0, size - _PROBED_BYTES)
            self._block = self._patiently(lambda connection: self._read(connection, self._block_start, size)) or b""
        return size is not None and self._has_ranges

    def read_version(self) -> str:
        """A text that changes when the file does."""
        return f"{self._size()} {sorted(self._version.facts.items())}"

    def _size(self) -> int | None:
        return self._patiently(lambda connection: connection.size)

    def _fetch(self, position: int, count: int) -> None:
        self._block = b""
        self._block_start = position
        while (block := self._patiently(lambda connection: self._read(connection, position, count))) is None:
            pass  # It has just turned out to have no ranges.
        self._block = block
        report_progress()  # A download, or the way to an archive's member, may take minutes.

    def _read(self, connection: Connection, position: int, count: int) -> bytes | None:
        size = None if self._is_local else connection.size
        if size is not None and position >= size:
            return b""
        data = connection.read_at(position, count)
        if data is None:
            self._has_ranges = False
            self._disconnect()
        elif size is not None and not data:
            raise ConnectionAbortedError
        self._version.was_read |= bool(data)
        return data

    def _patiently(self, action: Callable[[Connection], T]) -> T:
        for failures in range(self._retries + 1):
            try:
                return action(self._connection or self._connect())
            except MemoryError:
                raise
            except Exception as error:
                fault = fault_of(error, self._url, self._options)
                needs_package = isinstance(error, ImportError)
            # Out here, nothing that is raised can have the file system's own error chained to it.
            self._disconnect()
            if needs_package:
                raise ImportError(f"{fault.text}. URLs need the `files` extra, and their file system's own package")
            if failures == self._retries or not fault.may_pass:
                break
            pause = max(fault.retry_after, min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(failures, 16)))
            message = "Reading %s failed at byte %d: %s. Trying again in %.2f s."
            logger.warning(message, without_secrets(self._url), self._position, fault.text, pause)
            sleep(pause)
        self.fault = fault
        raise OSError(fault.text)

    def _connect(self) -> Connection:
        if self._is_local:
            path = os.path.expanduser(self._url.removeprefix("file://")) if "://" in self._url else self._url
            self._connection = LocalFile(path, self._version)
        elif self._url.startswith(("http://", "https://")):
            self._connection = HttpFile(self._url, self._options, self._version, self._has_ranges)
        else:
            self._connection = RemoteFile(self._url, self._options, self._version)
        self._has_ranges = self._connection.has_ranges
        return self._connection

    def _disconnect(self) -> None:
        connection = self._connection
        self._connection = None
        if connection is not None:
            with contextlib.suppress(Exception):  # It was only read from, so nothing is lost.
                connection.close()
