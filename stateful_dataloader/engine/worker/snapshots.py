"""Decides when a worker takes a snapshot, and reduces it to what the main process does not have yet."""

from __future__ import annotations

from typing import Any

from ...checkpoint.deltas import Delta, diff
from ...checkpoint.fingerprint import fingerprint
from ...checkpoint.frozen import Frozen
from ...checkpoint.generators import States
from ...checkpoint.worker_state import MAX_AUTO_INTERVAL, Snapshot, StateUpdate, WorkerState
from ...errors import StateError
from ...probing import has_method
from ...protocols import ReportsProgress, is_stateful, read_epoch, reports_progress
from .caveats import Caveats
from .config import WorkerConfig
from .context import WorkerContext
from .held_generators import find_held
from .user_state import UserState

_AUTO_BYTES_PER_STEP = 16 * 1024
_FORBIDDEN = 'Under resume="state", which forbids replay, its checkpoints will not load'
FAILED = object()  # stands for the batch of a step that raised


def fingerprint_step(batch: Any) -> int:
    return 1 if batch is FAILED else fingerprint(batch)


class Snapshotter:
    """It remembers what it has sent. Applying its updates in order gives the worker's state after each step."""

    def __init__(
        self, config: WorkerConfig, user: UserState, context: WorkerContext, caveats: Caveats, sends_deltas: bool
    ) -> None:
        self.iterator: Any = None
        self._config = config
        self._user = user
        self._context = context
        self._caveats = caveats
        self._sends_deltas = sends_deltas
        self._uses_state = config.resume != "replay"
        self._is_stateful = False
        self._takes_snapshots = False  # in mid-epoch
        self._keeps_tail = False
        self._due_in = 1  # steps
        self._has_stepped = False
        self._sent_state = b""
        self._sent_generators: States = {}
        self._reporter: ReportsProgress | None = None
        self._milestone = 0

    def before_iter(self, is_as_built: bool) -> Snapshot:
        """The worker between two epochs. Even with snapshots off, one is needed unless the dataset `is_as_built`."""
        is_wanted = self._uses_state and (bool(self._config.interval) or not is_as_built)
        snapshot = self._user.try_capture() if is_wanted else None
        self._note_held_generators(snapshot)
        self._sent_state = b""
        return Snapshot(self._delta(snapshot), self._context.read_all(), read_epoch(self._user.target))

    def follow(self, iterator: Any, resumed: WorkerState | None = None) -> None:
        """Take up a new iterator, which is None for a map-style dataset."""
        config = self._config
        self.iterator = iterator
        self._reporter = iterator if reports_progress(iterator) else None
        self._milestone = self._reporter._progress()[0] if self._reporter is not None else 0
        self._is_stateful = self._uses_state and self._user.has_state(iterator)
        holds_in_mid_epoch = config.has_mid_epoch_state or is_stateful(iterator)
        self._takes_snapshots = self._is_stateful and holds_in_mid_epoch and bool(config.interval)
        self._heed_adapters()
        self._due_in = 1
        self._has_stepped = False
        self._sent_generators = {}
        if resumed is not None:
            self._has_stepped = resumed.steps > 0
            self._sent_state = resumed.user_state.data if resumed.user_state else b""
            if resumed.mid_epoch:
                self._sent_generators = resumed.generators
                self._due_in = self._interval() - resumed.steps_to_replay

    def update_at_start(self, snapshot: Snapshot) -> StateUpdate:
        return StateUpdate(snapshot, keeps_tail=self._keeps_tail)

    def capture_now(self) -> Frozen | None:
        """From outside the worker's context, between two steps."""
        snapshot = self._user.try_capture(self.iterator) if self._takes_snapshots else None
        if self._context.is_borrowed and find_held(snapshot):
            return None  # It holds the program's generators, and not the worker's.
        return snapshot

    def before_step(self) -> States | None:
        """The program may draw between two steps, so a replay needs its generators at the start of each."""
        program = self._context.program
        if program is None or not (self._is_stateful or self._config.is_stream):
            return None
        return program.read_relevant() if self._takes_snapshots or not self._has_stepped else None

    def after_step(self, batch: Any, draws: States | None, ended: bool, was_faulty: bool) -> StateUpdate | None:
        if not (self._is_stateful or self._config.is_stream):
            moved = self._context.keeps_own and self._moved_generators()
            return StateUpdate(Snapshot(None, moved)) if moved else None
        is_first = not self._has_stepped
        self._has_stepped = True
        if is_first and self._is_stateful:  # A generator function opens its streams only now.
            self._user.adapters.look_again()
            self._heed_adapters()
        self._due_in -= 1
        mark = self._follow_progress() if self._reporter is not None else 0
        snapshot = problem = None
        try:
            if ended:
                snapshot = self._at_end()
            elif self._takes_snapshots and (self._due_in <= 0 or was_faulty):  # A fault may not recur in a replay.
                snapshot = self._in_mid_epoch(is_first)
        except StateError as error:
            problem = str(error)
            self._caveats.add(f"No snapshot could be taken: {problem}. Training goes on.")
            if ended:
                snapshot = Snapshot(None, self._context.read_own())
        checksum = fingerprint_step(batch) if snapshot is None else 0
        return StateUpdate(snapshot, checksum, draws, ended, self._keeps_tail, mark, problem)

    def _follow_progress(self) -> int:
        """Returns the iterator's mark. A resume should not go back over a milestone, so one brings a snapshot due."""
        assert self._reporter is not None
        milestone, mark = self._reporter._progress()
        if milestone != self._milestone:
            self._milestone = milestone
            self._due_in = 0
        return mark

    def _heed_adapters(self) -> None:
        config = self._config
        adapters = self._user.adapters
        reason = adapters.why_replayed() if config.is_stream else None
        if reason and self._uses_state and (self._is_stateful or has_method(self._user.target, "state_dict")):
            self._is_stateful = self._takes_snapshots = False
            advice = _FORBIDDEN if config.resume == "state" else 'Pass resume="replay" to silence this'
            self._caveats.add(f"{reason}. {advice}.")
        elif config.resume != "best_effort" and (reason := adapters.why_unrepeatable()):
            self._caveats.add(reason)
        outlives_epoch = self._is_stateful and config.is_stream and config.carries_over
        self._keeps_tail = outlives_epoch and not self._user.starts_afresh()

    def _note_held_generators(self, snapshot: Frozen | None) -> None:
        """To save one of the program's generators is to use it, as much as drawing from it is."""
        program = self._context.program
        if program is not None and program.unseen:
            program.mark_seen(held.name for held in find_held(snapshot))

    def _in_mid_epoch(self, is_first: bool) -> Snapshot | None:
        snapshot = self._user.capture(self.iterator)
        if is_first:
            self._note_held_generators(snapshot)
        delta = self._delta(snapshot)
        self._due_in = self._interval()
        return None if delta is None else Snapshot(delta, self._moved_generators())

    def _at_end(self) -> Snapshot:
        self._user.adapters.after_end()
        if not self._config.carries_over:
            return Snapshot(None, {})
        delta = self._delta(self._user.capture() if self._uses_state else None)
        return Snapshot(delta, self._context.read_own(), read_epoch(self._user.target))

    def _interval(self) -> int:
        if isinstance(self._config.interval, int):
            return self._config.interval
        if self._config.resume == "state":
            return 1
        # By size and never by the clock, so that equal runs give equal states.
        return min(MAX_AUTO_INTERVAL, 1 + len(self._sent_state) // _AUTO_BYTES_PER_STEP)

    def _delta(self, snapshot: Frozen | None) -> Delta | None:
        if snapshot is None:
            return None
        sent = self._sent_state
        self._sent_state = snapshot.data
        return diff(sent, snapshot.data) if self._sends_deltas else (snapshot.data,)

    def _moved_generators(self) -> States:
        sent = self._sent_generators
        states = self._sent_generators = self._context.read_own()
        if states == sent:
            return {}
        return {name: state for name, state in states.items() if state != sent.get(name)}
