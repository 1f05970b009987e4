"""Decides which of a script's iterators is its training loop, and starts, resumes or undoes epochs to suit.

A training script may iterate its loader for more than training:

    print(next(iter(loader)))            # a *look*: an iterator that is left after one batch
    for epoch in loader.epochs(3):       # Each run of this loop's body is one epoch, whatever it iterates.
        for batch in loader:             # the training loop, whose position `state_dict()` saves
            ...
        accuracy(model, loader)          # a pass *aside*, which changes neither the state nor a later epoch

Each `iter(loader)` begins a *pass*. The rules in `following.py` decide which epoch a new pass reads; this file keeps
the facts that they need, such as which iteration of `epochs()` is running. A pass is known to be a look only when the
next one begins. So the controller keeps a `Bookmark`, a checkpoint from before the pass, and loads it to undo a look.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from ...checkpoint.records import Checkpoint
from ...errors import StateError
from ..rng.collector import may_hold_a_lock
from ..rng.main import MainRng
from ..settings import Settings
from . import bookmarks, following, resuming, starting
from .bookmarks import Bookmark
from .epoch import Epoch, LoopRole
from .following import Opening, Scope
from .lifecycle import IteratorId
from .loaded import LoadedCheckpoint
from .manager import EpochManager
from .progress import samples_left
from .saving import foreseen_failures, require_snapshots
from .signature import signature_of
from .starter import EpochStarter

_NOT_THE_NEWEST = (
    "This iterator does not resume: after a load only the newest one does, and the state follows that one. "
    "This one starts its epoch from the beginning."
)
_SKIP_NOT_SAVED = (
    "The state does not hold the skip() that was asked for the next epoch, because it describes the one that was "
    "left unfinished. Call skip() again after loading it, or save once the next epoch has begun."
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
_LEFT_AGAIN = (
    "The loaded state was saved after a break, which is taken for a preemption, so its epoch went on. If that break "
    "was a cap, this resume is not exact. Cap with islice(loader, cap - loader.progress.batches)."
)
_POSITION_MOVED = (
    "no checkpoint can be taken in this epoch: another iterator has read the {0} meanwhile, and a {0} whose "
    "state_dict() is its own has one position for both. Give the other pass a loader and a {0} of its own"
)


class Controller:
    """Handles the loader's calls that can change which iterator's position `state_dict()` saves.

    The loader sends its other calls straight to `manager`.
    """

    def __init__(self, settings: Settings, next_epoch: int = 0, is_copy: bool = False) -> None:
        self.manager = EpochManager(settings, next_epoch, is_copy)
        self.collected: list[Epoch] = []  # epochs whose iterator was garbage-collected, awaiting `drop_collected`

        # A checkpoint to go back to, in order to undo a `next(iter(loader))`. It is taken at the first `iter(loader)`
        # after the loader is built, loaded or set to a later epoch.
        self.bookmark: Bookmark | None = None
        self._free_looks = 0  # how many more `next(iter(loader))` calls are undone by going back to the bookmark
        self._is_first_pass = False  # True if the loader has had only one iterator, and `bookmark` is from before it.

        # `epochs()` and `cycle()`:
        self._body_numbers = itertools.count(1)
        self._body = 0  # which iteration of a `for ... in loader.epochs(n)` loop is running, from 1, or 0 if none
        self._has_looped = False  # `epochs()` or `cycle()` has been used since the loader was built or loaded.
        self._cycles: weakref.WeakSet[Any] = weakref.WeakSet()  # the `cycle()` objects that the script still holds
        self._expects_cycle = False  # `loader.cycle()` is about to call `iter(loader)`.
        self._cycles_iterator_id: IteratorId | None = None  # the last iterator that `cycle()` opened

        # For log lines about saves that may have described the wrong iterator:
        self._has_counted_look = False  # A `next(iter(loader))` has counted as an epoch, and not been undone.
        # If the last `state_dict()` saved an iterator that was left early, as by `break`: the numbers of the older
        # iterators that were still open. If one proves to be the training loop, that save was wrong.
        self._unsaved_passes: set[int] = set()

    @property
    def is_in_own_loop(self) -> bool:
        """Whether `epochs()` or `cycle()` is running, and so will call `set_epoch` for the next epoch."""
        return bool(self._body or self._cycles)

    def next_opening(self) -> Opening:
        """Return what `iter(loader)` would do now, such as begin the next epoch or repeat the last. Nothing changes."""
        return following.opening(self.manager.described_epoch.facts, self._scope())

    def loaded_for_next_iterator(self) -> LoadedCheckpoint | None:
        """Return the loaded checkpoint that `iter(loader)` goes on from, also if it first has to undo a look."""
        if self.manager.is_loaded:
            return self.manager.loaded
        is_look = self._free_looks > 0 and self.manager.current.facts.may_be_a_look
        return self.bookmark.loaded if self.bookmark and is_look else None

    # What the training script asks for:

    def set_epoch(self, epoch: int) -> None:
        manager = self.manager
        self._leave_with_zip()
        manager.objects.identity.forget()
        self._follow(manager.described_epoch)
        current = manager.current
        bookmark = self.bookmark
        is_later = epoch > current.status.state.config.epoch
        was_empty = current.facts.is_finished and not current.given and current.status.state.config.epoch == epoch
        if was_empty and not current.is_named and bookmark and bookmark.loaded and bookmark.is_inside(epoch):
            # The loaded state was saved just after this epoch's last batch, and an earlier iterator, such as a
            # `next(iter(loader))`, has already run to the epoch's end. Go back to the loaded state. Otherwise the
            # training loop, which should get no batch in this epoch, would get a whole epoch's.
            self._return_to(bookmark, current.settings)
            current = manager.current
        if is_later or current.given > 1 or current.status.state.finished:
            self.bookmark = None
        elif current.is_dropped and not self._body and self.next_opening() is Opening.AGAIN:
            # The last iterator gave one batch and was dropped, as in `next(iter(loader))`. Undo it now. If the next
            # `iter(loader)` undid it, that would have to repeat this `set_epoch`, which might shuffle the data twice.
            self._undo_look(current.settings)
        if is_later and self._looks_capped_again():
            manager.warn.log(_LEFT_AGAIN)
        resuming.set_epoch(manager, epoch)

    def skip(self, batches: int) -> None:
        if batches:
            self._follow(self.manager.described_epoch)
        self.manager.skip(batches)

    def load(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        skip_finished_epoch: bool = False,
        knows_its_epoch: bool = True,
        state_dict: object = None,
    ) -> None:
        """Load a validated checkpoint with `resuming.load`, and forget how the script iterated before the load."""
        manager = self.manager
        load_count = manager.load_count
        try:
            resuming.load(manager, settings, checkpoint, knows_its_epoch, state_dict)
        finally:
            if manager.load_count != load_count:  # The load has taken effect, even if Ctrl-C came as it returned.
                self.bookmark = None
                self._has_looped = self._has_counted_look = False
                self._unsaved_passes = set()
        if skip_finished_epoch and manager.loaded is not None and manager.loaded.may_be_used_up:
            resuming.pass_over_if_empty(manager, settings, self._role())

    def cancel_load(self, settings: Settings) -> None:
        """Go back to the state from before the last load, which no iterator has used. A later `set_epoch` stays."""
        manager = self.manager
        replaced = manager.loaded and manager.loaded.replaced
        if replaced is None:
            raise StateError(
                "this load cannot be cancelled, because the loader was inside an epoch before it. Build a new loader"
            )
        status, epoch = manager.status, manager.epoch_number
        self.load(settings, replaced._replace(signature=signature_of(settings)))
        if replaced.batch_size_set:
            settings.index_sampler.batch_size = replaced.batch_size_set
        if status.pending_set_epoch is not None or status.named_loaded_epoch:
            self.set_epoch(epoch if status.named_loaded_epoch else status.next_epoch)

    def checkpoint_to_save(
        self, settings: Settings, after_batch: int | None = None, keeps_break: bool = False
    ) -> Checkpoint:
        """Return the checkpoint for `state_dict()`. Raise or warn if a resume from it is known to go wrong."""
        manager = self.manager
        checkpoint = manager.checkpoint(settings, after_batch, keeps_break)
        epoch, status = manager.described()
        if not checkpoint.state.finished and (role := epoch.moved_by_other_pass()):
            raise StateError(_POSITION_MOVED.format(role))
        manager.warn.at_save()
        self._report_doubts(epoch, checkpoint)
        for warning in foreseen_failures(checkpoint, settings, manager.objects):
            manager.warn(warning)
        if status.skip_beyond(epoch.status):
            manager.warn(_SKIP_NOT_SAVED)
        require_snapshots(checkpoint.state)
        return checkpoint

    def _report_doubts(self, epoch: Epoch, checkpoint: Checkpoint) -> None:
        """Warn if `epoch`, which is being saved, may not belong to the training loop's iterator.

        If it depends on what the script does next whether the save is wrong, write a log line instead of a warning.
        """
        manager = self.manager
        if following.is_in_doubt(manager.passes.last_to_step(manager.current), epoch.facts, self._body):
            manager.warn(_IN_DOUBT)
        is_after_break = checkpoint.early_exit is not None and not checkpoint.early_exit.is_over
        generation = manager.status.followed_id.generation
        self._unsaved_passes = manager.passes.rivals(epoch, generation) if is_after_break else set()
        if self._has_counted_look and epoch is manager.current and not self._unsaved_passes:
            manager.warn.log(_LOOK_COUNTED)
        ended_with_another = is_after_break and epoch.fetches_at_others_end == epoch.status.fetches
        if ended_with_another and not epoch.is_named and samples_left(epoch.settings, checkpoint.state) != 0:
            manager.warn.log(_LEFT_WITH_ANOTHER)

    def _looks_capped_again(self) -> bool:
        """Whether the script seems to limit each epoch's length with `break`, as in `if step == 100: break`.

        A resume assumes that a `break` before the save was a preemption, and continues that epoch, which is wrong for
        such a script. The sign is that the script left the resumed loop too, either after one batch or after as many
        batches as the saved run had taken in that epoch.
        """
        manager = self.manager
        current = manager.current
        if manager.is_loaded or current.status.state.finished or not (manager.loaded and manager.loaded.early_exit):
            return False
        return current.given in (1, current.first_status.state.batches or 1)

    # What `epochs()` and `cycle()` call:

    def begin_loop(self, settings: Settings, before_cycle: IteratorId | None = None) -> None:
        """Prepare for `epochs()` or `cycle()`. The first such call undoes the iteration since `bookmark` was made.

        That way, a loop that computes the data's mean before training does not use up an epoch.

        `before_cycle` is the last iterator opened before `cycle()` was called. If that iterator or an older one ran the
        latest epoch to its end, the epoch is not undone, and the cycle starts with the next one.
        """
        manager = self.manager
        self._follow(manager.described_epoch)
        if not self._has_looped:
            manager.passes.forget_zip_end()
        followed = manager.current.facts
        counts = before_cycle is not None and followed.is_finished and followed.number <= before_cycle.number
        is_first_use = not (self._has_looped or counts)
        is_free_look = following.opening(followed, self._scope()._replace(is_driven=False)) is Opening.AGAIN
        if self.bookmark is not None and not manager.is_loaded and (is_first_use or is_free_look):
            self._return_to(self.bookmark, settings)
            self._has_counted_look = False
        self.bookmark = None
        self._has_looped = True

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        """Wrap one iteration of `for ... in loader.epochs(n)`. Afterwards its epoch is over, even if batches remain."""
        manager = self.manager
        body = self._body = next(self._body_numbers)
        load_count = manager.load_count
        self.bookmark = None
        try:
            yield
            self._follow(manager.described_epoch)
            if manager.current.body == body:
                manager.current.mark_over()
            if manager.load_count == load_count:
                resuming.leave_unread_load(manager)
        finally:
            # The generator of an abandoned `epochs()` loop may be garbage-collected while a later loop is running. Its
            # cleanup must not clear the later loop's number.
            if self._body == body:
                self._body = 0
            self._has_looped = True
        self.bookmark = None

    def add_cycle(self, cycle: object) -> None:
        self._cycles.add(cycle)

    def expect_cycle(self) -> IteratorId:
        """Note that `loader.cycle()` is about to call `iter(loader)`, and return the id of that iterator."""
        self._expects_cycle = True
        return self.manager.next_iterator_id

    # What an iterator calls:

    def open(self, settings: Settings) -> tuple[IteratorId, Epoch | None]:
        """Do the work of `iter(loader)`, and return the new iterator's id and the `Epoch` that it will read.

        After a load the `Epoch` is None until the first `next()` calls `claim`, because some trainers call `set_epoch`
        only after `iter()`.
        """
        started = perf_counter()
        manager = self.manager
        self._leave_with_zip()
        manager.objects.identity.forget()
        if self._body:
            self._follow(manager.described_epoch)
        scope = self._scope()
        opening = following.opening(manager.current.facts, scope)
        iterator_id = manager.new_iterator_id()
        epoch: Epoch | None = None
        if opening is Opening.ASIDE:
            epoch = starting.start_aside(manager, settings, iterator_id, self._role())
        else:
            self._close_last_pass(opening, scope, settings)
            manager.follow_newest()
            if manager.is_loaded:
                if self.bookmark is None:
                    self._set_bookmark(manager.capture(settings), manager.rng)
                if resuming.settle_loaded_epoch(manager, settings, self._role()):
                    starting.draw_ahead(manager, self._starter(settings))
            else:
                is_first_again = opening is Opening.SAME_NUMBER and scope.is_first and not self._body
                epoch = self._start_epoch(settings, is_first_again)
        manager.meter.count_opening(perf_counter() - started)
        return iterator_id, epoch

    def claim(self, iterator_id: IteratorId, settings: Settings, opened: Epoch | None) -> Epoch:
        """Return the `Epoch` to read at an iterator's first `next()`. It is safe to call this twice.

        `opened` is the `Epoch` that `open` returned for this iterator, which is None after a load.
        """
        manager = self.manager
        if opened is not None:
            if opened is manager.current:
                manager.note_first_fetch()
            return opened
        if iterator_id != manager.status.followed_id:
            manager.warn(_NOT_THE_NEWEST)
            return starting.start_aside(manager, settings, iterator_id, self._role())
        if not manager.is_loaded:
            return manager.current
        resumed = resuming.resume_loaded_epoch(
            manager, settings, self._role(), is_quiet=iterator_id == self._cycles_iterator_id
        )
        return self._start_epoch(settings) if resumed is None else resumed

    def step_of_other(self, epoch: Epoch) -> Iterator[Any]:
        """Return an iterator over the next batch, if any, of an `epoch` whose position `state_dict()` is not saving.

        That happens when the script has opened a newer iterator inside its training loop, and then goes on with the
        loop. If the older iterator gives two batches in a row, or ends, `state_dict()` may switch back to it.
        """
        manager = self.manager
        followed = manager.current
        may_take_back = following.may_take_back(epoch.facts, followed.facts)
        if may_take_back and manager.passes.last_to_step(followed).number == epoch.number:
            self._follow(epoch)
            return epoch
        if epoch.status.state.finished:
            return epoch
        manager.passes.note_step(epoch, followed)
        if not (epoch.status.fetches or epoch.is_aside or epoch.rng.data is None):
            epoch.rng.data.diverge_from_fork()
        with manager.turn_of(epoch):
            batches = list(itertools.islice(epoch, 1))
        if may_take_back and not batches:
            self._follow(epoch)
        return iter(batches)

    def note_zip_end(self, iterator_id: IteratorId, is_over: bool) -> None:
        """Note that this iterator was in a `zip` that has ended, because another of its inputs ran out.

        `is_over` says that only the `zip` holds the iterator, so that the rest of its epoch will never be read.
        """
        manager = self.manager
        if is_over and iterator_id == manager.status.followed_id:
            manager.current.mark_over()
        manager.passes.note_zip_end(iterator_id, manager.current)

    def drop(self, epoch: Epoch) -> None:
        """Note that the iterator of `epoch` was freed. `state_dict()` can still save the position that it had reached.

        Dropping an epoch reads and sets random generators. Inside the garbage collector that could deadlock, since the
        interrupted code may hold a generator's lock. So there, only stop the workers, and leave the rest to
        `drop_collected`.
        """
        if may_hold_a_lock():
            self.collected.append(epoch)
            epoch.close_workers(is_last_use=False)
        else:
            self._drop(epoch, is_late=False)

    def drop_collected(self) -> None:
        """Finish dropping the epochs whose iterators were garbage-collected. The loader calls this at each use."""
        with self.manager.lock:
            while self.collected:
                self._drop(self.collected.pop(0), is_late=True)

    def _drop(self, epoch: Epoch, is_late: bool) -> None:
        if not epoch.is_followed and epoch is self.manager.described_epoch:
            self._follow(epoch)
        epoch.drop(is_late)

    # Applying the rules of `following.py`:

    def _scope(self) -> Scope:
        manager = self.manager
        current = manager.current
        config = current.status.state.config
        is_cycles = current.iterator_id == self._cycles_iterator_id and manager.status.accepts(current.iterator_id)
        names_later_epoch = manager.status.names_later_epoch(current.status) or (
            not self._body and manager.objects.epochs.are_later_than(config.object_epochs, config.epoch)
        )
        return Scope(
            body=self._body,
            is_under_cycle=is_cycles and bool(self._cycles) and not (self._expects_cycle or self._body),
            is_driven=bool(manager.read_ahead) or self._expects_cycle,
            names_later_epoch=names_later_epoch,
            has_free_look=self.bookmark is not None and self._free_looks > 0,
            is_first=self.bookmark is not None and self._is_first_pass,
        )

    def _role(self) -> LoopRole:
        """Return a new iterator's `LoopRole`.

        That says which iteration of `for ... in loader.epochs(n)` opens it (0 outside such a loop), and whether the
        loader may later be rewound to before it, as happens after a `next(iter(loader))`.
        """
        return LoopRole(self._body, self.bookmark is not None and (self._free_looks > 0 or not self._has_looped))

    def _close_last_pass(self, opening: Opening, scope: Scope, settings: Settings) -> None:
        """Before a new iterator begins, undo the previous one or let it count as an epoch, as `opening` says."""
        manager = self.manager
        current = manager.current
        is_look = current.facts.may_be_a_look and not (scope.is_driven or scope.names_later_epoch)
        self._has_counted_look |= is_look and not (opening is Opening.AGAIN or scope.is_first)
        if self._expects_cycle:
            self._cycles_iterator_id = manager.last_iterator_id
            self._expects_cycle = False
        if opening is Opening.AGAIN:
            self._undo_look(settings)
            return
        if (current.given or current.status.state.finished) and not manager.is_loaded:
            self._free_looks, self._is_first_pass = 0, False
        is_named = manager.status.pending_set_epoch or scope.names_later_epoch
        if opening is not Opening.NEXT:
            manager.reuse_epoch_number()
            manager.vary_next_epoch(current.status.state.config.variant + (opening is Opening.ANOTHER_TRY))
        elif current.has_taken_back and current.is_open and not is_named:
            # The script keeps opening extra iterators inside a running training loop, as for evaluations. If the loop
            # is in epoch n, they all get epoch n + 1, and under `seed=` would all give the same batches. So mix the
            # loop's batch count into their seeds.
            manager.vary_next_epoch(current.status.state.batches)

    def _follow(self, epoch: Epoch) -> None:
        """Make `epoch`, which an older iterator reads, the one whose position `state_dict()` saves."""
        if epoch is self.manager.current:
            return
        self.bookmark = None
        self._has_counted_look = False
        self.manager.follow(epoch)
        if epoch.number in self._unsaved_passes:
            self.manager.warn.log(_WRONG_PASS)

    def _leave_with_zip(self) -> None:
        """If `zip(other, loader)` has ended because `other` ran out, count this loader's epoch as run.

        Otherwise a loop that got only one batch would be mistaken for a `next(iter(loader))`, and be undone.
        """
        if self.manager.is_left_by_zip:
            self.manager.passes.forget_zip_end()
            self._free_looks = 0
            resuming.leave_unread_load(self.manager)

    def _start_epoch(self, settings: Settings, is_first_again: bool = False) -> Epoch:
        previous = self.manager.current
        try:
            starter = self._starter(settings, is_first_again)
            return starting.start_epoch(self.manager, starter, self._role())
        except BaseException:
            starting.abandon_start(self.manager, previous)
            raise

    def _starter(self, settings: Settings, is_first_again: bool = False) -> EpochStarter:
        """Return the object that starts a new epoch. Set `bookmark` if it is None, so that the start can be undone."""
        if (starter := self.manager.take_early_starter(settings)) is not None:
            return starter
        pinned, rng = starting.begin_start(self.manager, settings, is_first_again)
        if self.bookmark is None:
            self._set_bookmark(pinned, rng)
        return starting.make_starter(self.manager, settings, pinned, rng, is_first_again)

    def _set_bookmark(self, checkpoint: Checkpoint, rng: MainRng) -> None:
        is_loaded = self.manager.is_loaded
        state = checkpoint.state
        self._is_first_pass = state.is_before_first_epoch and not is_loaded
        self._free_looks = int(is_loaded or self._body > 0)
        if is_loaded and self._body and state.batches > 1 and not state.finished:
            # Before its training loop, the saved run may have called `next(iter(loader))` several times in this
            # iteration of `epochs()`. `variant` counts the calls after the first. The resumed script will repeat them
            # all, so allow that many more to be undone.
            self._free_looks += state.config.variant
        self.bookmark = bookmarks.make_bookmark(self.manager, checkpoint, rng)

    def _undo_look(self, settings: Settings) -> None:
        """Undo a `next(iter(loader))` by going back to `bookmark`, so that the next iterator gives that batch again."""
        bookmark, free_looks = self.bookmark, self._free_looks
        assert bookmark is not None
        self._return_to(bookmark, settings)
        # `_return_to` repeats the script's `set_epoch`, which may have cleared the bookmark.
        self.bookmark, self._free_looks = bookmark, free_looks - 1

    def _return_to(self, bookmark: Bookmark, settings: Settings) -> None:
        """Undo all iteration since `bookmark` was made, but keep the user's requests that have yet to take effect.

        Those are a `set_epoch()` for an epoch that has not started, and a `skip()` made since the last `next()`.
        """
        manager = self.manager
        status = manager.status
        skip = manager.current.status.skip if manager.current.status.fetches else 0
        bookmarks.return_to(manager, bookmark, settings)
        if status.pending_set_epoch is not None:
            self.set_epoch(status.next_epoch)
        self.skip(skip)
