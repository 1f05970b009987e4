"""The two oracles: the run that was never interrupted, and torch's own loader."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.checkpoint.worker_state import MAX_TAILS
from tests import data
from tests.recipes import MAP_STYLE, TORCH_ORDERS, recipes
from tests.support import cut, epochs, global_states, plain, resumed, seed_all, take, through_disk

# A correct resume never warns. An epoch that is left after one batch may have been a look, and that is said.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "error::stateful_dataloader.ResumeWarning",
        "ignore:All workers draw the same",
        "ignore:The first iterator was left early",
        "ignore:The state does not hold the skip",
    ),
]

BREAKS = ("leave", "new_epoch", "break_and_name_the_next_epoch")
REPLAYED = (data.Stream, data.JitteredStream, data.ShufflesAndJitters, data.HidesRewinding, data.HidesDeferred)


class Job:
    """A training program with global generators of its own, as if in a process of its own."""

    def __init__(self, recipe, seed, state=None, **changes):
        seed_all(seed)
        self.loader, self.iterator = recipe.build(seed, **changes), None
        self.get_iterator = iter
        self.kept = []
        self.since_load = 0
        if state:
            self.loader.load_state_dict(state)
        self._park()

    def _park(self):
        self.generators = random.getstate(), np.random.get_state(), torch.get_rng_state()

    @contextlib.contextmanager
    def running(self):
        random.setstate(self.generators[0])
        np.random.set_state(self.generators[1])
        torch.set_rng_state(self.generators[2])
        yield
        self._park()

    def do(self, action):
        with self.running():
            return getattr(self, action)()

    def open(self):
        if self.iterator is None:
            self.iterator = self.get_iterator(self.loader)

    def next(self):
        self.open()
        batch = next(self.iterator, None)
        self.since_load += batch is not None
        if batch is None:
            self.iterator = None
        return None if batch is None else batch.tolist(), self.loader.progress

    def new_epoch(self):
        self.iterator = None
        self.open()
        return self.loader.progress

    def break_and_name_the_next_epoch(self):
        self.iterator = None
        self.loader.set_epoch(self.loader.epoch + 1)
        named = self.loader.progress[:3]
        self.open()
        return named, self.loader.progress

    def leave(self):
        self.iterator = None

    def set_epoch(self):
        self.loader.set_epoch(self.loader.epoch + 2)

    def set_epoch_zero(self):
        self.loader.set_epoch(0)

    def skip(self):
        self.loader.skip(2)

    def dropout(self):
        data.noise()

    def peek(self):
        before = global_states()
        try:
            self.peeked = self.loader.peek().tolist()
        except ValueError as error:
            assert "no batch to peek at" in str(error)
        assert global_states() == before

    def save(self):
        return through_disk(self.loader.state_dict())


class Lifetime(RuleBasedStateMachine):
    """One job runs unbroken. Another does the same things, but is saved, restarted and rolled back."""

    workers = (0,)
    unbroken = broken = None

    @initialize(choose=st.data())
    def start(self, choose):
        self.recipe = choose.draw(recipes(self.workers))
        self.begin(self.recipe)

    def begin(self, unbroken_recipe):
        self.unbroken, self.broken = Job(unbroken_recipe, 0), Job(self.recipe, 0)
        self.history, self.saved, self.restarts = [], None, 0
        self.in_pass = self.just_loaded = self.has_drawn = False

    def may_break(self):
        """One batch after a load would be a look."""
        return not self.just_loaded and self.broken.since_load != 1

    def both(self, action):
        result = self.unbroken.do(action)
        assert self.broken.do(action) == result
        self.history.append((action, result))
        return result

    @rule(count=st.integers(1, 6))
    def next(self, count):
        for _ in range(count):
            batch, _ = self.both("next")
            self.in_pass, self.just_loaded = batch is not None, False
            self.has_drawn |= self.in_pass

    @precondition(may_break)
    @rule()
    def break_and_start_the_next_epoch(self):
        self.both("new_epoch")
        self.in_pass = True

    @precondition(lambda self: self.in_pass and not self.just_loaded)
    @rule()
    def break_and_name_the_next_epoch(self):
        self.broken.kept.append(self.broken.iterator)  # Only the unbroken job's is collected.
        self.both("break_and_name_the_next_epoch")
        self.broken.kept.clear()

    @precondition(lambda self: not self.in_pass)
    @rule(action=st.sampled_from(["set_epoch", "set_epoch_zero"]))
    def set_epoch(self, action):
        # After a load, an empty loop was a look if its epoch is then named, so that epoch does not start afresh.
        if action == "set_epoch" or self.just_loaded or self.broken.since_load or not (self.saved or self.restarts):
            self.both(action)

    @rule()
    def skip(self):
        self.both("skip")

    @precondition(lambda self: self.just_loaded and self.in_pass)
    @rule()
    def make_an_iterator_that_a_newer_one_overtakes(self):
        self.broken.do("open")
        self.broken.kept.append(self.broken.iterator)
        self.broken.iterator = None

    @precondition(lambda self: self.just_loaded and not self.in_pass)
    @rule()
    def restart_between_iter_and_next(self):
        self.broken.do("open")
        self.both("skip")
        self.restart_from(self.broken.do("save"))

    @rule()
    def get_iterators_as_a_subclass_does(self):
        self.broken.get_iterator = lambda loader: loader._get_iterator()

    def can_peek(self):
        return self.recipe.options["snapshot_every_n_steps"] and self.is_within_reach()

    def is_within_reach(self):
        # A stream that counts its epochs is refused after more of them without a snapshot than a state has tails.
        ended = sum(action in BREAKS or (action == "next" and not result[0]) for action, result in self.history)
        has_snapshots = self.has_drawn and self.recipe.dataset is not data.HidesDeferred
        return has_snapshots or ended < MAX_TAILS - 2

    @precondition(can_peek)
    @rule(then_next=st.booleans())
    def peek(self, then_next):
        self.broken.peeked = None
        self.broken.do("peek")
        if then_next:
            self.next_is_the_peeked_one()

    def next_is_the_peeked_one(self):
        self.next(1)
        [batch, _] = self.history[-1][1]
        assert batch in (self.broken.peeked, None)

    @precondition(lambda self: self.in_pass and self.may_break() and self.can_peek())
    @rule(peeks_first=st.booleans())
    def break_and_peek(self, peeks_first):
        if peeks_first:
            self.broken.do("peek")
        self.both("leave")
        self.broken.peeked = None
        self.broken.do("peek")
        self.break_and_start_the_next_epoch()
        self.next_is_the_peeked_one()

    @precondition(lambda self: self.has_drawn)
    @rule()
    def dropout(self):
        self.both("dropout")

    def can_be_saved(self):
        # Until the first batch, the data's generators follow the program's.
        return self.has_drawn and self.is_within_reach()

    @precondition(can_be_saved)
    @rule()
    def save(self):
        self.saved = self.broken.do("save"), len(self.history)

    @precondition(can_be_saved)
    @rule(after_break=st.booleans())
    def restart(self, after_break):
        progress = self.broken.loader.progress
        is_inside = self.recipe.dataset in MAP_STYLE and progress.batches < (progress.total_batches or 0) - 1
        if after_break and is_inside:  # With no batch left, the next epoch would start.
            self.broken.iterator = None
        self.restart_from(self.broken.do("save"))

    @precondition(lambda self: self.can_be_saved() and self.in_pass and not self.just_loaded)
    @rule(count=st.integers(1, 4), with_dropout=st.booleans())
    def read_ahead_and_restart_from_before(self, count, with_dropout):
        batch, progress = self.both("next")
        self.in_pass = batch is not None
        ahead = []
        while self.in_pass and len(ahead) < count:
            ahead.append(self.both("next"))
            self.in_pass = ahead[-1][0] is not None
            if with_dropout:
                self.both("dropout")
        if ahead:
            with self.broken.running():
                state = self.broken.loader.state_dict(after_batch=progress.batches)
            self.restart_from(through_disk(state))
            assert [self.broken.do("next") for _ in ahead] == ahead
            self.just_loaded = False

    @precondition(lambda self: self.saved)
    @rule(same_loader=st.booleans())
    def load_and_catch_up(self, same_loader):
        state, position = self.saved
        actions = [action for action, _ in self.history[position:] if action == "next" or action in BREAKS]
        given = itertools.takewhile(lambda each: each[0] not in BREAKS, self.history[position:])
        if set(actions) & set(BREAKS) and sum(action == "next" and bool(result[0]) for action, result in given) < 2:
            return  # Straight after a load, `iter()` continues the saved pass, and one batch is a look.
        batchless = itertools.takewhile(lambda each: each[0] != "next" or not each[1][0], self.history[position:])
        if {"next", "set_epoch_zero"} <= {action for action, _ in batchless}:
            return  # So is an empty loop whose epoch is then named.
        # Without snapshots, nothing can take a used dataset back to how it began.
        if same_loader and self.recipe.options["snapshot_every_n_steps"]:
            with self.broken.running():
                self.broken.loader.load_state_dict(state)
            self.broken.iterator, self.broken.since_load = None, 0
        else:
            self.restart_from(state)
        for action, result in self.history[position:]:
            assert self.broken.do(action) == result
        self.just_loaded = "next" not in actions

    def restart_from(self, state):
        self.broken.loader.close()
        self.restarts += 1
        self.broken, self.just_loaded = Job(self.recipe, self.restarts, state), True

    def teardown(self):
        if self.unbroken:
            try:
                self.next(6)
            finally:
                self.unbroken.loader.close()
                self.broken.loader.close()


class LifetimeWithWorkers(Lifetime):
    workers = (1, 2, 3)


@pytest.mark.timeout(3600 if settings().max_examples > 100 else 300)
@pytest.mark.parametrize(("machine", "share"), [(Lifetime, 5), (LifetimeWithWorkers, 1)])
def test_a_job_that_is_restarted_at_will_gets_the_batches_of_the_unbroken_one(machine, share):
    run_state_machine_as_test(machine, settings=settings(max_examples=share * settings().max_examples))


@given(recipes(), st.integers(0, 2), st.integers(1, 12))
def test_resume_at_any_cut_gives_the_rest_of_the_epoch_and_the_next(recipe, epoch, batches):
    seed_all(0)
    with recipe.build() as loader:
        epochs(loader, epoch)
        iterator = iter(loader)
        delivered = take(iterator, batches)
        state = through_disk(loader.state_dict())
        expected = ([plain(iterator)] if len(delivered) == batches else []) + epochs(loader, 2)
    seed_all(1)
    with resumed(recipe.build(1), state) as loader:
        assert epochs(loader, len(expected)) == expected


def named_loop(loader, start, names_late=False):
    for number in range(start, 3):
        iterator = iter(loader) if names_late and number == start else None  # as Lightning does after a load
        loader.set_epoch(number)
        yield from ((number, batch.tolist()) for batch in (loader if iterator is None else iterator))


@given(recipes(), st.integers(0, 1), st.booleans())
def test_a_loop_that_names_its_epoch_from_its_steps_resumes_from_an_epochs_last_step(recipe, epoch, names_late):
    seed_all(0)
    with recipe.build() as loader:
        steps = [(number, batch, loader.state_dict()) for number, batch in named_loop(loader, 0)]
    done = [step for step in steps if step[0] <= epoch]
    assume(done and done[-1][0] == epoch)
    seed_all(1)
    with resumed(recipe.build(1), through_disk(done[-1][2])) as loader:
        assert list(named_loop(loader, epoch + 1, names_late)) == [step[:2] for step in steps[len(done) :]]


@given(recipes(workers=(1, 2)), st.integers(0, 12))
def test_the_order_of_samples_does_not_depend_on_the_number_of_persistent_workers(recipe, batches):
    assume(recipe.dataset in MAP_STYLE)

    def order(loader, count):
        return [np.asarray(batch)[..., 0].tolist() for epoch in epochs(loader, count) for batch in epoch]

    seed_all(0)
    with recipe.build(persistent_workers=True) as loader:
        iterator = iter(loader)
        is_inside = len(take(iterator, batches + 1)) > batches
        state = loader.state_dict()
        expected = order([*iterator], 1) + order(loader, 2)
    with resumed(recipe.build(1, persistent_workers=True, num_workers=3), state) as loader:
        assert order(loader, 2 + is_inside) == expected


def history(loader, lengths):
    return [(take(loader, length), global_states()) for length in lengths]


OTHER_ORDERS = (
    "stateless",
    "on iterator",
    "batches on iterator",
    "our random",
    "our batches",
    "our batches of a generator",
)


@given(recipes(orders=(*TORCH_ORDERS, *OTHER_ORDERS), ours=False))
def test_the_first_epoch_and_its_draws_are_torchs(recipe):
    seed_all(0)
    expected = history(recipe.build(loader=torch.utils.data.DataLoader), [None])
    seed_all(0)
    [(batches, generators)] = history(recipe.build(), [None])
    assert batches == expected[0][0]
    if recipe.order in TORCH_ORDERS and (recipe.options["num_workers"] or not recipe.noisy):
        assert generators == expected[0][1]  # Once the data has drawn from one, the program's side moves elsewhere.


@given(recipes(orders=tuple(TORCH_ORDERS), ours=False), st.lists(st.none() | st.integers(1, 4), min_size=3, max_size=3))
def test_later_epochs_are_torchs_when_nothing_else_draws(recipe, lengths):
    recipe.noisy &= recipe.options["num_workers"] > 0
    if recipe.dataset not in MAP_STYLE:
        # torch gives the prefetch slots of a finished worker to the others, so a `break` leaves those further on.
        lengths = [None] * 3 if recipe.options["persistent_workers"] else lengths
    seed_all(0)
    expected = history(recipe.build(loader=torch.utils.data.DataLoader), lengths)
    seed_all(0)
    assert history(recipe.build(), lengths) == expected


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5)), min_size=2, max_size=2), st.integers(0, 3))
def test_with_a_seed_samples_do_not_depend_on_workers_or_batch_size(shapes, batches):
    def build(workers, batch_size):
        return StatefulDataLoader(data.Numbers(17, noisy=True), batch_size, True, num_workers=workers, seed=5)

    expected = [sample for epoch in epochs(build(0, 1), 2) for batch in epoch for sample in batch]
    before = global_states()
    first, state = cut(build(*shapes[0]), batches)
    rest = epochs(resumed(build(*shapes[1]), state), 2)
    assert [sample for epoch in [first, *rest] for batch in epoch for sample in batch] == expected
    assert global_states() == before
