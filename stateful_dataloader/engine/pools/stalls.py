"""Notices a worker that says nothing while the trainer waits for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from time import monotonic

from ...errors import logger
from .pool import Pool

REPORT_AFTER = 60.0  # seconds
_LONGEST_LOOK = 1.0  # seconds between two looks


class Stalls:
    """Only time in which the trainer waits counts as silence. A reply or a heartbeat from that host ends it."""

    def __init__(self, pool: Pool, limit: float | None) -> None:
        """After `limit` seconds a worker is given up."""
        self.look_every = min(_LONGEST_LOOK, min(REPORT_AFTER, limit or REPORT_AFTER) / 4)
        self.silent: dict[int, float] = {}  # seconds, by the number of the process or the thread
        self._pool = pool
        self._limit = limit
        self._heard_at: dict[int, float] = {}  # each host's last heartbeat

    def end(self, worker: int) -> None:
        self.silent.pop(self._pool.host_of(worker), None)

    def last_heartbeat(self, workers: Iterable[int]) -> float:
        """When one was last heard from any of them."""
        self._listen()
        return max(self._heard_at.get(self._pool.host_of(worker), -math.inf) for worker in workers)

    def count(self, worker: int, seconds: float, batches: int, in_hand: Callable[[], str]) -> None:
        """`batches` are to be made before it can answer. Raises `ProcessDied` once it has been given up."""
        pool = self._pool
        host = pool.host_of(worker)
        before = self.silent.get(host, 0.0)
        # A longer gap means that the trainer was suspended too.
        silence = self.silent[host] = before + min(seconds, 2 * self.look_every)
        if silence >= self.look_every and host in self._listen():
            return
        if self._limit is not None and silence >= self._limit * batches and self._may_be_given_up(host, silence):
            self._report(worker, silence, in_hand(), is_final=True)
            del self.silent[host]
            raise pool.give_up(host, f"was silent for stall_timeout={self._limit:g} seconds")
        if before < REPORT_AFTER * batches <= silence:
            self._report(worker, silence, in_hand(), is_final=False)

    def _listen(self) -> list[int]:
        hosts = self._pool.take_heartbeats()
        for host in hosts:
            self._heard_at[host] = monotonic()
            self.silent.pop(host, None)
        return hosts

    def _may_be_given_up(self, host: int, silence: float) -> bool:
        """A new process may need far longer for its imports than for any batch."""
        return silence >= REPORT_AFTER or self._pool.is_up(host)

    def _report(self, worker: int, silence: float, in_hand: str, is_final: bool) -> None:
        advice = " Pass stall_timeout= to have such a worker replaced." if self._limit is None else ""
        stack = self._pool.stack_of(self._pool.host_of(worker), may_disturb=is_final)
        message = "DataLoader worker %d has been silent for %.1f seconds while loading %s.%s\n%s"
        logger.warning(message, worker, silence, in_hand, advice, stack)
