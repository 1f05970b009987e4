"""Describes each step of a worker (the making of one batch) to the main process, as a `StateUpdate`.

An update has either a *snapshot* of the dataset's state and generators, or the batch's *fingerprint*, a checksum. A
resume loads the last snapshot, makes the later batches again (a *replay*), and compares their fingerprints. With
`snapshot_every_n_steps=3`, a stream with a `state_dict()` reports:

    step      1          2             3             4          5
    update    snapshot   fingerprint   fingerprint   snapshot   fingerprint

A checkpoint after step 3 holds the snapshot of step 1 and two steps to replay. A stream without state reports only
fingerprints, and is replayed from the start of the epoch. A map-style dataset without state reports only the generators
that were drawn from.

A snapshot is cut down to what the main process does not have yet: the generators that changed and, from a worker
process, only the changed bytes of the pickled state.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable
from typing import Any

from ...checkpoint import values
from ...checkpoint.cuda_generator import CUDA, SHARED_WITH_MODEL
from ...checkpoint.fingerprint import fingerprint
from ...checkpoint.frozen import Delta, Frozen, diff
from ...checkpoint.generators import States, is_private, without_spawner
from ...checkpoint.worker_state import MAX_AUTO_INTERVAL, Snapshot, StateUpdate, WorkerState
from ...errors import StateError
from ...introspection.probing import has_method
from ...protocols import KeepsTallies, ReportsProgress, is_stateful, keeps_tallies, read_epoch, reports_progress
from ..messages import Evidence, Task
from ..user_state.embedded_generators import find_embedded
from ..user_state.state import UserState
from .config import WorkerConfig
from .context import WorkerContext
from .reporting import WorkerWarnings

FAILED = object()  # stands in for the batch of a step that raised

# Under `snapshot_every_n_steps="auto"`, the gap between snapshots grows by one batch for each 16 KB of state.
_AUTO_BYTES_PER_STEP = 16 * 1024
# Replaces `_AUTO_BYTES_PER_STEP` for a `Mixture`. It is far higher, so that nearly every batch gets a snapshot: a
# resume can drop one of the mixture's sources only if no batch must be replayed.
_AUTO_BYTES_PER_MIXED_STEP = 2 << 20
_FORBIDDEN = 'Under resume="state", which forbids replay, its checkpoints will not load'
# A dummy name that `UnsavedGenerators.find` lists if the stream holds objects with their own `state_dict()`. Any name
# in that list makes a resume verify itself by making the batches before the snapshot again.
_PARTS = "its stateful parts"


class Snapshotter:
    """Makes one worker's `StateUpdate`s. Applied in order, they give the worker's state after each step.

    An update leaves out what earlier ones have sent, so every update must reach the main process.
    """

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        warnings: WorkerWarnings,
        sends_deltas: bool,
    ) -> None:
        self.iterator: Any = None
        # The last batch's checksum and generator states, if a resume may make that batch again to check itself.
        self.evidence: Evidence | None = None
        self._config = config
        self._user = user
        self._context = context
        self._warnings = warnings
        self._sends_deltas = sends_deltas
        self._uses_state = config.resume != "replay"
        # Whether the loader uses a `state_dict()` of the dataset, its iterator or an object inside it.
        self._is_stateful = False
        self._takes_snapshots = False  # whether that state is also taken in mid-epoch
        # Whether the next epoch may go on from where this one leaves the stream. If so, a checkpoint keeps this epoch's
        # last steps (its *tail*), which a resume replays to get the stream there.
        self._keeps_tail = False
        self._due_in = 1  # steps until the next snapshot
        self._has_stepped = False
        self._at_start: Frozen | None = None  # the dataset's state just before this epoch's `iter()`, if it is known
        self._sent_state = b""
        self._sent_generators: States = {}
        self._sent_first_uses: list[Any] = []
        # The list of batches that created a generator or a stateful object, as it was before the current batch.
        self._first_uses_before = user.first_uses
        # The iterator, if it reports progress as a `ShardedStream`'s does.
        self._reporter: ReportsProgress | None = None
        self._milestone = 0  # a count that `_reporter` raises when it wants a snapshot, as at a shard's end
        self._mixer: KeepsTallies | None = None  # the iterator, if it is a mixture's
        self._parts = user.parts.found
        self._unsaved = UnsavedGenerators(user)
        self._before_step: States = {}  # the main process's generators before this batch, if a resume may remake it
        self._drawn: set[str] = set()  # the names of the main process's generators that any step has drawn from
        # The main process's generators as a resume would leave them, after making the batches up to here again.
        self._shared_in_replay: States = {}

    def before_iter(self, is_as_built: bool) -> Snapshot:
        """Return the dataset's state and the generators' states at the epoch's start, just before `iter()`.

        The dataset's state is included even if periodic snapshots are turned off, unless `is_as_built` says that the
        dataset is unchanged since it was built. A resume then gets the same state from its own new dataset.
        """
        is_wanted = self._uses_state and (bool(self._config.interval) or not is_as_built)
        snapshot = self._at_start = self._user.try_capture() if is_wanted else None
        self._sent_state = b""
        generators = self._context.read_for_state()
        self._unsaved.begin(generators)
        return self._between_epochs(snapshot, generators)

    def begin(self, iterator: Any, snapshot: Snapshot) -> StateUpdate:
        """Start on a new epoch's iterator, and return the first update. `snapshot` is from `before_iter`."""
        self.follow(iterator)
        self._shared_in_replay = self._context.read_shared()
        # The model shares the GPU's generator, so keep its state only if the dataset's `iter()` has drawn from it.
        if (on_gpu := self._shared_in_replay.get(CUDA)) != snapshot.generators.get(CUDA):
            self._note_drawn([CUDA] if on_gpu else [])
        elif on_gpu:
            snapshot = snapshot._replace(generators=_without_cuda(snapshot.generators))
        return StateUpdate(snapshot, keeps_tail=self._keeps_tail)

    def resume(self, iterator: Any, state: WorkerState, shared_after_replay: States, is_due: bool) -> None:
        """Go on from `state`, to which the worker has just been restored.

        `is_due` forces a snapshot at the next step. It is set if the stream now goes on differently, as a `Mixture`
        with new weights does: a later resume could not replay from the old snapshot across that change.
        """
        self.follow(iterator)
        self._unsaved.resume(state)
        self._at_start = None if state.mid_epoch else state.user_state
        self._has_stepped = state.steps > 0
        self._sent_state = state.user_state.data if state.user_state else b""
        if state.mid_epoch:
            self._sent_generators = state.generators
            self._due_in = 1 if is_due else self._interval() - state.steps_to_replay
        self._shared_in_replay = {} if state.mid_epoch else shared_after_replay

    def follow(self, iterator: Any) -> None:
        """Switch to a new iterator, which is None for a map-style dataset."""
        self.iterator = iterator
        self._mixer = iterator if keeps_tallies(iterator) else None
        self._reporter = iterator if reports_progress(iterator) else None
        self._milestone = self._reporter._progress()[0] if self._reporter is not None else 0
        self._classify_state()
        self._has_stepped = False
        self._sent_generators = {}

    def capture_now(self) -> Frozen | None:
        """Return the dataset's state, or None if a resume cannot use it. Call between batches, not in `context.run`."""
        snapshot = self._user.try_capture(self.iterator) if self._takes_snapshots else None
        data = self._context.main and self._context.main.data
        if not (data and data.program.is_swapped_out) and find_embedded(snapshot):
            # The state includes a global generator, such as `torch.get_rng_state()`. Between batches, the global
            # generators hold the training script's states and not the dataset's, so the wrong one was captured.
            return None
        return snapshot

    def before_step(self, task: Task) -> None:
        """Note the state before a step, so that `after_step` can tell which generators it created or drew from."""
        self._first_uses_before = self._user.first_uses
        is_replayed = self._context.main is not None and (
            self._is_stateful or self._config.is_stream or task.is_check_batch
        )
        self._before_step = self._context.read_shared() if is_replayed else {}

    def after_step(self, batch: Any, task: Task, ended: bool, was_faulty: bool) -> StateUpdate | None:
        """Return the update for the step that has just made `batch`, or None if the worker's state is unchanged.

        `was_faulty` means that the step raised or skipped a sample. A replay might not fail in the same way, so a
        snapshot is taken at once where possible, and the batch is never used to check a resume.
        """
        if self._user.search.findings.parts is not self._parts:
            self._classify_state()
        self.evidence = None
        # A resume verifies itself by making a "check batch" again. If the dataset lazily created a random generator
        # or a stateful object for this batch, it cannot be one: at the second attempt, that object would exist already.
        is_check_batch = task.is_check_batch and self._user.first_uses is self._first_uses_before
        if not (self._is_stateful or self._config.is_stream):
            if is_check_batch and not was_faulty:
                self._shared_in_replay = {}
                self._note_evidence(fingerprint_step(batch), self._draws_to_log() if self._before_step else None)
            moved = self._context.keeps_own and self._moved_generators()
            first_uses = self._user.first_uses is not self._sent_first_uses and self._new_first_uses()
            return StateUpdate(Snapshot(None, moved or {}, first_uses=first_uses)) if moved or first_uses else None
        is_first = not self._has_stepped
        self._has_stepped = True
        if is_first and self._is_stateful:
            # An `__iter__` that uses `yield` opens its inner streams only at its first item. So look again for streams
            # of other libraries, such as Hugging Face's, which need special handling.
            self._user.adapters.rescan()
            self._consult_adapters()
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
            self._warnings.add(f"No snapshot could be taken: {problem}. Training goes on.")
            if ended:
                snapshot = Snapshot(None, self._context.read_own())
        if snapshot is not None:
            self._shared_in_replay = {}
        is_check_batch |= self._config.is_stream and self._config.resume != "state"
        checksum = fingerprint_step(batch) if snapshot is None or snapshot.unsaved or is_check_batch else 0
        if is_check_batch and batch is not None and not was_faulty:
            self._note_evidence(checksum, draws, self._milestone != milestone and not is_first)
        tallies = None if self._mixer is None else self._mixer._tallies()
        return StateUpdate(snapshot, checksum, draws, ended, self._keeps_tail, mark, problem, tallies)

    def _note_evidence(self, checksum: int, draws: States | None, has_passed_milestone: bool = False) -> None:
        """Set `evidence`, so that a resume can make this batch again and compare.

        If the loader runs in another thread, the model may draw from the same generators at the same time, and no
        resume can repeat that. The states of those generators are left out of `evidence` on purpose: a batch that
        drew from them then comes out differently when it is made again, so the resume is reported as inexact.
        """
        data = self._context.main and self._context.main.data
        if draws and data and data.shared_with_program:
            draws = {name: state for name, state in draws.items() if name not in data.shared_with_program}
        self.evidence = checksum, draws or {}, has_passed_milestone

    def _classify_state(self) -> None:
        """Work out whether the dataset has a state to save, and whether that state is valid in mid-epoch."""
        config = self._config
        user = self._user
        self._parts = user.parts.found
        self._is_stateful = self._uses_state and user.has_state(self.iterator)
        # A stream's state is valid in mid-epoch only if the stream or its iterator has a `state_dict()`. It is not
        # enough that objects inside the stream have one, since nothing would save the items buffered in the iterator.
        holds_in_mid_epoch = config.has_mid_epoch_state and (is_stateful(user.target) or not config.is_stream)
        holds_in_mid_epoch |= is_stateful(self.iterator)
        self._takes_snapshots = self._is_stateful and holds_in_mid_epoch and bool(config.interval)
        self._consult_adapters()
        self._due_in = 1

    def _draws_to_log(self) -> States | None:
        """Return the generator states that a replay must set before this step, or None if it needs none.

        In the main process, the sampler and the training script may draw from a generator between two steps, and a
        replay runs neither of them. So for each generator that this step drew from, its state before the step is
        returned, unless replaying the earlier steps would bring it to that state anyway.
        """
        before = self._before_step
        now = self._context.read_shared()
        if now == before:
            return None
        drawn = [name for name in before if now.get(name) != before[name]]
        # A snapshot usually lacks the GPU's generator, so always log that one.
        in_replay = self._shared_in_replay
        draws = {name: before[name] for name in drawn if name == CUDA or before[name] != in_replay.get(name)}
        self._shared_in_replay = self._shared_in_replay | {
            name: now[name] for name in now if now[name] != before.get(name)
        }
        self._note_drawn(drawn)
        return draws or None

    def _note_drawn(self, names: Collection[str]) -> None:
        if CUDA in names and CUDA not in self._drawn:
            self._warnings.add(SHARED_WITH_MODEL)
        self._drawn.update(names)

    def _between_epochs(self, snapshot: Frozen | None, generators: States) -> Snapshot:
        user = self._user
        self._sent_first_uses = user.first_uses
        epochs = read_epoch(user.target), user.parts.read_epochs()
        return Snapshot(self._delta(snapshot), generators, *epochs, first_uses=user.first_uses or None)

    def _new_first_uses(self) -> list[Any] | None:
        """Return the tasks that created generators or stateful objects, or None if all were sent already."""
        sent = self._sent_first_uses
        self._sent_first_uses = self._user.first_uses
        return None if len(sent) == len(self._sent_first_uses) else self._sent_first_uses

    def _follow_progress(self) -> int:
        """Return the iterator's exact position as an integer, and make a snapshot due if it has passed a milestone.

        A milestone, such as the end of a shard, is a point that a resume should not have to read across again.
        """
        assert self._reporter is not None
        milestone, mark = self._reporter._progress()
        if milestone != self._milestone:
            self._milestone = milestone
            self._due_in = 0
        return mark

    def _consult_adapters(self) -> None:
        """If the dataset uses a library's stream that cannot resume from its state, resume by replay instead, or warn.

        Also set `_keeps_tail`: whether a checkpoint keeps what is needed to make this epoch's last batches again.
        Loading a state from the epoch's end makes some streams start afresh and others carry on, so a resume repeats
        those batches to leave the stream exactly as the epoch did.
        """
        config = self._config
        adapters = self._user.adapters
        reason = adapters.why_replayed() if config.is_stream else None
        has_own_state = self._user.has_own_state(self.iterator)
        if reason and self._uses_state and (has_own_state or has_method(self._user.target, "state_dict")):
            self._is_stateful = self._takes_snapshots = False
            advice = _FORBIDDEN if config.resume == "state" else 'Pass resume="replay" to silence this'
            self._warnings.add(f"{reason}. {advice}.")
        elif config.resume != "best_effort" and (reason := adapters.why_unrepeatable()):
            self._warnings.add(reason)
        has_position = has_own_state or self._user.parts.has_source()
        outlives_epoch = self._is_stateful and has_position and config.is_stream and config.carries_over
        self._keeps_tail = outlives_epoch and not self._user.starts_afresh()

    def _in_mid_epoch(self) -> Snapshot | None:
        """Take a snapshot, or return None if the dataset has no state to give yet."""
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
        """Take the snapshot of an exhausted stream. A resume loads it only if the next epoch reuses the dataset."""
        last_state = None
        if self._takes_snapshots and not (self._config.carries_over and is_stateful(self._user.target)):
            last_state = self._user.try_capture(self.iterator)
        elif self._user.adapters.starts_together():
            last_state = self._at_start  # A resume begins such a stream again from this, in `Worker._join_others`.
        self._user.adapters.after_end()
        if not self._config.carries_over:
            return Snapshot(None, {}, last_state=last_state)
        snapshot = self._between_epochs(self._user.capture() if self._uses_state else None, self._context.read_own())
        return snapshot._replace(last_state=last_state)

    def _interval(self) -> int:
        """Return the number of steps from one snapshot to the next."""
        if isinstance(self._config.interval, int):
            return self._config.interval
        if self._config.resume == "state":
            return 1
        # A larger state is saved less often. Going by size and not by time keeps equal runs' checkpoints equal.
        allowed = _AUTO_BYTES_PER_STEP if self._mixer is None else _AUTO_BYTES_PER_MIXED_STEP
        return min(MAX_AUTO_INTERVAL, 1 + len(self._sent_state) // allowed)

    def _delta(self, snapshot: Frozen | None) -> Delta | None:
        """Return the bytes to send for `snapshot`: from a worker process, only those that differ from the last one."""
        if snapshot is None:
            return None
        sent = self._sent_state
        self._sent_state = snapshot.data
        return diff(sent, snapshot.data) if self._sends_deltas else (snapshot.data,)

    def _moved_generators(self) -> States:
        """Return the worker's own generators that have changed since they were last sent."""
        sent = self._sent_generators
        states = self._sent_generators = self._context.read_own()
        if states == sent:
            return {}
        return {name: state for name, state in states.items() if state != sent.get(name)}


class UnsavedGenerators:
    """Finds the generators that a stream holds and has drawn from in this epoch, but leaves out of its `state_dict()`.

    The loader saves those generators itself, but cannot know whether the stream draws from them for each item or only
    in `__iter__`. So the checkpoint also keeps an earlier state (a `Proof`). From there, a resume tries each way of
    restoring the generators, until the batches that it replays match the saved ones.
    """

    def __init__(self, user: UserState) -> None:
        self._user = user
        self._at_iter: States = {}  # the stream's generators just before `iter()`
        self._is_saved: dict[str, bool] = {}  # whether `state_dict()` covers each generator, which is tested only once

    def begin(self, at_iter: States) -> None:
        self._at_iter = {name: state for name, state in at_iter.items() if is_private(name)}

    def resume(self, state: WorkerState) -> None:
        self.begin(state.generators_at_iter if state.mid_epoch else state.generators)

    def find(self, iterator: Any, drawn: set[str], finds_its_place: bool) -> dict[str, int]:
        """Return the checksums, by name, of the generators that the stream drew from but `state_dict()` leaves out.

        An iterator that `finds_its_place`, as a `ShardedStream`'s does, restores its generators itself. For a sampler,
        the dataset's generators are included only if the sampler has `drawn` from them.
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
        # If the stream holds objects with their own `state_dict()`, add the dummy name `_PARTS`, so that the resume is
        # tested on earlier batches. An iterator that resumes by reading up to its position would advance those objects
        # again, after they have been restored.
        return checksums_by_name(now, [*unsaved, _PARTS] if user.parts.has_any_inside() else unsaved)

    def _is_in_state(self, names: list[str], iterator: Any) -> bool:
        """Whether `state_dict()` covers any of these generators. It does if reseeding them for a moment changes it."""
        user = self._user
        before = user.try_capture(iterator)
        with user.private.kept():
            user.private.seed(names, 0)
            return before != user.try_capture(iterator)


def fingerprint_step(batch: Any, unread: set[str] | None = None) -> int:
    """Return a batch's checksum. `FAILED`, which stands in for a batch that raised, always gives 1."""
    return 1 if batch is FAILED else fingerprint(batch, 0, unread)


def checksums_by_name(states: States, names: Iterable[str]) -> dict[str, int]:
    return {name: zlib.crc32(without_spawner(states.get(name, b""))) for name in names}


def _without_cuda(states: States) -> States:
    return {name: state for name, state in states.items() if name != CUDA}


def _can_be_logged(task: Task) -> bool:
    """Whether a task's indices may go into a checkpoint, as they must if it is to be replayed.

    Indices that are the user's own objects may not, since plain `torch.load` would refuse them.
    """
    return task.indices is None or values.is_standard(task.indices)
