"""A thread that waits for the next batch and stages it, while the trainer computes."""

from __future__ import annotations

import atexit
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import ClassVar

from ..transport.staging import Staged, Stager
from .crew import Crew
from .hosts import HostDied
from .messages import Reply

_GLANCE = 0.05  # seconds that it waits on the crew at a time, and so the most that a recall can take
_PATIENCE = 5.0  # seconds that closing waits for the batch in hand


class _Errand:
    """One reply on its way to being staged. `done` is held until that has happened or has been given up."""

    def __init__(self, reply: Reply | None = None) -> None:
        self.reply = reply
        self.staged: Staged | None = None
        self.error: BaseException | None = None
        self.done = threading.Lock()  # An Event runs Python code, in which a Ctrl-C can leave its lock held.
        self.done.acquire()


class Lookout:
    """The crew is the thread's from `watch` until `recall`, and the trainer's at all other times."""

    started: ClassVar[weakref.WeakSet[Lookout]] = weakref.WeakSet()

    def __init__(self, stager: Stager) -> None:
        self._stager = stager
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._using_crew = threading.RLock()  # reentrant, for a finalizer that closes the loader in the thread
        self._watched: _Errand | None = None  # until it is recalled
        self._ahead: _Errand | None = None
        self._trouble: tuple[Crew, BaseException] | None = None

    def watch(self, crew: Crew, lane: int | None) -> None:
        errand = self._watched = self._ahead = _Errand()
        self._submit(functools.partial(self._watch, errand, crew, lane))

    def recall(self) -> None:
        """Take the crew back, and deal here with what went wrong meanwhile: only the trainer starts workers."""
        self._stop_watching()
        trouble, self._trouble = self._trouble, None
        if trouble is not None:
            crew, error = trouble
            if not isinstance(error, HostDied):
                raise error
            crew.recover(error)

    def staged(self, reply: Reply) -> Staged:
        """The reply's batch, which the thread stages now if it has not seen it yet."""
        errand, self._ahead = self._ahead, None
        if errand is None or errand.reply is not reply:
            errand = _Errand(reply)
            self._submit(functools.partial(self._stage, errand))
        errand.done.acquire()
        if errand.error is None:
            assert errand.staged is not None
            return errand.staged
        try:
            raise errand.error
        finally:
            errand.error = None  # A cycle through the traceback would keep the workers alive.

    def close(self) -> None:
        """It can be used again afterwards."""
        thread, self._thread = self._thread, None
        if thread is None or self._pid != os.getpid():
            return
        jobs, self._jobs = self._jobs, queue.SimpleQueue()
        jobs.put(None)
        self._stop_watching()
        self._ahead = self._trouble = None
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_PATIENCE)

    def _stop_watching(self) -> None:
        self._watched = None
        with self._using_crew:
            pass

    def _submit(self, job: Callable[[], None]) -> None:
        jobs = self._jobs
        jobs.put(job)
        if self._thread is None:
            Lookout.started.add(self)
            _close_all_at_exit()
            name = "stateful_dataloader-stager"
            self._thread = threading.Thread(target=_serve, args=(jobs,), name=name, daemon=True)
            self._thread.start()

    def _watch(self, errand: _Errand, crew: Crew, lane: int | None) -> None:
        while errand.reply is None:
            with self._using_crew:
                if self._watched is not errand:
                    return
                try:
                    errand.reply = crew.peek(lane, _GLANCE)
                except BaseException as error:
                    self._trouble = crew, error
                    return
        if errand.reply.samples:
            self._stage(errand)

    def _stage(self, errand: _Errand) -> None:
        assert errand.reply is not None
        try:
            errand.staged = self._stager.stage_in_thread(errand.reply.batch)
        except BaseException as error:
            errand.error = error
        errand.done.release()


@functools.cache
def _close_all_at_exit() -> None:
    """A daemon thread that is inside torch when the interpreter exits aborts the process."""

    @atexit.register
    def close_all() -> None:
        for lookout in list(Lookout.started):
            lookout.close()


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # or its batch would stay alive until the next one
