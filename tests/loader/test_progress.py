"""`progress`, `skip` and `stats`."""

import io
import time

import pytest
from tqdm import tqdm

from stateful_dataloader import StatefulDataLoader
from tests import data
from tests.loader.test_checkpoints import Metered
from tests.support import cut, indices, plain, resumed, take


def test_progress_is_right_for_tqdm_after_a_resume():
    loader = StatefulDataLoader(range(23), 5, num_workers=2)
    assert loader.progress == (0, 0, 0, 5, 23)
    plain(loader)
    assert loader.progress == (1, 0, 0, 5, 23)
    loader = resumed(StatefulDataLoader(range(23), 5, num_workers=2), cut(loader, 2)[1])
    assert loader.progress == (1, 2, 10, 5, 23)
    bar = tqdm(loader, initial=loader.progress.batches, file=io.StringIO())
    assert [loader.progress.samples for _ in bar] == [15, 20, 23]
    assert bar.n == bar.total == 5


def test_totals_are_given_where_they_are_known():
    class Sized(data.Stream):
        __len__ = data.Numbers.__len__

    assert StatefulDataLoader(data.Stream(7), 2).progress[3:] == (None, None)
    assert StatefulDataLoader(Sized(7), 2, drop_last=True).progress[3:] == (3, 6)
    assert StatefulDataLoader(range(7), batch_sampler=[[0], [1, 2]]).progress[3:] == (2, None)
    state = cut(StatefulDataLoader(range(20), 2), 3)[1]
    assert resumed(StatefulDataLoader(range(20), 5), state).progress[1:] == (3, 6, 6, 20)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [None, range(40)])
def test_skip_loads_no_skipped_sample(workers, sampler):
    def build():
        return StatefulDataLoader(Metered(40), 2, sampler=sampler, num_workers=workers)

    loader = build()
    loader.skip(3)
    assert loader.progress[1:3] == (3, 6)
    first, state = cut(loader, 2)
    assert (indices(first), loader.dataset.loaded[:6]) == ([6, 7, 8, 9], [0] * 6)
    loader = resumed(build(), state)
    loader.skip(10)
    assert indices(plain(loader)) == list(range(30, 40))
    assert sum(loader.dataset.loaded) == 10 + 2 * max(1, workers)  # and each worker's last batch, for the check


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [data.Numbers, data.Rewinding])
def test_skip_inside_a_loop_and_past_the_end(kind, workers):
    def build():
        return StatefulDataLoader(kind(40, noisy=True), 2, num_workers=workers, seed=0)

    expected, loader = plain(build()), build()
    iterator = iter(loader)
    take(iterator, 2)
    loader.skip(3)
    assert take(iterator, 2) == expected[5:7]
    loader.skip(99)
    assert (plain(iterator), loader.epoch, len(plain(loader))) == ([], 1, len(expected))
    with pytest.raises(ValueError, match="-1"):
        loader.skip(-1)


def test_a_seeded_shuffle_of_a_trillion_samples_is_entered_anywhere():
    loader = StatefulDataLoader(range(10**12), 4, shuffle=True, seed=1)
    loader.skip(10**11)
    assert take(loader, 1) == [[loader.sampler[4 * 10**11 + offset] for offset in range(4)]]


class Slow(data.Numbers):
    def __getitem__(self, index):
        time.sleep(0.02)
        return index


def test_stats_say_in_one_line_whether_the_loader_is_the_bottleneck():
    loader = StatefulDataLoader(Slow(20), 2, num_workers=2)
    assert "no batch" in str(loader.stats())
    plain(loader)
    stats = loader.stats()
    assert (stats.batches, stats.restarts, stats.skipped_samples) == (10, 0, 0)
    for worker in stats.workers:
        assert worker.batches == 5
        assert worker.fetch >= 0.2
        assert min(worker.collate, worker.snapshot, worker.transport) > 0
    assert "The loader is the bottleneck" in str(stats)
    assert "num_workers" in str(stats) or "persistent_workers" in str(stats)
    assert "\n" not in str(stats)

    loader = StatefulDataLoader(range(4))
    for _ in loader:
        time.sleep(0.2)
    assert "not the bottleneck" in str(loader.stats())
