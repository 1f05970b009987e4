"""The data has generators of its own, which give torch's numbers for as long as nothing else draws."""

import contextlib
import gc
import os
import queue
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler

from stateful_dataloader import DataLoader, ResumeWarning
from stateful_dataloader.checkpoint import generator_memory
from stateful_dataloader.checkpoint.generators import GlobalGenerators, elsewhere, is_freshly_seeded
from tests import data
from tests.engine.test_signals import is_gone
from tests.loader.test_scripts import DATASETS, ORDERS, Poisson
from tests.support import cut, epochs, eventually, global_states, output_of, plain, resumed, script, seed_all, take

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same")


def noisy(kind=DataLoader, **options):
    return kind(data.Numbers(12, noisy=True), 2, shuffle="sampler" not in options, **options)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_while_nothing_else_draws_every_epoch_is_torchs(dataset, order):
    def run(kind):
        seed_all(0)
        loader = kind(DATASETS[dataset](), **ORDERS[order]())
        return [take(loader, count) for count in (None, 3, None, None)]

    assert run(DataLoader) == run(TorchLoader)


@pytest.mark.parametrize("workers", [0, 2])
def test_if_the_data_draws_only_in_workers_the_first_epoch_and_the_programs_generators_are_torchs(workers):
    def run(kind):
        seed_all(0)
        loader = kind(data.Numbers(12, noisy=workers > 0), 2, True, num_workers=workers)
        batches = iter(loader)
        data.noise()
        first = [(batch.tolist(), data.noise()) for batch in batches]
        return first, [data.noise() for _ in loader], global_states()

    assert run(DataLoader) == run(TorchLoader)


def before_each_epoch(loader, seed):
    return [(seed(epoch), plain(loader), data.noise())[1] for epoch in range(4)]


def before_each_step(loader, seed):
    batches = iter(loader)
    return [(seed(step), next(batches).tolist(), data.noise())[1] for step in range(5)]


@pytest.mark.parametrize("loop", [before_each_epoch, before_each_step])
@pytest.mark.parametrize("seed", [seed_all, lambda _: seed_all(0), lambda n: (seed_all(n), torch.rand(3))])
def test_seeding_steers_as_under_torch(loop, seed):
    def run(kind):
        seed_all(77)
        return loop(noisy(kind), seed)

    assert run(DataLoader) == run(TorchLoader)


def test_so_does_seeding_with_one_number_and_then_drawing():
    def run(kind):
        return before_each_epoch(noisy(kind), lambda _: (seed_all(0), data.noise()))

    assert run(DataLoader) == run(TorchLoader)


@pytest.mark.parametrize("seeds_first", [False, True])
@pytest.mark.parametrize("saved_at", [2, 3, 5])
def test_a_script_that_seeds_at_every_step_resumes(saved_at, seeds_first):
    def run(state, first):
        seed_all(0)
        batches = iter(loader := resumed(DataLoader(data.Stream(16, noisy=True), 2), state))
        for step in range(first, 8):
            if seeds_first:
                seed_all(10 + step)
            batch = next(batches)
            if not seeds_first:
                seed_all(10 + step)
            yield batch.tolist(), loader.state_dict()

    batches, states = zip(*run({}, 0), strict=True)
    assert tuple(batch for batch, _ in run(states[saved_at - 1], saved_at)) == batches[saved_at:]


@pytest.mark.parametrize("start_up", ["before the load", "after the load"])
@pytest.mark.parametrize("number", [lambda step: 1234, lambda step: step])
def test_a_script_that_seeds_now_and_then_resumes(number, start_up):
    def run(state, step):
        seed_all(0)
        loader = resumed(noisy(), state)
        if start_up == "after the load":
            seed_all(0)
        for _ in loader.epochs(3):
            for batch in loader:
                step += 1
                if step % 4 == 3:
                    seed_all(number(step))
                torch.rand(3)
                yield batch.tolist(), loader.state_dict()

    batches, states = zip(*run({}, 0), strict=True)
    for step, state in enumerate(states, 1):
        assert tuple(batch for batch, _ in run(state, step)) == batches[step:], step


@pytest.mark.parametrize("length", [9, 12])
def test_seeding_for_each_epoch_of_another_loader_resumes_after_the_first(length):
    def run(states):
        seed_all(0)
        loaders = (
            resumed(DataLoader(range(4), 1, True), states[0]),
            resumed(DataLoader(range(length), 3, True), states[1]),
        )
        for epoch in loaders[0].epochs(4):
            seed_all(5 + epoch)
            for pair in zip(loaders[0], loaders[1].cycle(), strict=False):
                yield plain(pair), [loader.state_dict() for loader in loaders]

    batches, states = zip(*run([{}, {}]), strict=True)
    for step in range(5, 16):
        assert tuple(batch for batch, _ in run(states[step - 1])) == batches[step:], step


class DrawsLate(data.Numbers):
    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(())] if index > 1 else [0.0] * 3)


@pytest.mark.parametrize("follow", [iter, DataLoader.cycle])
def test_zipped_loaders_draw_apart_even_if_they_first_draw_late(follow):
    def run(states):
        seed_all(0)
        first, *others = loaders = [resumed(DataLoader(DrawsLate(8), None), state) for state in states]
        for step in zip(first, *map(follow, others), strict=False):
            yield plain(step), [loader.state_dict() for loader in loaders]

    steps, states = zip(*run([{}] * 3), strict=True)
    assert len({number for step in steps[2:] for sample in step for number in sample}) == 6 * 3 * 3
    assert tuple(step for step, _ in run(states[0])) == steps[1:]
    assert tuple(step for step, _ in run([{}] * 3)) == steps


def test_a_look_at_another_loader_that_is_still_held_changes_no_shuffle():
    def run(kind):
        seed_all(0)
        other, loader = (kind(range(12), 2, True) for _ in range(2))
        look = iter(other)
        return next(look).tolist(), epochs(loader, 3)

    assert run(DataLoader) == run(TorchLoader)


def test_a_loader_of_an_earlier_run_or_one_that_has_ended_changes_no_number():
    def run(kind):
        seed_all(0)
        other, loader = (kind(dataset, None) for dataset in (range(3), DrawsLate(6)))
        list(other), next(iter(other))
        return plain(loader)

    seed_all(0)
    earlier = iter(DataLoader(DrawsLate(6), None))
    next(earlier)
    assert run(DataLoader) == run(TorchLoader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batches", [2, 6, None])
def test_torchs_global_generator_is_the_datas_own_when_it_is_given(batches, workers):
    def build(kind=DataLoader):
        return noisy(kind, generator=torch.manual_seed(3), num_workers=workers)

    seed_all(0)
    expected = epochs(build(TorchLoader), 3)
    seed_all(0)
    assert epochs(build(), 3) == expected
    seed_all(0)
    _, state = cut(build(), batches)
    loader = build()
    before = global_states()
    loader.load_state_dict(state)
    assert global_states() == before
    found = [(batch.tolist(), data.noise())[0] for _ in loader.epochs(3) for batch in loader]
    assert found == [batch for epoch in expected for batch in epoch][batches or 6 :]


def test_a_state_that_holds_it_as_the_loaders_own_goes_on_with_the_same_shuffles():
    saved = DataLoader(range(12), 2, True, generator=torch.Generator().manual_seed(3))
    iterator = iter(saved)
    take(iterator, 2)
    loader = resumed(DataLoader(range(12), 2, True, generator=torch.default_generator), saved.state_dict())
    assert epochs(loader, 3) == [plain(iterator), *epochs(saved, 2)]


def test_the_programs_numbers_are_never_the_datas():
    class Floats(data.Numbers):
        def __getitem__(self, index):
            return [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]

    seed_all(0)
    one, other = (DataLoader(Floats(20), None) for _ in range(2))
    rows = [row for _ in range(2) for pair in zip(one, other, strict=True) for row in (*pair, Floats(1)[0])]
    assert len({number for row in rows for number in row}) == 3 * len(rows) == 360
    assert torch.initial_seed() == 0


@pytest.mark.parametrize("step", [1, 6, 8])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_load_leaves_the_programs_generators_alone_and_a_restored_model_goes_on_exactly(step, workers):
    def run(loader):
        for _ in loader.epochs(3):
            for batch in loader:
                yield (batch.tolist(), data.noise()), loader.state_dict(), data.read_generators()

    seed_all(0)
    steps, states, generators = zip(*run(noisy(num_workers=workers)), strict=True)
    seed_all(1)
    loader = noisy(num_workers=workers)
    data.write_generators(generators[step - 1])
    before = global_states()
    loader.load_state_dict(states[step - 1])
    assert global_states() == before
    assert tuple(each for each, _, _ in run(loader)) == steps[step:]


def test_a_sampler_that_draws_in_turns_with_its_dataset_is_replayed():
    def build():
        return DataLoader(data.Numbers(12, noisy=True), batch_sampler=Poisson())

    loader = build()
    steps = [(batch.tolist(), data.noise(), loader.state_dict()) for batch in loader]
    assert epochs(resumed(build(), steps[3][2]), 2) == [[batch for batch, _, _ in steps[4:]], plain(loader)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batches", [1, None])
@pytest.mark.parametrize("is_alike", [True, False])
def test_rank_zeros_state_on_another_rank(is_alike, batches, workers):
    def build(rank):
        seed_all(42 if is_alike else 42 + rank)
        return noisy(sampler=DistributedSampler(range(12), 2, rank), num_workers=workers)

    def noise(loader):
        return [sample[1] for epoch in epochs(loader, 2) for batch in epoch for sample in batch]

    state = cut(build(0), batches)[1]
    found = noise(resumed(build(1), state))
    if is_alike:
        assert found == noise(resumed(build(1), cut(build(1), batches)[1]))
    else:
        assert not set(found) & set(noise(resumed(build(0), state)))


def in_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize("batches", [2, None])
def test_in_another_thread_it_resumes_while_nothing_else_draws(batches):
    seed_all(0)
    loader = noisy()
    iterator = iter(loader)
    in_a_thread(take, iterator, batches)
    state = loader.state_dict()
    expected = [in_a_thread(plain, iterator)] * bool(batches) + [in_a_thread(plain, iter(loader))]
    seed_all(1)
    loader = resumed(noisy(), state)
    assert [in_a_thread(plain, iter(loader)) for _ in expected] == expected


@pytest.mark.parametrize("kind", [data.Numbers, data.Deferred])
@pytest.mark.parametrize("is_noisy", [False, True])
def test_if_the_model_draws_too_the_resume_says_so_unless_the_data_does_not(kind, is_noisy):
    def steps(loader, count):
        batches = iter(loader)
        return [(in_a_thread(take, batches, 1), data.noise(), loader.state_dict()) for _ in range(count)]

    whole = steps(DataLoader(kind(16, noisy=is_noisy), 2), 5)
    loader = resumed(DataLoader(kind(16, noisy=is_noisy), 2), whole[3][2])
    with pytest.warns(ResumeWarning, match="a thread that reads") if is_noisy else contextlib.nullcontext():
        [(batch, *_)] = steps(loader, 1)
    assert (batch == whole[4][0]) != is_noisy


def test_a_model_that_draws_during_another_threads_fetch_keeps_its_numbers_and_changes_no_shuffle():
    class Waiting(data.Numbers):
        def __getitem__(self, index):
            asked.put(None)
            assert answered.acquire(timeout=20)
            return index

    def run(draws):
        seed_all(0)
        loader, numbers = DataLoader(Waiting(4), shuffle=True), []
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(epochs, loader, 2)
            for _ in range(8):
                asked.get(timeout=20)
                numbers += torch.rand(draws).tolist()
                answered.release()
        assert len(set(numbers)) == 8 * draws
        return found.result()

    asked, answered = queue.Queue(), threading.Semaphore(0)
    assert run(0) == run(3)


def test_a_generator_that_runs_when_the_loop_is_left_cannot_reach_the_programs():
    class Forking(data.Stream):
        def __iter__(self):
            with torch.random.fork_rng(devices=[]):
                yield from super().__iter__()

    iterator = iter(DataLoader(Forking(8, noisy=True)))
    next(iterator), data.noise()
    before = global_states()
    del iterator
    assert global_states() == before


@pytest.mark.parametrize("has_memory", [True, False])
def test_states_are_the_same_through_memory_and_through_the_public_methods(has_memory, monkeypatch):
    assert generator_memory.of_python(random.Random()) is not None
    assert generator_memory.of_torch() is not None
    assert generator_memory.of_numpy(np.random.RandomState(), np.random.MT19937()) is not None
    quick = GlobalGenerators()
    if not has_memory:
        monkeypatch.setattr(generator_memory, "_PYTHON_FITS", False)
        monkeypatch.setattr(generator_memory, "_NUMPY_SPARE", None)
    generators = GlobalGenerators()

    def gaussians():
        return [(random.gauss(0, 1), np.random.randn(), torch.randn(()).item()) for _ in range(3)]

    seed_all(0)
    assert all(is_freshly_seeded(*each) for each in generators.read().items())
    assert not any(is_freshly_seeded(name, elsewhere(name, state)) for name, state in generators.read().items())
    gaussians()
    states, stamp = generators.read(), generators.stamp()
    assert states == quick.read()
    expected = gaussians()
    seed_all(1)
    assert generators.stamp() != stamp
    generators.write(states)
    assert gaussians() == expected


DRAWS = {
    "python": random.random,
    "python's spare": lambda: random.gauss(0, 1),
    "numpy": np.random.random,
    "numpy's spare": np.random.randn,
    "torch": lambda: torch.rand(()).item(),
    "torch's spare": lambda: torch.randn(()).item(),
}


@given(st.lists(st.sampled_from(["swap", "swap", "read", *DRAWS]), max_size=40))
def test_two_sides_that_swap_the_generators_each_draw_as_if_alone(steps):
    generators = GlobalGenerators()
    seed_all(0)
    parked, side, drawn = generators.read(), 0, ([], [])
    for step in steps:
        if step == "swap":
            present = generators.read()
            generators.change(present, parked)
            parked, side = present, 1 - side
        elif step == "read":
            assert generators.read() == generators.read(["python", "numpy", "torch"])
        else:
            drawn[side].append((step, DRAWS[step]()))
    for numbers in drawn:
        seed_all(0)
        assert numbers == [(step, DRAWS[step]()) for step, _ in numbers]


def test_the_garbage_collector_may_drop_an_iterator_while_torch_has_locked_a_generator():
    source = """
        import gc, itertools, torch
        from stateful_dataloader import DataLoader

        class SavesTheGenerator(list):
            def state_dict(self):
                return {"rng": torch.get_rng_state()}

            def load_state_dict(self, state):
                pass

        gc.set_threshold(1, 10**9)
        generators = torch.default_generator, torch.Generator()
        for generator, kind, looks, keeps in itertools.product(generators, (list, SavesTheGenerator), (0, 1), (0, 1)):
            gc.disable()
            loader = DataLoader(kind(range(8)), shuffle=True, generator=generator)
            cycle = [iter(loader), None if keeps else loader]
            cycle.append(cycle)
            next(cycle[0]), next(cycle[0]), torch.rand(1), looks and next(iter(loader))
            kept = loader if keeps else None
            del cycle, loader
            gc.enable()
            generator.get_state()  # Up to Python 3.11, the collector starts in here, with the generator locked.
            assert kept is None or kept.progress.batches == 2
        print("done")
    """
    assert output_of(script(source), timeout=60) == "done\n"


class CountsItsLoops(torch.utils.data.IterableDataset):
    loops = 0

    def __iter__(self):
        try:
            yield from range(10 * self.loops, 10 * self.loops + 3)
        finally:
            self.loops += 1
            random.random()

    def state_dict(self):
        return {"loops": self.loops}

    def load_state_dict(self, state):
        self.loops = state["loops"]


def test_a_look_that_the_garbage_collector_frees_is_undone_like_any_other():
    loader = DataLoader(CountsItsLoops(), None)
    list(loader)
    again = resumed(DataLoader(CountsItsLoops(), None), loader.state_dict())
    cycle = [iter(again)]
    cycle.append(cycle)
    next(cycle[0])
    before = global_states()
    del cycle
    gc.collect()
    again.state_dict()
    assert global_states() == before
    assert list(again) == [10, 11, 12]


def test_workers_end_as_soon_as_the_garbage_collector_frees_their_iterator():
    loader = DataLoader(
        range(100), collate_fn=lambda samples: os.getpid(), num_workers=1, multiprocessing_context="fork"
    )
    cycle = [iter(loader)]
    cycle.append(cycle)
    worker = next(cycle[0])
    del cycle
    gc.collect()
    assert eventually(lambda: is_gone(worker))
    assert loader.progress.batches == 1


def test_a_change_to_the_dataset_outlasts_an_iterator_that_was_collected_before_it():
    loader = DataLoader(dataset := CountsItsLoops(), None)
    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0]), next(cycle[0])
    del cycle
    gc.collect()
    dataset.loops = 5
    assert [next(iter(loader)) >= 50 for _ in loader.epochs(1)] == [True]


def test_a_collected_iterator_does_not_keep_its_loaders_owner_alive():
    class Trainer:
        def collate(self, samples):
            return samples

    trainer = Trainer()
    trainer.loader = DataLoader(range(4), collate_fn=trainer.collate)
    cycle = [iter(trainer.loader)]
    cycle.append(cycle)
    next(cycle[0])
    reference = weakref.ref(trainer)
    del cycle, trainer
    gc.collect(), gc.collect()
    assert reference() is None
