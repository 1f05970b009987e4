"""Pure functions that decide which iterator's position `state_dict()` saves, and which epoch a new iterator begins.

Each call of `iter(loader)` begins a *pass*, with its own epoch number, order, position and generators. Passes share
only a stream or a sampler that stores its position in its own attributes. So the one question is which pass is the
training loop. `state_dict()` saves the position of that pass, and is said to *follow* it:

    for batch in loader:                 # This pass is followed.
        ...
        list(islice(loader, 3))          # Now this one is followed. It begins the next epoch, and is dropped.
        loader.state_dict()              # The outer loop can still go on, so the save describes that loop.
                                         # After two more batches in a row, the outer loop is followed again.

A *look* is a pass that gives one batch, as in `next(iter(loader))`, and is succeeded by another with no `set_epoch` for
a later epoch in between. A pass is *final* if it has run to its end or had `set_epoch` called for it. After a final
pass, older ones are not followed again.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Pass(NamedTuple):
    """The facts about one *pass*, or call of `iter(loader)`, that decide whether `state_dict()` describes it."""

    number: int = 0  # A newer pass has a higher number.
    given: int = 0  # batches that this iterator has returned, without those from before a load
    is_finished: bool = False
    is_held: bool = True  # The training script still holds a reference to its iterator.
    is_named: bool = False  # `set_epoch` was called for it.
    body: int = 0  # which iteration of a `for ... in loader.epochs(n)` loop opened it, counted from 1, or 0 if none
    is_aside: bool = False  # It is an extra pass, such as an evaluation, which `state_dict()` never describes.
    # A newer pass has run to its end or had `set_epoch` called for it, so `state_dict()` never describes this again.
    is_overtaken: bool = False

    @property
    def is_final(self) -> bool:
        return self.is_finished or self.is_named

    @property
    def may_be_a_look(self) -> bool:
        return self.given == 1 and not self.is_finished


class Scope(NamedTuple):
    """The circumstances of a call of `iter(loader)`, which decide the epoch that the new iterator begins.

    The *followed* iterator is the earlier one whose position `state_dict()` has been saving so far.
    """

    body: int = 0  # which iteration of a `for ... in loader.epochs(n)` loop is running, counted from 1, or 0 if none
    is_under_cycle: bool = False  # The loader's `cycle()` is running, but the new iterator is opened by other code.
    # `cycle()` or a training framework opens the new iterator. They leave an epoch early only on purpose, so the
    # previous iterator counts as an epoch even if it gave just one batch.
    is_driven: bool = False
    names_later_epoch: bool = False  # `set_epoch` was called with a higher number than the followed iterator's epoch.
    # The followed iterator is the first since a load, or in this iteration of `epochs()`. If it gave just one batch, as
    # in `next(iter(loader))`, it is undone, and the new iterator gives that batch again.
    has_free_look: bool = False
    is_first: bool = False  # The followed iterator is the first of a new loader.


class Opening(enum.Enum):
    """What a new iterator begins. The *followed* iterator is the one that `state_dict()` has described so far."""

    NEXT = enum.auto()  # the epoch after the followed iterator's, or the epoch that was loaded
    SAME_NUMBER = enum.auto()  # a new epoch that reuses the followed iterator's epoch number
    ANOTHER_TRY = enum.auto()  # a new epoch that reuses that number, and has other batches even under `seed=`
    AGAIN = enum.auto()  # exactly the epoch that the followed iterator began, which is undone first
    ASIDE = enum.auto()  # an extra loop, such as an evaluation, that changes neither the state nor any later epoch


def opening(followed: Pass, scope: Scope) -> Opening:
    """Return what a new iterator begins. `followed` is the iterator that `state_dict()` has described so far."""
    if scope.is_under_cycle:
        return Opening.ASIDE
    if scope.is_driven or scope.names_later_epoch:
        return Opening.NEXT
    is_in_same_body = bool(scope.body) and followed.body == scope.body
    if followed.is_finished or followed.given > 1:
        return Opening.ASIDE if is_in_same_body else Opening.NEXT
    if not followed.given:
        return Opening.SAME_NUMBER if is_in_same_body else Opening.NEXT
    # The last iterator gave just one batch, so take it for a `next(iter(loader))` and not for a training loop.
    if scope.has_free_look:
        return Opening.AGAIN
    if is_in_same_body:
        return Opening.ANOTHER_TRY
    is_named_by_program = followed.is_named and not followed.body
    return Opening.SAME_NUMBER if scope.is_first or is_named_by_program else Opening.NEXT


def overtakes(followed: Pass, older: Pass) -> bool:
    """Whether `state_dict()` can never go back to saving the position of the iterator `older`.

    That is so once a newer iterator, such as `followed`, has run to its end or had `set_epoch` called for it. But not
    if both were opened in one iteration of a `loader.epochs()` loop, since `older` may then be the training loop.
    """
    return older.is_overtaken or (followed.is_final and not _share_a_body(followed, older))


def may_take_back(other: Pass, followed: Pass) -> bool:
    """Whether `state_dict()`, which now saves the position of `followed`, may switch back to the iterator `other`.

    The switch happens when `other` gives two batches in a row, or runs to its end.
    """
    return not other.is_aside and other.number < followed.number and not overtakes(followed, other)


def rivals(followed: Pass, others: Sequence[Pass]) -> list[Pass]:
    """Return the iterators older than `followed` that the script can still read, and `state_dict()` may return to."""
    return [other for other in others if other.is_held and not other.is_finished and may_take_back(other, followed)]


def described(followed: Pass, others: Sequence[Pass]) -> Pass:
    """Return the iterator whose position to save.

    Normally that is `followed`, the one saved so far. If the script has dropped it, prefer the newest of the older
    iterators that can still go on and have given enough batches to be a training loop.
    """
    if followed.is_held:
        return followed
    loops = [each for each in rivals(followed, others) if each.given > (0 if _share_a_body(followed, each) else 1)]
    return max(loops, default=followed)


def is_in_doubt(last: Pass, followed: Pass, body: int) -> bool:
    """Whether a save that describes the iterator `followed` may have missed the real training loop.

    `last` is the iterator that gave the latest batch. `body` is the running iteration of `epochs()`, or 0 if none.
    """
    if last.number == followed.number:
        return False
    # `last` was taken for an extra loop, such as an evaluation. But scripts save inside their training loop, so if the
    # save comes in the middle of `last`, that may be the training loop after all.
    if last.is_aside:
        has_rival = followed.is_held or followed.is_finished
        return last.is_held and not last.is_finished and last.given > (1 if has_rival else 0)
    # In one iteration of `epochs()`, `followed` gave one batch and then `last` ran to its end. Either may be the
    # training loop, with the other only inspecting the data.
    if _share_a_body(last, followed):
        return last.is_finished and followed.given == 1
    return not body and last.number < followed.number and overtakes(followed, last)


def _share_a_body(one: Pass, other: Pass) -> bool:
    return bool(one.body) and one.body == other.body
