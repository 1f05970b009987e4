"""Subclasses whose `__iter__` is a generator, and may hold batches back."""

import itertools
import sys

import pytest

from stateful_dataloader import DataLoader, ResumeWarning
from tests.data import HoldsOneBack
from tests.support import resumed

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")


class Further(HoldsOneBack):
    def __iter__(self):
        yield from super().__iter__()


class Filtering(DataLoader):
    def __iter__(self):
        yield from filter(None, super().__iter__())


class Endless(DataLoader):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class SavesItsBuffer(DataLoader):
    held = ()

    def __iter__(self):
        for batch in super().__iter__():
            ready, self.held = self.held, (batch,)
            yield from ready
        ready, self.held = self.held, ()
        yield from ready

    def state_dict(self):
        return {"loader": super().state_dict(), "held": self.held}

    def load_state_dict(self, state):
        super().load_state_dict(state["loader"])
        self.held = state["held"]


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.mark.parametrize("items", [range(6), [0, 1, 1, 1, 0, 2, 2, 1]])
@pytest.mark.parametrize("kind", [HoldsOneBack, Further, Filtering, SavesItsBuffer])
def test_a_state_is_as_of_the_last_batch_that_was_yielded(items, kind):
    loader = kind(items, None)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    for done, state in enumerate(states[:-1], 1):
        assert tuple(resumed(kind(items, None), state)) == batches[done:], done


@pytest.mark.parametrize("named", ["before the save", "after the load", "never"])
def test_a_break_is_a_preemption_unless_a_later_epoch_is_named(named):
    loader, other = (HoldsOneBack(range(9), None, True, seed=1) for _ in range(2))
    whole = list(HoldsOneBack(range(9), None, True, seed=1))
    take(loader, 3)
    if named == "before the save":
        loader.set_epoch(1)
    other.load_state_dict(loader.state_dict())
    if named == "after the load":
        other.set_epoch(1)
    following = loader.peek()
    assert list(other) == (whole[3:] if named == "never" else list(loader))
    assert named != "never" or following == next(iter(loader))


def test_a_look_does_not_take_over_an_endless_loop():
    batches = iter(loader := Endless(range(6), None))
    take(batches, 2)
    next(iter(loader))
    assert take(batches, 7)[-1] == 2
    assert take(resumed(Endless(range(6), None), loader.state_dict()), 2) == [3, 4]


def test_a_batch_that_is_held_over_a_skip_is_warned_of():
    batches = iter(loader := HoldsOneBack(range(9), None))
    next(batches)
    loader.skip(3)
    with pytest.warns(ResumeWarning, match="before a skip"):
        loader.state_dict()


def test_so_is_one_that_is_held_over_an_epochs_end():
    class Both(HoldsOneBack, Endless):
        pass

    batches = iter(loader := Both(range(3), None))
    take(batches, 3)
    with pytest.warns(ResumeWarning, match="from an earlier epoch"):
        loader.state_dict()


@pytest.mark.timeout(20)
def test_a_save_that_interrupts_the_tally_warns_and_does_not_wait_for_it():
    def save(frame, event, argument):  # as a signal handler would
        if event == "c_return" and frame.f_code.co_name in ("note_in", "note_out"):
            loader.state_dict()

    loader = HoldsOneBack(range(3), None)
    sys.setprofile(save)
    try:
        with pytest.warns(ResumeWarning, match="cannot be counted"):
            assert list(loader) == [0, 1, 2]
    finally:
        sys.setprofile(None)
