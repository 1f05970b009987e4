"""Fetches only the parts of a Parquet file that are read, in few requests.

The file holds one *chunk* for each column of each row group. pyarrow asks for each chunk apart, which for a remote
file with many small ones would be a request each. So small chunks that lie side by side are fetched together.
"""

from __future__ import annotations

import bisect
import io
from typing import Any, BinaryIO

from .seekable import SeekableReader

_FETCHED_AT_ONCE = 1 << 22
_GAP_SHARE = 10  # Unwanted bytes between two chunks are fetched too, if they are under a tenth of the second.
_MAGIC = b"PAR1"


class ChunkReader(SeekableReader):
    """The file as pyarrow sees it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        self.metadata = self._read_footer()
        self._leaves: list[int] = []
        self._planned = range(0)  # the row groups that `_spans` are for
        self._spans: list[range] = []  # of bytes, in order
        self._fetched: dict[range, bytes] = {}

    def select(self, leaves: list[int]) -> None:
        """The numbers of the columns that will be read."""
        self._leaves = leaves

    def expect(self, group: int) -> None:
        """This row group is read next. Those after it are planned for too, until there is enough for a request."""
        if group in self._planned:
            return
        chunks: list[range] = []
        stop = group
        size = 0
        while stop < self.metadata.num_row_groups and size < _FETCHED_AT_ONCE:
            of_group = self.metadata.row_group(stop)
            added = [_bytes_of(of_group.column(leaf)) for leaf in self._leaves]
            chunks += added
            size += sum(map(len, added))
            stop += 1
        self._planned = range(group, stop)
        self._spans = _joined(sorted(chunks, key=lambda chunk: chunk.start))
        self._fetched = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, count: int = -1) -> bytes:
        start = self._position
        stop = self._size if count < 0 else min(start + count, self._size)
        before = bisect.bisect_right(self._spans, start, key=lambda span: span.start)
        if before and stop <= (span := self._spans[before - 1]).stop:
            if span not in self._fetched:
                self._fetched[span] = self._fetch(span.start, span.stop)
            data = self._fetched[span][start - span.start : stop - span.start]
        else:
            data = self._fetch(start, stop)
        self._position += len(data)
        return data

    def _fetch(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(max(0, stop - start))

    def _read_footer(self) -> Any:
        """pyarrow would fetch the last 64 KB for it, which can be more than a small column has."""
        import pyarrow.parquet

        end = self._fetch(max(0, self._size - 8), self._size)  # the footer's length, and the magic bytes
        start = self._size - len(end) - int.from_bytes(end[:4], "little")
        if not end.endswith(_MAGIC) or start < len(_MAGIC):
            raise ValueError("it does not end as a Parquet file does, so it is truncated, encrypted or something else")
        return pyarrow.parquet.read_metadata(io.BytesIO(_MAGIC + self._fetch(start, self._size - len(end)) + end))


def _bytes_of(chunk: Any) -> range:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def _joined(chunks: list[range]) -> list[range]:
    """Large chunks are left out, so that pyarrow reads those piece by piece."""
    spans: list[range] = []
    for chunk in (chunk for chunk in chunks if len(chunk) <= _FETCHED_AT_ONCE):
        is_near = spans and (chunk.start - spans[-1].stop) * _GAP_SHARE <= len(chunk)
        if is_near and chunk.stop - spans[-1].start <= _FETCHED_AT_ONCE:
            spans[-1] = range(spans[-1].start, max(chunk.stop, spans[-1].stop))
        else:
            spans.append(chunk)
    return spans
