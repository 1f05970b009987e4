"""Ties a worker's life to the trainer's and to nothing else."""

from __future__ import annotations

import os
import signal
import sys
import threading
from multiprocessing.connection import Connection


def trainer_signals() -> set[int]:
    """Signals that schedulers and terminals send to a whole job, and that the trainer must answer alone."""
    warnings = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU)
    return {signal.SIGINT, signal.SIGTERM, *warnings}


def ignore_trainer_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in trainer_signals():
        # A handler, because SIG_IGN would be inherited by programs that the dataset runs.
        signal.signal(number, lambda number, frame: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, trainer_signals())
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def die_with_trainer(lifeline: Connection) -> None:
    """Nothing is ever written to `lifeline`; it becomes readable when the trainer's end closes."""
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal, so it works even while a sample holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
        _exit_if_cut(lifeline, 0)
    else:
        threading.Thread(target=_exit_if_cut, args=(lifeline, None), daemon=True).start()


def _exit_if_cut(lifeline: Connection, timeout: float | None) -> None:
    if lifeline.poll(timeout):
        os._exit(1)
