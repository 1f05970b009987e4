"""Decompression that reads a file to its very end, or raises. A damaged file must never pass for a shorter one."""

from __future__ import annotations

import bz2
import io
import lzma
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from .connections import SeekableFile

_ENDINGS = {".gz": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_CHUNK = 1 << 16
_LONGEST_WINDOW = 31  # Accept zstd windows of up to 2**31 bytes, as `zstd --long=31` writes.


def compression_of(name: str) -> str | None:
    return next((kind for ending, kind in _ENDINGS.items() if name.lower().endswith(ending)), None)


def decompressed(file: BinaryIO, compression: str) -> BinaryIO:
    """Return a seekable file of the decompressed bytes. `compression` is one of fsspec's names."""
    if not file.read(1):  # gzip would accept an empty file as complete.
        raise EOFError("it has no bytes at all")
    file.seek(0)
    if compression in _DECOMPRESSORS:
        return io.BufferedReader(_JoinedStreams(file, _DECOMPRESSORS[compression]), _CHUNK)
    import fsspec.compression

    if compression not in fsspec.compression.compr:
        raise ImportError(f"fsspec cannot decompress {compression!r}. Check the name, and install its package")
    result: BinaryIO = fsspec.compression.compr[compression](file, mode="rb")
    return result


def _zstd_decompressor() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        try:
            from backports import zstd
        except ImportError:
            raise ImportError("zstd files need the `files` extra, or the package backports.zstd") from None
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW})


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "lzma": lzma.LZMADecompressor,
    "zstd": _zstd_decompressor,
}


class _JoinedStreams(SeekableFile):
    """Decompresses a file of several compressed streams, as pbzip2 and `cat` make. Zero bytes may lie between them.

    `BZ2File` and `LZMAFile` are not used, since they stop without an error at a later stream that is damaged or padded.
    """

    def __init__(self, file: BinaryIO, make_decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._make_decompressor = make_decompressor
        self._rewind()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._skip_to(sys.maxsize)
        position = offset if whence == io.SEEK_SET else self._position + offset
        if position < self._position:
            self._rewind()
        self._skip_to(position)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._decompress(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _rewind(self) -> None:
        self._file.seek(0)
        self._decompressor = self._make_decompressor()
        self._position = 0

    def _skip_to(self, position: int) -> None:
        while self._position < position and self._decompress(min(_CHUNK, position - self._position)):
            pass

    def _decompress(self, count: int) -> bytes:
        """Return up to `count` more bytes, or b"" at the end of the file."""
        data = b""
        while count and not data:
            packed = b""
            if self._decompressor.eof:
                if not (packed := self._start_of_next_stream()):
                    break
                self._decompressor = self._make_decompressor()
            elif self._decompressor.needs_input and not (packed := self._file.read(_CHUNK)):
                raise EOFError("it ends inside a compressed stream")
            data = self._decompressor.decompress(packed, count)
        self._position += len(data)
        return data

    def _start_of_next_stream(self) -> bytes:
        """Skip the padding after a stream, and return the first bytes of the next, or b"" if there is none."""
        packed: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not packed and (more := self._file.read(_CHUNK)):
            packed = more.lstrip(b"\0")
        return packed
