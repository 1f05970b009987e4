"""`SharedList`, a list of records that worker processes read without copying it.

All of it lies in one block of shared memory: the records' pickles end to end, and then a table of their offsets. Two
pickles of 20 and 30 bytes are followed by 6 bytes of padding and the table [0, 20, 50].
"""

from __future__ import annotations

import array
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from ..errors import check_integer
from ..transport.codec import dumps, find_unpicklable
from ..transport.shared_file import SharedFile

T_co = TypeVar("T_co", covariant=True)

_OFFSET_BYTES = 8


class SharedList(Sequence[T_co]):
    """A read-only sequence of any picklable records, held once in shared memory.

    A forked worker that reads an ordinary list copies each page that it touches, because Python writes reference counts
    there. Here each record is stored as a pickle, and every access unpickles a new copy, so the workers' memory stays
    flat. Spawned workers are not sent the records, so they also start sooner. On Windows, each worker gets its own copy
    of the pickles.

    The list takes two file descriptors, and does not need `/dev/shm`. If you pickle it yourself, the pickle contains
    the records.

    Args:
        records: Any iterable. It is read once, so a generator never has all of its records in memory.

    Examples:
        >>> SharedList({"path": f"{number}.jpg"} for number in range(1000))[-1]
        {'path': '999.jpg'}
    """

    def __init__(self, records: Iterable[T_co] = ()) -> None:
        offsets = array.array("Q", [0])
        self._file = SharedFile(_chunks(records, offsets))
        self._length = len(offsets) - 1
        self._find_offsets()

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> T_co: ...

    @overload
    def __getitem__(self, index: slice) -> list[T_co]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return list(map(self._load, range(self._length)[index]))
        position = check_integer("an index", index)
        if not -self._length <= position < self._length:
            raise IndexError(f"index {position} is out of range for a SharedList of {self._length} records")
        return self._load(position % self._length)

    def __iter__(self) -> Iterator[T_co]:
        return map(self._load, range(self._length))

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} records, {self.nbytes} bytes>"

    @property
    def nbytes(self) -> int:
        """The size of the list's shared memory, in bytes."""
        return len(self._file.memory)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_offsets"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find_offsets()

    def _find_offsets(self) -> None:
        self._offsets = self._file.memory[-_OFFSET_BYTES * (self._length + 1) :].cast("Q")

    def _load(self, position: int) -> Any:
        return pickle.loads(self._file.memory[self._offsets[position] : self._offsets[position + 1]])


def _chunks(records: Iterable[object], offsets: array.array[int]) -> Iterator[bytes]:
    """Yield the contents of the shared memory, piece by piece. Each pickle's end is appended to `offsets`."""
    for number, record in enumerate(records):
        try:
            pickled = dumps(record)
        except Exception as cause:
            path = find_unpicklable(record, f"records[{number}]")
            raise TypeError(f"a SharedList holds pickles, but {path} cannot be pickled: {cause}") from cause
        offsets.append(offsets[-1] + len(pickled))
        yield pickled
    yield bytes(-offsets[-1] % _OFFSET_BYTES)  # padding, to align the table
    yield offsets.tobytes()
