"""Makes `read` see one worker on one rank.

Hugging Face, webdataset and most hand-written streams keep only their worker's share. Inside `read` that would split
a shard which has been given to one worker already, and lose the rest of it.

torch has one worker info for the whole process, where other threads may be reading other streams. So it is not swapped
for each call. It is replaced once, by an object that answers according to who asks.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import torch_private
from ..engine.worker.context import WorkerInfo, current_sample, running, worker_info_of

T = TypeVar("T")

_started_by: weakref.WeakKeyDictionary[threading.Thread, OneReader] = weakref.WeakKeyDictionary()


class OneReader:
    """The calls that it runs see worker 0 of 1."""

    def __init__(self, hides_ranks: bool, seed: int | None) -> None:
        """`seed` stands in for the worker's, for a shard that several workers must read alike."""
        self.hides_ranks = hides_ranks
        self.context: Any = None
        self._changes: dict[str, Any] = {"id": 0, "num_workers": 1} | ({} if seed is None else {"seed": seed})
        self._torchs: object = None  # the info that it has last seen in torch

    def run(self, action: Callable[[], T]) -> T:
        info = torch.utils.data.get_worker_info()
        if info is not self._torchs:
            self._take_over(info)
        self.context = running.context
        token = current_sample.set(self)
        try:
            return action()
        finally:
            current_sample.reset(token)

    def info(self) -> WorkerInfo | None:
        info = worker_info_of(self.context)
        return info and dataclasses.replace(info, **self._changes) if self.is_in_its_worker() else info

    def is_in_its_worker(self) -> bool:
        """And not in a worker of a loader that `read` has made, which has inherited this object."""
        return torch.utils.data.get_worker_info() is self._torchs

    def _take_over(self, info: Any) -> None:
        if info is not None and not isinstance(info, _AskerDecides):
            info = _AskerDecides(info)
            torch_private.set_worker_info(info)
            _follow_new_threads()
        self._torchs = info


class _AskerDecides(torch_private.TorchWorkerInfo):
    """The worker's real info outside `read`, and one reader's inside it."""

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "_real", real)

    def __getattribute__(self, name: str) -> Any:
        reader = _asking_reader() if name in ("id", "num_workers", "seed") else None
        if reader is not None and reader._torchs is self and name in reader._changes:
            return reader._changes[name]
        return getattr(object.__getattribute__(self, "_real"), name)


def _asking_reader() -> OneReader | None:
    reader = current_sample.get()
    return reader if isinstance(reader, OneReader) else _started_by.get(threading.current_thread())


@functools.cache
def _follow_new_threads() -> None:
    """A thread that `read` starts must see one reader too. Python does not say who started one, so `start` notes it."""
    start = threading.Thread.start

    @functools.wraps(start)
    def noting_start(thread: threading.Thread) -> None:
        if reader := _asking_reader():
            _started_by[thread] = reader
        start(thread)

    threading.Thread.start = noting_start  # type: ignore[method-assign, assignment]


def reads_one_ranks_shard() -> bool:
    """Whether this is inside `read`, for a shard that no other rank will open."""
    reader = current_sample.get()
    return isinstance(reader, OneReader) and reader.hides_ranks
