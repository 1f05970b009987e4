"""The lowest layer of a reader's file: raw bytes from a disk or a server, with retries.

A *connection* (`LocalFile`, `RemoteFile` or `HttpFile`) is one opening of the file, and reads bytes at any position. It
passes on its file system's errors. After one, `RetryingFile` throws the connection away, makes a new one, and goes on.

Say that a server drops the connection at byte 8,000,000. `RetryingFile` waits, connects again, and asks for the same
bytes, so the layers above notice only the wait. If the file was replaced meanwhile, that would splice two versions. So
all the connections share one `Version`, which notices that the ETag has changed, and the read raises.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import logging
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping
from time import sleep
from typing import Any, TypeVar

from ..engine.pools.heartbeat import report_progress
from ..errors import logger, redact_log_record, without_secrets
from .faults import Fault, FileChanged, NotTheFile, fault_of

T = TypeVar("T")

SILENCE_TIMEOUT = 60.0  # seconds that a server may take to connect, or to send its next byte
FIRST_PAUSE = 0.05  # seconds before the first retry; the pause doubles after each failure
LONGEST_PAUSE = 10.0
_LOCAL_BLOCK = 1 << 16  # bytes that are fetched at once
_REMOTE_BLOCK = 1 << 23
_SKIPPED_AT_ONCE = 1 << 20  # bytes that are dropped at once, to move forward without range requests
_PROBED_BYTES = 8  # how much is read from the end of a file, to see whether range requests work
_RECHECKED_BYTES = 4096  # When a local file is modified, this much of the last read is checked to be unchanged.
_STATUSES_WITH_FILE = (200, 203, 206)  # HTTP statuses whose body is the file, or part of it
# The keys of fsspec's `info()` that change when a file is replaced. Each file system has some of them.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "modify")
_SENDS_IF_MATCH = ("s3", "s3a")  # With every read, s3fs has the server check that the file's ETag is unchanged.


class SeekableFile(io.RawIOBase):
    """The base of the readers' raw files. A subclass adds `seek` and a way to read, which both move `_position`."""

    _position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position


class RetryingFile(SeekableFile):
    """A raw file that, after a transient error, connects again and goes on at the same byte.

    It connects when it is first used. Once a read has failed for good, it raises `OSError`, and `fault` says why.
    """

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
        self._has_ranges = options.get("block_size") != 0  # In fsspec, a block size of 0 asks for one long request.
        self._block = b""  # the bytes that were last fetched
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

    def has_random_access(self) -> bool:
        """Whether the file's end can be read without downloading the rest, as Parquet files and archives need.

        A server may ignore range requests without saying so in advance, so this tries one.
        """
        size = self._size()
        if size is not None and self._has_ranges:
            self._block_start = max(0, size - _PROBED_BYTES)
            self._block = self._with_retries(lambda connection: self._read(connection, self._block_start, size)) or b""
        return size is not None and self._has_ranges

    def read_version(self) -> str:
        """Return a text that changes when the file does."""
        return f"{self._size()} {sorted(self._version.facts.items())}"

    def _size(self) -> int | None:
        return self._with_retries(lambda connection: connection.size)

    def _fetch(self, position: int, count: int) -> None:
        self._block = b""
        self._block_start = position
        while (block := self._with_retries(lambda connection: self._read(connection, position, count))) is None:
            pass  # None means that the server ignored the range request. Retry, reading from the file's start.
        self._block = block
        report_progress()  # Restart the `stall_timeout` clock, since a download may take minutes without a sample.

    def _read(self, connection: Connection, position: int, count: int) -> bytes | None:
        """Try once to read up to `count` bytes. Return None if the server turns out to have no range requests."""
        size = None if self._is_local else connection.size  # A local file may grow.
        if size is not None and position >= size:
            return b""
        data = connection.read_at(position, count)
        if data is None:
            self._has_ranges = False
            self._disconnect()
        elif size is not None and not data:
            raise ConnectionAbortedError  # The server stopped sending before the end of the file.
        if data:
            self._version.note_read(position, data)
        return data

    def _with_retries(self, action: Callable[[Connection], T]) -> T:
        """Return `action(connection)`. After a transient error, pause and try again on a new connection."""
        for failures in range(self._retries + 1):
            try:
                return action(self._connection or self._connect())
            except MemoryError:
                raise
            except Exception as error:
                fault = fault_of(error, self._url, self._options)
                needs_package = isinstance(error, ImportError)
            # The file system's error may hold secrets. We raise outside the `except`, so it is not chained to ours.
            self._disconnect()
            if needs_package:
                raise ImportError(f"{fault.text}. URLs need the `files` extra, and their file system's own package")
            if failures == self._retries or not fault.is_transient:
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


class Version:
    """What has been seen of one file so far. It outlives a connection, so a new one can notice a replaced file."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}  # what identifies the version, such as the size and the ETag
        self.was_read = False  # whether any byte has been read
        self.last_read = (0, b"")  # the last few bytes that were read, as (position, bytes)

    def confirm(self, facts: Mapping[str, Any]) -> None:
        """Raise `FileChanged` if a fact, such as the size, has changed. Remember new facts, and ignore None values."""
        for name, value in facts.items():
            if value is not None and self.facts.setdefault(name, value) != value:
                raise FileChanged(f"it was replaced while it was being read (its {name} has changed)")

    def update(self, facts: Mapping[str, Any]) -> None:
        """Remember these facts about the file, such as its size, replacing older values. None values are ignored."""
        self.facts |= {name: value for name, value in facts.items() if value is not None}

    def note_read(self, position: int, data: bytes) -> None:
        kept = data[-_RECHECKED_BYTES:]
        self.last_read = position + len(data) - len(kept), kept
        self.was_read = True


class LocalFile:
    """A connection to a file on disk. The file may be appended to while it is read, but not overwritten."""

    has_ranges = True

    def __init__(self, path: str, version: Version) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._version = version
        self._stamp: tuple[int, int] | None = None  # the file's size and mtime at the last `_check_for_writes`

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read_at(self, position: int, count: int) -> bytes:
        if not self._file.seekable():  # a pipe
            return self._file.read(count)
        self._file.seek(position)
        data = self._file.read(count)
        self._check_for_writes()
        return data

    def close(self) -> None:
        self._file.close()

    def _check_for_writes(self) -> None:
        """Raise `FileChanged` if a write has made the file shorter, or has changed the bytes that were last read."""
        status = os.fstat(self._file.fileno())
        if self._stamp == (status.st_size, status.st_mtime_ns):
            return
        self._stamp = status.st_size, status.st_mtime_ns
        position, kept = self._version.last_read
        self._file.seek(position)
        if status.st_size < self._version.facts.get("size", 0) or self._file.read(len(kept)) != kept:
            raise FileChanged("it was overwritten or cut short while it was being read")
        self._version.update({"size": status.st_size})


class RemoteFile:
    """A connection to a file in any of fsspec's file systems but HTTP. It fetches exactly the bytes asked for."""

    has_ranges = True

    def __init__(self, url: str, options: Mapping[str, Any], version: Version) -> None:
        import fsspec

        _redact_fsspecs_log()
        protocol = url.partition("://")[0]
        if protocol in ("gs", "gcs") and "session_kwargs" not in options:
            options = {"requests_timeout": _timeout(), **options}
        self._system, self._path = fsspec.url_to_fs(url, **options)
        self._version = version
        is_pinned = protocol == "hf" and self._pin_commit()
        self._checks_each_read = not is_pinned and protocol not in _SENDS_IF_MATCH
        if not is_pinned:
            self._confirm_version()
        self._file = self._system.open(self._path, "rb", cache_type="none")
        if protocol in _SENDS_IF_MATCH:
            # s3fs reads only the version whose ETag is in `details`. Check that it is the one that was read so far.
            self._confirm(self._file.details)
        self.size: int | None = version.facts.get("size")

    def read_at(self, position: int, count: int) -> bytes:
        self._file.seek(position)
        data: bytes = self._file.read(count)
        if self._checks_each_read:
            self._confirm_version()
        return data

    def close(self) -> None:
        self._file.close()

    def _pin_commit(self) -> bool:
        """Point the path at the Hugging Face file's last commit. Return False if it has none, as in a storage bucket.

        A file in one commit cannot change. That spares a check at each read, which would run into the Hub's rate limit.
        """
        info = self._system.info(self._path, refresh=True, expand_info=True)
        self._confirm(info)
        if commit := info.get("last_commit"):
            place = self._system.resolve_path(self._path)
            kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
            self._path = f"{kind}{place.repo_id}@{commit.oid}/{place.path_in_repo}"
        return bool(commit)

    def _confirm_version(self) -> None:
        self._system.invalidate_cache(self._path)  # fsspec may have cached an old listing, as from `glob`.
        self._confirm(self._system.info(self._path))

    def _confirm(self, info: Mapping[str, Any]) -> None:
        """Check that fsspec's `info` describes a file and not a folder, and the same version as before."""
        is_marker = not info.get("size") and "x-directory" in str(info.get("ContentType") or info.get("contentType"))
        if info.get("type") == "directory" or is_marker:  # An object store would open a folder as an empty file.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        self._version.confirm({key: info.get(key) for key in _VERSION_KEYS})


class HttpFile:
    """A connection to a file on an HTTP server.

    Without range requests, it reads the file from its start, and drops what comes before the position.
    """

    has_ranges: bool

    def __init__(self, url: str, options: Mapping[str, Any], version: Version, has_ranges: bool) -> None:
        import fsspec

        _redact_fsspecs_log()
        self._system = fsspec.filesystem("http", **_http_options(options))
        self._url = url
        self._version = version
        self._open(has_ranges)

    @property
    def size(self) -> int | None:
        return self._version.facts.get("size")

    def read_at(self, position: int, count: int) -> bytes | None:
        """Return up to `count` bytes from `position`, or None if the server turns out to have no range requests."""
        if self.has_ranges:
            self._file.seek(position)
            try:
                return bytes(self._file.read(count))
            except ValueError:  # fsspec raises this when the server ignores the range.
                self.has_ranges = False
                return None
        if self._file.loc > position:
            self.close()
            self._open(has_ranges=False)
        while self._file.loc < position and self._file.read(min(_SKIPPED_AT_ONCE, position - self._file.loc)):
            report_progress()
        return bytes(self._file.read(count))

    def close(self) -> None:
        self._file.close()

    def _open(self, has_ranges: bool) -> None:
        from fsspec.implementations.http import HTTPStreamFile

        self._file = self._system.open(
            self._url,
            "rb",
            # A block size of 0 asks for one long request. Any other value only selects range requests.
            block_size=_SKIPPED_AT_ONCE if has_ranges else 0,
            cache_type="none",
            raise_for_status=self._confirm_version,  # aiohttp calls it with each response.
        )
        self.has_ranges = not isinstance(self._file, HTTPStreamFile)

    async def _confirm_version(self, response: Any) -> None:
        """Raise if a response has a success status but its body is not the file, or is from another version of it."""
        if response.method == "GET" and response.status < 400 and response.status not in _STATUSES_WITH_FILE:
            response.close()
            raise NotTheFile(response.status, response.headers)  # fsspec would take its body for the file.
        # Leave error statuses to fsspec, except 416 (a range past the end), whose headers may give the file's size.
        if response.status not in (*_STATUSES_WITH_FILE, 416):
            return
        headers = response.headers
        facts = {"size": _whole_size(response)}
        if response.status != 416:
            facts["ETag"] = headers.get("ETag", "").removeprefix("W/") or None
        if response.method == "GET" and response.status != 416 and not facts["ETag"]:
            facts["date"] = headers.get("Last-Modified")
        if not self._version.was_read:  # If no byte has been read yet, it does no harm that the file was replaced.
            self._version.update(facts)
        try:
            self._version.confirm(facts)
        except FileChanged:
            response.close()
            raise


Connection = LocalFile | RemoteFile | HttpFile


def _whole_size(response: Any) -> Any:
    """Return the size of the whole file, or None if the response does not say."""
    if response.headers.get("Content-Encoding", "") not in ("", "identity"):
        return None
    # For HEAD, some servers report 0, the length of the empty body, and not the file's size.
    if response.method == "HEAD" and not response.content_length:
        return None
    if total := re.search(r"/(\d+)$", response.headers.get("Content-Range", "")):
        return int(total[1])
    asked = re.fullmatch(r"bytes=(\d+)-(\d+)", response.request_info.headers.get("Range", ""))
    # A server may send just the range that was asked for with status 200, so its length may not be the file's size.
    is_part = response.status != 200 or (asked and response.content_length == int(asked[2]) - int(asked[1]) + 1)
    return None if is_part else response.content_length


def _http_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's options for fsspec's HTTP file system, plus the ones that our file readers rely on.

    URLs are sent exactly as written, or their signatures would break. The server is asked not to compress, so that
    offsets count the file's own bytes.
    """
    headers = {
        name: value for name, value in dict(given.get("headers") or {}).items() if name.lower() != "accept-encoding"
    }
    client = {"timeout": _timeout(), "requote_redirect_url": False, "request_class": _escaping_request()}
    options = {
        "encoded": True,
        **given,
        "headers": headers | {"Accept-Encoding": "identity"},
        "client_kwargs": client | dict(given.get("client_kwargs") or {}),
    }
    options.pop("raise_for_status", None)  # `HttpFile` passes its own, to check the file's version.
    return options


def _timeout() -> Any:
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=SILENCE_TIMEOUT, sock_read=SILENCE_TIMEOUT)


@functools.cache
def _escaping_request() -> type:
    """Return an aiohttp request class that escapes its URL. It is defined on demand, since aiohttp is optional."""
    import aiohttp
    import yarl

    class EscapingRequest(aiohttp.ClientRequest):
        """Escaping here, and not before the URL is given to fsspec, also covers the URLs of redirects."""

        def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
            super().__init__(method, yarl.URL(_encoded(str(url)), encoded=True), **options)

    return EscapingRequest


def _encoded(url: str) -> str:
    """Escape only what cannot be sent at all, such as a space or a lone percent sign."""
    host = re.match(r"[^/]*//[^/?]*", url)
    assert host is not None
    rest = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url[host.end() :])
    return host[0] + urllib.parse.quote(rest, safe="%/?#[]@:!$&'()*+,;=|^`{}\\")


def _redact_fsspecs_log() -> None:
    """Keep secrets out of fsspec's log, which at the level DEBUG shows each read's URL and each look-up's error."""
    for name in "fsspec", "fsspec.http":
        logging.getLogger(name).addFilter(_redact_debug_line)


def _redact_debug_line(record: logging.LogRecord) -> bool:
    record.exc_info = None
    return redact_log_record(record)
