"""Arbitrary user states survive being sent as a delta, and being saved to disk and loaded."""

import array
import collections
import pathlib
import pickle
import random
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from stateful_dataloader import StateError, StatefulDataLoader
from stateful_dataloader.checkpoint import values
from stateful_dataloader.checkpoint.fingerprint import fingerprint
from stateful_dataloader.checkpoint.frozen import Frozen, diff, freeze, patch, size_of
from tests import data
from tests.support import output_of, plain, resumed, script, take, through_disk

keys = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.just("__type__") | st.tuples(st.integers())
arrays = numpy_strategies.arrays(
    numpy_strategies.scalar_dtypes(), numpy_strategies.array_shapes(min_dims=0, min_side=0)
)
tensors = st.builds(
    lambda size, dtype: torch.arange(size).to(dtype), st.integers(0, 400), st.sampled_from([torch.bfloat16, torch.long])
)
leaves = (
    keys | st.floats() | st.binary() | arrays | tensors | st.sets(keys, max_size=4) | st.builds(np.int16, st.just(3))
)
long_lists = st.builds(lambda start, size: list(range(start, start + size)), st.integers(), st.integers(0, 900))
states = st.recursive(
    leaves | long_lists,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner, max_size=4)
        | st.builds(collections.OrderedDict, st.dictionaries(keys, inner, max_size=3))
        | st.builds(collections.deque, st.lists(inner, max_size=4), st.sampled_from([None, 9]))
    ),
    max_leaves=12,
)


def describe(value):
    """Describe everything about a value that must survive: types, order, dtypes, shapes and bits."""
    if isinstance(value, dict):
        return type(value), [(describe(key), describe(part)) for key, part in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), list(map(describe, value))
    if isinstance(value, set):
        return set, sorted(map(repr, value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.tolist()
    return type(value), repr(value)


def mutate(value, draw):
    if isinstance(value, dict):
        key = draw(st.sampled_from(list(value)) | keys if value else keys)
        if key in value and draw(st.booleans()):
            value[key] = value.pop(key)
            mutate(value[key], draw)
        elif draw(st.booleans()):
            value.pop(key, None)
        else:
            value[key] = draw(states)
    elif isinstance(value, list | collections.deque) and value:
        at = draw(st.integers(0, len(value) - 1))
        if draw(st.booleans()):
            mutate(value[at], draw)
        else:
            del value[at]
            value.append(draw(leaves))
    elif isinstance(value, set):
        value.add(draw(keys))
    elif isinstance(value, torch.Tensor):
        value[::50] += 1
    elif isinstance(value, np.ndarray) and value.size:
        value.flat[0] = value.flat[-1]


@pytest.mark.slow
@given(st.dictionaries(keys, states, min_size=1, max_size=4), st.data())
def test_deltas_follow_a_state_that_is_mutated_in_place(state, choose):
    sent = merged = b""
    history = []
    for _ in range(5):
        new = freeze(state).data
        sent, merged = new, patch(merged, diff(sent, new))
        history.append((Frozen(merged), describe(state)))
        mutate(state, choose.draw)
    for frozen, expected in history:
        assert describe(frozen.thaw()) == expected


@given(st.binary(min_size=1, max_size=60), st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 3000), st.binary())))
def test_any_edit_of_any_bytes_is_patched(motif, edits):
    old = motif * 40 + random.Random(0).randbytes(6000) + bytes(2000)
    new = bytearray(old)
    for start, removed, inserted in edits:
        new[start : start + removed] = inserted
    assert patch(old, diff(old, bytes(new))) == new


def replace_rows(state):
    for row in (3, 900, 1500):
        state["rows"][row] = [70_000 + row] * 100


@pytest.mark.parametrize(
    "change",
    [
        replace_rows,
        lambda state: state["rows"].pop(5),
        lambda state: state["queue"].rotate(-7),
        lambda state: state["array"].__setitem__([5, 70_000, 150_000], 1),
        lambda state: state["tensor"].__setitem__([5, 70_000, 150_000], -1),
        lambda state: state["seen"].update({"new": 1}),
    ],
)
def test_a_few_changes_in_a_large_state_make_a_small_delta(change):
    generator = random.Random(0)
    state = {
        "rows": [[generator.randrange(50_000) for _ in range(128)] for _ in range(2000)],
        "queue": collections.deque(generator.randbytes(100) for _ in range(3000)),
        "array": np.zeros(200_000),
        "tensor": torch.arange(200_000),
        "seen": {f"file {number}": number for number in range(20_000)},
    }
    old = freeze(state).data
    change(state)
    new = freeze(state).data
    delta = diff(old, new)
    assert patch(old, delta) == new
    assert size_of(delta) < len(new) / 100


@given(states)
def test_any_state_survives_a_weights_only_load(state):
    packed = values.pack(state)
    loaded = through_disk(packed)
    assert values.digest(loaded) == values.digest(packed)
    assert describe(values.unpack(loaded)) == describe(state)


@pytest.mark.parametrize(
    "value",
    [
        frozenset({1}),
        bytearray(b"x"),
        range(1, 9, 2),
        slice(None, 3),
        2j,
        array.array("h", [1]),
        pathlib.Path("a/b"),
        torch.Size([2]),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        np.str_(""),
        np.zeros(2, [("a", "i2"), ("b", "f4", (2,))]),
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
        random.Random(0).getstate(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_standard_types_survive_a_weights_only_load(value):
    assert describe(values.unpack(through_disk(values.pack(value)))) == describe(value)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(1), lambda generator: generator.gauss(0, 1)),
        (np.random.default_rng(1), lambda generator: generator.random()),
        (np.random.Generator(np.random.Philox(1)), lambda generator: generator.random()),
        (np.random.RandomState(1), lambda generator: generator.randn()),
        (torch.Generator(), lambda generator: torch.rand((), generator=generator)),
    ],
)
def test_generator_objects_survive_a_weights_only_load(generator, draw):
    draw(generator)
    assert draw(values.unpack(through_disk(values.pack(generator)))) == draw(generator)


class Cursor:
    def __init__(self):
        self.at = 0


class Changing(data.Stream):
    """Each sample shows the state that the one before it left."""

    STAGES = (1, True, 1.0, None, {}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, [1], (1,), np.ones(2), np.ones((2, 1)), 0)

    def __init__(self):
        self.state = {"value": 0, "cursor": Cursor()}

    def __iter__(self):
        while self.state["cursor"].at < len(self.STAGES):
            before, self.state["value"] = self.state["value"], self.STAGES[self.state["cursor"].at]
            self.state["cursor"].at += 1
            yield repr(before)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_every_kind_of_change_reaches_the_checkpoint_and_users_classes_stay_objects(workers):
    loader = StatefulDataLoader(Changing(), None, num_workers=workers)
    samples, states = zip(*((sample, loader.state_dict()) for sample in loader), strict=True)
    for done, state in [*enumerate(states, 1)] * 2:
        assert tuple(resumed(StatefulDataLoader(Changing(), None, num_workers=workers), state)) == samples[done:]
    with pytest.raises(pickle.UnpicklingError, match="Cursor"):
        through_disk(states[0])
    with torch.serialization.safe_globals([Cursor]):
        assert len(list(resumed(StatefulDataLoader(Changing(), None), through_disk(states[0])))) == len(samples) - 1


def test_a_state_nested_too_deeply_is_refused_when_it_is_saved():
    loader = StatefulDataLoader(data.Counting(4))
    loader.dataset.state["self"] = loader.dataset.state
    iterator = iter(loader)
    take(iterator, 1)
    with pytest.raises(StateError, match="100 levels"):
        loader.state_dict()
    assert len(plain(iterator)) == 3


@pytest.mark.slow
def test_fingerprints_tell_batches_apart_and_agree_between_processes():
    batches = """[
        {"a": {"x", "y", "z"}}, {"a": {"x", "y"}}, torch.arange(10**5), torch.arange(10**5) + 1, np.arange(3), [1, 2],
        [1, 3], ["ab", "ab"], np.array(["p", None]), np.array(["q", None]), types.SimpleNamespace(a=1), 1.5, b"x",
    ]"""
    source = "import types, torch, numpy as np\nfrom stateful_dataloader.checkpoint.fingerprint import fingerprint\n"
    here = [fingerprint(batch) for batch in eval(batches, {"types": types, "torch": torch, "np": np})]
    assert len(set(here)) == len(here)
    assert output_of(script(f"{source}print([fingerprint(batch) for batch in {batches}])")).strip() == str(here)


def test_a_tensor_from_a_gpu_that_this_machine_lacks_is_loaded_on_the_cpu():
    assert values.unpack({"__type__": "tensor on a device", "parts": ["cuda:99", torch.ones(2)]}).is_cpu
