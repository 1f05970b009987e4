"""A loader's phases, and the steps between them. It is pure: every method returns a new value, and that is all.

An `Epoch` owns one `EpochStatus`, and the `Controller` owns one `LoaderStatus`. Each is replaced in a single store,
so a signal handler or another thread never finds one half changed.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from ...checkpoint.records import Checkpoint, EpochState, RngState, new_record


class Phase(enum.IntEnum):  # whose members hash faster than a plain enum's
    """What an epoch is doing."""

    IDLE = enum.auto()  # It has ended, or none has begun.
    LOADED = enum.auto()  # It is from a checkpoint, and no batch has been asked for.
    STARTING = enum.auto()  # Its first batch has been asked for. After a Ctrl-C, any `next()` tries again.
    READY = enum.auto()  # between two batches
    FETCHING = enum.auto()  # A batch has been asked for. After a Ctrl-C, what was prefetched is thrown away.
    FAILED = enum.auto()  # A dataset's error or a timeout has cost one `next()`, and nothing else.
    STOPPED = enum.auto()  # Its workers are gone, though it has not ended.


class Event(enum.IntEnum):
    """What can happen to one."""

    FETCH = enum.auto()  # `next()` begins
    DELIVER = enum.auto()
    FAIL = enum.auto()
    END = enum.auto()
    STOP = enum.auto()  # `close()`, a load, or the iterator is dropped
    PASS_OVER = enum.auto()  # A loaded epoch had no batch left, and gives way to the next.


# A signal handler can stop an epoch in mid-fetch, so the outcome of a fetch may find it STOPPED or LOADED.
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
_FETCH = Event.FETCH  # Looking a member up on its enum is slow, and these two come with every batch.
_DELIVER = Event.DELIVER
_WITH_SOUND_SCHEDULER = frozenset({Phase.IDLE, Phase.READY, Phase.FAILED})
_AWAITING_ITERATOR = frozenset({Phase.LOADED, Phase.STARTING})


def phase_after(phase: Phase, event: Event) -> Phase:
    try:
        return TRANSITIONS[phase][event]
    except KeyError:
        raise RuntimeError(
            f"an epoch that is {phase.name} cannot {event.name}. Is one iterator being used by two threads at once?"
        ) from None


class EpochStatus(NamedTuple):
    """An epoch's phase and its committed state.

    `rng_before` is set from the start of a `next()` until a batch is delivered. Meanwhile the dataset, the sampler
    and the generators are ahead of `state`, and a checkpoint must not look at them.
    """

    phase: Phase
    state: EpochState
    skip: int = 0  # batches that the next fetch passes over
    fetches: int = 0  # begun in this process
    rng_before: RngState | None = None

    @property
    def awaits_iterator(self) -> bool:
        """It is loaded, and the newest iterator's first `next()` goes on from it."""
        return self.phase in _AWAITING_ITERATOR

    @property
    def has_sound_scheduler(self) -> bool:
        """Nothing has cut a fetch short, so what was prefetched can be used."""
        return self.phase in _WITH_SOUND_SCHEDULER

    @property
    def objects_are_current(self) -> bool:
        """The dataset and the sampler in this process stand where `state` says, or where the user has put them."""
        return self.rng_before is None and (self.state.finished or not self.awaits_iterator)

    def fetching(self, rng_now: RngState) -> EpochStatus:
        """After an error the generators of the first try are kept, so that a checkpoint tries that batch again."""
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
        """Skipped batches are committed as they go, since a skip can take long."""
        return self._replace(state=state, skip=left, rng_before=rng_now)


class IteratorId(NamedTuple):
    """What an iterator is known by."""

    generation: int
    number: int


class PendingSetEpoch(NamedTuple):
    """Where the current epoch stood when `set_epoch` named the next."""

    fetches: int
    skip: int


class LoaderStatus(NamedTuple):
    """What outlasts an epoch. The methods that take an `EpochStatus` want that of the pass that is followed."""

    next_epoch: int = 0
    naming: PendingSetEpoch | None = None  # set if `set_epoch` has been called since the current epoch began
    entry: Checkpoint | None = None  # set while the loader is starting, and served as its checkpoint meanwhile
    newest: IteratorId = IteratorId(0, 0)  # of the iterator that the state follows
    late_skip: int = 0  # asked for once the current epoch had stopped, so only a new one can make it
    names_loaded: bool = False  # `set_epoch` has been called with the number of a loaded, unfinished epoch

    # What it says:

    def is_between_epochs(self, current: EpochStatus) -> bool:
        """An unfinished epoch counts as left once the next is named, until another of its batches is asked for."""
        if current.state.finished:
            return True
        return self.naming is not None and self.naming.fetches == current.fetches and not current.awaits_iterator

    def epoch(self, current: EpochStatus) -> int:
        return self.next_epoch if self.is_between_epochs(current) else current.state.config.epoch

    def skip_in_next_epoch(self, current: EpochStatus) -> int:
        """A skip belongs to the epoch that `epoch` gave when it was asked for."""
        if current.state.finished:
            return current.skip
        if self.naming is not None and self.is_between_epochs(current):
            return current.skip - self.naming.skip
        return 0

    def skip_beyond(self, current: EpochStatus) -> int:
        """The same if the current epoch is unfinished, when a checkpoint has no place for it."""
        return 0 if current.state.finished else self.skip_in_next_epoch(current)

    def skip_at_start(self, current: EpochStatus) -> int:
        """What an epoch that starts now skips: its own, and any that the current one never had the chance to make."""
        if not current.fetches:
            return current.skip
        return max(self.late_skip, self.skip_in_next_epoch(current))

    def names_later_epoch(self, current: EpochStatus) -> bool:
        return self.naming is not None and self.next_epoch > current.state.config.epoch

    def accepts(self, iterator_id: IteratorId) -> bool:
        """False for an iterator that was made before a load or a close."""
        return iterator_id.generation == self.newest.generation

    # What changes it:

    def following(self, iterator_id: IteratorId) -> LoaderStatus:
        return self._replace(newest=iterator_id)

    def taken_back(self, older: EpochStatus, iterator_id: IteratorId) -> LoaderStatus:
        """An older pass has the state again, so the epochs that newer ones began never were."""
        return LoaderStatus(older.state.config.epoch + 1, newest=iterator_id)

    def named(self, epoch: int, current: EpochStatus, object_epochs: dict[str, int]) -> LoaderStatus:
        """After `set_epoch`. The number of a loaded, unfinished epoch means that epoch, and not the next."""
        if current.awaits_iterator and not current.state.finished and epoch == current.state.config.epoch:
            return self._replace(next_epoch=epoch + 1, naming=None, names_loaded=True)
        entry = self.entry and self.entry._replace(next_epoch=epoch, object_epochs=object_epochs)
        return self._replace(
            next_epoch=epoch, naming=PendingSetEpoch(current.fetches, current.skip), entry=entry, names_loaded=False
        )

    def renumbered(self, current: EpochStatus) -> LoaderStatus:
        """The current epoch was only looked at, so the next has its number, unless another has been named."""
        return self if self.naming else self._replace(next_epoch=current.state.config.epoch)

    def at_first_fetch(self, current: EpochStatus) -> LoaderStatus:
        """A `set_epoch` that came between `iter()` and `next()`, with this epoch's own number, meant this epoch."""
        if self.next_epoch == current.state.config.epoch and not current.state.batches:
            return self._replace(next_epoch=self.next_epoch + 1, naming=None)
        return self

    def skipping(self, batches: int, current: EpochStatus) -> LoaderStatus:
        entry = self.entry and self.entry._replace(skip=self.entry.skip + batches)
        late_skip = self.late_skip + batches if current.phase is Phase.STOPPED else 0
        return self._replace(entry=entry, late_skip=late_skip)

    def serving(self, entry: Checkpoint | None) -> LoaderStatus:
        """While one epoch gives way to another the user's objects are in flux, so `entry` is served. None ends that."""
        return self._replace(entry=entry)

    def started(self, epoch: int) -> LoaderStatus:
        return LoaderStatus(next_epoch=epoch + 1, newest=self.newest)

    def start_failed(self, current: EpochStatus) -> LoaderStatus:
        """An unfinished epoch may go on. Otherwise the draws are spent, and only `entry` leads to the same epoch."""
        return self if current.state.finished else self._replace(entry=None)

    def closed(self) -> LoaderStatus:
        return self._replace(newest=IteratorId(self.newest.generation + 1, 0))

    def loaded(self, checkpoint: Checkpoint, is_unused: bool) -> LoaderStatus:
        """On a used loader, a `set_epoch` belongs to the run that the load abandons."""
        still_named = is_unused and self.naming is not None and self.next_epoch == checkpoint.next_epoch
        naming = PendingSetEpoch(0, checkpoint.skip) if still_named and not checkpoint.state.finished else None
        names_loaded = is_unused and self.naming is not None and self.next_epoch == checkpoint.state.config.epoch
        return LoaderStatus(checkpoint.next_epoch, naming, newest=self.newest, names_loaded=names_loaded)
