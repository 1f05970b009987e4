"""`epochs`, `cycle`, `peek`, looks at a batch, and `after_batch`."""

import itertools
import random

import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning, StateError
from tests import data
from tests.compat.support import WORKERS
from tests.support import cut, global_states, plain, resumed, seed_all, take, through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same")

DATASETS = [data.Numbers, data.Counting, data.Jittered, data.Stream, data.Rewinding, data.Deferred]


def build(dataset=data.Numbers, workers="0", seed=0):
    seed_all(seed)
    return DataLoader(dataset(10, noisy=True), 2, shuffle=hasattr(dataset, "__len__"), **WORKERS[workers])


def steps_of(loader, epochs):
    return [(epoch, batch.tolist(), loader.state_dict()) for epoch in epochs for batch in loader]


def batches_of(steps):
    return [step[:2] for step in steps]


def look(loader):
    return next(iter(loader))


# epochs():


@pytest.mark.parametrize("step", [1, 4, 5, 14])
def test_epochs_yields_those_that_are_left(step):
    loader = build()
    steps = steps_of(loader, loader.epochs(3))
    loader = resumed(build(seed=1), steps[step][2])
    assert batches_of(steps_of(loader, loader.epochs(3))) == batches_of(steps[step + 1 :])
    assert list(loader.epochs(3)) == []


def test_epochs_tells_the_sampler():
    sampler = torch.utils.data.DistributedSampler(range(8), 2, 0)
    loader = DataLoader(range(8), sampler=sampler)
    assert [(epoch, sampler.epoch, len(plain(loader))) for epoch in loader.epochs(2)] == [(0, 0, 4), (1, 1, 4)]


def test_epochs_goes_on_after_a_break_and_after_an_epoch_without_a_loop():
    loader = build()
    assert [(epoch, len(take(loader, 2 * (epoch % 2)))) for epoch in loader.epochs(4)] == [
        (0, 0),
        (1, 2),
        (2, 0),
        (3, 2),
    ]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("step", [1, 2, 3])
def test_epochs_that_are_capped_by_a_break_resume_from_a_step(step, workers):
    def capped(loader):
        for epoch in loader.epochs(3):
            for batch in loader:
                if loader.progress.batches > 3:
                    break
                yield epoch, batch.tolist(), loader.state_dict()

    steps = list(capped(build(workers=workers)))
    again = capped(resumed(build(workers=workers, seed=1), steps[step][2]))
    assert [each[:2] for each in again] == [each[:2] for each in steps[step + 1 :]]


def test_a_body_that_takes_no_batch_ends_the_interrupted_epoch_too():
    loader = resumed(build(), cut(build(), 3)[1])
    assert [(epoch, len(plain(loader))) for epoch in loader.epochs(2) if epoch] == [(1, 5)]


def test_an_interrupted_epoch_with_no_batch_left_needs_no_loop():
    loader = resumed(build(), cut(build(), 5)[1])
    assert [(epoch, len(plain(loader))) for epoch in loader.epochs(2) if epoch] == [(1, 5)]


def test_a_load_inside_epochs_rolls_it_back():
    loader = build()
    seen = []
    for epoch in loader.epochs(3):
        seen.append((epoch, plain(loader)))
        if len(seen) == 1:
            state = loader.state_dict()
        if len(seen) == 3:
            loader.load_state_dict(state)
    assert seen[3:] == seen[1:3]


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_a_look_before_epochs_does_not_count(dataset, workers):
    loader = build(dataset, workers)
    steps = steps_of(loader, loader.epochs(2))
    loader = build(dataset, workers)
    look(loader)
    assert batches_of(steps_of(loader, loader.epochs(2))) == batches_of(steps)
    loader = resumed(build(dataset, workers, seed=1), steps[1][2])
    look(loader)
    assert batches_of(steps_of(loader, loader.epochs(2))) == batches_of(steps[2:])


def test_a_look_in_the_body_of_epochs_keeps_the_epoch():
    def run(loader):
        return [
            (epoch, loader.epoch, loader.state_dict())
            for epoch in loader.epochs(2)
            if look(loader).any()
            for _ in loader
        ]

    steps = run(build())
    assert [step[:2] for step in steps] == [(0, 0)] * 5 + [(1, 1)] * 5
    assert len(run(resumed(build(), steps[1][2]))) == 8


# The older loop:


def older_loop(loader):
    return steps_of(loader, range(loader.epoch, 3))


def test_a_look_after_a_load_is_undone():
    steps = older_loop(build())
    loader = resumed(build(seed=1), steps[1][2])
    look(loader)
    assert batches_of(older_loop(loader)) == batches_of(steps[2:])


def test_a_look_before_a_load_is_undone_by_it():
    steps = older_loop(build())
    loader = build(seed=1)
    look(loader)
    assert batches_of(older_loop(resumed(loader, steps[1][2]))) == batches_of(steps[2:])


def test_a_look_in_a_new_run_gives_torchs_batches_and_uses_no_epoch():
    seed_all(0)
    torchs = torch.utils.data.DataLoader(range(10), 2, True)
    look(torchs)
    expected = plain(torchs)
    seed_all(0)
    loader = DataLoader(range(10), 2, True)
    look(loader)
    assert loader.epoch == 0
    assert plain(loader) == expected
    assert resumed(DataLoader(range(10), 2, True), loader.state_dict()).epoch == 1


def test_a_real_break_is_no_look():
    loader = build()
    assert [(take(loader, 3), loader.epoch)[1] for _ in range(loader.epoch, 3)] == [0, 1, 2]
    loader.state_dict()


# peek():


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_peek_gives_the_next_batch_and_changes_nothing(dataset, workers):
    def run(peeks):
        seen = []
        with build(dataset, workers) as loader:
            for _ in loader.epochs(2):
                peeked = peeks and loader.peek().tolist()
                for count, batch in enumerate(loader):
                    assert not peeked or peeked == batch.tolist()
                    peeked = peeks and count == 1 and loader.peek().tolist()
                    seen.append((batch.tolist(), loader.progress, global_states()))
        return seen

    assert run(peeks=True) == run(peeks=False)


def test_peek_after_a_load_and_a_state_after_peek():
    loader = build(data.Counting)
    iterator = iter(loader)
    take(iterator, 2)
    peeked = loader.peek().tolist()
    state = loader.state_dict()
    rest = plain(iterator)
    loader = resumed(build(data.Counting, seed=1), state)
    assert [peeked, loader.peek().tolist()] == [rest[0]] * 2
    assert plain(loader) == rest


def test_changing_a_peeked_batch_does_not_change_the_loops():
    loader = DataLoader(range(1, 5))
    iterator = iter(loader)
    next(iterator)
    loader.peek().zero_()
    assert next(iterator).tolist() == [2]


def test_peek_at_nothing():
    with pytest.raises(ValueError, match="no batch to peek at"):
        DataLoader([]).peek()


def test_peek_at_a_stream_that_is_read_once_warns():
    class Once(torch.utils.data.IterableDataset):
        items = iter(range(10))

        def __iter__(self):
            return self.items

    with pytest.warns(ResumeWarning, match=r"peek\(\) has changed the stream"):
        DataLoader(Once()).peek()


# cycle():


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("steps", [2, 5, 7])
def test_cycle_resumes(steps, workers):
    with build(workers=workers) as loader:
        cycle = loader.cycle()
        take(cycle, steps)
        state = through_disk(loader.state_dict())
        expected = take(cycle, 9)
    with resumed(build(workers=workers, seed=1), state) as loader:
        assert take(loader.cycle(), 9) == expected


def test_cycle_gives_the_batches_of_epochs_and_a_new_one_goes_on():
    loader = build()
    expected = [batch for _, batch, _ in steps_of(loader, loader.epochs(3))]
    loader = build()
    assert [batch.tolist() for _ in range(5) for _, batch in zip(range(3), loader.cycle(), strict=False)] == expected


def test_cycle_refuses_an_empty_loader_and_goes_out_of_date():
    with pytest.raises(ValueError, match="would never give a batch"):
        next(DataLoader([]).cycle())
    loader = build()
    cycle = loader.cycle()
    next(cycle)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="out of date"):
        next(cycle)


# after_batch:


def read_ahead(batches, depth):
    iterator = iter(batches)
    waiting = list(itertools.islice(iterator, depth))
    while waiting:
        waiting += itertools.islice(iterator, 1)
        yield waiting.pop(0)


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_a_wrapper_that_reads_ahead_resumes_from_every_step(dataset, workers):
    def run(loader):
        with loader:
            return [
                (batch.tolist(), through_disk(loader.state_dict(after_batch=done)))
                for _ in loader.epochs(2)
                for done, batch in enumerate(read_ahead(loader, 2), loader.progress.batches + 1)
            ]

    steps = run(build(dataset, workers))
    for step in (0, 3, 4, 6):
        rest = run(resumed(build(dataset, workers, seed=1), steps[step][1]))
        assert [batch for batch, _ in rest] == [batch for batch, _ in steps[step + 1 :]]


def test_it_reaches_sixteen_batches_back_also_after_the_end():
    loader = DataLoader(range(30))
    plain(loader)
    assert plain(resumed(DataLoader(range(30)), loader.state_dict(after_batch=14))) == [[n] for n in range(14, 30)]
    for batches in (13, 31):
        with pytest.raises(StateError, match=f"no state after {batches} batches"):
            loader.state_dict(after_batch=batches)


def test_it_does_not_reach_back_before_a_load():
    loader = resumed(DataLoader(range(30)), cut(DataLoader(range(30)), 5)[1])
    with pytest.raises(StateError, match="can go back to 5"):
        loader.state_dict(after_batch=4)


@pytest.mark.parametrize("value", [-1, 1.5, "1"])
def test_it_must_be_a_count(value):
    with pytest.raises((TypeError, ValueError), match="after_batch"):
        build().state_dict(after_batch=value)


def test_zero_is_the_start_of_an_epoch_that_has_been_named():
    loader = DataLoader(range(3))
    plain(loader)
    loader.set_epoch(1)
    assert resumed(DataLoader(range(3)), loader.state_dict(after_batch=0)).progress[:2] == (1, 0)


# What the trainer changes meanwhile:


class Shift:
    offset = calls = 0

    def state_dict(self):
        return {"offset": self.offset, "calls": self.calls}

    def load_state_dict(self, state):
        self.offset, self.calls = state["offset"], state["calls"]


class Shifted(data.Numbers):
    def __init__(self):
        super().__init__(4)
        self.shift, self.jitter = Shift(), None

    def __getitem__(self, index):
        self.shift.calls += 1
        return index + self.shift.offset + 10 * self.shift.calls


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("examine", [look, iter, list])
def test_undoing_a_look_keeps_it(examine, workers):
    loader = DataLoader(Shifted(), None, num_workers=workers)
    examine(loader)
    loader.dataset.shift.offset = 100
    jitter = loader.dataset.jitter = data.Jitter()
    calls = loader.dataset.shift.calls  # The object has been changed since, so it is not put back.
    assert [list(loader) for _ in loader.epochs(1)] == [[10 * calls + each for each in (110, 121, 132, 143)]]
    assert loader.dataset.jitter is jitter


@pytest.mark.parametrize("leaves", [False, True])
def test_a_peek_keeps_it(leaves):
    def run(peeks):
        loader = DataLoader(Shifted(), None)
        iterator = iter(loader)
        next(iterator)
        if peeks:
            loader.peek()
        loader.dataset.shift.offset = 100
        state = loader.state_dict()
        return list(loader if leaves else iterator), list(resumed(DataLoader(Shifted(), None), state))

    assert run(peeks=True) == run(peeks=False)


def test_after_batch_says_that_it_cannot():
    loader = DataLoader(Shifted())
    iterator = iter(loader)
    take(iterator, 3)
    loader.dataset.shift.offset = 100
    with pytest.warns(ResumeWarning, match="after_batch cannot hold that"):
        loader.state_dict(after_batch=2)


@pytest.mark.parametrize(("examine", "seed"), [(look, 7), (DataLoader.peek, 7), (DataLoader.peek, None)])
@pytest.mark.parametrize("owner", [lambda dataset: dataset, type])
def test_a_generator_that_first_use_made_is_made_again(owner, examine, seed):
    def run(examine):
        class Late(data.Numbers):
            rng = None

            def __getitem__(self, index):
                if self.rng is None:
                    owner(self).rng = random.Random(4)
                return self.rng.random()

        loader = DataLoader(Late(4), seed=seed)
        examine(loader)
        return [plain(loader) for _ in loader.epochs(1)]

    if seed is None and owner is type:  # A copy of the dataset shares its class.
        with pytest.warns(ResumeWarning, match="its first use made dataset/__class__/rng"):
            run(DataLoader.peek)
    else:
        assert run(examine) == run(len)


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
def test_looks_in_the_body_of_epochs_change_nothing(workers):
    def run(loader, examine):
        steps = []
        for _ in loader.epochs(3):
            examine(loader)
            batches = plain(loader)
            examine(loader)
            steps.append((batches, loader.state_dict()))
        return steps

    expected = [batches for batches, _ in run(build(workers=workers), len)]
    steps = run(build(workers=workers), look)
    assert [batches for batches, _ in steps] == expected
    assert [batches for batches, _ in run(resumed(build(workers=workers, seed=1), steps[0][1]), look)] == expected[1:]


def test_two_looks_before_epochs_are_no_cause_for_a_warning():
    loader = build()
    look(loader)
    look(loader)
    assert len(steps_of(loader, loader.epochs(1))) == 5


def test_the_first_use_of_epochs_starts_from_the_load_the_last_set_epoch_or_zero():
    loader = build()
    steps = older_loop(loader)
    assert list(loader.epochs(4)) == [0, 1, 2, 3]
    loader.load_state_dict(steps[6][2])
    older_loop(loader)
    assert batches_of(steps_of(loader, loader.epochs(3))) == batches_of(steps[7:])
    loader = build()
    loader.set_epoch(2)
    plain(loader)
    assert list(loader.epochs(4)) == [2, 3]


def test_a_program_that_looks_at_every_step_does_not_get_one_batch_for_ever():
    loader = resumed(DataLoader(range(1000), shuffle=True), cut(DataLoader(range(1000), shuffle=True), 1)[1])
    assert len({(look(loader).item(), loader.epoch)[0] for _ in range(6)}) > 3
