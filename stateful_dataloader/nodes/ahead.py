"""What nodes that read ahead have in common: a reader, and a ledger that trails it.

The ledger changes only when an item is delivered, and in one assignment, so it is right at any moment. Resuming
and recovering from an interrupted `next()` are one operation: start a reader from the ledger.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from ..engine.crew import Crew
from ..engine.hosts import Pool
from ..engine.messages import Opening
from ..errors import ResumeWarning, StateError
from ..state.track import Track
from .base import BaseNode, State, T, check_node, graph_of
from .snapshots import Snapshot, thaw
from .stage import Placement, Stage, at_least, snapshot_of

END = object()


class Ledger(NamedTuple):
    """Positions count the source's items and errors from the start of the pass."""

    source: Snapshot
    taken_at: int = 0  # the position of that snapshot
    delivered: int = 0  # every position before this one
    ahead: tuple[int, ...] = ()  # later positions that have been delivered out of order
    ended: bool = False


class Read(NamedTuple):
    position: int
    item: Any  # or END
    error: BaseException | None = None


class Reader:
    """Reads the items that a ledger lacks, and takes a snapshot after every `interval`."""

    def __init__(self, source: BaseNode[Any], ledger: Ledger, interval: int) -> None:
        self.position, self.ended = ledger.taken_at, ledger.ended
        self.snapshots: deque[tuple[int, Snapshot]] = deque()
        self.lock = threading.Lock()  # held by a thread while it reads
        self.dismissed = False
        self._source, self._interval = source, interval
        self._delivered, self._ahead = ledger.delivered, frozenset(ledger.ahead)

    def read(self) -> Read:
        self.skip_delivered()
        position = self.position
        if self.ended:
            return Read(position, END)
        try:
            item = next(self._source)
        except StopIteration:
            self.ended = True
            return Read(position, END)
        except Exception as error:
            self._advance(snapshot=True)  # It may not happen again, so no replay must cross it.
            return Read(position, None, error)
        self._advance()
        return Read(position, item)

    def skip_delivered(self) -> None:
        while self.position < self._delivered or self.position in self._ahead:
            if next(self._source, END) is END:
                raise StateError(
                    f"cannot resume: the source ended after {self.position} items, but more had been delivered. "
                    "The data or the pipeline has changed"
                )
            self._advance()

    def _advance(self, snapshot: bool = False) -> None:
        self.position += 1
        if snapshot or (self._interval and not self.position % self._interval):
            self.snapshots.append((self.position, snapshot_of(self._source)))


class ReadAhead(Stage[T]):
    _GLOBAL_DRAW: ClassVar[str]
    _ledger: Ledger

    def __init__(self, source: BaseNode[Any], snapshot_frequency: int, lookahead: int, stride: int = 1) -> None:
        """At most `lookahead` items are read and not delivered. `snapshot_frequency` counts `stride` items as one."""
        check_node(f"the source of {type(self).__name__}", source)
        self.source, self.snapshot_frequency = source, at_least(0, "snapshot_frequency", snapshot_frequency)
        self._lookahead, self._interval = lookahead, self.snapshot_frequency * stride
        self._reader: Reader | None = None
        self._crew: Crew | None = None
        self._intact = False  # the reader and the workers are where the ledger expects them
        self._started = self._has_had_workers = self._keeps_order = False
        if lookahead and self._interval != 1:
            self._demand_order()

    def next(self) -> T:
        if not self._intact or self._has_lost_workers():
            self._restore(thaw(self._snapshot()))
        self._started = True
        if self._ledger.ended:
            raise StopIteration
        self._intact = False
        read = self._fetch()
        if read.item is END:
            self._stop_workers()
            self._ledger = Ledger(snapshot_of(self.source), read.position, read.position, ended=True)
        else:
            self._ledger = self._after(read.position)
        self._intact = True
        if read.item is END:
            raise StopIteration
        if read.error is None:
            item: T = read.item
            return item
        try:
            raise read.error
        finally:
            del read  # A cycle through the traceback would keep the workers alive.

    def shutdown(self) -> None:
        if self._crew is not None:
            self._intact = False
            self._stop_workers()
        super().shutdown()

    def _fetch(self) -> Read:
        raise NotImplementedError

    def _has_lost_workers(self) -> bool:
        """They stayed with the parent when this process was forked."""
        return self._crew is not None and self._crew.is_inherited

    def _after(self, position: int) -> Ledger:
        source, taken_at, delivered, ahead, _ = self._ledger
        if ahead or position != delivered:
            done = {position, *ahead}
            while delivered in done:
                delivered += 1
            ahead = tuple(sorted(other for other in done if other > delivered))
        else:
            delivered += 1
        assert self._reader is not None
        snapshots = self._reader.snapshots
        while snapshots and snapshots[0][0] <= delivered:
            taken_at, source = snapshots.popleft()
        return Ledger(source, taken_at, delivered, ahead)

    def _demand_order(self) -> None:
        """This node resumes by reading some items again, so they have to come in the same order."""
        for node in graph_of(self.source):
            if isinstance(node, ReadAhead):
                node._keeps_order = True

    def _start_workers(self, pool: Pool, lanes: int, max_restarts: int = 0, seed: int | None = None) -> Crew:
        self._crew = Crew(pool, lanes, max_restarts, _ignore)
        self._crew.open([Track()] * lanes, Opening(seed=seed))
        return self._crew

    def _draw_warning(self) -> Callable[[str], None]:
        """Only the first item of all is sure to be made while the trainer waits, and so draws nothing itself."""
        first, self._has_had_workers, message = not self._has_had_workers, True, self._GLOBAL_DRAW
        return (lambda _: warnings.warn(message, ResumeWarning, stacklevel=2)) if first else _ignore

    def _stop_workers(self) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            crew.pool.close()

    def _save(self) -> dict[str, Snapshot]:
        return self._ledger._asdict() | {"started": self._started}

    def _restore(self, state: State | None) -> None:
        self._dismiss_reader(finish=state is None and self._intact and self._started)
        self.source.reset(state["source"] if state else None)
        counts = (state["taken_at"], state["delivered"], tuple(state["ahead"]), state["ended"]) if state else ()
        self._ledger = Ledger(snapshot_of(self.source) if self._lookahead else None, *counts)
        self._reader = Reader(self.source, self._ledger, self._interval if self._lookahead else 0)
        self._started, self._intact = bool(state and state["started"]), True

    def _dismiss_reader(self, finish: bool) -> None:
        self._intact = False
        reader = self._reader
        if reader is None:
            return
        reader.dismissed = True
        if self._has_lost_workers():
            reader.lock = threading.Lock()  # Its holder, if any, does not exist here.
            finish = False
        self._stop_workers()
        with reader.lock, contextlib.suppress(StateError):
            # The next pass may depend on how far this one was read, so that must not depend on timing.
            limit = self._ledger.delivered + len(self._ledger.ahead) + self._lookahead
            while finish and self._lookahead and not reader.ended and reader.position < limit:
                reader.read()
        self._reader = None

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._keeps_order = True  # The loader replays the batches since its last snapshot.
        self._dismiss_reader(finish=False)


def _ignore(message: str) -> None:
    pass
