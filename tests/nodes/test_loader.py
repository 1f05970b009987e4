"""`nodes.Loader`, and the states that it writes."""

import copy
import json
import signal
import threading
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils import data

from stateful_dataloader import StateError, nodes
from tests.nodes.parts import Counter, Restarting, cut, fails_on_three, noisy, numbers, outcomes, resumed
from tests.support import ROOT, body, eventually, with_body

FIXTURES = ROOT / "tests" / "fixtures" / "nodes"


@pytest.mark.parametrize("read", [3, 4])
@pytest.mark.parametrize(("restart", "expected"), [(True, [0, 1, 2]), (False, [])])
def test_a_finished_pass_gives_way_to_the_next_unless_told_not_to(read, restart, expected):
    loader = nodes.Loader(numbers(3), restart_on_stop_iteration=restart)
    loader.load_state_dict(cut(numbers(3), read)[1])
    assert list(loader) == expected


def test_a_state_is_the_same_after_a_load_and_after_the_iter_that_follows():
    _, state = cut(nodes.Shuffler(numbers(9), 3), 2)
    original, loader = copy.deepcopy(state), nodes.Loader(nodes.Shuffler(numbers(9), 3))
    loader.state_dict()
    loader.load_state_dict(state)
    assert loader.state_dict() == original
    iterator = iter(loader)
    assert loader.state_dict() == original
    assert len(list(iterator)) == 7
    assert state == original


def test_an_error_just_after_a_load_waits_for_the_first_next_and_stays_out_of_the_state():
    _, state = cut(nodes.Mapper(numbers(5), fails_on_three), 3)
    loader = nodes.Loader(nodes.Mapper(numbers(5), fails_on_three))
    loader.load_state_dict(state)
    iterator = iter(loader)
    assert loader.state_dict() == state
    assert outcomes(iterator) == [KeyError, 4]


def test_buffered_items_keep_their_types_through_a_weights_only_load():
    def pipeline():
        return nodes.Shuffler(nodes.IterableWrapper([(np.arange(3), b"x", {1: deque([2])}, torch.ones(2))] * 4), 4)

    (first,), state = cut(pipeline(), 1)
    assert [repr(item) for item in resumed(pipeline(), state)] == [repr(first)] * 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: [state], "not a pipeline's state"),
        (lambda state: {"root": {}, "num_yielded": 2}, "not a pipeline's state"),
        (lambda state: state | {"version": 5}, "version 5"),
        (lambda state: with_body(state, rank=[0]), "damaged"),
        (lambda state: with_body(state, root=body(state)["root"] | {"steps": 1}), "damaged"),
        (lambda state: with_body(state, root={"__type__": "tuple"}), "damaged"),
    ],
)
def test_a_bad_state_is_refused_at_once_and_changes_nothing(damage, message):
    loader = nodes.Loader(numbers(4))
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(damage(cut(numbers(4), 2)[1]))
    assert list(loader) == [0, 1, 2, 3]


def test_the_state_of_another_pipeline_is_refused():
    with pytest.raises(StateError, match="expected a 'batcher' node's, and found a 'header' one"):
        iter(resumed(nodes.Batcher(numbers(4), 2), cut(nodes.Header(numbers(4), 3), 1)[1]))
    _, state = cut(nodes.MultiNodeRoundRobinSampler({"a": numbers(3)}), 1)
    with pytest.raises(StateError, match=r"mixture of \['a'\]"):
        iter(resumed(nodes.MultiNodeRoundRobinSampler({"b": numbers(3)}), state))


def interrupt_at_three(item):
    if item == 3:
        raise KeyboardInterrupt
    return item


def test_an_interrupted_next_gives_no_state_rather_than_one_that_lacks_an_item():
    loader = nodes.Loader(nodes.Mapper(numbers(6), interrupt_at_three))
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    with pytest.raises(StateError, match="end the pipeline with a Prefetcher"):
        loader.state_dict()


def test_behind_a_prefetcher_a_signal_handler_can_save_during_next():
    def pipeline(function):
        return nodes.Prefetcher(nodes.Batcher(nodes.Mapper(numbers(6), function), 2), 1)

    def stalls_at_three(item):
        if item == 3:
            assert eventually(lambda: seen and loader._iterator._in_flux)
            # More than once, since a signal that comes just before a wait begins does not end it.
            assert eventually(lambda: states or signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
        return item

    loader, states, seen = nodes.Loader(pipeline(stalls_at_three)), [], []
    previous = signal.signal(signal.SIGUSR1, lambda *_: states.append(loader.state_dict()))
    try:
        for batch in loader:
            seen.append(batch)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert list(resumed(pipeline(int), states[0])) == seen[1:] == [[2, 3], [4, 5]]


def every_kind_of_node():
    """Build the pipeline that saved the states in `FIXTURES`. It must never change."""
    sources = {
        "sampler": nodes.SamplerWrapper(data.RandomSampler(range(7))),
        "stateful": nodes.Cycler(nodes.IterableWrapper(Restarting(5)), 2),
        "words": nodes.Mapper(nodes.IterableWrapper(["a", "bb", "ccc"]), len),
        "turns": nodes.MultiNodeRoundRobinSampler([Counter(4), nodes.Filter(numbers(6), bool)]),
    }
    node = nodes.MultiNodeWeightedSampler(sources, dict.fromkeys(sources, 1.0), rank=0, world_size=1)
    node = nodes.ParallelMapper(nodes.Shuffler(node, 5), noisy, 2, method="process", prebatch=3)
    node = nodes.Packer(nodes.Mapper(node, lambda item: [int(99 * part) for part in item]), 5)
    node = nodes.DynamicBatcher(nodes.Mapper(node, lambda row: row["tokens"].tolist()), nodes.TokenBudget(15))
    return nodes.Prefetcher(nodes.Header(nodes.Batcher(nodes.Unbatcher(node), 2), 9), 2, snapshot_frequency=2)


@pytest.mark.parametrize("name", ["v1-start", "v1-inside", "v1-end", "v2-inside", "v3-inside", "v4-inside"])
def test_a_released_state_loads_for_ever(name):
    saved = json.loads((FIXTURES / f"{name}.json").read_text())
    with resumed(every_kind_of_node(), saved["state"]) as loader:
        rest, following = list(loader), list(loader)
    assert rest == saved["passes"][0]
    # A mixture seeds each pass with this draw, as torchdata's does, and older releases of torch give another.
    if torch.randint(2**32 - 1, (), generator=torch.Generator().manual_seed(0)) == 608416988:
        assert following == saved["passes"][1]
