"""Brings a worker to a saved state: loads its snapshot, and replays the batches that came after it.

A *snapshot* is the dataset's `state_dict()` with the random generators' states. To *replay* a batch is to make it again
and discard it. Take a stream that was saved after 10 batches, with its last snapshot after batch 8:

    dataset.load_state_dict(...)     # from the snapshot
    iterator = iter(dataset)         # with the generators as they were at the epoch's own iter()
    iterator.load_state_dict(...)    # if it has one; then the generators are set as they were at the snapshot
    make batches 9 and 10            # and compare their fingerprint with the saved one

Three cases need more:

- **The snapshot is from between two epochs.** Given such a state, one stream begins afresh and another carries on at
  its end. So the previous epoch's last steps, `previous_epoch_tail`, are replayed first. That brings any stream to the
  boundary the way it first got there.
- **The stream's `state_dict()` leaves out a generator that it holds.** The state then has a `Proof`: an earlier state,
  and the batches from there to this snapshot. Ways of restoring the generator are tried until those batches match.
- **The training script changed the dataset after the snapshot**, as it can with `num_workers=0`. No replay repeats
  that, so the state also has `present`, a snapshot from the moment of the save, which is applied last.

`self_check.py` builds on this, to catch a snapshot that is itself incomplete.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ...checkpoint.batch_sizes import Resizes, size_at
from ...checkpoint.check_batches import CheckBatch
from ...checkpoint.fingerprint import chain
from ...checkpoint.frozen import Frozen
from ...checkpoint.generators import States, is_private
from ...checkpoint.worker_state import Proof, WorkerState, to_replay, with_snapshot
from ...errors import logger, replaying_errors
from ...protocols import keeps_its_parts
from ..messages import END, Task
from ..pools.heartbeat import busy_is_progress
from ..user_state.state import UserState
from .batch_maker import NOBODY, BatchMaker
from .config import WorkerConfig
from .context import WorkerContext
from .epoch_setter import EpochSetter
from .replay import Replayed, replay
from .reporting import WorkerWarnings
from .snapshots import FAILED, checksums_by_name, fingerprint_step


class Replayer:
    """Restores one dataset or sampler. `go_into_epoch` and `go_to_boundary` are the entry points.

    Each loads a snapshot (the saved `state_dict()` and random generators), and makes any later batches again. If the
    result differs from the saved run, it raises, or only warns under `resume="best_effort"`.
    """

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        maker: BatchMaker,
        warnings: WorkerWarnings,
        epoch_setter: EpochSetter,
    ) -> None:
        self._config = config
        self._user = user
        self._context = context
        self._maker = maker
        self._warnings = warnings
        self._epoch_setter = epoch_setter
        self.shared_after_replay: States = {}  # the main process's generators just after the last restore
        self.has_created_objects = False  # whether the last `reproduces` created generators or stateful objects
        # The state that `restore` last restored, and the checksum of the batches that it made again.
        self.last_restore = WorkerState(), 0
        # For a stream whose `state_dict()` leaves out its random generators: whether `_restore_by_proof` has found that
        # it resumes exactly by loading a snapshot and setting those generators to their states at that snapshot.
        self._resumes_from_saved_generators = False
        self._resizes: Resizes = ()  # the sizes that a stream's batches had in the epoch that is being replayed
        self._gap: str | None = None  # a warning, if replayed batches held objects that the checksum cannot read

    def go_into_epoch(self, state: WorkerState, restore: Callable[[WorkerState], str | None]) -> bool:
        """Bring the worker to `state`, which is from inside an epoch, and raise or warn if that is not exact.

        `restore` loads the snapshot, replays the batches since, and returns how they differ from the saved run's, or
        None. It is a parameter so that `SelfCheck.restore` can add its checks.

        Returns whether later batches are meant to differ from the saved run's, as for a `Mixture` with new weights.
        """
        if self.cannot_go_back(state):
            self._warnings.mismatch(
                "the dataset has been read from, and no snapshot says how it began",
                'Resume with a new dataset object, or pass snapshot_every_n_steps="auto"',
            )
        if state.mid_epoch and (reason := self._user.adapters.why_release_is_distrusted()):
            state = self._replay_if_distrusted(state, reason)
        with (
            self._preserving_shared(state),
            self._context.while_restoring(state.needs_replay) as restoring,
            busy_is_progress(),
        ):
            problem = restore(state)
            self.shared_after_replay = self._context.read_shared()
            if state.present is not None:
                self._catch_up_with_trainer(state)
        if problem is not None:
            self._warnings.mismatch(problem)
        if self._gap is not None:
            self._warnings.add(self._gap)
        return restoring.after_replay is not None

    def restore(self, state: WorkerState) -> str | None:
        """Load the snapshot in `state` and make the later batches again. Return a message if they differ, or None."""
        self.drop_iterator()
        found = self._restore_and_replay(state)
        self.last_restore = state, found.checksum
        return self._problem(found, state)

    def go_to_boundary(self, state: WorkerState) -> None:
        """Bring the worker to `state`, which is from between two epochs."""
        if state.is_main_copy and self._config.num_workers:
            # The snapshot is of the main process's dataset, not of a worker's copy. Any global generators in it are the
            # main process's, and must not undo this worker's seeding.
            with self._context.preserving_own():
                self._user.settle(state.user_state, present_generators=self._context.global_names)
            return
        with self._preserving_shared(state):
            self._restore_boundary(state)
        if self._config.seeded:
            self._user.private.write(state.generators if self._context.main is None else {})
        elif state.generators:
            with self._context.preserving_models_gpu():
                self._context.write(state.generators)

    # For `SelfCheck`:

    @property
    def has_ended(self) -> bool:
        return self._maker.fetcher.ended

    @property
    def roots(self) -> Mapping[str, Any]:
        """The dataset and `collate_fn`, by name."""
        return self._user.search.roots

    def cannot_go_back(self, state: WorkerState) -> bool:
        """Whether `state` needs the dataset as it was built, but the dataset has been read from since.

        That happens under `snapshot_every_n_steps=None`, where no `state_dict()` records how the epoch began.
        """
        if state.mid_epoch or state.user_state or self._config.interval or self._config.resume == "replay":
            return False
        return self._user.was_iterated and self._user.has_state() and not self._user.adapters.starts_afresh()

    def reproduces(self, check_batch: CheckBatch) -> bool:
        """Go back to before the delivered batch `check_batch`, make it again, and return whether it is the same."""
        return self.remake(check_batch) == chain(0, check_batch.fingerprint)

    def remake(self, check_batch: CheckBatch) -> int:
        """Go back to before the delivered batch `check_batch`, make it again, and return its checksum."""
        assert check_batch.before is not None
        self.drop_iterator()
        gap = self._gap
        found = self._user.search.findings
        with self._context.while_restoring(will_replay=True):
            self._restore_and_replay(check_batch.before)
            checksum = self._next_as(check_batch)
        # `_gap` is a warning that the checksum had to skip unreadable objects. This batch is made only to verify the
        # resume, so just log any new message, and put `_gap` back so that no warning is issued.
        if self._gap != gap:
            logger.warning(self._gap)
        self._gap = gap
        self.has_created_objects = self._user.search.findings is not found
        self._maker.stop_reading()
        return checksum

    def next_matches(self, check_batch: CheckBatch) -> bool:
        """Make one more batch, and return whether it has the checksum that `check_batch` recorded."""
        return self._next_as(check_batch) == chain(0, check_batch.fingerprint)

    def _next_as(self, check_batch: CheckBatch) -> int:
        step = WorkerState(steps_to_replay=1, tasks=check_batch.task and [check_batch.task], draws=[check_batch.draws])
        return self._replay(step).checksum

    def next_with(self, generators: States) -> tuple[int, States]:
        """Set the main process's generators to `generators`, and make one batch.

        Returns the batch's checksum, and the states of those generators afterwards.
        """
        return self._replay(WorkerState(steps_to_replay=1, draws=[generators])).checksum, self._context.read_shared()

    def use_sizes_of(self, state: WorkerState) -> None:
        """Make a stream's further batches with the sizes that they had on the way to `state`."""
        self._resizes = state.resizes

    def skip(self, batches: int) -> None:
        """Make and discard this many batches of a stream, or fewer if it ends."""
        self._replay(WorkerState(steps_to_replay=batches))

    def matches_snapshot(self, state: WorkerState) -> bool:
        """Whether a snapshot taken now equals the one in `state`."""
        return state.user_state is not None and state.user_state.matches(self.snapshot())

    def snapshot(self) -> Frozen | None:
        return self._user.try_capture(self._maker.fetcher.iterator)

    def drop_iterator(self) -> None:
        self._maker.drop_iterator()

    # The stages of a restore:

    def _restore_and_replay(self, state: WorkerState) -> Replayed:
        if state.proof is not None:
            self._restore_by_proof(state, state.proof)
        elif state.mid_epoch:
            self._load_mid_epoch(state)
        else:
            self._load_epoch_start(state)
        self.use_sizes_of(state)
        return self._replay(state)

    def _load_epoch_start(self, state: WorkerState) -> None:
        """Restore a snapshot that was taken before `iter()`, and call `iter()`."""
        self._restore_boundary(state)
        # Drop any loaded state for a random generator that the dataset creates later in the epoch. The replay will
        # create that generator again, and advance it from its beginning.
        self._user.private.forget_awaited()
        self._context.write(state.generators)
        self._maker.make_generators()
        self._user.renew_waiting_load()
        if state.user_state is None:  # Otherwise the snapshot has restored the counters of a library's stream.
            self._epoch_setter.align_counters(self._user, self._config)
        self._maker.iterate(state.steps - state.steps_to_replay)

    def _load_mid_epoch(self, state: WorkerState) -> None:
        """Restore a snapshot that was taken after `iter()`: first the dataset's state, and then its new iterator's."""
        user = self._user
        parts = state.user_state.thaw() if state.user_state else {}
        user.note_moved()
        self._prepare_for_load(state)
        user.load_object(parts)
        # A checkpoint converted from torchdata has no generator states, apart from any in the dataset's `state_dict()`.
        # For such a checkpoint, leave the generators as `load_state_dict` has just set them.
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
        """Make again the batches that followed the snapshot in `state`. One that raises is checksummed as `FAILED`."""
        draws = state.draws or []

        def make(step: int) -> Any:
            if step and self.has_ended:
                return END
            if self._context.main is not None and step < len(draws):
                self._context.write_shared(draws[step])
            with replaying_errors():
                return self._maker.make(Task(NOBODY, *state.tasks[step]) if state.tasks else self._stream_task())[0]
            return FAILED

        found = replay(make, state.steps_to_replay, f"batches of the {self._config.role}", _fold)
        self._gap = self._gap or found.gap()
        return found

    def _stream_task(self) -> Task:
        return Task(0, size=size_at(self._resizes, self._maker.fetcher.steps, 0))

    def _problem(self, found: Replayed, state: WorkerState) -> str | None:
        """Return how the replay differs from the saved run, or None.

        If the stream ended during the replay, its last step gave no batch. That step is not counted, so that the replay
        is reported as too short.
        """
        return found._replace(made=found.made - self.has_ended).problem(state.fingerprint)

    def _replay_if_distrusted(self, state: WorkerState, reason: str) -> WorkerState:
        """Return the state to restore when the stream's own saved state may resume wrongly, for `reason`.

        The installed release of the stream's library is untested or has a known bug, and another release saved the
        state. Where it is safe, the result replays the whole epoch instead. Either way, the user is warned.
        """
        main = self._context.main
        has_drawn = main is not None and main.data is not None and bool(main.data.notes.drawn or main.data.notes.shared)
        can_replay = self._user.adapters.starts_afresh() and not (self._user.parts.found or has_drawn)
        if not can_replay or self._config.resume == "state":
            self._warnings.add(f"This resume may not be exact: it relies on the stream's own state, and {reason}.")
            return state
        self._warnings.add(
            f"This resume is not checked: the checkpoint has only the stream's own state, and {reason}. "
            "The epoch is read again instead, which is exact if the data is as it was."
        )
        return to_replay(state)

    def _preserving_shared(self, state: WorkerState) -> contextlib.AbstractContextManager[None]:
        """Return a context that puts the main process's generators back after restoring `state`.

        The exception is a mid-epoch checkpoint from torchdata with no batches to replay. Its only record of the
        generators is in the dataset's own state, so whatever `load_state_dict` sets them to must stay.
        """
        is_only_record = (
            state.converted and state.mid_epoch and not (state.steps_to_replay or state.previous_epoch_tail)
        )
        return contextlib.nullcontext() if is_only_record else self._context.preserving_shared()

    def _restore_boundary(self, state: WorkerState) -> None:
        """Bring the dataset to a snapshot from between two epochs, by replaying the finished epoch's last batches."""
        if state.previous_epoch_tail is not None:
            if self._config.is_stream and state.user_state and self._lacks_generators(state):
                self._maker.discard_first_batch()
            self._play_tail(state.previous_epoch_tail)
        self._prepare_for_load(state)
        # A dataset's `state_dict()` may include global generators, such as `torch.get_rng_state()`. `settle` normally
        # keeps the load from changing those. But a checkpoint from torchdata has no other record of a worker's
        # generators, so there the load must set them, unless `seed=` seeds them for each epoch anyway.
        is_only_record = state.converted and not self._config.seeded and self._config.num_workers > 0
        self._user.settle(state.user_state, state.after_end, () if is_only_record else self._context.global_names)

    def _play_tail(self, tail: WorkerState) -> None:
        """Replay the previous epoch's last batches, to leave the stream as that epoch did. They are not checked."""
        with self._context.under_old_read_rules(tail.has_old_read_rules):
            self._restore_and_replay(tail)
            self._maker.drop_iterator()

    def _prepare_for_load(self, state: WorkerState) -> None:
        """Call `set_epoch` as in the saved run, and have the dataset create the lazy objects that `state` covers."""
        self._epoch_setter.restore(self._user, state.epoch, state.part_epochs)
        # Creating those objects loads samples, which advances a stateful dataset. So do it only if the dataset is
        # stateless, or if a snapshot is about to be loaded, which undoes the advance.
        can_be_undone = state.user_state is not None or not self._user.has_state()
        if state.first_uses and can_be_undone:
            self._maker.repeat_first_uses(state.first_uses)
        # If the previous epoch's last batches were replayed, `_restore_boundary` has already created the generators.
        has_no_tail = not state.previous_epoch_tail
        if self._config.is_stream and state.user_state and has_no_tail and self._lacks_generators(state):
            self._maker.discard_first_batch()

    def _lacks_generators(self, state: WorkerState) -> bool:
        """Whether `state` has saved a random generator, such as `self.rng`, that the dataset has not created yet."""
        saved = state.generators | state.generators_at_iter | (state.draws[0] if state.draws else {})
        own = {name for name in saved | self._user.private.awaited if self._user.private.is_own(name)}
        return bool(own - self._user.search.findings.generators.keys())

    def _catch_up_with_trainer(self, state: WorkerState) -> None:
        """Apply the training script's own changes to the dataset or sampler, which a replay cannot repeat.

        They are in `state.present`, a snapshot that was taken at the moment of the save.
        """
        assert state.present is not None
        user = self._user
        states = state.present.thaw()
        if user.attributes is not None:
            user.attributes.catch_up(states.get("attributes", {}))
        if states.keys() <= {"parts", "attributes"}:
            user.parts.settle(states.get("parts", {}), after_end=False)
        elif not state.present.matches(user.try_capture(self._maker.fetcher.iterator)):
            # The script has changed the stream's own state, so load `state.present`. If `state_dict()` omits random
            # generators, report the resume as inexact, unless `_restore_by_proof` has found that a load is enough.
            if not self._resumes_from_saved_generators:
                self._report_unsaved(state, "was changed by the trainer")
            later = with_snapshot(state, state.present, self._context.read_for_state())
            self._maker.drop_iterator()
            self._load_mid_epoch(later)

    # For a stream whose `state_dict()` leaves out generators:

    def _restore_by_proof(self, state: WorkerState, proof: Proof) -> None:
        """Bring a stream to the snapshot in `state`, though its `state_dict()` leaves out random generators.

        The loader has saved those generators itself, but does not know how the stream uses them. `proof.lead` is an
        earlier snapshot with the batches from there to `state`. These ways are tried, quickest first, until those
        batches come out as they did in the saved run:

        1. Restore the generators as they were at that earlier snapshot. This suits a stream that draws for each item.
        2. Restore them only as they were at `iter()`. This suits a stream that shuffles once as it begins.
        3. In a `nodes` pipeline, have each source that leaves out a generator read its data again from the start.
        4. Replay the epoch from its start.

        If none works, the resume is not exact. Under `resume="best_effort"`, the snapshot is then loaded as it is.
        """
        lead = proof.lead
        is_pipeline = keeps_its_parts(self._user.target)
        if is_pipeline and lead.mid_epoch and self._context.main is not None:
            # Without workers, `lead` records only the generators that its batches drew from. For the others, use the
            # current states, which the loader's `load_state_dict` has already restored.
            lead = lead._replace(generators=self._context.read_private() | lead.generators)
        found = self._user.search.findings
        is_there = self._lead_matches(proof, lead)
        if not is_there and self._user.search.findings.generators.keys() - found.generators.keys():
            # That attempt created generators which did not exist before. They can be restored now, so try again.
            is_there = lead.mid_epoch and self._lead_matches(proof, lead)
        self._resumes_from_saved_generators = is_there
        if is_there or (lead.mid_epoch and self._lead_matches(proof, _as_at_iter(lead))):
            return
        if is_pipeline and lead.mid_epoch and self._lead_matches(proof, lead, tests_load=False):
            return
        if proof.epoch_start is not None and self._config.resume != "state":
            logger.warning(
                "Replaying %d batches to resume, since state_dict() leaves out %s", lead.steps, _names(proof)
            )
            before = lead.steps - lead.steps_to_replay
            self._maker.drop_iterator()
            self._load_epoch_start(proof.epoch_start)
            self.use_sizes_of(state)
            self._replay(proof.epoch_start._replace(steps_to_replay=before))
            if not (self.has_ended or self._problem(self._replay(lead), lead)):
                return
        self._report_unsaved(state, "does not lead back to the same batches")
        self._maker.drop_iterator()
        self._load_mid_epoch(state)

    def _report_unsaved(self, state: WorkerState, what: str) -> None:
        assert state.proof is not None
        self._warnings.mismatch(
            f"the {self._config.role}'s state_dict() leaves out {_names(state.proof)}, and {what}",
            'Save all that decides its order in state_dict(), or pass resume="best_effort" to go on regardless',
        )

    def _lead_matches(self, proof: Proof, lead: WorkerState, tests_load: bool = True) -> bool:
        """Restore `lead`, a state from a few batches before the checkpoint's snapshot, and make those batches again.

        Returns whether the batches match the saved ones, and the generators end with the checksums in `proof`. If not
        `tests_load`, a `nodes` source whose state omits a generator resumes by reading its data from the start.
        """
        with self._context.testing_load() if tests_load else contextlib.nullcontext():
            if self.restore(lead) is not None:
                return False
        return checksums_by_name(self._context.read_private(), proof.generators) == proof.generators


def _fold(batch: Any, checksum: int, unread: set[str]) -> int:
    return chain(checksum, fingerprint_step(batch, unread))


def _names(proof: Proof) -> str:
    """Return the paths of the generators that the stream's `state_dict()` leaves out, for a message."""
    return ", ".join(name.partition(":")[0] for name in proof.generators)


def _as_at_iter(state: WorkerState) -> WorkerState:
    """Drop the dataset's own generators from the snapshot in `state`, so a restore leaves them as `iter()` did."""

    def without_private(states: States) -> States:
        return {name: generator for name, generator in states.items() if not is_private(name)}

    draws = state.draws and list(map(without_private, state.draws))
    return state._replace(generators=without_private(state.generators), draws=draws)
