"""Decides when a worker takes a snapshot, and reduces it to what the main process does not have yet."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

from ...checkpoint import values
from ...checkpoint.fingerprint import fingerprint
from ...checkpoint.frozen import Delta, Frozen, diff
from ...checkpoint.generators import States, is_private, without_spawner
from ...checkpoint.worker_state import MAX_AUTO_INTERVAL, Snapshot, StateUpdate, WorkerState
from ...errors import StateError
from ...introspection.probing import has_method
from ...protocols import KeepsTallies, ReportsProgress, is_stateful, keeps_tallies, read_epoch, reports_progress
from ..messages import Evidence, Task
from ..user_state.embedded_generators import find_held
from ..user_state.state import UserState
from .config import WorkerConfig
from .context import WorkerContext, WorkerWarnings

FAILED = object()  # stands for the batch of a step that raised

_AUTO_BYTES_PER_STEP = 16 * 1024
_AUTO_BYTES_PER_MIXED_STEP = 2 << 20  # A source can be dropped only where no step is to be replayed.
_FORBIDDEN = 'Under resume="state", which forbids replay, its checkpoints will not load'
_PARTS = "its stateful parts"  # stands for them among the generators' names


class Snapshotter:
    """It remembers what it has sent. Applying its updates in order gives the worker's state after each step."""

    def __init__(
        self, config: WorkerConfig, user: UserState, context: WorkerContext, caveats: WorkerWarnings, sends_deltas: bool
    ) -> None:
        self.iterator: Any = None
        self.evidence: Evidence | None = None  # of the last step, if it is a witness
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
        self._sent_first_uses: list[Any] = []
        self._first_uses_before = user.first_uses  # the present step
        self._reporter: ReportsProgress | None = None
        self._milestone = 0
        self._mixer: KeepsTallies | None = None
        self._parts = user.parts.found
        self._unsaved = Unsaved(user)
        self._before_step: States = {}
        self._drawn: set[str] = set()
        self._in_replay: States = {}  # the generators of the main process, as a replay up to here would leave them

    def before_iter(self, is_as_built: bool) -> Snapshot:
        """The worker between two epochs. Even with snapshots off, one is needed unless the dataset `is_as_built`."""
        is_wanted = self._uses_state and (bool(self._config.interval) or not is_as_built)
        snapshot = self._user.try_capture() if is_wanted else None
        self._sent_state = b""
        generators = self._context.read_all()
        self._unsaved.begin(generators)
        return self._between_epochs(snapshot, generators)

    def begin(self, iterator: Any, snapshot: Snapshot) -> StateUpdate:
        self.follow(iterator)
        self._in_replay = self._context.read_shared()
        return StateUpdate(snapshot, keeps_tail=self._keeps_tail)

    def resume(self, iterator: Any, state: WorkerState, shared_after_replay: States, is_due: bool) -> None:
        self.follow(iterator)
        self._unsaved.resume(state)
        self._has_stepped = state.steps > 0
        self._sent_state = state.user_state.data if state.user_state else b""
        if state.mid_epoch:
            self._sent_generators = state.generators
            self._due_in = 1 if is_due else self._interval() - state.steps_to_replay
        self._in_replay = {} if state.mid_epoch else shared_after_replay

    def follow(self, iterator: Any) -> None:
        self.iterator = iterator
        self._mixer = iterator if keeps_tallies(iterator) else None
        self._reporter = iterator if reports_progress(iterator) else None
        self._milestone = self._reporter._progress()[0] if self._reporter is not None else 0
        self._decide()
        self._has_stepped = False
        self._sent_generators = {}

    def capture_now(self) -> Frozen | None:
        """From outside the worker's context, between two steps."""
        snapshot = self._user.try_capture(self.iterator) if self._takes_snapshots else None
        data = self._context.main and self._context.main.data
        if not (data and data.program.is_swapped_out) and find_held(snapshot):
            return None  # It holds the program's generators, and not the worker's.
        return snapshot

    def before_step(self, task: Task) -> None:
        self._first_uses_before = self._user.first_uses
        is_replayed = self._context.main is not None and (
            self._is_stateful or self._config.is_stream or task.is_check_batch
        )
        self._before_step = self._context.read_shared() if is_replayed else {}

    def after_step(self, batch: Any, task: Task, ended: bool, was_faulty: bool) -> StateUpdate | None:
        if self._user.search.findings.parts is not self._parts:
            self._decide()
        self.evidence = None
        # A batch that has made a generator or a part would not make it a second time.
        is_check_batch = task.is_check_batch and self._user.first_uses is self._first_uses_before
        if not (self._is_stateful or self._config.is_stream):
            if is_check_batch and not was_faulty:
                self._in_replay = {}
                self._note_evidence(fingerprint_step(batch), self._draws_to_log() if self._before_step else None)
            moved = self._context.keeps_own and self._moved_generators()
            first_uses = self._user.first_uses is not self._sent_first_uses and self._new_first_uses()
            return StateUpdate(Snapshot(None, moved or {}, first_uses=first_uses)) if moved or first_uses else None
        is_first = not self._has_stepped
        self._has_stepped = True
        if is_first and self._is_stateful:  # A generator function opens its streams only now.
            self._user.adapters.look_again()
            self._heed_adapters()
        self._due_in -= 1
        draws = self._draws_to_log() if self._before_step else None
        is_required = self._is_stateful and not _can_be_logged(task)
        milestone = self._milestone
        mark = self._follow_progress() if self._reporter is not None else 0
        snapshot = problem = None
        try:
            if ended:
                snapshot = self._at_end()
            elif is_required or (self._takes_snapshots and (self._due_in <= 0 or was_faulty)):
                snapshot = self._in_mid_epoch()
        except StateError as error:
            problem = str(error)
            self._caveats.add(f"No snapshot could be taken: {problem}. Training goes on.")
            if ended:
                snapshot = Snapshot(None, self._context.read_own())
        if snapshot is not None:
            self._in_replay = {}
        is_check_batch |= self._config.is_stream and self._config.keeps_check_batches
        checksum = fingerprint_step(batch) if snapshot is None or snapshot.unsaved or is_check_batch else 0
        if is_check_batch and batch is not None and not was_faulty:
            self._note_evidence(checksum, draws, self._milestone != milestone and not is_first)
        tallies = None if self._mixer is None else self._mixer._tallies()
        return StateUpdate(snapshot, checksum, draws, ended, self._keeps_tail, mark, problem, tallies)

    def _note_evidence(self, checksum: int, draws: States | None, has_passed_milestone: bool = False) -> None:
        """No resume can bring back a generator that the model races for. Without it, a batch that drew will differ."""
        data = self._context.main and self._context.main.data
        if draws and data and data.raced_for:
            draws = {name: state for name, state in draws.items() if name not in data.raced_for}
        self.evidence = checksum, draws or {}, has_passed_milestone

    def _decide(self) -> None:
        """What kind of state it has, and when that is taken."""
        config = self._config
        user = self._user
        self._parts = user.parts.found
        self._is_stateful = self._uses_state and user.has_state(self.iterator)
        # The parts of a stream without state say nothing of the items that its iterator holds.
        holds_in_mid_epoch = config.has_mid_epoch_state and (is_stateful(user.target) or not config.is_stream)
        holds_in_mid_epoch |= is_stateful(self.iterator)
        self._takes_snapshots = self._is_stateful and holds_in_mid_epoch and bool(config.interval)
        self._heed_adapters()
        self._due_in = 1

    def _draws_to_log(self) -> States | None:
        """A sampler and a dataset in one process draw in turns, and the program may seed. A replay has neither.

        So it needs the state of each generator that this step drew from, if something else had moved that.
        """
        before = self._before_step
        now = self._context.read_shared()
        if now == before:
            return None
        drawn = [name for name in before if now.get(name) != before[name]]
        draws = {name: before[name] for name in drawn if before[name] != self._in_replay.get(name)}
        self._in_replay = self._in_replay | {name: now[name] for name in now if now[name] != before.get(name)}
        self._drawn.update(drawn)
        return draws or None

    def _between_epochs(self, snapshot: Frozen | None, generators: States) -> Snapshot:
        user = self._user
        self._sent_first_uses = user.first_uses
        epochs = read_epoch(user.target), user.parts.read_epochs()
        return Snapshot(self._delta(snapshot), generators, *epochs, first_uses=user.first_uses or None)

    def _new_first_uses(self) -> list[Any] | None:
        sent = self._sent_first_uses
        self._sent_first_uses = self._user.first_uses
        return None if len(sent) == len(self._sent_first_uses) else self._sent_first_uses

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
        has_own_state = self._user.has_own_state(self.iterator)
        if reason and self._uses_state and (has_own_state or has_method(self._user.target, "state_dict")):
            self._is_stateful = self._takes_snapshots = False
            advice = _FORBIDDEN if config.resume == "state" else 'Pass resume="replay" to silence this'
            self._caveats.add(f"{reason}. {advice}.")
        elif config.resume != "best_effort" and (reason := adapters.why_unrepeatable()):
            self._caveats.add(reason)
        has_position = has_own_state or self._user.parts.has_source()
        outlives_epoch = self._is_stateful and has_position and config.is_stream and config.carries_over
        self._keeps_tail = outlives_epoch and not self._user.starts_afresh()

    def _in_mid_epoch(self) -> Snapshot | None:
        snapshot = self._user.capture(self.iterator)
        delta = self._delta(snapshot)
        self._due_in = self._interval()
        if delta is None:
            return None
        unsaved = None
        if self._config.is_stream and (self._parts or not self._user.private.is_empty):
            unsaved = self._unsaved.find(self.iterator, self._drawn, finds_its_place=self._reporter is not None)
        return Snapshot(delta, self._moved_generators(), unsaved=unsaved, first_uses=self._new_first_uses())

    def _at_end(self) -> Snapshot:
        self._user.adapters.after_end()
        if not self._config.carries_over:
            return Snapshot(None, {})
        return self._between_epochs(self._user.capture() if self._uses_state else None, self._context.read_own())

    def _interval(self) -> int:
        if isinstance(self._config.interval, int):
            return self._config.interval
        if self._config.resume == "state":
            return 1
        # By size and never by the clock, so that equal runs give equal states.
        allowed = _AUTO_BYTES_PER_STEP if self._mixer is None else _AUTO_BYTES_PER_MIXED_STEP
        return min(MAX_AUTO_INTERVAL, 1 + len(self._sent_state) // allowed)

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


class Unsaved:
    """A snapshot of a stream that has any needs a `Proof`. Each generator is tested once."""

    def __init__(self, user: UserState) -> None:
        self._user = user
        self._at_iter: States = {}
        self._is_saved: dict[str, bool] = {}

    def begin(self, at_iter: States) -> None:
        self._at_iter = {name: state for name, state in at_iter.items() if is_private(name)}

    def resume(self, state: WorkerState) -> None:
        self.begin(state.generators_at_iter if state.mid_epoch else state.generators)

    def find(self, iterator: Any, drawn: set[str], finds_its_place: bool) -> dict[str, int]:
        """Their checksums. An iterator that `finds_its_place` sees to the generators itself.

        Of those that a sampler has borrowed from its dataset, only the ones that it has `drawn` from count.
        """
        user = self._user
        borrowed = {name: state for name, state in user.private.read_borrowed().items() if name in drawn}
        now = {} if finds_its_place else user.private.read_own() | borrowed
        moved = [name for name, state in now.items() if state != self._at_iter.get(name)]
        untested = [name for name in moved if name not in self._is_saved]
        if untested and not self._is_in_state(untested, iterator):
            self._is_saved |= dict.fromkeys(untested, False)
        for name in untested:
            if name not in self._is_saved:
                self._is_saved[name] = len(untested) == 1 or self._is_in_state([name], iterator)
        unsaved = [name for name in moved if not self._is_saved[name]]
        # An iterator that finds its place by reading up to it would move the parts a second time.
        return checksums_of(now, [*unsaved, _PARTS] if user.parts.has_any_inside() else unsaved)

    def _is_in_state(self, names: list[str], iterator: Any) -> bool:
        """Whether the state changes if any of them does."""
        user = self._user
        before = user.try_capture(iterator)
        with user.private.kept():
            user.private.seed(names, 0)
            return before != user.try_capture(iterator)


def fingerprint_step(batch: Any, unread: set[str] | None = None) -> int:
    return 1 if batch is FAILED else fingerprint(batch, 0, unread)


def checksums_of(states: States, names: Iterable[str]) -> dict[str, int]:
    return {name: zlib.crc32(without_spawner(states.get(name, b""))) for name in names}


def _can_be_logged(task: Task) -> bool:
    """A step to replay has its indices in the checkpoint, where the user's own objects must not get."""
    return task.indices is None or values.is_standard(task.indices)
