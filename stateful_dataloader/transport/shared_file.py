"""Bytes that are written once, and that every worker then reads from the same pages of memory."""

from __future__ import annotations

import mmap
import sys
import tempfile
import weakref
from collections.abc import Iterable
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import IO, Any

from .memory import open_nameless

_BUFFER_BYTES = 1 << 20


class SharedFile:
    """Read-only bytes, available as `memory`, in a file that has no name and so is never left behind.

    Pickling it to start a process passes the file on, except on Windows. Any other pickle holds a copy of the bytes.
    """

    memory: memoryview

    def __init__(self, chunks: Iterable[bytes]) -> None:
        """Write `chunks` to a new file and map it. They must hold at least one byte: an empty file cannot be mapped."""
        file: IO[bytes] = open_nameless() if sys.platform == "linux" else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._own(file)
        with open(file.fileno(), "wb", _BUFFER_BYTES, closefd=False) as writer:
            writer.writelines(chunks)
        # Map every page in this process. If only one worker had mapped a page, it would count as that worker's memory.
        if sys.platform == "linux":
            self._map(flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, prot=mmap.PROT_READ)
        else:
            self._map(access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None or sys.platform == "win32":
            return SharedFile, ([self.memory.tobytes()],)
        return _inherit, (reduction.DupFd(self._file.fileno()),)

    def __deepcopy__(self, memo: object) -> SharedFile:
        return self

    def _own(self, file: IO[bytes]) -> None:
        """Keep `file` open for as long as this object lives."""
        self._file = file
        weakref.finalize(self, file.close).atexit = False

    def _map(self, **how: int) -> None:
        self.memory = memoryview(mmap.mmap(self._file.fileno(), 0, **how))


def _inherit(descriptor: Any) -> SharedFile:
    """Rebuild a `SharedFile` in a new process, from the descriptor that it was passed."""
    shared = SharedFile.__new__(SharedFile)
    shared._own(open(descriptor.detach(), "rb", buffering=0))  # noqa: SIM115
    shared._map(access=mmap.ACCESS_READ)
    return shared
