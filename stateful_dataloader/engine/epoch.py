"""One epoch: its phase, its committed state, and the scheduler that works ahead of that."""

from __future__ import annotations

import contextlib
import copy
import enum
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import torch

from .. import torch_private
from ..checkpoint.generators import States
from ..checkpoint.records import EpochState, Waiting
from ..errors import logger
from .as_left import AsLeft
from .assembly import Assembly
from .history import History
from .lifecycle import EpochStatus, Phase
from .order import Batching, IteratedReader
from .peeked import Peeked
from .rng import MainRng
from .scheduler import Delivery, Scheduler, Setback
from .stats import Meter
from .trainer_changes import TrainerChanges
from .user_objects import UserObjects
from .worker_group import WorkerGroup


class IfEmpty(enum.Enum):
    """What a loaded epoch does if it turns out to have no batch left."""

    EXPLAIN = enum.auto()
    GIVE_WAY = enum.auto()  # to the next one


class Epoch(Iterator[Any]):
    """The only writer of its `status`, whose state counts exactly the batches that have been returned."""

    def __init__(
        self,
        status: EpochStatus,
        assembly: Assembly,
        rng: MainRng,
        objects: UserObjects,
        meter: Meter,
        lock: AbstractContextManager[object],
        scheduler: Scheduler | None = None,
        if_empty: IfEmpty = IfEmpty.EXPLAIN,
        read_ahead: Sequence[States] = (),
        on_batch: Callable[[EpochState], bool] | None = None,
    ) -> None:
        """Without a `scheduler`, the first fetch makes one. `lock` is the one that a checkpoint is taken under.

        The first fetches are made under the generators in `read_ahead`. `on_batch` is called until it returns False.
        """
        self.status = status
        self.first_status = status._replace(state=status.state._replace(prefetched=(), sampler=None))  # for its counts
        self.gave_way = False
        self._last_indices: Any = None
        self.history = History()
        self._changes: TrainerChanges | None = None  # only where states of the past will be asked for
        self._read_ahead = read_ahead
        self._on_batch = on_batch
        self._is_spoilt = False  # The scheduler has left the committed state, though no fetch was cut short.
        self._peeked: Peeked | None = None  # what it has left it for
        self._as_left: AsLeft | None = None  # while a peek has the objects in this process elsewhere too
        self._waiting: tuple[int, tuple[Waiting, ...]] = (-1, ())  # after which fetch it was looked for, and what was
        self._assembly = assembly
        self._settings = assembly.settings
        self._rng = rng
        self._objects = objects
        self._object_epochs = objects.epochs
        self._meter = meter
        self._lock = lock
        self._if_empty = if_empty
        self._scheduler: Scheduler | None = None
        self._batching: Batching | None = None  # outlives the scheduler, whose prefetched tasks it can put back
        self._runs_users_code = True  # in this process, where it could draw from the program's generators
        self._last_delivery: float | None = None
        if scheduler is not None:
            self._adopt(scheduler)

    @property
    def is_running(self) -> bool:
        return self._scheduler is not None

    @property
    def last_indices(self) -> Any:
        """As the sampler gave them."""
        indices = self._last_indices
        return copy.copy(indices[0] if self._settings.batch_sampler is None and indices else indices)

    def __next__(self) -> Any:
        if self.status.state.finished:
            raise StopIteration
        started = perf_counter()
        if torch_private.profiler_is_on():
            with torch.profiler.record_function("enumerate(DataLoader)#StatefulDataLoader.__next__"):
                delivery = self._fetch()
        else:
            delivery = self._fetch()
        if self._settings.reported_length is not None:
            self._check_length(delivery.state, self._settings.reported_length)
        if self._on_batch is not None and not self._on_batch(delivery.state):
            self._on_batch = None
        if self._changes is not None:
            self._changes.after_fetch(delivery.state)
        self._last_delivery = self._meter.count_delivery(started, self._last_delivery)
        self._last_indices = delivery.indices
        # Python runs signal handlers and switches threads at calls. With none between the store and the return,
        # no checkpoint can count a batch that the caller does not get.
        self.status = self.status.delivered(delivery.state)
        return delivery.batch

    def expect_read_ahead(self, batches: int) -> None:
        self.history.reach_back(batches)
        if self._changes is None:
            self._changes = TrainerChanges(self._objects, self._settings.is_stream)

    def peek(self) -> Delivery | None:
        """What the next fetch will give, unless that is the end. Only between two batches."""
        scheduler = self._scheduler
        if scheduler is None or self.status.skip or self._left_to_read_ahead() or scheduler.has_lost_workers:
            return None
        if not (self.status.fetches or scheduler.config.num_workers):  # What first use makes could not be undone here.
            return None
        self._take_in_changes()
        if not self._is_spoilt:
            with self.disturbed():
                self._rng.program.watch_step(self.status.fetches if self._runs_users_code else None)
                self._peeked = Peeked(scheduler, self._rng)
        return self._peeked.delivery() if self._peeked else None

    @contextlib.contextmanager
    def disturbed(self) -> Iterator[None]:
        """Its objects are used for something else meanwhile, so the next fetch starts from the committed state."""
        self._spoil()
        self._as_left = None
        try:
            yield
        finally:
            self._as_left = AsLeft(self._objects)

    def left_state(self) -> EpochState:
        """What the next epoch would take over. This one can still go on, from its committed state."""
        is_sound = self.status.has_sound_scheduler
        self._take_workers_back()
        self._spoil()
        self._take_objects_back()
        scheduler = self._scheduler
        if scheduler is None or not (is_sound and self._keeps_workers(scheduler)) or scheduler.has_lost_workers:
            return self.status.state
        return self.status.state._replace(workers=tuple(scheduler.hand_over().states.all))

    def skip(self, batches: int) -> None:
        self.status = self.status.skipping(batches)

    def pass_over(self, skip: int) -> None:
        self.status = self.status.passed_over(skip)

    def committed_state(self) -> EpochState:
        """With the prefetched tasks put back."""
        return self.put_back(self.status.state)

    def present_state(self, status: EpochStatus) -> EpochState:
        """The same, and with fresh snapshots of what lives in this process if it is safe to take them.

        `status` is the caller's one reading of ours, since another thread may deliver a batch meanwhile.
        """
        scheduler = self._scheduler
        as_left = self._as_left
        if as_left is not None and status.rng_before is None:
            return self.put_back(as_left.with_changes(status.state))
        if scheduler is None or status.phase is not Phase.READY or self._is_spoilt:
            return self.put_back(status.state)
        state = scheduler.refreshed(status.state, self._waiting_after(status, scheduler))
        if self._has_read_nothing():
            state = state._replace(config=state.config._replace(object_epochs=self._object_epochs.read()))
        return self.put_back(state)

    def count_transport(self) -> None:
        if scheduler := self._scheduler:
            scheduler.count_transport()

    def hand_over(self) -> tuple[EpochState, WorkerGroup | None]:
        """The state that the next epoch continues from, and the persistent workers that it inherits."""
        self._take_workers_back()
        if self._scheduler is None or not self._keeps_workers(self._scheduler):
            if self._as_left is not None:
                self.stop()
            return self.present_state(self.status), None
        is_sound = self.status.has_sound_scheduler and not self._scheduler.has_lost_workers
        scheduler = self._let_go()
        assert scheduler is not None
        workers = None
        try:
            if not is_sound:
                return self.status.state, None
            workers = scheduler.hand_over()
            self._take_objects_back()
            return self.status.state._replace(config=scheduler.config, workers=tuple(workers.states.all)), workers
        finally:
            if workers is None:
                scheduler.close()

    def stop(self) -> None:
        """Stop the workers and drop the iterators. The state stays."""
        if scheduler := self._let_go():
            scheduler.close()
        self._take_objects_back()

    def _let_go(self) -> Scheduler | None:
        with self._lock:
            scheduler = self._scheduler
            self.status = self.status.stopped(self.present_state(self.status))
            self._scheduler = None
        return scheduler

    def _fetch(self) -> Delivery:
        """Raises `StopIteration` at the end, which is committed by then."""
        if self._as_left is not None:
            self._take_in_changes()
        before = self._begin_fetch()
        if self._read_ahead and (generators := self._left_to_read_ahead()):
            with self._rng.as_at(generators[0]):
                scheduler, outcome = self._outcome(before)
        else:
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
        """Returns the status from before."""
        before = self.status
        if before.rng_before is None:
            self._rng.program.watch_step(before.fetches if self._runs_users_code else None)
        with self._lock:
            changed = self._changes and self._with_changes(before, self._changes)
            past = self.status = self.status.fetching(self._rng.before_fetch())
            if before.rng_before is None:
                past = past._replace(state=changed) if changed else past
                self.history.add(self._as_fetched(past) if self._read_ahead else past)
        return before

    def _with_changes(self, status: EpochStatus, changes: TrainerChanges) -> EpochState | None:
        """The committed state with fresh snapshots, if it may lack what the trainer has done."""
        scheduler = self._scheduler
        if scheduler is None or status.phase is not Phase.READY or self._is_spoilt:
            return None
        return scheduler.refreshed(status.state, ()) if changes.are_unsaved(status.state) else None

    def _outcome(self, before: EpochStatus) -> tuple[Scheduler, Delivery | Setback | None]:
        scheduler = self._scheduler
        is_sound = before.has_sound_scheduler
        if self._is_spoilt:
            peeked = self._peeked
            self._peeked = self._as_left = None
            self._is_spoilt = False
            if scheduler and is_sound and peeked and not before.skip and (delivery := peeked.delivery()):
                peeked.go_on()
                return scheduler, delivery
            is_sound = False
        if scheduler is None or not is_sound or scheduler.has_lost_workers:
            self._close_scheduler()
            if before.rng_before is not None and not self._left_to_read_ahead():
                self._rng.rewind(before.rng_before)
            scheduler = self._adopt(self._assembly.resume(self.committed_state(), before.skip))
        if not before.fetches and self._has_read_nothing():
            scheduler.set_object_epochs(self._object_epochs.note())
        return scheduler, self._skip_and_fetch(scheduler) if self.status.skip else scheduler.next()

    def _close_scheduler(self) -> None:
        scheduler = self._scheduler
        self._scheduler = None
        if scheduler is not None:
            scheduler.close()

    def _left_to_read_ahead(self) -> Sequence[States]:
        return self._read_ahead[self.status.state.batches - self.first_status.state.batches :]

    def _as_fetched(self, status: EpochStatus) -> EpochStatus:
        """With the generators that the fetch will really be made under."""
        assert status.rng_before is not None
        generators = status.rng_before.generators | next(iter(self._left_to_read_ahead()), {})
        return status._replace(rng_before=status.rng_before._replace(generators=generators))

    def _waiting_after(self, status: EpochStatus, scheduler: Scheduler) -> tuple[Waiting, ...]:
        """It looks once in each place, so that two states from there are equal."""
        fetches, waiting = self._waiting
        if fetches == status.fetches or scheduler.has_lost_workers:
            return waiting if fetches == status.fetches else ()
        self._is_spoilt = True  # and stays so after a Ctrl-C, which may have cost a message
        try:
            waiting = scheduler.waiting()
        except RuntimeError:
            if self._scheduler is scheduler:  # and was not closed by a signal handler
                raise
            return ()
        self._is_spoilt = False
        self._waiting = status.fetches, waiting
        return waiting

    # After a peek:

    def _spoil(self) -> None:
        with self._lock:
            self.status = self.status._replace(state=self.present_state(self.status))
            self._is_spoilt = True
            self._peeked = None

    def _take_in_changes(self) -> None:
        """The trainer has changed the objects, so the batch that was peeked at is no longer the next."""
        if self._as_left is not None and self._as_left.has_changed():
            self._spoil()
            self._as_left = AsLeft(self._objects)

    def _take_workers_back(self) -> None:
        """The next epoch must find persistent workers as the last delivered batch left them."""
        scheduler = self._scheduler
        if self._is_spoilt and scheduler and self._keeps_workers(scheduler) and not self.status.state.finished:
            with self.disturbed():
                self._close_scheduler()
                skip = 0 if self.status.fetches else self.first_status.skip  # which had kept them from prefetching
                self._adopt(self._assembly.resume(self.committed_state(), skip))

    def _take_objects_back(self) -> None:
        """And likewise the objects in this process, whose changes the committed state has taken in by now."""
        if self._as_left is not None and self._runs_users_code and not self.status.state.finished:
            self._assembly.restore_after_break(self.committed_state())
        self._as_left = None

    # Parts:

    def _adopt(self, scheduler: Scheduler) -> Scheduler:
        self._batching = scheduler.reader.batching if scheduler.reader else None
        self._runs_users_code = not scheduler.config.num_workers or isinstance(scheduler.reader, IteratedReader)
        self._scheduler = scheduler
        return scheduler

    def _skip_and_fetch(self, scheduler: Scheduler) -> Delivery | Setback | None:
        while batches := self.status.skip:
            left = 0
            if scheduler.reader is not None:
                scheduler.skip_tasks(batches)
            else:
                outcome = scheduler.next(stage=False)
                if isinstance(outcome, Setback):
                    return outcome
                if outcome is not None:
                    left = batches - 1
            self.status = self.status.skipped(scheduler.state(), left, self._rng.before_fetch())
        return scheduler.next()

    def _end(self, scheduler: Scheduler) -> None:
        was_empty = self.status.phase is Phase.STARTING
        if was_empty and self._if_empty is IfEmpty.EXPLAIN:
            logger.warning(
                "Epoch %d has no batch left, because the state was saved on its last one, inside the loop. "
                "load_state_dict(state, skip_finished_epoch=True) starts the next epoch instead.",
                scheduler.config.epoch,
            )
        scheduler.finish(self._keeps_workers(scheduler))
        self.gave_way = was_empty and self._if_empty is IfEmpty.GIVE_WAY
        self.status = self.status.ended(scheduler.state())

    def _keeps_workers(self, scheduler: Scheduler) -> bool:
        config = scheduler.config
        settings = self._settings
        return config.persistent and settings.persistent_workers and config.num_workers == settings.num_workers

    def _has_read_nothing(self) -> bool:
        """Without workers, torch lets a `set_epoch` between `iter()` and `next()` take effect."""
        state = self.status.state
        if self.first_status.awaits_iterator or state.config.num_workers:
            return False
        return not (state.batches or state.workers[0].steps)

    def put_back(self, state: EpochState) -> EpochState:
        if not state.prefetched:
            return state
        assert self._batching is not None
        assert state.sampler is not None
        return state._replace(sampler=self._batching.put_back(state.sampler, state.prefetched), prefetched=())

    def _check_length(self, state: EpochState, length: int) -> None:
        """torch counts batches here, so a stream of whole batches is held to its length exactly."""
        if state.batches <= length:
            return
        message = (
            f"Length of IterableDataset {self._settings.dataset} was reported to be {length} when len(loader) was "
            f"called, but this is batch {state.batches} of the epoch."
        )
        if state.config.num_workers:
            message += " Each worker has its own copy of the stream: shard it with get_worker_info()."
        warnings.warn(message, stacklevel=4)
