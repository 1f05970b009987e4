"""Brings a worker to a saved state: loads its snapshot, and makes again the batches that came after it."""

from __future__ import annotations

import contextlib
from time import monotonic

from ...checkpoint.fingerprint import chain
from ...checkpoint.worker_state import WorkerState
from ...errors import logger
from ..messages import Task
from .batch_maker import BatchMaker
from .caveats import Caveats
from .config import WorkerConfig
from .context import WorkerContext
from .snapshots import FAILED, fingerprint_step
from .user_state import UserState

_LOG_EVERY = 10.0  # seconds


class Replayer:
    """After either of its methods the worker stands where the state says, or the mismatch has been reported."""

    def __init__(
        self, config: WorkerConfig, user: UserState, context: WorkerContext, maker: BatchMaker, caveats: Caveats
    ) -> None:
        self._config = config
        self._user = user
        self._context = context
        self._maker = maker
        self._caveats = caveats

    def go_into_epoch(self, state: WorkerState) -> None:
        """`state` is that of a worker which has started its epoch."""
        if self._cannot_go_back(state):
            self._caveats.mismatch(
                "the dataset has been read from, and no snapshot says how it began",
                'Resume with a new dataset object, or pass snapshot_every_n_steps="auto"',
            )
        with self._rehearsal(state):
            found = self._restore_and_replay(state)
        if self._maker.fetcher.ended or state.fingerprint not in (None, found):
            self._caveats.mismatch(
                f"replaying {state.steps_to_replay} batches of the {self._config.role} gave other data than the first "
                f"time (fingerprint {found}, saved {state.fingerprint})"
            )

    def go_to_boundary(self, state: WorkerState) -> None:
        """`state` is that of a worker between two epochs."""
        if state.is_main_copy and self._config.num_workers:
            # Whatever it says of generators is the main process's, and must not undo this worker's seeding.
            with self._context.own_kept():
                self._user.settle(state.user_state, present_generators=self._context.global_names)
            return
        with self._rehearsal(state):
            self._settle(state)
        if state.generators and not self._config.seeded:
            self._context.write(state.generators)

    def _rehearsal(self, state: WorkerState) -> contextlib.AbstractContextManager[None]:
        """A generator that only the user's own state knows of stays as that state sets it, unless a replay draws."""
        program = self._context.program
        if program is None or state.steps_to_replay or state.previous_epoch_tail:
            return self._context.rehearsal()
        if state.converted:
            return contextlib.nullcontext()
        return self._context.rehearsal(program.unseen - state.generators.keys() - state.generators_at_iter.keys())

    def _cannot_go_back(self, state: WorkerState) -> bool:
        if state.mid_epoch or state.user_state or self._config.interval or self._config.resume == "replay":
            return False
        return self._user.was_iterated and self._user.has_state() and not self._user.adapters.starts_afresh()

    def _settle(self, state: WorkerState) -> None:
        if state.previous_epoch_tail is not None:
            self._restore_and_replay(state.previous_epoch_tail)
            self._maker.drop_iterator()
        self._user.put_epoch(state.epoch)
        # A converted worker has no generators beside its snapshot, so the snapshot is their only record.
        # Under `seed=` it never is: the epoch's seeding gives them, even if none were saved.
        config = self._config
        is_only_record = state.after_end and not (state.generators or config.seeded) and config.num_workers > 0
        self._user.settle(state.user_state, state.after_end, () if is_only_record else self._context.global_names)

    def _restore_and_replay(self, state: WorkerState) -> int:
        """Returns the fingerprint of the replayed batches."""
        if state.mid_epoch:
            self._load_mid_epoch(state)
        else:
            self._settle(state)
            self._context.write(state.generators)
            self._user.renew_waiting_load()
            self._maker.iterate(state.steps - state.steps_to_replay)
        return self._replay(state)

    def _load_mid_epoch(self, state: WorkerState) -> None:
        user = self._user
        parts = state.user_state.thaw() if state.user_state else {}
        user.note_moved()
        user.put_epoch(state.epoch)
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

    def _replay(self, state: WorkerState) -> int:
        checksum = 0
        draws = state.draws or []
        program = self._context.program
        logged_at = monotonic()
        for step in range(state.steps_to_replay):
            if program is not None and step < len(draws):
                program.write(draws[step])
            task = Task(0, *state.tasks[step]) if state.tasks else Task(0)
            batch = FAILED
            with contextlib.suppress(Exception):  # It was raised to the user the first time round.
                batch, _ = self._maker.make(task)
            checksum = chain(checksum, fingerprint_step(batch))
            if self._maker.fetcher.ended:
                break
            if monotonic() - logged_at > _LOG_EVERY:
                logged_at = monotonic()
                total = state.steps_to_replay
                logger.warning("Replaying the %s to resume: batch %d of %d", self._config.role, step, total)
        return checksum
