"""Lanes on a pool, with the track of each as of its last collected reply.

A request stays owed until its reply is collected. So when a host dies, opening its lanes from their tracks
and sending the owed requests again gives the same replies that it would have given.
"""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from time import monotonic

from ..errors import logger
from ..state.track import Track, advance, open_track
from .hosts import HostDied, Pool
from .lanes.failure import describe_indices
from .messages import Open, Opening, Reply, Task


class TimedOut(RuntimeError):
    """No reply came in time. Nothing is lost, and the wait can be taken up again."""


class Crew:
    def __init__(self, pool: Pool, lanes: int, max_restarts: int, warn: Callable[[str], None]) -> None:
        self.pool = pool
        self.tracks = [Track()] * lanes
        self.owed: list[deque[Task]] = [deque() for _ in range(lanes)]
        self.on_restart: Callable[[], None] = lambda: None
        self._arrived: list[deque[Reply]] = [deque() for _ in range(lanes)]
        self._opening = Opening()
        self._unopened: set[int] = set()
        self._deaths: Counter[int] = Counter()  # of each lane's host since that last delivered
        self._max_restarts, self._warn = max_restarts, warn
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """This is a forked child's copy, and the workers are its parent's."""
        return self._pid != os.getpid()

    def open(self, tracks: Sequence[Track], opening: Opening, warm: bool = False) -> None:
        """Begin a pass. `warm` lanes already stand where their tracks say."""
        self.tracks, self._opening = list(tracks), opening
        for lane, track in enumerate(tracks):
            self._unopened.add(lane)
            self.pool.send(Open(lane, opening, None if warm else track))

    def await_opening(self, timeout: float | None) -> None:
        for lane in range(len(self.tracks)):
            while lane in self._unopened:
                self._receive(lane, self._deadline(lane, timeout), timeout)
                self._accept_opening(lane)

    def submit(self, task: Task) -> None:
        self.owed[task.lane].append(task)
        self.pool.send(task)

    def collect(self, lane: int | None, timeout: float | None = None) -> tuple[Task, Reply]:
        """The oldest owed reply of `lane`, or of whichever lane is first if that is None."""
        deadline = self._deadline(lane, timeout) if timeout else None
        while True:
            ready = self._receive(lane, deadline, timeout)
            if not (self._unopened and self._accept_opening(ready)):
                break
        task, reply = self.owed[ready].popleft(), self._arrived[ready].popleft()
        if reply.report is not None:
            logged = None if task.indices is None else [task.indices, task.places]
            self.tracks[ready] = advance(self.tracks[ready], reply.report, logged)
            if reply.report.problem:
                self._warn(f"No snapshot could be taken: {reply.report.problem}. Training goes on.")
        if reply.warning:
            self._warn(reply.warning)
        if self._deaths:
            self._deaths.pop(ready, None)
        return task, reply

    def peek(self, lane: int | None, timeout: float) -> Reply | None:
        """The next reply, if it comes in time; it stays owed. Raises `HostDied`, which is to be given to `recover`."""
        reply = self.pool.receive(lane, timeout) if self._ready(lane) is None else None
        if reply is not None:
            self._arrived[reply.lane].append(reply)
        ready = self._ready(lane)
        return None if ready is None else self._arrived[ready][0]

    def drain(self, timeout: float | None) -> None:
        """Let the lanes finish what they were asked, as torch's persistent workers do."""
        self.await_opening(timeout)
        self.collect_all(timeout)

    def collect_all(self, timeout: float | None) -> None:
        for lane, owed in enumerate(self.owed):
            while owed:
                self.collect(lane, timeout)

    def _ready(self, lane: int | None) -> int | None:
        if lane is None:
            return next((number for number, replies in enumerate(self._arrived) if replies), None)
        return lane if self._arrived[lane] else None

    def _deadline(self, lane: int | None, timeout: float | None) -> float | None:
        # A lane that is being opened has its replay to get through first.
        replays = [self.tracks[number].since for number in self._unopened if lane in (None, number)]
        return monotonic() + timeout * (1 + max(replays, default=0)) if timeout else None

    def _receive(self, lane: int | None, deadline: float | None, timeout: float | None) -> int:
        while (ready := self._ready(lane)) is None:
            try:
                reply = self.pool.receive(lane, None if deadline is None else max(1e-3, deadline - monotonic()))
            except HostDied as death:
                self.recover(death)
                deadline = self._deadline(lane, timeout)
                continue
            if reply is None:
                late = next(n for n, owed in enumerate(self.owed) if lane == n or (lane is None and owed))
                raise TimedOut(
                    f"DataLoader timed out after {timeout} seconds, "
                    f"waiting for worker {late} to load {self._in_hand([late])}"
                )
            self._arrived[reply.lane].append(reply)
        return ready

    def _accept_opening(self, lane: int) -> bool:
        if lane not in self._unopened:
            return False
        self._unopened.discard(lane)
        reply = self._arrived[lane].popleft()
        if reply.failure:
            raise reply.failure.take()
        if reply.report:
            self.tracks[lane] = open_track(self.tracks[lane], reply.report)
        if reply.warning:
            self._warn(reply.warning)
        return True

    def _in_hand(self, lanes: Sequence[int]) -> str:
        return " or ".join(describe_indices(self.owed[n][0].indices) for n in lanes if self.owed[n]) or "nothing"

    def recover(self, death: HostDied) -> None:
        self._deaths.update(death.lanes)
        deaths = min(self._deaths[lane] for lane in death.lanes)
        what = f"DataLoader worker {death.host} {death} while loading {self._in_hand(death.lanes)}"
        if deaths > self._max_restarts:
            raise RuntimeError(
                f"{what}, and has been restarted max_worker_restarts={self._max_restarts} times for that batch. "
                "SIGKILL usually means a lack of memory; other signals, a crash in native code"
            ) from None
        logger.warning("%s. Restarting it; no data is lost.", what)
        self.on_restart()
        self.pool.replace(death.host)
        for lane in death.lanes:
            self._arrived[lane].clear()
            self._unopened.add(lane)
            self.pool.send(Open(lane, self._opening, self.tracks[lane]))
        for lane in death.lanes:
            for task in self.owed[lane]:
                self.pool.send(task)
