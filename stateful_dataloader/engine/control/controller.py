"""A loader's life: one pass after another, with a checkpoint to be had at any moment.

`following.py` has the rules for which pass is the training run's, and `passes.py` the facts. This file acts on them.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from ...checkpoint.records import Checkpoint, EarlyExit, EpochConfig, EpochState, RngState, SamplerState, Signature
from ...errors import StateError, WarnOnce, logger
from ...transport.staging import Streams
from ..pools import await_busy_workers
from ..rng.main import MainRng
from ..rng.program import ProgramMoment
from ..settings import Settings
from ..tuning.sizing import PoolSizer
from ..tuning.stats import Meter, Stats, setup_of
from . import following
from .builder import EpochBuilder
from .epoch import Epoch, IfEmpty
from .following import Opening, Scope
from .history import batches_of
from .lifecycle import EpochStatus, IteratorId, LoaderStatus, PendingSetEpoch, Phase
from .loading import (
    CopiedState,
    LoadedCheckpoint,
    after_break,
    check_between_epochs,
    is_restored_late,
    restore_objects,
    with_last_step,
)
from .passes import Passes
from .progress import Progress, progress_of, samples_left
from .saving import (
    foreseen_failures,
    in_the_past,
    left_at,
    left_to_save,
    lost_in_the_past,
    require_snapshots,
    state_to_save,
)
from .scheduler import Scheduler
from .signature import signature_of
from .start import EpochStarter
from .user_objects import UserObjects

_NOT_THE_NEWEST = (
    "This iterator does not resume: after a load only the newest one does, and the state follows that one. "
    "This one starts its epoch from the beginning."
)
_SKIP_NOT_SAVED = (
    "The state does not hold the skip() that was asked for the next epoch, because it describes the one that was "
    "left unfinished. Call skip() again after loading it, or save once the next epoch has begun."
)
_SKIP_DROPPED = (
    "skip(%d) was for epoch %d, which was left unfinished, so it does not apply to this loop. "
    "To skip in a new epoch, call loader.set_epoch() first."
)
_IN_DOUBT = (
    "This state may not describe your training loop: the last batch came from another iterator than the one that it "
    "follows. In `for epoch in loader.epochs(n)`, the first loop over the loader is the epoch, and further passes "
    "do not count. Look at a batch with loader.peek(), and save outside any other pass."
)
_WRONG_PASS = (
    "The last state that was saved described a further pass over the loader, and not the loop that now goes on, "
    "which had given only one batch. A resume from it will not be exact. Use `for epoch in loader.epochs(n)`."
)
_LOOK_COUNTED = (
    "A next(iter(loader)) has counted as a pass. The first after a load does not, so a script that repeats it does "
    "not resume exactly. Look with loader.peek(), and take endless batches from loader.cycle()."
)
_LEFT_WITH_ANOTHER = (
    "This state resumes the rest of an epoch that was left as another loader ended, as by zip(tqdm(a), b). If that "
    "epoch is meant to be over, call set_epoch() before each one, or give the loaders to zip() directly."
)
_MADE_BY_LOOK = (
    "This resume is not exact, because the batch that was looked at after the load made the generator {0}, which "
    "cannot be set back. Look with loader.peek()."
)
_NEVER_READ = (
    "This resume may not be exact: the loop ended before it asked this loader for a batch, so its stream or sampler "
    "may apply the loaded position to the next epoch. Save after the loop, or use zip(a, b, strict=True)."
)
_LEFT_AGAIN = (
    "The loaded state was saved after a break, which is taken for a preemption, so its epoch went on. If that break "
    "was a cap, this resume is not exact. Cap with islice(loader, cap - loader.progress.batches)."
)
_SPOILT = (
    "no checkpoint can be taken in this epoch: another iterator has read the {0} meanwhile, and a {0} whose "
    "state_dict() is its own has one position for both. Give the other pass a loader and a {0} of its own"
)


class Bookmark(NamedTuple):
    """The place of the first iterator since the loader was built, loaded or told an epoch. A look goes back to it."""

    checkpoint: Checkpoint
    rng: MainRng  # parked
    program: ProgramMoment | None
    status: LoaderStatus
    loaded: LoadedCheckpoint | None
    free_looks: int
    is_first: bool  # No iterator of a new loader has been followed by another yet.


class Controller:
    """The only owner of the passes, the epoch numbers, the loaded checkpoint and the lock."""

    def __init__(self, settings: Settings, next_epoch: int = 0, is_copy: bool = False) -> None:
        """One that `is_copy` is run once by `peek()`, and is never saved."""
        self.objects = UserObjects(settings, is_copy)
        self.warn = WarnOnce(is_silent=is_copy)
        self.loads = 0
        self.cycles: weakref.WeakSet[Any] = weakref.WeakSet()
        self.last_iterator_id = IteratorId(0, 0)
        self._lock = threading.RLock()  # reentrant, for a signal handler that interrupts its holder
        self._meter = Meter()
        self._sizer = PoolSizer()
        self._streams: Streams = {}
        self._status = LoaderStatus(next_epoch)
        self._loaded: LoadedCheckpoint | None = None  # until a new epoch starts
        self._starter: EpochStarter | None = None  # of the epoch after a load, between `iter()` and `next()`
        self._signature: Signature | None = None  # of the current epoch
        self._passes = Passes()
        self._read_ahead = 0  # batches, by which an adapter may be ahead of what it saves
        self._mark: Bookmark | None = None
        self._bodies = itertools.count(1)
        self._body = 0
        self._has_looped = False  # through `epochs()` or `cycle()`, since it was built or loaded
        self._expects_cycle = False
        self._cycles_iterator_id: IteratorId | None = None
        self._variant = 0  # If not 0, the next pass has other batches than an earlier one with the same number.
        self._is_empty: bool | None = None  # whether the loaded epoch has no batch left; None until `epoch` asks
        self._zip_end: tuple[IteratorId, int] | None = None  # a pass, and its count of fetches as its `zip` ended
        self._follows_look = False  # A look has counted as a pass, since the last load or take-back.
        self._unsaved_passes: set[int] = set()  # A save has described a newer one, though these may go on.
        config = EpochConfig(num_workers=settings.num_workers, object_epochs=self.objects.epochs.read())
        status = EpochStatus(Phase.IDLE, EpochState(config, finished=True))
        self._current = self._make_epoch(status, self._builder(settings, MainRng(settings, self.objects.generators)))
        weakref.finalize(self, self._passes.stop_if_own).atexit = False  # Persistent workers are left.

    # What the user asks:

    @property
    def rng(self) -> MainRng:
        return self._current.rng if self._starter is None else self._starter.builder.rng

    @property
    def is_loaded(self) -> bool:
        return self._current.status.awaits_iterator

    @property
    def is_loaded_between_epochs(self) -> bool:
        return self.is_loaded and self._current.status.state.finished

    @property
    def resumes_in_mid_epoch(self) -> bool:
        return self._is_inside_loaded() and self._current.status.state.batches > 0 and not self._is_passing_over()

    @property
    def epoch(self) -> int:
        epoch, status = self._described()
        return status.next_epoch if self._is_passing_over() else status.epoch(epoch.status)

    @property
    def next_iterators_epoch(self) -> int:
        return self.epoch if self.is_loaded else self._status.next_epoch

    @property
    def iterator_id(self) -> IteratorId:
        """Of the iterator that a save describes."""
        return self._described()[1].newest

    @property
    def current(self) -> Epoch:
        """The pass that a save describes."""
        return self._described()[0]

    @property
    def delivered(self) -> int:
        """As `after_batch` counts them, so also after the epoch's end."""
        return batches_of(self.current.status)

    def shown_epoch(self, settings: Callable[[], Settings]) -> int:
        """For `range(loader.epoch, n)`, which would run one epoch too many if the loaded one then gave way."""
        loaded = self._loaded
        if loaded is None or not loaded.early_exit or not self._is_inside_loaded() or self._is_passing_over():
            return self.epoch
        is_in_question = loaded.samples_left is None and self._status.entry is None and not self._current.status.fetches
        if not (
            is_in_question and loaded.gives_way(self._status, self._current.status, self.objects.epochs.upcoming())
        ):
            return self.epoch
        if self._is_empty is None:
            present = settings()
            can_go_back = present.resume != "state" and bool(
                present.snapshot_every_n_steps or not self.objects.has_state()
            )
            self._is_empty = can_go_back and self._pass_over_if_empty(present, only_tries=True)
        return self._status.next_epoch if self._is_empty else self.epoch

    def progress(self, settings: Settings) -> Progress:
        epoch, status = self._described()
        current = epoch.status
        unstarted = EpochState(EpochConfig(), SamplerState())
        if self._loaded is not None and self._is_passing_over():
            return progress_of(settings, self.epoch, unstarted, self._loaded.skipped_since(current))
        if (shown := self.shown_epoch(lambda: settings)) != self.epoch:
            return progress_of(settings, shown, unstarted, 0)
        if status.is_between_epochs(current):
            return progress_of(settings, self.epoch, unstarted, status.skip_in_next_epoch(current))
        return progress_of(settings, self.epoch, epoch.committed_state(), current.skip)

    def stats(self, settings: Settings) -> Stats:
        self._current.count_transport()
        return self._meter.read(settings.pool_size, setup_of(settings, self.objects.dataset.has_state()))

    def set_epoch(self, epoch: int) -> None:
        self._leave_with_zip()
        self.objects.identity.forget()
        self._follow(self.current)
        current = self._current
        mark = self._mark
        is_later = epoch > current.status.state.config.epoch
        was_empty = current.facts.is_finished and not current.given and current.status.state.config.epoch == epoch
        if was_empty and not current.is_named and mark and mark.loaded:  # A look has used up the loaded empty loop.
            self._return_to_mark(mark, current.settings)
            current = self._current
        if is_later or current.given > 1 or current.status.state.finished:
            self._mark = None
        left = self._loaded and self._loaded.early_exit
        if left and self._is_inside_loaded() and is_later:
            self._leave_loaded(current.settings)
        elif left and is_later and self._is_capped_again():
            self.warn.log(_LEFT_AGAIN)
        self.objects.look_again()
        if is_later or not self._is_inside_loaded():
            self.rng.take_up_seeding(is_new_epoch=True)
        self.rng.name_epoch(self.objects.epochs.set_all, epoch, self.is_loaded)
        self._status = self._status.named(epoch, current.status, self.objects.epochs.upcoming())

    def skip(self, batches: int) -> None:
        with self._lock:
            if batches:
                self._follow(self.current)
            self._current.skip(batches)
            self._status = self._status.skipping(batches, self._current.status)

    def expect_read_ahead(self, batches: int) -> None:
        """An adapter drives the loader. It leaves epochs early on purpose, and counts them itself."""
        self._read_ahead = batches
        self._current.expect_read_ahead(batches)

    def close(self, kills: bool = True) -> None:
        self._stop_epochs()
        await_busy_workers(self.objects.dataset.target, kill=kills)

    # Checkpoints:

    def checkpoint(self, settings: Settings, after_batch: int | None = None) -> Checkpoint:
        with self._lock:
            epoch, status = self._described()
            checkpoint = status.entry or self._capture(settings, epoch, status)
            is_named = status.naming is not None and status.is_between_epochs(epoch.status)
            # With the next epoch named, 0 is the start of that one.
            is_present = after_batch is None or (is_named and not after_batch)
            if not is_present and (past := epoch.history.after(after_batch or 0, epoch.status)):
                for warning in lost_in_the_past(checkpoint.state, epoch.status.state):
                    self.warn(warning)
                checkpoint = in_the_past(checkpoint, past, epoch, settings, self.objects)
            if self._signature is None or checkpoint.state.finished:  # The dataset may grow between epochs.
                self._signature = signature_of(settings)
            return checkpoint._replace(
                signature=self._signature,
                identity=self.objects.identity.saved(),
                shard_orders=self.objects.dataset.adapters.read_orders(),
            )

    def checkpoint_to_save(self, settings: Settings, after_batch: int | None = None) -> Checkpoint:
        """The same, but it raises or warns if something is missing from it."""
        checkpoint = self.checkpoint(settings, after_batch)
        epoch, status = self._described()
        if not checkpoint.state.finished and (role := epoch.spoilt_role()):
            raise StateError(_SPOILT.format(role))
        self.warn.at_save()
        self._note_doubts(epoch, checkpoint)
        for warning in foreseen_failures(checkpoint, settings, self.objects):
            self.warn(warning)
        if status.skip_beyond(epoch.status):
            self.warn(_SKIP_NOT_SAVED)
        require_snapshots(checkpoint.state)
        return checkpoint

    def _note_doubts(self, epoch: Epoch, checkpoint: Checkpoint) -> None:
        """Whether `epoch` is the training loop's. Where only later calls can tell, it is logged and not warned of."""
        if following.is_in_doubt(self._passes.last_to_step(self._current), epoch.facts, self._body):
            self.warn(_IN_DOUBT)
        is_left = checkpoint.early_exit is not None and not checkpoint.early_exit.is_over
        self._unsaved_passes = self._passes.rivals(epoch, self._status.newest.generation) if is_left else set()
        if self._follows_look and epoch is self._current and not self._unsaved_passes:
            self.warn.log(_LOOK_COUNTED)
        is_capped = is_left and epoch.outlasted_at == epoch.status.fetches and not epoch.is_named
        if is_capped and samples_left(epoch.settings, checkpoint.state) != 0:
            self.warn.log(_LEFT_WITH_ANOTHER)

    def bind(self, settings: Settings) -> None:
        """Take up samplers and generators that were swapped in after construction."""
        self.objects.bind(settings)
        self.rng.bind(settings)

    def load(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        skip_finished_epoch: bool = False,
        knows_its_epoch: bool = True,
        origin: object = None,
    ) -> None:
        """`checkpoint` has been validated for this loader. `origin` is the user's dict that it was read from."""
        is_unused = self._current.status.state.is_before_first_epoch
        chosen = self.objects.epochs.changed_by_user() if is_unused else {}
        rng = self.rng.fork()
        loaded = LoadedCheckpoint.of(checkpoint, settings, knows_its_epoch)
        loaded = loaded._replace(awaits_check=origin is not None and not loaded.is_used_up)
        epoch = self._make_loaded_epoch(checkpoint, settings, rng)
        entry_before = self._status.entry
        verifies_now = origin is not None and not is_restored_late(checkpoint.state, epoch.builder)
        try:
            if entry_before is None:
                self._serve_entry(settings)
            self.warn.forget()
            self._restore(settings, checkpoint, chosen, verifies_now)
            was_running = any(epoch.is_running for epoch in self._passes)
            self._stop_epochs()
            if was_running:  # A suspended `__iter__` that was dropped just now may have rewound its dataset.
                self._restore(settings, checkpoint, chosen)
            if origin is not None and loaded.is_used_up:
                check_between_epochs(checkpoint, self._builder(settings))
            rng.load(checkpoint.rng, origin)
            self.objects.identity.take_up(checkpoint.identity)
            self.objects.poll()
            status = self._status.loaded(checkpoint, is_unused)
            self._passes.overtake_all_but(epoch)
            self._unsaved_passes = set()
        except BaseException:
            self._status = self._status.serving(entry_before)
            raise
        # No call lies among these stores, so no Ctrl-C can part them.
        self._loaded = loaded
        self._starter = self._signature = self._mark = self._is_empty = None
        self._has_looped = False
        self._variant, self._follows_look = 0, False
        self._current = epoch
        self._status = status
        self.loads += 1
        if skip_finished_epoch and loaded.may_be_used_up:
            self._pass_over_if_empty(settings)

    def _restore(
        self, settings: Settings, checkpoint: Checkpoint, chosen: dict[str, int], verifies: bool = False
    ) -> None:
        restore_objects(checkpoint, chosen, self._builder(settings), verifies)

    def _restore_what_ran(self, settings: Settings, checkpoint: Checkpoint, chosen: dict[str, int]) -> None:
        """No pass changes the dataset that workers are copies of."""
        state = checkpoint.state._replace(config=checkpoint.state.config._replace(main_dataset_state=None))
        self._restore(settings, checkpoint._replace(state=state), chosen)

    def legacy(self, settings: Settings) -> CopiedState:
        if not self.is_loaded:
            return CopiedState(LoaderStatus(self._status.next_epoch))
        return CopiedState(self._status.serving(None), self._loaded, self.checkpoint(settings))

    def inherit(self, settings: Settings, legacy: CopiedState) -> None:
        if legacy.checkpoint is not None:
            self.load(settings, legacy.checkpoint)
        self._loaded = legacy.loaded
        self._status = legacy.status

    # What `peek()` needs:

    def running_epoch(self) -> Epoch | None:
        """The pass that a loop may go on with, if it is between two batches."""
        epoch, status = self._described()
        is_open = not (epoch.is_dropped or epoch.is_over or status.is_between_epochs(epoch.status))
        is_live = self.accepts(epoch.iterator_id) and not epoch.status.awaits_iterator
        return epoch if is_open and is_live else None

    @property
    def is_in_own_loop(self) -> bool:
        """The next epoch will be named by `epochs()` or `cycle()`."""
        return bool(self._body or self.cycles)

    @property
    def begins_unnamed_epoch(self) -> bool:
        return self._status.naming is None and (self._current.status.state.finished or self._is_passing_over())

    def copy_next_place(
        self, settings: Settings, twin: Controller, twins_settings: Settings, after: int | None
    ) -> None:
        """Bring another loader to the place of this one's next batch."""
        epoch, status = self._described()
        checkpoint = self.checkpoint(settings, after)
        rng = epoch.rng
        goes_on = self.is_loaded or self.running_epoch() is not None
        opening = Opening.NEXT if goes_on else following.opening(epoch.facts, self._scope())
        if opening is Opening.AGAIN and self._mark is not None:
            checkpoint = self._mark.checkpoint._replace(signature=checkpoint.signature)
            rng = self._mark.rng
        elif not goes_on:
            left = None if checkpoint.state.finished else left_at(epoch, epoch.status.state, True, self.objects)
            if opening in (Opening.SAME_NUMBER, Opening.ANOTHER_TRY):
                status = status.renumbered(epoch.status)
            skip = status.skip_at_start(epoch.status)
            checkpoint = checkpoint._replace(next_epoch=status.next_epoch, early_exit=left, skip=0 if left else skip)
        elif self.is_loaded and self._is_passing_over() and checkpoint.early_exit:
            checkpoint = checkpoint._replace(early_exit=checkpoint.early_exit._replace(is_over=True))
        twin.rng.private.is_trial = True
        if twin.objects.sampler.attributes is not None and self.objects.sampler.attributes is not None:
            twin.objects.sampler.attributes.imitate(self.objects.sampler.attributes)
        twin.load(twins_settings, checkpoint)
        if twin.rng.data is not None and rng.data is not None and after is None:
            twin.rng.data.imitate(rng.data)
        if checkpoint.early_exit and not goes_on:
            twin.skip(status.skip_at_start(epoch.status))
        twin._variant = epoch.status.state.config.variant + 1 if opening is Opening.ANOTHER_TRY else 0

    # The loader's own loops:

    def begin_loop(self, settings: Settings, before_cycle: IteratorId | None = None) -> None:
        """What `epochs()` and `cycle()` do first. At their first use, no pass since the mark counts.

        A cycle does go on after a whole pass that was opened before the cycle was made.
        """
        self._follow(self.current)
        self._zip_end = self._zip_end if self._has_looped else None
        followed = self._current.facts
        counts = before_cycle is not None and followed.is_finished and followed.number <= before_cycle.number
        is_first_use = not (self._has_looped or counts)
        is_free_look = following.opening(followed, self._scope()._replace(is_driven=False)) is Opening.AGAIN
        if self._mark is not None and not self.is_loaded and (is_first_use or is_free_look):
            self._return_to_mark(self._mark, settings)
            self._follows_look = False
        self._mark = None
        self._has_looped = True

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        """Around one body of `epochs()`. If that ends, so has its epoch."""
        body = self._body = next(self._bodies)
        loads = self.loads
        self._mark = None
        try:
            yield
            self._follow(self.current)
            self._current.is_over |= self._current.body == body
            if self.loads == loads:
                self._leave_unread()
        finally:
            if self._body == body:  # An abandoned `epochs()` may be finalised during a later one.
                self._body = 0
            self._has_looped = True
        self._mark = None

    def expect_cycle(self) -> IteratorId:
        """The next iterator is a cycle's own. Returns the ticket that it will have."""
        self._expects_cycle = True
        return self._next_iterator_id()

    # Iterators:

    def accepts(self, iterator_id: IteratorId) -> bool:
        return self._status.accepts(iterator_id)

    def open(self, settings: Settings) -> tuple[IteratorId, Epoch | None]:
        """What `iter()` does. After a load it gives no epoch yet, because some trainers call `set_epoch` only later."""
        started = perf_counter()
        self._leave_with_zip()
        self.objects.identity.forget()
        if self._body:
            self._follow(self.current)
        scope = self._scope()
        opening = following.opening(self._current.facts, scope)
        iterator_id = self.last_iterator_id = self._next_iterator_id()
        epoch: Epoch | None = None
        if opening is Opening.ASIDE:
            epoch = self._start_aside(settings, iterator_id)
        else:
            self._prepare(opening, scope, settings)
            self._status = self._status.following(iterator_id)
            if self.is_loaded:
                self._mark = self._mark or self._mark_here(self._capture(settings), self.rng, settings)
                self._ready_loaded_epoch(settings)
            else:
                is_first_again = opening is Opening.SAME_NUMBER and scope.is_first and not self._body
                epoch = self._start_epoch(settings, is_first_again)
        self._meter.count_opening(perf_counter() - started)
        return iterator_id, epoch

    def claim(self, iterator_id: IteratorId, settings: Settings, opened: Epoch | None) -> Epoch:
        """What an iterator's first `next()` does. If a Ctrl-C cuts it short, it can be called again."""
        if opened is not None:
            if opened is self._current:
                self._status = self._status.at_first_fetch(opened.status)
            return opened
        if iterator_id != self._status.newest:
            self.warn(_NOT_THE_NEWEST)
            return self._start_aside(settings, iterator_id)
        if not self.is_loaded:
            return self._current
        self._return_to_entry(settings)
        assert self._loaded is not None
        if self._loaded.early_exit and self._is_passing_over():
            self._leave_loaded(settings)
        if self._current.status.state.finished:
            return self._start_epoch(settings)
        self._status = self._status.at_first_fetch(self._current.status)
        gives_way = self._loaded.gives_way(self._status, self._current.status, self.objects.epochs.upcoming())
        if_kept = IfEmpty.QUIET if self.warn.is_silent or iterator_id == self._cycles_iterator_id else IfEmpty.EXPLAIN
        self._current = self._resume_epoch(settings, IfEmpty.GIVE_WAY if gives_way else if_kept)
        return self._current

    def step_of_other(self, epoch: Epoch) -> Iterator[Any]:
        """The next batch, if any, of a pass that the state does not follow."""
        followed = self._current
        may_take_back = following.may_take_back(epoch.facts, followed.facts)
        if may_take_back and self._passes.last_to_step(followed).number == epoch.number:
            self._follow(epoch)
            return epoch
        if epoch.status.state.finished:
            return epoch
        self._passes.note_step(epoch, followed)
        if not (epoch.status.fetches or epoch.is_aside or epoch.rng.data is None):
            epoch.rng.data.part_from_fork()
        with self._turn_of(epoch):
            batches = list(itertools.islice(epoch, 1))
        if may_take_back and not batches:
            self._follow(epoch)
        return iter(batches)

    def drop(self, epoch: Epoch) -> None:
        """Its iterator is gone. A loop that a save would describe keeps the state, though it is left with `break`."""
        if not epoch.is_followed and epoch is self.current:
            self._follow(epoch)
        epoch.drop()

    def note_zip_end(self, iterator_id: IteratorId, is_over: bool) -> None:
        """The `zip` that reads this iterator has met the end of another. It `is_over` if nothing else can read it."""
        self._current.is_over |= is_over and iterator_id == self._status.newest
        self._zip_end = iterator_id, self._current.status.fetches

    def end(self, epoch: Epoch) -> None:
        """An iterator has met the end of `epoch`."""
        if epoch is self._current and epoch.status.phase is Phase.IDLE:
            self._wind_up(epoch)

    # Which pass is followed:

    def _next_iterator_id(self) -> IteratorId:
        return IteratorId(self._status.newest.generation, self.last_iterator_id.number + 1)

    def _scope(self) -> Scope:
        current = self._current
        config = current.status.state.config
        mark = self._mark
        is_cycles = current.iterator_id == self._cycles_iterator_id and self.accepts(current.iterator_id)
        is_later = self._status.names_later_epoch(current.status) or (
            not self._body and self.objects.epochs.are_later_than(config.object_epochs, config.epoch)
        )
        return Scope(
            body=self._body,
            is_under_cycle=is_cycles and bool(self.cycles) and not (self._expects_cycle or self._body),
            is_driven=bool(self._read_ahead) or self._expects_cycle,
            names_later_epoch=is_later,
            has_free_look=mark is not None and mark.free_looks > 0,
            is_first=mark is not None and mark.is_first,
        )

    def _prepare(self, opening: Opening, scope: Scope, settings: Settings) -> None:
        """Before a new iterator takes the state."""
        current = self._current
        mark = self._mark
        is_look = current.facts.may_be_a_look and not (scope.is_driven or scope.names_later_epoch)
        self._follows_look |= is_look and not (opening is Opening.AGAIN or scope.is_first)
        if self._expects_cycle:
            self._cycles_iterator_id = self.last_iterator_id
            self._expects_cycle = False
        if opening is Opening.AGAIN:
            assert mark is not None
            self._return_to_mark(mark, settings)
            self._mark = mark._replace(free_looks=mark.free_looks - 1)
            return
        if mark is not None and (current.given or current.status.state.finished) and not self.is_loaded:
            self._mark = mark._replace(free_looks=0, is_first=False)
        if opening is not Opening.NEXT:
            self._status = self._status.renumbered(current.status)
            self._variant = current.status.state.config.variant + (opening is Opening.ANOTHER_TRY)
        elif current.has_taken_back and current.is_open and not (self._status.naming or scope.names_later_epoch):
            # This is a pass inside a loop. Vary it by the loop's position, or every such pass would be the same.
            self._variant = current.status.state.batches

    def _described(self) -> tuple[Epoch, LoaderStatus]:
        current = self._current
        status = self._status
        if not current.is_dropped or status.entry is not None or current.status.awaits_iterator:
            return current, status
        epoch = self._passes.described(current, status.newest.generation)
        return epoch, status if epoch is current else status.taken_back(epoch.status, epoch.iterator_id)

    def _follow(self, epoch: Epoch) -> None:
        """An older pass takes the state back."""
        if epoch is self._current:
            return
        with self._lock:
            newer = self._current
            self._passes.step_aside(newer)
            self._passes.forget_steps()
            epoch.take_back()
            self.objects.epochs.put_own_sampler_at(epoch.status.state.config.object_epochs)
            status = self._status.taken_back(epoch.status, epoch.iterator_id)
            self._loaded = self._starter = self._signature = self._mark = None
            self._follows_look = False
            self._current = epoch
            self._status = status
        if epoch.number in self._unsaved_passes:
            self.warn.log(_WRONG_PASS)
        if newer.is_dropped:
            newer.stop()

    @contextlib.contextmanager
    def _turn_of(self, epoch: Epoch) -> Iterator[None]:
        """Lets a pass that is not followed run, with its own states in the generators that the user's objects hold."""
        followed = self._current
        followed.note_positions()
        self.rng.park()
        try:
            epoch.rng.unpark()
            yield
        finally:
            epoch.rng.park()
            self.rng.unpark()
            followed.compare_positions()

    def _start_aside(self, settings: Settings, iterator_id: IteratorId) -> Epoch:
        followed = self._current
        state = followed.status.state
        variant = self._passes.variant_of_aside(followed)
        settings = settings._replace(persistent_workers=False)
        builder = self._builder(settings, followed.rng.fork(), follows_an_epoch=True)
        epoch = self._make_epoch(EpochStatus(Phase.IDLE, state), builder, iterator_id=iterator_id)
        with self._turn_of(epoch):
            builder.rng.set_apart(variant)
            builder.rng.take_up_seeding(is_new_epoch=False)
            starter = EpochStarter(builder, RngState(), variant)
            epoch.begin_aside(starter.start_aside(state.config))
        return epoch

    # A pass that is left by a `zip`, or by the end of its body:

    def _is_left_by_zip(self) -> bool:
        """It has not been asked for a batch since, as it would be under `strict=True`."""
        return self._zip_end == (self._status.newest, self._current.status.fetches)

    def _leave_with_zip(self) -> None:
        """A pass that `zip` has left was the training loop and no look, so the next epoch follows it."""
        if self._is_left_by_zip():
            self._zip_end = None
            self._mark = self._mark and self._mark._replace(free_looks=0)
            self._leave_unread()

    def _left_of_loaded(self, is_left_now: bool) -> EarlyExit | None:
        """How the loaded epoch was left: in the saved run, or in this one before it gave a batch."""
        left = self._loaded and self._loaded.early_exit
        if left is None and is_left_now and self._is_inside_loaded():
            return left_at(self._current, with_last_step(self._current.status.state), True, self.objects)
        return left

    def _leave_unread(self) -> None:
        """If the loaded epoch has given no batch, it now counts as one that the saved run had left."""
        loaded, left = self._loaded, self._left_of_loaded(is_left_now=True)
        if loaded is not None and left is not loaded.early_exit and left is not None:
            self._loaded = loaded._replace(checkpoint=loaded.checkpoint._replace(early_exit=left))
            dataset = self.objects.dataset
            has_position = self._current.settings.is_stream and dataset.has_own_state() and not dataset.starts_afresh()
            tail = left.dataset and left.dataset.previous_epoch_tail
            is_unplayed = left.dataset is not None and not (tail and tail.steps_to_replay)
            if (left.sampler and self.objects.sampler.has_state()) or (is_unplayed and has_position):
                self.warn(_NEVER_READ)

    # The mark:

    def _mark_here(self, checkpoint: Checkpoint, rng: MainRng, settings: Settings) -> Bookmark:
        current = self._current
        state = checkpoint.state
        is_first = state.is_before_first_epoch and not self.is_loaded
        free_looks = int(self.is_loaded or self._body > 0)
        if not self.is_loaded:
            left = None if state.finished else left_at(current, current.status.state, True, self.objects)
            checkpoint = checkpoint._replace(early_exit=left, skip=self._status.skip_at_start(current.status))
        elif self._body and state.batches > 1 and not state.finished:
            free_looks += state.config.variant  # The saved run had looked that often before its loop.
        rng = rng.fork()
        rng.park()
        loaded = self._loaded if self.is_loaded else None
        return Bookmark(checkpoint, rng, rng.programs_moment(), self._status, loaded, free_looks, is_first)

    def _return_to_mark(self, mark: Bookmark, settings: Settings) -> None:
        """The passes since then do not count. What the program has asked for or changed since still holds."""
        look = self._current
        status = self._status
        checkpoint = mark.checkpoint
        skip = look.status.skip if look.status.fetches else 0
        chosen = self.objects.epochs.changed_by_user()
        left = look.as_left
        now = look.read_shared()
        self._serve_entry(settings)
        self._passes.step_aside(look)
        if not look.is_open:
            look.stop()
        rng = mark.rng.fork()
        if left is not None and left.snapshots == now.snapshots and (mark.loaded or not look.status.state.finished):
            self._restore_what_ran(settings, checkpoint, chosen)
        else:  # The objects stay as they are, as under torch.
            self.objects.epochs.write(checkpoint.object_epochs | chosen)
            if checkpoint.early_exit and not mark.loaded:
                checkpoint = checkpoint._replace(early_exit=EarlyExit(is_over=True))
        held = mark.rng.parked or {}
        if mark.loaded and checkpoint.state.batches and settings.seed is None and (made := now.held.keys() - held):
            self.warn(_MADE_BY_LOOK.format(min(made).partition(":")[0]))
        rng.write({name: held[name] for name in held if left is None or left.held.get(name) == now.held.get(name)})
        rng.return_programs_to(mark.program)
        loaded = mark.loaded or LoadedCheckpoint.of(checkpoint._replace(skip=0), settings, knows_its_epoch=True)
        epoch = self._make_loaded_epoch(checkpoint, settings, rng)
        naming = mark.status.naming and (mark.status.naming if mark.loaded else PendingSetEpoch(0, 0))
        self._loaded = loaded
        self._starter = self._signature = None
        self._current = epoch
        self._status = mark.status._replace(naming=naming, entry=None, newest=status.newest, late_skip=0)
        if status.naming is not None:
            self.set_epoch(status.next_epoch)
        self.skip(skip)

    # A new epoch:

    def _begin_start(self, settings: Settings, is_first_again: bool = False) -> EpochStarter:
        """Starting changes the objects. Until it is done, a save gives the checkpoint from before."""
        starter = self._starter
        entry = self._serve_entry(settings)
        self._starter = None
        if starter is not None:
            return starter
        previous = self._current
        if previous.is_open:  # It may go on. Fork first, so that new seeding reaches only the new epoch.
            rng = previous.rng.fork()
            rng.take_up_seeding(is_new_epoch=True)
        else:
            previous.rng.take_up_seeding(is_new_epoch=True)
            rng = previous.rng.fork()
        if is_first_again and rng.data is not None:
            rng.data.take_over_again()
        self._mark = self._mark or self._mark_here(entry, rng, settings)
        self._passes.step_aside(previous)
        if self._variant and previous.has_taken_back:
            rng.set_apart(self._variant)
        is_first = previous.status.state.is_before_first_epoch
        rng.begin_epoch(is_first or is_first_again, is_nested=previous.is_open)
        return EpochStarter(self._builder(settings, rng, not is_first), entry.rng, self._variant)

    def _draw_ahead(self, settings: Settings) -> None:
        starter = self._begin_start(settings)
        starter.draw_ahead(self._current.status.state)
        self._starter = starter
        self._status = self._status.serving(None)

    def _start_epoch(self, settings: Settings, is_first_again: bool = False) -> Epoch:
        previous = self._current
        try:
            starter = self._begin_start(settings, is_first_again)
            number = self._status.next_epoch
            skip = self._status.skip_at_start(previous.status)
            if dropped := previous.status.skip - skip:
                logger.warning(_SKIP_DROPPED, dropped, previous.status.state.config.epoch)
            last, workers = previous.hand_over()
            is_named = self._status.naming is not None
            is_for_good = is_named or self.objects.epochs.are_later_than(last.config.object_epochs, -1)
            scheduler = starter.start_epoch(number, is_named, last, workers, skip)
            epoch = self._make_epoch(EpochStatus(Phase.READY, scheduler.state(), skip), starter.builder, scheduler)
            epoch.is_named = is_for_good
            status = self._status.started(number)
        except BaseException:
            previous.stay_followed()
            self._status = self._status.start_failed(previous.status)
            if self._status.entry is not None:
                self.objects.epochs.note()
            raise
        self._current = epoch
        self._status = status
        self._loaded = self._signature = None
        self._variant = 0
        return epoch

    # A loaded epoch:

    def _ready_loaded_epoch(self, settings: Settings) -> None:
        self._return_to_entry(settings)
        if self._loaded is not None and self._is_passing_over():
            if self._loaded.early_exit:
                self._leave_loaded(settings)
            else:
                self._pass_over_if_empty(settings)
        if self._current.status.state.finished and self._starter is None:
            self._draw_ahead(settings)

    def _resume_epoch(self, settings: Settings, if_empty: IfEmpty) -> Epoch:
        self._current.stop()  # An earlier try may have been cut short.
        self.rng.resume_epoch()
        epoch = self._make_epoch(self._current.status, self._builder(settings), if_empty=if_empty)
        if self._loaded is not None and self._loaded.awaits_check:
            epoch.to_check = self._loaded.checkpoint
        # If an earlier iterator over this epoch is still open, it could never take the state back from a named one.
        is_named = self._status.naming is not None or self._status.names_loaded
        epoch.is_named = is_named and not self._passes.has_open_one()
        return epoch

    def _leave_loaded(self, settings: Settings) -> None:
        """The saved run had left this epoch, and the program goes on to the next."""
        loaded = self._loaded
        assert loaded is not None and loaded.early_exit is not None
        skip = loaded.skipped_since(self._current.status)
        epochs = self.objects.epochs.upcoming()
        self._serve_entry(settings)
        if loaded.awaits_check:
            check_between_epochs(loaded.checkpoint, self._builder(settings))
        with self.rng.kept():
            state = loaded.checkpoint.state
            if state.config.persistent and state.config.num_workers:
                state = self._builder(settings).finish_prefetched(state)
            state = after_break(state, loaded.early_exit)
            checkpoint = loaded.checkpoint._replace(state=state, object_epochs=epochs, skip=skip, early_exit=None)
            if (
                loaded.early_exit.dataset
                or loaded.early_exit.sampler
                or any(worker.first_uses for worker in state.workers)
            ):
                self._restore_what_ran(settings, checkpoint, {})
            self.objects.epochs.lift()
        self._current = self._make_loaded_epoch(checkpoint, settings, self.rng)
        self._status = self._status.serving(None)

    def _pass_over_if_empty(self, settings: Settings, only_tries: bool = False) -> bool:
        """Only asking for a batch can tell whether a stream has one left."""
        self._serve_entry(settings)
        moment = self.rng.programs_moment()
        trial = self._resume_epoch(settings, IfEmpty.GIVE_WAY)
        try:
            with contextlib.suppress(Exception):  # The epoch itself will raise it again.
                next(trial)
            if trial.gave_way and not only_tries:
                self._current = trial
                self._wind_up(trial)
                self._status = self._status.serving(None)
        finally:
            self.rng.return_programs_to(moment)
            self._return_to_entry(settings)
        return trial.gave_way

    def _wind_up(self, epoch: Epoch) -> None:
        self.objects.identity.forget()
        self.objects.epochs.lift()
        self.objects.epochs.note()
        if not epoch.gave_way:
            return
        loaded = self._loaded
        assert loaded is not None
        # A skip that found nothing to pass over was meant for the epoch that was named.
        has_skipped = epoch.status.state.batches > epoch.first_status.state.batches
        if loaded.early_exit and not has_skipped:  # The saved run never asked for the end, and so never ran its code.
            epoch.stop()
            epoch.rng.undo_resume()
            self._current = self._make_epoch(epoch.first_status, epoch.builder)
            self._leave_loaded(epoch.settings)
            return
        epoch.rng.pass_over_epoch()
        epoch.pass_over(0 if has_skipped else loaded.skipped_since(epoch.first_status))

    def _return_to_entry(self, settings: Settings) -> None:
        """Undo a trial, or a start that was cut short, so that the loaded state leads where it did before."""
        entry = self._status.entry
        if entry is None:
            return
        for epoch in self._passes:
            if epoch.is_followed:
                epoch.stop()
        self._starter = None
        self.rng.undo_resume()
        self.objects.epochs.lift()
        if entry.state.finished:
            self._restore(settings, entry, self.objects.epochs.changed_by_user())
            self.rng.private.load(entry.rng.generators)
            self.rng.write(entry.rng.generators)
        self._status = self._status.serving(None)

    def _is_inside_loaded(self) -> bool:
        return self.is_loaded and not self._current.status.state.finished

    def _is_capped_again(self) -> bool:
        """The resumed pass was left after one batch, or after as many as the saved run had taken."""
        current = self._current
        return not current.status.state.finished and current.given in (1, current.first_status.state.batches or 1)

    def _is_passing_over(self) -> bool:
        if self._loaded is None:
            return False
        return self._loaded.is_passed_over(self._status, self._current.status, self.objects.epochs.upcoming())

    # Parts:

    def _serve_entry(self, settings: Settings) -> Checkpoint:
        """Under the lock, or another thread could begin to read the objects just before they change."""
        with self._lock:
            entry = self._capture(settings)
            self._status = self._status.serving(entry)
        return entry

    def _capture(
        self, settings: Settings, epoch: Epoch | None = None, loader: LoaderStatus | None = None
    ) -> Checkpoint:
        """Of the followed pass by default. It is not signed yet."""
        with self._lock:
            epoch = epoch or self._current
            loader = loader or self._status
            status = epoch.status
            if status.state.is_before_first_epoch:
                self.bind(settings)
            elif status.rng_before is None:
                self.objects.poll()
            rng = self._rng_to_save(epoch, status, loader)
            loaded = self._left_of_loaded(self._is_left_by_zip())
            with epoch.rng.showing(rng.generators, self.objects.has_state()):
                state = epoch.present_state(status)
                left = None if self._read_ahead else left_to_save(epoch, state, loader, loaded, self.objects)
                state = state_to_save(state, status.objects_are_current, settings, self.objects)
            epochs = self.objects.epochs.upcoming()
            if epoch is not self._current:
                epochs |= self.objects.epochs.own_samplers_in(state.config.object_epochs)
            skip = status.skip - loader.skip_beyond(status)
            return Checkpoint(Signature(), state, loader.next_epoch, skip, epochs, rng, left)

    def _rng_to_save(self, epoch: Epoch, status: EpochStatus, loader: LoaderStatus) -> RngState:
        if self._starter is not None:
            return self._starter.rng_at_entry
        is_waiting = status.phase is Phase.LOADED and not (status.state.finished or status.fetches)
        if is_waiting and not self._is_passing_over():
            return epoch.rng.saved_for_resume()
        return status.rng_before or epoch.rng.saved(is_new_epoch=loader.is_between_epochs(status))

    def _stop_epochs(self) -> None:
        self._status = self._status.closed()
        self._passes.stop()

    def _builder(self, settings: Settings, rng: MainRng | None = None, follows_an_epoch: bool = False) -> EpochBuilder:
        """Without `rng`, it draws from a fork of the followed pass's generators."""
        parts = self.objects, rng or self.rng.fork(), self._meter, self.warn, self._streams
        return EpochBuilder(settings, *parts, follows_an_epoch, self._sizer)

    def _make_loaded_epoch(self, checkpoint: Checkpoint, settings: Settings, rng: MainRng) -> Epoch:
        epoch = self._make_epoch(
            EpochStatus(Phase.LOADED, checkpoint.state, checkpoint.skip), self._builder(settings, rng)
        )
        epoch.body = 0
        epoch.number = self.last_iterator_id.number + 1  # that of the iterator which will take it up
        return epoch

    def _make_epoch(
        self,
        status: EpochStatus,
        builder: EpochBuilder,
        scheduler: Scheduler | None = None,
        if_empty: IfEmpty = IfEmpty.EXPLAIN,
        iterator_id: IteratorId | None = None,
    ) -> Epoch:
        epoch = Epoch(status, builder, self._lock, scheduler, if_empty)
        epoch.iterator_id = iterator_id or self._status.newest
        epoch.number = epoch.iterator_id.number
        epoch.body = self._body
        epoch.may_be_undone = self._mark is not None and (self._mark.free_looks > 0 or not self._has_looped)
        if self._read_ahead:
            epoch.expect_read_ahead(self._read_ahead)
        self._passes.add(epoch)
        return epoch
