"""A batch that loses all its samples under `on_error="skip"`."""

from typing import NamedTuple

import pytest
from torch.utils.data import DistributedSampler

from stateful_dataloader import DataLoader
from tests.data import Flawed, Shuffled
from tests.support import cut, indices, plain, resumed, seed_all, through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")


@pytest.mark.parametrize("workers", [0, 2])
def test_after_batch_and_progress_count_only_delivered_batches(workers):
    trained, state = [], {}
    while len(trained) < 7:  # Each run trains on two batches, though it has read all that are left.
        loader = resumed(DataLoader(Flawed(10, {0, 3, 4}), on_error="skip", num_workers=workers), state)
        assert loader.progress.batches == len(trained)
        trained += plain(loader)[:2]
        state = through_disk(loader.state_dict(after_batch=len(trained)))
    assert indices(trained) == [1, 2, 5, 6, 7, 8, 9]


def relied_on(bad, **options):
    loader = DataLoader(Flawed(8, bad, noisy=True), on_error="skip", **options)
    loader._loader_rely_on_length()
    return loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("bad", "expected"),
    [({3}, [0, 1, 2, 2, 4, 5, 6, 7]), ({0, 1, 7}, [2, 2, 2, 3, 4, 5, 6, 6])],
)
def test_if_the_length_is_relied_on_another_batch_takes_its_place(bad, expected, workers):
    assert indices(plain(relied_on(bad, num_workers=workers))) == expected


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "seed": 1, "threads_per_worker": 2},
        lambda: {"sampler": Shuffled(8), "num_workers": 2},
        lambda: {"seed": 1, "num_workers": 1, "max_workers": 2},
    ],
)
def test_that_resumes_from_every_step(options):
    seed_all(0)
    loader = relied_on({0, 4, 7}, **options())
    batches, states = zip(*((batch.tolist(), through_disk(loader.state_dict())) for batch in loader), strict=True)
    assert len(batches) == 8
    for done, state in enumerate(states[:-1], 1):
        assert tuple(plain(resumed(relied_on({0, 4, 7}, **options()), state))) == batches[done:], done


def test_another_ranks_state_gives_this_ranks_stand_in():
    def on(rank):
        return relied_on({5}, sampler=DistributedSampler(range(8), 2, rank, shuffle=False))

    assert indices(plain(resumed(on(1), cut(on(0), 2)[1]))) == indices(plain(on(1)))[2:] == [3, 7]


def test_a_skipped_batch_can_stand_in():
    loader = relied_on({7})
    loader.skip(7)
    assert indices(plain(loader)) == [6]


def test_if_no_batch_can_stand_in_it_raises():
    with pytest.raises(RuntimeError, match="no other can take its place"):
        list(relied_on(set(range(8))))


class Key(NamedTuple):
    sample: int


class ByKey(Flawed):
    def __getitem__(self, key):
        return super().__getitem__(key[0])


def test_indices_that_cannot_be_saved_resume_with_the_same_stand_in():
    def make():
        loader = DataLoader(ByKey(6, {3, 5}), sampler=list(map(Key, range(6))), on_error="skip")
        loader._loader_rely_on_length()
        return loader

    assert indices(plain(make())) == [0, 1, 2, 4, 4, 4]
    assert indices(plain(resumed(make(), cut(make(), 3)[1]))) == [4, 4, 4]


def test_a_stand_in_has_the_lost_batchs_size():
    loader = relied_on({4, 5}, batch_size=2, num_workers=1)
    batches = iter(loader)
    next(batches)
    loader.batch_sampler.batch_size = 8
    assert [batch[:, 0].tolist() for batch in batches] == [[2, 3], [2, 3], [6, 7]]


def test_a_run_of_lost_batches_is_searched_once_and_counted_once():
    class Counted(Flawed):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += 1
            return super().__getitem__(index)

    def epoch(length, bad, size):
        loader = DataLoader(Counted(length, set(bad)), size, on_error="skip")
        loader._loader_rely_on_length()
        return len(list(loader)), loader.stats().skipped_samples

    assert epoch(100, range(10, 70), 1) == (100, 60)
    assert Counted.reads == 160
    assert epoch(192, [*range(40), *range(64, 128)], 64) == (3, 104)
    with pytest.raises(RuntimeError, match="100 samples in a row"):
        epoch(200, range(10, 110), 1)
