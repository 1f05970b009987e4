"""The batch that `peek()` makes early in mid-epoch, and whether it is still right when the loop asks for it.

loader.peek()             # `make` fetches batch 5, and the random generators are then set back.
next(batches)             # `take` accepts that batch, and advances the generators as if it had been made just now.
loader.peek()             # Makes batch 6, which draws from torch's generator.
torch.manual_seed(1)      # Batch 6 would now come out differently, so `take` refuses it, and it is made again.
"""

from __future__ import annotations

from typing import NamedTuple

from ...checkpoint.generators import GLOBAL_NAMES, States
from ..user_state.changes import LONGEST_WATCHED, ContentsWatch
from .builder import EpochBuilder
from .scheduler import Delivery, FetchError, Scheduler

_PEEKED_TOO_EARLY = (
    "peek() may have changed the data: it made a batch early, and the dataset was changed after that. That batch could "
    "not be made a second time, so it lacks the change. Change the dataset before you call peek()."
)


class Peeked(NamedTuple):
    """A batch, error or end (None) that `peek()` fetched early, with the generators' states before and after."""

    outcome: Delivery | FetchError | None
    before: States
    after: States
    can_be_remade: bool  # True if making it changed nothing but the generators


class EarlyBatch:
    """Makes one epoch's next batch before it is due, and keeps it."""

    def __init__(self, builder: EpochBuilder) -> None:
        self._builder = builder
        self._rng = builder.rng
        self._peeked: Peeked | None = None
        self._contents: ContentsWatch | None = None  # Without workers, this notices later changes to the dataset.

    def is_safe(self, scheduler: Scheduler, runs_users_code: bool) -> bool:
        """Whether the next batch can be made early for `peek()` without changing any random number in the run."""
        data = self._rng.data
        if runs_users_code and data is not None and (data.notes.shared or not data.program.may_swap):
            return False
        # If `generator=` is torch's global generator, `RandomSampler` draws from it once more as it runs out. Peeking
        # could make that draw happen earlier than it otherwise would.
        reader = scheduler.reader
        return not (self._rng.given.global_name and reader) or reader.may_run_ahead() or reader.state.overrun

    def read_generators(self) -> States:
        """Return the states of all the generators that making a batch may draw from."""
        return self._rng.read() | self._rng.cuda.read()

    def make(self, scheduler: Scheduler, before: States) -> None:
        """Fetch the next batch. `before` has the generators' present states."""
        # Workers have their own copies of the dataset, so later changes to the trainer's cannot affect this batch.
        if scheduler.config.num_workers:
            self._peeked = Peeked(scheduler.next(), before, self.read_generators(), can_be_remade=False)
            return
        roots = self._builder.objects.dataset.search.roots
        contents = self._contents = self._contents or ContentsWatch(roots, enters_globals=True)
        contents.note(longest=LONGEST_WATCHED)
        outcome = scheduler.next()
        is_seekable = scheduler.reader is not None and scheduler.reader.batching.seekable is not None
        can_be_remade = is_seekable and not (contents.has_changed() or contents.has_iterator())
        contents.note(longest=LONGEST_WATCHED)
        self._peeked = Peeked(outcome, before, self.read_generators(), can_be_remade)

    def look(self, now: States) -> Peeked | None:
        """Return the batch that `peek()` made, or None if there is none or the loop would now get a different one."""
        peeked = self._peeked
        return peeked if peeked is not None and self._holds(peeked, now) else None

    def pop(self) -> Peeked | None:
        peeked, self._peeked = self._peeked, None
        return peeked

    def take(self, peeked: Peeked) -> bool:
        """If `peeked` is still the right next batch, advance the generators as making it did, and return True."""
        if not self._holds(peeked, self.read_generators()):
            return False
        drawn = {name: state for name, state in peeked.after.items() if peeked.before.get(name) != state}
        data = self._rng.data
        self._rng.write({name: state for name, state in drawn.items() if name not in GLOBAL_NAMES})
        self._rng.cuda.write(drawn)
        if data is not None:
            data.advance_to(data.own | {name: drawn[name] for name in GLOBAL_NAMES.intersection(drawn)}, data.own)
        return True

    def _holds(self, peeked: Peeked, now: States) -> bool:
        """Whether a peeked batch is still the next one. The script may have seeded, or changed the dataset, since."""
        if self._contents is not None and peeked.outcome is not None and self._contents.has_changed():
            if peeked.can_be_remade:
                return False
            self._builder.warn.log(_PEEKED_TOO_EARLY)
        return all(now.get(name) == state for name, state in peeked.before.items() if peeked.after.get(name) != state)
