"""Which epoch comes next, and what belongs to it."""

import copy
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

from stateful_dataloader import ResumeWarning, StateError, StatefulDataLoader
from tests import data
from tests.support import cut, epochs, indices, plain, resumed, seed_all, take, through_disk

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


class Epochal(data.Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def sample(self, *fields):
        return super().sample(*fields, self.epoch)


class EpochalSampler(data.Shuffled):
    epoch = 0
    set_epoch = Epochal.set_epoch

    def __iter__(self):
        return iter(np.roll(range(self.length), self.epoch).tolist())


# Each gives a loader, and the object that the loop tells the epoch.
def on_sampler(**options):
    sampler = DistributedSampler(range(12), 2, 0)
    return StatefulDataLoader(data.Numbers(12, noisy=True), 2, sampler=sampler, **options), sampler


def on_inner_sampler(**options):
    sampler = EpochalSampler(6)
    return StatefulDataLoader(data.Numbers(6, noisy=True), batch_sampler=data.Buckets(sampler), **options), sampler


def on_stream(**options):
    loader = StatefulDataLoader(Epochal(6, noisy=True), 2, **options)
    return loader, loader.dataset


def on_loader(**options):
    loader = StatefulDataLoader(data.Numbers(6, noisy=True), 2, True, **options)
    return loader, loader


@pytest.mark.slow
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("reseeds", [False, True])
@pytest.mark.parametrize("build", [on_sampler, on_inner_sampler, on_stream, on_loader])
def test_a_loop_that_derives_its_epoch_from_its_steps_loses_none(build, reseeds, options, caplog):
    def train(loader, told, start):
        for epoch in range(start, 3):
            if reseeds:
                seed_all(10 + epoch)
            told.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch.tolist(), loader.state_dict()

    steps = list(train(*build(**options), start=0))
    done = sum(epoch == 0 for epoch, _, _ in steps)
    seed_all(99)
    loader, told = build(**options)
    loader.load_state_dict(through_disk(steps[done - 1][2]))
    assert [step[:2] for step in train(loader, told, start=1)] == [step[:2] for step in steps[done:]]
    assert "no batch left" not in caplog.text


@pytest.mark.parametrize("build", [on_sampler, on_loader])
@pytest.mark.parametrize("when", ["before the save", "before the load", "after the load"])
def test_a_later_epoch_may_be_named_at_any_time_and_the_loader_says_which_comes(build, when):
    loader, told = build(seed=1)
    iterator = iter(loader)
    take(iterator, 3)
    state = loader.state_dict()
    told.set_epoch(1)
    state = loader.state_dict() if when == "before the save" else state
    expected = plain(loader)

    loader, told = build(seed=1)
    if when == "before the load":
        told.set_epoch(1)
    loader.load_state_dict(state)
    if when != "before the load":
        told.set_epoch(1)
    loader.skip(1)
    assert loader.progress[:2] == (loader.epoch, 1) == (1, 1)
    assert plain(loader) == expected[1:]


@pytest.mark.parametrize("build", [on_sampler, on_inner_sampler, on_stream, on_loader])
def test_an_epoch_with_a_batch_left_is_finished_even_if_a_later_one_is_named(build):
    loader, _ = build(seed=1)
    _, state = cut(loader, 2)
    expected = plain(resumed(build(seed=1)[0], state))
    loader, told = build(seed=1)
    loader.load_state_dict(state)
    told.set_epoch(1)
    assert plain(loader) == expected != []


def test_a_sampler_that_counts_its_own_epochs_names_none():
    class Counting(EpochalSampler):
        def __iter__(self):
            yield from super().__iter__()
            self.epoch += 1

    def build():
        return StatefulDataLoader(range(4), 2, sampler=Counting(4), num_workers=1)

    _, state = cut(build(), 2)
    assert epochs(resumed(build(), state), 2) == [[], [[3, 0], [1, 2]]]


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("keeps", [False, True])
def test_the_epoch_does_not_depend_on_who_holds_the_iterator(keeps, options):
    with StatefulDataLoader(range(8), **options) as loader:
        iterator = iter(loader)
        next(iterator)
        if not keeps:
            del iterator
        assert loader.progress[:2] == (0, 1)
        loader.set_epoch(4)
        assert loader.progress[:2] == (loader.epoch, 0) == (4, 0)


def test_an_epoch_that_goes_on_after_the_next_is_named_keeps_its_number():
    loader = StatefulDataLoader(range(3))
    seen = []
    for _ in loader:
        seen.append(loader.progress[:2])
        loader.set_epoch(7)
    assert (seen, loader.epoch) == ([(0, 1), (0, 2), (0, 3)], 7)


@pytest.mark.parametrize("older_first", [False, True])
@pytest.mark.parametrize("batches", [2, None])
def test_after_a_load_the_newest_iterator_resumes_and_an_older_one_says_that_it_does_not(batches, older_first):
    def build():
        return StatefulDataLoader(range(8), None, True, collate_fn=torch.tensor)

    _, state = cut(build(), batches)
    expected = epochs(resumed(build(), state), 2)
    loader = resumed(build(), state)
    older, newer = iter(loader), iter(loader)
    found = [] if older_first else take(newer, 1)
    before = loader.progress
    with pytest.warns(ResumeWarning, match="only the newest"):
        assert sorted(plain(older)) == list(range(8))
    assert loader.progress == before
    assert [found + plain(newer), plain(loader)] == expected


def test_a_resume_that_was_cut_short_is_tried_again_by_the_next_iterator():
    class Interrupted(data.Numbers):
        interrupts = True

        def __getitem__(self, index):
            if self.interrupts:
                Interrupted.interrupts = False
                raise KeyboardInterrupt
            return super().__getitem__(index)

    loader = resumed(StatefulDataLoader(Interrupted(6), 2), cut(StatefulDataLoader(data.Numbers(6), 2), 1)[1])
    with pytest.raises(KeyboardInterrupt):
        plain(loader)
    assert indices(plain(loader)) == [2, 3, 4, 5]


@pytest.mark.parametrize("kind", [data.Numbers, data.Rewinding])
@pytest.mark.parametrize("batches", [2, None])
def test_a_skip_between_a_resumed_iter_and_next_is_in_the_state(kind, batches):
    def build():
        return StatefulDataLoader(kind(12), 2)

    loader = resumed(build(), cut(build(), batches)[1])
    iterator = iter(loader)
    loader.skip(np.int64(3))
    rest = plain(resumed(build(), loader.state_dict()))
    assert rest == plain(iterator)
    assert indices(rest) == list(range(2 * (batches or 0) + 6, 12))


@pytest.mark.parametrize("options", WORKERS)
def test_a_skip_ends_with_its_epoch_unless_the_next_was_named_first(options, caplog):
    with StatefulDataLoader(range(8), **options) as loader:
        for _ in loader:
            loader.skip(3)
            break
        iterator = iter(loader)
        assert "skip(3) was for epoch 0" in caplog.text
        assert len(take(iterator, 8)) == 8
        loader.skip(3)
        loader.set_epoch(2)
        loader.skip(1)
        assert loader.progress[:2] == (2, 1)
        assert len(plain(loader)) == 7


@pytest.mark.parametrize("options", WORKERS[:2])
def test_a_skip_that_no_iterator_is_left_to_make_goes_to_the_next_loop(options):
    loader = StatefulDataLoader(range(8), **options)
    next(iter(loader))
    loader.skip(3)
    assert len(plain(loader)) == 5
    assert len(plain(loader)) == 8


@pytest.mark.parametrize("options", WORKERS)
def test_an_iterator_that_is_never_used_does_not_spend_a_skip(options):
    with StatefulDataLoader(range(8), **options) as loader:
        loader.skip(3)
        iter(loader)
        assert len(plain(loader)) == 5


def test_a_skip_for_the_next_epoch_is_not_saved_as_the_unfinished_ones():
    loader = StatefulDataLoader(range(8))
    take(loader, 2)
    loader.set_epoch(1)
    loader.skip(3)
    with pytest.warns(ResumeWarning, match="does not hold the skip"):
        state = loader.state_dict()
    assert len(plain(resumed(StatefulDataLoader(range(8)), state))) == 8


@pytest.mark.parametrize("whom", [lambda loader: loader, lambda loader: loader.dataset])
def test_a_copy_of_a_loaded_loader_knows_that_the_next_epoch_was_named(whom):
    loader = resumed(StatefulDataLoader(Epochal(4), 2), cut(StatefulDataLoader(Epochal(4), 2), 2)[1])
    whom(loader).set_epoch(1)
    found = plain(copy.deepcopy(loader))
    assert indices(found) == [0, 1, 2, 3]
    assert found == plain(loader)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("number", [0, -1])
@pytest.mark.parametrize("batches", [0, 2])
def test_a_later_epoch_with_a_first_ones_number_is_not_taken_for_the_first(batches, number, options):
    def build():
        return StatefulDataLoader(data.Counting(4), snapshot_every_n_steps=None, **options)

    with build() as loader:
        plain(loader)
        loader.set_epoch(number)
        iterator = iter(loader)
        take(iterator, batches)
        with resumed(build(), loader.state_dict()) as second:
            assert plain(second) == plain(iterator)


@pytest.mark.parametrize("kind", [data.Numbers, data.Counting])
@pytest.mark.parametrize("batches", [1, None])
def test_another_number_of_persistent_workers_keeps_the_shuffles_and_draws_afresh(kind, batches):
    def build(workers):
        return StatefulDataLoader(kind(8, noisy=True), 2, True, num_workers=workers, persistent_workers=True)

    with build(1) as loader:
        iterator = iter(loader)
        first = take(iterator, batches)
        state = loader.state_dict()
        expected = ([plain(iterator)] if batches else []) + epochs(loader, 2)
    with resumed(build(2), state) as loader:
        found = epochs(loader, len(expected))
    assert list(map(indices, found)) == list(map(indices, expected))
    noise = [sample[-1] for epoch in [first, *found] for batch in epoch for sample in batch]
    assert len(set(noise)) == len(noise)


def changed_weights():
    sampler = WeightedRandomSampler(torch.ones(1000), 1000, replacement=False)
    return sampler, lambda seen: sampler.weights.index_fill_(0, torch.tensor(seen[-10:]), 0.01)


def changed_indices():
    sampler = SubsetRandomSampler(list(range(1000)))
    return sampler, lambda seen: sampler.indices.__setitem__(seen[-1], 0)


@pytest.mark.parametrize("make", [changed_weights, changed_indices])
def test_an_order_that_has_changed_anywhere_is_refused(make):
    seed_all(0)
    sampler, change = make()
    batches, state = cut(StatefulDataLoader(range(1000), 10, sampler=sampler), 50)
    assert len(plain(resumed(StatefulDataLoader(range(1000), 10, sampler=sampler), state))) == 50
    change(batches[-1])
    with pytest.raises(StateError, match=r"indices that it had when this epoch began|sampler/indices has other"):
        plain(resumed(StatefulDataLoader(range(1000), 10, sampler=sampler), state))


def test_every_inexact_load_warns():
    class Unrepeatable(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.tensor(list(os.urandom(20))))

    loader = StatefulDataLoader(Unrepeatable(), None, resume="best_effort")
    _, state = cut(loader, 9)
    for _ in range(2):
        with pytest.warns(ResumeWarning, match="not exact"):
            plain(resumed(loader, state))


class Understated(torch.utils.data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(5))


@pytest.mark.slow
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("asks", [False, True])
def test_a_stream_that_outruns_its_length_warns_when_torchs_loader_does(asks, batch_size, options):
    def warned_at(loader):
        if asks:
            len(loader)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", "Length of IterableDataset .* was reported to be 3")
            return [len(caught) for _ in loader]

    expected = warned_at(torch.utils.data.DataLoader(Understated(), batch_size, **options))
    assert warned_at(StatefulDataLoader(Understated(), batch_size, **options)) == expected
    assert any(expected) == (asks and bool(options or not batch_size))


@pytest.mark.parametrize("drop_last", [False, True])
def test_after_an_epochs_last_batch_the_next_epochs_weights_may_be_in_place(drop_last):
    def build():
        return StatefulDataLoader(range(9), 4, sampler=WeightedRandomSampler(torch.ones(9), 9), drop_last=drop_last)

    def next_epoch(loader):
        loader.sampler.weights = torch.arange(9.0) ** 3
        loader.set_epoch(1)
        return plain(loader)

    loader = build()
    states = [loader.state_dict() for _ in loader]
    expected = next_epoch(loader)
    assert next_epoch(resumed(build(), states[-1])) == expected


def test_a_second_thread_on_one_iterator_is_refused_and_costs_nothing():
    class Crowded(data.Numbers):
        def __getitem__(self, index):
            if index == 1:
                with ThreadPoolExecutor(1) as pool:
                    errors.append(pool.submit(next, iterator).exception())
            return super().__getitem__(index)

    errors = []
    iterator = iter(StatefulDataLoader(Crowded(4)))
    assert indices(plain(iterator)) == [0, 1, 2, 3]
    assert ["must take turns" in str(error) for error in errors] == [True]


class CountsItsEpochs(torch.utils.data.IterableDataset):
    def __init__(self, rewinds):
        self.rewinds, self.finished, self.position, self.start = rewinds, 0, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 200:
            self.position += 1
            yield 1000 * self.finished + self.position
        self.finished += 1
        if self.rewinds:
            self.position = 0

    def state_dict(self):
        return {"position": self.position, "finished": self.finished}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]
        self.finished = state["finished"]


def test_a_stream_that_would_end_its_epoch_twice_is_refused_with_a_remedy_that_works():
    def second_epochs(rewinds):
        first, second = (StatefulDataLoader(CountsItsEpochs(rewinds), snapshot_every_n_steps=1000) for _ in range(2))
        plain(first)
        return plain(resumed(second, first.state_dict())), plain(first)

    with pytest.raises(StateError, match=r"code after its loop a second time.*self\.position = 0"):
        second_epochs(rewinds=False)
    after_load, unbroken = second_epochs(rewinds=True)
    assert after_load == unbroken == [[1001 + number] for number in range(200)]
