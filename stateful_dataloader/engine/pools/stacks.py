"""Gets the Python stacks out of a worker process that does not answer, even one that is in native code."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from . import signals

# Two that programs hardly use. The gentle one goes to a thread of ours, so it cuts short no wait of the dataset's.
# The other goes to the dataset's, so that one which has been stopped answers before it moves on.
_GENTLE = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else getattr(signal, "SIGINFO", 0)  # Windows has none.
_DIRECT = signal.SIGRTMAX - 4 if hasattr(signal, "SIGRTMAX") else getattr(signal, "SIGVTALRM", 0)
_PATIENCE = 1.0  # seconds, for the first bytes
_PAUSE = 0.05  # seconds, after which no more are to come
_MAX_BYTES = 1 << 16

NO_STACK = "Its stack cannot be read."
_STOPPED = "It has been stopped by a signal or a debugger."


def write_stacks_on_request(pipe: Connection, start_our_threads: Callable[[], None]) -> None:
    """In the worker. A thread inherits the signals that are blocked when it starts."""
    if not _GENTLE:
        start_our_threads()
        return
    os.set_inheritable(pipe.fileno(), False)
    for number in (_GENTLE, _DIRECT):
        faulthandler.register(number, pipe.fileno(), all_threads=True)
    signals.call_masked(signals.blocked() | {_DIRECT}, start_our_threads)
    signals.block([_GENTLE])


def read_stacks(pid: int, pipe: Connection, may_wake: bool) -> str:
    """A stopped process can answer only if it is woken."""
    if not _GENTLE:
        return NO_STACK
    is_stopped = _is_stopped(pid)
    if is_stopped and not may_wake:
        return _STOPPED
    with contextlib.suppress(ProcessLookupError):
        _read(pipe, 0.0)  # an answer that came too late
        os.kill(pid, _DIRECT if may_wake else _GENTLE)
        if may_wake:
            os.kill(pid, signal.SIGCONT)
    stacks = _without_repeats(_read(pipe, _PATIENCE)) or NO_STACK
    return f"{_STOPPED}\n{stacks}" if is_stopped else stacks


def _read(pipe: Connection, patience: float) -> str:
    text = b""
    while pipe.poll(_PAUSE if text else patience) and (more := os.read(pipe.fileno(), _MAX_BYTES)):
        text += more
    return text.decode(errors="replace")


def _without_repeats(text: str) -> str:
    """Threads that are in the same place are shown once, and ours, which has a single frame, not at all."""
    threads = [thread.strip().partition("\n") for thread in text.split("\n\n")]
    by_frames = {frames: title for title, _, frames in threads if "\n" in frames}
    return "\n".join(f"{title}\n{frames}" for frames, title in by_frames.items()) or text.strip()


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
    return False
