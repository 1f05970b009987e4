"""A `set_epoch` that decides the epoch's order, from its number, from a generator, or by shuffling in place."""

import contextlib
import random

import pytest
from torch.utils.data import IterableDataset

from stateful_dataloader import DataLoader, get_worker_info
from tests.support import global_states, plain, resumed, seed_all, through_disk

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")]

LENGTH = 8
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Ordered:
    def __init__(self, source, in_place=False):
        self.source, self.in_place = source, in_place
        self.epoch, self.order, self.rng = 0, list(range(LENGTH)), random.Random(3)

    def set_epoch(self, epoch):
        self.epoch = epoch
        if not self.in_place:
            self.order = list(range(LENGTH))
        {"number": random.Random(epoch), "global": random, "own": self.rng}[self.source].shuffle(self.order)

    def __len__(self):
        return LENGTH


class Dataset(Ordered):
    def __getitem__(self, index):
        return self.order[index]


class Sampler(Ordered):
    def __iter__(self):
        return iter(self.order)


class Stream(Ordered, IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(self.order[worker.id :: worker.num_workers] if worker else self.order)


def build(target, **options):
    if isinstance(target, Sampler):
        return DataLoader(range(LENGTH), 2, sampler=target, **options)
    return DataLoader(target, 2, **options)


def train(loader):
    """Yield each batch, and None at the top and the end of each epoch. The model draws at every step."""
    for _ in loader.epochs(3):
        yield None
        for batch in loader:
            random.random()
            yield batch.tolist()
        yield None


def assert_resumes_everywhere(make, every=1):
    seed_all(0)
    with contextlib.closing(make()) as loader:
        steps, states = zip(*[(step, through_disk(loader.state_dict())) for step in train(loader)], strict=True)
    for cut in range(1, len(steps), every):
        seed_all(0)
        with contextlib.closing(resumed(make(), states[cut])) as loader:
            assert list(filter(None, train(loader))) == list(filter(None, steps[cut + 1 :])), cut


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("source", ["number", "global", "own"])
@pytest.mark.parametrize("kind", [Dataset, Sampler, Stream])
def test_an_order_that_is_drawn_for_each_epoch_resumes(kind, source, seed):
    assert_resumes_everywhere(lambda: build(kind(source), seed=seed))


@pytest.mark.parametrize("source", ["number", "global", "own"])
def test_a_samplers_list_that_is_shuffled_in_place_resumes(source):
    assert_resumes_everywhere(lambda: build(Sampler(source, in_place=True)))


def test_both_resume_with_persistent_workers():
    assert_resumes_everywhere(lambda: build(Sampler("number", in_place=True), **PERSISTENT), every=3)
    assert_resumes_everywhere(lambda: build(Dataset("global"), seed=1, **PERSISTENT), every=3)


def test_a_list_that_a_sampler_makes_anew_is_not_saved():
    """It may be one rank's share, which another rank must not load."""
    sampler = Sampler("number")
    loader = build(sampler)
    loader.set_epoch(1)
    assert "sampler/order" not in repr(loader.state_dict())
    sampler.in_place = True
    loader.set_epoch(2)
    assert "sampler/order" in repr(loader.state_dict())


def test_under_seed_its_draws_depend_on_the_seed_and_the_epoch_alone():
    def order(script_seed, seed, epoch, **options):
        seed_all(script_seed)
        before = global_states()
        with contextlib.closing(build(Dataset("global"), seed=seed, **options)) as loader:
            plain(loader)
            loader.set_epoch(epoch)
            assert global_states() == before
            return plain(loader)

    assert order(0, 1, 5) == order(7, 1, 5) == order(0, 1, 5, **PERSISTENT)
    assert order(0, 2, 5) != order(0, 1, 5) != order(0, 1, 6)


@pytest.mark.parametrize("source", ["number", "global", "own"])
@pytest.mark.parametrize("kind", [Dataset, Sampler, Stream])
def test_the_first_epoch_goes_on_without_another_call(kind, source):
    """A new object shows epoch 0, though it lacks what set_epoch(0) did."""
    loader = build(kind(source))
    loader.set_epoch(0)
    batches = iter(loader)
    next(batches)
    again = resumed(build(kind(source)), through_disk(loader.state_dict()))
    rest = plain(batches)
    assert again.peek().tolist() == rest[0]
    assert plain(again) == rest


@pytest.mark.parametrize("through_loader", [True, False])
def test_thread_workers_all_draw_one_order(through_loader):
    stream = Stream("global")
    with contextlib.closing(build(stream, worker_method="thread", **PERSISTENT)) as loader:
        for epoch in range(4):
            (loader if through_loader else stream).set_epoch(epoch)
            before = random.getstate()
            assert sorted(item for batch in plain(loader) for item in batch) == list(range(LENGTH))
            assert random.getstate() == before


@pytest.mark.parametrize("options", [{}, {"worker_init_fn": abs}])
def test_the_scripts_draws_before_a_first_batch_are_not_blamed_on_thread_workers(options):
    def make():
        return build(Stream("number"), worker_method="thread", **PERSISTENT, **options)

    with contextlib.closing(make()) as loader:
        batches = iter(loader)
        random.random()
        whole = [next(batches).tolist() for _ in range(4)]
        state = loader.state_dict()
    with contextlib.closing(resumed(make(), state)) as loader:
        assert plain(loader) == []
        random.random()
        assert plain(loader) == whole
