"""One epoch: its phase, its committed state, and the scheduler that works ahead of that."""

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
from ...checkpoint.generators import GLOBAL_NAMES, States
from ...checkpoint.records import Checkpoint, EpochState
from ...errors import logger
from ...protocols import is_stateful
from ..order import Batching, IteratedReader
from ..user_state.changes import LONGEST_WATCHED, ContentsWatch
from .builder import EpochBuilder
from .following import Pass
from .history import History, TrainerChanges
from .lifecycle import EpochStatus, IteratorId, Phase
from .loading import is_restored_late, verify_identity
from .scheduler import Delivery, FetchError, Scheduler
from .worker_group import WorkerGroup

_PEEKED_TOO_EARLY = (
    "peek() may have changed the data: it made a batch early, and the dataset was changed after that. That batch could "
    "not be made a second time, so it lacks the change. Change the dataset before you call peek()."
)


class IfEmpty(enum.Enum):
    """What a loaded epoch does if it turns out to have no batch left."""

    EXPLAIN = enum.auto()
    QUIET = enum.auto()  # It ends without a word, as under `cycle()` and in the copy that `peek()` runs.
    GIVE_WAY = enum.auto()  # to the next one


class Shared(NamedTuple):
    """What passes have in common: the objects in this process, and the generators that they hold."""

    snapshots: tuple[Frozen | None, Frozen | None]
    held: States


class _Held(NamedTuple):
    """The outcome of the next fetch, which `peek` has made early. It holds while the generators are as `before`."""

    outcome: Delivery | FetchError | None
    before: States
    after: States
    can_be_remade: bool  # Making it has changed nothing but the generators.


class Epoch(Iterator[Any]):
    """One pass, and the only writer of its `status`, whose state counts exactly the batches that have been returned."""

    def __init__(
        self,
        status: EpochStatus,
        builder: EpochBuilder,
        lock: AbstractContextManager[object],
        scheduler: Scheduler | None = None,
        if_empty: IfEmpty = IfEmpty.EXPLAIN,
    ) -> None:
        """Without a `scheduler`, the first fetch makes one. `lock` is the one that a checkpoint is taken under."""
        self.status = status
        self.first_status = status._replace(state=status.state._replace(prefetched=(), sampler=None))  # for its counts
        self.builder = builder
        self.settings = builder.settings
        self.rng = builder.rng
        self.history = History()
        self.gave_way = False
        self.to_check: Checkpoint | None = None  # that the user has loaded, if this pass goes on from it

        # Its standing among the loader's passes, as `following.Pass` explains:
        self.iterator_id = IteratorId(0, 0)
        self.number = self.body = self.given = 0
        self.is_followed = True
        self.is_dropped = self.is_named = self.is_aside = self.is_overtaken = self.has_taken_back = False
        self.is_over = False  # The body of `epochs()` that opened it has ended, or the `zip` that read it.
        self.outlasted_at: int | None = None  # its fetches, as another loader that had kept step with it ended
        self.may_be_undone = False  # so that it must keep `as_left`
        self.as_left: Shared | None = None

        self.is_ahead = False  # The scheduler has left the committed state, though no fetch was cut short.
        self._held: _Held | None = None  # the batch that `peek()` made early
        self._contents: ContentsWatch | None = None  # of a dataset without workers, as that batch left it
        self._positions: dict[str, Frozen | None] | None = None  # of the objects, as another pass began to use them
        self._spoilt_role: str | None = None
        self._last_indices: Any = None
        self._changes: TrainerChanges | None = None  # only where states of the past will be asked for
        self._objects = builder.objects
        self._object_epochs = builder.objects.epochs
        self._meter = builder.meter
        self._lock = lock
        self._if_empty = if_empty
        self._scheduler: Scheduler | None = None
        self._batching: Batching | None = None  # outlives the scheduler, whose prefetched tasks it can put back
        self._runs_users_code = True  # in this process
        self._last_delivery: float | None = None
        if scheduler is not None:
            self._adopt(scheduler)

    @property
    def facts(self) -> Pass:
        is_finished = self.status.state.finished and not self.status.awaits_iterator
        standing = not self.is_dropped, self.is_named, self.body, self.is_aside, self.is_overtaken
        return Pass(self.number, self.given, is_finished, *standing)

    @property
    def is_open(self) -> bool:
        """Its iterator may ask for another batch."""
        return not (self.is_dropped or self.status.state.finished or self.status.awaits_iterator)

    @property
    def is_running(self) -> bool:
        return self._scheduler is not None

    @property
    def last_indices(self) -> Any:
        """As the sampler gave them."""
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
            self._check_length(delivery.state, self.settings.reported_length)
        data = self.rng.data
        if data is not None and not data.is_steady:
            data.end_step(self.status.state.batches, delivery.state)
        if self.may_be_undone and not self.given:
            self.as_left = self.read_shared()
        if self._changes is not None:
            self._changes.after_fetch(delivery.state)
        self._last_delivery = self._meter.count_delivery(started, self._last_delivery)
        self._last_indices = delivery.indices
        self.given += 1
        # Python runs signal handlers and switches threads at calls. With none between the store and the return,
        # no checkpoint can count a batch that the caller does not get.
        self.status = self.status.delivered(delivery.state)
        return delivery.batch

    def expect_read_ahead(self, batches: int) -> None:
        self.history.reach_back(batches)
        if self._changes is None:
            self._changes = TrainerChanges(self._objects, self.settings.is_stream)

    def peek(self) -> Delivery | None:
        """What the next fetch will give, unless that is the end or cannot be made early. Only between two batches."""
        scheduler = self._scheduler
        status = self.status
        if scheduler is None or status.skip or not (status.has_sound_scheduler and self.given and self.is_followed):
            return None
        data = self.rng.data
        is_shared = self._runs_users_code and data is not None and (data.notes.shared or not data.program.may_swap)
        if is_shared or scheduler.has_lost_workers:
            return None
        reader = scheduler.reader
        if self.rng.given.global_name and reader and not (reader.may_run_ahead() or reader.state.overrun):
            return None  # The sampler's last draw moves the program's generator too, and cannot be held.
        with self.rng.kept():
            self.rng.take_up_seeding(is_new_epoch=False)
            before = self.rng.read()
            if not self.is_ahead:
                with self._lock:
                    self.status = status._replace(state=self.present_state(status))
                    self.is_ahead = True
                self._held = self._make_early(scheduler, before)
        held = self._held
        if held is None or not self._still_holds(held, before):
            return None
        if isinstance(held.outcome, FetchError):
            raise held.outcome.error
        return held.outcome

    # Among other passes:

    def begin_aside(self, scheduler: Scheduler) -> None:
        self.status = self.first_status = EpochStatus(Phase.READY, scheduler.state())
        self.is_aside = True
        self.is_followed = self.may_be_undone = False
        self._adopt(scheduler)

    def step_aside(self) -> None:
        """Another pass is followed from now on."""
        self.is_followed = False
        if self.is_open:
            self.rng.park()
            self.note_positions()

    def note_outlasting(self) -> None:
        self.outlasted_at = self.status.fetches

    def stay_followed(self) -> None:
        """The other pass could not start."""
        self.is_followed = True
        self.rng.parked = None

    def take_back(self) -> None:
        self.rng.unpark()
        self.compare_positions()
        self.is_followed = self.has_taken_back = True

    def read_shared(self) -> Shared:
        objects = self._objects
        has_dataset = not self.settings.num_workers
        has_sampler = objects.sampler.carries_over()
        if not (has_dataset or has_sampler):
            return Shared((None, None), self.rng.read_held())
        with self.rng.showing(is_needed=has_sampler or objects.dataset.has_state()):
            dataset = objects.dataset.try_capture() if has_dataset else None
            return Shared((dataset, objects.sampler.try_capture() if has_sampler else None), self.rng.read_held())

    def note_positions(self) -> None:
        self._positions = self._positions or self._read_positions()

    def compare_positions(self) -> None:
        self._spoilt_role = self.spoilt_role()
        self._positions = None

    def spoilt_role(self) -> str | None:
        """Of a stream or sampler that keeps its position on itself, if another pass has moved that."""
        noted = self._positions
        now = self._read_positions() if noted else {}
        return self._spoilt_role or next((role for role in now if noted and now[role] != noted.get(role)), None)

    def _read_positions(self) -> dict[str, Frozen | None]:
        state = self.status.state
        users = []
        if self.settings.is_stream and not state.config.num_workers and self.settings.resume != "replay":
            users = [(self._objects.dataset, state.workers[0])] if state.workers else []
        elif state.sampler is not None and state.sampler.worker is not None:
            users = [(self._objects.sampler, state.sampler.worker)]
        # A replay from the epoch's start does not go by the object's state.
        running = [user for user, worker in users if is_stateful(user.target) and worker.mid_epoch]
        with self.rng.showing(is_needed=bool(running)):
            return {user.role: user.try_capture_position() for user in running}

    def drop(self) -> None:
        """Its iterator is gone. Persistent workers wait for the next epoch."""
        self.is_dropped = True
        if self.rng.data is not None:
            self.rng.data.leave_epoch()
        notes = self.may_be_undone and self.is_followed and not self.status.state.finished
        # If the trainer has changed the objects since a look's one batch, `as_left` must go on showing that.
        notes = notes and (self.given != 1 or self.as_left == self.read_shared())
        if not (self.is_followed and self._scheduler is not None and self._keeps_workers(self._scheduler)):
            self.stop()
        if notes:
            self.as_left = self.read_shared()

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
        """The state that the next epoch continues from, and the persistent workers that it inherits."""
        if self._scheduler is None or not self._keeps_workers(self._scheduler):
            return self.present_state(self.status), None
        self._undo_peek()
        assert self._scheduler is not None
        is_sound = self.status.has_sound_scheduler and not self._scheduler.has_lost_workers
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
        """Stop the workers and drop the iterators. The state stays."""
        if self._scheduler is None:
            self._let_go()
            return
        # The user's `finally` runs now, and may set a generator.
        with self.rng.showing(is_needed=self._runs_users_code):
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
        """Raises `StopIteration` at the end, which is committed by then."""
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
        """Returns the status from before."""
        before = self.status
        with self._lock:
            changed = self._changes and self._with_changes(before, self._changes)
            past = self.status = self.status.fetching(self.rng.before_fetch())
            if before.rng_before is None:
                past = past._replace(state=changed) if changed else past
                self.history.add(past)
        return before

    def _with_changes(self, status: EpochStatus, changes: TrainerChanges) -> EpochState | None:
        """The committed state with fresh snapshots, if it may lack what the trainer has done."""
        scheduler = self._scheduler
        if scheduler is None or status.phase is not Phase.READY or self.is_ahead:
            return None
        if not changes.are_unsaved(status.state):
            return None
        with self.rng.showing():
            return scheduler.refreshed(status.state)

    def _outcome(self, before: EpochStatus) -> tuple[Scheduler, Delivery | FetchError | None]:
        scheduler = self._scheduler
        is_sound = before.has_sound_scheduler
        if self.is_ahead:
            held = self._held
            self._held = None
            self.is_ahead = False
            if scheduler and is_sound and held and not before.skip and self._still_holds(held, self.rng.read()):
                self._go_on_from(held)
                return scheduler, held.outcome
            is_sound = False
        if scheduler is None or not is_sound or scheduler.has_lost_workers:
            self._close_scheduler()
            loaded = self.to_check if before.awaits_iterator else None
            if before.rng_before is not None:
                self.rng.rewind(before.rng_before)
            scheduler = self._adopt(self.builder.resume(self.committed_state(), before.skip, loaded is not None))
            if loaded is not None and is_restored_late(loaded.state, self.builder):
                verify_identity(loaded, self.builder)
        if not before.fetches and self._has_read_nothing():
            scheduler.set_object_epochs(self._object_epochs.note())
        return scheduler, self._skip_and_fetch(scheduler) if self.status.skip else scheduler.next()

    def _close_scheduler(self) -> None:
        scheduler = self._scheduler
        self._scheduler = None
        if scheduler is not None:
            scheduler.close()

    # After a peek:

    def _make_early(self, scheduler: Scheduler, before: States) -> _Held:
        if scheduler.config.num_workers:  # They see no change to the dataset.
            return _Held(scheduler.next(), before, self.rng.read(), can_be_remade=False)
        contents = self._contents = self._contents or ContentsWatch(
            self._objects.dataset.search.roots, enters_globals=True
        )
        contents.note(longest=LONGEST_WATCHED)
        outcome = scheduler.next()
        is_seekable = self._batching is not None and self._batching.seekable is not None
        can_be_remade = is_seekable and not (contents.has_changed() or contents.has_iterator())
        contents.note(longest=LONGEST_WATCHED)
        return _Held(outcome, before, self.rng.read(), can_be_remade)

    def _still_holds(self, held: _Held, now: States) -> bool:
        """The program may have seeded, drawn from a held generator, or changed the dataset since."""
        if self._contents is not None and held.outcome is not None and self._contents.has_changed():
            if held.can_be_remade:
                return False
            self.builder.warn.log(_PEEKED_TOO_EARLY)
        return all(now.get(name) == state for name, state in held.before.items() if held.after.get(name) != state)

    def _go_on_from(self, held: _Held) -> None:
        drawn = {name: state for name, state in held.after.items() if held.before.get(name) != state}
        data = self.rng.data
        self.rng.write({name: state for name, state in drawn.items() if name not in GLOBAL_NAMES})
        if data is not None:
            data.advance_to(data.own | {name: drawn[name] for name in GLOBAL_NAMES.intersection(drawn)}, data.own)

    def _undo_peek(self) -> None:
        """The next epoch must find persistent workers and objects with state as the last delivery left them."""
        if self.is_ahead and not self.status.state.finished:
            self._close_scheduler()
            self._held = None
            self._adopt(self.builder.resume(self.committed_state(), 0))
            self.is_ahead = False

    # Parts:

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
            self.status = self.status.skipped(scheduler.state(), left, self.rng.as_it_stands())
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
        if self.rng.data is not None and not self.gave_way:
            self.rng.data.end_epoch()
        self.status = self.status.ended(scheduler.state())
        if self.may_be_undone:
            self.as_left = self.read_shared()

    def _keeps_workers(self, scheduler: Scheduler) -> bool:
        config = scheduler.config
        settings = self.settings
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
            f"Length of IterableDataset {self.settings.dataset} was reported to be {length} when len(loader) was "
            f"called, but this is batch {state.batches} of the epoch."
        )
        if state.config.num_workers:
            message += " Each worker has its own copy of the stream: shard it with get_worker_info()."
        warnings.warn(message, stacklevel=4)
