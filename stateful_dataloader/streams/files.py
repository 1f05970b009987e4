"""Opens a shard's file, wherever it is. A reader gets all of its bytes, or an error that holds no secret.

A path may be one of fsspec's chains, which is opened from the right. For `zip://a.jsonl.gz::simplecache::https://…`:

    RetryingFile (the download) -> the local copy -> the member of the archive -> decompression -> the reader

Retrying is at the bottom, so nothing above it has to start again after a dropped connection.
"""

from __future__ import annotations

import contextlib
import io
import re
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeVar

from ..errors import StateError, without_secrets
from .cache import CACHES, local_copy
from .compression import compression_of, decompressed
from .connections import Version
from .faults import Fault, UnreadableShard, number_of
from .retrying import RetryingFile

FileT = TypeVar("FileT", bound=io.IOBase | BinaryIO)
Options = Mapping[str, Any]

RETRIES = 10
_CACHED = re.compile(rf"({'|'.join(CACHES)})(?:://)?::(.+)", re.DOTALL)
_IN_ARCHIVE = re.compile(r"(zip|tar)://(.*?)::(.+)", re.DOTALL)


class ShardFile:
    """One reader's file. Every opening of it must find the same version, until `forget_version` is called."""

    def __init__(self, path: str, retries: int, storage_options: Options | None) -> None:
        self.name = without_secrets(path)  # for messages
        self._path = path
        self._retries = retries
        self._options = storage_options or {}
        self._versions: dict[str, Version] = {}  # by URL
        self._open: list[Any] = []  # each layer, from the bottom

    def open(self, compression: str | None) -> BinaryIO:
        """For reading from one place to the end."""
        file = self._open_link(self._path, self._options)
        kind = _compression_of(self._path) if compression == "infer" else compression
        return file if kind is None else self._keep(decompressed(file, kind))

    def open_for_parts(self) -> BinaryIO:
        """For reading here and there. It fetches no more than is asked for."""
        return self._open_link(self._path, self._options, jumps=True, reads_ahead=False)

    def close(self) -> None:
        while self._open:
            with contextlib.suppress(AttributeError):  # An archive in an old fsspec has no `close`.
                self._open.pop().close()

    def forget_version(self) -> None:
        self._versions = {}

    def close_after(self, error: BaseException, where: str) -> BaseException:
        """Close the file, and return what to raise for `error`. An `UnreadableShard` ends the reader."""
        # The layers may have turned a failed read into an error of their own, such as "not a zip file".
        fault = next((file.fault for file in self._open if isinstance(file, RetryingFile) and file.fault), None)
        self.close()
        if not isinstance(error, Exception) or isinstance(error, StateError | ImportError | MemoryError):
            return error
        if fault is None and isinstance(error, EOFError):
            return UnreadableShard(f"{self.name} is truncated{where}: {error}. Reading on passes over the rest of it")
        fault = fault or Fault(f"{type(error).__name__}: {error}", number=number_of(error))
        return fault.to_error(self.name, where)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": []}

    def _keep(self, file: FileT) -> FileT:
        self._open.append(file)
        return file

    def _open_link(self, url: str, options: Options, jumps: bool = False, reads_ahead: bool = True) -> BinaryIO:
        """A file that `jumps` is not read from start to end."""
        if cached := _CACHED.fullmatch(url):
            return self._open_link(self._copy_of(cached[1], cached[2], options), {}, jumps, reads_ahead)
        if member := _IN_ARCHIVE.fullmatch(url):
            return self._open_member(member[1], member[2], member[3], options)
        raw = self._retrying(url, options, reads_ahead)
        if not jumps or raw.can_jump():
            return self._keep(io.BufferedReader(raw, io.DEFAULT_BUFFER_SIZE if reads_ahead else 1))
        copy: Any = self._keep(tempfile.TemporaryFile())  # noqa: SIM115 - or each jump would download it again
        shutil.copyfileobj(raw, copy)
        copy.seek(0)
        return io.BufferedReader(copy)

    def _retrying(self, url: str, options: Options, reads_ahead: bool = True) -> RetryingFile:
        if not _is_chain(url):  # fsspec shares out the options of any other kind of chain.
            options, _ = _split_options(url.partition("://")[0], "", options)
        version = self._versions.setdefault(url, Version())
        return self._keep(RetryingFile(url, options, self._retries, version, reads_ahead))

    def _copy_of(self, kind: str, url: str, options: Options) -> str:
        own, inner = _split_options(kind, url, options)
        return str(
            local_copy(kind, url, own, lambda: self._open_link(url, inner), lambda: self._version_of(url, inner))
        )

    def _version_of(self, url: str, options: Options) -> str:
        while link := _CACHED.fullmatch(url) or _IN_ARCHIVE.fullmatch(url):
            url = link.groups()[-1]
        return self._retrying(url, _split_options("", url, options)[1]).read_version()

    def _open_member(self, kind: str, name: str, url: str, options: Options) -> BinaryIO:
        import fsspec

        own, inner = _split_options(kind, url, options)
        file = self._open_link(url, inner, jumps=True)
        if kind == "tar" and (compression := own.pop("compression", None) or _compression_of(url)):
            file = self._keep(decompressed(file, compression))
            file.seek(0, io.SEEK_END)  # Its checksum comes after the last member.
            file.seek(0)
        archive = self._keep(fsspec.filesystem(kind, fo=file, **own))
        if archive.isdir(name):
            raise IsADirectoryError(name)
        member: BinaryIO = self._keep(archive.open(name, "rb"))
        return member


def _compression_of(url: str) -> str | None:
    while cached := _CACHED.fullmatch(url):
        url = cached[2]
    return compression_of(without_secrets(url).partition("::")[0] if _is_chain(url) else without_secrets(url))


def _is_chain(url: str) -> bool:
    return "://" in url and "::" in url and not url.startswith(("http://", "https://"))


def _split_options(protocol: str, inner_url: str, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """One link's, and those of the links inside it. As in fsspec, a key that names no protocol is the link's own."""
    protocols = set(re.findall(r"(\w+)(?=://|::)", inner_url))
    inner = {key: value for key, value in options.items() if key in protocols}
    own = {key: value for key, value in options.items() if key not in inner and key != protocol}
    return own | dict(options.get(protocol, {})), inner
