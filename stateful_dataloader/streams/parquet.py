"""A reader of Parquet files that resumes by seeking to a row group."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.shards import RETURNED, returned_in
from ..engine.pools.heartbeat import report_progress
from ..errors import StateError, check_integer
from .faults import UnreadableShard
from .files import RETRIES, ShardFile
from .parquet_chunks import ChunkReader

_LARGE_ROW = 1 << 16  # bytes
_BUFFER_BYTES = 1 << 22  # Without it, a whole column of a row group is read at once.
_STATE_KEYS = ("group", "row", "layout")


class ParquetRows(Iterator[dict[str, Any]]):
    """An iterator over a Parquet file's rows, as dicts of Python values. It needs the `parquet` extra.

    A resume checks the sizes of the row groups, and seeks to one. Only the columns that are read are fetched. A row
    may have up to 60 MB. Errors are as for `JsonLines`, and a page that fails its checksum is damage. A file that was
    written without page checksums can be damaged and not show it.

    Args:
        path: A path or a URL.
        columns: The only ones to read, such as `["text", "meta.url"]`. One that is not there is a `KeyError`.
        retries: As for `JsonLines`.
        storage_options: For fsspec's file system.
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
        self._row = 0  # in that group
        self._layout = 0  # a checksum of the groups' sizes, by which a resume recognises the file; 0 until it is opened
        self._is_over = False
        self._file: Any = None
        self._chunks: ChunkReader | None = None
        self._batches: Iterator[Any] | None = None
        self._rows: deque[dict[str, Any]] = deque()
        self._returned: list[dict[str, Any]] = []  # the rows of a batch that failed

    def __next__(self) -> dict[str, Any]:
        if self._returned:
            return self._returned.pop(0)
        while not self._rows:
            if self._is_over:
                raise StopIteration
            self._guarded(self._read_on)
        self._row += 1
        return self._rows.popleft()

    def state_dict(self) -> dict[str, Any]:
        """The place in the file, and what shows that it is the same file."""
        state = {"group": self._group, "row": self._row, "layout": self._layout, "over": self._is_over}
        return state | ({RETURNED: self._returned[:]} if self._returned else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from that place."""
        values: list[Any] = [state_dict.get(key) for key in _STATE_KEYS]
        if not all(type(value) is int and value >= 0 for value in values):
            raise StateError(f"a Parquet reader's state needs counts under {_STATE_KEYS}, found {values}")
        self.close()
        self._source.forget_version()
        self._group, self._row, self._layout = values
        self._is_over = bool(state_dict.get("over"))
        self._returned = returned_in(state_dict)
        if self._layout and not self._is_over:
            self._guarded(self._open)

    def close(self) -> None:
        """Close the file. Reading on opens it again."""
        self._file = self._chunks = self._batches = None
        self._rows = deque()
        self._source.close()

    def __getstate__(self) -> dict[str, Any]:
        closed: dict[str, Any] = {"_file": None, "_chunks": None, "_batches": None, "_rows": deque()}
        return vars(self) | closed | {"_returned": self._returned[:], "_source": copy.copy(self._source)}

    def _take_back(self, samples: list[dict[str, Any]]) -> None:
        self._returned = samples + self._returned

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:
            failure = self._source.close_after(error, f" in row group {self._group}" if self._layout else "")
            self.close()  # A reader of batches that has raised would look like the end of its group.
            if self._is_over or failure is error:
                raise
            self._is_over = isinstance(failure, UnreadableShard)
            raise failure from None

    def _open(self) -> None:
        import pyarrow.parquet

        chunks = self._chunks = ChunkReader(self._source.open_for_parts())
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
        """The numbers of the stored columns that are read. A nested column is stored as one for each of its fields."""
        paths = self._file.reader.column_paths
        names = [[".".join(path[: depth + 1]) for depth in range(len(path))] for path in paths]
        if self.columns is None:
            return list(range(len(names)))
        known = {name for of_leaf in names for name in of_leaf}
        if missing := [name for name in self.columns if name not in known]:  # pyarrow would leave them out
            self._is_over = True
            raise KeyError(f"{self._source.name} has no columns {missing}, only {[of_leaf[-1] for of_leaf in names]}")
        wanted = set(self.columns)
        return [number for number, of_leaf in enumerate(names) if not wanted.isdisjoint(of_leaf)]

    def _read_on(self) -> None:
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
    # pyarrow fails on a nested column with over 2 GiB in one batch, and repeated values hide its size in the file.
    about = file.metadata.row_group(group)
    is_nested = any(len(path) > 1 for path in file.reader.column_paths)
    at_once = 32 if is_nested or about.total_byte_size > about.num_rows * _LARGE_ROW else 256
    # No threads, since a loader's workers are the parallelism, and are forked.
    for batch in file.iter_batches(at_once, [group], columns, use_threads=False):
        if row < len(batch):
            yield batch.slice(row) if row else batch
        else:
            report_progress()
        row = max(0, row - len(batch))
