import collections
import dataclasses
import functools
import os
import pickle
import threading

import numpy as np
import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning, ShardedStream, StateError
from stateful_dataloader.checkpoint.fingerprint import MAX_DEPTH, fingerprint
from tests.support import output_of, resumed, script


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def arrow(kind):
    def make(number):
        pyarrow = pytest.importorskip("pyarrow")
        return getattr(pyarrow, kind)({"x": [number, 7]} if kind != "array" else [number, 7])

    return make


KINDS = {
    "slots": Slotted,
    "key": lambda number: {number: None},
    "swapped values": lambda number: {"a": number, "b": 1 - number},
    "set": lambda number: {number, "a"},
    "partial's argument": lambda number: functools.partial(int, number),
    "partial's keyword": lambda number: functools.partial(int, base=number),
    "range": range,
    "deque": lambda number: collections.deque([number]),
    "object array": lambda number: np.array([Slotted(number)]),
    "sparse": lambda number: torch.tensor([number, 2]).to_sparse(),
    "arrow batch": arrow("record_batch"),
    "arrow table": arrow("table"),
    "arrow array": arrow("array"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_tells_values_apart_and_is_the_same_for_a_copy(kind):
    unread = set()
    one, other = KINDS[kind](0), KINDS[kind](1)
    assert fingerprint(one, 0, unread) == fingerprint(pickle.loads(pickle.dumps(one))) != fingerprint(other)
    assert not unread


@pytest.mark.slow
def test_it_does_not_depend_on_string_hashing():
    source = """
        from stateful_dataloader.checkpoint.fingerprint import fingerprint
        words = {"a", "b", "c", "d"}
        print(fingerprint([words, dict.fromkeys(words)]))
    """
    assert len({output_of(script(source), env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}) == 1


def test_what_cannot_be_read_is_named_and_the_rest_counts():
    unread = set()
    assert fingerprint([threading.Lock(), 0], 0, unread) != fingerprint([threading.Lock(), 1])
    assert unread == {"an object of type lock"}


def test_cycles_and_deep_nesting_end():
    ring = []
    ring.append(ring)
    deep = []
    for _ in range(100_000):
        deep = [deep]
    unread = set()
    fingerprint([ring, deep], 0, unread)
    assert f"{MAX_DEPTH} levels" in unread.pop()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (self.make() for _ in range(10))


def state_after_five(loader):
    iterator = iter(loader)
    for _ in range(5):
        next(iterator)
    return loader.state_dict()


def test_a_replay_of_other_slotted_batches_is_refused():
    stream = Stream(lambda: Slotted(os.urandom(8)))
    state = state_after_five(DataLoader(stream, None))
    with pytest.raises(StateError, match="gave other data"):
        list(resumed(DataLoader(stream, None), state))


def test_a_replay_that_cannot_be_checked_says_so_once():
    state = state_after_five(DataLoader(Stream(threading.Lock), None))
    with pytest.warns(ResumeWarning, match="not fully checked.*lock") as caught:
        assert len(list(resumed(DataLoader(Stream(threading.Lock), None), state))) == 5
    assert len(caught) == 1


def entries(folder, names):
    for name in names:
        (folder / name).touch()
    return [entry for entry in sorted(os.scandir(folder), key=os.fspath) if entry.name in names]


@pytest.mark.parametrize(
    "shards",
    [
        entries,
        lambda folder, names: list(map(Slotted, names)),
        lambda folder, names: [functools.partial(str, name) for name in names],
        lambda folder, names: [{name: 1} for name in names],
    ],
)
def test_other_shards_are_refused(shards, tmp_path):
    def build(names):
        return DataLoader(ShardedStream(lambda shard: range(5), shards(tmp_path, names)), None)

    state = state_after_five(build("ab"))
    assert len(list(resumed(build("ab"), state))) == 5
    with pytest.raises(StateError, match="shards"):
        resumed(build("ac"), state)


def test_shards_that_cannot_be_checked_say_so():
    with pytest.warns(ResumeWarning, match="cannot check that the shards are the same"):
        ShardedStream(lambda shard: range(5), [threading.Lock()])
