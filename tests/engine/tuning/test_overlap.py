"""`threads_per_worker`: reads overlap, and the batches are those of one read at a time."""

import asyncio
import itertools
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from stateful_dataloader import StatefulDataLoader, get_worker_info
from stateful_dataloader.views import View
from tests import data
from tests.engine.tuning.support import AsyncReader, Reader, Uneven, augment, doze, draws, noisy_collate, own_draw
from tests.support import eventually, global_states, resumed, seed_all, through_disk

pytestmark = pytest.mark.filterwarnings(
    "error:threads_per_worker", "ignore:All workers draw the same", "ignore:The first iterator was left early"
)

POOLS = {"inline": {}, "processes": {"num_workers": 2}, "threads": {"num_workers": 2, "worker_method": "thread"}}


def run(dataset, epochs=2, **options):
    seed_all(0)
    with StatefulDataLoader(dataset, **{"batch_size": 3, "shuffle": True, "collate_fn": list} | options) as loader:
        return [list(loader) for _ in range(epochs)], global_states()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Reader, AsyncReader])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [lambda reader: reader, lambda reader: Subset(View(reader).map(augment), range(60))])
def test_as_many_reads_as_asked_for_are_in_flight_across_batches(kind, workers, wrap):
    loader = StatefulDataLoader(wrap(kind(60, 0.05)), 2, num_workers=workers, collate_fn=list, threads_per_worker=12)
    samples = [sample for batch in loader for sample in batch]
    assert [sample[0] for sample in samples] == list(range(60))
    assert max(sample[1] for sample in samples) == 12


def test_thread_workers_overlap_too():
    loader = StatefulDataLoader(Reader(60, 0.05), 2, collate_fn=list, threads_per_worker=6, **POOLS["threads"])
    assert 6 < max(sample[1] for batch in loader for sample in batch) <= 12


def test_a_slow_read_holds_up_no_later_one():
    class Held(Uneven):
        def __getitem__(self, index):
            if index == 0:
                return eventually(lambda: len(self.extra) >= 15)
            self.extra.append(index)
            return True

    assert all(StatefulDataLoader(Held(40, []), None, num_workers=1, threads_per_worker=8))


class Many(Uneven):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Columns(Uneven):
    def __getitems__(self, indices):
        return {"index": indices}


class Private:
    def __init__(self, is_late=False):
        self.generator = None if is_late else np.random.default_rng(0)

    def __call__(self, value):
        self.generator = self.generator or np.random.default_rng(0)
        return [value, self.generator.random()]


def with_own_draw(index):
    return own_draw()


HARMLESS = {
    "plain": lambda: (Uneven(), {}),
    "mapped": lambda: (View(Uneven()).map(augment).shuffle(1)[3:].map(augment), {}),
    "joined": lambda: (ConcatDataset([Uneven(9), View(Uneven(9)).concat(View(Uneven(9)).map(augment))]), {}),
    "collated": lambda: (Uneven(), {"collate_fn": noisy_collate}),
    "private": lambda: (View(Uneven()).map(Private()), {}),
    "late private": lambda: (View(Uneven()).map(Private(is_late=True)), {}),
    "many": lambda: (Many(), {}),
    "many mapped": lambda: (Subset(View(Many()).map(augment).map(augment), range(3, 30)), {}),
    "columns mapped": lambda: (View(Columns()).map(augment), {}),
    "unbatched": lambda: (View(Uneven()).map(augment), {"batch_size": None}),
    "persistent": lambda: (View(Uneven()).map(augment), {"persistent_workers": True, "num_workers": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", HARMLESS)
def test_the_batches_and_the_programs_generators_are_those_without_threads(case, workers, seed):
    def batches(threads):
        dataset, options = HARMLESS[case]()
        return run(dataset, **{"num_workers": workers} | options, seed=seed, threads_per_worker=threads)

    assert batches(5) == batches(1)


def forked_draw(index):
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


DRAWING = {
    "always": lambda: lambda index: draws(),
    "python, once": lambda: lambda index: index == 31 and random.random(),
    "numpy, once": lambda: lambda index: index == 17 and np.random.random(),
    "torch, once": lambda: lambda index: index == 5 and torch.rand(()).item(),
    "private": Private,
    "late private": lambda: Private(is_late=True),
    "by the seed": lambda: lambda index: torch.initial_seed(),
    "forked": lambda: forked_draw,
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(("workers", "is_mapped"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("case", DRAWING)
def test_reads_that_draw_are_warned_of_and_made_one_at_a_time(case, workers, is_mapped, seed):
    def batches(threads):
        dataset = Uneven(40, DRAWING[case]())
        dataset = View(dataset).map(augment) if is_mapped else dataset
        return run(dataset, num_workers=workers, seed=seed, threads_per_worker=threads)

    with pytest.warns(UserWarning, match=r"get_worker_info\(\).generator.*View\(reader\).map") as caught:
        found = batches(5)
    assert found == batches(1)
    assert sum("threads_per_worker" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("pool", POOLS)
def test_with_a_seed_each_sample_has_the_generator_that_it_would_have_had(pool):
    dataset = View(Uneven(40, with_own_draw)).map(lambda sample: [*sample, own_draw()])
    assert run(dataset, seed=1, threads_per_worker=4, **POOLS[pool]) == run(dataset, seed=1)


@pytest.mark.parametrize("pool", POOLS)
def test_without_a_seed_each_sample_has_numbers_of_its_own_that_resume(pool):
    def build():
        options = POOLS[pool] | {"persistent_workers": pool != "inline", "threads_per_worker": 4}
        return StatefulDataLoader(Uneven(20, with_own_draw), 3, collate_fn=list, **options)

    with build() as loader:
        iterator = iter(loader)
        first = [next(iterator), next(iterator)]
        state = through_disk(loader.state_dict())
        rest = [*iterator, *loader]
    assert len({draw for batch in first + rest for _, draw in batch}) == 40
    with resumed(build(), state) as loader:
        assert [*loader, *loader] == rest


class Coroutines(Uneven):
    loop = None

    async def __getitem__(self, index):
        first = own_draw()
        await asyncio.sleep(0.001 * (index % 3))
        self.loop = self.loop or asyncio.get_running_loop()
        assert self.loop is asyncio.get_running_loop()  # as an HTTP session demands
        return [index, first, own_draw()]


@pytest.mark.parametrize("threads", [1, 6])
@pytest.mark.parametrize("workers", [0, 2])
def test_coroutines_are_awaited_each_with_its_own_generator(threads, workers):
    class Plain(Uneven):
        def __getitem__(self, index):
            return [index, own_draw(), own_draw()]

    found = run(View(Coroutines()).map(augment), seed=2, num_workers=workers, threads_per_worker=threads)
    assert found == run(View(Plain()).map(augment), seed=2)


def fail_at_7(index):
    if index == 7:
        raise KeyError("corrupt")


@pytest.mark.parametrize("pool", POOLS)
def test_an_error_comes_in_its_turn_and_costs_one_batch(pool):
    iterator = iter(StatefulDataLoader(Uneven(12, fail_at_7), 3, collate_fn=len, threads_per_worker=8, **POOLS[pool]))
    assert [next(iterator), next(iterator)] == [3, 3]
    with pytest.raises(KeyError, match="corrupt") as caught:
        next(iterator)
    assert "index 7" in str(caught.value) + "".join(getattr(caught.value, "__notes__", ()))
    assert list(iterator) == [3]


@pytest.mark.parametrize("kind", [Uneven, Many])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_sample_is_skipped_as_it_is_without_threads(kind, workers):
    dataset = View(kind(20, fail_at_7)).map(augment)
    options = {"on_error": "skip", "seed": 0, "num_workers": workers}
    assert run(dataset, threads_per_worker=4, **options) == run(dataset, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_with_a_state_is_not_overlapped(workers):
    options = {"num_workers": workers, "collate_fn": lambda rows: [np.asarray(row).tolist() for row in rows]}
    with pytest.warns(UserWarning, match="has a state"):
        found = run(data.Counting(20), threads_per_worker=4, **options)
    assert found == run(data.Counting(20), **options)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "order",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(0)},
        lambda: {"sampler": data.RewindingSampler(40)},
        lambda: {"sampler": data.PrivatelyShuffled(40)},
    ],
)
def test_what_was_read_ahead_of_a_break_leaves_no_trace(order, workers):
    def epochs(threads):
        seed_all(0)
        options = order() | {"num_workers": workers, "persistent_workers": workers > 0, "threads_per_worker": threads}
        with StatefulDataLoader(View(Uneven()).map(augment), 2, collate_fn=list, **options) as loader:
            return [list(itertools.islice(loader, count)) for count in (3, 14, 19, 20)]

    assert epochs(8) == epochs(1)


def test_no_read_is_in_flight_while_a_trainer_without_workers_draws():
    reader = Reader(40, 0.002)
    for _ in StatefulDataLoader(reader, 2, collate_fn=list, threads_per_worker=8):
        doze()
        assert not reader.in_flight


def test_a_dataset_that_fills_a_cache_meanwhile_disturbs_no_bookkeeping():
    class Caching(Uneven):
        def __getitem__(self, index):
            setattr(self, f"row_{index % 300}", {index: [index]})
            self.extra[index] = [index]
            return index

    loader = StatefulDataLoader(Caching(3000, {}), 4, num_workers=1, threads_per_worker=16)
    assert torch.cat(list(loader)).tolist() == list(range(3000))


def test_the_threads_go_with_the_loader():
    def readers():
        return [thread for thread in set(threading.enumerate()) - others if thread.name.endswith("-reader")]

    others = set(threading.enumerate())  # An error that another test has caught keeps its loader until a collection.
    with StatefulDataLoader(Uneven(), 4, collate_fn=list, threads_per_worker=4) as loader:
        iterator = iter(loader)
        next(iterator)
        assert readers()
    del loader, iterator
    assert eventually(lambda: not readers())


def test_a_worker_that_is_closed_begins_no_more_reads(tmp_path):
    def note(index):
        (tmp_path / str(index)).touch()
        time.sleep(0.2 * (index >= 50))

    with StatefulDataLoader(Uneven(999, note), 50, num_workers=1, collate_fn=len, threads_per_worker=2) as loader:
        next(iter(loader))
    assert 50 <= len(list(tmp_path.iterdir())) < 80


def test_without_workers_a_sample_sees_itself_in_the_only_one():
    dataset = Uneven(4, lambda index: (get_worker_info().id, get_worker_info().num_workers, get_worker_info().dataset))
    assert next(iter(StatefulDataLoader(dataset, collate_fn=list, threads_per_worker=2))) == [[0, (0, 1, dataset)]]
    assert get_worker_info() is None


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(4), {"threads_per_worker": 0}, "threads_per_worker must be an integer from 1"),
        (range(4), {"threads_per_worker": 5000}, "at most 1024"),
        (data.Stream(4), {"threads_per_worker": 2}, "map-style"),
        (range(4), {"max_workers": 4, "num_workers": 2}, "needs seed="),
        (range(4), {"max_workers": 4, "seed": 0}, "num_workers from 1 to 4"),
        (range(4), {"max_workers": 1, "num_workers": 2, "seed": 0}, "got 2"),
        (data.Stream(4), {"max_workers": 4, "num_workers": 2, "seed": 0}, "map-style"),
        (range(4), {"stall_timeout": 0}, "seconds above 0"),
        (range(4), {"stall_timeout": "1"}, "seconds above 0"),
        (range(4), {"stall_timeout": float("nan")}, "seconds above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        StatefulDataLoader(dataset, **options)


def seeded_by_index(index):
    """Seed NumPy for one draw and put its state back, as fairseq's `numpy_seed` does."""
    state = np.random.get_state()
    np.random.seed(index)
    doze()
    number = np.random.random()
    np.random.set_state(state)
    return number


class InEachThread(Uneven):
    def __getitem__(self, index):
        if not hasattr(self.extra, "generator"):
            self.extra.generator = random.Random(0)
        return self.extra.generator.random()


class AsyncBySeed(Uneven):
    async def __getitem__(self, index):
        return torch.initial_seed()


class BySeed(Uneven):
    def __getitem__(self, index):
        return torch.initial_seed()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset",
    [
        lambda: Uneven(20, seeded_by_index),
        lambda: InEachThread(20, threading.local()),
        AsyncBySeed,
        lambda: ConcatDataset([Uneven(10), BySeed(10)]),
    ],
)
def test_a_use_of_a_generator_that_leaves_no_trace_in_the_globals_is_seen_too(dataset, workers):
    options = {"seed": 0, "num_workers": workers, "shuffle": False}
    with pytest.warns(UserWarning, match="threads_per_worker is not used"):
        found = run(dataset(), threads_per_worker=6, **options)
    assert found == run(dataset(), **options)


def test_a_profiler_does_not_hide_such_a_use():
    sys.setprofile(lambda *event: None)
    try:
        with pytest.warns(UserWarning, match="a profiler's hook"):
            found = run(BySeed(8), threads_per_worker=6, seed=0, num_workers=0)
    finally:
        sys.setprofile(None)
    assert found == run(BySeed(8), seed=0, num_workers=0)


def test_a_collate_fn_that_goes_by_the_seed_has_its_batchs():
    options = {"seed": 0, "num_workers": 1, "collate_fn": lambda samples: [torch.initial_seed(), forked_draw(0)]}
    assert run(Uneven(), threads_per_worker=6, **options) == run(Uneven(), **options)


def test_a_dataset_sets_itself_up_in_one_thread():
    class Connects(Uneven):
        def __getitem__(self, index):
            if not self.extra:
                time.sleep(0.01)
                self.extra.append(index)
            return len(self.extra)

    assert set(StatefulDataLoader(Connects(20, []), None, threads_per_worker=8)) == {1}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_first_read_that_needs_the_others_gets_them(workers):
    barrier = threading.Barrier(8)
    dataset = Uneven(16, lambda index: barrier.wait(20) >= 0)
    assert len(list(StatefulDataLoader(dataset, 2, num_workers=workers, threads_per_worker=8))) == 8


def test_a_collate_fn_that_awaits_the_samples_itself_works_as_under_torch():
    def gather(coroutines):
        async def all_of_them():
            return await asyncio.gather(*coroutines)

        return [sample[0] for sample in asyncio.run(all_of_them())]

    assert list(StatefulDataLoader(AsyncReader(4), 2, collate_fn=gather)) == [[0, 1], [2, 3]]


def test_a_coroutine_that_exits_leaves_the_loop_running():
    class Exits(Uneven):
        async def __getitem__(self, index):
            raise SystemExit(3)

    with pytest.raises(SystemExit):
        list(StatefulDataLoader(Exits(), threads_per_worker=2))
    assert len(list(StatefulDataLoader(AsyncReader(4), threads_per_worker=2))) == 4


def test_a_timeout_names_every_batch_that_is_being_read():
    dataset = View(Uneven(40, lambda index: time.sleep(3 * (index == 5)))).map(augment)
    with StatefulDataLoader(dataset, 2, num_workers=1, timeout=0.5, collate_fn=len, threads_per_worker=4) as loader:
        with pytest.raises(RuntimeError, match=r"indices \[4, 5\]"):
            list(loader)
        assert loader.stats().restarts == 0


@pytest.mark.parametrize("seed", [None, 0])
def test_a_collate_fn_that_draws_runs_once_for_each_batch(seed):
    def collate(rows):
        return [row.pop("label") for row in rows], random.random()

    def batches(threads):
        rows = [{"label": number} for number in range(20)]
        return run(rows, 1, collate_fn=collate, num_workers=2, seed=seed, threads_per_worker=threads)

    assert batches(4) == batches(1)


@pytest.mark.slow
def test_a_long_wave_is_not_taken_for_a_stall():
    dataset = View(Uneven(20, lambda index: time.sleep(0.2))).map(len)
    loader = StatefulDataLoader(dataset, 2, num_workers=1, prefetch_factor=10, threads_per_worker=2, stall_timeout=1)
    assert (len(list(loader)), loader.stats().restarts) == (10, 0)
