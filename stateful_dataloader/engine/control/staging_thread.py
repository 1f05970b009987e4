"""A thread that waits for the next batch and *stages* it, while the trainer computes on the last one.

Staging is pinning a batch for `pin_memory`, and starting its copy for `device=`.
"""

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

_PEEK_SECONDS = 0.05  # The thread waits this long at a time, so `recall` never takes longer.
_PATIENCE = 5.0  # seconds that `close` waits for the thread to finish pinning or copying a batch


class _Job:
    """One worker's batch on its way to being pinned or sent to the device. `done` is locked until that has ended."""

    def __init__(self, reply: Reply | None = None) -> None:
        self.reply = reply
        self.staged: Staged | None = None
        self.error: BaseException | None = None
        # Not an `Event`: Ctrl-C inside `Event.wait` can leave the event's internal lock held for ever.
        self.done = threading.Lock()
        self.done.acquire()


class StagingThread:
    """Pins the next batch, or copies it to the device, while the trainer computes on the last one.

    The workers' `Supervisor` is used by one thread at a time: by this one between a call of `watch` and the next
    `recall`, and by the trainer's thread otherwise.
    """

    started: ClassVar[weakref.WeakSet[StagingThread]] = weakref.WeakSet()

    def __init__(self, stager: Stager) -> None:
        self._stager = stager
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Reentrant, since garbage collection may close the loader from the staging thread while that holds this lock.
        self._using_supervisor = threading.RLock()
        self._watched: _Job | None = None  # the job whose batch the thread is waiting for; None makes it stop waiting
        self._ahead: _Job | None = None  # the job for the next batch
        self._problem: tuple[Supervisor, BaseException] | None = None

    def watch(self, supervisor: Supervisor, worker: int | None) -> None:
        """Have the thread wait for the next batch of `worker`, or of any, and pin it or send it to the device."""
        job = _Job()
        self._watched = job
        self._ahead = job
        self._submit(functools.partial(self._watch, job, supervisor, worker))

    def recall(self) -> None:
        """Stop the staging thread from using the supervisor, and handle any error that it met while doing so.

        Errors are handled here because only the trainer's thread may start the replacement for a dead worker.
        """
        self._stop_watching()
        problem = self._problem
        self._problem = None
        if problem is not None:
            supervisor, error = problem
            if not isinstance(error, ProcessDied):
                raise error
            supervisor.recover(error)

    def staged(self, reply: Reply) -> Staged:
        """Return the reply's batch, pinned or on the device. Wait for the thread if it has not done that yet."""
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
        """End the thread. A later `watch` or `staged` starts another."""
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
    """End all staging threads at exit. A daemon thread still running torch's code at exit would abort the process."""

    @atexit.register
    def close_all() -> None:
        for staging in list(StagingThread.started):
            staging.close()


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # Otherwise its batch would stay alive until the next job.
