"""Readers of line-based files that resume by seeking to a byte offset."""

from __future__ import annotations

import copy
import io
import json
import os
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NoReturn, TypeVar

from ..checkpoint.shards import RETURNED, returned_in
from ..engine.pools.heartbeat import report_progress
from ..errors import StateError, check_integer
from .faults import UnreadableShard
from .files import RETRIES, ShardFile

T = TypeVar("T")

MAX_LINE_BYTES = 1 << 26
_STATE_KEYS = ("offset", "line", "last_length", "last_checksum")
_DECODE_IT = "Decompress or convert the file, or pass compression="
_LINE_ENDS = (b"\n", b"\r")
_SOUGHT_AT_ONCE = 1 << 20
_RECOGNISED_BYTES = 4096  # of a line that is too long to keep


class _Lines(Iterator[T]):
    """The file is open only from the first line that is asked for until the last."""

    _file: io.TextIOWrapper | None = None
    _source: ShardFile
    _keep_blank = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        compression: str | None = "infer",
        retries: int = RETRIES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = os.fsdecode(path)
        self._source = ShardFile(self.path, check_integer("retries", retries, least=0), storage_options)
        self._compression = compression
        self._returned: list[T] = []  # the rows of a batch that failed
        self._is_given_up = False
        self._is_in_long_line = False
        self._offset = 0
        self._line = 0
        self._last = b""  # the line that ends at the offset, by which a resume recognises the file
        self._loaded_last: tuple[int, int] | None = None  # its length and checksum, from a load until the next line

    def __next__(self) -> T:
        if self._returned:
            return self._returned.pop(0)
        while raw := self._read_line():
            content = raw.removeprefix(BOM_UTF8) if self._line == 1 else raw
            if content.strip() or (self._keep_blank and content):
                try:
                    return self._parse(content.rstrip(b"\r\n").decode())
                except UnicodeDecodeError as error:
                    raise self._bad_line(f"not UTF-8 ({error}). {_DECODE_IT}") from None
        self.close()
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        values = self._offset, self._line, *self._describe_last()
        state: dict[str, Any] = dict(zip(_STATE_KEYS, values, strict=True))
        if self._is_given_up or self._is_in_long_line:
            state |= {"given_up": self._is_given_up, "in_long_line": self._is_in_long_line}
        return state | ({RETURNED: self._returned[:]} if self._returned else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        values: list[Any] = [state_dict.get(key) for key in _STATE_KEYS]
        offset, line, length, checksum = values
        if not all(type(value) is int and value >= 0 for value in values) or length > offset:
            raise StateError(f"a line reader's state needs counts under {_STATE_KEYS}, found {values}")
        self.close()
        self._source.forget_version()
        self._is_given_up = bool(state_dict.get("given_up"))
        self._is_in_long_line = bool(state_dict.get("in_long_line"))
        self._returned = returned_in(state_dict)
        self._offset = offset
        self._line = line
        self._loaded_last = length, checksum
        if not self._is_given_up:
            try:
                self._open()  # It stays open, since a compressed file can only be read from its start.
            except BaseException as error:
                self._fail(error)

    def close(self) -> None:
        """Close the file. Reading on opens it again."""
        if self._file is not None:
            self._file = None
            self._source.close()

    __del__ = close

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None, "_returned": self._returned[:], "_source": copy.copy(self._source)}

    def _take_back(self, samples: list[T]) -> None:
        self._returned = samples + self._returned

    def _read_line(self) -> bytes:
        while self._is_in_long_line:
            raw = self._read_up_to_limit()
            self._is_in_long_line = bool(raw) and not raw.endswith(_LINE_ENDS)
        raw = self._read_up_to_limit()
        self._line += bool(raw)
        if len(raw) > MAX_LINE_BYTES:
            self._is_in_long_line = not raw.endswith(_LINE_ENDS)
            raise self._bad_line(f"longer than {MAX_LINE_BYTES} bytes. Put one sample on each line")
        return raw

    def _read_up_to_limit(self) -> bytes:
        if self._is_given_up:
            return b""
        try:
            raw = (self._file or self._open()).readline(MAX_LINE_BYTES + 1).encode("latin-1")
        except BaseException as error:
            self._fail(error)
        if raw:
            self._offset += len(raw)
            self._last = raw if len(raw) <= MAX_LINE_BYTES else raw[-min(_RECOGNISED_BYTES, MAX_LINE_BYTES) :]
            self._loaded_last = None
        return raw

    def _describe_last(self) -> tuple[int, int]:
        return self._loaded_last or (len(self._last), zlib.crc32(self._last))

    def _open(self) -> io.TextIOWrapper:
        """At the offset, once the line before it has been found unchanged."""
        length, checksum = self._describe_last()
        file = self._source.open(self._compression)
        for step in range(_SOUGHT_AT_ONCE, self._offset - length, _SOUGHT_AT_ONCE):
            file.seek(step)  # which in a compressed file takes as long as reading it
            report_progress()
        file.seek(self._offset - length)
        last = file.read(min(length, MAX_LINE_BYTES))
        if len(last) != length or zlib.crc32(last) != checksum:
            raise StateError(
                f"{self._source.name} has changed since the state was saved: line {self._line} ended at byte "
                f"{self._offset}, and is no longer there. Restore the file, or start without the state"
            )
        self._file = _as_lines(file)
        return self._file

    def _fail(self, error: BaseException) -> NoReturn:
        failure = self._source.close_after(error, f" after line {self._line}" if self._line else "")
        self._file = None
        self._is_given_up = isinstance(failure, UnreadableShard)
        if failure is error:
            raise error
        raise failure from None

    def _parse(self, text: str) -> T:
        raise NotImplementedError

    def _bad_line(self, what: str) -> ValueError:
        return ValueError(f"{self._source.name}, line {self._line}: {what}")


def _as_lines(file: BinaryIO) -> io.TextIOWrapper:
    """Latin-1 has one character for each byte, so this finds every kind of line end and keeps the offsets."""
    return io.TextIOWrapper(file, "latin-1", newline="")


class TextLines(_Lines[str]):
    """An iterator over a text file's lines, without their endings. It reads and resumes as `JsonLines` does.

    An uncompressed file that was cut anywhere looks whole.

    Args:
        path: A path or a URL.
        keep_blank: Also yields lines of nothing but ASCII whitespace.
        **options: The other arguments of `JsonLines`.
    """

    def __init__(self, path: str | os.PathLike[str], *, keep_blank: bool = False, **options: Any) -> None:
        super().__init__(path, **options)
        self._keep_blank = keep_blank

    def _parse(self, text: str) -> str:
        return text


class JsonLines(_Lines[Any]):
    """An iterator over the values of a JSON Lines file. It resumes by seeking to a byte offset.

    The file is UTF-8, with or without a byte order mark. Lines end in LF, CRLF or CR, have at most 64 MiB, and are
    left out if blank. It may be appended to, but a resume raises if the line before the offset has changed.

    It gives every row, or raises. No error or log line shows an option, a password or a URL's query.

    - A bad line raises `ValueError`, and costs only itself.
    - An outage that outlasts the retries raises `ConnectionError`, and the next `next()` tries again from there.
    - A file that is missing, truncated, damaged or replaced in mid-read raises one `OSError`, and then ends.
    - A file that was cut looks whole if the cut is between two lines or, if it is compressed, between two streams.
      Other damage shows only in a file that has checksums, which for zstd is its writer's choice.

    Args:
        path: A path, or a [URL or chain of URLs](reference.md#urls) for fsspec.
        compression: One of fsspec's names, or None. By default it goes by an ending of .gz, .zst, .zstd, .bz2 or .xz.
            A resume decompresses from the start of the file. A zstd file may need up to 2 GB for its window.
        retries: How often in a row a failing read is tried again. The pauses double from 0.05 s to 10 s, or are as
            long as the server's `Retry-After`, up to 300 s. A missing file and a refused permission are not tried
            again, nor is any other HTTP status than 408, 429, 500 and those from 502.
        storage_options: For fsspec's file system.
    """

    def _parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise self._bad_line(
                f"expected one JSON value, found {text[:60]!r} ({error.msg}: column {error.colno})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise self._bad_line(f"too large or too deeply nested for Python's JSON parser ({error})") from None
