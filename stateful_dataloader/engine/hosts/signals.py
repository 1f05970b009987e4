"""Keeps the signals that are meant for a whole job away from its workers, from their first instant."""

from __future__ import annotations

import contextlib
import operator
import os
import signal
from collections.abc import Iterable, Iterator
from typing import Any

# Schedulers and terminals send these to a whole job, and the trainer must answer them alone.
_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
TRAINER_SIGNALS = frozenset(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")  # not on Windows


@contextlib.contextmanager
def masked(numbers: Iterable[int], exactly: bool = False) -> Iterator[Iterable[int]]:
    """Block these signals in this thread, and with `exactly` no others. Yields those that were blocked before."""
    if not _CAN_BLOCK:
        yield ()
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK if exactly else signal.SIG_BLOCK, numbers)
        yield before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def block(numbers: Iterable[int]) -> None:
    """In this thread."""
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def block_broken_pipe() -> None:
    """Have this thread's writes to a dead peer fail, even in a program that has put SIGPIPE back to its default."""
    block([signal.SIGPIPE] if _CAN_BLOCK else [])


class ShieldingName(str):
    """A process's name that blocks the trainer's signals as it is unpickled.

    A fork server's child does not inherit our mask, and its name is all that it reads before it spends seconds on
    importing the main module.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Blocking(), str(self)), 1)


class _Blocking:
    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_BLOCK, TRAINER_SIGNALS)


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
