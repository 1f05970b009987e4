"""Which pass is followed, and what a new iterator begins, as tables."""

import pytest

from stateful_dataloader.engine.control import following
from stateful_dataloader.engine.control.following import Opening, Pass, Scope

LOOK = Pass(1, given=1, is_held=False)
LOOP = Pass(1, given=5)
WHOLE = Pass(1, given=9, is_finished=True)
UNUSED = Pass(1)
BODY = Scope(body=7)


def in_body(each):
    return each._replace(body=7, is_named=True)


@pytest.mark.parametrize(
    ("followed", "scope", "expected"),
    [
        (WHOLE, Scope(), Opening.NEXT),
        (LOOP, Scope(has_free_look=True), Opening.NEXT),
        (UNUSED, Scope(is_first=True), Opening.NEXT),
        (LOOK, Scope(), Opening.NEXT),
        (LOOK, Scope(is_first=True), Opening.SAME_NUMBER),
        (LOOK._replace(is_named=True), Scope(), Opening.SAME_NUMBER),
        (in_body(LOOK), Scope(), Opening.NEXT),
        (LOOK._replace(is_held=True), Scope(is_first=True), Opening.SAME_NUMBER),
        (LOOK._replace(is_finished=True), Scope(is_first=True), Opening.NEXT),
        (LOOK, Scope(has_free_look=True), Opening.AGAIN),
        (LOOK, Scope(has_free_look=True, names_later_epoch=True), Opening.NEXT),
        (LOOK, Scope(has_free_look=True, is_driven=True), Opening.NEXT),
        (WHOLE._replace(body=6), BODY, Opening.NEXT),
        (in_body(LOOK), BODY._replace(has_free_look=True), Opening.AGAIN),
        (in_body(LOOK), BODY, Opening.ANOTHER_TRY),
        (in_body(UNUSED), BODY, Opening.SAME_NUMBER),
        (in_body(LOOP), BODY, Opening.ASIDE),
        (in_body(WHOLE), BODY, Opening.ASIDE),
        (in_body(WHOLE), BODY._replace(names_later_epoch=True), Opening.NEXT),
        (LOOK, Scope(is_under_cycle=True), Opening.ASIDE),
    ],
)
def test_what_a_new_iterator_begins(followed, scope, expected):
    assert following.opening(followed, scope) is expected


LEFT = Pass(2, given=3, is_held=False)


@pytest.mark.parametrize(
    ("older", "newer", "may_take_back", "is_described", "is_in_doubt"),
    [
        (LOOP, LEFT, True, True, False),
        (LOOP, LEFT._replace(is_held=True), True, False, False),
        (LOOP._replace(given=1), LEFT, True, False, False),
        (LOOP._replace(is_held=False), LEFT, True, False, False),
        (LOOP, LEFT._replace(is_finished=True), False, False, True),
        (LOOP, LEFT._replace(is_named=True), False, False, True),
        (LOOP._replace(is_overtaken=True), LEFT, False, False, True),
        (LOOP._replace(is_aside=True), LEFT, False, False, True),
        (LOOP._replace(is_aside=True, given=1), LEFT, False, False, True),
        (LOOP._replace(is_aside=True, given=1), LEFT._replace(is_held=True), False, False, False),
        (LOOP._replace(is_aside=True, is_held=False), LEFT, False, False, False),
        (LOOP._replace(number=3), LEFT, False, False, False),
        (in_body(LOOP._replace(given=1)), in_body(LEFT), True, True, False),
        (in_body(LOOP._replace(given=1)), in_body(LEFT._replace(is_finished=True)), True, True, False),
    ],
)
def test_an_older_pass(older, newer, may_take_back, is_described, is_in_doubt):
    assert following.may_take_back(older, newer) == may_take_back
    assert following.described(newer, [older]) == (older if is_described else newer)
    assert following.is_in_doubt(older, newer, body=0) == is_in_doubt


def test_of_several_older_passes_the_newest_is_described():
    assert following.described(LEFT._replace(number=4), [LOOP, LOOP._replace(number=3), LEFT]).number == 3


def test_a_whole_pass_after_one_batch_of_a_body_leaves_doubt():
    assert following.is_in_doubt(in_body(WHOLE._replace(number=2)), in_body(LOOP._replace(given=1)), body=7)
