"""Brings a worker to a saved state: loads its snapshot, and makes again the batches that came after it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ...checkpoint.check_batches import CheckBatch
from ...checkpoint.fingerprint import chain
from ...checkpoint.frozen import Frozen
from ...checkpoint.generators import States, is_private
from ...checkpoint.worker_state import Proof, WorkerState, with_snapshot
from ...errors import logger, replaying_errors
from ..messages import END, Task
from ..pools.heartbeat import busy_is_progress
from ..user_state.state import UserState
from .batch_maker import NOBODY, BatchMaker
from .config import WorkerConfig
from .context import WorkerContext, WorkerWarnings
from .replay import Replayed, replay
from .snapshots import FAILED, checksums_of, fingerprint_step


class Replayer:
    """After a `go_` method the worker stands where the state says, or the mismatch has been reported."""

    def __init__(
        self, config: WorkerConfig, user: UserState, context: WorkerContext, maker: BatchMaker, caveats: WorkerWarnings
    ) -> None:
        self._config = config
        self._user = user
        self._context = context
        self._maker = maker
        self._caveats = caveats
        self.left_at: States = {}  # the generators of the main process as the last replay ended
        self.has_made_any = False  # generators or parts, as `makes_again` ran last
        self.last_restore = WorkerState(), 0  # the state, and the fingerprint of its steps
        self._takes_generators_as_saved = False  # as the last proof showed
        self._gap: str | None = None  # in the check of the batches that were made again

    def go_into_epoch(self, state: WorkerState, restore: Callable[[WorkerState], str | None]) -> bool:
        """`state` is that of a worker which has started its epoch. `restore` is this class's, or `SelfCheck`'s.

        Returns whether the stream has then changed course, as a mixture with new weights does.
        """
        if self.cannot_go_back(state):
            self._caveats.mismatch(
                "the dataset has been read from, and no snapshot says how it began",
                'Resume with a new dataset object, or pass snapshot_every_n_steps="auto"',
            )
        if state.mid_epoch and (reason := self._user.adapters.why_distrusted()):
            state = self._without_distrusted(state, reason)
        with self._rehearsal(state), self._context.while_restoring(state.needs_replay) as restoring, busy_is_progress():
            problem = restore(state)
            self.left_at = self._context.read_shared()
            if state.present is not None:
                self._catch_up_with_trainer(state)
        if problem is not None:
            self._caveats.mismatch(problem)
        if self._gap is not None:
            self._caveats.add(self._gap)
        return restoring.change_course is not None

    def restore(self, state: WorkerState) -> str | None:
        """Load the snapshot and replay the steps since. Returns what is wrong with them, if anything."""
        self.drop_iterator()
        found = self._restore_and_replay(state)
        self.last_restore = state, found.checksum
        return self._problem(found, state)

    def go_to_boundary(self, state: WorkerState) -> None:
        """`state` is that of a worker between two epochs."""
        if state.is_main_copy and self._config.num_workers:
            # Whatever it says of generators is the main process's, and must not undo this worker's seeding.
            with self._context.own_kept():
                self._user.settle(state.user_state, present_generators=self._context.global_names)
            return
        with self._rehearsal(state):
            self._settle(state)
        if self._config.seeded:
            self._user.private.write(state.generators if self._context.main is None else {})
        elif state.generators:
            self._context.write(state.generators)

    # For `SelfCheck`:

    @property
    def has_ended(self) -> bool:
        return self._maker.fetcher.ended

    @property
    def roots(self) -> Mapping[str, Any]:
        return self._user.search.roots

    def cannot_go_back(self, state: WorkerState) -> bool:
        if state.mid_epoch or state.user_state or self._config.interval or self._config.resume == "replay":
            return False
        return self._user.was_iterated and self._user.has_state() and not self._user.adapters.starts_afresh()

    def makes_again(self, check_batch: CheckBatch) -> bool:
        """Go back to before that batch, and make it. Returns whether it is the same."""
        assert check_batch.before is not None
        self.drop_iterator()
        gap = self._gap
        found = self._user.search.findings
        with self._context.while_restoring(will_replay=True):
            self._restore_and_replay(check_batch.before)
            is_same = self.next_is(check_batch)
        if self._gap != gap:
            logger.warning(self._gap)
        self._gap = gap
        self.has_made_any = self._user.search.findings is not found
        self._maker.stop_reading()
        return is_same

    def next_is(self, check_batch: CheckBatch) -> bool:
        step = WorkerState(steps_to_replay=1, tasks=check_batch.task and [check_batch.task], draws=[check_batch.draws])
        return self._replay(step).checksum == chain(0, check_batch.fingerprint)

    def next_under(self, generators: States) -> tuple[int, States]:
        """Makes one more batch from those generators. Returns its fingerprint, and where it leaves them."""
        return self._replay(WorkerState(steps_to_replay=1, draws=[generators])).checksum, self._context.read_shared()

    def pass_over(self, batches: int) -> None:
        self._replay(WorkerState(steps_to_replay=batches))

    def shows(self, state: WorkerState) -> bool:
        """Whether a snapshot taken now is that of `state`."""
        return state.user_state is not None and state.user_state.matches(self.snapshot())

    def snapshot(self) -> Frozen | None:
        return self._user.try_capture(self._maker.fetcher.iterator)

    def drop_iterator(self) -> None:
        self._maker.drop_iterator()

    # The steps of a restore:

    def _restore_and_replay(self, state: WorkerState) -> Replayed:
        if state.proof is not None:
            self._go_by_proof(state, state.proof)
        elif state.mid_epoch:
            self._load_mid_epoch(state)
        else:
            self._load_epoch_start(state)
        return self._replay(state)

    def _load_epoch_start(self, state: WorkerState) -> None:
        self._settle(state)
        self._user.private.forget_awaited()  # One that was made later in the epoch will be made again.
        self._context.write(state.generators)
        self._maker.make_generators()
        self._user.renew_waiting_load()
        self._maker.iterate(state.steps - state.steps_to_replay)

    def _load_mid_epoch(self, state: WorkerState) -> None:
        user = self._user
        parts = state.user_state.thaw() if state.user_state else {}
        user.note_moved()
        self._take_up(state)
        user.load_object(parts)
        # A converted snapshot has no generators beside it, so those that the loads set must stay.
        if not state.converted:
            self._context.write(state.generators_at_iter)
        self._maker.iterate(state.steps - state.steps_to_replay)
        iterator = self._maker.fetcher.iterator
        user.load_iterator(parts, iterator)
        if state.user_state and not state.steps_to_replay:
            user.note_loaded(state.user_state, iterator)
        if not state.converted:
            self._context.write(state.generators)

    def _replay(self, state: WorkerState) -> Replayed:
        draws = state.draws or []

        def make(step: int) -> Any:
            if step and self.has_ended:
                return END
            if self._context.main is not None and step < len(draws):
                self._context.write_shared(draws[step])
            with replaying_errors():
                return self._maker.make(Task(NOBODY, *state.tasks[step]) if state.tasks else Task(0))[0]
            return FAILED

        found = replay(make, state.steps_to_replay, f"batches of the {self._config.role}", _fold)
        self._gap = self._gap or found.gap()
        return found

    def _problem(self, found: Replayed, state: WorkerState) -> str | None:
        """The saved stream had not ended, so a step in which this one has does not count."""
        return found._replace(made=found.made - self.has_ended).problem(state.fingerprint)

    def _without_distrusted(self, state: WorkerState, reason: str) -> WorkerState:
        """The snapshot was taken under another release, of the library or of this package."""
        main = self._context.main
        has_drawn = main is not None and main.data is not None and bool(main.data.notes.drawn or main.data.notes.shared)
        can_replay = self._user.adapters.starts_afresh() and not (self._user.parts.found or has_drawn)
        if not can_replay or self._config.resume == "state":
            self._caveats.add(f"This resume may not be exact: it relies on the stream's own state, and {reason}.")
            return state
        self._caveats.add(
            f"This resume is not checked: the checkpoint has only the stream's own state, and {reason}. "
            "The epoch is read again instead, which is exact if the data is as it was."
        )
        start = WorkerState(
            True, False, state.steps, state.epoch, state.part_epochs, generators=state.generators_at_iter
        )
        return start._replace(steps_to_replay=state.steps, fingerprint=None)

    def _rehearsal(self, state: WorkerState) -> contextlib.AbstractContextManager[None]:
        """A converted snapshot is the only record of the generators, so they stay as it sets them."""
        is_only_record = (
            state.converted and state.mid_epoch and not (state.steps_to_replay or state.previous_epoch_tail)
        )
        return contextlib.nullcontext() if is_only_record else self._context.rehearsal()

    def _settle(self, state: WorkerState) -> None:
        if state.previous_epoch_tail is not None:
            if self._config.is_stream and state.user_state and self._lacks_any(state):
                self._maker.use_once()
            self._play_tail(state.previous_epoch_tail)
        self._take_up(state)
        # A converted worker has no generators beside its snapshot, so the snapshot is their only record.
        # Under `seed=` it never is: the epoch's seeding gives them, even if none were saved.
        is_only_record = state.converted and not self._config.seeded and self._config.num_workers > 0
        self._user.settle(state.user_state, state.after_end, () if is_only_record else self._context.global_names)

    def _play_tail(self, tail: WorkerState) -> None:
        with self._context.by_rules_of(tail.reads_unguarded):
            self._restore_and_replay(tail)
            self._maker.drop_iterator()

    def _take_up(self, state: WorkerState) -> None:
        """What comes before the snapshot is loaded."""
        self._user.put_epoch(state.epoch, state.part_epochs)
        can_be_undone = state.user_state is not None or not self._user.has_state()
        if state.first_uses and can_be_undone:
            self._maker.repeat_first_uses(state.first_uses)
        if self._config.is_stream and state.user_state and not state.previous_epoch_tail and self._lacks_any(state):
            self._maker.use_once()

    def _lacks_any(self, state: WorkerState) -> bool:
        """Of the private generators that `state` has."""
        saved = state.generators | state.generators_at_iter | (state.draws[0] if state.draws else {})
        own = {name for name in saved | self._user.private.awaited if self._user.private.is_own(name)}
        return bool(own - self._user.search.findings.generators.keys())

    def _catch_up_with_trainer(self, state: WorkerState) -> None:
        """The trainer may have changed the object or its parts, in ways that no replay repeats."""
        assert state.present is not None
        user = self._user
        states = state.present.thaw()
        if user.attributes is not None:
            user.attributes.catch_up(states.get("attributes", {}))
        if states.keys() <= {"parts", "attributes"}:
            user.parts.settle(states.get("parts", {}), after_end=False)
        elif not state.present.matches(user.try_capture(self._maker.fetcher.iterator)):
            if not self._takes_generators_as_saved:
                self._refuse(state, "was changed by the trainer")
            later = with_snapshot(state, state.present, self._context.read_all())
            self._maker.drop_iterator()
            self._load_mid_epoch(later)

    # For a stream whose `state_dict()` leaves out generators:

    def _go_by_proof(self, state: WorkerState, proof: Proof) -> None:
        """Try each way to the snapshot, quickest first, until one gives the batches and the generators that it must."""
        lead = proof.lead
        found = self._user.search.findings
        is_there = self._leads_to(proof, lead)
        if not is_there and self._user.search.findings.generators.keys() - found.generators.keys():
            is_there = lead.mid_epoch and self._leads_to(proof, lead)  # They exist now.
        self._takes_generators_as_saved = is_there
        if is_there or (lead.mid_epoch and self._leads_to(proof, _as_at_iter(lead))):
            return
        if proof.epoch_start is not None and self._config.resume != "state":
            logger.warning(
                "Replaying %d batches to resume, since state_dict() leaves out %s", lead.steps, _names(proof)
            )
            before = lead.steps - lead.steps_to_replay
            self._maker.drop_iterator()
            self._load_epoch_start(proof.epoch_start)
            self._replay(proof.epoch_start._replace(steps_to_replay=before))
            if not (self.has_ended or self._problem(self._replay(lead), lead)):
                return
        self._refuse(state, "does not lead back to the same batches")
        self._maker.drop_iterator()
        self._load_mid_epoch(state)

    def _refuse(self, state: WorkerState, what: str) -> None:
        assert state.proof is not None
        self._caveats.mismatch(
            f"the {self._config.role}'s state_dict() leaves out {_names(state.proof)}, and {what}",
            'Save all that decides its order in state_dict(), or pass resume="best_effort" to go on regardless',
        )

    def _leads_to(self, proof: Proof, lead: WorkerState) -> bool:
        if self.restore(lead) is not None:
            return False
        return checksums_of(self._context.read_private(), proof.generators) == proof.generators


def _fold(batch: Any, checksum: int, unread: set[str]) -> int:
    return chain(checksum, fingerprint_step(batch, unread))


def _names(proof: Proof) -> str:
    return ", ".join(name.partition(":")[0] for name in proof.generators)


def _as_at_iter(state: WorkerState) -> WorkerState:
    """The state with its private generators left as `iter()` found them."""

    def without_private(states: States) -> States:
        return {name: generator for name, generator in states.items() if not is_private(name)}

    draws = state.draws and list(map(without_private, state.draws))
    return state._replace(generators=without_private(state.generators), draws=draws)
