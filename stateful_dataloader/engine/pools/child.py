"""The trainer's handle on one worker process, under any start method.

Requests and replies travel over a `Link`, which each pool provides. Besides that, every worker has three pipes:

| Pipe     | Direction         | Purpose                                                                             |
|----------|-------------------|-------------------------------------------------------------------------------------|
| lifeline | trainer to worker | Never written to. The worker dies when it closes, so it cannot outlive the trainer. |
| status   | worker to trainer | Carries each `Stage` and heartbeats. It closes when the worker has gone.            |
| stacks   | worker to trainer | Carries the worker's Python stacks, when the trainer asks for them.                 |

For example, if the trainer is killed by SIGKILL, the kernel closes its end of every lifeline, and the workers die too.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import signal
import threading
from time import monotonic, sleep
from typing import Any

from . import serve, signals
from .pool import GRACE_SECONDS, LINGER_SECONDS
from .serve import Stage
from .spawning import Call, DeferredFactory, FactoryPickler, Pickles, with_calls

_SERVER_LOST = 255  # the exit code that `multiprocessing` reports for every child once its fork server has died
_RETRY_PAUSES = (0.01, 0.1, 1.0)  # seconds between attempts to start a process through a dying fork server


class Child:
    """One worker process and three pipes to it.

    The worker reports its status on one pipe, and writes its stack traces to another. The third is the *lifeline*: when
    this process's end of it closes, the worker dies.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._method = context.get_start_method()
        self._process: Any = None
        # The id of the thread that is in `process.start()`, or None. A forked child compares this with its own thread's
        # id. If they match, the child is this worker, and must keep its ends of the pipes open.
        self.starting_thread: int | None = None
        self.stage: Stage | None = None  # what the worker last reported, such as WORKING; None while it is starting
        self._has_heartbeat = False  # whether the worker has reported progress since the last `take_heartbeat`
        self.lifeline_reader, self._lifeline = multiprocessing.Pipe(duplex=False)
        self._status, self._status_sender = multiprocessing.Pipe(duplex=False)
        self._stacks, self._stacks_sender = multiprocessing.Pipe(duplex=False)

    @property
    def pid(self) -> int:
        return int(self._process.pid)

    def start(self, link: serve.Link, factory: FactoryPickler, workers: range) -> Pickles | None:
        """Start the process, and return the pickled `factory`, which the caller must send as the first message.

        Return None if the worker has got the factory already, as a forked one does by inheriting it.
        """
        for pause in _RETRY_PAUSES if self._method == "forkserver" else ():
            # A signal to the whole job kills the fork server, and starting a process then fails. `multiprocessing`
            # starts a new server only once the old one has fully exited, so pause and try again.
            with contextlib.suppress(EOFError, ConnectionError):
                return self._start(link, factory, workers)
            sleep(pause)
        return self._start(link, factory, workers)

    def _start(self, link: serve.Link, factory: FactoryPickler, workers: range) -> Pickles | None:
        # Block SIGINT, SIGTERM and the like, so that the worker inherits the block and survives them while it starts.
        # Not under forkserver: the server would inherit the block, and pass it on to processes that are not ours.
        held = frozenset() if self._method == "forkserver" else signals.TRAINER_SIGNALS
        mask = signals.blocked()
        deferred = DeferredFactory(factory, mask, held)
        # `deferred` keeps the pickled dataset out of the process's arguments, to be sent later. It works only with
        # `multiprocessing`'s own pickler, so pass the plain factory under fork or another library's context (loky).
        factory_argument = deferred if self._method in ("spawn", "forkserver") else factory.factory
        arguments = (link, self.lifeline_reader, self._status_sender, self._stacks_sender, factory_argument, workers)
        process = self._context.Process(target=serve.serve, args=arguments, daemon=True)
        if factory_argument is deferred:
            # The worker runs `calls` before it imports the main module. Garbage collection would take a fifth of the
            # import time, so it is off until `serve` has loaded the dataset.
            calls = [Call(gc.disable)]
            if self._method == "forkserver":  # The worker inherits no blocked signals, so it blocks them itself.
                calls.append(Call(signal.pthread_sigmask, (signal.SIG_BLOCK, signals.TRAINER_SIGNALS)))
            process.name = with_calls(process.name, *calls)

        def launch() -> None:
            self.starting_thread = threading.get_ident()
            try:
                process.start()
            finally:
                self._process = process if process.pid else None
                self.starting_thread = None

        signals.call_masked(mask | held, launch)
        self._status_sender.close()
        self._stacks_sender.close()
        return deferred.take()

    def is_up(self) -> bool:
        """Whether the worker has finished its imports and is ready for requests."""
        self.read_all_status()
        return self.stage is not None

    def take_heartbeat(self) -> bool:
        """Whether the worker has reported progress since the last call."""
        self.read_all_status()
        has_heartbeat = self._has_heartbeat
        self._has_heartbeat = False
        return has_heartbeat

    def stacks(self) -> str:
        """Return the worker's stack traces as text."""
        if not self.is_up():  # It has no handler for the stack signal yet, so the signal would kill it.
            return "It is still starting: importing modules, or loading the dataset."
        return signals.read_stacks(self.pid, self._stacks)

    def is_alive(self) -> bool:
        """Whether the process runs. If its fork server has died, its exit code is wrong, so ask the status pipe."""
        if self._process is None:
            return False
        if not self._has_lost_server():
            return self._process.exitcode is None
        while self._poll_status(0):
            if not self._read_status():
                return False
        return True

    def await_exit(self, deadline: float, wait_for_threads: bool = False) -> None:
        """Wait for the worker to exit, until `deadline`, which is extended each time the worker reports a new `Stage`.

        Without `wait_for_threads`, return as soon as the worker reports that it is waiting for non-daemon threads.
        """
        while self._process is not None and self._poll_status(max(0.0, deadline - monotonic())):
            stage = self.stage
            if not self._read_status():
                self._process.join(max(0.0, deadline - monotonic()))
                return
            if self.stage is stage:  # The message was only a heartbeat, which does not extend the deadline.
                continue
            if self.stage is Stage.FINISHING_THREADS and not wait_for_threads:
                return
            # The worker is making progress towards its exit, so allow more time in case the machine is busy.
            allowance = LINGER_SECONDS if self.stage is Stage.EXITING else GRACE_SECONDS
            deadline = max(deadline, monotonic() + allowance)

    def read_all_status(self) -> None:
        """Read all that is waiting on the status pipe, without blocking."""
        while self._process is not None and self._poll_status(0) and self._read_status():
            pass

    def kill(self) -> None:
        process = self._process
        if process is not None and process.exitcode is None:
            process.kill()

    def end(self) -> str:
        """Kill the process if it still runs, and close its pipes. Return how it ended: "exited with code 1", say."""
        how = self._describe_end()
        self.close_descriptors()
        self.kill()
        if self._process is not None:
            self._process.join(GRACE_SECONDS)
        # Do not call `Process.close()`: that would make `multiprocessing.active_children()` raise in another thread.
        self._process = None
        return how

    def close_descriptors(self, keep_worker_ends: bool = False) -> None:
        """Close this process's copies of the pipes. A newly forked worker passes `keep_worker_ends` to keep its own."""
        self.starting_thread = None
        self._lifeline.close()
        self._status.close()
        self._stacks.close()
        if not keep_worker_ends:
            self.lifeline_reader.close()
            self._stacks_sender.close()
            self._status_sender.close()

    def _has_lost_server(self) -> bool:
        return bool(self._method == "forkserver" and self._process.exitcode == _SERVER_LOST)

    def _poll_status(self, seconds: float) -> bool:
        """Wait up to `seconds` for the status pipe to have a message or to close, and return whether it did."""
        try:
            return self._status.poll(seconds)
        except OSError:  # Windows reports the end of a pipe this way.
            return True

    def _read_status(self) -> bool:
        """Read one stage or heartbeat from the status pipe. Return False if the worker has gone."""
        try:
            message = self._status.recv_bytes()
        except (EOFError, OSError):
            return False
        if message == serve.HEARTBEAT:
            self._has_heartbeat = True
        else:
            self.stage = Stage(message)
        return True

    def _describe_end(self) -> str:
        code = None if self._process is None else self._process.exitcode
        if code is None:
            return "closed its channel"
        if self._has_lost_server():
            return f"exited with code {code}, or died after its fork server"
        if code >= 0:
            return f"exited with code {code}"
        return f"was killed by {_signal_name(-code)}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
