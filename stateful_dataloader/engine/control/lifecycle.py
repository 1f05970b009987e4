"""An epoch's phases and a loader's epoch numbers, as immutable records. Their methods return changed copies.

    status = EpochStatus(Phase.READY, state)
    status = status.fetching(generators)      # FETCHING: `next()` has begun, and `state` is as it was.
    status = status.delivered(new_state)      # READY: the batch counts.

An `Epoch` owns one `EpochStatus`, and the `EpochManager` owns one `LoaderStatus`. Each is replaced by one assignment,
so a signal handler or another thread never finds it half changed.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from ...checkpoint.records import Checkpoint, EpochState, RngState, new_record


class Phase(enum.IntEnum):  # An `IntEnum` hashes faster than a plain `Enum`.
    """What an epoch is doing."""

    IDLE = enum.auto()  # It has ended, or none has begun.
    LOADED = enum.auto()  # It is from a checkpoint, and no batch has been asked for.
    STARTING = enum.auto()  # It is from a checkpoint, and its first batch is being made.
    READY = enum.auto()  # It is between two batches.
    FETCHING = enum.auto()  # A batch is being made, or Ctrl-C cut that short and `next()` has not been called since.
    FAILED = enum.auto()  # The last `next()` raised a dataset's error or timed out. The epoch can still go on.
    STOPPED = enum.auto()  # Its workers are gone, though it has not ended.


class Event(enum.IntEnum):
    """What can happen to an epoch."""

    FETCH = enum.auto()  # `next()` begins
    DELIVER = enum.auto()
    FAIL = enum.auto()
    END = enum.auto()
    STOP = enum.auto()  # `close()`, a load, or the iterator is dropped
    PASS_OVER = enum.auto()  # A loaded epoch had no batch left, so its iterator goes on with the next epoch.


# A signal handler can stop an epoch in mid-fetch, so DELIVER, FAIL and END are also allowed when STOPPED or LOADED.
TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.IDLE: {
        Event.STOP: Phase.IDLE,
        Event.PASS_OVER: Phase.LOADED,
    },
    Phase.LOADED: {
        Event.FETCH: Phase.STARTING,
        Event.DELIVER: Phase.STOPPED,
        Event.FAIL: Phase.LOADED,
        Event.END: Phase.IDLE,
        Event.STOP: Phase.LOADED,
    },
    Phase.STARTING: {
        Event.FETCH: Phase.STARTING,
        Event.DELIVER: Phase.READY,
        Event.FAIL: Phase.FAILED,
        Event.END: Phase.IDLE,
        Event.STOP: Phase.LOADED,
    },
    Phase.READY: {
        Event.FETCH: Phase.FETCHING,
        Event.STOP: Phase.STOPPED,
    },
    Phase.FETCHING: {
        Event.FETCH: Phase.FETCHING,
        Event.DELIVER: Phase.READY,
        Event.FAIL: Phase.FAILED,
        Event.END: Phase.IDLE,
        Event.STOP: Phase.STOPPED,
    },
    Phase.FAILED: {
        Event.FETCH: Phase.FETCHING,
        Event.STOP: Phase.STOPPED,
    },
    Phase.STOPPED: {
        Event.FETCH: Phase.FETCHING,
        Event.DELIVER: Phase.STOPPED,
        Event.FAIL: Phase.STOPPED,
        Event.END: Phase.IDLE,
        Event.STOP: Phase.STOPPED,
    },
}
# Looking a member up on its enum is slow, and these two events come with every batch.
_FETCH = Event.FETCH
_DELIVER = Event.DELIVER
_KEEPING_SCHEDULER = frozenset({Phase.IDLE, Phase.READY, Phase.FAILED})
_AWAITING_ITERATOR = frozenset({Phase.LOADED, Phase.STARTING})


def phase_after(phase: Phase, event: Event) -> Phase:
    try:
        return TRANSITIONS[phase][event]
    except KeyError:
        raise RuntimeError(
            f"an epoch that is {phase.name} cannot {event.name}. Is one iterator being used by two threads at once?"
        ) from None


class EpochStatus(NamedTuple):
    """An epoch's phase, and its state as of the last delivered batch.

    While a batch is being made, the dataset, the sampler and the generators are ahead of `state`, so a save must not
    read them. `rng_before` holds the generators' states from the start of that `next()`, until a batch is delivered.
    """

    phase: Phase
    state: EpochState
    skip: int = 0  # batches that the next fetch leaves out
    fetches: int = 0  # calls of `next()` in this epoch, not counting any before a load
    rng_before: RngState | None = None

    @property
    def awaits_iterator(self) -> bool:
        """Whether this epoch was loaded and has given no batch since. The loader's newest iterator will resume it."""
        return self.phase in _AWAITING_ITERATOR

    @property
    def can_keep_scheduler(self) -> bool:
        """Whether the prefetched batches can be used, which they cannot once a fetch has been cut short."""
        return self.phase in _KEEPING_SCHEDULER

    @property
    def objects_are_current(self) -> bool:
        """Whether this process's dataset and sampler match `state`, apart from any changes that the user has made.

        It is False while a batch is being made, after an error in making one, and from a load in mid-epoch until the
        next batch.
        """
        return self.rng_before is None and (self.state.finished or not self.awaits_iterator)

    def fetching(self, rng_now: RngState) -> EpochStatus:
        """Begin a fetch, and record `rng_now`, the generators' current states, as `rng_before`.

        If the last fetch failed, its `rng_before` is kept instead, so that a resume retries the failed batch with the
        same random numbers.
        """
        phase = phase_after(self.phase, _FETCH)
        return new_record(EpochStatus, (phase, self.state, self.skip, self.fetches + 1, self.rng_before or rng_now))

    def delivered(self, state: EpochState) -> EpochStatus:
        return new_record(EpochStatus, (phase_after(self.phase, _DELIVER), state, self.skip, self.fetches, None))

    def failed(self) -> EpochStatus:
        return self._replace(phase=phase_after(self.phase, Event.FAIL))

    def ended(self, state: EpochState) -> EpochStatus:
        return EpochStatus(phase_after(self.phase, Event.END), state._replace(finished=True), 0, self.fetches)

    def stopped(self, state: EpochState) -> EpochStatus:
        return self._replace(phase=phase_after(self.phase, Event.STOP), state=state)

    def passed_over(self, skip: int) -> EpochStatus:
        return EpochStatus(phase_after(self.phase, Event.PASS_OVER), self.state, skip)

    def skipping(self, batches: int) -> EpochStatus:
        return self._replace(skip=self.skip + batches)

    def skipped(self, state: EpochState, left: int, rng_now: RngState) -> EpochStatus:
        """Record how far a long `loader.skip()` has got, so that a checkpoint can be taken in the middle of it.

        `state` counts the batches skipped so far, and `left` is how many remain.
        """
        return self._replace(state=state, skip=left, rng_before=rng_now)


class IteratorId(NamedTuple):
    """Identifies one call of `iter(loader)`."""

    generation: int  # Each load or `close()` begins a new generation, and puts older iterators out of date.
    number: int


class PendingSetEpoch(NamedTuple):
    """A `set_epoch` call for an epoch yet to start, with the running epoch's `fetches` and `skip` at that moment."""

    fetches: int
    skip: int


class LoaderStatus(NamedTuple):
    """What a loader keeps from one epoch to the next. In its methods, `current` is the status of the running epoch."""

    next_epoch: int = 0
    pending_set_epoch: PendingSetEpoch | None = None
    pinned_checkpoint: Checkpoint | None = None  # what a save returns while an epoch is being started or loaded
    followed_id: IteratorId = IteratorId(0, 0)  # the iterator that `state_dict()` describes
    late_skip: int = 0  # batches that `skip()` asked for after a `break`, which the next epoch leaves out
    named_loaded_epoch: bool = False  # `set_epoch` has been called with the number of a loaded, unfinished epoch.
    # Nonzero if the next epoch reuses an epoch number, but must not repeat the batches given under that number.
    next_variant: int = 0

    # Questions:

    def is_between_epochs(self, current: EpochStatus) -> bool:
        """Whether the epoch has ended, or `set_epoch` was called for the next with no batch asked for since."""
        if current.state.finished:
            return True
        return (
            self.pending_set_epoch is not None
            and self.pending_set_epoch.fetches == current.fetches
            and not current.awaits_iterator
        )

    def epoch(self, current: EpochStatus) -> int:
        return self.next_epoch if self.is_between_epochs(current) else current.state.config.epoch

    def skip_in_next_epoch(self, current: EpochStatus) -> int:
        """Return how many batches `skip()` has asked to leave out of the next epoch.

        A `skip()` is for the next epoch if it came after the current one ended, or after `set_epoch` for the next.
        """
        if current.state.finished:
            return current.skip
        if self.pending_set_epoch is not None and self.is_between_epochs(current):
            return current.skip - self.pending_set_epoch.skip
        return 0

    def skip_beyond(self, current: EpochStatus) -> int:
        """Return how many batches `skip()` has asked to leave out of the next epoch while the current is unfinished.

        A checkpoint from mid-epoch cannot record that request. Once the current epoch has finished, this returns 0.
        """
        return 0 if current.state.finished else self.skip_in_next_epoch(current)

    def skip_at_start(self, current: EpochStatus) -> int:
        """Return how many batches to skip in an epoch that starts now.

        If `next()` was never called in the current epoch, the new one inherits all the batches that it was to skip.
        """
        if not current.fetches:
            return current.skip
        return max(self.late_skip, self.skip_in_next_epoch(current))

    def names_later_epoch(self, current: EpochStatus) -> bool:
        return self.pending_set_epoch is not None and self.next_epoch > current.state.config.epoch

    def accepts(self, iterator_id: IteratorId) -> bool:
        """Whether that iterator is still usable. One from before a load or a `close()` is not."""
        return iterator_id.generation == self.followed_id.generation

    # Changes:

    def following(self, iterator_id: IteratorId) -> LoaderStatus:
        return self._replace(followed_id=iterator_id)

    def taken_back(self, older: EpochStatus, iterator_id: IteratorId) -> LoaderStatus:
        """Make `state_dict()` describe an older iterator again, whose epoch has the status `older`.

        The next epoch's number is then one more than that epoch's, even if newer iterators have run later epochs.
        """
        return LoaderStatus(older.state.config.epoch + 1, followed_id=iterator_id)

    def back_at(self, earlier: LoaderStatus, was_loaded: bool) -> LoaderStatus:
        """Return to the `earlier` status, to undo a `next(iter(loader))` for example. `followed_id` is not set back."""
        pending = earlier.pending_set_epoch
        # `pending` holds the old `Epoch`'s counts of fetches and skips at the time of a `set_epoch` call. The caller
        # makes a new `Epoch`, which counts from 0, so reset them.
        if pending and not was_loaded:
            pending = PendingSetEpoch(0, 0)
        return LoaderStatus(
            earlier.next_epoch, pending, followed_id=self.followed_id, named_loaded_epoch=earlier.named_loaded_epoch
        )

    def varied(self, variant: int) -> LoaderStatus:
        return self._replace(next_variant=variant)

    def named(self, epoch: int, current: EpochStatus, object_epochs: dict[str, int]) -> LoaderStatus:
        """Record a call of `set_epoch(epoch)`, which normally numbers the next epoch.

        But if an unfinished epoch with that number was just loaded, the call means that epoch, which still resumes.
        """
        if current.awaits_iterator and not current.state.finished and epoch == current.state.config.epoch:
            return self._replace(next_epoch=epoch + 1, pending_set_epoch=None, named_loaded_epoch=True)
        pinned = self.pinned_checkpoint
        pinned = pinned and pinned._replace(next_epoch=epoch, object_epochs=object_epochs)
        return self._replace(
            next_epoch=epoch,
            pending_set_epoch=PendingSetEpoch(current.fetches, current.skip),
            pinned_checkpoint=pinned,
            named_loaded_epoch=False,
        )

    def renumbered(self, current: EpochStatus) -> LoaderStatus:
        """Give the next epoch the same number as the current one, unless `set_epoch` has chosen the next one's number.

        This keeps a `next(iter(loader))` from counting as an epoch.
        """
        return self if self.pending_set_epoch else self._replace(next_epoch=current.state.config.epoch)

    def at_first_fetch(self, current: EpochStatus) -> LoaderStatus:
        """Handle a `set_epoch(n)` that came between `iter()` and the first `next()` of epoch n.

        The call refers to the epoch that has just begun, so the next epoch is n + 1, and not n again.
        """
        if self.next_epoch == current.state.config.epoch and not current.state.batches:
            return self._replace(next_epoch=self.next_epoch + 1, pending_set_epoch=None)
        return self

    def skipping(self, batches: int, current: EpochStatus) -> LoaderStatus:
        pinned = self.pinned_checkpoint
        pinned = pinned and pinned._replace(skip=pinned.skip + batches)
        late_skip = self.late_skip + batches if current.phase is Phase.STOPPED else 0
        return self._replace(pinned_checkpoint=pinned, late_skip=late_skip)

    def pinning(self, pinned_checkpoint: Checkpoint | None) -> LoaderStatus:
        """Have saves return this checkpoint from now on, or the live state again if it is None."""
        return self._replace(pinned_checkpoint=pinned_checkpoint)

    def started(self, epoch: int) -> LoaderStatus:
        return LoaderStatus(next_epoch=epoch + 1, followed_id=self.followed_id)

    def start_failed(self, current: EpochStatus) -> LoaderStatus:
        """Return the status after a new epoch has failed to start.

        If `current` is unfinished, saves read the live state again. If it has finished, they keep returning
        `pinned_checkpoint`, from before the start: the failed start has used up random draws, so a resume from the live
        state would give a different next epoch.
        """
        return self if current.state.finished else self._replace(pinned_checkpoint=None)

    def closed(self) -> LoaderStatus:
        return self._replace(followed_id=IteratorId(self.followed_id.generation + 1, 0))

    def loaded(self, checkpoint: Checkpoint, is_unused: bool) -> LoaderStatus:
        """Return the status after loading `checkpoint`. `is_unused` says that the loader has never been iterated.

        A `set_epoch` from before the load is remembered only on an unused loader, and only if its number is that of the
        checkpoint's current or next epoch.
        """
        still_named = is_unused and self.pending_set_epoch is not None and self.next_epoch == checkpoint.next_epoch
        pending_set_epoch = (
            PendingSetEpoch(0, checkpoint.skip) if still_named and not checkpoint.state.finished else None
        )
        named_loaded_epoch = (
            is_unused and self.pending_set_epoch is not None and self.next_epoch == checkpoint.state.config.epoch
        )
        return LoaderStatus(
            checkpoint.next_epoch,
            pending_set_epoch,
            followed_id=self.followed_id,
            named_loaded_epoch=named_loaded_epoch,
        )
