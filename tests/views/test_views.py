import dataclasses
import operator
import pickle
import tracemalloc
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.views import View, numpy_collate
from tests.support import through_disk

BOUNDS = st.none() | st.integers(-30, 30)
OPERATIONS = st.one_of(
    st.tuples(st.just("slice"), st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, -1, -3]))),
    st.tuples(st.sampled_from(["map", "concat", "shuffle", "sample", "shard"]), st.integers(0, 6)),
)


class Batched:
    def __init__(self, length):
        self.length, self.calls = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls.append(index)
        return index

    def __getitems__(self, indices):
        self.calls.append(indices)
        return list(indices)


@given(st.integers(0, 25), st.lists(OPERATIONS, max_size=6), st.booleans())
def test_any_chain_of_views_is_the_list_that_it_describes(length, operations, batched):
    view, model = View(Batched(length) if batched else range(length)), list(range(length))
    for name, argument in operations:
        positions = View(range(len(model)))
        if name == "slice":
            view, model = view[argument], model[argument]
        elif name == "map":
            view, model = view.map(operator.neg), [-item for item in model]
        elif name == "concat":
            view, model = view.concat([], range(argument), view), [*model, *range(argument), *model]
        elif name == "shard":
            view, model = view.shard(argument, 7), np.array_split(np.array(model, int), 7)[argument].tolist()
        elif name == "shuffle":
            view, model = view.shuffle(seed=argument), [model[i] for i in positions.shuffle(seed=argument)]
        elif model:
            options = {"seed": 1, "replacement": argument > len(model)}
            view, model = view.sample(argument, **options), [model[i] for i in positions.sample(argument, **options)]
    assert len(view) == len(model)
    assert list(view) == list(pickle.loads(pickle.dumps(view))) == model
    backwards = range(-1, -len(model) - 1, -1)
    assert [view[index] for index in backwards] == view.__getitems__(backwards) == model[::-1]


@pytest.mark.parametrize(
    "length", [0, *(2**power + offset for power in (1, 2, 8, 12, 13, 16) for offset in (-1, 0, 1))]
)
def test_a_shuffle_is_a_permutation_however_it_is_read(length):
    view = View(range(length)).shuffle(seed=length)
    items = list(view)
    assert sorted(items) == list(range(length))
    assert view.__getitems__(range(length)) == items
    assert [view[index] for index in range(0, length, 997)] == items[::997]


def test_a_seed_gives_one_order_for_ever():
    assert list(View(range(8)).shuffle(seed=1)) == [0, 1, 2, 4, 5, 3, 6, 7]
    assert list(View(range(10**12)).shuffle(seed=1)[:2]) == [628009992372, 517261649891]
    assert list(View(range(8)).sample(4, seed=1, replacement=True)) == [0, 4, 4, 0]
    assert list(View(range(8)).shuffle(seed=2)) != list(View(range(8)).shuffle(seed=1))


def test_samples_are_distinct_or_uniform():
    assert len(set(View(range(5000)).sample(3000, seed=1))) == 3000
    counts = Counter(View("abcd").sample(4000, seed=1, replacement=True))
    assert all(900 < counts[letter] < 1100 for letter in "abcd")


def test_the_first_parts_get_the_remainder():
    assert [list(part) for part in View(range(7)).split(3)] == [[0, 1, 2], [3, 4], [5, 6]]
    assert [len(part) for part in View(range(2)).split(4)] == [1, 1, 0, 0]


def test_a_trillion_items_take_no_memory():
    tracemalloc.start()
    view = View(range(10**12)).shuffle(seed=1).concat(range(10**12))[::3].shard(1, 4).sample(10**11, seed=2).map(str)
    items = [view[index] for index in (0, 1, 10**10, -1)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert items == pickle.loads(pickle.dumps(view)).__getitems__([0, 1, 10**10, -1])


def test_getitems_reaches_each_dataset_once_for_a_batch():
    left, right = Batched(10), Batched(10)
    view = View(left).concat(right).shuffle(seed=1)[2:].map(float)
    assert not left.calls
    next(iter(StatefulDataLoader(view, batch_size=12)))
    assert [len(left.calls), len(right.calls)] == [1, 1]
    assert len(left.calls[0] + right.calls[0]) == 12


def test_a_batch_in_columns_passes_through_unless_items_are_needed():
    class Columns(Batched):
        def __getitems__(self, indices):
            return {"n": list(indices)}

    assert View(Columns(5))[::-1].__getitems__([0]) == {"n": [4]}
    assert View(Columns(5)).map(str).__getitems__([3]) == ["3"]


def test_the_loaders_seed_reaches_each_sample_of_a_view():
    view = View(range(12)).map(lambda item: torch.rand(()))
    by_size = [torch.cat(list(StatefulDataLoader(view, batch_size=size, seed=1))) for size in (2, 5)]
    assert torch.equal(*by_size)


def test_an_index_error_of_the_function_does_not_end_a_loop_in_silence():
    with pytest.raises(IndexError):
        list(View([[1], []]).map(operator.itemgetter(0)))


def test_chains_are_limited_in_depth_but_slices_and_concatenations_do_not_count():
    view = View(range(500))
    for _ in range(200):
        view = view[1:]
    for _ in range(200):
        view = view.concat([0])
    with pytest.raises(ValueError, match="at most 100 operations"):
        for _ in range(200):
            view = view.map(abs)
    assert pickle.loads(pickle.dumps(view))[0] == 200


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda view: View(iter(view)), TypeError, "map-style dataset"),
        (lambda view: view.concat(3), TypeError, "map-style dataset"),
        (lambda view: view[3], IndexError, "index 3 is out of range"),
        (lambda view: view[-4], IndexError, "out of range"),
        (lambda view: view[1.0], TypeError, "must be an integer"),
        (lambda view: view.map(None), TypeError, "needs a function"),
        (lambda view: view.shuffle(seed=None), TypeError, "seed"),
        (lambda view: view.sample(4), ValueError, "replacement=True"),
        (lambda view: view[:0].sample(1, replacement=True), ValueError, "from a view of 0"),
        (lambda view: view.sample(2**63, replacement=True), ValueError, "at most"),
        (lambda view: view.shard(2, 2), ValueError, "from 0 to count - 1"),
        (lambda view: view.split(0), ValueError, "at least 1"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make(View([1, 2, 3]))


Pair = namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True)
class Record:
    weight: float


def test_numpy_collate_keeps_structure_and_dtypes():
    def sample(n):
        return OrderedDict(
            pair=Pair(np.full((2, 3), n, np.float16), n), rest=(torch.ones(2), f"n{n}", Record(0.5), None)
        )

    batch = numpy_collate([sample(0), sample(1)])
    assert (type(batch), type(batch["pair"]), type(batch["rest"])) == (OrderedDict, Pair, tuple)
    assert (batch["pair"].image.shape, batch["pair"].image.dtype) == ((2, 2, 3), np.float16)
    assert batch["pair"].label.tolist() == [0, 1]
    ones, names, record, nothing = batch["rest"]
    assert (type(ones), ones.dtype) == (np.ndarray, np.float32)
    assert (names, record.weight.tolist(), nothing) == (["n0", "n1"], [0.5, 0.5], [None, None])


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"x": np.ones(2)}, {"x": np.ones(3)}], r"sample\['x'\].*\(2,\).*\(3,\) in sample 1"),
        ([{"x": 1}, {"x": 1, "y": 2}], "keys"),
        ([[1], [1, 2]], "length"),
        ([1, None], "NoneType"),
        ([], "at least one"),
    ],
)
def test_numpy_collate_names_what_does_not_stack(samples, message):
    with pytest.raises(ValueError, match=message):
        numpy_collate(samples)


def test_thread_workers_give_numpy_batches_that_resume():
    def make():
        view = View(np.arange(40, dtype=np.float32).reshape(20, 2)).shard(0, 2)
        return StatefulDataLoader(
            view, 2, True, num_workers=2, worker_method="thread", collate_fn=numpy_collate, seed=1
        )

    with make() as loader, make() as again:
        next(iterator := iter(loader))
        again.load_state_dict(through_disk(loader.state_dict()))
        expected, found = list(iterator), list(again)
    assert [type(batch) for batch in found] == [np.ndarray] * 4
    assert np.array_equal(found, expected)
