"""What a sampler's own iteration changes in it is state, and so is the count behind NumPy's `spawn()`."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler

from stateful_dataloader import DataLoader, ResumeWarning
from tests import data
from tests.loader.test_resume_check import job
from tests.support import cut, plain, resumed, seed_all, take, through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same")


class CountsEpochs:
    calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(random.Random(self.calls).sample(range(12), 12))


class CountsSamples:
    def __init__(self):
        self.consumed = 0

    def __iter__(self):
        for index in random.Random(self.consumed // 12).sample(range(12), 12)[self.consumed % 12 :]:
            self.consumed += 1
            yield index


class ShufflesInPlace:
    def __init__(self):
        self.indices = list(range(12))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class ShufflesAtItsEnd:
    def __init__(self):
        self.indices = torch.arange(12)

    def __iter__(self):
        yield from self.indices.tolist()
        self.indices[:] = self.indices[torch.randperm(12)]


class ShufflesEachClass:
    def __init__(self):
        self.classes = {label: np.arange(4) + 4 * label for label in range(3)}

    def __iter__(self):
        for members in self.classes.values():
            np.random.shuffle(members)
            yield from members.tolist()


class ShufflesViews:
    def __init__(self):
        self.order = np.arange(12)
        self.parts = np.split(self.order, 2)

    def __iter__(self):
        for part in self.parts:
            np.random.shuffle(part)
        return iter(self.order.tolist())


class Endless:
    def __init__(self, items):
        self.items, self.place = list(items), 0

    def __next__(self):
        if not self.place:
            random.shuffle(self.items)
        self.place = (self.place + 1) % len(self.items)
        return self.items[self.place - 1]


class HoldsIterators:
    def __init__(self):
        self.labels = Endless(range(5))
        self.members = {label: Endless(range(label, 12, 5)) for label in range(5)}

    def __iter__(self):
        return (next(self.members[next(self.labels)]) for _ in range(12))


class HoldsIteratorsByObject:
    def __init__(self):
        self.members = {object(): Endless(range(label, 12, 2)) for label in range(2)}

    def __iter__(self):
        return (next(members) for _ in range(6) for members in self.members.values())


class Chained:
    def __init__(self, parts):
        self.parts = parts

    def __iter__(self):
        return (index for part in self.parts for index in part)


class Pairs(BatchSampler):
    def __iter__(self):
        return iter(list(super().__iter__()))


ORDERS = {
    kind.__name__: lambda kind=kind: {"batch_size": 2, "sampler": kind()}
    for kind in (CountsEpochs, CountsSamples, ShufflesInPlace, ShufflesAtItsEnd, ShufflesEachClass, ShufflesViews)
}
ORDERS["HoldsIterators"] = lambda: {"batch_size": 2, "sampler": HoldsIterators()}
ORDERS["keyed by objects"] = lambda: {"batch_size": 2, "sampler": HoldsIteratorsByObject()}
ORDERS["inside a list"] = lambda: {"batch_size": 2, "sampler": Chained([ShufflesInPlace()])}
ORDERS["inside a batch sampler"] = lambda: {"batch_sampler": Pairs(CountsEpochs(), 2, False)}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_it_resumes_from_every_cut_and_again(order, workers):
    def run(state, epoch):
        return list(job(resumed(DataLoader(range(12), num_workers=workers, **order()), through_disk(state)), epoch))

    steps = run({}, 0)
    batches = [step[0] for step in steps]
    for place in range(15):
        once = run(*steps[place][1:])
        assert [step[0] for step in once] == batches[place + 1 :], place
        assert [step[0] for step in run(*once[2][1:])] == batches[place + 4 :], place


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_loader_that_has_gone_on_rolls_back(order):
    loader = DataLoader(range(12), **order())
    first = loader.state_dict()
    steps = list(job(loader, 0))
    for place, (state, epoch) in [(-1, (first, 0)), *((place, steps[place][1:]) for place in (1, 6, 9))]:
        assert [step[0] for step in job(resumed(loader, state), epoch)] == [step[0] for step in steps[place + 1 :]]


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_capped_epoch_and_a_peek(order):
    def run(state):
        seed_all(0)
        loader = resumed(DataLoader(range(12), **order()), state)
        loader.peek()
        for epoch in range(bool(state), 3):
            loader.set_epoch(epoch)
            yield take(loader, 3), through_disk(loader.state_dict())

    batches, states = zip(*run({}), strict=True)
    assert tuple(each for each, _ in run(states[0])) == batches[1:]


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_cap_that_is_met_at_the_save(order):
    def run(state):
        seed_all(0)
        loader = resumed(DataLoader(range(12), **order()), state)
        for _ in loader.epochs(3):
            for batch in itertools.islice(loader, 3 - loader.progress.batches):
                yield batch.tolist(), loader.state_dict()

    batches, states = zip(*run({}), strict=True)
    for step in (3, 6):
        assert tuple(batch for batch, _ in run(states[step - 1])) == batches[step:]


def test_a_setting_of_a_held_iterator_is_no_state():
    def build(size):
        sampler = HoldsIterators()
        sampler.labels.size = size
        return DataLoader(range(12), 2, sampler=sampler)

    plain(loader := build(4))
    again = resumed(build(2), loader.state_dict())
    assert (plain(again), again.sampler.labels.size) == (plain(loader), 2)


def test_a_count_that_set_epoch_resets_is_reset_after_a_capped_epoch():
    class Resets(CountsSamples):
        def set_epoch(self, epoch):
            self.epoch, self.consumed = epoch, 12 * epoch

    loader = DataLoader(range(12), 2, sampler=Resets())
    loader.sampler.set_epoch(0), take(loader, 3)
    again = resumed(DataLoader(range(12), 2, sampler=Resets()), loader.state_dict())
    loader.sampler.set_epoch(1), again.sampler.set_epoch(1)
    assert plain(again) == plain(loader)


def test_a_running_iterator_that_it_keeps_between_epochs_is_warned_of():
    class Counts:
        def __init__(self):
            self.seeds = itertools.count()

        def __iter__(self):
            return iter(random.Random(next(self.seeds)).sample(range(12), 12))

    cut(loader := DataLoader(range(12), sampler=Counts()), 3)
    plain(loader)
    with pytest.warns(ResumeWarning, match="sampler/seeds is a running iterator"):
        loader.state_dict()


def test_a_save_warns_of_a_cycle_that_the_sampler_keeps():
    class Cycles:
        def __init__(self):
            self.indices = itertools.cycle(range(10))

        def __iter__(self):
            return itertools.islice(self.indices, 4)

    plain(loader := DataLoader(range(10), sampler=Cycles()))
    with pytest.warns(ResumeWarning, match="sampler/indices is a running iterator"):
        loader.state_dict()


class Weighted(CountsEpochs):
    def __init__(self):
        self.weights = [0] * 12


def trained(change):
    loader = DataLoader(range(12), 2, sampler=Weighted())
    for _ in range(2):
        for step, _ in enumerate(loader):
            if step == 2:
                change(loader.sampler)
            if step == 3:
                state = loader.state_dict()
    return state, loader.sampler.weights


def test_what_the_trainer_sets_is_left_to_it():
    state, _ = trained(lambda sampler: setattr(sampler, "weights", [1, *sampler.weights[1:]]))
    loader = DataLoader(range(12), 2, sampler=Weighted())
    loader.sampler.weights = [7] * 12
    plain(resumed(loader, state))
    assert (loader.sampler.weights, loader.sampler.calls) == ([7] * 12, 2)


def test_what_it_changes_in_place_comes_back_as_it_stood_at_the_save():
    state, weights = trained(lambda sampler: sampler.weights.append(1))
    plain(loader := resumed(DataLoader(range(12), 2, sampler=Weighted()), state))
    assert loader.sampler.weights == weights == [0] * 12 + [1, 1]


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="NumPy 1.25 added it")
@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.SeedSequence])
def test_numpys_spawn_goes_on_from_its_count(make, options):
    class Spawns(data.Numbers):
        def __init__(self):
            super().__init__(12)
            self.parent = make()

        def __getitem__(self, index):
            return np.random.default_rng(self.parent.spawn(1)[0]).random()

    def run(state, epoch):
        with DataLoader(Spawns(), 2, True, **options) as loader:
            return list(job(resumed(loader, state), epoch))

    steps = run({}, 0)
    assert len({number for batch, *_ in steps[:6] for number in batch}) == (6 if "num_workers" in options else 12)
    for place in (2, 6):
        assert [step[0] for step in run(*steps[place][1:])] == [step[0] for step in steps[place + 1 :]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_is_repeated_for_ever_is_told_its_next_epoch_after_a_load(workers):
    class Repeats:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    def run(state, first):
        sampler = torch.utils.data.DistributedSampler(range(12), 1, 0)
        batches = iter(
            loader := resumed(DataLoader(range(12), 2, sampler=Repeats(sampler), num_workers=workers), state)
        )
        return [(sampler.set_epoch(epoch) or take(batches, 6), loader.state_dict()) for epoch in range(first, 3)]

    batches, states = zip(*run({}, 0), strict=True)
    assert tuple(each for each, _ in run(states[0], 1)) == batches[1:]
