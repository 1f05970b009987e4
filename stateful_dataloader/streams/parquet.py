"""A reader of Parquet files that resumes by seeking to a row group."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..checkpoint.fingerprint import fingerprint
from ..errors import StateError
from ..integers import check_integer
from .files import RETRIES, ShardFile, is_the_files_fault

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 20  # Without it, a whole column of a row group is read at once.
_STATE_KEYS = ("group", "row", "layout")


class ParquetRows(Iterator[dict[str, Any]]):
    """An iterator over a Parquet file's rows, as dicts of Python values. It needs the `parquet` extra.

    A resume checks the sizes of the row groups, and seeks to one. A missing or damaged file raises one `OSError`, and
    then ends.

    Args:
        path: A path or a URL.
        columns: The only ones to read. One that is not there is a `KeyError`.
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
        self._batches: Iterator[Any] | None = None
        self._rows: deque[dict[str, Any]] = deque()

    def __next__(self) -> dict[str, Any]:
        while not self._rows:
            if self._is_over:
                raise StopIteration
            self._guarded(self._read_on)
        self._row += 1
        return self._rows.popleft()

    def state_dict(self) -> dict[str, Any]:
        """The place in the file, and what shows that it is the same file."""
        return {"group": self._group, "row": self._row, "layout": self._layout, "over": self._is_over}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from that place."""
        values: list[Any] = [state_dict.get(key) for key in _STATE_KEYS]
        if not all(type(value) is int and value >= 0 for value in values):
            raise StateError(f"a Parquet reader's state needs counts under {_STATE_KEYS}, found {values}")
        self.close()
        self._group, self._row, self._layout = values
        self._is_over = bool(state_dict.get("over"))
        if self._layout and not self._is_over:
            self._guarded(self._open)

    def close(self) -> None:
        """Close the file. Reading on opens it again."""
        file = self._file
        self._file = self._batches = None
        self._rows = deque()
        if file is not None:
            file.close(force=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None, "_batches": None, "_rows": deque()}

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:
            self.close()  # A reader of batches that has raised would look like the end of its group.
            if self._is_over or not is_the_files_fault(error):
                raise
            self._is_over = True
            where = f" in row group {self._group}" if self._layout else ""
            raise self._source.given_up(error, where) from error

    def _open(self) -> None:
        import pyarrow.parquet

        file = self._file = pyarrow.parquet.ParquetFile(
            self._source.open(), buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        layout = 1 + fingerprint([size for group in groups for size in (group.num_rows, group.total_byte_size)])
        if self._layout not in (0, layout):
            raise StateError(
                f"{self.path} has changed since the state was saved: its row groups have other sizes. "
                "Restore the file, or start without the state"
            )
        names = file.schema_arrow.names
        if missing := [name for name in self.columns or () if not {name, name.partition(".")[0]} & {*names}]:
            self._is_over = True
            raise KeyError(f"{self.path} has no columns {missing}, only {names}")  # pyarrow would leave them out
        self._layout = layout

    def _read_on(self) -> None:
        if self._file is None:
            self._open()
        if self._group >= self._file.num_row_groups:
            self.close()
            self._is_over = True
            return
        if self._batches is None:
            self._batches = self._batches_from(self._file, self._group, self._row, self.columns)
        batch = next(self._batches, None)
        if batch is None:
            self._batches = None
            self._group += 1
            self._row = 0
        else:
            self._rows = deque(batch.to_pylist())

    @staticmethod
    def _batches_from(file: Any, group: int, row: int, columns: list[str] | None) -> Iterator[Any]:
        # No threads, since a loader's workers are the parallelism, and are forked.
        for batch in file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
            if row < len(batch):
                yield batch.slice(row)
            row = max(0, row - len(batch))
