"""Checks a resume, by making an already delivered batch a second time and comparing its fingerprint (a checksum).

A state can load without error and still be incomplete. Take a stream that shuffles through a buffer, and whose
`state_dict()` returns only its position in the file. Restored after batch 50, it silently loses the buffered samples.
So the checkpoint also has `CheckBatch` records: a batch's fingerprint, with the worker's state before it.

    restore the state before batch 50, and make batch 50    it differs, since the buffer is empty
    restore the epoch's start, and make batch 1             it matches, so the data itself has not changed
    make batches 2 to 50                                    batch 50 matches, and the buffer is full again

The resume is then exact, and a warning says that it was slow. A `state_dict()` like this one is called *lossy*.

| the worker has            | it makes again            | and if that differs                                    |
|---------------------------|---------------------------|--------------------------------------------------------|
| a map-style dataset       | its last recorded batch   | it warns, and goes on from the state                   |
| a stream with state       | its last batch            | it replays the epoch if batch 1 matches, or else warns |
| a sampler with state      | its last batch, on a copy | it replays the epoch if that works on a copy, or logs  |
| a dataset, no batch left  | one of the finished epoch | it warns                                               |
| a sampler, no batch left  | that epoch's first batch  | it logs, or warns if a second attempt differs again    |

A batch that differs is never an error, since floats can differ between machines, and the user may have changed the
dataset on purpose.

The check must not itself change the data. Making a batch can leave things on a dataset that no load clears, such as a
count or a buffer. So the batch is made on a copy of the dataset wherever one can be had.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...checkpoint.check_batches import CheckBatch, CheckBatches, with_outside_changes
from ...checkpoint.fingerprint import chain
from ...checkpoint.frozen import Frozen
from ...checkpoint.worker_state import MAX_AUTO_INTERVAL, WorkerState
from ...errors import logger
from ...protocols import keeps_its_parts
from ...ranks import process_rank
from ..failure import describe_indices
from ..messages import FinishedEpoch
from ..pools.heartbeat import busy_is_progress
from ..user_state.changes import LONGEST_WATCHED, ContentsWatch
from ..user_state.copies import copies_of_handles, holds_samples, is_huge, is_quick_to_copy, light_copy_of, throwaway
from ..user_state.search import global_generator_objects
from ..user_state.state import UserState
from .config import WorkerConfig
from .context import WorkerContext
from .reporting import WorkerWarnings
from .restore import Replayer

_SHORT_EPOCH = 32  # Checking a resume reads a stream to its end only if its epoch has fewer batches than this.
_DIFFERS = (
    "This resume is not exact, by its own check: a batch that had been delivered ({which}) came out differently when "
    "it was made again. That is harmless if you have changed the dataset on purpose since. Otherwise the likely causes "
    "and their remedies are: {causes}. check_resume() shows which field differs."
)
_CAUSES = (
    "a counter or a buffer in a module, or in an object without state_dict() (put it in a state_dict())",
    "a generator that Python cannot see, such as OpenCV's or the system's (seed it for each sample from a global one)",
    "files or code that have changed (restore them)",
)
_IN_THREAD = "a thread that reads the loader, where the data shares the model's generators (pass seed=)"
_FORGETS = "a state_dict() that leaves out a buffer or an order (add it)"
SAMPLER_DIFFERS = (
    "This resume may not be exact: a batch of the sampler's indices came out differently when it was made again. That "
    "is harmless if you have changed the sampler on purpose, or it follows the training and your script has restored "
    "what it goes by, such as weights. Otherwise give it a fixed seed, and a state_dict() with all that it keeps."
)
_MAY_LACK_SET_EPOCH = (
    "This resume may not be exact: a batch of the finished epoch came out differently when it was made again. That is "
    "harmless if the dataset only lacked your script's call of set_epoch(). check_resume() tells."
)
_SOURCES_WENT_ON = (
    "This resume may not be exact: a batch of the pipeline's first epoch came out differently when it was made again. "
    "That is harmless if a source with state_dict() goes on from epoch to epoch, since no state records where it "
    "began. check_resume() tells."
)
_SAMPLER_VARIES = (
    "This resume is not exact, by its own check: the sampler gives other indices each time from the same state. The "
    "likely causes and their remedies are: {causes}."
)
_LOSSY = (
    "This resume is exact, but slow: the {1}'s state_dict() leaves out something that its batches depend on, such "
    "as a buffer, so its {0} batches of this epoch were made again. Every resume will cost as much as loading the "
    'epoch up to the save. Add what is missing to the state, or pass resume="best_effort" to go on without it.'
)


def lacks_start_of_sources(user: UserState, state: WorkerState | None) -> bool:
    """Whether `state` is from the very start of a `nodes` pipeline with stateful sources, and so lacks their states.

    A source's `state_dict()` is not called before its first item, since many sources cannot load such a state.
    """
    return (state is None or state.has_no_past) and keeps_its_parts(user.target) and user.target._has_stateful_source()


class SelfCheck:
    """Restores a worker's dataset, and checks it by making a delivered batch again (a saved `CheckBatch`).

    `replayer` works on the worker's real dataset, and `replayer_for` makes a replayer for a copy of it.
    """

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        warnings: WorkerWarnings,
        replayer: Replayer,
        replayer_for: Callable[[WorkerConfig, UserState], Replayer],
    ) -> None:
        self._config = config
        self._user = user
        self._context = context
        self._warnings = warnings
        self._replayer = replayer
        self._replayer_for = replayer_for
        self._saved: Frozen | None = None  # the dataset's state in the checkpoint, from after the recorded batch
        # Whether the training script changed the dataset's state after the snapshot that precedes the recorded batch.
        self._was_changed = False
        self._was_read = False  # whether this dataset object had already been iterated when the resume began

    def restore(self, state: WorkerState, check_batches: CheckBatches) -> str | None:
        """Restore `state`, and check that a delivered batch comes out the same when it is made again.

        If it differs, warn. For a stream, first try to get there exactly by replaying the epoch.

        Returns a problem that must stop the resume, or None.
        """
        first, last = check_batches
        replayer = self._replayer
        self._saved, self._was_changed = state.present or state.user_state, False
        self._was_read = self._user.was_iterated
        if last is None or (self._config.is_stream and not state.mid_epoch):
            # No batch was recorded to make again, or the stream is replayed from its epoch's start, which compares
            # every batch anyway.
            return replayer.restore(state)
        if not self._config.is_stream:
            # If the restore replays batches, it compares those with the saved ones. So `last` need not be made again.
            is_same = state.needs_replay or self._passes(last, outlasts_batch=True)
            if replayer.restore(state) is not None or not is_same:
                self._warn(last)
            return None
        return self._restore_stream(state, first, last)

    def _restore_stream(self, state: WorkerState, first: CheckBatch | None, last: CheckBatch) -> str | None:
        """Restore a stream by making its last delivered batch again. If that differs, try replaying the whole epoch."""
        replayer = self._replayer
        # A failed attempt may leave a counter or a buffer changed on a stateful stream, so try on a copy first. The
        # exception is a stream whose `state_dict()` omits its random generators (`state.proof` is set). Restoring it
        # depends on seeing which generators it creates as it is read. A copy shares closures with the real stream, so
        # it could create such a generator first, and the real restore would miss that.
        may_keep_things = self._user.has_state() and not self._user.starts_afresh() and state.proof is None
        with self._on_copy(may_keep_things) as copy:
            matches = copy is None or self._restore_and_compare(copy, state, last)
        if matches and self._restore_and_compare(replayer, state, last):
            return None
        if first is not None and self._may_replay_epoch(first):
            with self._on_copy(may_keep_things) as copy:
                begins_alike = copy is None or copy.reproduces(first)
            if begins_alike and self._replay_and_compare_epoch(replayer, state, first, last):
                self._warnings.add(_LOSSY.format(state.steps, "dataset"))
                return None
        self._warn(last)
        problem = replayer.restore(state)
        # Batches that differ get only the warning above. A stream that ends before the saved position is an error.
        return problem if replayer.has_ended else None

    def between_epochs(self, check_batches: CheckBatches, finished: FinishedEpoch) -> None:
        """Check a state whose epoch has no batch left, by making one batch of that epoch again.

        The worker is started only for this check, and delivers no batches.
        """
        check_batch, last = check_batches
        assert check_batch is not None
        # `_reproduces` blames the training script for differences between `_saved` and the dataset's state after the
        # batch. But a stream's state also changes when it reaches its end, so a stream gets no `_saved`.
        self._saved = None if self._config.is_stream else finished.saved
        with self._context.preserving_shared(), busy_is_progress():
            before = self._user.try_capture() if self._context.main is not None and self._user.has_state() else None
            try:
                # Undo the batch's random draws before `settle`, below, compares the dataset's state with `before`. If
                # that state includes generators, the draws would make it seem changed.
                with self._context.preserving_shared(), self._context.preserving_own():
                    is_same = self._passes(check_batch, finished.carries_over, last.step if last else None)
            finally:
                if before is not None:
                    # Restore the trainer's dataset even if the check ran on a copy, since a copy shares any read
                    # position that is kept in a global or a closure.
                    self._user.settle(before, after_end=self._config.is_stream)
            self._was_read = finished.carries_over
            if not is_same and finished.may_lack_set_epoch:
                logger.warning(_MAY_LACK_SET_EPOCH)
            elif not is_same:
                self._warn(check_batch)

    def before_first_task(self, check_batch: CheckBatch | None) -> None:
        """Check a map-style dataset in a fresh worker that replaces a saved one, as when `num_workers` has changed."""
        with self._context.preserving_shared(), self._context.preserving_own():
            if check_batch is not None and not self._passes(check_batch, outlasts_batch=False):
                self._warn(check_batch)

    def _passes(self, check_batch: CheckBatch, outlasts_batch: bool, epoch_length: int | None = None) -> bool:
        """Make `check_batch` again, and return False if it differs. Returns True if it cannot be tried.

        A worker's first batch is a weak check. Say that the dataset has a counter that `state_dict()` omits. It starts
        afresh in a new dataset, so the first batch matches, though later ones would not. So if the same dataset object
        goes on to make later batches (`outlasts_batch`), a first batch is made twice on a copy. The counter has moved
        by the second attempt, which then differs.
        """
        if not self._can_make_again(check_batch):
            return True
        is_stream = self._config.is_stream
        with self._on_copy(True) as copy:
            is_trainers = self._context.main is not None
            if copy is None and is_trainers and (is_stream or (self._user.has_state() and epoch_length is not None)):
                # With no copy, making the batch would advance the user's own dataset, and a load might not undo that.
                logger.warning("This resume is not checked, because the dataset cannot be copied.")
                return True
            replayer = copy or self._replayer
            contents = ContentsWatch(replayer.roots) if is_stream and copy and outlasts_batch else None
            if contents is not None:
                contents.note(longest=LONGEST_WATCHED)
            if not self._reproduces(replayer, check_batch):
                return False
            # Make the batch a second time only for a worker's first batch, on a copy. Skip that if the first attempt
            # created generators, or the script has been changing the dataset: a correct dataset could differ then.
            if (
                copy is None
                or not outlasts_batch
                or check_batch.step > 1
                or replayer.has_created_objects
                or self._was_changed
            ):
                return True
            if self._user.starts_afresh() or (contents and not self._can_start_again(replayer, contents, epoch_length)):
                return True
            return self._reproduces(replayer, check_batch)

    def _can_start_again(self, replayer: Replayer, before: ContentsWatch, length: int | None) -> bool:
        """Given a copy of a stream that has made its first batch, return whether a new `iter()` must repeat that batch.

        If so, the caller makes the batch again, to expose an unsaved counter such as a number of epochs. But a correct
        stream may keep its position in an attribute and rewind only at its end. So return True only if:

        - the copy has reached its end. It is read that far here if the epoch's `length` in batches is short; or
        - the stream has no `state_dict()`, and its first batch changed an attribute but its second does not (`before`
          watches the attributes). A position would change with every batch, so `iter()` must change this attribute.
        """
        if not replayer.has_ended and (length or _SHORT_EPOCH) < _SHORT_EPOCH:
            replayer.skip(_SHORT_EPOCH)
        if replayer.has_ended or self._user.has_state() or not before.has_changed():
            return replayer.has_ended
        before.note(longest=LONGEST_WATCHED)
        replayer.skip(1)
        return not (before.has_changed() or before.has_iterator())

    def _reproduces(self, replayer: Replayer, check_batch: CheckBatch) -> bool:
        """Whether `check_batch` comes out the same, allowing for changes that the trainer made to the dataset.

        Without workers, the script may have changed the dataset's state, say a curriculum's level, after the state in
        `check_batch.before` was taken. So after a mismatch, the batch is tried once more with those changes put in.
        """
        if replayer.reproduces(check_batch):
            return True
        # If the script read a sample before training, the state saved at the epoch's start may say position 1, although
        # `iter()` then started at 0. Loading that state made the attempt above start at 1, so try without loading it.
        before = check_batch.before
        if self._config.is_stream and before and before.user_state and before.has_no_past:
            unloaded = check_batch._replace(before=before._replace(user_state=None))
            if replayer.reproduces(unloaded):
                return True
        if self._context.main is None:
            return False
        changed = with_outside_changes(check_batch, replayer.snapshot(), self._saved)
        self._was_changed |= changed is not None
        return changed is not None and replayer.reproduces(changed)

    def _can_make_again(self, check_batch: CheckBatch) -> bool:
        """Whether the state before `check_batch` is known, can be restored, and needs only a short replay."""
        before = check_batch.before
        if before is None or before.steps_to_replay > MAX_AUTO_INTERVAL:
            return False
        return before.user_state is not None or not self._user.has_state() or self._user.starts_afresh()

    def _restore_and_compare(self, replayer: Replayer, state: WorkerState, last: CheckBatch) -> bool:
        """Bring a stream to `state`, and return whether the batches that were made on the way match the saved ones.

        Normally those are the batches since the snapshot in `state`. If there are none, the stream goes back one batch
        and makes `last`, its last delivered batch, again.
        """
        if not state.needs_replay and self._can_make_again(last):
            if not self._reproduces(replayer, last):
                return False
            # The stream now stands after its last batch. Leave it there: loading the snapshot in `state` would lose any
            # buffer that `state_dict()` omits. The exception is a stream without workers that the training script has
            # changed since that batch, since only the snapshot has the change.
            if not replayer.has_ended and (self._context.main is None or replayer.matches_snapshot(state)):
                return True
        return replayer.restore(state) is None

    def _may_replay_epoch(self, first: CheckBatch) -> bool:
        """Whether `resume=` allows replaying the whole epoch, and its start can be restored."""
        return self._config.resume == "auto" and bool(first.before and not self._replayer.cannot_go_back(first.before))

    def _replay_and_compare_epoch(
        self, replayer: Replayer, state: WorkerState, first: CheckBatch, last: CheckBatch
    ) -> bool:
        """Bring a stream to `state` by replaying its epoch. Return whether batches `first` and `last` both matched."""
        if not replayer.reproduces(first):
            return False
        replayer.use_sizes_of(state)
        if replayer is self._replayer:
            logger.warning("Replaying %d batches, since the %s's state_dict() is lossy", state.steps, self._config.role)
        if last.step > first.step:
            replayer.skip(last.step - first.step - 1)
            if replayer.has_ended or not replayer.next_matches(last):
                return False
        replayer.skip(state.steps - last.step)
        return not replayer.has_ended

    @contextlib.contextmanager
    def _on_copy(self, is_wanted: bool) -> Iterator[Replayer | None]:
        """Yield a replayer for a throwaway copy of the dataset.

        Yields None if not `is_wanted`, or if the dataset cannot be copied quickly.
        """
        with throwaway({}) as made:
            user = self._copy_of_user(made) if is_wanted else None
            if user is None:
                yield None
                return
            replayer = self._replayer_for(self._config._replace(collate_fn=made[id(self._config.collate_fn)]), user)
            try:
                # The copy shares any generator in a class or a module with the real dataset, so put those back after.
                with self._user.private.kept():
                    self._context.attach(user.private, self._warnings.add)
                    yield replayer
                    replayer.drop_iterator()
            finally:
                self._context.attach(self._user.private, self._warnings.add)

    def _copy_of_user(self, made: dict[int, Any]) -> UserState | None:
        """Copy the dataset and `collate_fn`, or return None. `made` gets each copy, by its original's id.

        A map-style dataset's copy shares its samples. A stream or a sampler may shuffle any of its lists in place, so
        its copy shares only huge arrays.
        """
        whole = self._user.target, self._config.collate_fn
        indexed, given = self._shared_with_copy()

        def is_shared(part: object) -> bool:
            return is_huge(part) or id(part) in made

        try:
            if not is_quick_to_copy(indexed, holds_samples) or self._user.private.read_borrowed():
                return None
            made.update(copies_of_handles(whole))
            made.update({id(each): each for each in (*global_generator_objects(), *given)})
            made.update(zip(map(id, indexed), light_copy_of(indexed, indexed, made), strict=True))
            if self._config.is_stream:
                if not is_quick_to_copy(whole, is_shared):
                    return None
                made.update(zip(map(id, whole), light_copy_of(whole, whole, made, is_shared), strict=True))
            return self._user.for_copy(made)
        except Exception:
            return None

    def _shared_with_copy(self) -> tuple[tuple[object, ...], Collection[object]]:
        """Return what a throwaway copy shares with the original.

        That is a pair: the objects that are copied without their samples, and the generators that are not copied. The
        global generators are never copied, and are not listed.
        """
        return () if self._config.is_stream else (self._user.target, self._config.collate_fn), ()

    def _warn(self, check_batch: CheckBatch) -> None:
        """Tell the user that `check_batch` came out differently, with the likely causes."""
        if self._was_changed:
            logger.warning("This resume is not checked: the trainer was changing the dataset's state as it was saved.")
            return
        if self._was_read and lacks_start_of_sources(self._user, check_batch.before):
            logger.warning(_SOURCES_WENT_ON)
            return
        which = describe_indices(check_batch.task[0]) if check_batch.task else f"batch {check_batch.step} of its stream"
        causes = [_FORGETS, *_CAUSES] if self._user.has_state() or self._config.is_stream else list(_CAUSES)
        data = self._context.main and self._context.main.data
        if data and not data.program.may_swap:
            causes.insert(0, _IN_THREAD)
        self._warnings.add(_DIFFERS.format(which=which, causes="; ".join(causes)))


class SamplerCheck(SelfCheck):
    """Restores a user's sampler and checks it, with more care than `SelfCheck` takes for a stream.

    A sampler may count the indices that it gives, so an extra batch could change it. It may also adapt to the training,
    say to the loss, so a batch that differs need not be a fault. So batches are made again on copies. The real sampler
    repeats batches only if the copies show that this gives the right indices and a plain load does not.
    """

    def _restore_stream(self, state: WorkerState, first: CheckBatch | None, last: CheckBatch) -> str | None:
        replayer = self._replayer
        generators = self._context.read_shared()
        # Test on copies whether a plain load of the sampler's `state` is enough. The first copy gets there as the saved
        # run did, by making the `last` delivered batch again. Its next batch, `following`, is thus the right one.
        with self._on_copy(state.proof is None) as copy, self._context.preserving_shared():
            matches = copy is None or self._restore_and_compare(copy, state, last)
            following = copy and matches and copy.next_with(generators)
        # A second copy loads the state directly. If its next batch differs, `state_dict()` has left something out.
        with self._on_copy(bool(following)) as copy, self._context.preserving_shared():
            is_lossy_now = copy is not None and (copy.restore(state) or copy.next_with(generators) != following)
        if is_lossy_now and self._restore_and_compare(replayer, state, last):
            return None
        # If the first copy could not even reproduce `last`, the sampler's state before that batch was incomplete too.
        # Replay the epoch from its `first` batch instead, on a copy and then, if that works, on the real sampler.
        if not matches and not self._was_changed and first is not None:
            with self._on_copy(self._may_replay_epoch(first)) as copy, self._context.preserving_shared():
                can_replay = copy is not None and self._replay_and_compare_epoch(copy, state, first, last)
            if can_replay and self._replay_and_compare_epoch(replayer, state, first, last):
                self._warnings.add(_LOSSY.format(state.steps, "sampler"))
                return None
            logger.warning(SAMPLER_DIFFERS)
        return replayer.restore(state)

    def between_epochs(self, check_batches: CheckBatches, finished: FinishedEpoch) -> None:
        """Check a sampler whose epoch is over, by pulling that epoch's first batch of indices again.

        If the indices differ from the saved ones, that is only logged, since the script may have changed the sampler on
        purpose. But if a second attempt also differs from the first, the sampler is not repeatable, so this warns.
        """
        first = check_batches.first
        assert first is not None

        def attempt() -> int | None:
            # Restore the real sampler afterwards: the copy shares some objects with it, such as a long dict's items.
            context = self._context
            with self._user.kept(), self._on_copy(True) as copy, context.preserving_shared(), context.preserving_own():
                return None if copy is None else copy.remake(first)

        found = attempt() if self._can_make_again(first) else None
        if found in (None, chain(0, first.fingerprint)):
            return
        # With several ranks, make no second attempt. The sampler may wait for the other ranks, as in an `all_reduce`,
        # and would hang if only some ranks tried again.
        if process_rank().world_size > 1 or attempt() == found:
            logger.warning(SAMPLER_DIFFERS)
        else:
            self._warnings.add(_SAMPLER_VARIES.format(causes="; ".join(_CAUSES[:2])))

    def _shared_with_copy(self) -> tuple[tuple[object, ...], Collection[object]]:
        """A sampler's copy shares the samples of its dataset, and the generators given as `generator=`."""
        assert self._context.main is not None
        return self._user.outside, self._context.main.given.objects.values()
