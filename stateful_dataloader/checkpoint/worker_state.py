"""What the main process knows of a logical worker: its last snapshot, and the steps to replay after it.

A snapshot taken in mid-epoch is simple to restore. One taken between epochs is not, because after
`load_state_dict` one stream begins afresh while another carries on where its last epoch stopped. So the state
keeps the tail of the previous epoch. Playing that brings any stream to the boundary the way it first got there.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .fingerprint import chain
from .frozen import Delta, Frozen, patch
from .generators import States

MAX_AUTO_INTERVAL = 128
MAX_TAILS = 8  # epochs too short for a snapshot inside them are each the tail of the next


class Tally(NamedTuple):
    """How much of one source a mixture has given."""

    items: int = 0
    tokens: int = 0
    epochs: int = 0  # of this worker's share


Tallies = dict[str, Tally]


class Proof(NamedTuple):
    """Lets a resume test how a stream takes up private generators that its own state leaves out.

    One stream draws for each item, and needs them as they stood at the snapshot. Another shuffles as it begins,
    and needs them as they stood then. Making the last batches before the snapshot again shows which.
    """

    lead: WorkerState  # whose steps to replay end at the snapshot
    generators: dict[str, int]  # their checksums at the snapshot
    epoch_start: WorkerState | None  # for a stream that only a replay of its epoch brings back


class WorkerState(NamedTuple):
    """Restoring the snapshot and making `steps_to_replay` batches brings a new worker to where this one stands."""

    started: bool = False  # it has begun this epoch
    ended: bool = False  # its stream is exhausted
    steps: int = 0
    epoch: int | None = None  # as the dataset or sampler itself has it
    part_epochs: dict[str, int] = {}  # noqa: RUF012 - and as its parts have theirs

    # The snapshot:
    user_state: Frozen | None = None
    generators: States = {}  # noqa: RUF012 - never changed in place
    mid_epoch: bool = False  # it was taken after `iter()`
    after_end: bool = False  # it was taken on an exhausted stream
    converted: bool = False  # another loader took it, and saved no generators with it
    generators_at_iter: States = {}  # noqa: RUF012 - once `mid_epoch`
    previous_epoch_tail: WorkerState | None = None
    reads_unguarded: bool = False  # for such a tail, what its `EpochConfig` said
    proof: Proof | None = None
    first_uses: Any = None  # [indices, places] of the earlier steps that made generators or stateful parts

    # What happened since. Successive states share the two lists, and each reads only the entries that it replays.
    steps_to_replay: int = 0
    fingerprint: int | None = 0  # of those steps' batches, if it is known
    tasks: Any = None  # [indices, places] of a map-style dataset's steps
    draws: list[States] | None = None  # generators that others had moved before each step, if it drew from them
    progress_mark: int = 0  # the iterator's own, which unlike a snapshot is always current
    present: Frozen | None = None  # a later snapshot, for what the trainer has changed and no replay would
    tallies: Tallies = {}  # noqa: RUF012 - of a mixture, and always current too

    # Never saved:
    replaced: WorkerState | None = None  # the state before the snapshot, for use as a tail
    epoch_start: WorkerState | None = None  # of a stream that has private generators
    problem: str | None = None  # why the last snapshot failed

    @property
    def is_main_copy(self) -> bool:
        """It holds nothing but the state that the worker's dataset was copied with."""
        return self.user_state is not None and self == WorkerState(user_state=self.user_state)

    @property
    def lacks_snapshot(self) -> bool:
        return self.problem is not None and self.user_state is None

    @property
    def needs_replay(self) -> bool:
        return self.steps_to_replay > 0 or self.proof is not None

    @property
    def replays_from_start(self) -> bool:
        return self.steps_to_replay > 0 and not self.mid_epoch


class Snapshot(NamedTuple):
    """A snapshot as it travels: only what differs from the worker's previous one."""

    user_state: Delta | None
    generators: States
    epoch: int | None = None  # given between epochs only
    part_epochs: dict[str, int] = {}  # noqa: RUF012 - likewise
    unsaved: dict[str, int] | None = None  # checksums of the private generators that its state leaves out
    first_uses: Any = None  # in mid-epoch, only if they are more than they were


class StateUpdate(NamedTuple):
    """What one request did to a worker."""

    snapshot: Snapshot | None = None
    fingerprint: int = 0  # of the batch, if the step may have to be replayed
    draws: States | None = None
    ended: bool = False
    keeps_tail: bool = False  # the worker reads a stream whose state outlives an epoch
    progress_mark: int = 0
    problem: str | None = None
    tallies: Tallies | None = None


def after_start(state: WorkerState, update: StateUpdate) -> WorkerState:
    """The state of a worker that has just begun an epoch, or has replayed steps whose fingerprint was not known."""
    if update.snapshot is None:
        return state._replace(fingerprint=update.fingerprint)
    tail = state.previous_epoch_tail if update.keeps_tail else None
    boundary = _at_boundary(state, update.snapshot, tail)
    return boundary._replace(started=True, after_end=state.after_end)


def after_step(state: WorkerState, update: StateUpdate, task: list[Any] | None = None) -> WorkerState:
    state = _moved_on(state, update, task)
    return state._replace(tallies=update.tallies) if update.tallies else state


def _moved_on(state: WorkerState, update: StateUpdate, task: list[Any] | None) -> WorkerState:
    snapshot = update.snapshot
    if snapshot is None:
        return _with_step_to_replay(state, update, task)
    needs_step = update.keeps_tail or snapshot.unsaved
    stepped = _with_step_to_replay(state, update, task) if needs_step else None
    if update.ended:
        return _at_end(state, update, stepped)
    epoch_start = _epoch_start(state) if snapshot.unsaved is not None else None
    proof = None
    if stepped is not None and snapshot.unsaved:
        lead = stepped._replace(proof=None, epoch_start=None)
        proof = Proof(lead, snapshot.unsaved, epoch_start if lead.mid_epoch else None)
    unmoved = state.generators if state.mid_epoch else {}
    calls_iter = task is None
    return WorkerState(
        started=True,
        steps=state.steps + 1,
        epoch=state.epoch,
        part_epochs=state.part_epochs,
        user_state=_patched(state, snapshot),
        generators=unmoved | snapshot.generators,
        mid_epoch=True,
        generators_at_iter=_generators_at_iter(state) if calls_iter else state.generators_at_iter,
        progress_mark=update.progress_mark,
        proof=proof,
        first_uses=snapshot.first_uses or state.first_uses,
        replaced=stepped if update.keeps_tail else None,
        epoch_start=epoch_start,
    )


def with_snapshot(state: WorkerState, user_state: Frozen, generators: States, first_uses: Any = None) -> WorkerState:
    """The state with a snapshot that was taken just now, between two steps."""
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
        replaced=state._replace(replaced=None) if state.steps_to_replay else state.replaced,
    )


def carry_over(state: WorkerState, reads_unguarded: bool = False) -> WorkerState:
    """The state with which a worker that outlives its epoch enters the next one."""
    if not state.started or not (state.steps or state.mid_epoch):
        state = state._replace(started=False, ended=False, steps=0, progress_mark=0)
    else:  # A tail needs a step to play: a generator function does nothing until it is asked for an item.
        tail = state if state.steps_to_replay or state.replaced is None else state.replaced
        state = WorkerState(previous_epoch_tail=_as_tail(tail))
    if reads_unguarded and state.previous_epoch_tail is not None:
        return state._replace(previous_epoch_tail=state.previous_epoch_tail._replace(reads_unguarded=True))
    return state


def trim(state: WorkerState) -> WorkerState:
    """The part of a state that is saved."""
    tail = state.previous_epoch_tail
    proof = state.proof
    if not (tail or proof or state.tasks or state.draws or state.replaced):
        return state  # Most have nothing to trim, and some trainers save after every step.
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


def _epoch_start(state: WorkerState) -> WorkerState | None:
    """A state that was loaded has it only in its proof."""
    if not state.mid_epoch:
        return state._replace(steps=0, steps_to_replay=0, tasks=None, present=None)
    if state.epoch_start is not None or state.proof is None:
        return state.epoch_start
    return state.proof.epoch_start or _epoch_start(state.proof.lead)


def _generators_at_iter(state: WorkerState) -> States:
    return state.generators_at_iter if state.mid_epoch else state.generators


def _with_step_to_replay(state: WorkerState, update: StateUpdate, task: list[Any] | None) -> WorkerState:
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
    if entry is None:
        return log
    if log is None or not position:
        log = []
    del log[position:]  # steps that were made but never delivered
    log += [{}] * (position - len(log))
    log.append(entry)
    return log


def _patched(state: WorkerState, snapshot: Snapshot) -> Frozen | None:
    if snapshot.user_state is None:
        return None
    previous = state.user_state.data if state.user_state else b""
    return Frozen(patch(previous, snapshot.user_state))


def _at_boundary(state: WorkerState, snapshot: Snapshot, tail: WorkerState | None) -> WorkerState:
    return WorkerState(
        epoch=snapshot.epoch,
        part_epochs=snapshot.part_epochs,
        first_uses=snapshot.first_uses,
        user_state=_patched(state, snapshot),
        generators=snapshot.generators,
        previous_epoch_tail=tail and tail._replace(proof=None),  # This snapshot has the last word on the generators.
    )


def _at_end(state: WorkerState, update: StateUpdate, stepped: WorkerState | None) -> WorkerState:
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
        problem=update.problem or earlier_problem,
    )


def _as_tail(state: WorkerState) -> WorkerState:
    depth = 1
    earlier = state.previous_epoch_tail
    while earlier:
        depth += 1
        earlier = earlier.previous_epoch_tail
    if depth > MAX_TAILS:
        state = state._replace(previous_epoch_tail=None)
    return state._replace(replaced=None, epoch_start=None)
