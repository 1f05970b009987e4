"""Generators that users' objects hold, wherever they hold them."""

import functools
import multiprocessing
import os
import random
import signal
import site
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset

from stateful_dataloader import DataLoader, ResumeWarning, ShardedStream, StateError, get_worker_info
from tests import data
from tests.compat.support import WORKERS
from tests.support import cut, epochs, plain, resumed, seed_all, take, through_disk

pytestmark = [
    pytest.mark.forks,
    pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same"),
]

GLOBAL = random.Random(0)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


class Transformed:
    def __init__(self, transform, length=12):
        self.transform, self.length = transform, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, self.transform()], dtype=torch.float64)


class Holder:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        return draw(self.generator)


class Slotted:
    __slots__ = ("generator",)
    __init__, __call__ = Holder.__init__, Holder.__call__


class Module(torch.nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self):
        return draw(self.generator)


class Late:
    def __init__(self, make):
        self.make = make

    def __call__(self):
        if not hasattr(self, "generator"):
            self.generator = self.make()
        return draw(self.generator)


def in_a_class(generator):
    class Shared:
        rng = generator

        def __call__(self):
            return draw(self.rng)

    return Shared()


def in_a_module(generator):
    GLOBAL.seed(generator.random())
    return lambda: GLOBAL.random()


def deep_in_containers(generator):
    steps = {"train": [(None, Holder(generator))]}
    return lambda: steps["train"][0][1]()


def among_many(generator):
    steps = [Holder(random.Random(generator.random())) for _ in range(40)]
    return lambda: steps[20]()


def in_a_decorated_method(generator):
    class Decorated:
        @torch.no_grad()
        def __call__(self):
            return GLOBAL.random()

    GLOBAL.seed(generator.random())
    return Decorated()


def in_another_module(generator):
    data.SHARED.seed(generator.random())
    return lambda: data.SHARED.random()


def in_an_installed_module(generator):
    module = sys.modules["installed"] = types.ModuleType("installed")
    module.RNG = random.Random(generator.random())
    source = "class Noise:\n    def __call__(self):\n        return draw()\ndef draw():\n    return RNG.random()"
    exec(compile(source, f"{site.getsitepackages()[0]}/installed.py", "exec"), vars(module))
    return module.Noise()


def in_a_cache(generator):
    get = functools.cache(lambda: random.Random(3))
    return lambda: get().random()


def among_pairs(generator):
    steps = [(int, 0.5) for _ in range(20)]
    steps[7] = generator.random, 0.5
    return lambda: sum(step() for step, _ in steps)


class SeededInEachProcess(Holder):
    pid = -1

    def __call__(self):
        if self.pid != os.getpid():
            self.pid = os.getpid()
            self.generator.seed(4)
        return super().__call__()


PLACES = {
    "decorated": in_a_decorated_method,
    "other module": in_another_module,
    "cache": in_a_cache,
    "pairs": among_pairs,
    "process id": SeededInEachProcess,
    "attribute": Holder,
    "slot": Slotted,
    "closure": lambda generator: lambda: draw(generator),
    "default": lambda generator: lambda generator=generator: draw(generator),
    "partial": lambda generator: functools.partial(draw, generator),
    "method": lambda generator: generator.random,
    "module": lambda generator: torch.nn.ModuleDict({"step": Module(generator)})["step"],
    "class": in_a_class,
    "global": in_a_module,
    "installed module": in_an_installed_module,
    "containers": deep_in_containers,
    "long list": among_many,
    "first use": lambda generator: Late(lambda: random.Random(3)),
}
KINDS = {
    "python": random.Random,
    "numpy": np.random.default_rng,
    "philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "legacy": np.random.RandomState,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}


def assert_resumes(build, before=1, batches=2):
    """`build` is given another seed in the second process."""
    seed_all(0)
    with build(0) as loader:
        epochs(loader, before)
        iterator = iter(loader)
        take(iterator, batches)
        state = through_disk(loader.state_dict())
        expected = [plain(iterator), plain(loader)]
    seed_all(1)
    with resumed(build(1), state) as loader:
        assert epochs(loader, 2) == expected


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("place", PLACES)
def test_it_is_found_wherever_it_is(place, workers):
    assert_resumes(lambda seed: DataLoader(Transformed(PLACES[place](random.Random(seed))), 2, **WORKERS[workers]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_resumes(kind, workers, seed):
    assert_resumes(lambda own: DataLoader(Transformed(Holder(KINDS[kind](own))), 2, num_workers=workers, seed=seed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [lambda part: Subset(part, range(10)), lambda part: ConcatDataset([part, part]), lambda part: Stacked(part)]
)
def test_wrappers_hide_nothing(wrap):
    assert_resumes(lambda seed: DataLoader(wrap(Transformed(Holder(random.Random(seed)))), 2, num_workers=2))


class Stacked(StackDataset):
    def __getitems__(self, indices):
        return [row[0] for row in super().__getitems__(indices)]


@pytest.mark.parametrize("workers", [0, 2])
def test_those_of_collate_fn_and_of_a_sampler(workers):
    def build(seed):
        generator = np.random.default_rng(seed)
        collate = lambda rows: torch.tensor([*rows, generator.random()])  # noqa: E731
        return DataLoader(range(12), 2, sampler=data.PrivatelyShuffled(12), collate_fn=collate, num_workers=workers)

    assert_resumes(build)


@pytest.mark.slow
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("batches", [1, 6])
def test_one_that_each_new_worker_seeds_from_the_system_resumes_in_later_epochs_too(make, batches):
    assert_resumes(lambda seed: DataLoader(Transformed(Late(make)), 2, num_workers=2), batches=batches)
    first, second = epochs(DataLoader(Transformed(Late(make)), 2, num_workers=2), 2)
    assert len({sample[1] for batch in first + second for sample in batch}) == 24


@pytest.mark.parametrize("batches", [1, 7, 14])
def test_so_do_those_that_later_batches_make(batches):
    def build(seed):
        parts = [Transformed(Late(make)) for make in (np.random.default_rng, random.Random, np.random.default_rng)]
        return DataLoader(torch.utils.data.ConcatDataset(parts), 2, num_workers=2)

    assert_resumes(build, batches=batches)
    assert len({sample[1] for batch in plain(build(0)) for sample in batch}) == 36


def test_one_that_a_later_batch_seeds_by_rule_gives_torchs_numbers():
    class ByCount(data.Numbers):
        count, rng = 0, None

        def __getitem__(self, index):
            self.count += 1
            if index > 5:
                self.rng = self.rng or random.Random(self.count + random.getrandbits(20))
            return torch.tensor([index, (self.rng or random).getrandbits(20)])

    def run(kind):
        torch.manual_seed(0)
        return plain(kind(ByCount(12), 2, num_workers=1))

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


class MadeInPlace(data.Numbers):
    """Its first use also changes objects that it had before."""

    def __init__(self, seed):
        super().__init__(8)
        self.seed, self.slots, self.cache, self.seeds = seed, [None], {}, np.random.SeedSequence(5)

    def __getitem__(self, index):
        self.slots[0] = self.slots[0] or np.random.default_rng(self.seed(self))
        return self.cache.get(index) or self.cache.setdefault(index, self.slots[0].random())


@pytest.mark.parametrize("seed", [lambda dataset: 7, lambda dataset: dataset.seeds.spawn(1)[0]])
def test_so_does_one_in_a_list_beside_a_cache(seed):
    loaders = (kind(MadeInPlace(seed), 2, num_workers=1) for kind in (DataLoader, torch.utils.data.DataLoader))
    ours, torchs = map(plain, loaders)
    assert ours == torchs


def test_one_in_a_list_that_the_system_seeds_resumes():
    class Uncached(MadeInPlace):
        def __getitem__(self, index):
            self.cache.clear()
            return super().__getitem__(index)

    assert_resumes(lambda seed: DataLoader(Uncached(lambda dataset: None), 2, num_workers=1), batches=4)


def test_a_transform_that_is_swapped_in_between_epochs_is_found():
    def build(seed):
        loader = DataLoader(Transformed(lambda: 0), 2)
        plain(loader)
        loader.dataset.transform = Holder(random.Random(seed))
        return loader

    assert_resumes(build)


@pytest.mark.parametrize("place", ["attribute", "first use"])
def test_a_killed_worker_changes_nothing(place):
    def build():
        return DataLoader(Transformed(PLACES[place](random.Random(0))), num_workers=1)

    expected = plain(build())
    others = set(multiprocessing.active_children())
    iterator = iter(loader := build())
    first = take(iterator, 2)
    [worker] = set(multiprocessing.active_children()) - others
    os.kill(worker.pid, signal.SIGKILL)
    assert first + plain(iterator) == expected
    assert loader.stats().restarts == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("place", PLACES)
def test_without_a_seed_the_epochs_are_torchs(place, workers):
    def run(loader):
        return epochs(loader(Transformed(PLACES[place](random.Random(0))), 2, num_workers=workers), 2)

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_with_a_seed_each_sample_has_its_own_numbers_on_any_workers(place):
    def samples(own, workers, batch_size):
        loader = DataLoader(Transformed(PLACES[place](random.Random(own))), batch_size, num_workers=workers, seed=7)
        return [sample[1] for epoch in epochs(loader, 2) for batch in epoch for sample in batch]

    assert samples(0, 0, 1) == samples(1, 2, 3)
    assert len(set(samples(0, 2, 2))) == 24


def test_with_a_seed_equal_generators_stay_equal_and_others_differ():
    generators = [random.Random(1), random.Random(1), random.Random(2)]
    loader = DataLoader(range(4), collate_fn=lambda rows: [each.random() for each in generators], seed=0)
    assert all(image == mask != other for image, mask, other in loader)


def test_a_seed_leaves_those_of_a_stream_and_of_a_sampler_alone():
    class Split(IterableDataset):
        generator = random.Random(0)

        def __iter__(self):
            info = get_worker_info()
            return iter(self.generator.sample(range(12), 12)[info.id :: info.num_workers])

    assert sorted(DataLoader(Split(), None, num_workers=2, seed=1)) == list(range(12))
    seed_all(0)
    expected = list(data.PrivatelyShuffled(12))
    seed_all(0)
    assert list(DataLoader(range(12), None, sampler=data.PrivatelyShuffled(12), seed=1)) == expected


def advice_from(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epochs(DataLoader(Transformed(Holder(random.Random(0))), **options), 2)
    return [str(warning.message) for warning in caught if "same random numbers" in str(warning.message)]


def test_workers_that_draw_the_same_numbers_are_reported_once():
    [message] = advice_from(num_workers=2)
    assert "dataset/transform/generator" in message


def seed_by_worker(number):
    get_worker_info().dataset.transform.generator.seed(number)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"seed": 0}, {"worker_init_fn": seed_by_worker}])
def test_workers_that_draw_their_own_are_not(options):
    assert advice_from(**{"num_workers": 2} | options) == []


def test_threads_that_share_one_are_warned_of():
    with pytest.warns(ResumeWarning, match="generator of its own in a thread worker"):
        plain(DataLoader(Transformed(Holder(random.Random(0))), num_workers=2, worker_method="thread"))


def test_one_without_a_state_is_named_at_the_first_save():
    class Dice(random.Random):
        def getstate(self):
            raise NotImplementedError

    with pytest.warns(ResumeWarning, match="dataset/transform/generator is a Dice"):
        DataLoader(Transformed(Holder(Dice()))).state_dict()


def test_one_that_has_moved_is_named_at_the_load():
    _, state = cut(DataLoader(Transformed(Holder(random.Random(0)))), 2)
    with pytest.warns(ResumeWarning, match="state is for dataset/transform/generator.*not there"):
        DataLoader(Transformed(random.Random(0).random)).load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "stream", [data.JitteredStream, data.JitteredRewinding, data.JitteredDeferred, data.ShufflesAndJitters]
)
def test_a_stream_whose_state_leaves_them_out(stream, workers):
    assert_resumes(lambda seed: DataLoader(stream(17), 2, **WORKERS[workers]), batches=5)


def test_a_stream_that_needs_its_epoch_replayed_resumes_from_a_resumed_run():
    def build():
        return DataLoader(data.ShufflesAndJitters(17), 2)

    seed_all(0)
    expected = plain(build())
    seed_all(0)
    first, state = cut(build(), 1)
    second, state = cut(resumed(build(), state), 4)
    assert first + second + plain(resumed(build(), state)) == expected


def test_and_is_refused_if_replay_is_forbidden():
    _, state = cut(DataLoader(data.ShufflesAndJitters(17), 2), 5)
    with pytest.raises(StateError, match="leaves out dataset/jitter"):
        plain(resumed(DataLoader(data.ShufflesAndJitters(17), 2, resume="state"), state))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_reader_of_a_sharded_stream(workers):
    def build(seed):
        generator = random.Random(seed)

        def read(shard):
            return (torch.tensor([shard, row, generator.random()]) for row in range(5))

        return DataLoader(ShardedStream(read, list(range(4))), 2, num_workers=workers)

    assert_resumes(build, batches=4)


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("batches", [1, 9])
@pytest.mark.parametrize("stream", [data.Stream, data.Rewinding, data.Deferred])
def test_one_that_a_streams_collate_fn_makes_at_first_use(stream, batches, workers):
    def build(seed):
        late = Late(lambda: random.Random(3))
        return DataLoader(stream(8), 2, collate_fn=lambda rows: rows[0] + late(), **WORKERS[workers])

    with build(0) as loader:
        plain(loader)
        iterator = iter(loader)
        is_inside = len(take(iterator, batches)) == batches
        state = loader.state_dict()
        expected = [plain(iterator)] * is_inside + epochs(loader, 1)
    assert epochs(resumed(build(1), state), len(expected)) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_draws_from_the_datasets(workers):
    def build(seed):
        dataset = data.Jittered(12)
        return DataLoader(dataset, 2, sampler=data.ShuffledByDataset(dataset), num_workers=workers)

    assert_resumes(build)


def test_two_loaders_that_share_a_transform():
    def build():
        transform = Holder(random.Random(0))
        return DataLoader(Transformed(transform), 2), DataLoader(Transformed(transform, 30), 2)

    first, second = build()
    pairs = zip(first, second.cycle(), strict=False)
    next(pairs)
    states = first.state_dict(), second.state_dict()
    expected = [plain(pair) for pair in pairs]
    first, second = map(resumed, build(), states)
    assert [plain(pair) for pair in zip(first, second.cycle(), strict=False)] == expected


def test_one_that_is_the_loaders_too():
    def build(loader=DataLoader):
        generator = KINDS["torch"](1)
        return loader(Transformed(Holder(generator)), 2, True, generator=generator, num_workers=2)

    loader = build()
    first, state, second = plain(loader), loader.state_dict(), plain(loader)
    assert [first, second] == epochs(build(torch.utils.data.DataLoader), 2)
    assert plain(resumed(build(), state)) == second


def test_one_of_a_subclass_that_collates():
    class Mixes(DataLoader):
        def __init__(self, seed):
            self.rng = random.Random(seed)
            super().__init__(range(12), 2, collate_fn=self.mix)

        def mix(self, rows):
            return torch.tensor(self.rng.random())

    assert_resumes(Mixes)


class Permuted(Transformed):
    epoch = 0
    order = None

    def __getitem__(self, index):
        if self.order is None:
            self.set_epoch(0)
        return self.order[index]

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, self.transform.permutation(self.length)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_that_set_epoch_draws_from(workers):
    def run(state=None):
        loader = resumed(DataLoader(Permuted(np.random.default_rng(0)), 3, num_workers=workers), state or {})
        return [(batch.tolist(), loader.state_dict()) for _ in loader.epochs(3) for batch in loader]

    steps = run()
    for step in (1, 5):
        assert [batch for batch, _ in run(steps[step][1])] == [batch for batch, _ in steps[step + 1 :]]


def test_with_a_seed_one_extra_sample_is_loaded_in_the_whole_run():
    class Notes:
        def __init__(self):
            self.rng, self.asked = random.Random(0), []

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.asked.append(index)
            return self.rng.random()

    loader = DataLoader(Notes(), seed=0)
    for _ in range(3):
        list(loader)
    assert loader.dataset.asked == [0] + [0, 1] * 3


def test_with_a_seed_a_table_that_is_drawn_at_first_use_is_the_same_in_all_workers():
    loader = DataLoader(Permuted(np.random.default_rng(42)), None, num_workers=2, seed=0)
    assert plain(loader) == np.random.default_rng(42).permutation(12).tolist()
