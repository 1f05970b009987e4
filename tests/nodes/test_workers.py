"""ParallelMapper, Prefetcher and PinMemory on real threads and processes."""

import functools
import multiprocessing
import os
import random
import signal
import threading
import time

import pytest
import torch

from stateful_dataloader import ResumeWarning, get_worker_info, nodes
from tests.nodes.parts import cut, fails_on_three, noisy, numbers, outcomes, resumed, same, take
from tests.support import eventually


def in_processes(source, function, workers=2, **options):
    return nodes.ParallelMapper(source, function, workers, method="process", **options)


def dies_once(folder, item):
    marker = folder / str(item)
    if item in (4, 13) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return noisy(item)


def own_draw(item):
    return torch.rand((), generator=get_worker_info().generator).item()


@pytest.mark.parametrize("in_order", [True, False])
def test_a_dead_worker_changes_nothing(tmp_path, caplog, in_order):
    function = functools.partial(dies_once, tmp_path)
    found = list(in_processes(numbers(20), function, in_order=in_order, prebatch=3, seed=1))
    assert (found if in_order else sorted(found)) == list(in_processes(numbers(20), noisy, seed=1))
    assert caplog.text.count("SIGKILL") == 2


def test_a_worker_that_keeps_dying_raises_and_loses_nothing(tmp_path):
    node = in_processes(numbers(8), functools.partial(dies_once, tmp_path), 1, max_worker_restarts=0)
    seen = []
    with pytest.raises(RuntimeError, match=r"SIGKILL while loading indices \[4\]"):
        seen.extend(node)
    assert [item[0] for item in (*seen, *node)] == list(range(8))


def test_random_draws_resume_exactly_on_any_workers_and_differ_by_item_and_pass():
    torch.manual_seed(0)
    loader = nodes.Loader(in_processes(numbers(12), noisy))
    first, second = list(loader), list(loader)
    assert len({draw for item in first + second for draw in item[1:]}) == 72
    torch.manual_seed(0)
    _, state = cut(in_processes(numbers(12), noisy, prebatch=2, snapshot_frequency=2), 7)
    again = resumed(in_processes(numbers(12), noisy, 3, prebatch=5), state)
    assert [list(again), list(again)] == [first[7:], second]


def test_ranks_draw_differently(monkeypatch):
    first = list(nodes.ParallelMapper(numbers(3), own_draw, 1, seed=0))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert not set(first) & set(nodes.ParallelMapper(numbers(3), own_draw, 1, seed=0))


def test_a_threads_own_generator_resumes_and_a_global_one_warns():
    head, state = cut(nodes.ParallelMapper(numbers(9), own_draw, 2, seed=4), 4)
    rest = list(resumed(nodes.ParallelMapper(numbers(9), own_draw, 3), state))
    assert head + rest == list(nodes.ParallelMapper(numbers(9), own_draw, 1, seed=4))
    with pytest.warns(ResumeWarning, match="map_fn drew from a global"):
        list(nodes.ParallelMapper(numbers(3), noisy, 2))
    with pytest.warns(ResumeWarning, match="before a Prefetcher"):
        list(nodes.Prefetcher(nodes.Mapper(numbers(3), lambda item: random.random()), 2))


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_unordered_results_overtake_a_slow_one_which_a_resume_still_delivers(workers):
    release = threading.Event()

    def first_waits(item):
        return release.wait() and item if item == 0 else item

    with nodes.Loader(nodes.ParallelMapper(numbers(12), first_waits, 2, in_order=False)) as loader:
        head = take(loader, 5)
        state = loader.state_dict()
        release.set()
    assert 0 not in head
    again = resumed(nodes.ParallelMapper(numbers(12), same, workers), state)
    head += take(again, 1)
    rest = list(resumed(nodes.ParallelMapper(numbers(12), same, 2 - workers % 3), again.state_dict()))
    assert sorted(head + rest) == list(range(12))


@pytest.mark.parametrize("method", ["thread", "process"])
def test_an_error_keeps_its_type_names_its_item_and_spares_the_rest_of_its_task(method):
    node = nodes.ParallelMapper(numbers(6), fails_on_three, 2, method=method, prebatch=4)
    assert take(node, 3) == [0, 1, 2]
    with pytest.raises(KeyError, match=r"(?s)while mapping 3.*fails_on_three"):
        next(node)
    assert list(node) == [4, 5]


@pytest.mark.parametrize("wrap", [nodes.Prefetcher, lambda source, n: nodes.ParallelMapper(source, same, n)])
def test_a_sources_error_comes_in_its_place(wrap):
    assert outcomes(wrap(nodes.Mapper(numbers(6), fails_on_three), 3)) == [0, 1, 2, KeyError, 4, 5]


def test_what_cannot_be_pickled_is_named_in_both_directions():
    with pytest.raises(TypeError, match="Items must be picklable"):
        next(in_processes(nodes.IterableWrapper([threading.Lock()]), same))
    with pytest.raises(TypeError, match=r"\['lock'\] cannot be pickled"):
        next(in_processes(numbers(1), lambda item: {"lock": threading.Lock()}, multiprocessing_context="fork"))


def test_large_tensors_cross_both_ways_and_outlive_the_workers():
    source = nodes.Mapper(numbers(12), lambda item: torch.full((50_000,), item))
    kept = list(in_processes(source, torch.neg))
    assert [tensor.unique().tolist() for tensor in kept] == [[-item] for item in range(12)]


@pytest.mark.slow
def test_spawned_workers_give_what_forked_ones_do():
    found = [list(in_processes(numbers(4), noisy, 1, multiprocessing_context=way, seed=1)) for way in ("spawn", "fork")]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("wrap", "ahead"),
    [
        (lambda source: nodes.Prefetcher(source, 5), 5),
        (lambda source: nodes.ParallelMapper(source, same, 3), 6),
        (lambda source: nodes.ParallelMapper(source, same, 3, max_concurrent=2, prebatch=4), 7),
    ],
)
def test_reading_ahead_is_bounded(wrap, ahead):
    read = []
    node = wrap(nodes.Mapper(numbers(100), read.append))
    next(node)
    assert eventually(lambda: len(read) == 1 + ahead)
    time.sleep(0.05)
    assert len(read) == 1 + ahead


@pytest.mark.parametrize("how", ["shutdown", "drop", "finish"])
def test_workers_stop(how):
    def workers():
        return {*threading.enumerate(), *multiprocessing.active_children()}

    before = workers()
    loader = nodes.Loader(nodes.Prefetcher(nodes.ParallelMapper(in_processes(numbers(50), same), same, 2), 2))
    loader.state_dict()
    assert workers() <= before
    iterator = iter(loader)
    next(iterator)
    assert len(workers() - before) == 5
    if how == "shutdown":
        loader.shutdown()
    elif how == "finish":
        list(iterator)
    else:
        del loader, iterator
    assert eventually(lambda: workers() <= before)
    if how == "shutdown":
        assert list(iterator) == list(range(1, 50))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pin_memory_pins_where_it_can_and_resumes():
    def pipeline():
        return nodes.PinMemory(nodes.Collator(numbers(8), 2))

    head, state = cut(pipeline(), 1)
    batches = head + list(resumed(pipeline(), state))
    assert torch.cat(batches).tolist() == list(range(8))
    assert not torch.cuda.is_available() or all(batch.is_pinned() for batch in batches)
