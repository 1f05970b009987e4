"""What the search finds, and where it stops."""

import doctest
import importlib
import random
import sys
import warnings

import pytest

from stateful_dataloader import DataLoader, ResumeWarning
from stateful_dataloader.introspection import references, walk
from stateful_dataloader.introspection.walk import MAX_DEPTH, MAX_ITEMS, Walk
from tests import data


def generators_in(root):
    return [found.path for found in Walk({"root": root}).found if isinstance(found.value, random.Random)]


def test_the_example_in_the_modules_docstring_holds():
    example = doctest.DocTestParser().get_doctest(walk.__doc__, {"Walk": Walk, "__name__": "__main__"}, "walk", None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", [*references._OPAQUE_MODULES, references._LOOPS_MODULE])
def test_the_modules_that_the_search_knows_by_name_exist(name):
    """If one were renamed, the paths in checkpoints would change in silence."""
    importlib.import_module(name)


class Record:
    def __init__(self, number):
        self.boxes = [[number]]


@pytest.mark.slow
@pytest.mark.parametrize("make", [Record, lambda number: {"boxes": [number]}, lambda number: (str(number), number)])
@pytest.mark.parametrize("container", [list, tuple, lambda rows: dict(enumerate(rows))])
def test_what_is_walked_does_not_grow_with_the_samples(make, container):
    few, many = (len(Walk({"": container(map(make, range(count)))}).found) for count in (1000, 100_000))
    assert few == many < 20


def test_no_record_in_the_middle_is_kept():
    dataset = data.Numbers(4)
    dataset.records = [Record(number) for number in range(10_000)]
    before = sys.getrefcount(dataset.records[5000])
    loader = DataLoader(dataset)
    list(loader)
    after = sys.getrefcount(dataset.records[5000])
    assert after == before


def test_a_generator_that_all_records_share_is_found():
    generator = random.Random(0)
    assert generators_in([{"rng": generator} for _ in range(100_000)]) == ["root/0/rng"]


def test_many_datasets_with_their_own_are_all_found():
    assert len(generators_in([data.PrivatelyShuffled(1) for _ in range(1000)])) == 1000


def test_none_of_the_objects_own_code_is_run():
    calls = []

    class Lazy(list):
        rng = property(lambda self: calls.append("property"))

        def __getattr__(self, name):
            calls.append(name)

        def __iter__(self):
            calls.append("iter")

    assert generators_in({"lazy": Lazy([random.Random(0)])}) == ["root/lazy/0"]
    assert calls == []


def test_cycles_end():
    ring = [random.Random(0)]
    ring.append({"back": ring})
    assert generators_in(ring) == ["root/0"]


def nested(depth):
    value = random.Random(0)
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.slow
def test_too_many_stateful_items_are_said_at_the_first_save_and_mere_depth_is_not():
    dataset = data.Numbers(4)
    dataset.parts = nested(100_000)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        DataLoader(dataset).state_dict()
    dataset.parts = [data.PrivatelyShuffled(1) for _ in range(MAX_ITEMS + 1)]
    with pytest.warns(ResumeWarning, match=r"the search .* ends at 10,000 items of dataset/parts"):
        DataLoader(dataset).state_dict()


def test_the_limit_on_depth_is_as_stated():
    assert generators_in(nested(MAX_DEPTH))
    assert not generators_in(nested(MAX_DEPTH + 1))


def test_thousands_of_small_datasets_are_not_walked_whole():
    def clips(count):
        clips = [data.Numbers(10) for _ in range(count)]
        for clip in clips:
            clip.frames = [{"box": [frame]} for frame in range(10)]
        return Walk({"": clips})

    assert len(clips(5000).found) == len(clips(500).found)
