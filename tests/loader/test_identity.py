"""A state holds indices, so a dataset in which they mean other samples is refused."""

import pathlib
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split

from stateful_dataloader import DataLoader, ResumeWarning, StateError
from tests.support import cut, plain, resumed, take

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")

NAMES = [f"/data/{'ab'[number % 2]}/{number}.jpg" for number in range(12)]


class Files:
    def __init__(self, items, length=None):
        self.items, self.length = items, length or len(items)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


HOLDERS = {
    "list": Files,
    "paths": lambda names: Files(tuple(map(pathlib.Path, names))),
    "array": lambda names: Files(np.array(names)),
    "bytes": lambda names: Files(np.array(names, "S")),
    "pairs": lambda names: Files([(name, 0) for name in names]),
    "dicts": lambda names: Files([{"label": 0, "image": name} for name in names]),
    "shards": lambda names: Files(names, length=100),
    "wrapped": lambda names: ConcatDataset([Files(NAMES), Subset(Files(names), range(8))]),
}


@pytest.mark.parametrize("batches", [0, 2, None])
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_another_order_is_refused_and_a_moved_root_is_not(hold, batches):
    _, state = cut(DataLoader(hold(NAMES), 2), batches)
    loader = DataLoader(hold([*NAMES[:-2], NAMES[-1], NAMES[-2]]), 2)
    with pytest.raises(StateError, match=r"items.* has other items, or another order"):
        loader.load_state_dict(state)
    assert loader.progress[:2] == (0, 0)
    moved = [name.replace("/data", "/mnt/disk/copy") for name in NAMES]
    assert plain(resumed(DataLoader(hold(moved), 2), state)) == plain(DataLoader(hold(NAMES), 2))[batches:]


def test_nor_does_one_of_two_roots_that_has_moved():
    def build(root):
        return DataLoader(
            Files([f"{folder}/{number}.jpg" for folder in ("/data/a", f"{root}/b") for number in range(6)]), 2
        )

    assert len(plain(resumed(build("/mnt"), cut(build("/data"), 2)[1]))) == 4


@pytest.mark.parametrize("before", [DataLoader.state_dict, lambda loader: loader.dataset.set_epoch(3)])
def test_neither_a_save_nor_an_epoch_before_the_load_hides_another_order(before):
    class Told(Files):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

    _, state = cut(DataLoader(Told(NAMES), 2), 2)
    before(loader := DataLoader(Told(NAMES[::-1]), 2))
    with pytest.raises(StateError, match="another order"):
        loader.load_state_dict(state)


def test_a_urls_query_makes_no_difference():
    def build(signature):
        return DataLoader(Files([f"https://host{name}?sig={signature}/{name}" for name in NAMES]), 2)

    assert len(plain(resumed(build(2), cut(build(1), 2)[1]))) == 4


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_another_split_is_refused_unless_the_user_goes_on_regardless(kind):
    def build(seed, **options):
        part = random_split(Files(NAMES), [8, 4], torch.Generator().manual_seed(seed))[0]
        return DataLoader(Subset(part.dataset, kind(part.indices)), 2, **options)

    _, state = cut(build(0), 0)
    with pytest.raises(StateError, match="dataset/indices"):
        build(1).load_state_dict(state)
    with pytest.warns(ResumeWarning, match="dataset/indices"):
        assert plain(resumed(build(1, resume="best_effort"), state)) == plain(build(1))


class Caches(Files):
    def __init__(self):
        super().__init__(list(NAMES))
        self.texts, self.blanks, self.seen = [None] * 12, [""] * 12, []

    def __getitem__(self, index):
        self.items[index] = self.texts[index] = self.blanks[index] = f"text {index}"
        self.seen.append(NAMES[index])
        return index


@pytest.mark.parametrize("batches", [2, None])
def test_a_cache_that_fills_is_no_cause(batches):
    plain(loader := DataLoader(Caches(), 2, True))
    _, state = cut(loader, batches)
    assert plain(resumed(DataLoader(Caches(), 2, True), state)) == plain(resumed(loader, state))


class KeepsItsOrder(Files):
    def __init__(self):
        super().__init__(random.Random().sample(NAMES, 12))

    def __getitem__(self, index):
        return NAMES.index(self.items[index])

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


class ResamplesForEachEpoch(Files):
    epoch = 0

    def __init__(self):
        super().__init__(random.Random().sample(NAMES, 12))

    def set_epoch(self, epoch):
        self.epoch, self.items = epoch, random.Random(epoch).sample(NAMES, 12)

    __getitem__ = KeepsItsOrder.__getitem__


@pytest.mark.parametrize("batches", [2, None])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [KeepsItsOrder, ResamplesForEachEpoch])
def test_the_datasets_own_state_and_epoch_are_restored_first(dataset, workers, batches):
    loader = DataLoader(dataset(), 2, num_workers=workers)
    loader.set_epoch(1)
    iterator = iter(loader)
    take(iterator, batches)
    state = loader.state_dict()
    assert plain(resumed(DataLoader(dataset(), 2, num_workers=workers), state)) == plain(
        iterator if batches else loader
    )


@pytest.mark.parametrize("place", [2, 4, 7])
def test_a_subset_that_the_script_draws_anew_for_each_epoch_is_no_cause(place):
    def run(state, first_epoch):
        loader = resumed(DataLoader(Subset(range(20), list(range(8))), 2), state)
        for epoch in range(first_epoch, 3):
            loader.dataset.indices = random.Random(epoch).sample(range(20), 8)
            for batch in loader:
                yield batch.tolist(), loader.state_dict(), epoch
            yield None, loader.state_dict(), epoch + 1

    steps = list(run({}, 0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*harmless if you have changed the dataset on purpose")
        assert [step[0] for step in run(*steps[place][1:])] == [step[0] for step in steps[place + 1 :]]


def test_a_dataset_with_state_in_another_order_is_refused_at_its_first_batch():
    class WithState(Files):
        def state_dict(self):
            return {"scale": 1}

        def load_state_dict(self, state):
            pass

    loader = resumed(DataLoader(WithState(NAMES[::-1]), 2), cut(DataLoader(WithState(NAMES), 2), 2)[1])
    with pytest.raises(StateError, match="another order"):
        plain(loader)


def test_saves_do_not_repeat_the_pass():
    class Name(pathlib.PurePosixPath):
        reads = 0

        def __str__(self):
            Name.reads += 1
            return super().__str__()

    loader = DataLoader(Files(list(map(Name, NAMES))), 2)
    reads = [(loader.state_dict(), Name.reads)[1] for _ in loader]
    assert len(set(reads)) == 1


def test_another_split_in_a_subset_sampler_is_refused_between_epochs():
    def build(indices):
        return DataLoader(range(20), 4, sampler=torch.utils.data.SubsetRandomSampler(indices))

    list(loader := build(list(range(10))))
    assert plain(resumed(build(list(range(10))), loader.state_dict())) == plain(loader)
    with pytest.raises(StateError, match="sampler/indices has other items"):
        resumed(build(list(range(5, 15))), loader.state_dict())
