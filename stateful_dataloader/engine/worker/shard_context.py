"""Makes a `ShardedStream`'s `read` function see one worker on one rank.

Hugging Face, webdataset and most hand-written streams keep only their worker's share of the data. Inside `read`, that
would split a shard which belongs to one worker already, and the rest of the shard would be lost. So in worker 2 of 4:

    reader = ShardContext(hides_ranks=True, seed=None)
    reader.run(lambda: torch.utils.data.get_worker_info().num_workers)    # 1
    torch.utils.data.get_worker_info().num_workers                        # 4

torch keeps one worker info for the whole process, and other threads may be reading other streams. So the info cannot be
swapped around each call. It is replaced once, by an `InfoByAsker`, whose answer depends on who asks:

| who asks, while a shard is open                           | is told                                              |
|-----------------------------------------------------------|------------------------------------------------------|
| `read`, or a thread that runs in a copy of its context    | worker 0 of 1                                        |
| other code on the worker's own threads                    | the real worker                                      |
| a user's thread, if the dataset is the `ShardedStream`    | worker 0 of 1, since there is no other stream        |
| a user's thread, if the `ShardedStream` is in a wrapper   | an error: Python does not say who started a thread   |
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch

from ... import torch_private
from ...errors import logger
from ...protocols import sharding_of
from .context import WorkerContext, WorkerInfo, current_sample, running, worker_info_of

T = TypeVar("T")

_UNKNOWN_THREAD = (
    "a thread asked for the number of workers while a ShardedStream inside the dataset had a shard open. If `read` "
    "started the thread, it must see one worker, and otherwise all of them; the wrong answer would lose or repeat "
    "data. In `read`, give the thread contextvars.copy_context().run as its target. Elsewhere, use nodes.Prefetcher, "
    "or ask before the thread starts; a ShardedStream asks in iter()"
)


class ShardContext:
    """Runs the calls that read one shard, so that they see worker 0 of 1."""

    def __init__(self, hides_ranks: bool, seed: int | None) -> None:
        """Prepare to run a `ShardedStream`'s `read` function, which the user supplies, on one shard.

        `hides_ranks` says that no other rank opens this shard, so `read` must not split it by rank. `seed` replaces the
        worker's seed, for a shard whose samples several workers must get in the same order.
        """
        self.hides_ranks = hides_ranks
        self.context: Any = None
        self.torch_info: object = None  # torch's worker info as of the last `run`
        self._readers = _Readers()
        self._changes: dict[str, Any] = {"id": 0, "num_workers": 1} | ({} if seed is None else {"seed": seed})

    def run(self, action: Callable[[], T]) -> T:
        if torch.utils.data.get_worker_info() is not self.torch_info:
            self._take_over()
        self.context = running.context
        token = current_sample.set(self)
        try:
            result = action()
        finally:
            current_sample.reset(token)
        if self._readers.has_refused:
            # Another thread asked for `num_workers` and got an error (see `_Readers.refuse`). If it was fetching data
            # for `action`, its death could be mistaken for the end of the shard. So raise the error here too.
            self._readers.repeat_refusal()
        return result

    def close(self) -> None:
        self._readers.discard(self)

    def show(self, name: str, real: Any) -> Any:
        """Return the worker info's field `name` as a `ShardedStream`'s `read` sees it, given its `real` value."""
        return self._changes.get(name, real)

    def show_unknown_thread(self, name: str, real: Any) -> Any:
        """Return the worker info's field `name` to a user's thread that asks for it while a shard is open.

        If the `ShardedStream`'s `read` function started the thread, it must see `num_workers=1`, and otherwise the real
        count. Python cannot tell which, and a wrong guess would lose or repeat data, so this raises if the two differ.
        """
        if name == "num_workers" and real > 1:
            self._readers.refuse()
        return real

    def info(self) -> WorkerInfo | None:
        """Return what this package's `get_worker_info()` gives inside a `ShardedStream`'s `read` function."""
        info = worker_info_of(self.context)
        if info is None or not self.answers_for(torch.utils.data.get_worker_info()):
            return info
        return dataclasses.replace(info, **{name: self.show(name, getattr(info, name)) for name in self._changes})

    def answers_for(self, torch_info: object) -> bool:
        """Whether `torch_info` is the worker info of the worker that has this shard open.

        If the user's `read` function starts a DataLoader of its own, that loader's forked workers inherit this object.
        They must see their real ids, and not worker 0 of 1.
        """
        return torch_info is None or (type(torch_info) is InfoByAsker and _readers_of(torch_info) is self._readers)

    def _take_over(self) -> None:
        """Replace torch's worker info with an `InfoByAsker`, unless that is done, and register this shard as open."""
        info = torch.utils.data.get_worker_info()
        if info is not None:
            if type(info) is not InfoByAsker:
                info = InfoByAsker(info, _Readers())
                torch_private.set_worker_info(info)
            self._readers = _readers_of(info)
            self._readers.add(self)
        self.torch_info = info


class OldRulesShardContext(ShardContext):
    """Lets a `ShardedStream`'s `read` function see the real worker info, instead of worker 0 of 1.

    Checkpoint formats 1 to 3 showed `read` the real worker, so an epoch resumed from one must do so too, to be exact.
    """

    def __init__(self) -> None:
        super().__init__(hides_ranks=False, seed=None)

    def show(self, name: str, real: Any) -> Any:
        if name == "num_workers" and real > 1:
            _log_old_split()
        return real

    show_unknown_thread = show


@functools.cache
def _log_old_split() -> None:
    logger.warning(
        "This epoch began under an earlier release and goes on as it would have, so `read` sees all the workers. If it "
        "splits its shard among them, rows are missing until the next epoch. To leave an endless one, take a "
        "batch from it and then call iter() again"
    )


class InfoByAsker(torch_private.TorchWorkerInfo):
    """Replaces torch's worker info: a `ShardedStream`'s `read` sees worker 0 of 1, and other code the real worker."""

    def __init__(self, real: Any, readers: _Readers) -> None:
        object.__setattr__(self, "_real", real)
        object.__setattr__(self, "_readers", readers)

    def __getattribute__(self, name: str) -> Any:
        info = object.__getattribute__(self, "_real")
        real = getattr(info, name)
        if name not in ("id", "num_workers", "seed"):
            return real
        reader = current_sample.get()
        if isinstance(reader, ShardContext):
            return reader.show(name, real) if reader.answers_for(self) else real
        if reader is not None or _is_workers_thread() or (reader := _readers_of(self).any_open()) is None:
            return real
        return reader.show(name, real) if sharding_of(info.dataset) else reader.show_unknown_thread(name, real)


class _Readers:
    """The shards that are open in one worker, or in all the copies of a `Partitioned` stream in one process."""

    def __init__(self) -> None:
        self._open: weakref.WeakValueDictionary[int, ShardContext] = weakref.WeakValueDictionary()  # keyed by `id()`
        self.has_refused = False

    def add(self, reader: ShardContext) -> None:
        self._open[id(reader)] = reader

    def discard(self, reader: ShardContext) -> None:
        self._open.pop(id(reader), None)

    def refuse(self) -> NoReturn:
        """Raise in a user's thread that asks for `num_workers` while a `ShardedStream` has a shard open.

        The answer is 1 if the stream's `read` function started the thread, and the real count otherwise, but Python
        cannot tell which. The error may only kill that thread, so `has_refused` makes the worker raise it as well.
        """
        self.has_refused = True
        raise RuntimeError(_UNKNOWN_THREAD)

    def repeat_refusal(self) -> NoReturn:
        self.has_refused = False
        raise RuntimeError(_UNKNOWN_THREAD)

    def any_open(self) -> ShardContext | None:
        return next(filter(None, (reference() for reference in self._open.valuerefs())), None)


def _is_workers_thread() -> bool:
    """Whether the current thread is known to be the loader's or the main thread, and not one that a user started."""
    return running.context is not None or running.reads_ahead or threading.current_thread() is threading.main_thread()


def _readers_of(info: object) -> _Readers:
    """Return the open shards of an `InfoByAsker`, bypassing its `__getattribute__`."""
    readers: _Readers = object.__getattribute__(info, "_readers")
    return readers


def share_among_copies(contexts: Iterable[WorkerContext]) -> None:
    """Let the copies of a `Partitioned` stream in one process share one record of open shards.

    Each copy installs its own worker info in torch while it makes a batch. But a thread started by one copy's `read`
    function may call `get_worker_info()` during another copy's turn, and its shard must be found then too.
    """
    readers = _Readers()
    for context in contexts:
        context.replace_torch_info(InfoByAsker(context.torch_info, readers))


def reads_one_ranks_shard() -> bool:
    """Whether the caller is inside a `ShardedStream`'s `read` function, for a shard that no other rank will open."""
    reader = current_sample.get()
    return isinstance(reader, ShardContext) and reader.hides_ranks
