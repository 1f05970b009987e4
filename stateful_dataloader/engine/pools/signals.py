"""How worker processes deal with signals.

Signals meant for the whole job must not stop the workers. When Slurm sends SIGTERM to every process, the trainer's
handler saves a checkpoint, and the workers go on serving batches. So a worker starts with `TRAINER_SIGNALS` blocked
(`child.py`), and unblocks them only once it ignores them.

The trainer also uses a signal to get the stacks of a worker that does not answer. `faulthandler` writes them from C, so
this works even while the worker is in native code and holds the GIL.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# Schedulers and terminals send these signals to a whole job. Only the trainer should react to them.
_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
TRAINER_SIGNALS = frozenset(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")  # False on Windows
_F_SETNOSIGPIPE = 73  # macOS's `fcntl` command

# A rarely used signal, which asks a worker for its stack traces. It is 0 on Windows, which has no spare signals.
_STACKS = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else getattr(signal, "SIGINFO", 0)
_ANSWER_SECONDS = 1.0  # how long to wait for a worker to start writing its stacks
_PAUSE_SECONDS = 0.05  # a pause this long means that the worker has finished writing them
_READ_BYTES = 1 << 16

NO_STACK = "Its stack cannot be read."
_STOPPED = "It has been stopped by a signal or a debugger."


def ignore_trainer_signals() -> None:
    """Make this worker process ignore the signals that a whole job gets, such as SIGTERM, and then unblock them."""
    signal.set_wakeup_fd(-1)  # A forked worker must not wake the trainer's event loop.
    for number in TRAINER_SIGNALS:
        # Use an empty handler and not SIG_IGN, which any program that the dataset launches would inherit.
        signal.signal(number, lambda number, frame: None)
    if _CAN_BLOCK:
        for number in TRAINER_SIGNALS:
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, TRAINER_SIGNALS)
        # The dataset must still be able to terminate processes that it forks.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def blocked() -> frozenset[int]:
    """Return the signals that are blocked in this thread."""
    if not _CAN_BLOCK:
        return frozenset()
    return frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ()))


def block(numbers: Iterable[int]) -> None:
    """Block these signals in this thread."""
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def call_masked(mask: Iterable[int], action: Callable[[], T]) -> T:
    """Call `action` with exactly the signals in `mask` blocked in this thread.

    This is not a context manager, because Ctrl-C could interrupt one before it has restored the mask.
    """
    if not _CAN_BLOCK:
        return action()
    before = blocked()
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return action()
    finally:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        except BaseException:  # A Ctrl-C that another thread received may be raised before the mask is restored.
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            raise


def block_broken_pipe(pipe: Any) -> None:
    """Make this thread's writes to `pipe` raise once its reader is dead, even if the script made SIGPIPE fatal."""
    if sys.platform == "darwin":  # macOS sends SIGPIPE to any thread, so blocking it in this one is not enough.
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, _F_SETNOSIGPIPE, 1)
    if _CAN_BLOCK:
        block([signal.SIGPIPE])


def write_stacks_on_request(pipe: Connection) -> None:
    """Make this worker write its stack traces to `pipe` whenever the trainer calls `read_stacks`.

    The trainer asks with a signal. This thread blocks it, so that it interrupts no system call of the dataset's. A
    helper thread must handle it instead, so call this only after those have started.
    """
    if _STACKS:
        os.set_inheritable(pipe.fileno(), False)
        faulthandler.register(_STACKS, pipe.fileno(), all_threads=True)
        block([_STACKS])


def read_stacks(pid: int, pipe: Connection) -> str:
    """Ask a worker process for its stacks, and return them as text."""
    if not _STACKS:
        return NO_STACK
    if _is_stopped(pid):
        return _STOPPED
    with contextlib.suppress(ProcessLookupError):
        _read_text(pipe, 0.0)  # Discard a late answer to an earlier request.
        os.kill(pid, _STACKS)
    return _without_repeats(_read_text(pipe, _ANSWER_SECONDS)) or NO_STACK


def _read_text(pipe: Connection, timeout: float) -> str:
    text = b""
    while pipe.poll(_PAUSE_SECONDS if text else timeout) and (more := os.read(pipe.fileno(), _READ_BYTES)):
        text += more
    return text.decode(errors="replace")


def _without_repeats(text: str) -> str:
    """Shorten `faulthandler`'s output: show identical stacks once, and omit our helper thread's one-frame stack."""
    threads = [thread.strip().partition("\n") for thread in text.split("\n\n")]
    by_frames = {frames: title for title, _, frames in threads if "\n" in frames}
    return "\n".join(f"{title}\n{frames}" for frames, title in by_frames.items()) or text.strip()


def _is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process. Always False on a system without `/proc`."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
    return False
