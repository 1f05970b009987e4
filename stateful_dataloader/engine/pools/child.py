"""A worker process as the trainer sees it, from its start to its end, under every start method."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import signal
import threading
from collections.abc import Iterable
from time import monotonic, sleep
from typing import Any

from . import serve, signals, stacks
from .factory_pickle import FactoryPickle, Pickles
from .first_calls import Call, with_calls
from .pool import GRACE, LINGER
from .serve import Stage

_SERVER_LOST = 255  # the exit code that `multiprocessing` makes up once its fork server has gone
_RETRY_PAUSES = (0.01, 0.1, 1.0)  # seconds. Only a fork server that has quite ended is replaced.


class _PickledApart:
    """Has a factory pickled while its process starts, which locks and shared tensors need, but left behind.

    `multiprocessing` would write it to a pipe, and wait for ever if the child died before reading it all.
    """

    def __init__(self, factory: FactoryPickle, mask: Iterable[int], held: Iterable[int]) -> None:
        self._factory = factory
        self._mask = mask
        self._held = held
        self._pickled: Pickles | None = None

    def take(self) -> Pickles | None:
        """The pickle, if one was made. Letting go of it frees the memory once it has been sent."""
        pickled = self._pickled
        self._pickled = None
        return pickled

    def __reduce__(self) -> tuple[Any, ...]:
        # This can take long, and Ctrl-C must be able to end it.
        self._pickled = signals.call_masked(self._mask, self._factory.for_new_process)
        signals.block(self._held)  # again, since the first start of the resource tracker unblocks some
        return type(None), ()


class Child:
    """The process lives no longer than `lifeline` stays open, whatever it is doing and however the trainer ends."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._method = context.get_start_method()
        self._process: Any = None
        self.starting_thread: int | None = None  # which tells the worker from any other forked child
        self.stage: Stage | None = None  # the last that has been heard
        self._has_heartbeat = False  # that has been heard, and not yet taken
        self.watched, self._lifeline = multiprocessing.Pipe(duplex=False)  # Nothing is ever written to it.
        self._status, self._status_sender = multiprocessing.Pipe(duplex=False)
        self._stacks, self._stacks_sender = multiprocessing.Pipe(duplex=False)

    @property
    def pid(self) -> int:
        return int(self._process.pid)

    def start(self, link: serve.Link, factory: FactoryPickle, workers: range) -> Pickles | None:
        """Returns the pickled factory if the worker could not inherit it, and so awaits it as its first message."""
        for pause in _RETRY_PAUSES if self._method == "forkserver" else ():
            with contextlib.suppress(EOFError, ConnectionError):  # A signal to the whole job ends the fork server.
                return self._start(link, factory, workers)
            sleep(pause)
        return self._start(link, factory, workers)

    def _start(self, link: serve.Link, factory: FactoryPickle, workers: range) -> Pickles | None:
        # The worker inherits the mask. A fork server would pass it on to processes that are not ours.
        held = frozenset() if self._method == "forkserver" else signals.TRAINER_SIGNALS
        mask = signals.blocked()
        apart = _PickledApart(factory, mask, held)
        # Another library's context, such as loky's, has a pickler of its own.
        given = apart if self._method in ("spawn", "forkserver") else factory.factory
        arguments = (link, self.watched, self._status_sender, self._stacks_sender, given, workers)
        process = self._context.Process(target=serve.serve, args=arguments, daemon=True)
        if given is apart:
            calls = [Call(gc.disable)]  # until the dataset is loaded. It would take a fifth of the imports' time.
            if self._method == "forkserver":  # whose child does not inherit our mask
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
        return apart.take()

    def is_up(self) -> bool:
        self.catch_up()
        return self.stage is not None

    def take_heartbeat(self) -> bool:
        self.catch_up()
        has_heartbeat = self._has_heartbeat
        self._has_heartbeat = False
        return has_heartbeat

    def stacks(self, may_wake: bool) -> str:
        if not self.is_up():  # The signal would end it.
            return "It is still starting: importing modules, or loading the dataset."
        return stacks.read_stacks(self.pid, self._stacks, may_wake)

    def is_alive(self) -> bool:
        if self._process is None:
            return False
        if not self._has_lost_server():
            return self._process.exitcode is None
        while self._hears_within(0):
            if not self._hear():
                return False
        return True

    def await_exit(self, deadline: float, patient: bool = False) -> None:
        """Wait for the worker to end. Unless `patient`, not for threads that it says it has to finish."""
        while self._process is not None and self._hears_within(max(0.0, deadline - monotonic())):
            stage = self.stage
            if not self._hear():
                self._process.join(max(0.0, deadline - monotonic()))
                return
            if self.stage is stage:  # A heartbeat brings its exit no nearer.
                continue
            if self.stage is Stage.FINISHING_THREADS and not patient:
                return
            # A worker that is getting on with its exit is not left behind because the machine is busy.
            allowance = LINGER if self.stage is Stage.EXITING else GRACE
            deadline = max(deadline, monotonic() + allowance)

    def catch_up(self) -> None:
        """Take in the stages that it has reached so far."""
        while self._process is not None and self._hears_within(0) and self._hear():
            pass

    def kill(self) -> None:
        process = self._process
        if process is not None and process.exitcode is None:
            process.kill()

    def end(self) -> str:
        """Kill it if it still runs, and release it. Returns how it ended."""
        how = self._describe_end()
        self.disown()
        self.kill()
        if self._process is not None:
            self._process.join(GRACE)
        # Dropped and not closed: `close()` would trip a thread that is listing the children of `multiprocessing`.
        self._process = None
        return how

    def disown(self, is_its_worker: bool = False) -> None:
        self.starting_thread = None
        self._lifeline.close()
        self._status.close()
        self._stacks.close()
        if not is_its_worker:
            self.watched.close()
            self._stacks_sender.close()
            self._status_sender.close()

    def _has_lost_server(self) -> bool:
        return bool(self._method == "forkserver" and self._process.exitcode == _SERVER_LOST)

    def _hears_within(self, seconds: float) -> bool:
        try:
            return self._status.poll(seconds)
        except OSError:  # which is how Windows reports the end of a pipe
            return True

    def _hear(self) -> bool:
        """Take in the worker's next stage or heartbeat. False once it has gone."""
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
