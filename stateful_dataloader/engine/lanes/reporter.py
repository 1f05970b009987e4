"""Decides when a lane takes a snapshot, and reduces it to what the ledger does not have yet."""

from __future__ import annotations

from typing import Any

from ...errors import StateError
from ...probing import attribute, has_method
from ...state.delta import Delta, diff
from ...state.fingerprint import fingerprint
from ...state.frozen import Frozen
from ...state.generators import States
from ...state.protocol import is_stateful
from ...state.track import MAX_AUTO_INTERVAL, Report, Snapshot, Track
from ..epochs import read_epoch
from ..settings import Recipe
from .scope import Scope
from .source import Source

_AUTO_BYTES_PER_STEP = 16 * 1024
_FORBIDDEN = 'Under resume="state", which forbids replay, its checkpoints will not load'
FAILED = object()  # stands for the batch of a step that raised


def fingerprint_step(batch: Any) -> int:
    return 1 if batch is FAILED else fingerprint(batch)


def _count(iterator: Any, name: str) -> int:
    count = attribute(iterator, name)
    return count if type(count) is int else 0


class Reporter:
    def __init__(self, recipe: Recipe, source: Source, scope: Scope, remote: bool) -> None:
        self._recipe, self._source, self._scope, self._remote = recipe, source, scope, remote
        self._uses_state = recipe.resume != "replay"
        self.object_state_holds_inside = True
        self._iterator: Any = None
        self._stateful = self._snapshots = False
        self._due_in = 1
        self._stepped = False
        self._sent_objects = b""
        self._sent_generators: States = {}
        self._milestone = 0
        self._caveat: str | None = None
        if recipe.workers:
            source.quirks.unshare_epochs()

    def before_opening(self, first_pass: bool) -> Snapshot:
        """The lane between two passes, just before `iter()`."""
        wanted = self._uses_state and bool(self._recipe.interval or not first_pass)
        self._sent_objects = b""
        objects = self._delta(self._source.try_capture() if wanted else None)
        return Snapshot(objects, self._scope.read_all(), read_epoch(self._source.target))

    def follow(self, iterator: Any, resumed: Track | None = None) -> None:
        recipe = self._recipe
        self._iterator, self._milestone = iterator, _count(iterator, "milestone")
        self._stateful = self._uses_state and self._source.has_state(iterator)
        holds_inside = self.object_state_holds_inside or is_stateful(iterator)
        self._snapshots = self._stateful and holds_inside and bool(recipe.interval)
        self._heed_quirks()
        self._due_in, self._stepped, self._sent_generators = 1, False, {}
        if resumed is not None:
            self._stepped = resumed.steps > 0
            self._sent_objects = resumed.objects.data if resumed.objects else b""
            if resumed.inside:
                self._sent_generators = resumed.generators
                self._due_in = self._interval() - resumed.since

    @property
    def leads_in(self) -> bool:
        starts_afresh = self._source.quirks.is_bare or attribute(self._source.target, "_starts_afresh") is True
        return self._stateful and self._recipe.is_stream and self._recipe.carries and not starts_afresh

    def take_caveat(self) -> str | None:
        """What the user should know about resuming this dataset, if it has not been passed on yet."""
        caveat, self._caveat = self._caveat, None
        return caveat

    def capture_now(self) -> Frozen | None:
        return self._source.try_capture(self._iterator) if self._snapshots else None

    def before_step(self) -> States | None:
        """The program may draw between two steps, so a replay needs its generators at the start of each."""
        program = self._scope.program
        if program is None or not (self._stateful or self._recipe.is_stream):
            return None
        return program.read_relevant() if self._snapshots or not self._stepped else None

    def after_step(self, batch: Any, draws: States | None, ended: bool, faulty: bool) -> Report | None:
        if not (self._stateful or self._recipe.is_stream):
            moved = self._scope.keeps_own and self._moved_generators()
            return Report(Snapshot(None, moved)) if moved else None
        if not self._stepped and self._stateful:  # a generator function opens its streams only now
            self._source.quirks.survey()
            self._heed_quirks()
        self._stepped = True
        self._due_in -= 1
        milestone = _count(self._iterator, "milestone")  # a point that a resume should not go back over
        if milestone != self._milestone:
            self._milestone, self._due_in = milestone, 0
        snapshot, problem = None, None
        try:
            if ended:
                snapshot = self._at_end()
            elif self._snapshots and (self._due_in <= 0 or faulty):  # a fault may not happen again on replay
                snapshot = self._inside()
        except StateError as error:
            problem = str(error)
            snapshot = Snapshot(None, self._scope.read_own()) if ended else None
        checksum = fingerprint_step(batch) if snapshot is None else 0
        mark = _count(self._iterator, "progress_mark")
        return Report(snapshot, checksum, draws, ended, self.leads_in, mark, problem)

    def _heed_quirks(self) -> None:
        quirks, resume = self._source.quirks, self._recipe.resume
        reason = quirks.why_replayed() if self._recipe.is_stream else None
        if reason and self._uses_state and (self._stateful or has_method(self._source.target, "state_dict")):
            self._stateful = self._snapshots = False
            advice = _FORBIDDEN if resume == "state" else 'Pass resume="replay" to silence this'
            self._caveat = f"{reason}. {advice}."
        elif resume != "best_effort":
            self._caveat = quirks.why_unrepeatable()

    def _inside(self) -> Snapshot | None:
        objects = self._delta(self._source.capture(self._iterator))
        self._due_in = self._interval()
        return None if objects is None else Snapshot(objects, self._moved_generators())

    def _at_end(self) -> Snapshot:
        self._source.quirks.forget_positions()
        if not self._recipe.carries:
            return Snapshot(None, {})
        objects = self._delta(self._source.capture() if self._uses_state else None)
        return Snapshot(objects, self._scope.read_own(), read_epoch(self._source.target))

    def _interval(self) -> int:
        if isinstance(self._recipe.interval, int):
            return self._recipe.interval
        if self._recipe.resume == "state":
            return 1
        # By size and never by the clock, so that equal runs give equal states.
        return min(MAX_AUTO_INTERVAL, 1 + len(self._sent_objects) // _AUTO_BYTES_PER_STEP)

    def _delta(self, objects: Frozen | None) -> Delta | None:
        if objects is None:
            return None
        sent, self._sent_objects = self._sent_objects, objects.data
        return diff(sent, objects.data) if self._remote else (objects.data,)

    def _moved_generators(self) -> States:
        sent, states = self._sent_generators, self._scope.read_own()
        self._sent_generators = states
        return {name: state for name, state in states.items() if state != sent.get(name)}
