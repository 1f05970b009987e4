"""What the main process knows about one worker: its last snapshot, and the steps to replay after it.

A *snapshot* is the `state_dict()` of the worker's dataset, with the worker's random generators. A *step* makes one
batch. With each batch a worker sends a `StateUpdate`, and `after_step` applies it when the batch is delivered. For a
worker that takes a snapshot at steps 1, 4, 7 and so on:

    after step 4    steps=4, user_state=<snapshot at step 4>, steps_to_replay=0
    after step 6    steps=6, user_state=<snapshot at step 4>, steps_to_replay=2, fingerprint=<of batches 5 and 6>

To resume after step 6, a worker loads the snapshot, makes batches 5 and 6 again, and compares their fingerprint.

A snapshot from between two epochs is ambiguous: after `load_state_dict`, one stream begins afresh, while another
carries on where its last epoch stopped. So the state also keeps the *tail* of the previous epoch, which is that epoch's
last snapshot and the steps after it. Replaying the tail brings any stream to the boundary the way it first got there.

No dict in these records is ever changed in place, so the shared `{}` defaults are safe.
"""

# ruff: noqa: RUF012

from __future__ import annotations

from typing import Any, NamedTuple

from .batch_sizes import Resizes, with_resize
from .fingerprint import chain
from .frozen import Delta, Frozen, patch
from .generators import States

MAX_AUTO_INTERVAL = 128  # the most steps between two snapshots under `snapshot_every_n_steps="auto"`
MAX_TAILS = 8  # how deeply `previous_epoch_tail` may nest, as it does when epochs are too short for a snapshot


class WorkerState(NamedTuple):
    """How far one worker has got: its last snapshot, and the steps that it has made since.

    The *snapshot* is the dataset's last `state_dict()` with the worker's random generators. A *step* is an attempt at
    one batch. A resume restores the snapshot, and then *replays* (makes again) `steps_to_replay` steps.
    """

    started: bool = False  # The worker has begun this epoch.
    ended: bool = False  # The worker's stream is exhausted.
    steps: int = 0  # steps in this epoch, including any that failed or found the stream's end
    epoch: int | None = None  # the epoch that the worker's dataset or sampler is set to
    part_epochs: dict[str, int] = {}  # the epochs that the objects inside the dataset or sampler are set to

    # The last snapshot:
    user_state: Frozen | None = None  # the `state_dict()` of the dataset, its iterator and the objects inside it
    generators: States = {}
    mid_epoch: bool = False  # The snapshot was taken after `iter(dataset)`, not between two epochs.
    after_end: bool = False  # The snapshot was taken of an exhausted stream.
    converted: bool = False  # The snapshot is from torchdata's loader, which saves no generators with it.
    generators_at_iter: States = {}  # the generators just before `iter(dataset)`, if the snapshot is `mid_epoch`
    # The previous epoch's last snapshot and the steps after it. Given a snapshot from between two epochs, some streams
    # begin afresh and others carry on. So a resume first replays these steps, to end that epoch as the saved run did.
    previous_epoch_tail: WorkerState | None = None
    # Set only in a `previous_epoch_tail` whose epoch began under checkpoint format 1 to 3. It is replayed by the rules
    # of those formats: a `ShardedStream`'s `read` sees the real worker info, and a failed batch loses its samples.
    has_old_read_rules: bool = False
    # Set if the stream holds generators or stateful objects that its `state_dict()` leaves out. It has the steps just
    # before the snapshot, which a resume replays to find out how to restore those.
    proof: Proof | None = None
    # The earlier steps, listed as in `tasks`, in which the dataset created a generator or a stateful object. A resume
    # repeats those steps first, so that the objects exist when their states are loaded.
    first_uses: Any = None

    # What has happened since the snapshot. To avoid a copy at every step, successive states share the lists `tasks`
    # and `draws`, and each state uses only the first `steps_to_replay` entries.
    steps_to_replay: int = 0
    fingerprint: int | None = 0  # the fingerprint of the batches to replay, or None if it is unknown
    tasks: Any = None  # `[indices, their offsets in the epoch's order]` for each step to replay, if map-style
    # For each step to replay, the generator states to set before it. A generator is listed if the step drew from it,
    # and other code (such as the training loop) had changed it since the previous step.
    draws: list[States] | None = None
    progress_mark: int = 0  # A ShardedStream iterator's exact progress. Unlike the snapshot, it is always up to date.
    # The dataset's state at the save, if it could not replace the snapshot. It has any changes that the training script
    # made to the dataset, which a replay would miss.
    present: Frozen | None = None
    # Once the stream has ended: the last state that was taken of it in this epoch. `user_state` is then for the next.
    last_state: Frozen | None = None
    tallies: Tallies = {}  # A mixture's counts for each source. Unlike the snapshot, they are always up to date.
    resizes: Resizes = ()  # for a stream whose batch size the script has set: the sizes of this worker's steps

    # Never saved:
    replaced: WorkerState | None = None  # the previous snapshot and its steps, which may become `previous_epoch_tail`
    epoch_start: WorkerState | None = None  # the state when the epoch began, kept for `Proof.epoch_start`
    problem: str | None = None  # why the last attempt at a snapshot failed

    @property
    def is_main_copy(self) -> bool:
        """Whether this holds only a state of the main process's dataset, and nothing from the worker's copy of it."""
        return self.user_state is not None and self == WorkerState(user_state=self.user_state)

    @property
    def has_no_past(self) -> bool:
        """Whether the snapshot is from an epoch's start, with no earlier epoch to replay before it."""
        return not (self.mid_epoch or self.previous_epoch_tail)

    @property
    def lacks_snapshot(self) -> bool:
        """Whether taking a snapshot has failed, and there is no earlier one to fall back on."""
        return self.problem is not None and self.user_state is None

    @property
    def needs_replay(self) -> bool:
        return self.steps_to_replay > 0 or self.proof is not None

    @property
    def replays_from_start(self) -> bool:
        """Whether a resume has to replay the epoch from its start, for lack of a snapshot inside it."""
        return self.steps_to_replay > 0 and not self.mid_epoch


class Proof(NamedTuple):
    """What a resume needs for a stream that holds random generators but leaves them out of its `state_dict()`.

    A stream that draws for each item needs its generators as they were at its last `state_dict()` (the snapshot). One
    that shuffles in `__iter__` needs them as they were before `iter()`. The resume makes the last batches before the
    snapshot again in each of these two ways, and keeps the way that reproduces them.
    """

    lead: WorkerState  # an earlier state, whose steps to replay end at the snapshot
    generators: dict[str, int]  # the checksums of the left-out generators at the snapshot
    epoch_start: WorkerState | None  # the state to replay the whole epoch from, if neither way works


class Tally(NamedTuple):
    """How much one worker's mixture has taken from one source."""

    items: int = 0
    tokens: int = 0
    epochs: int = 0  # how many times the worker has finished its share of the source


Tallies = dict[str, Tally]


class Snapshot(NamedTuple):
    """A dataset's `state_dict()` and random generators as a worker sends them: only what changed since it last did."""

    user_state: Delta | None
    generators: States
    epoch: int | None = None  # the epoch that the dataset is set to; sent only between two epochs
    part_epochs: dict[str, int] = {}  # sent only between two epochs
    unsaved: dict[str, int] | None = None  # checksums of the generators that the stream's own state leaves out
    # The batches in which the dataset created a generator or a stateful object. In mid-epoch, sent only if one is new.
    first_uses: Any = None
    last_state: Frozen | None = None  # set if the stream has ended; see `WorkerState.last_state`


class StateUpdate(NamedTuple):
    """How a worker's state changed as it started or made one batch. It travels with the worker's reply."""

    snapshot: Snapshot | None = None
    fingerprint: int = 0  # the batch's checksum, if a resume may have to make the batch again
    draws: States | None = None  # the generator states that a resume must set before it makes this batch again
    ended: bool = False
    keeps_tail: bool = False  # The stream's state outlives an epoch, so keep its last batches for a resume to replay.
    progress_mark: int = 0  # a ShardedStream's counts of shards started and samples yielded, packed into one number
    problem: str | None = None  # why a snapshot that was due could not be taken
    tallies: Tallies | None = None  # a mixture's counts for each source


def after_start(state: WorkerState, update: StateUpdate) -> WorkerState:
    """Return a worker's state after it has started.

    A worker that begins an epoch sends a snapshot. One that resumes sends only the fingerprint of the batches that it
    replayed, if the loaded state did not have that.
    """
    if update.snapshot is None:
        return state._replace(fingerprint=update.fingerprint)
    tail = state.previous_epoch_tail if update.keeps_tail else None
    boundary = _at_boundary(state, update.snapshot, tail)
    return boundary._replace(started=True, after_end=state.after_end)


def after_step(state: WorkerState, update: StateUpdate, task: list[Any] | None = None) -> WorkerState:
    """Return a worker's state after one more batch. `task` is `[indices, their offsets]`, or None for a stream."""
    state = _apply_step(state, update, task)
    return state._replace(tallies=update.tallies) if update.tallies else state


def with_step_size(state: WorkerState, size: int) -> WorkerState:
    """Return `state` with a record that the stream's next batch has `size` samples."""
    if state.resizes and state.resizes[-1].size == size:
        return state
    return state._replace(resizes=with_resize(state.resizes, state.steps, size))


def with_snapshot(state: WorkerState, user_state: Frozen, generators: States, first_uses: Any = None) -> WorkerState:
    """Return `state` with a new snapshot that was taken between two batches, so that nothing is left to replay."""
    return WorkerState(
        started=True,
        steps=state.steps,
        epoch=state.epoch,
        part_epochs=state.part_epochs,
        user_state=user_state,
        first_uses=first_uses or state.first_uses,
        generators=generators,
        mid_epoch=True,
        generators_at_iter=_generators_at_iter(state),
        progress_mark=state.progress_mark,
        tallies=state.tallies,
        resizes=state.resizes,
        replaced=state._replace(replaced=None) if state.steps_to_replay else state.replaced,
    )


def carry_over(state: WorkerState, has_old_read_rules: bool = False) -> WorkerState:
    """Return the state in which a persistent worker, or the one in the main process, enters the next epoch.

    `has_old_read_rules` says that the ending epoch began under checkpoint format 1 to 3. A replay of its last batches
    must then read the stream as those formats did (see `EpochConfig`).
    """
    if not state.started or not (state.steps or state.mid_epoch):
        state = state._replace(started=False, ended=False, steps=0, progress_mark=0, present=None, last_state=None)
    else:
        # Keep the old epoch's last snapshot and later batches, which a resume replays to leave that epoch as this run
        # did. At least one batch is needed, since an `__iter__` with `yield` does nothing until the first `next()`.
        # So if no batch followed the latest snapshot, keep the previous snapshot (`replaced`).
        tail = state if state.steps_to_replay or state.replaced is None else state.replaced
        state = WorkerState(previous_epoch_tail=_as_tail(tail))
    if has_old_read_rules and state.previous_epoch_tail is not None:
        return state._replace(previous_epoch_tail=state.previous_epoch_tail._replace(has_old_read_rules=True))
    return state


def rewound(state: WorkerState) -> WorkerState:
    """Return a sampler's `state` as it was at the epoch's start. Its snapshot must be from before `iter(sampler)`."""
    return state._replace(steps=0, steps_to_replay=0, fingerprint=0, draws=None, present=None)


def to_replay(worker: WorkerState) -> WorkerState:
    """Return a worker's state with its snapshot dropped, and all its batches in this epoch to be made again."""
    if not worker.mid_epoch:
        return worker._replace(user_state=None, previous_epoch_tail=None, present=None, last_state=None)
    return WorkerState(
        started=True,
        steps=worker.steps,
        epoch=worker.epoch,
        part_epochs=worker.part_epochs,
        generators=worker.generators_at_iter,
        steps_to_replay=worker.steps,
        fingerprint=None,  # The saved fingerprint covers only the batches after the snapshot.
        progress_mark=worker.progress_mark,
        tallies=worker.tallies,
        resizes=worker.resizes,
    )


def trim(state: WorkerState) -> WorkerState:
    """Return `state` without what a resume does not need, for saving.

    Later states share the lists `tasks` and `draws` and append to them, so both are cut to `steps_to_replay` items.
    """
    tail = state.previous_epoch_tail
    proof = state.proof
    if not (tail or proof or state.tasks or state.draws or state.replaced):
        return state  # The usual case, kept fast because some trainers save after every step.
    if proof is not None:
        proof = Proof(trim(proof.lead), proof.generators, proof.epoch_start and trim(proof.epoch_start))
    tasks = (state.tasks or [])[: state.steps_to_replay]
    draws = (state.draws or [])[: state.steps_to_replay]
    return state._replace(
        previous_epoch_tail=tail and trim(tail),
        proof=proof,
        tasks=tasks or None,
        draws=draws if any(draws) else None,
        replaced=None,
    )


def _apply_step(state: WorkerState, update: StateUpdate, task: list[Any] | None) -> WorkerState:
    snapshot = update.snapshot
    if snapshot is None:
        return _with_step_to_replay(state, update, task)
    # `stepped` is the old snapshot with the steps up to this one. A resume may have to replay them for two reasons:
    # to end the stream's epoch as this run did (`keeps_tail`), or to try out ways of restoring generators that the
    # stream's `state_dict()` omits (`unsaved`).
    needs_step = update.keeps_tail or snapshot.unsaved
    stepped = _with_step_to_replay(state, update, task) if needs_step else None
    if update.ended:
        return _at_end(state, update, stepped)
    epoch_start = _epoch_start(state) if snapshot.unsaved is not None else None
    proof = None
    if stepped is not None and snapshot.unsaved:
        lead = stepped._replace(proof=None, epoch_start=None)
        proof = Proof(lead, snapshot.unsaved, epoch_start if lead.mid_epoch else None)
    # An epoch's first snapshot has all the generators, and later ones only those that have changed.
    unchanged = state.generators if state.mid_epoch else {}
    is_stream = task is None
    return WorkerState(
        started=True,
        steps=state.steps + 1,
        epoch=state.epoch,
        part_epochs=state.part_epochs,
        user_state=_patched(state, snapshot),
        generators=unchanged | snapshot.generators,
        mid_epoch=True,
        generators_at_iter=_generators_at_iter(state) if is_stream else state.generators_at_iter,
        progress_mark=update.progress_mark,
        resizes=state.resizes,
        proof=proof,
        first_uses=snapshot.first_uses or state.first_uses,
        replaced=stepped if update.keeps_tail else None,
        epoch_start=epoch_start,
    )


def _epoch_start(state: WorkerState) -> WorkerState | None:
    """Return the worker's state when the epoch began. `epoch_start` is not saved, so after a load look in `proof`."""
    if not state.mid_epoch:
        return state._replace(steps=0, steps_to_replay=0, tasks=None, present=None)
    if state.epoch_start is not None or state.proof is None:
        return state.epoch_start
    return state.proof.epoch_start or _epoch_start(state.proof.lead)


def _generators_at_iter(state: WorkerState) -> States:
    return state.generators_at_iter if state.mid_epoch else state.generators


def _with_step_to_replay(state: WorkerState, update: StateUpdate, task: list[Any] | None) -> WorkerState:
    """Return `state` with the same snapshot and one more step to replay."""
    position = state.steps_to_replay
    return state._replace(
        steps=state.steps + 1,
        steps_to_replay=position + 1,
        fingerprint=None if state.fingerprint is None else chain(state.fingerprint, update.fingerprint),
        tasks=_logged(state.tasks, position, task),
        draws=_logged(state.draws, position, update.draws),
        progress_mark=update.progress_mark,
        present=None,
        replaced=None,
        problem=update.problem or state.problem,
    )


def _logged(log: list[Any] | None, position: int, entry: Any) -> list[Any] | None:
    """Return the per-batch list `log` with `entry` as its last item, at `position`. It may be changed in place."""
    if entry is None:
        return log
    if log is None or not position:
        log = []
    del log[position:]  # Drop the entries of batches that were made but never delivered.
    log += [{}] * (position - len(log))
    log.append(entry)
    return log


def _patched(state: WorkerState, snapshot: Snapshot) -> Frozen | None:
    """Return the dataset's whole pickled state. `snapshot` has only the bytes that differ from `state.user_state`."""
    if snapshot.user_state is None:
        return None
    previous = state.user_state.data if state.user_state else b""
    return Frozen(patch(previous, snapshot.user_state))


def _at_boundary(state: WorkerState, snapshot: Snapshot, tail: WorkerState | None) -> WorkerState:
    """Return the state of a worker that has sent `snapshot` between two epochs."""
    return WorkerState(
        epoch=snapshot.epoch,
        part_epochs=snapshot.part_epochs,
        first_uses=snapshot.first_uses,
        user_state=_patched(state, snapshot),
        generators=snapshot.generators,
        # `tail` is the previous epoch's last batches, which a resume replays. Drop its `proof`, which only serves to
        # restore the stream's generators: after that replay, a resume sets them from `snapshot` anyway.
        previous_epoch_tail=tail and tail._replace(proof=None),
    )


def _at_end(state: WorkerState, update: StateUpdate, stepped: WorkerState | None) -> WorkerState:
    """Return the state of a worker whose stream has just ended.

    `stepped` is the worker's last snapshot with the batches from there to the end. It is kept so that a resume can end
    the stream the same way, unless that would mean making more than `MAX_AUTO_INTERVAL` batches again.
    """
    assert update.snapshot is not None
    tail = None
    if stepped is not None and stepped.steps_to_replay <= MAX_AUTO_INTERVAL:
        tail = _as_tail(stepped)
    earlier_problem = None if state.user_state else state.problem
    return _at_boundary(state, update.snapshot, tail)._replace(
        ended=True,
        after_end=True,
        steps=state.steps + 1,
        progress_mark=update.progress_mark,
        last_state=update.snapshot.last_state,
        problem=update.problem or earlier_problem,
    )


def _as_tail(state: WorkerState) -> WorkerState:
    """Return `state` as a `previous_epoch_tail`: the last batches of an epoch, for a resume to make again.

    `state` may have a `previous_epoch_tail` of its own, which is dropped if the chain would exceed `MAX_TAILS` epochs.
    """
    depth = 1
    earlier = state.previous_epoch_tail
    while earlier:
        depth += 1
        earlier = earlier.previous_epoch_tail
    if depth > MAX_TAILS:
        state = state._replace(previous_epoch_tail=None)
    return state._replace(replaced=None, epoch_start=None)
