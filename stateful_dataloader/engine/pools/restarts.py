"""Decides when a silent worker has stalled, and whether a dead or stalled worker is restarted.

The `Supervisor` asks these two classes, and carries out what they decide. With `stall_timeout=120` and
`max_worker_restarts=1`, a batch that hangs every time goes like this:

     60 s  `StallWatch` logs the worker's stack
    120 s  `StallWatch` gives the worker up, which counts as a death, and `RestartPolicy` allows a restart
    180 s  `StallWatch` logs the new worker's stack
    240 s  the second death on the same batch: `RestartPolicy` refuses, and the trainer gets an error
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic

from ...errors import logger
from ..messages import Task
from .pool import Pool, ProcessDied

REPORT_AFTER = 60.0  # seconds of silence after which a worker's stack is logged
_MAX_CHECK_INTERVAL = 1.0  # the most seconds between two checks for a stall

_WHY_KILLED = "SIGKILL usually means a lack of memory; other signals, a crash in native code"
_WHY_STALLED = "Its stack is in the log. If a batch can rightly take that long, raise stall_timeout"


class RestartPolicy:
    """Counts each worker's deaths, and allows `max_restarts` restarts for any one batch.

    A worker's count starts again once it gets past the task that it died on, so rare crashes never end a long run.
    """

    def __init__(self, max_restarts: int, on_restart: Callable[[], None] | None) -> None:
        self.deaths: Counter[int] = Counter()  # by worker; empty while all is well
        self._max_restarts = max_restarts
        self._on_restart = on_restart
        # The task (request for a batch) that each process or thread was working on when it last died. If it runs
        # several workers, this is the task of the one with the lowest number.
        self._fatal_tasks: dict[int, Task | None] = {}

    def judge(self, death: ProcessDied, task: Task | None, work: str, is_optional: bool) -> RuntimeError | None:
        """Count a process or thread's death during `task`. Return None to restart it, or else the error to raise.

        `work` describes its batch for the message, such as "indices [4, 5]". `is_optional` marks an extra worker under
        `max_workers` that had not finished starting. Such a worker is never restarted.
        """
        self._fatal_tasks[death.host] = task
        self.deaths.update(death.workers)
        what = f"DataLoader worker {death.host} {death} while loading {work}"
        if is_optional:
            return RuntimeError(what)
        if min(self.deaths[worker] for worker in death.workers) > self._max_restarts:
            return RuntimeError(
                f"{what}, and has been restarted max_worker_restarts={self._max_restarts} times for that batch. "
                + (_WHY_STALLED if death.is_stalled else _WHY_KILLED)
            )
        logger.warning("%s. Restarting it; no data is lost.", what)
        if self._on_restart is not None:
            self._on_restart()
        return None

    def reset_unless_pending(self, worker: int, pending: Iterable[Task | None]) -> None:
        """Reset the worker's count of deaths, unless the task that it last died on is among the `pending` ones."""
        if not any(task is self._fatal_tasks.get(worker) for task in pending):
            self.deaths.pop(worker, None)

    def forget(self, worker: int) -> None:
        self._fatal_tasks.pop(worker, None)
        self.deaths.pop(worker, None)


class Stall(enum.Enum):
    """What to do about a worker process or thread that has sent nothing for long: log its stack, or abandon it."""

    REPORT = enum.auto()
    GIVE_UP = enum.auto()


class StallWatch:
    """Measures how long each host (a worker process or thread) has sent neither a reply nor a progress report.

    Only time in which the trainer waits for the host counts, so a slow training step is never taken for a stall.
    """

    def __init__(self, pool: Pool, stall_timeout: float | None) -> None:
        """Without a `stall_timeout`, a long silence is logged, but no process or thread is abandoned."""
        self.check_interval = min(_MAX_CHECK_INTERVAL, min(REPORT_AFTER, stall_timeout or REPORT_AFTER) / 4)
        self.silent: dict[int, float] = {}  # seconds of silence so far, by host (a worker process or thread)
        self._importing: set[int] = set()  # silent processes that were still importing modules when last asked
        self._pool = pool
        self._limit = stall_timeout
        self._heartbeat_at: dict[int, float] = {}  # when each host's last heartbeat was read, by `monotonic`

    def add_silence(self, host: int, seconds: float, batches: int) -> Stall | None:
        """Count `seconds` more of waiting for a process or thread, and return what to do about it, if anything.

        `host` is its number. It may have to load `batches` batches before it can answer, so the time limits are
        multiplied by that.
        """
        before = self.silent.get(host, 0.0)
        # Cap `seconds`: a wait far over `check_interval` means that the whole job was suspended, not this worker stuck.
        silence = self.silent[host] = before + min(seconds, 2 * self.check_interval)
        if silence >= self.check_interval and (host in self._read_heartbeats() or self._has_just_come_up(host)):
            self.silent[host] = 0.0
            return None
        if self._limit is not None and silence >= self._limit * batches and self._may_be_given_up(host, silence):
            return Stall.GIVE_UP
        return Stall.REPORT if before < REPORT_AFTER * batches <= silence else None

    def handle(self, stall: Stall, worker: int, work: str) -> None:
        """Log the stack of the worker's process or thread. For `Stall.GIVE_UP`, abandon it and raise `ProcessDied`.

        `work` describes the batch being loaded for the message, such as "indices [4, 5]".
        """
        host = self._pool.host_of(worker)
        advice = " Pass stall_timeout= to have such a worker replaced." if self._limit is None else ""
        stack = self._pool.stack_of(host)
        message = "DataLoader worker %d has been silent for %.1f seconds while loading %s.%s\n%s"
        logger.warning(message, worker, self.silent[host], work, advice, stack)
        if stall is Stall.GIVE_UP:
            del self.silent[host]
            raise self._pool.give_up(host, f"was silent for stall_timeout={self._limit:g} seconds")

    def reset(self, worker: int) -> None:
        """Start counting the silence of the worker's process or thread from zero."""
        host = self._pool.host_of(worker)
        self.silent.pop(host, None)
        self._importing.discard(host)

    def last_heartbeat(self, workers: Iterable[int]) -> float:
        """Return the `monotonic` time at which any of these workers last reported progress, or minus infinity."""
        self._read_heartbeats()
        return max(self._heartbeat_at.get(self._pool.host_of(worker), -math.inf) for worker in workers)

    def _read_heartbeats(self) -> list[int]:
        """Return the processes or threads that have reported progress, and count their silence from zero again."""
        hosts = self._pool.take_heartbeats()
        for host in hosts:
            self._heartbeat_at[host] = monotonic()
            self.silent.pop(host, None)
        return hosts

    def _has_just_come_up(self, host: int) -> bool:
        """Whether the process has finished its imports since the last call. `stall_timeout` starts at that point."""
        if self._limit is None:
            return False
        if not self._pool.is_up(host):
            self._importing.add(host)
            return False
        was_importing = host in self._importing
        self._importing.discard(host)
        return was_importing

    def _may_be_given_up(self, host: int, silence: float) -> bool:
        """Whether `stall_timeout` applies yet. A process that is still importing gets `REPORT_AFTER` seconds first."""
        return silence >= REPORT_AFTER or host not in self._importing
