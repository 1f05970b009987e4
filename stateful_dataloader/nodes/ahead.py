"""How a node that reads ahead saves only what it has delivered. `Prefetcher` and `ParallelMapper` are built on this.

A `Reader` runs ahead in the source and takes snapshots of it. The node's state is a `Committed` value that trails the
reader. That value is replaced in one assignment, and only when an item is delivered, so it is right at any moment.

Suppose that snapshots come every 4 items, and 9 items have been read and 6 delivered. The committed state is then
`Committed(source=<snapshot after 4 items>, taken_at=4, delivered=6)`. A resume restores that snapshot, reads and
discards the items at positions 4 and 5, and delivers the one at 6. Going on after an interrupted `next()` is the same
operation.

The loader's search for generators and stateful objects does not look inside this module's classes (see
`introspection/references.py`). Moving a class in or out changes the paths in saved states.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from ..checkpoint.generators import States, differing
from ..checkpoint.worker_state import Tallies
from ..engine.messages import END
from ..engine.pools import Pool, Supervisor
from ..errors import DATA_ERRORS, ResumeWarning, StateError, check_integer
from .base import BaseNode, BuiltinNode, snapshot_of
from .format import Snapshot, State, thaw
from .graph import Placement, T, check_node, graph_of, keeping_saved_weights, keeps_saved_weights, mixtures_in
from .held import Held
from .tallies import tallies_in


class Committed(NamedTuple):
    """What a `ReadAhead` node has delivered, and a snapshot of its source from which the rest can be read.

    A position counts the source's items and errors since it last started afresh. The field names are saved as keys.
    """

    source: Snapshot
    taken_at: int = 0  # the source's position when the `source` snapshot was taken
    delivered: int = 0  # every position before this one has been delivered
    ahead: tuple[int, ...] = ()  # later positions that have been delivered out of order
    ended: bool = False  # whether the end of the source has been delivered
    # Only in a loader's dataset: for each random generator that the source has drawn from since the `source` snapshot,
    # its state at that snapshot. The loader itself saves only the present states, which are past the items read ahead.
    generators: States = {}  # noqa: RUF012 - never changed in place


class Read(NamedTuple):
    """What the source gave at one position: an item, an error or its end."""

    position: int
    item: Any  # END at the end of the source, and None with an error
    error: BaseException | None = None


class ReadAhead(BuiltinNode[T]):
    """A node whose state counts only the items that it has delivered, however far it has read.

    A subclass writes `_fetch`, which gets items from `_reader` by way of its workers.
    """

    _GLOBAL_DRAW_WARNING: ClassVar[str]  # given if a worker thread draws from a global random generator
    _RESET_IN_COPIES: ClassVar[dict[str, Any]] = {
        "_reader": None,
        "_supervisor": None,
        "_committed": None,
        "_in_sync": False,
    }
    _committed: Committed

    def __init__(self, source: BaseNode[Any], snapshot_frequency: int, lookahead: int, task_size: int = 1) -> None:
        """Set up a node that holds at most `lookahead` items that it has read and not delivered.

        The source gets a snapshot after every `snapshot_frequency` tasks, each of `task_size` items.
        """
        check_node(f"the source of {type(self).__name__}", source)
        self.source = source
        self.snapshot_frequency = check_integer("snapshot_frequency", snapshot_frequency, least=0)
        self._lookahead = lookahead
        self._interval = self.snapshot_frequency * task_size
        self._reader: Reader | None = None
        self._supervisor: Supervisor | None = None
        # Whether the reader and the workers can carry on from `_committed`, the record of what has been delivered.
        self._in_sync = False
        self._started = False  # whether an item has been asked for since the node last started afresh
        self._has_had_workers = False
        # If a `Mixture` is upstream, a resume should not read delivered items again, as its weights may have changed.
        # So deliver in order (`_keeps_order` overrides `in_order=False`), and by default snapshot after every item.
        self._follows_mixture = self._keeps_order = bool(mixtures_in(source))
        if self._follows_mixture and self.snapshot_frequency == 1:
            self._interval = 1
        if lookahead and (self._interval != 1 or task_size != 1):
            self._demand_order()

    def next(self) -> T:
        if not self._in_sync or self._has_lost_workers():  # after Ctrl-C, a failed pool, `shutdown()` or a fork
            self._restore(thaw(self._snapshot()))
        self._started = True
        if self._committed.ended:
            raise StopIteration
        self._in_sync = False
        read = self._fetch()
        if read.item is END:
            self._stop_workers()
            self._committed = Committed(snapshot_of(self.source), read.position, read.position, ended=True)
        else:
            self._committed = self._after(read.position)
        self._in_sync = True
        if read.item is END:
            raise StopIteration
        if read.error is None:
            item: T = read.item
            return item
        try:
            raise read.error
        finally:
            del read  # A reference cycle through the traceback would keep the workers alive.

    def shutdown(self) -> None:
        if self._supervisor is not None:
            self._in_sync = False
            self._stop_workers()
        super().shutdown()

    def _fetch(self) -> Read:
        """Return the next item, error or end to deliver. Starts the workers if they are not running."""
        raise NotImplementedError

    def _has_lost_workers(self) -> bool:
        """Whether this process was forked since the workers started, which left them with the parent."""
        return self._supervisor is not None and self._supervisor.is_inherited

    def _after(self, position: int) -> Committed:
        """Return what `_committed` becomes once the item at `position` is delivered.

        The result holds the newest snapshot of the source that was taken before every item still undelivered.
        """
        source, taken_at, delivered, ahead, *_ = self._committed
        if ahead or position != delivered:
            done = {position, *ahead}
            while delivered in done:
                delivered += 1
            ahead = tuple(sorted(other for other in done if other > delivered))
        else:
            delivered += 1
        assert self._reader is not None
        reader = self._reader
        while reader.snapshots and reader.snapshots[0][0] <= delivered:
            taken_at, source, reader.generators = reader.snapshots.popleft()
        return Committed(source, taken_at, delivered, ahead, False, reader.moved_generators())

    def _held_in_source(self) -> Held | None:
        """Return the source's random generators if its snapshot leaves them out and this node has to save them."""
        return None

    def _demand_order(self) -> None:
        """Make every upstream node deliver in order.

        A resume of this node reads its source again and skips delivered items by position, so the order must repeat.
        """
        for node in graph_of(self.source):
            if isinstance(node, ReadAhead):
                node._keep_order()

    def _keep_order(self) -> None:
        self._keeps_order = True

    def _start_workers(self, pool: Pool, size: int, max_restarts: int = 0) -> Supervisor:
        self._supervisor = Supervisor(pool, size, max_restarts)
        return self._supervisor

    def _on_global_draw(self) -> Callable[[], None]:
        """Return the function that a thread pool calls if a global generator is drawn from during its first item.

        The function warns only for this node's first pool. A later pool may start while the training loop is running,
        and the loop's own draws would then cause a false warning.
        """
        if self._has_had_workers:
            return _ignore
        self._has_had_workers = True
        return functools.partial(warnings.warn, self._GLOBAL_DRAW_WARNING, ResumeWarning, stacklevel=2)

    def _stop_workers(self) -> None:
        supervisor = self._supervisor
        self._supervisor = None
        if supervisor is not None:
            supervisor.close()

    def _save(self) -> dict[str, Snapshot]:
        saved = self._committed._asdict() | {"started": self._started}
        if not self._committed.generators:
            del saved["generators"]
        return saved

    def _replays(self, state: State) -> bool:
        return bool(state["taken_at"] < state["delivered"] or state["ahead"])

    def _tallies(self) -> Tallies | None:
        """Return each `Mixture`'s counts from the source's snapshot, since the live counts include items read ahead."""
        return tallies_in(self._committed.source) if self._lookahead and self._reader else None

    def _restore(self, state: State | None) -> None:
        """Go to `state`, allowing for an upstream `Mixture` whose weights have changed since the save.

        If delivered items have to be read again, that is done under the saved weights. The source is then restored a
        second time, to the position that it has reached, which applies the new weights.
        """
        if state and self._follows_mixture and self._replays(state) and not keeps_saved_weights():
            with keeping_saved_weights():
                self._start_from(state)
            if not any(node.has_changed for node in mixtures_in(self.source)):
                return
            assert self._reader is not None
            self._reader.skip_delivered()
            state = state | {"source": thaw(snapshot_of(self.source)), "taken_at": self._reader.position}
        self._start_from(state)

    def _start_from(self, state: State | None) -> None:
        """Reset the source to `state`, or to its beginning, and make a reader for it. Workers start in `next()`."""
        self._dismiss_reader(finish=state is None and self._in_sync and self._started)
        self.source.reset(state["source"] if state else None)
        source = snapshot_of(self.source) if self._lookahead else None
        if state:
            ahead = tuple(state["ahead"])
            generators = dict(state.get("generators", {}))
            self._committed = Committed(
                source, state["taken_at"], state["delivered"], ahead, state["ended"], generators
            )
        else:
            self._committed = Committed(source)
        interval = self._interval if self._lookahead else 0
        self._reader = Reader(self.source, self._committed, interval, self._held_in_source())
        self._started = bool(state and state["started"])
        self._in_sync = True

    def _dismiss_reader(self, finish: bool) -> None:
        """Stop the workers and drop the reader. With `finish`, first read as far ahead as the workers could have."""
        self._in_sync = False
        reader = self._reader
        if reader is None:
            return
        reader.dismiss(is_forked=self._has_lost_workers())
        finish = finish and not self._has_lost_workers()
        self._stop_workers()
        with reader.lock, contextlib.suppress(StateError):
            # A stateful source's next epoch may depend on how far it was read in this one. So read on to a fixed limit,
            # which does not depend on how far the workers happened to get.
            limit = self._committed.delivered + len(self._committed.ahead) + self._lookahead
            while finish and self._lookahead and not reader.ended and reader.position < limit:
                reader.read()
        self._reader = None

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        # The node now runs in a loader's dataset. The loader may resume by making the batches since its last snapshot
        # again, so the items must come in the same order every time.
        self._keeps_order = True
        self._dismiss_reader(finish=False)

    def _end_pipeline(self) -> None:
        self._dismiss_reader(finish=self._in_sync and self._started)


class Reader:
    """Reads the items that `committed` does not list as delivered, and snapshots the source every `interval` items."""

    def __init__(self, source: BaseNode[Any], committed: Committed, interval: int, held: Held | None) -> None:
        self.position = committed.taken_at
        self.ended = committed.ended
        # Oldest first: (a position, the source's snapshot there, the states there of the random generators in `held`).
        # The node takes each one off as its own state, once it has delivered every item before that position.
        self.snapshots: deque[tuple[int, Snapshot, States]] = deque()
        self.generators: States = {}  # `held`'s states at the snapshot that the node saves; set at the first read
        self._held = held
        self._drawn = set(committed.generators)  # the generators in `held` that reading the source has drawn from
        # The states that the source's generators had at the loaded snapshot. They are written back at the first read
        # and no sooner, because the loader overwrites those generators after it has loaded the pipeline.
        self._to_rewind = committed.generators if held else None
        self.lock = threading.Lock()  # locked by a thread while it reads the source
        self.dismissed = False  # once set, a thread must leave the source alone
        self._source = source
        self._interval = interval
        self._delivered = committed.delivered
        self._ahead = frozenset(committed.ahead)

    def read(self) -> Read:
        """Return the next undelivered position with its item, its error or END."""
        self.skip_delivered()
        position = self.position
        if self.ended:
            return Read(position, END)
        try:
            item = self._next_noting_draws()
        except StopIteration:
            self.ended = True
            return Read(position, END)
        except DATA_ERRORS as error:
            # Snapshot now, so that a resume starts after this position. If read again, it might not fail the same way.
            self._advance(snapshot=True)
            return Read(position, None, error)
        self._advance()
        return Read(position, item)

    def read_without_snapshot(self) -> Any:
        """Return the next item for a node without workers: take no snapshot, and let the source's errors through."""
        if self._delivered or self._ahead:  # The loaded state may be from a run with workers, which read ahead.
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

    def _next_noting_draws(self) -> Any:
        """Read an item from the source, and add the names of the random generators that it drew from to `_drawn`.

        A resume rewinds only those. A generator that the source holds but only later nodes use must not be rewound.
        """
        held = self._held
        if not held or held.found.keys() <= self._drawn:
            return next(self._source)
        before = held.read()
        try:
            return next(self._source)
        finally:
            self._drawn |= differing(held.read(), before)

    def moved_generators(self) -> States:
        """Return the states, at the snapshot that the node saves, of the generators its source has drawn from since."""
        if not (self.generators and self._held):
            return {}
        moved = differing(self.generators, self._held.read()) & self._drawn
        return {name: state for name, state in self.generators.items() if name in moved}

    def dismiss(self, is_forked: bool) -> None:
        self.dismissed = True
        if is_forked:
            self.lock = threading.Lock()  # The thread that may hold the old lock does not exist in this process.

    def skip_delivered(self) -> None:
        """After a resume, read and discard items until the next one is one that the saved run had not delivered."""
        if self._to_rewind is not None and self._held:
            self._held.write(self._to_rewind)
            self.generators, self._to_rewind = self._held.read(), None
        while self.position < self._delivered or self.position in self._ahead:
            try:
                self._next_noting_draws()
            except StopIteration:
                raise StateError(
                    f"cannot resume: the source ended after {self.position} items, but more had been delivered. "
                    "The data or the pipeline has changed"
                ) from None
            self._advance()

    def _advance(self, snapshot: bool = False) -> None:
        self.position += 1
        if snapshot or (self._interval and not self.position % self._interval):
            self.snapshots.append((self.position, snapshot_of(self._source), self._held.read() if self._held else {}))


def _ignore() -> None:
    pass
