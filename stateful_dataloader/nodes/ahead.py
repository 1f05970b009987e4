"""What nodes that read ahead have in common: a reader, and a committed state that trails it.

That state changes only when an item is delivered, and in one assignment, so it is right at any moment. Resuming
and recovering from an interrupted `next()` are one operation: start a reader from it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from ..checkpoint.worker_state import Tallies
from ..engine.messages import END
from ..engine.pools import Pool, Supervisor
from ..errors import DATA_ERRORS, ResumeWarning, StateError, check_integer
from .base import BaseNode, State, T, check_node, graph_of
from .plan import holding_saved_plans, holds_saved_plans
from .snapshots import Snapshot, thaw
from .stage import Placement, Stage, snapshot_of, steering_nodes
from .tallies import tallies_in


class Committed(NamedTuple):
    """Positions count the source's items and errors from the start of the pass."""

    source: Snapshot
    taken_at: int = 0  # the position of that snapshot
    delivered: int = 0  # every position before this one
    ahead: tuple[int, ...] = ()  # later positions that have been delivered out of order
    ended: bool = False


class Read(NamedTuple):
    """What the source gave at one position: an item, an error or its end, and never two of them."""

    position: int
    item: Any  # or END
    error: BaseException | None = None


class Reader:
    """Reads the items that a committed state lacks, and takes a snapshot after every `interval`."""

    def __init__(self, source: BaseNode[Any], committed: Committed, interval: int) -> None:
        self.position = committed.taken_at
        self.ended = committed.ended
        self.snapshots: deque[tuple[int, Snapshot]] = deque()
        self.lock = threading.Lock()  # held by a thread while it reads
        self.dismissed = False
        self._source = source
        self._interval = interval
        self._delivered = committed.delivered
        self._ahead = frozenset(committed.ahead)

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
        except DATA_ERRORS as error:
            self._advance(snapshot=True)  # It may not happen again, so no replay must cross it.
            return Read(position, None, error)
        self._advance()
        return Read(position, item)

    def read_plainly(self) -> Any:
        """The next item, with no snapshot and with the source's errors raised, for a node that has no workers."""
        if self._delivered or self._ahead:  # The state may be from workers, which read ahead.
            self.skip_delivered()
        try:
            item = next(self._source)
        except StopIteration:
            raise
        except DATA_ERRORS:
            self.position += 1
            raise
        self.position += 1
        return item

    def dismiss(self, is_forked: bool) -> None:
        self.dismissed = True
        if is_forked:
            self.lock = threading.Lock()  # Its holder, if any, does not exist here.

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
    """A node whose state counts only the items that it has delivered, however far it has read."""

    _GLOBAL_DRAW: ClassVar[str]
    _IDLE: ClassVar[dict[str, Any]] = {"_reader": None, "_supervisor": None, "_committed": None, "_intact": False}
    _committed: Committed

    def __init__(self, source: BaseNode[Any], snapshot_frequency: int, lookahead: int, stride: int = 1) -> None:
        """At most `lookahead` items are read and not delivered. `snapshot_frequency` counts `stride` items as one."""
        check_node(f"the source of {type(self).__name__}", source)
        self.source = source
        self.snapshot_frequency = check_integer("snapshot_frequency", snapshot_frequency, least=0)
        self._lookahead = lookahead
        self._interval = self.snapshot_frequency * stride
        self._reader: Reader | None = None
        self._supervisor: Supervisor | None = None
        self._intact = False  # the reader and the workers are where the committed state expects them
        self._started = False
        self._has_had_workers = False
        self._is_steered = self._keeps_order = bool(steering_nodes(source))
        if self._is_steered and self.snapshot_frequency == 1:
            self._interval = 1
        if lookahead and (self._interval != 1 or stride != 1):
            self._demand_order()

    def next(self) -> T:
        if not self._intact or self._has_lost_workers():
            self._restore(thaw(self._snapshot()))
        self._started = True
        if self._committed.ended:
            raise StopIteration
        self._intact = False
        read = self._fetch()
        if read.item is END:
            self._stop_workers()
            self._committed = Committed(snapshot_of(self.source), read.position, read.position, ended=True)
        else:
            self._committed = self._after(read.position)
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
        if self._supervisor is not None:
            self._intact = False
            self._stop_workers()
        super().shutdown()

    def _fetch(self) -> Read:
        raise NotImplementedError

    def _has_lost_workers(self) -> bool:
        """They stayed with the parent when this process was forked."""
        return self._supervisor is not None and self._supervisor.is_inherited

    def _after(self, position: int) -> Committed:
        source, taken_at, delivered, ahead, _ = self._committed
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
        return Committed(source, taken_at, delivered, ahead)

    def _demand_order(self) -> None:
        """This node resumes by reading some items again, so they have to come in the same order."""
        for node in graph_of(self.source):
            if isinstance(node, ReadAhead):
                node._keep_order()

    def _keep_order(self) -> None:
        self._keeps_order = True

    def _start_workers(self, pool: Pool, size: int, max_restarts: int = 0) -> Supervisor:
        self._supervisor = Supervisor(pool, size, max_restarts)
        return self._supervisor

    def _on_global_draw(self) -> Callable[[], None]:
        """Only the first item of all is sure to be made while the trainer waits, and so draws nothing itself."""
        if self._has_had_workers:
            return _ignore
        self._has_had_workers = True
        return functools.partial(warnings.warn, self._GLOBAL_DRAW, ResumeWarning, stacklevel=2)

    def _stop_workers(self) -> None:
        supervisor = self._supervisor
        self._supervisor = None
        if supervisor is not None:
            supervisor.close()

    def _save(self) -> dict[str, Snapshot]:
        return self._committed._asdict() | {"started": self._started}

    def _replays(self, state: State) -> bool:
        return bool(state["taken_at"] < state["delivered"] or state["ahead"])

    def _tallies(self) -> Tallies | None:
        return tallies_in(self._committed.source) if self._lookahead and self._reader else None

    def _restore(self, state: State | None) -> None:
        if state and self._is_steered and self._replays(state) and not holds_saved_plans():
            with holding_saved_plans():
                self._start_from(state)
            if not any(node.has_changed for node in steering_nodes(self.source)):
                return
            assert self._reader is not None
            self._reader.skip_delivered()
            state = state | {"source": thaw(snapshot_of(self.source)), "taken_at": self._reader.position}
        self._start_from(state)

    def _start_from(self, state: State | None) -> None:
        self._dismiss_reader(finish=state is None and self._intact and self._started)
        self.source.reset(state["source"] if state else None)
        source = snapshot_of(self.source) if self._lookahead else None
        if state:
            ahead = tuple(state["ahead"])
            self._committed = Committed(source, state["taken_at"], state["delivered"], ahead, state["ended"])
        else:
            self._committed = Committed(source)
        interval = self._interval if self._lookahead else 0
        self._reader = Reader(self.source, self._committed, interval)
        self._started = bool(state and state["started"])
        self._intact = True

    def _dismiss_reader(self, finish: bool) -> None:
        self._intact = False
        reader = self._reader
        if reader is None:
            return
        reader.dismiss(is_forked=self._has_lost_workers())
        finish = finish and not self._has_lost_workers()
        self._stop_workers()
        with reader.lock, contextlib.suppress(StateError):
            # The next pass may depend on how far this one was read, so that must not depend on timing.
            limit = self._committed.delivered + len(self._committed.ahead) + self._lookahead
            while finish and self._lookahead and not reader.ended and reader.position < limit:
                reader.read()
        self._reader = None

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._keeps_order = True  # The loader replays the batches since its last snapshot.
        self._dismiss_reader(finish=False)


def _ignore() -> None:
    pass
