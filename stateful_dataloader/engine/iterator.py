"""What `iter(loader)` returns."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from .. import torch_private
from .passes import Pass
from .run import Run
from .scheduler import END
from .settings import Settings


class LoaderIterator(Iterator[Any]):
    def __init__(self, run: Run, settings: Settings) -> None:
        self._run, self.generation = run, run.generation
        self._release: weakref.finalize[Any, Any] | None = None
        self.restart(settings)

    def restart(self, settings: Settings) -> None:
        """Move on to the next pass, as torch's one iterator does with persistent workers."""
        self._settings = settings
        self._pass: Pass | None = None  # once a batch has been asked for
        self._started: Pass | None = None
        # After a load the first `next()` starts the pass, because some trainers call `set_epoch` after `iter`.
        if self._run.awaits_start:
            self._run.prepare(settings)
        else:
            self._started = self._start()

    def __next__(self) -> Any:
        if self.generation != self._run.generation:
            raise RuntimeError(
                "this iterator was made before load_state_dict() or close(), and is out of date; "
                "call iter(loader) again"
            )
        current = self._pass or self._take_up()
        if current.ledger.finished:
            raise StopIteration
        if torch_private.profiler_is_on():
            with torch.profiler.record_function("enumerate(DataLoader)#StatefulDataLoader.__next__"):
                batch, ledger = current.advance()
        else:
            batch, ledger = current.advance()
        # Python runs signal handlers and switches threads at calls. With none between here and the return,
        # no checkpoint can count a batch that the caller does not get.
        current.ledger, current.moment = ledger, None
        if batch is not END:
            return batch
        self._run.end(current)
        raise StopIteration

    def __len__(self) -> int:
        settings = self._settings
        return len(settings.sampler if settings.batch_sampler is None else settings.batch_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled; save loader.state_dict() instead")

    def _take_up(self) -> Pass:
        if self._started:
            self._run.note_first_batch(self._started)
            self._pass = self._started
        else:
            self._pass, self._run.awaits_start = self._start(), False
        return self._pass

    def _start(self) -> Pass:
        started = self._run.start(self._settings)
        if self._release:
            self._release.detach()
        self._release = weakref.finalize(self, _release, started, os.getpid())
        self._release.atexit = False
        return started


def _release(current: Pass, pid: int) -> None:
    if os.getpid() == pid:  # and not in a forked child, which owns none of it
        current.release()
