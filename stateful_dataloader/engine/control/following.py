"""Which iterator the loader's state follows, and which epoch a new iterator begins. It is pure: facts in, a choice out.

Each call of `iter(loader)` begins a *pass*, which owns its whole place: its number, order, position and generators.
Only a stream or a sampler that keeps its position on itself is shared. So the question here is which pass is the
training run's.

    for batch in loader:                 # The state follows this pass.
        ...
        list(islice(loader, 3))          # Now it follows this one, which begins the next epoch and is dropped.
        loader.state_dict()              # The loop is still held, so a save describes that.
                                         # With its second batch from here, the loop has the state back.

A *look* is a pass that is left after one batch, when another follows with no later epoch named. A pass that has run to
its end, or that `set_epoch` named, is an epoch *for good*: no older pass can take the state back from it.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Pass(NamedTuple):
    """All that these rules know of one."""

    number: int = 0  # A newer pass has a higher one.
    given: int = 0  # batches, by this iterator and not before a load
    is_finished: bool = False
    is_held: bool = True  # Its iterator has not been dropped.
    is_named: bool = False
    body: int = 0  # which body of `epochs()` opened it, or 0
    is_aside: bool = False  # It was opened as no epoch, and is never followed.
    is_overtaken: bool = False  # A newer pass is an epoch for good.

    @property
    def is_for_good(self) -> bool:
        return self.is_finished or self.is_named

    @property
    def may_be_a_look(self) -> bool:
        return self.given == 1 and not self.is_finished


class Scope(NamedTuple):
    """What the loader knows as an iterator is opened."""

    body: int = 0  # of `epochs()` that is running, or 0
    is_under_cycle: bool = False  # and the new iterator is not the cycle's own
    is_driven: bool = False  # by an adapter or a cycle, which leaves epochs early on purpose
    names_later_epoch: bool = False  # than that of the pass that is followed
    has_free_look: bool = False  # That pass is the first since a load, or in this body.
    is_first: bool = False  # That pass is the first of a new loader.


class Opening(enum.Enum):
    """What a new iterator begins."""

    NEXT = enum.auto()  # the epoch after that of the pass that is followed, or the one that was loaded
    SAME_NUMBER = enum.auto()  # the same, but under that pass's number
    ANOTHER_TRY = enum.auto()  # likewise, and with other batches even under `seed=`
    AGAIN = enum.auto()  # just what that pass began, which does not count
    ASIDE = enum.auto()  # a pass that changes neither the state nor a later epoch


def opening(followed: Pass, scope: Scope) -> Opening:
    if scope.is_under_cycle:
        return Opening.ASIDE
    if scope.is_driven or scope.names_later_epoch:
        return Opening.NEXT
    is_this_bodys = bool(scope.body) and followed.body == scope.body
    if followed.is_finished or followed.given > 1:
        return Opening.ASIDE if is_this_bodys else Opening.NEXT
    if not followed.given:
        return Opening.SAME_NUMBER if is_this_bodys else Opening.NEXT
    if scope.has_free_look:
        return Opening.AGAIN
    if is_this_bodys:
        return Opening.ANOTHER_TRY
    is_named_by_program = followed.is_named and not followed.body
    return Opening.SAME_NUMBER if scope.is_first or is_named_by_program else Opening.NEXT


def overtakes(followed: Pass, older: Pass) -> bool:
    """Whether `older` has lost the state for good. In one body of `epochs()`, it may yet prove to be the loop."""
    return older.is_overtaken or (followed.is_for_good and not _share_a_body(followed, older))


def may_take_back(other: Pass, followed: Pass) -> bool:
    """By going on, for two batches in a row or to its end."""
    return not other.is_aside and other.number < followed.number and not overtakes(followed, other)


def rivals(followed: Pass, others: Sequence[Pass]) -> list[Pass]:
    """Those that may yet go on, and take the state back."""
    return [other for other in others if other.is_held and not other.is_finished and may_take_back(other, followed)]


def described(followed: Pass, others: Sequence[Pass]) -> Pass:
    """The one that a save describes, before an older one has taken the state back."""
    if followed.is_held:
        return followed
    loops = [each for each in rivals(followed, others) if each.given > (0 if _share_a_body(followed, each) else 1)]
    return max(loops, default=followed)


def is_in_doubt(last: Pass, followed: Pass, body: int) -> bool:
    """Whether a save that describes `followed` may be wrong. `last` has given the last batch, and `body` is running."""
    if last.number == followed.number:
        return False
    if last.is_aside:  # Programs save in their loop, so this pass may be that.
        has_rival = followed.is_held or followed.is_finished
        return last.is_held and not last.is_finished and last.given > (1 if has_rival else 0)
    if _share_a_body(last, followed):  # a look that is held and then its loop, or a loop with a whole pass inside
        return last.is_finished and followed.given == 1
    return not body and last.number < followed.number and overtakes(followed, last)


def _share_a_body(one: Pass, other: Pass) -> bool:
    return bool(one.body) and one.body == other.body
