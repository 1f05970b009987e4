"""Readers of line-based files that resume by seeking to a byte offset."""

from __future__ import annotations

import io
import json
import os
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from ..errors import StateError

T = TypeVar("T")

MAX_LINE_BYTES = 1 << 26
_STATE_KEYS = ("offset", "line", "last_length", "last_checksum")


class _Lines(Iterator[T]):
    """The file is open only from the first line that is asked for until the last."""

    _file: io.TextIOWrapper | None = None
    _keep_blank = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._offset = 0
        self._line = 0
        self._last = b""  # the line that ends at the offset, by which a resume recognises the file

    def __next__(self) -> T:
        while raw := self._read_line():
            content = raw.removeprefix(BOM_UTF8) if self._line == 1 else raw
            if content.strip() or (self._keep_blank and content):
                try:
                    return self._parse(content.rstrip(b"\r\n").decode())
                except UnicodeDecodeError as error:
                    raise self._bad_line(f"not UTF-8 ({error}). Decompress or convert the file") from None
        self.close()
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        values = self._offset, self._line, len(self._last), zlib.crc32(self._last)
        return dict(zip(_STATE_KEYS, values, strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        values: list[Any] = [state_dict.get(key) for key in _STATE_KEYS]
        offset, line, length, checksum = values
        if not all(type(value) is int and value >= 0 for value in values) or length > offset:
            raise StateError(f"a line reader's state needs counts under {_STATE_KEYS}, found {values}")
        with open(self.path, "rb") as file:
            file.seek(offset - length)
            last = file.read(min(length, MAX_LINE_BYTES))
        if len(last) != length or zlib.crc32(last) != checksum:
            raise StateError(
                f"{self.path} has changed since the state was saved: line {line} ended at byte {offset}, and "
                "is no longer there. Restore the file, or start without the state"
            )
        self.close()
        self._offset = offset
        self._line = line
        self._last = last

    def close(self) -> None:
        """Close the file. Reading on opens it again."""
        if self._file is not None:
            self._file.close()
            self._file = None

    __del__ = close

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None}

    def _read_line(self) -> bytes:
        if self._file is None:
            file = open(self.path, "rb")  # noqa: SIM115 - it stays open between calls
            file.seek(self._offset)
            # Latin-1 has one character for each byte, so this finds every kind of line end and keeps the offsets.
            self._file = io.TextIOWrapper(file, "latin-1", newline="")
        raw = self._file.readline(MAX_LINE_BYTES + 1).encode("latin-1")
        if len(raw) > MAX_LINE_BYTES:
            self.close()
            raise ValueError(
                f"{self.path}, line {self._line + 1}: longer than {MAX_LINE_BYTES} bytes. Put one sample on each line"
            )
        if raw:
            self._offset += len(raw)
            self._line += 1
            self._last = raw
        return raw

    def _parse(self, text: str) -> T:
        raise NotImplementedError

    def _bad_line(self, what: str) -> ValueError:
        return ValueError(f"{self.path}, line {self._line}: {what}")


class TextLines(_Lines[str]):
    """An iterator over a UTF-8 file's lines, without their endings. Blank ones are left out unless `keep_blank`."""

    def __init__(self, path: str | os.PathLike[str], *, keep_blank: bool = False) -> None:
        super().__init__(path)
        self._keep_blank = keep_blank

    def _parse(self, text: str) -> str:
        return text


class JsonLines(_Lines[Any]):
    """An iterator over the values of a JSON Lines file. After a bad line's `ValueError` it goes on with the next."""

    def _parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise self._bad_line(
                f"expected one JSON value, found {text[:60]!r} ({error.msg}: column {error.colno})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise self._bad_line(f"too large or too deeply nested for Python's JSON parser ({error})") from None
