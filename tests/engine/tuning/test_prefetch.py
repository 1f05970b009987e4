"""Workers run ahead of a slow one, and the pool grows and shrinks. No batch shows it."""

import contextlib
import itertools
import multiprocessing
import os
import threading
import time
import warnings

import numpy as np
import pytest
import torch

from stateful_dataloader import StatefulDataLoader, get_worker_info, make_stateful
from stateful_dataloader.engine.tuning import elastic, prefetch, sizing
from tests import data
from tests.engine.tuning.support import Gated, Uneven, draws
from tests.support import eventually, resumed, through_disk

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "error:.*max_workers"),
]


def loaded_before_the_first(dataset, build=StatefulDataLoader, **options):
    with build(dataset, None, num_workers=2, **options) as loader:
        return next(iter(loader))[0]


def converted(dataset, batch_size, seed, **options):
    return make_stateful(torch.utils.data.DataLoader(dataset, batch_size, **options), seed=seed)


@pytest.mark.parametrize(
    "options", [{}, {"worker_method": "thread"}, {"build": converted}, {"worker_init_fn": lambda number: None}]
)
@pytest.mark.parametrize("seed", [None, 0])
def test_the_other_workers_go_on_while_one_is_slow(options, seed):
    assert loaded_before_the_first(Gated(200, 30), seed=seed, **options) >= 30


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"prefetch_factor": 2}, 2),
        ({"persistent_workers": True}, 2),
        ({"sampler": list(range(200))}, 2),
        ({}, 34),
        ({"seed": 0, "max_workers": 2}, 66),
    ],
)
def test_they_go_no_further_than_is_stated(options, most):
    assert loaded_before_the_first(Gated(200, 200, patience=1), **options) <= most


def test_threads_that_may_share_a_stateful_part_do_not_run_ahead():
    dataset = Gated(200, 200, patience=1)
    dataset.part = data.Counting(1)
    assert loaded_before_the_first(dataset, worker_method="thread") <= 2


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_nor_beyond_the_stated_bytes(monkeypatch, method):
    monkeypatch.setattr(prefetch, "MAX_BYTES_AHEAD", 10 << 20)
    assert loaded_before_the_first(Gated(99, 99, 1, nbytes=1 << 20), seed=0, worker_method=method) <= 2 + 10


def straggle(index):
    time.sleep(0.05 * (index % 17 == 0))
    return draws()


def epochs(dataset, counts=(None, None), **options):
    options = {"batch_size": 2, "shuffle": "sampler" not in options, "seed": 4, "collate_fn": list} | options
    with StatefulDataLoader(dataset, **options) as loader:
        return [list(itertools.islice(loader, count)) for count in counts]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_batches_are_those_without_workers(persistent):
    dataset = Uneven(60, straggle)
    counts = (7, None, None)
    assert epochs(dataset, counts, num_workers=3, persistent_workers=persistent) == epochs(dataset, counts)


@pytest.mark.parametrize(
    "order",
    [
        lambda: {"sampler": torch.utils.data.RandomSampler(range(60), generator=torch.Generator().manual_seed(0))},
        lambda: {"sampler": torch.utils.data.RandomSampler(range(7), False, 60, torch.Generator().manual_seed(0))},
        lambda: {"sampler": data.RewindingSampler(60)},
    ],
)
def test_a_sampler_that_could_tell_is_asked_no_earlier(order):
    def found(**options):
        return epochs(Uneven(60, straggle), (20, 25, 27, None), num_workers=2, **order(), **options)

    assert found() == found(prefetch_factor=2) == found(max_workers=8)


def ask_late(ask):
    def extra(index):
        time.sleep(0.1 * (index == 4))
        return ask() if index >= 20 else None

    return extra


@pytest.mark.parametrize("ask", [lambda: get_worker_info().id, lambda: torch.utils.data.get_worker_info().id])
@pytest.mark.parametrize("most", [None, 4])
def test_a_dataset_that_asks_which_worker_it_is_in_keeps_its_turns(ask, most):
    with pytest.warns(UserWarning, match="max_workers is not used") if most else contextlib.nullcontext():
        [batches] = epochs(
            Uneven(40, ask_late(ask)), [None], shuffle=False, batch_size=1, num_workers=2, max_workers=most
        )
    assert batches == [[[index, index % 2 if index >= 20 else None]] for index in range(40)]


def test_and_so_does_one_that_worker_init_fn_has_told():
    def tell(number):
        torch.utils.data.get_worker_info().dataset.extra = lambda index: straggle(index) and number

    [batches] = epochs(Uneven(), [None], shuffle=False, batch_size=1, num_workers=2, worker_init_fn=tell)
    assert batches == [[[index, index % 2]] for index in range(40)]


class CountsLate(Uneven):
    def __getitem__(self, index):
        time.sleep(0.1 * (index == 4))
        if index < 20:
            return [index]
        self.extra = self.extra or data.Counting(99)
        return [index, *map(float, self.extra[index])]


def test_and_one_that_comes_by_a_state_in_mid_epoch():
    options = {"shuffle": False, "num_workers": 2}
    assert epochs(CountsLate(), [None], **options) == epochs(CountsLate(), [None], **options, seed=None)


@pytest.mark.parametrize("seed", [None, 0])
def test_what_a_worker_keeps_to_itself_does_not_depend_on_timing(seed):
    class Mixing(Uneven):
        last = 0

        def __getitem__(self, index):
            last, self.last = self.last, index
            return [*super().__getitem__(index), last]

    def run(**options):
        torch.manual_seed(0)
        return epochs(Mixing(60, straggle), (9, None), num_workers=2, seed=seed, **options)

    assert run() == run(prefetch_factor=2)


def test_a_state_from_far_ahead_of_the_trainer_is_small_and_resumes():
    def build(**options):
        return StatefulDataLoader(Uneven(200, straggle), 2, True, collate_fn=list, seed=0, **options)

    with build(num_workers=3) as loader:
        iterator = iter(loader)
        first = list(itertools.islice(iterator, 30))
        state = through_disk(loader.state_dict())
    assert len(repr(state)) < 4000
    assert first + list(resumed(build(num_workers=3), state)) == list(build())


class Waits:
    epoch = 0
    scale = 1

    def __len__(self):
        return 1_000_000

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        time.sleep(0.02)
        return (index * self.scale, self.epoch, *draws()), (os.getpid(), threading.get_ident())


def growing(dataset, **options):
    options = {"num_workers": 1, "max_workers": 6, "seed": 0, "collate_fn": list} | options
    return StatefulDataLoader(dataset, 1, **options)


def until(iterator, condition, pause=0.0):
    """Return the samples up to the first at which the condition holds for the workers of the last 40."""
    samples = []
    deadline = time.monotonic() + 60
    while len(samples) < 40 or not condition({worker for _, worker in samples[-40:]}):
        assert time.monotonic() < deadline
        samples += next(iterator)
        time.sleep(pause)
    return samples


def assert_right(samples, epoch=0, start=0):
    with growing(Waits(), num_workers=16, max_workers=None, worker_method="multiprocessing") as loader:
        loader.set_epoch(epoch)
        loader.skip(start)
        expected = [batch[0][0] for batch in itertools.islice(loader, len(samples))]
    assert [sample for sample, _ in samples] == expected


@pytest.mark.forks
@pytest.mark.parametrize("options", [{}, {"sampler": iter(range(10**6))}])
def test_the_pool_grows_while_the_trainer_waits_and_shrinks_when_it_does_not(options):
    with growing(Waits(), **options) as loader:
        iterator = iter(loader)
        samples = until(iterator, lambda workers: len(workers) == 6)
        assert loader.stats().setup.pool_size == len(multiprocessing.active_children()) == 6
        state = through_disk(loader.state_dict())
        later = until(iterator, lambda _: len(multiprocessing.active_children()) <= 2, pause=0.03)
    assert_right(samples + later)
    if not options:
        with resumed(growing(Waits()), state) as loader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This resume is not exact, by its own check")  # The samples hold pids.
            assert_right(until(iter(loader), bool), start=len(samples))


@pytest.mark.parametrize("options", [{"in_order": False}, {"worker_method": "thread"}])
def test_it_grows_out_of_order_and_in_threads(options):
    with growing(Waits(), **options) as loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The dataset drew from a global")
        samples = until(iter(loader), lambda workers: len(workers) == 6)
    assert len({sample[0] for sample, _ in samples}) == len(samples)


@pytest.mark.forks
def test_workers_that_join_persistent_ones_have_their_epoch():
    with growing(Waits(), persistent_workers=True) as loader:
        list(itertools.islice(loader, 2))
        for epoch in (3, 4):
            loader.set_epoch(epoch)
            assert_right(until(iter(loader), lambda workers: len(workers) == 6), epoch)


def test_no_worker_joins_with_a_dataset_that_the_trainer_has_changed():
    dataset = Waits()
    with growing(dataset) as loader, pytest.warns(UserWarning, match="has changed since"):
        iterator = iter(loader)
        dataset.scale = 2
        samples = until(iterator, bool)
    assert [sample[0] for sample, _ in samples] == list(range(40))


@pytest.mark.forks
def test_a_worker_that_cannot_join_costs_nothing(caplog):
    def connect(number):
        if number:
            raise ConnectionError("too many clients")

    with growing(Waits(), worker_init_fn=connect) as loader:
        assert_right(until(iter(loader), lambda _: "too many clients" in caplog.text))


def test_computing_workers_never_outnumber_the_cores():
    dataset = Uneven(10**6, lambda index: sum(range(500_000)))
    with growing(dataset, max_workers=64) as loader:
        for _ in itertools.islice(loader, 200):
            assert len(multiprocessing.active_children()) <= max(1, sizing.usable_cores())


@pytest.mark.parametrize("dataset", [data.Counting(8), Uneven(8, lambda index: get_worker_info().id)])
def test_a_pool_that_cannot_grow_says_so(dataset):
    with pytest.warns(UserWarning, match="max_workers is not used"):
        assert len(list(growing(dataset))) == 8


@pytest.mark.forks
def test_the_pool_grows_only_into_half_of_the_free_memory(monkeypatch):
    each = 100 << 20
    monkeypatch.setattr(elastic, "private_memory", lambda pids: each)
    monkeypatch.setattr(elastic, "free_memory", lambda: (5 - len(multiprocessing.active_children())) * each)
    with growing(Waits(), max_workers=32) as loader:
        workers = {batch[0][1] for batch in itertools.islice(loader, 200)}
    assert 3 <= len(workers) <= 4


TOLD = []


def test_a_worker_init_fn_that_uses_the_id_keeps_the_turns_unless_max_workers_is_given():
    dataset = Uneven(40, lambda index: straggle(index) and TOLD[0])
    [batches] = epochs(dataset, [None], shuffle=False, batch_size=1, num_workers=2, worker_init_fn=TOLD.append)
    assert batches == [[[index, index % 2]] for index in range(40)]
    assert loaded_before_the_first(Gated(200, 40), seed=0, worker_init_fn=TOLD.append, max_workers=2) >= 40


def test_deaths_on_several_batches_are_not_added_up_while_another_worker_is_slow(tmp_path):
    def extra(index):
        if index == 0:
            eventually(lambda: len(list(tmp_path.iterdir())) == 5)
        elif index in (5, 7, 11, 13, 17) and not (tmp_path / str(index)).exists():
            (tmp_path / str(index)).touch()
            os._exit(1)

    [batches] = epochs(Uneven(24, extra), [None], shuffle=False, batch_size=1, num_workers=2)
    assert [batch[0][0] for batch in batches] == list(range(24))


def test_a_batch_that_keeps_killing_its_worker_is_an_error_in_its_turn(caplog):
    def extra(index):
        time.sleep(1.5 * (index == 2))
        return index == 21 and os._exit(1)

    delivered = []
    loader = StatefulDataLoader(Uneven(40, extra), num_workers=2, seed=0, collate_fn=list)
    with loader, pytest.raises(RuntimeError, match=r"indices \[21\].*max_worker_restarts=3"):
        delivered.extend(batch[0][0] for batch in loader)
    assert delivered == list(range(21))
    assert caplog.text.count("Restarting it") == 3


@pytest.mark.forks
def test_a_worker_that_dies_as_it_joins_costs_nothing(caplog):
    with growing(Waits(), worker_init_fn=lambda number: number and os._exit(1), persistent_workers=True) as loader:
        until(iter(loader), lambda _: "could not start" in caplog.text)
        assert len({worker for _, worker in until(iter(loader), bool)}) == 1


SCALE = 1


@pytest.mark.parametrize("change", ["array", "list", "one number", "one item", "global", "epoch"])
def test_changes_to_what_is_large_or_global_stop_the_growth_too(change, monkeypatch):
    class Labelled:
        epoch = 0

        def __init__(self):
            self.array, self.list = np.zeros(5000), [0] * 5000

        def __len__(self):
            return 5000

        def __getitem__(self, index):
            time.sleep(0.02)
            return (self.array[index], self.list[index], SCALE, self.epoch), 0

    dataset = Labelled()
    with growing(dataset) as loader, pytest.warns(UserWarning, match="has changed since"):
        iterator = iter(loader)
        {
            "array": lambda: dataset.array.fill(1),
            "list": lambda: dataset.list.__setitem__(slice(None), [1] * 5000),
            "one number": lambda: dataset.array.__setitem__(4999, 1),
            "one item": lambda: dataset.list.__setitem__(4999, 1),
            "global": lambda: monkeypatch.setitem(globals(), "SCALE", 2),
            "epoch": lambda: setattr(dataset, "epoch", 7),
        }[change]()
        assert {sample for sample, _ in until(iterator, bool)} == {(0, 0, 1, 0)}
