"""Keeps the signals that are meant for a whole job away from its workers, from their first instant."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

# Schedulers and terminals send these to a whole job, and the trainer must answer them alone.
_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
TRAINER_SIGNALS = frozenset(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")  # not on Windows
_F_SETNOSIGPIPE = 73


def blocked() -> frozenset[int]:
    """In this thread."""
    if not _CAN_BLOCK:
        return frozenset()
    return frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ()))


def call_masked(mask: Iterable[int], action: Callable[[], T]) -> T:
    """Call `action` with exactly these signals blocked. A context manager could be cut short with them left so."""
    if not _CAN_BLOCK:
        return action()
    before = blocked()
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return action()
    finally:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        except BaseException:  # a Ctrl-C that another thread took, which may have come first
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            raise


def block(numbers: Iterable[int]) -> None:
    """In this thread."""
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def block_broken_pipe(pipe: Any) -> None:
    """Have this thread's writes to a dead peer fail, even in a program that has put SIGPIPE back to its default."""
    if sys.platform == "darwin":  # where the signal goes to any thread
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, _F_SETNOSIGPIPE, 1)
    if _CAN_BLOCK:
        block([signal.SIGPIPE])


def ignore_trainer_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in TRAINER_SIGNALS:
        # A handler, because SIG_IGN would be inherited by programs that the dataset runs.
        signal.signal(number, lambda number, frame: None)
    if _CAN_BLOCK:
        for number in TRAINER_SIGNALS:
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, TRAINER_SIGNALS)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
