"""Opens a shard's file, wherever it is. A reader gets all of its bytes, or an error that holds no secret.

A path may be one of fsspec's chains of URLs, whose links are opened from the right. Each becomes a layer. For
`zip://a.jsonl.gz::simplecache::https://host/all.zip`, the bytes flow like this:

    RetryingFile (the download) -> the local copy -> the member of the archive -> decompression -> the reader

Retrying is the lowest layer, so no layer above it has to start again after a dropped connection. That is why caches and
archives are handled here, and not left to fsspec.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from ..errors import StateError, without_secrets
from .compression import compression_of, decompressed
from .connections import RetryingFile, Version
from .faults import Fault, UnreadableShard, errno_of

FileT = TypeVar("FileT", bound=io.IOBase | BinaryIO)
Options = Mapping[str, Any]

RETRIES = 10
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_CACHED = re.compile(rf"({'|'.join(_CACHES)})(?:://)?::(.+)", re.DOTALL)  # groups: the kind of cache, the URL
_IN_ARCHIVE = re.compile(r"(zip|tar)://(.*?)::(.+)", re.DOTALL)  # groups: the kind, the member, the archive's URL
_WEEK = 7 * 24 * 3600  # fsspec's default `expiry_time`. A simplecache never expires.
_NAMING_OPTIONS = ("cache_storage", "cache_storage_mode")  # the options that decide where a local copy goes


class ShardFile:
    """One reader's file, which may be opened and closed many times.

    If the file is replaced between two openings, reading raises, unless `forget_version` was called in between.
    """

    def __init__(self, path: str, retries: int, storage_options: Options | None) -> None:
        self.name = without_secrets(path)  # for messages
        self._path = path
        self._retries = retries
        self._options = storage_options or {}
        self._versions: dict[str, Version] = {}  # by URL: what has been seen of each file, such as its size and ETag
        self._open: list[Any] = []  # the open file objects, each before any that wraps it, such as a decompressor

    def open(self, compression: str | None) -> BinaryIO:
        """Open the file for reading in order, decompressed. The compression "infer" goes by the file's ending."""
        file = self._open_url(self._path, self._options)
        kind = _compression_of(self._path) if compression == "infer" else compression
        return file if kind is None else self._track(decompressed(file, kind))

    def open_for_random_access(self) -> BinaryIO:
        """Open the file for reading scattered parts. No more is fetched than is asked for, if the server allows."""
        return self._open_url(self._path, self._options, random_access=True, reads_ahead=False)

    def close(self) -> None:
        while self._open:
            with contextlib.suppress(AttributeError):  # In an old fsspec, an archive has no `close`.
                self._open.pop().close()

    def forget_version(self) -> None:
        self._versions = {}

    def close_after(self, error: BaseException, where: str) -> BaseException:
        """Close the file after `error`, and return the exception to raise in its place, which may be `error` itself.

        If the result is an `UnreadableShard`, the caller must give up on the file. `where` goes into the message, as in
        " after line 7".
        """
        # A decompressor or an archive reader may have hidden a failed read behind its own error, like "not a zip file".
        fault = next((file.fault for file in self._open if isinstance(file, RetryingFile) and file.fault), None)
        self.close()
        if not isinstance(error, Exception) or isinstance(error, StateError | ImportError | MemoryError):
            return error
        if fault is None and isinstance(error, EOFError):
            return UnreadableShard(f"{self.name} is truncated{where}: {error}. Reading on passes over the rest of it")
        fault = fault or Fault(f"{type(error).__name__}: {error}", error_number=errno_of(error))
        return fault.to_error(self.name, where)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": []}

    def _track(self, file: FileT) -> FileT:
        """Record an open file object, so that `close` closes it."""
        self._open.append(file)
        return file

    def _open_url(self, url: str, options: Options, random_access: bool = False, reads_ahead: bool = True) -> BinaryIO:
        """Open `url`, which may be a chain such as `zip://a::s3://b`: its leftmost link, and through that the rest.

        Args:
            random_access: Whether the caller will seek back and forth, as for an archive or a Parquet file.
            reads_ahead: Whether to fetch large blocks, and not only the bytes that are asked for.
        """
        if cached := _CACHED.fullmatch(url):
            return self._open_url(self._copy_of(cached[1], cached[2], options), {}, random_access, reads_ahead)
        if member := _IN_ARCHIVE.fullmatch(url):
            return self._open_member(member[1], member[2], member[3], options)
        raw = self._retrying(url, options, reads_ahead)
        if not random_access or raw.has_random_access():
            return self._track(io.BufferedReader(raw, io.DEFAULT_BUFFER_SIZE if reads_ahead else 1))
        # The server has no range requests, so each seek backwards would download the file again. Download it once.
        copy: Any = self._track(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(raw, copy)
        copy.seek(0)
        return io.BufferedReader(copy)

    def _retrying(self, url: str, options: Options, reads_ahead: bool = True) -> RetryingFile:
        # The options of a chained URL (`a::b`) are passed on unchanged, since fsspec splits those itself.
        if not _is_chain(url):
            options, _ = _split_options(url.partition("://")[0], "", options)
        version = self._versions.setdefault(url, Version())
        return self._track(RetryingFile(url, options, self._retries, version, reads_ahead))

    def _copy_of(self, kind: str, url: str, options: Options) -> str:
        """Return the path of a local copy of `url`, downloading it if need be. `kind` is a name like "simplecache"."""
        own, inner = _split_options(kind, url, options)
        return str(
            _local_copy(kind, url, own, lambda: self._open_url(url, inner), lambda: self._version_of(url, inner))
        )

    def _version_of(self, url: str, options: Options) -> str:
        """Return a text that changes when the underlying file does, which in `zip://a::s3://b` is `s3://b`."""
        while link := _CACHED.fullmatch(url) or _IN_ARCHIVE.fullmatch(url):
            url = link.groups()[-1]
        return self._retrying(url, _split_options("", url, options)[1]).read_version()

    def _open_member(self, kind: str, name: str, url: str, options: Options) -> BinaryIO:
        """Open the member `name` of the zip or tar archive at `url`."""
        import fsspec

        own, inner = _split_options(kind, url, options)
        file = self._open_url(url, inner, random_access=True)
        if kind == "tar" and (compression := own.pop("compression", None) or _compression_of(url)):
            file = self._track(decompressed(file, compression))
            file.seek(0, io.SEEK_END)  # Read it all first, since the checksum that shows damage is at the end.
            file.seek(0)
        archive = self._track(fsspec.filesystem(kind, fo=file, **own))
        if archive.isdir(name):
            raise IsADirectoryError(name)
        try:
            member: BinaryIO = self._track(archive.open(name, "rb"))
        except KeyError:  # An older fsspec raises this for a missing member.
            raise FileNotFoundError(name) from None
        return member


def _compression_of(url: str) -> str | None:
    """Return the compression that the file's ending implies. In `simplecache::zip://a.gz::b.zip`, `a.gz` decides."""
    while cached := _CACHED.fullmatch(url):
        url = cached[2]
    return compression_of(without_secrets(url).partition("::")[0] if _is_chain(url) else without_secrets(url))


def _is_chain(url: str) -> bool:
    return "://" in url and "::" in url and not url.startswith(("http://", "https://"))


def _split_options(protocol: str, inner_url: str, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the options of a chained URL, `protocol::inner_url`, into those for `protocol` and those for the rest.

    As in fsspec, a key that names no protocol goes to the leftmost one. So for `simplecache::s3://bucket/a`,
    `{"cache_storage": "c", "s3": {"anon": True}}` splits into `{"cache_storage": "c"}` and `{"s3": {"anon": True}}`.
    """
    protocols = set(re.findall(r"(\w+)(?=://|::)", inner_url))
    inner = {key: value for key, value in options.items() if key in protocols}
    own = {key: value for key, value in options.items() if key not in inner and key != protocol}
    return own | dict(options.get(protocol, {})), inner


def _local_copy(
    kind: str, url: str, options: Mapping[str, Any], open_source: Callable[[], BinaryIO], version: Callable[[], str]
) -> Path:
    """Return the path of a complete local copy of `url`, for `simplecache::` and the like. Download it if need be.

    fsspec downloads straight into its copy, and later takes any copy for a complete one. After a cut download or a
    killed job, or in a second worker, it would read only part of the file. So fsspec only says where the copy goes. We
    download under another name, and trust a copy only if a *receipt* file beside it has its source and its size.

    Args:
        kind: Which of `_CACHES` the chain names.
        version: Returns a text that changes when the source does. It is called only under the option `check_files`.
    """
    import fsspec

    naming = {name: options[name] for name in _NAMING_OPTIONS if name in options}
    cache = fsspec.filesystem("simplecache", target_protocol="file", **naming)
    name = cache.hash_name(url)  # The option `same_names` is ignored, since two shards could overwrite each other.
    copies = [Path(folder, name) for folder in cache.storage]
    expires = kind != "simplecache"
    lifetime = options.get("expiry_time", _WEEK) if expires else None
    identity = url + version() if expires and options.get("check_files") else url
    source = hashlib.sha256(identity.encode()).hexdigest()
    for copy in copies:
        if _is_whole(copy, source, lifetime):
            return copy
    _download(open_source(), copies[-1], source)  # As in fsspec, only the last of several folders is written to.
    return copies[-1]


def _receipt_of(copy: Path) -> Path:
    return copy.with_name(f"{copy.name}.whole")


def _is_whole(copy: Path, source: str, lifetime: float | None) -> bool:
    """Whether `copy` is a complete download of `source`, and no older than `lifetime` seconds if that is set.

    A finished download writes its source and size to a `.whole` file beside the copy, and both must match.
    """
    try:
        status = copy.stat()
        receipt = json.loads(_receipt_of(copy).read_text())
    except (OSError, ValueError):
        return False
    return receipt == [source, status.st_size] and not (lifetime and time.time() - status.st_mtime > lifetime)


def _download(file: BinaryIO, copy: Path, source: str) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    partial = copy.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as target:
            shutil.copyfileobj(file, target)
            size = target.tell()
        os.replace(partial, copy)
        _receipt_of(copy).write_text(json.dumps([source, size]))
    finally:
        partial.unlink(missing_ok=True)
