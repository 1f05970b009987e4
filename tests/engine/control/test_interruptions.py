"""A Ctrl-C, or a switch of threads, at each call that the loader makes as it loads, starts or saves."""

import contextlib
import itertools
import sys
import threading

import pytest

from stateful_dataloader import StatefulDataLoader
from tests import data
from tests.support import cut, global_states, plain, resumed, seed_all, skips_finally, take

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),  # in a finalizer
]

LOADERS = {
    "shuffled": lambda: StatefulDataLoader(data.Numbers(6, noisy=True), 2, shuffle=True),
    "own sampler": lambda: StatefulDataLoader(data.Numbers(6), 2, sampler=data.DeferredSampler(6)),
    "stream": lambda: StatefulDataLoader(data.Rewinding(6, noisy=True), 2),
}
LAST_BATCH, BETWEEN_EPOCHS = 3, 4


@contextlib.contextmanager
def at_call(number, action):
    """Gives a list, which stays empty if this thread makes fewer calls."""
    calls, reached = itertools.count(), []

    def watch(frame, event, argument):
        if (
            event == "call"
            and not skips_finally(frame)
            and "stateful_dataloader" in frame.f_globals["__name__"]
            and next(calls) == number
        ):
            reached.append(frame.f_code.co_name)
            action()

    sys.setprofile(watch)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def ctrl_c():
    raise KeyboardInterrupt


def saved_after(build, batches):
    seed_all(0)
    return cut(build(), batches)[1]


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("batches", [LAST_BATCH, BETWEEN_EPOCHS])
def test_ctrl_c_as_the_epoch_after_a_load_starts_changes_nothing(build, batches):
    def next_epoch(state):
        seed_all(1)
        loader = resumed(build(), state)
        loader.set_epoch(1)
        return loader

    state = saved_after(build, batches)
    expected = plain(next_epoch(state))
    for number in itertools.count(step=11):
        loader, iterator, found = next_epoch(state), None, []
        with at_call(number, ctrl_c) as reached, contextlib.suppress(KeyboardInterrupt):
            iterator = iter(loader)
            found.append(next(iterator).tolist())
        if not reached:
            break
        interrupted = loader.state_dict()
        assert found + plain(loader if iterator is None else iterator) == expected, (number, reached)
        assert found + plain(next_epoch(interrupted)) == expected, (number, reached)
    assert number > 100


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_after_ctrl_c_inside_a_load_the_state_still_follows_the_batches(build):
    state = saved_after(build, 1)
    for number in itertools.count(step=7):
        loader = build()
        with at_call(number, ctrl_c) as reached, contextlib.suppress(KeyboardInterrupt):
            loader.load_state_dict(state, skip_finished_epoch=True)
        if not reached:
            break
        iterator = iter(loader)
        take(iterator, 1)
        later = loader.state_dict()
        rest = plain(iterator)
        assert plain(resumed(build(), later)) == rest, (number, reached)
    assert number > 100


def test_ctrl_c_inside_a_save_leaves_the_program_its_generators():
    loader = StatefulDataLoader(data.Counting(6, noisy=True), 2)
    take(iterator := iter(loader), 2)
    before = global_states()
    for number in itertools.count():
        with at_call(number, ctrl_c) as reached, contextlib.suppress(KeyboardInterrupt):
            loader.state_dict()
        assert global_states() == before, (number, reached)
        if not reached:
            break
    assert number > 100
    assert len(plain(iterator)) == 1


def test_a_batch_that_is_delivered_while_another_thread_saves_does_not_tear_the_state():
    def race(number):
        paused, delivered, states = threading.Event(), threading.Event(), []

        def save():
            with at_call(number, lambda: (paused.set(), delivered.wait(30))):
                states.append(loader.state_dict())
            paused.set()

        class Raced(data.Numbers):
            def __getitem__(self, index):
                if index == 2 and not paused.is_set():
                    saver.start()
                    paused.wait(30)
                return super().__getitem__(index)

        saver = threading.Thread(target=save)
        loader = StatefulDataLoader(Raced(5, noisy=True))
        iterator = iter(loader)
        batches = take(iterator, 3)
        delivered.set()
        saver.join()
        batches += plain(iterator)
        return plain(resumed(StatefulDataLoader(Raced(5, noisy=True)), states[0])) in (batches[2:], batches[3:])

    assert [number for number in range(90) if not race(number)] == []
