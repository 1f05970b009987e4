"""A script that sets `loader.batch_sampler.batch_size`."""

import itertools
import time

import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, get_worker_info

from stateful_dataloader import DataLoader, ShardedStream
from tests.data import Numbers, Rewinding, Shuffled
from tests.support import cut, resumed, seed_all, through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")

RAMP = {1: 3, 2: 5, 7: 1, 9: 4}  # the size that the script sets after each of these steps


class Even(IterableDataset):
    """No state, and equal shares."""

    def __iter__(self):
        info = get_worker_info()
        return (torch.tensor([item]) for item in (range(info.id, 36, info.num_workers) if info else range(36)))


class Batches(Numbers):
    def __getitem__(self, indices):
        return torch.tensor(indices)[:, None]


def rows(shard):
    return (torch.tensor([9 * shard + row]) for row in range(9))


LOADERS = {
    "shuffled": lambda kind, **options: kind(Numbers(36, noisy=True), 2, True, **options),
    "drop_last": lambda kind, **options: kind(Numbers(36), 2, True, drop_last=True, **options),
    "own sampler": lambda kind, **options: kind(Numbers(36), 2, sampler=Shuffled(36), **options),
    "given": lambda kind, **options: kind(
        Numbers(36), batch_sampler=BatchSampler(RandomSampler(range(36)), 2, False), **options
    ),
    "as sampler=": lambda kind, **options: kind(
        Batches(36), None, sampler=BatchSampler(range(36), 2, False), **options
    ),
    "replayed stream": lambda kind, **options: kind(Even(), 2, **options),
    "stateful stream": lambda kind, **options: kind(Rewinding(36, noisy=True), 2, **options),
    "shards": lambda kind, **options: kind(ShardedStream(rows, range(4)), 2, **options),
}
WORKERS = {"0": {}, "2": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def train(loader, step=0, first_epoch=0, sets_before_saving=True):
    """The batches of two epochs, and the epoch and the state after each."""
    batch_sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    batches, saved = [], []
    if not sets_before_saving and step in RAMP:
        batch_sampler.batch_size = RAMP[step]
    for epoch in range(first_epoch, 2):
        for batch in loader:
            batches.append(batch.tolist())
            step += 1
            if sets_before_saving and step in RAMP:
                batch_sampler.batch_size = RAMP[step]
            saved.append((epoch, isinstance(loader, DataLoader) and loader.state_dict()))
            if step in RAMP:
                batch_sampler.batch_size = RAMP[step]
    return batches, saved


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("name", list(LOADERS)[:-2])
def test_the_batches_are_torchs(name, workers):
    runs = []
    for kind in (torch.utils.data.DataLoader, DataLoader):
        seed_all(0)
        runs.append(train(LOADERS[name](kind, **WORKERS[workers]))[0])
    assert runs[0] == runs[1]
    assert len(set(map(len, runs[0]))) > 1


@pytest.mark.parametrize("sets_before_saving", [True, False])
@pytest.mark.parametrize("workers", ["0", *(pytest.param(name, marks=pytest.mark.slow) for name in list(WORKERS)[1:])])
@pytest.mark.parametrize("name", LOADERS)
def test_it_resumes(name, workers, sets_before_saving):
    seed_all(0)
    batches, saved = train(LOADERS[name](DataLoader, **WORKERS[workers]), sets_before_saving=sets_before_saving)
    for step in (2, 7, 9, len(batches) - 2) if WORKERS[workers] else range(1, len(batches)):
        epoch, state = saved[step - 1]
        loader = resumed(LOADERS[name](DataLoader, **WORKERS[workers]), through_disk(state))
        assert train(loader, step, epoch, sets_before_saving)[0] == batches[step:], step


def test_batches_that_were_made_further_ahead_take_the_new_size():
    class Straggling(Numbers):
        def __getitem__(self, index):
            time.sleep(0.3 * (index == 4))
            return self.sample(index)

    loader = DataLoader(Straggling(80), 2, num_workers=2)
    batches = iter(loader)
    assert len(list(itertools.islice(batches, 3))) == 3
    loader.batch_sampler.batch_size = 6
    rest = [batch[:, 0].tolist() for batch in batches]
    assert list(map(len, rest)) == [2] * 4 + [6] * 11
    assert list(itertools.chain(*rest)) == list(range(6, 80))


@pytest.mark.parametrize(("built", "sizes"), [(2, [2, 2, 5, 5, 5, 1]), (5, [2, 2, 5, 5, 5, 1]), (10, [10, 10])])
def test_only_a_loader_that_is_built_with_a_third_size_uses_that_at_once(built, sizes):
    loader = DataLoader(range(22), 2, num_workers=1)
    batches = iter(loader)
    next(batches)
    loader.batch_sampler.batch_size = 5
    assert list(map(len, resumed(DataLoader(range(22), built, num_workers=1), loader.state_dict()))) == sizes


def test_a_rollback_takes_the_size_back():
    loader = DataLoader(range(8), 2)
    _, state = cut(loader, 1)
    loader.batch_sampler.batch_size = 8
    assert list(map(len, resumed(loader, state))) == [2, 2, 2]


def test_peek_skip_and_progress_go_by_the_new_size():
    loader = DataLoader(range(20), 2)
    batches = iter(loader)
    next(batches)
    assert loader.peek().tolist() == [2, 3]
    loader.batch_sampler.batch_size = 3
    assert loader.peek().tolist() == next(batches).tolist() == [2, 3, 4]
    assert loader.progress.total_batches == 7
    loader.skip(2)
    assert next(batches).tolist() == [11, 12, 13]


def test_a_size_that_is_no_count_is_refused():
    loader = DataLoader(range(8), 2)
    batches = iter(loader)
    loader.batch_sampler.batch_size = 0
    with pytest.raises(ValueError, match="batch_size must be an integer from 1"):
        next(batches)


def test_a_size_that_is_set_at_every_start_up_does_not_hide_a_later_one():
    def start_up():
        loader = DataLoader(range(28), 2)
        loader.batch_sampler.batch_size = 4
        return loader

    loader = start_up()
    next(iter(loader))
    loader.batch_sampler.batch_size = 8
    assert list(map(len, resumed(start_up(), loader.state_dict()))) == [8, 8, 8]


@pytest.mark.parametrize("fetches_again", [False, True])
@pytest.mark.parametrize("make", [lambda: range(36), Even])
def test_an_earlier_state_keeps_the_sizes_of_the_batches_that_were_read_ahead(make, fetches_again):
    loader = DataLoader(make(), 2)
    batches = iter(loader)
    assert len(list(itertools.islice(batches, 2))) == 2
    loader.batch_sampler.batch_size = 8
    assert not fetches_again or len(next(batches)) == 8
    assert list(map(len, resumed(DataLoader(make(), 2), loader.state_dict(after_batch=1)))) == [2, 8, 8, 8, 8]


def test_a_run_that_chose_a_new_size_at_start_up_resumes_its_own_later_one():
    def start_up(size, state):
        loader = DataLoader(range(40), 2)
        loader.batch_sampler.batch_size = size
        return resumed(loader, state)

    loader = start_up(6, cut(start_up(4, {}), 1)[1])
    assert len(next(iter(loader))) == 6
    loader.batch_sampler.batch_size = 10
    assert list(map(len, start_up(6, loader.state_dict()))) == [10, 10, 10]


def test_a_size_that_an_earlier_load_restored_is_not_the_scripts_choice():
    def state_with(size):
        loader = DataLoader(range(16), 4)
        loader.batch_sampler.batch_size = size
        return cut(loader, 1)[1]

    loader = resumed(DataLoader(range(16), 4), state_with(8))
    assert list(map(len, resumed(loader, state_with(4)))) == [4, 4, 4]
