"""Equality is exact, so a load is skipped only if the object already has exactly that state."""

import copy
import dataclasses
import random
import threading
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.checkpoint.equality import is_equal


@dataclasses.dataclass(eq=False)
class Box:
    content: object


def with_one(values, place=12_345):
    values[place] = 1
    return values


PAIRS = {
    "key order": ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    "key order in an object": (Box(OrderedDict(a=1, b=2)), Box(OrderedDict(b=2, a=1))),
    "array": (Box(np.zeros(100_000)), Box(with_one(np.zeros(100_000)))),
    "tensor": (Box(torch.zeros(100_000)), Box(with_one(torch.zeros(100_000)))),
    "parameter": (Box(torch.nn.Parameter(torch.zeros(99_999))), Box(torch.nn.Parameter(with_one(torch.zeros(99_999))))),
    "sparse": (Box(with_one(torch.zeros(99_999)).to_sparse()), Box(with_one(torch.zeros(99_999), 7).to_sparse())),
    "bytes": (Box(bytearray(100_000)), Box(with_one(bytearray(100_000)))),
    "long list": (Box([[0]] * 20_000), Box([[0]] * 12_346 + [[1]] + [[0]] * 7653)),
    "dtype": (Box(np.zeros(3, np.int32)), Box(np.zeros(3, np.float32))),
    "type": (Box([1, 2]), Box((1, 2))),
    "number": (Box({1}), Box({True})),
    "zero": (Box(0.0), Box(-0.0)),
    "limit": (Box(deque([1], 2)), Box(deque([1], 3))),
    "set of objects": ({Box(1), Box(float("nan"))}, {Box(2), Box(float("nan"))}),
    "generator": (Box(random.Random(1)), Box(random.Random(2))),
    "torch's generator": (Box(torch.Generator().manual_seed(1)), Box(torch.Generator().manual_seed(2))),
    "numpy's generator": (Box(np.random.default_rng(1)), Box(np.random.default_rng(2))),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_value_equals_its_copy_and_nothing_else(name):
    one, other = PAIRS[name]
    assert is_equal(one, copy.deepcopy(one)) and is_equal(other, copy.deepcopy(other))
    assert not is_equal(one, other)


def test_sharing_layout_and_the_order_of_a_set_make_no_difference():
    part = [1]
    assert is_equal([part, part], [[1], [1]])
    assert is_equal({0, 8}, {8, 0})
    assert is_equal(np.eye(3)[:, :2], np.asfortranarray(np.eye(3)[:, :2]))


def test_cycles_depth_and_what_has_no_pickle():
    cycle, deep = Box(None), []
    cycle.content = cycle
    assert is_equal(cycle, copy.deepcopy(cycle))
    twin = []
    for _ in range(5000):
        deep, twin = [deep, deep], [twin, twin]
    assert is_equal(deep, twin)
    assert not is_equal(Box(threading.Lock()), Box(threading.Lock()))


class Curriculum:
    def __init__(self, state):
        self.state = state

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"]


@pytest.mark.filterwarnings("ignore:Plain torch.load")
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: torch.utils.data.Subset(dataset, [0, 1])])
def test_a_state_that_only_looks_like_the_present_one_is_loaded(name, wrap):
    fresh, trained = PAIRS[name]
    datasets = Curriculum(fresh), Curriculum(fresh)
    first, second = (StatefulDataLoader(wrap(dataset)) for dataset in datasets)
    list(first)
    datasets[0].state = trained
    second.load_state_dict(first.state_dict())
    list(second)
    assert is_equal(datasets[1].state, trained)
