"""One iterator's run over the data: its position, and the scheduler that prefetches beyond that position.

The *committed state* counts exactly the batches that the trainer has been given, and a checkpoint is made from it.
Everything beyond it lives in the `Scheduler`, which can be thrown away and built again from the committed state:

    next(epoch)     # Gives batch 0. The workers are making batches 1 to 4, but the state counts one batch.
    next(epoch)     # Ctrl-C arrives while it waits. The state still counts one batch.
    next(epoch)     # A new scheduler starts from that state, and gives batch 1.

A loaded checkpoint is the same case: an `Epoch` that has a committed state, and no scheduler yet.
"""

from __future__ import annotations

import copy
import enum
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ... import torch_private
from ...checkpoint.frozen import Frozen
from ...checkpoint.generators import States
from ...checkpoint.records import Checkpoint, EpochState
from ...errors import logger
from ...protocols import is_stateful
from ..order import Batching, IteratedReader, torchs_batch_sampler
from .builder import EpochBuilder
from .early_batch import EarlyBatch
from .following import Pass
from .history import History, TrainerChanges
from .lifecycle import EpochStatus, IteratorId, Phase
from .resizing import resized
from .restoring import is_restored_late, verify_identity
from .scheduler import Delivery, FetchError, Scheduler
from .worker_group import WorkerGroup


class IfEmpty(enum.Enum):
    """What a resumed epoch does if it turns out to have no batch left."""

    EXPLAIN = enum.auto()  # It ends, and logs why the loop was empty.
    QUIET = enum.auto()  # It ends without logging. Used by `cycle()`, and by the temporary loader that `peek()` runs.
    GIVE_WAY = enum.auto()  # The same iterator goes on with the next epoch.
    # Like `GIVE_WAY`, but the iterator just ends if the epoch is empty only because `skip()` left out its batches.
    GIVE_WAY_UNLESS_SKIPPED = enum.auto()


class LoopRole(NamedTuple):
    """Where among the training script's loops an iterator was opened."""

    body: int = 0  # which turn of a `for ... in loader.epochs(n)` loop was running, counted from 1, or 0 if none
    may_be_undone: bool = False  # The loader may undo this iterator if it proves to be just a `next(iter(loader))`.


NO_ROLE = LoopRole()


class SharedState(NamedTuple):
    """The state of the dataset and the sampler in the trainer's process, which all of a loader's iterators share."""

    snapshots: tuple[Frozen | None, Frozen | None]  # of the dataset and of the sampler
    held: States  # the states of `generator=` and of the random generators inside the dataset and the sampler


class Epoch(Iterator[Any]):
    """One iterator's run over the data.

    `status` holds its phase, and its state as of the last delivered batch. Only this class assigns to `status`.
    """

    def __init__(
        self,
        status: EpochStatus,
        builder: EpochBuilder,
        lock: AbstractContextManager[object],
        role: LoopRole,
        iterator_id: IteratorId,
        number: int,
    ) -> None:
        """Call `begin`, `begin_aside` or `resume` before the first batch. A save holds `lock` to read the state."""
        self.status = status
        # The status at the start. Only its counts are read, so drop the sampler's indices to free their memory.
        self.first_status = status._replace(state=status.state._replace(prefetched=(), sampler=None))
        self.builder = builder
        self.settings = builder.settings
        self.rng = builder.rng
        self.history = History()
        # True if this epoch was resumed with no batch left, and its iterator goes on with the next epoch.
        self.gave_way = False

        # When a loader has several iterators, the fields below decide whose position `state_dict()` saves. Most of them
        # are documented on `following.Pass`. `is_followed` is True for the iterator that is saved at present.
        self.iterator_id = iterator_id
        self.number = number
        self.body = role.body
        self.given = 0
        self.is_followed = True
        self.is_dropped = self.is_named = self.is_aside = self.is_overtaken = self.has_taken_back = False
        self.is_over = False  # True once the `loader.epochs()` loop body or the `zip` that read this epoch has ended.
        # How many times `next()` had been called here when another loader, probably in a `zip` with this one, ended.
        self.fetches_at_others_end: int | None = None
        self._may_be_undone = role.may_be_undone
        # The states of the dataset and the sampler when this iterator last ran. Undoing a `next(iter(loader))` sets
        # them back only if they still match, so that the script's own changes to them are kept.
        self.shared_when_left: SharedState | None = None
        # A stream or sampler that stores its own position is shared by all iterators. `_positions` has its state from
        # just before another iterator ran. If that iterator moved it, `_moved_role` is "dataset" or "sampler".
        self._positions: dict[str, Frozen | None] | None = None
        self._moved_role: str | None = None

        # For `peek()`:
        self.is_ahead = False  # `peek()` has made the next batch early, and `status` does not count it yet.
        self._early = EarlyBatch(builder)

        # a loaded checkpoint that the first fetch must verify against the data
        self._to_check: Checkpoint | None = None
        self._if_empty = IfEmpty.EXPLAIN
        self._last_indices: Any = None
        # Set if a framework that reads ahead will call `state_dict(after_batch=...)`.
        self._changes: TrainerChanges | None = None
        self._objects = builder.objects
        self._object_epochs = builder.objects.epochs
        self._meter = builder.meter
        self._lock = lock
        self._scheduler: Scheduler | None = None
        # How the sampler's indices are grouped into batches. `put_back` needs this even after the scheduler is gone.
        self._batching: Batching | None = None
        self._batch_sampler = torchs_batch_sampler(self.settings)
        self._known_size = status.state.config.latest_batch_size  # its `batch_size` at the last fetch
        self._runs_users_code = True  # Its dataset or its sampler runs in the trainer's process.
        self._last_delivery: float | None = None

    def begin(self, scheduler: Scheduler, is_named: bool) -> None:
        """Run as a new epoch, with batches from `scheduler`. `is_named` says that `set_epoch` was called for it."""
        self.is_named = is_named
        self._adopt(scheduler)

    def begin_aside(self, scheduler: Scheduler) -> None:
        """Run as an extra iterator, such as an evaluation's, whose position `state_dict()` never saves."""
        self.status = self.first_status = EpochStatus(Phase.READY, scheduler.state())
        self._known_size = scheduler.config.latest_batch_size
        self.is_aside = True
        self.is_followed = self._may_be_undone = False
        self._adopt(scheduler)

    def resume(self, if_empty: IfEmpty, to_check: Checkpoint | None, is_named: bool) -> None:
        """Go on from a loaded state. The first fetch starts the workers, and verifies `to_check` against the data."""
        self._if_empty = if_empty
        self._to_check = to_check
        self.is_named = is_named

    @property
    def facts(self) -> Pass:
        is_finished = self.status.state.finished and not self.status.awaits_iterator
        standing = not self.is_dropped, self.is_named, self.body, self.is_aside, self.is_overtaken
        return Pass(self.number, self.given, is_finished, *standing)

    @property
    def is_open(self) -> bool:
        """Whether this epoch's iterator may still ask for a batch."""
        return not (self.is_dropped or self.status.state.finished or self.status.awaits_iterator)

    @property
    def is_running(self) -> bool:
        return self._scheduler is not None

    @property
    def last_indices(self) -> Any:
        """The indices of the last batch, in the form that the sampler gave them."""
        indices = self._last_indices
        return copy.copy(indices[0] if self.settings.batch_sampler is None and indices else indices)

    def __next__(self) -> Any:
        if self.status.state.finished:
            raise StopIteration
        started = perf_counter()
        if torch_private.profiler_is_on():
            with torch.profiler.record_function("enumerate(DataLoader)#StatefulDataLoader.__next__"):
                delivery = self._fetch()
        else:
            delivery = self._fetch()
        if self.settings.reported_length is not None:
            self._warn_if_too_long(delivery.state, self.settings.reported_length)
        data = self.rng.data
        if data is not None and not data.is_steady:
            data.end_step(self.status.state.batches, delivery.state)
        if self._may_be_undone and not self.given:
            self.shared_when_left = self.read_shared()
        if self._changes is not None:
            self._changes.after_fetch(delivery.state)
        self._last_delivery = self._meter.count_delivery(started, self._last_delivery)
        self._last_indices = delivery.indices
        self.given += 1
        # Python runs signal handlers and switches threads only at calls and loops. There is none between this
        # assignment and the `return`, so no checkpoint can count a batch that the caller does not get.
        self.status = self.status.delivered(delivery.state)
        return delivery.batch

    def expect_read_ahead(self, batches: int) -> None:
        self.history.reach_back(batches)
        if self._changes is None:
            self._changes = TrainerChanges(self._objects, self.settings.is_stream)

    def peek(self) -> Delivery | None:
        """Make the next batch early, and keep it for the next fetch.

        Return None at the epoch's end, or if the batch cannot safely be made early.
        """
        scheduler = self._scheduler
        status = self.status
        if scheduler is None or status.skip or not (status.can_keep_scheduler and self.given and self.is_followed):
            return None
        if (
            self._is_resized()
            or scheduler.has_lost_workers
            or not self._early.is_safe(scheduler, self._runs_users_code)
        ):
            return None
        with self.rng.kept():
            self.rng.take_up_seeding(is_new_epoch=False)
            before = self._early.read_generators()
            if not self.is_ahead:
                with self._lock:
                    self.status = status._replace(state=self.present_state(status))
                    self.is_ahead = True
                self._early.make(scheduler, before)
        peeked = self._early.look(before)
        if peeked is None:
            return None
        if isinstance(peeked.outcome, FetchError):
            raise peeked.outcome.error
        return peeked.outcome

    # For when the loader has several iterators open:

    def mark_over(self) -> None:
        self.is_over = True

    def set_overtaken(self, is_overtaken: bool) -> None:
        self.is_overtaken = is_overtaken

    def step_aside(self) -> None:
        """Note that `state_dict()` now saves another iterator's position. Record what this one needs to go on later."""
        self.is_followed = False
        if self.is_open:
            self.rng.park()
            self.note_positions()

    def note_others_end(self) -> None:
        """Note that another loader has just ended after about as many batches as this one, as in a `zip`."""
        self.fetches_at_others_end = self.status.fetches

    def stay_followed(self) -> None:
        """Have `state_dict()` go on saving this iterator's position, because the newer one has failed to start."""
        self.is_followed = True
        self.rng.discard_parked()

    def take_back(self) -> None:
        """Have `state_dict()` save this iterator's position again, after a newer iterator has run."""
        self.rng.unpark()
        self.compare_positions()
        self.is_followed = self.has_taken_back = True

    def read_shared(self) -> SharedState:
        objects = self._objects
        has_dataset = not self.settings.num_workers
        has_sampler = objects.sampler.carries_over()
        if not (has_dataset or has_sampler):
            return SharedState((None, None), self.rng.read_held())
        with self.rng.swapped_in(is_needed=has_sampler or objects.dataset.has_state()):
            dataset = objects.dataset.try_capture() if has_dataset else None
            return SharedState((dataset, objects.sampler.try_capture() if has_sampler else None), self.rng.read_held())

    def note_positions(self) -> None:
        """Before another iterator runs, note the position of the stream or sampler that both read."""
        self._positions = self._positions or self._read_positions()

    def compare_positions(self) -> None:
        """After another iterator has run, remember whether it moved the stream or sampler since `note_positions`."""
        self._moved_role = self.moved_by_other_pass()
        self._positions = None

    def moved_by_other_pass(self) -> str | None:
        """Return "dataset" or "sampler" if that object keeps its own position, and another iterator has moved it."""
        noted = self._positions
        now = self._read_positions() if noted else {}
        return self._moved_role or next((role for role in now if noted and now[role] != noted.get(role)), None)

    def _read_positions(self) -> dict[str, Frozen | None]:
        state = self.status.state
        users = []
        if self.settings.is_stream and not state.config.num_workers and self.settings.resume != "replay":
            users = [(self._objects.dataset, state.workers[0])] if state.workers else []
        elif state.sampler is not None and state.sampler.worker is not None:
            users = [(self._objects.sampler, state.sampler.worker)]
        # Leave out an object that has no snapshot from mid-epoch. A resume replays it from the epoch's start, so it
        # does not matter whether another iterator has moved it.
        running = [user for user, worker in users if is_stateful(user.target) and worker.mid_epoch]
        with self.rng.swapped_in(is_needed=bool(running)):
            return {user.role: user.try_capture_position() for user in running}

    def drop(self, is_late: bool) -> None:
        """Note that this epoch's iterator was freed, and stop the workers unless they are persistent.

        `is_late` says that the script has run on since the iterator was freed, and may have changed the dataset.
        """
        self.is_dropped = True
        if self.rng.data is not None:
            self.rng.data.leave_epoch()
        should_note = self._may_be_undone and self.is_followed and not self.status.state.finished
        should_note = should_note and not (is_late and self.given > 1)
        # `shared_when_left` has the dataset's and the sampler's states from this iterator's only batch. If the script
        # has changed them since, keep that old record. Undoing this `next(iter(loader))` then sees that they differ
        # from the record, and leaves the script's change in place.
        should_note = should_note and (self.given != 1 or self.shared_when_left == self.read_shared())
        if not (self.is_followed and self._scheduler is not None and self._keeps_workers(self._scheduler)):
            self.stop()
        if should_note:
            self.shared_when_left = self.read_shared()

    def close_workers(self, is_last_use: bool) -> None:
        """Stop the workers without reading a generator or the user's objects, for use inside the garbage collector.

        Unless `is_last_use`, `drop` is called later. It needs persistent workers, and the in-process worker of
        `num_workers=0`, so those are left running.
        """
        scheduler = self._scheduler
        if scheduler and (is_last_use or (scheduler.config.num_workers and not self._keeps_workers(scheduler))):
            scheduler.close()

    def skip(self, batches: int) -> None:
        self.status = self.status.skipping(batches)

    def pass_over(self, skip: int) -> None:
        self.status = self.status.passed_over(skip)

    def committed_state(self) -> EpochState:
        """Return the state as of the last delivered batch, with the prefetched indices marked as undelivered."""
        return self.put_back(self.status.state)

    def present_state(self, status: EpochStatus) -> EpochState:
        """Return the state as of the last batch. Between fetches, take new snapshots of the objects in this process.

        The caller reads `self.status` once and passes it in, since another thread may deliver a batch meanwhile.
        """
        scheduler = self._scheduler
        if scheduler is None or status.phase is not Phase.READY or self.is_ahead:
            return self.put_back(status.state)
        state = scheduler.refreshed(status.state)
        if self._has_read_nothing():
            state = state._replace(config=state.config._replace(object_epochs=self._object_epochs.read()))
        return self.put_back(state)

    def count_transport(self) -> None:
        if scheduler := self._scheduler:
            scheduler.count_transport()

    def hand_over(self) -> tuple[EpochState, WorkerGroup | None]:
        """Return the state that the next epoch continues from, and the persistent workers that it inherits."""
        if self._scheduler is None or not self._keeps_workers(self._scheduler):
            return self.present_state(self.status), None
        self._undo_peek()
        assert self._scheduler is not None
        is_sound = self.status.can_keep_scheduler and not self._scheduler.has_lost_workers
        scheduler = self._let_go()
        assert scheduler is not None
        workers = None
        try:
            if not is_sound:
                return self.status.state, None
            workers = scheduler.hand_over()
            return self.status.state._replace(config=scheduler.config, workers=tuple(workers.states.all)), workers
        finally:
            if workers is None:
                scheduler.close()

    def stop(self) -> None:
        """Stop the workers, and drop the dataset's and the sampler's iterators. The position can still be saved."""
        if self._scheduler is None:
            self._let_go()
            return
        # Closing the user's iterator runs any `finally` block in its `__iter__`. Swap in the loader's copies of the
        # global generators, so that a draw in that block does not move the script's.
        with self.rng.swapped_in(is_needed=self._runs_users_code):
            if self._objects.has_state_here(self.settings):
                self._undo_peek()
            if scheduler := self._let_go():
                scheduler.close()
            del scheduler

    def _let_go(self) -> Scheduler | None:
        with self._lock:
            scheduler = self._scheduler
            self.status = self.status.stopped(self.present_state(self.status))
            self._scheduler = None
        return scheduler

    def _fetch(self) -> Delivery:
        """Return the next batch, without counting it in `status` yet.

        If there is none, mark the epoch as ended and raise `StopIteration`.
        """
        before = self._begin_fetch()
        scheduler, outcome = self._outcome(before)
        if isinstance(outcome, Delivery):
            return outcome
        if outcome is None:
            self._end(scheduler)
            raise StopIteration
        self.status = self.status.failed()
        try:
            raise outcome.error
        finally:
            del outcome  # A cycle through the traceback would keep the workers alive.

    def _begin_fetch(self) -> EpochStatus:
        """Enter the fetching phase, record the state for `state_dict(after_batch=n)`, and return the old status."""
        before = self.status
        with self._lock:
            changed = self._changes and self._with_changes(before, self._changes)
            past = self.status = self.status.fetching(self.rng.before_fetch())
            if before.rng_before is None:
                past = past._replace(state=changed) if changed else past
                self.history.add(past)
        return before

    def _with_changes(self, status: EpochStatus, changes: TrainerChanges) -> EpochState | None:
        """Return the state with fresh snapshots if the script may have changed the dataset or sampler, or else None."""
        scheduler = self._scheduler
        if scheduler is None or status.phase is not Phase.READY or self.is_ahead:
            return None
        if not changes.are_unsaved(status.state):
            return None
        with self.rng.swapped_in():
            return scheduler.refreshed(status.state)

    def _outcome(self, before: EpochStatus) -> tuple[Scheduler, Delivery | FetchError | None]:
        """Get the next batch, error or end. Use a peeked one if it is still right, and make a scheduler if needed."""
        scheduler = self._scheduler
        is_sound = before.can_keep_scheduler
        if self._is_resized():
            is_sound &= self._resize()
        if self.is_ahead:
            peeked = self._early.pop()
            self.is_ahead = False
            if scheduler and is_sound and peeked and not before.skip and self._early.take(peeked):
                return scheduler, peeked.outcome
            is_sound = False
        if scheduler is None or not is_sound or scheduler.has_lost_workers:
            self._close_scheduler()
            loaded = self._to_check if before.awaits_iterator else None
            if before.rng_before is not None:
                self.rng.rewind(before.rng_before)
            scheduler = self._adopt(self.builder.resume(self.committed_state(), before.skip, loaded is not None))
            if loaded is not None and is_restored_late(loaded.state, self.builder):
                verify_identity(loaded, self.builder)
        if not before.fetches and self._has_read_nothing():
            scheduler.set_object_epochs(self._object_epochs.note())
        return scheduler, self._skip_and_fetch(scheduler) if self.status.skip else scheduler.next()

    def _is_resized(self) -> bool:
        return self._batch_sampler is not None and self._batch_sampler.batch_size != self._known_size

    def _resize(self) -> bool:
        """Record the batch size that the script has set. Return False if the prefetched batches cannot be used."""
        is_in_time = True
        if config := resized(self.status.state, self.settings):
            self.status = self.status._replace(state=self.status.state._replace(config=config))
            is_in_time = self._scheduler is not None and self._scheduler.resize(config) and not self.is_ahead
        self._known_size = self._batch_sampler.batch_size
        return is_in_time

    def _close_scheduler(self) -> None:
        scheduler = self._scheduler
        self._scheduler = None
        if scheduler is not None:
            scheduler.close()

    def _undo_peek(self) -> None:
        """Undo a peeked batch, so that the next epoch finds the workers, dataset and sampler as if it was not made."""
        if self.is_ahead and not self.status.state.finished:
            self._close_scheduler()
            self._early.pop()
            self._adopt(self.builder.resume(self.committed_state(), 0))
            self.is_ahead = False

    # Helpers:

    def _adopt(self, scheduler: Scheduler) -> Scheduler:
        self._batching = scheduler.reader.batching if scheduler.reader else None
        self._runs_users_code = not scheduler.config.num_workers or isinstance(scheduler.reader, IteratedReader)
        self._scheduler = scheduler
        return scheduler

    def _skip_and_fetch(self, scheduler: Scheduler) -> Delivery | FetchError | None:
        while batches := self.status.skip:
            left = 0
            if scheduler.reader is not None:
                scheduler.skip_tasks(batches)
            else:
                outcome = scheduler.next(stage=False)
                if isinstance(outcome, FetchError):
                    return outcome
                if outcome is not None:
                    left = batches - 1
            self.status = self.status.skipped(scheduler.state(), left, self.rng.current_state())
        return scheduler.next()

    def _end(self, scheduler: Scheduler) -> None:
        was_empty = self.status.phase is Phase.STARTING
        has_skipped = self.status.state.batches > self.first_status.state.batches
        if was_empty and not has_skipped and self._if_empty is IfEmpty.EXPLAIN:
            logger.warning(
                "Epoch %d has no batch left, because the state was saved on its last one, inside the loop. "
                "load_state_dict(state, skip_finished_epoch=True) starts the next epoch instead.",
                scheduler.config.epoch,
            )
        scheduler.finish(self._keeps_workers(scheduler))
        self.gave_way = was_empty and (
            self._if_empty is IfEmpty.GIVE_WAY
            or (self._if_empty is IfEmpty.GIVE_WAY_UNLESS_SKIPPED and not has_skipped)
        )
        if self.rng.data is not None and not self.gave_way:
            self.rng.data.end_epoch()
        self.status = self.status.ended(scheduler.state())
        if self._may_be_undone:
            self.shared_when_left = self.read_shared()

    def _keeps_workers(self, scheduler: Scheduler) -> bool:
        config = scheduler.config
        settings = self.settings
        return config.persistent and settings.persistent_workers and config.num_workers == settings.num_workers

    def _has_read_nothing(self) -> bool:
        """Whether this epoch is not a resumed one, has no workers, and has yet to read a sample.

        While that holds, a `set_epoch` on the dataset still affects this epoch, as it does under torch.
        """
        state = self.status.state
        if self.first_status.awaits_iterator or state.config.num_workers:
            return False
        return not (state.batches or state.workers[0].steps)

    def put_back(self, state: EpochState) -> EpochState:
        """Return `state` with the prefetched indices marked as undelivered, so that a resume loads those batches."""
        if not state.prefetched:
            return state
        assert self._batching is not None
        assert state.sampler is not None
        return state._replace(sampler=self._batching.put_back(state.sampler, state.prefetched), prefetched=())

    def _warn_if_too_long(self, state: EpochState, length: int) -> None:
        """Warn, as torch does, if an iterable dataset has given more batches than the `length` that it reported.

        The count is of batches and not of samples, as in torch.
        """
        if state.batches <= length:
            return
        message = (
            f"Length of IterableDataset {self.settings.dataset} was reported to be {length} when len(loader) was "
            f"called, but this is batch {state.batches} of the epoch."
        )
        if state.config.num_workers:
            message += " Each worker has its own copy of the stream: shard it with get_worker_info()."
        warnings.warn(message, stacklevel=4)
