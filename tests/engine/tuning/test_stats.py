"""The verdict of `stats()` on planted bottlenecks. `python -m benchmarks.advice` shows that following it helps."""

import re
import time

import pytest

from benchmarks.advice import PLANTED, run
from stateful_dataloader import StatefulDataLoader, get_worker_info
from stateful_dataloader.engine.tuning import stats as figures
from stateful_dataloader.views import View
from tests import data
from tests.engine.tuning.support import Uneven, draws

pytestmark = pytest.mark.slow

CAUSES = {
    "waiting": r"waiting and not computing, so set threads_per_worker=16",
    "waiting, with draws": r"waiting and not computing, so pass seed= and max_workers=16",
    "computing": r"fetch, which computes, so set num_workers=2",
    "stragglers": r"a few slow samples \(indices \d+, \d+, \d+; up to \d+ ms.*so leave prefetch_factor unset",
    "collate_fn": r"is collate, so set num_workers=2, or make collate_fn cheaper",
    "a large state": r"is snapshot, so raise snapshot_every_n_steps",
    "start-up": r"start-up, so set persistent_workers=True",
    "a slow model": r"is not the bottleneck",
}


@pytest.mark.filterwarnings("ignore:threads_per_worker")
@pytest.mark.parametrize("name", PLANTED)
def test_the_verdict_names_the_cause_and_the_setting(name, monkeypatch):
    monkeypatch.setattr(figures, "usable_cores", lambda: 2)
    _, stats = run(PLANTED[name])
    assert re.search(CAUSES[name], str(stats)), str(stats)
    assert "\n" not in str(stats)


def two_slow_samples(index):
    time.sleep(0.4 if index in (13, 40) else 0.001)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "threads_per_worker": 4}])
def test_two_slow_samples_are_named_and_more_workers_are_not_advised(options):
    loader = StatefulDataLoader(Uneven(64, two_slow_samples), 4, collate_fn=list, **options)
    for _ in range(2):
        list(loader)
    stats = loader.stats()
    assert {sample.index for sample in stats.slowest[:2]} == {13, 40}
    assert stats.slowest[2].index not in (13, 40)
    assert 0.001 <= stats.latency.p50 <= stats.latency.p90 < 0.4 <= stats.latency.p99 <= stats.latency.max
    assert stats.waiting_share > 0.5
    assert "a few slow samples" in str(stats)
    assert "num_workers" not in str(stats)


def test_the_first_slow_sample_among_very_quick_ones_is_known_by_its_batch_and_the_next_by_itself():
    class Quick(data.Numbers):
        def __getitem__(self, index):
            if index in (1001, 1011):
                time.sleep(0.3)
            return index

    loader = StatefulDataLoader(Quick(1200), 2, collate_fn=len)
    list(loader)
    first, second = sorted(loader.stats().slowest[:2], key=lambda sample: type(sample.index) is int)
    assert first.index in ([1000, 1001], 1001, 1011)  # A hiccup may have had it timed closely already.
    assert second.index in (1001, 1011)


def test_computing_is_not_taken_for_waiting_when_cores_are_short():
    dataset = Uneven(96, lambda index: sum(range(1_000_000)) and draws())
    loader = StatefulDataLoader(dataset, 4, num_workers=8, collate_fn=list)
    list(loader)
    assert loader.stats().waiting_share < 0.4


def test_a_stream_that_waits_is_not_told_to_overlap():
    class Waiting(data.Stream):
        def __iter__(self):
            for sample in super().__iter__():
                time.sleep(0.02)
                yield sample

    loader = StatefulDataLoader(Waiting(40), 2, num_workers=1)
    list(loader)
    assert str(loader.stats()).endswith("waiting and not computing, so raise num_workers.")


def verdict(dataset, **options):
    with StatefulDataLoader(dataset, **{"batch_size": 4, "collate_fn": list} | options) as loader:
        list(loader)
        return loader.stats()


def wait(value):
    time.sleep(0.02)
    return value


@pytest.mark.parametrize("workers", [0, 1])
def test_overlapped_reads_are_timed_themselves(workers):
    stats = verdict(View(Uneven(400, wait)).map(len), threads_per_worker=8, num_workers=workers)
    assert stats.latency.p50 >= 0.02
    assert "set threads_per_worker=16" in str(stats)


def test_more_threads_are_not_advised_for_a_map_that_waits():
    stats = verdict(View(range(60)).map(wait), threads_per_worker=8, num_workers=1)
    assert "raise num_workers; the threads are mostly idle" in str(stats)


def test_a_slow_sampler_is_named():
    assert "was the sampler" in str(verdict(range(60), sampler=map(wait, range(60)), num_workers=2))


def test_a_collate_fn_that_waits_may_have_more_workers_than_there_are_cores():
    stats = verdict(range(800), collate_fn=wait, num_workers=2)
    assert str(stats).endswith("is collate, so raise num_workers.")


def test_workers_that_cannot_run_ahead_are_told_to_prefetch_more():
    dataset = Uneven(64, lambda index: two_slow_samples(index) or get_worker_info().id)
    assert "set prefetch_factor=16" in str(verdict(dataset, persistent_workers=True, num_workers=2))


def test_workers_that_share_the_work_are_known_to_run_ahead_even_if_persistent():
    loader = StatefulDataLoader(range(8), num_workers=2, persistent_workers=True, seed=0, max_workers=4)
    assert loader.stats().setup.may_run_ahead
