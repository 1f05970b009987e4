"""Batches that the program only looked at before its loop, and what is to be done about them.

To torch's loader a look is an epoch that was left early. A loop over `range(loader.epoch, n)` would then be one epoch
behind the loader, and after a load the look would use up the interrupted epoch.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

from ..checkpoint.records import EpochState
from .lifecycle import EpochStatus, LoaderStatus
from .origin import Origin

MAX_LOOKED_AT = 16  # batches, beyond which it was training

LOOK_UNDONE = "What was taken since the load counts as a look, and this loop gets it again. loader.peek() is for that."
PASS_UNDONE = (
    "epochs() starts from where the loader was built or loaded: the batches that it has given since do not count."
)
MAY_BE_A_LOOK = (
    "The first iterator was left early, and this loop starts the next epoch: as after any `break`, the rest of "
    "the last is dropped, and loader.epoch moves on. If that was only a look at a batch, a resume can lose up to an "
    "epoch. Look with loader.peek(), or loop with `for epoch in loader.epochs(n)`, which undoes any look."
)


class Verdict(enum.Enum):
    """On the unfinished epoch that a new iterator takes over from."""

    BREAK = enum.auto()
    UNDO = enum.auto()  # a look
    RENUMBER = enum.auto()  # a further look, whose number the new epoch gets
    WARN = enum.auto()  # It cannot be told.
    WARN_AT_SAVE = enum.auto()  # Nor can it, but the program has shown no interest in epochs so far.


class Looks:
    """Records what the program has done since the origin, and judges it. It changes nothing else."""

    def __init__(self) -> None:
        self.is_in_epoch_body = False  # of a loop over `epochs()`
        self.is_driven = False  # by a framework's adapter, which leaves epochs early on purpose and counts them itself
        self._has_used_epochs = False
        self.begin(is_loaded=False)

    def begin(self, is_loaded: bool, is_claimed: bool = False) -> None:
        """The next iterator is the first again. `is_claimed` if one of the loader's own loops is making it."""
        self.origin: Origin | None = None
        self.has_undone = False  # Once is enough: a program that looks at every step must not get one batch for ever.
        self._is_loaded = is_loaded
        self._is_claimed = is_claimed
        self._iterators = self._batches = 0
        self._has_ended_epoch = self._is_after_epoch = False
        self._was_read_earlier = self._was_just_read = False  # `loader.epoch`, before and since the last batch

    @property
    def needs_origin(self) -> bool:
        return not self._iterators and (self._is_loaded or self.is_in_epoch_body or not self._is_claimed)

    def note_read(self) -> None:
        self._was_just_read = True

    def note_iterator(self) -> None:
        self._iterators += 1
        self._was_read_earlier |= self._was_just_read
        self._was_just_read = False

    @property
    def is_watching(self) -> bool:
        limit = 1 if self._is_claimed else MAX_LOOKED_AT
        return self.origin is not None and self._batches <= limit and not self._has_ended_epoch

    def watcher(self) -> Callable[[EpochState], bool] | None:
        """To be called after each batch, for as long as it returns True."""
        return self._note_batch if self.is_watching else None

    def _note_batch(self, state: EpochState) -> bool:
        self._batches += 1
        if self.origin is not None and self.is_watching:
            self.origin.note_left(state, is_first_batch=self._batches == 1)
        elif self.origin is not None:
            self.origin.lose_track()
        self._was_read_earlier |= self._was_just_read
        self._was_just_read = False
        return self.is_watching

    @property
    def trailing(self) -> Origin | None:
        """The way back from a look in the body of `epochs()`, after its loop over batches."""
        is_one_look = self._is_after_epoch and self._iterators == 1 and self.is_watching
        return self.origin if is_one_look and self.is_in_epoch_body else None

    def note_end(self, state: EpochState) -> None:
        if self.is_in_epoch_body:
            self.begin(is_loaded=False, is_claimed=True)
            self._is_after_epoch = True
            return
        if self.origin is not None and (self._has_ended_epoch or self._is_claimed):
            self.origin.lose_track()
        elif self.origin is not None:
            self.origin.note_left(state)
        self._has_ended_epoch = True

    def note_save(self) -> None:
        """What is more than a look, and is saved, is training."""
        if not self.is_watching:
            self.origin = None

    def note_open(self, state: EpochState) -> None:
        """`iter()` is about to return."""
        if self.origin is not None and self._iterators == 1:
            self.origin.note_left(state)
        elif self.origin is not None and not self.is_watching:
            self.origin.lose_track()

    def claim(self, undoes_any: bool) -> Origin | None:
        """At the start of one of the loader's own loops: the origin, if the loader is to go back there."""
        is_first_use = undoes_any and not self._has_used_epochs
        self._has_used_epochs = True
        return self.origin if not self._is_claimed and (is_first_use or self.is_watching) else None

    def judge(self, loader: LoaderStatus, current: EpochStatus) -> Verdict:
        """On `current`, as a new iterator is made."""
        if self.is_driven or current.state.finished or current.awaits_iterator or not current.fetches:
            return Verdict.BREAK
        is_named = loader.naming is not None
        if is_named and loader.next_epoch != current.state.config.epoch:
            return Verdict.BREAK
        took_one = current.fetches == 1
        is_first = self._iterators == 1 and self.is_watching
        is_loaded = is_first and self._is_loaded
        is_inside = is_loaded and self.origin is not None and not self.origin.checkpoint.state.finished
        if self.is_in_epoch_body and took_one:  # It is the loop in the body that the epoch is for.
            return Verdict.UNDO if is_first and not self.has_undone else Verdict.RENUMBER
        if self._is_claimed or not self.is_watching:
            return Verdict.BREAK
        # A loop that counts by `loader.epoch` reads it before its first batch. So this one is only about to begin.
        begins_now = self._was_just_read and not self._was_read_earlier
        if is_loaded and begins_now and (took_one or is_named) and not self.has_undone:
            return Verdict.UNDO
        if is_named:  # It starts that epoch again, under its own number.
            return Verdict.WARN if is_inside and took_one else Verdict.BREAK
        if begins_now or (is_first and took_one and (is_inside or self._was_read_earlier)):
            return Verdict.WARN
        return Verdict.WARN_AT_SAVE if is_first and took_one else Verdict.BREAK
