"""One opening of a local file or a URL. It reads bytes at any place, and all from one version of the file.

A connection raises whatever its file system does, and is then thrown away. `files.py` does the retrying.
"""

from __future__ import annotations

import errno
import functools
import logging
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

from ..engine.pools.heartbeat import report_progress
from ..errors import redact_log_record
from .faults import FileChanged, NotTheFile

SILENCE = 60.0  # seconds that a server may take to connect, or to send its next byte
_SKIPPED_AT_ONCE = 1 << 20
_RECHECKED_BYTES = 4096
_WITH_THE_FILE = (200, 203, 206)  # HTTP statuses
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "modify")  # in `info()`
_CHECK_FOR_THEMSELVES = ("s3", "s3a")  # s3fs sends If-Match with every read


class Version:
    """What has been seen of a file, over all of one reader's connections."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.was_read = False  # any byte of it
        self.last_read = (0, b"")  # of a local file: a place, and the bytes that were there

    def confirm(self, facts: Mapping[str, Any]) -> None:
        for name, value in facts.items():
            if value is not None and self.facts.setdefault(name, value) != value:
                raise FileChanged(f"it was replaced while it was being read (its {name} has changed)")


class LocalFile:
    """It may be appended to. After any write, the bytes that were last read must still be there."""

    has_ranges = True

    def __init__(self, path: str, version: Version) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._version = version
        self._stamp: tuple[int, int] | None = None

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read_at(self, position: int, count: int) -> bytes:
        if not self._file.seekable():  # a pipe
            return self._file.read(count)
        self._file.seek(position)
        data = self._file.read(count)
        self._check_for_writes()
        if data:
            kept = data[-_RECHECKED_BYTES:]
            self._version.last_read = position + len(data) - len(kept), kept
        return data

    def close(self) -> None:
        self._file.close()

    def _check_for_writes(self) -> None:
        status = os.fstat(self._file.fileno())
        if self._stamp == (status.st_size, status.st_mtime_ns):
            return
        self._stamp = status.st_size, status.st_mtime_ns
        facts = self._version.facts
        position, kept = self._version.last_read
        self._file.seek(position)
        if status.st_size < facts.get("size", 0) or self._file.read(len(kept)) != kept:
            raise FileChanged("it was overwritten or cut short while it was being read")
        facts["size"] = status.st_size


class RemoteFile:
    """An object in any of fsspec's file systems. It fetches exactly the bytes that are asked for."""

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
        self._checks_each_read = not is_pinned and protocol not in _CHECK_FOR_THEMSELVES
        if not is_pinned:
            self._confirm_version()
        self._file = self._system.open(self._path, "rb", cache_type="none")
        if protocol in _CHECK_FOR_THEMSELVES:
            self._confirm(self._file.details)  # which is the version that it will ask for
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
        """Hugging Face limits how often it may be asked, but a file in one commit cannot change. A bucket has none."""
        info = self._system.info(self._path, refresh=True, expand_info=True)
        self._confirm(info)
        if commit := info.get("last_commit"):
            place = self._system.resolve_path(self._path)
            kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
            self._path = f"{kind}{place.repo_id}@{commit.oid}/{place.path_in_repo}"
        return bool(commit)

    def _confirm_version(self) -> None:
        self._system.invalidate_cache(self._path)  # A listing from `glob` may be old.
        self._confirm(self._system.info(self._path))

    def _confirm(self, info: Mapping[str, Any]) -> None:
        is_marker = not info.get("size") and "x-directory" in str(info.get("ContentType") or info.get("contentType"))
        if info.get("type") == "directory" or is_marker:  # An object store would open it as an empty file.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        self._version.confirm({key: info.get(key) for key in _VERSION_KEYS})


class HttpFile:
    """Without range requests, it reads the file from its start and drops what comes before the place."""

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
        """None if the server turns out to have no range requests."""
        if self.has_ranges:
            self._file.seek(position)
            try:
                return bytes(self._file.read(count))
            except ValueError:  # which is how fsspec says so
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
            block_size=_SKIPPED_AT_ONCE if has_ranges else 0,  # Only whether it is 0 matters.
            cache_type="none",
            raise_for_status=self._confirm_version,  # aiohttp calls it with each response.
        )
        self.has_ranges = not isinstance(self._file, HTTPStreamFile)

    async def _confirm_version(self, response: Any) -> None:
        if response.method == "GET" and response.status < 400 and response.status not in _WITH_THE_FILE:
            response.close()
            raise NotTheFile(response.status, response.headers)  # fsspec would take its body for the file.
        if response.status not in (*_WITH_THE_FILE, 416):
            return
        headers = response.headers
        facts = {"size": _whole_size(response)}
        if response.status != 416:
            facts["ETag"] = headers.get("ETag", "").removeprefix("W/") or None
        if response.method == "GET" and response.status != 416 and not facts["ETag"]:
            facts["date"] = headers.get("Last-Modified")
        if not self._version.was_read:  # With no byte to splice, the newest answer counts.
            self._version.facts |= {name: value for name, value in facts.items() if value is not None}
        try:
            self._version.confirm(facts)
        except FileChanged:
            response.close()
            raise


def _whole_size(response: Any) -> Any:
    """Of the file, if the response says."""
    if response.headers.get("Content-Encoding", "") not in ("", "identity"):
        return None
    if response.method == "HEAD" and not response.content_length:  # Some servers give the length of that answer.
        return None
    if total := re.search(r"/(\d+)$", response.headers.get("Content-Range", "")):
        return int(total[1])
    asked = re.fullmatch(r"bytes=(\d+)-(\d+)", response.request_info.headers.get("Range", ""))
    is_part = response.status != 200 or (asked and response.content_length == int(asked[2]) - int(asked[1]) + 1)
    return None if is_part else response.content_length


def _http_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """URLs go out as they were signed, and offsets count the file's own bytes and not those of a gzipped copy."""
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
    options.pop("raise_for_status", None)
    return options


def _timeout() -> Any:
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=SILENCE, sock_read=SILENCE)


@functools.cache
def _escaping_request() -> type:
    import aiohttp
    import yarl

    class EscapingRequest(aiohttp.ClientRequest):
        """Every URL goes through this, also one that a server has redirected to."""

        def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
            super().__init__(method, yarl.URL(_encoded(str(url)), encoded=True), **options)

    return EscapingRequest


def _encoded(url: str) -> str:
    """Escapes only what cannot be sent at all, such as a space or a lone percent sign."""
    host = re.match(r"[^/]*//[^/?]*", url)
    assert host is not None
    rest = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url[host.end() :])
    return host[0] + urllib.parse.quote(rest, safe="%/?#[]@:!$&'()*+,;=|^`{}\\")


def _redact_fsspecs_log() -> None:
    """At the level DEBUG, it logs the URL of each read, and the error of a failed look-up."""
    for name in "fsspec", "fsspec.http":
        logging.getLogger(name).addFilter(_redact_debug_line)


def _redact_debug_line(record: logging.LogRecord) -> bool:
    record.exc_info = None
    return redact_log_record(record)
