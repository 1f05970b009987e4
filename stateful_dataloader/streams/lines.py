"""`JsonLines` and `TextLines`, which read a file line by line and resume by seeking to a byte offset.

The state also describes the last line that was read, so that a resume notices if the file has changed. After two lines
of a file that begins with the bytes `1`, LF, `22`, LF, it is:

    {"offset": 5, "line": 2, "last_length": 3, "last_checksum": <the CRC-32 of bytes 2 to 4>}

A resume seeks to byte 2, checks those three bytes, and reads on.
"""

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
_SEEK_STEP = 1 << 20  # bytes between two reports of progress, while a resume seeks
_RECOGNISED_BYTES = 4096  # how much of the end of an overlong line a resume compares, to notice a changed file


class _Lines(Iterator[T]):
    """The base of the line readers. A subclass adds `_parse`.

    The file is opened at the first `next()` or at a load, and closed after the last line.
    """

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
        self._returned: list[T] = []  # the rows of a batch that failed, which are yielded again first
        self._is_given_up = False  # The file is missing or damaged. That was raised once, and the reader has ended.
        self._is_in_long_line = False  # The offset is inside an overlong line, whose rest is still to be skipped.
        self._offset = 0  # in bytes, after decompression
        self._line = 0  # lines read so far, blank ones included
        self._last = b""  # the line that ends at the offset; a resume compares its checksum to notice a changed file
        # The length and checksum of that line, from a loaded state. They stand in for `_last` until a line is read.
        self._loaded_last: tuple[int, int] | None = None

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
                self._open()  # Raises if the file has changed. It is left open, since seeking again could be slow.
            except BaseException as error:
                self._fail(error)

    def close(self) -> None:
        """Close the file. The next `next()` opens it again at the same place."""
        if self._file is not None:
            self._file = None
            self._source.close()

    __del__ = close

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None, "_returned": self._returned[:], "_source": copy.copy(self._source)}

    def _take_back(self, samples: list[T]) -> None:
        """Take back the rows of a batch that failed, to yield them again before any others."""
        self._returned = samples + self._returned

    def _read_line(self) -> bytes:
        """Return the next line with its ending, or b"" at the end. An overlong line raises, and is then skipped."""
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
        """Read to the end of the line, but at most one byte more than a line may have, and move the offset on."""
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
        """Return the length and the checksum of the line that ends at the offset."""
        return self._loaded_last or (len(self._last), zlib.crc32(self._last))

    def _open(self) -> io.TextIOWrapper:
        """Open the file at the offset. Raise `StateError` if the line before the offset has changed."""
        length, checksum = self._describe_last()
        file = self._source.open(self._compression)
        for step in range(_SEEK_STEP, self._offset - length, _SEEK_STEP):
            file.seek(step)  # Seeking in a compressed file is slow, so report progress to `stall_timeout` on the way.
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
        """Close the file after a failed read, and raise an error whose message holds no credentials."""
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
    """Wrap `file` so that `readline` finds LF, CRLF and CR. Latin-1 maps bytes one to one, so offsets stay right."""
    return io.TextIOWrapper(file, "latin-1", newline="")


class TextLines(_Lines[str]):
    """An iterator over a text file's lines, without their endings. It reads and resumes as `JsonLines` does.

    An uncompressed text file has nothing to mark its end, so truncation cannot be detected, even inside a line.

    Args:
        path: A path or a URL.
        keep_blank: Also yield lines that are empty or have only ASCII whitespace.
        **options: `compression`, `retries` and `storage_options`, as for `JsonLines`.
    """

    def __init__(self, path: str | os.PathLike[str], *, keep_blank: bool = False, **options: Any) -> None:
        super().__init__(path, **options)
        self._keep_blank = keep_blank

    def _parse(self, text: str) -> str:
        return text


class JsonLines(_Lines[Any]):
    """An iterator over the values in a JSON Lines file. It resumes by seeking to a byte offset.

    Use it as the `read` of a `ShardedStream`:

    ```python
    local = ShardedStream(JsonLines, sorted(Path("corpus").glob("*.jsonl.gz")))

    read = functools.partial(JsonLines, storage_options={"anon": True})
    remote = ShardedStream(read, [f"s3://bucket/{number}.jsonl.zst" for number in range(100)])
    ```

    The file must be UTF-8, with or without a byte order mark. A line ends in LF, CRLF or CR, and has at most 64 MiB.
    Blank lines are skipped. You may append to the file, but a resume raises if the last line that was read has changed.

    Args:
        path: A path, or a [URL or chain of URLs](streams.md#urls) for fsspec.
        compression: One of fsspec's names, or None. The default goes by the ending: .gz, .zst, .zstd, .bz2 or .xz. A
            resume decompresses from the start of the file. A zstd file may need up to 2 GB of memory for its window.
        retries: How many times in a row a failing read is tried again. The pause doubles from 0.05 s up to 10 s, or is
            as long as the server's `Retry-After`, up to 300 s. A missing file or a refused permission is not retried.
            The HTTP statuses that are retried are 202, 408, 429, 500, and 502 and above.
        storage_options: Options for fsspec's file system, such as credentials.

    **Errors.** The reader yields every row or raises, and you may call `next()` again after an error:

    - A bad line raises `ValueError`. Reading goes on with the next line.
    - An outage that outlasts the retries raises `ConnectionError`. Reading tries again from the same place.
    - A file that is missing, truncated, damaged, or replaced in mid-read raises `OSError` once. The reader then ends.

    No error or log line shows an option, a password or a URL's query.

    **What cannot be detected.** A truncated file looks whole if the cut is between two lines or, in a compressed file,
    between two compressed streams. Other damage shows only if the file has checksums, which in zstd are optional.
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
