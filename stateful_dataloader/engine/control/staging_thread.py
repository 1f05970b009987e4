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

from ...transport.staging import Staged, Stager
from ..messages import Reply
from ..pools import ProcessDied, Supervisor

_PEEK_SECONDS = 0.05  # seconds that it waits on the supervisor at a time, and so the most that a recall can take
_PATIENCE = 5.0  # seconds that closing waits for the batch that is being staged


class _Job:
    """One reply on its way to being staged, in a record that only its `StagingThread` sees and writes.

    `done` is held until the staging has succeeded or failed.
    """

    def __init__(self, reply: Reply | None = None) -> None:
        self.reply = reply
        self.staged: Staged | None = None
        self.error: BaseException | None = None
        self.done = threading.Lock()  # An Event runs Python code, in which a Ctrl-C can leave its lock held.
        self.done.acquire()


class StagingThread:
    """The supervisor is the thread's from `watch` until `recall`, and the trainer's at all other times."""

    started: ClassVar[weakref.WeakSet[StagingThread]] = weakref.WeakSet()

    def __init__(self, stager: Stager) -> None:
        self._stager = stager
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._using_supervisor = threading.RLock()  # reentrant, for a finalizer that closes the loader in the thread
        self._watched: _Job | None = None  # until it is recalled
        self._ahead: _Job | None = None
        self._problem: tuple[Supervisor, BaseException] | None = None

    def watch(self, supervisor: Supervisor, worker: int | None) -> None:
        job = _Job()
        self._watched = job
        self._ahead = job
        self._submit(functools.partial(self._watch, job, supervisor, worker))

    def recall(self) -> None:
        """Take the supervisor back, and handle here what went wrong meanwhile: only the trainer starts workers."""
        self._stop_watching()
        problem = self._problem
        self._problem = None
        if problem is not None:
            supervisor, error = problem
            if not isinstance(error, ProcessDied):
                raise error
            supervisor.recover(error)

    def staged(self, reply: Reply) -> Staged:
        """The reply's batch, which the thread stages now if it has not seen it yet."""
        job = self._ahead
        self._ahead = None
        if job is None or job.reply is not reply:
            job = _Job(reply)
            self._submit(functools.partial(self._stage, job))
        job.done.acquire()
        if job.error is None:
            assert job.staged is not None
            return job.staged
        try:
            raise job.error
        finally:
            job.error = None  # A cycle through the traceback would keep the workers alive.

    def close(self) -> None:
        """It can be used again afterwards."""
        thread = self._thread
        self._thread = None
        if thread is None or self._pid != os.getpid():
            return
        jobs = self._jobs
        self._jobs = queue.SimpleQueue()
        jobs.put(None)
        self._stop_watching()
        self._ahead = None
        self._problem = None
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_PATIENCE)

    def _stop_watching(self) -> None:
        self._watched = None
        with self._using_supervisor:
            pass

    def _submit(self, job: Callable[[], None]) -> None:
        jobs = self._jobs
        jobs.put(job)
        if self._thread is None:
            StagingThread.started.add(self)
            _close_all_at_exit()
            name = "stateful_dataloader-stager"
            self._thread = threading.Thread(target=_serve, args=(jobs,), name=name, daemon=True)
            self._thread.start()

    def _watch(self, job: _Job, supervisor: Supervisor, worker: int | None) -> None:
        while job.reply is None:
            with self._using_supervisor:
                if self._watched is not job:
                    return
                try:
                    job.reply = supervisor.peek(worker, _PEEK_SECONDS)
                except BaseException as error:
                    self._problem = supervisor, error
                    return
        if job.reply.samples:
            self._stage(job)

    def _stage(self, job: _Job) -> None:
        assert job.reply is not None
        try:
            job.staged = self._stager.stage_in_thread(job.reply.batch)
        except BaseException as error:
            job.error = error
        job.done.release()


@functools.cache
def _close_all_at_exit() -> None:
    """A daemon thread that is inside torch when the interpreter exits aborts the process."""

    @atexit.register
    def close_all() -> None:
        for staging in list(StagingThread.started):
            staging.close()


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # or its batch would stay alive until the next one
