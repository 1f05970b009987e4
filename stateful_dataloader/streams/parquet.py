"""`ParquetRows`, which reads a Parquet file row by row and resumes by seeking to a row group.

A Parquet file is a series of row groups, and each group holds one *chunk* of bytes for each column. The state names a
group and a row. To resume at group 2, row 300, the reader never fetches the groups 0 and 1, and decodes and drops the
first 300 rows of group 2.

pyarrow reads the file through `ChunkReader`, which keeps the number of requests to a remote file small.
"""

from __future__ import annotations

import bisect
import copy
import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.shards import RETURNED, returned_in
from ..engine.pools.heartbeat import report_progress
from ..errors import StateError, check_integer
from .connections import SeekableFile
from .faults import UnreadableShard
from .files import RETRIES, ShardFile

_LARGE_ROW = 1 << 16  # bytes; rows that are larger on average are decoded fewer at a time
_BUFFER_BYTES = 1 << 22  # pyarrow's read buffer. Without one, it reads a whole chunk at once.
_FETCHED_AT_ONCE = 1 << 22  # Small chunks are joined into requests of up to this many bytes.
_GAP_RATIO = 10  # Two chunks are joined across unwanted bytes if those are at most a tenth of the second chunk.
_MAGIC = b"PAR1"
_STATE_KEYS = ("group", "row", "layout")


class ParquetRows(Iterator[dict[str, Any]]):
    """An iterator over a Parquet file's rows, as dicts of Python values. It needs the `parquet` extra.

    Use it as the `read` of a `ShardedStream`. Only the columns that you ask for are fetched:

    ```python
    stream = ShardedStream(functools.partial(ParquetRows, columns=["text"]), paths)
    ```

    A resume checks that the row groups have the same sizes as before, and seeks to the one that was being read. A row
    may have up to 60 MB.

    Errors are as for `JsonLines`, and a page that fails its checksum counts as a damaged file. If the file was written
    without page checksums, damage may go unnoticed.

    Args:
        path: A path or a URL.
        columns: The columns to read, such as `["text", "meta.url"]`, or None for all. A missing one raises `KeyError`.
        retries: How many times in a row a failing read is tried again, as for `JsonLines`.
        storage_options: Options for fsspec's file system, such as credentials.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        columns: Sequence[str] | None = None,
        *,
        retries: int = RETRIES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list of names, got the string {columns!r}")
        self.path = os.fsdecode(path)
        self.columns = None if columns is None else list(columns)
        self._source = ShardFile(self.path, check_integer("retries", retries, least=0), storage_options)
        self._group = 0
        self._row = 0  # how many rows of the row group `_group` have been yielded
        self._layout = 0  # a checksum of the row groups' sizes, to notice a changed file at a resume; 0 until opened
        self._is_over = False  # The file has ended, or has been given up after an error.
        self._file: Any = None  # pyarrow's `ParquetFile`, while it is open
        self._chunks: ChunkReader | None = None
        self._batches: Iterator[Any] | None = None  # the rest of the row group, as pyarrow's record batches
        self._rows: deque[dict[str, Any]] = deque()  # rows that are decoded and not yet yielded
        self._returned: list[dict[str, Any]] = []  # the rows of a batch that failed, which are yielded again first

    def __next__(self) -> dict[str, Any]:
        if self._returned:
            return self._returned.pop(0)
        while not self._rows:
            if self._is_over:
                raise StopIteration
            self._run_or_close(self._advance)
        self._row += 1
        return self._rows.popleft()

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the file, and a checksum by which a resume recognises the file."""
        state = {"group": self._group, "row": self._row, "layout": self._layout, "over": self._is_over}
        return state | ({RETURNED: self._returned[:]} if self._returned else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved place. Raise `StateError` if the file's row groups have changed in size."""
        values: list[Any] = [state_dict.get(key) for key in _STATE_KEYS]
        if not all(type(value) is int and value >= 0 for value in values):
            raise StateError(f"a Parquet reader's state needs counts under {_STATE_KEYS}, found {values}")
        self.close()
        self._source.forget_version()
        self._group, self._row, self._layout = values
        self._is_over = bool(state_dict.get("over"))
        self._returned = returned_in(state_dict)
        if self._layout and not self._is_over:
            self._run_or_close(self._open)

    def close(self) -> None:
        """Close the file. The next `next()` opens it again at the same place."""
        self._file = self._chunks = self._batches = None
        self._rows = deque()
        self._source.close()

    def __getstate__(self) -> dict[str, Any]:
        closed: dict[str, Any] = {"_file": None, "_chunks": None, "_batches": None, "_rows": deque()}
        return vars(self) | closed | {"_returned": self._returned[:], "_source": copy.copy(self._source)}

    def _take_back(self, samples: list[dict[str, Any]]) -> None:
        """Take back the rows of a batch that failed, to yield them again before any others."""
        self._returned = samples + self._returned

    def _run_or_close(self, action: Callable[[], None]) -> None:
        """Call `action`. If it fails, close the file, and raise an error whose message holds no credentials."""
        try:
            action()
        except BaseException as error:
            failure = self._source.close_after(error, f" in row group {self._group}" if self._layout else "")
            # Drop `_batches` too: a generator that has raised is finished, which would look like the row group's end.
            self.close()
            # A missing column's `KeyError` must be raised unchanged. `_leaves` marks that case by setting `_is_over`.
            if self._is_over or failure is error:
                raise
            self._is_over = isinstance(failure, UnreadableShard)
            raise failure from None

    def _open(self) -> None:
        import pyarrow.parquet

        chunks = self._chunks = ChunkReader(self._source.open_for_random_access())
        metadata = chunks.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        layout = 1 + fingerprint([size for group in groups for size in (group.num_rows, group.total_byte_size)])
        if self._layout not in (0, layout):
            raise StateError(
                f"{self._source.name} has changed since the state was saved: its row groups have other sizes. "
                "Restore the file, or start without the state"
            )
        self._file = pyarrow.parquet.ParquetFile(
            chunks, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        chunks.select(self._leaves())
        self._layout = layout

    def _leaves(self) -> list[int]:
        """Return the numbers of the stored columns to read. A nested column is stored as one for each of its fields."""
        paths = self._file.reader.column_paths
        # For each stored column, the names that select it, such as ["meta", "meta.url"].
        names = [[".".join(path[: depth + 1]) for depth in range(len(path))] for path in paths]
        if self.columns is None:
            return list(range(len(names)))
        known = {name for of_leaf in names for name in of_leaf}
        if missing := [name for name in self.columns if name not in known]:  # pyarrow would ignore them.
            self._is_over = True
            raise KeyError(f"{self._source.name} has no columns {missing}, only {[of_leaf[-1] for of_leaf in names]}")
        wanted = set(self.columns)
        return [number for number, of_leaf in enumerate(names) if not wanted.isdisjoint(of_leaf)]

    def _advance(self) -> None:
        """Decode some more rows into `_rows`, or else move to the next row group, or note that the file has ended."""
        if self._file is None:
            self._open()
        if self._group >= self._file.num_row_groups:
            self.close()
            self._is_over = True
            return
        if self._batches is None:
            assert self._chunks is not None
            self._chunks.expect(self._group)
            self._batches = _batches_from(self._file, self._group, self._row, self.columns)
        if (batch := next(self._batches, None)) is not None:
            self._rows = deque(batch.to_pylist())
            return
        if self._row != (count := self._file.metadata.row_group(self._group).num_rows):
            raise EOFError(f"it has {self._row} of its {count} rows")
        self._batches = None
        self._group += 1
        self._row = 0


def _batches_from(file: Any, group: int, row: int, columns: list[str] | None) -> Iterator[Any]:
    """Yield the record batches of one row group, leaving out its first `row` rows."""
    # pyarrow fails if a nested column has over 2 GiB in one batch. The sizes in the metadata cannot rule that out,
    # since repeated values are stored compactly. So any file with a nested column is read in small batches.
    about = file.metadata.row_group(group)
    is_nested = any(len(path) > 1 for path in file.reader.column_paths)
    at_once = 32 if is_nested or about.total_byte_size > about.num_rows * _LARGE_ROW else 256
    # pyarrow's threads stay off: the loader's workers already run in parallel, and they are forked.
    for batch in file.iter_batches(at_once, [group], columns, use_threads=False):
        if row < len(batch):
            yield batch.slice(row) if row else batch
        else:
            report_progress()
        row = max(0, row - len(batch))


class ChunkReader(SeekableFile):
    """A wrapper of the Parquet file that fetches neighbouring small chunks in one request.

    pyarrow reads each chunk separately, which for a remote file would be one request each. So this is told in advance
    which columns and row groups will be read, and joins their chunks into *spans*. The first read inside a span fetches
    all of it. A read outside every span goes straight to the file.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        self.metadata = self._read_footer()
        self._leaves: list[int] = []
        self._planned = range(0)  # the row groups that `_spans` cover
        self._spans: list[range] = []  # sorted ranges of bytes, each of which is fetched in one request
        self._fetched: dict[range, bytes] = {}

    def select(self, leaves: list[int]) -> None:
        """Set the numbers of the stored columns that will be read."""
        self._leaves = leaves

    def expect(self, group: int) -> None:
        """Plan the byte ranges to fetch for this row group, and for enough later groups to fill a request."""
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
        """Fetch exactly the footer and return its metadata. pyarrow would fetch 64 KB, which can dwarf a column."""
        import pyarrow.parquet

        end = self._fetch(max(0, self._size - 8), self._size)  # the footer's length, and the magic bytes
        start = self._size - len(end) - int.from_bytes(end[:4], "little")
        if not end.endswith(_MAGIC) or start < len(_MAGIC):
            raise ValueError("it does not end as a Parquet file does, so it is truncated, encrypted or something else")
        return pyarrow.parquet.read_metadata(io.BytesIO(_MAGIC + self._fetch(start, self._size - len(end)) + end))


def _bytes_of(chunk: Any) -> range:
    """Return where a column chunk lies in the file, given its metadata."""
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def _joined(chunks: list[range]) -> list[range]:
    """Merge the sorted byte ranges of column chunks that lie close together, so that one request can fetch them.

    Large chunks are left out, for pyarrow to read piece by piece.
    """
    spans: list[range] = []
    for chunk in (chunk for chunk in chunks if len(chunk) <= _FETCHED_AT_ONCE):
        is_near = spans and (chunk.start - spans[-1].stop) * _GAP_RATIO <= len(chunk)
        if is_near and chunk.stop - spans[-1].start <= _FETCHED_AT_ONCE:
            spans[-1] = range(spans[-1].start, max(chunk.stop, spans[-1].stop))
        else:
            spans.append(chunk)
    return spans
