"""Further fields, origins and best-fit packing."""

import itertools
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stateful_dataloader import StateError, nodes
from stateful_dataloader.nodes.pack import best_fit
from tests.support import through_disk

FIELDS = {"labels": (-100, 9), "mask": (False, True), "weight": (0.0, 1.0)}


def documents(lengths):
    return [
        {
            "ids": [70_000 * (number % 2) + 1] * size,
            "labels": range(size),
            "mask": [True] * size,
            "weight": [0.5] * size,
        }
        | {"number": number, "url": f"web/{number}"}
        for number, size in enumerate(lengths)
    ]


def packer(lengths, length, **options):
    options = {"key": "ids", "fields": FIELDS, "eos_id": 9, "origin": "number"} | options
    return nodes.Packer(nodes.IterableWrapper(documents(lengths)), length, **options)


def plain(row):
    return {key: values.tolist() for key, values in row.items()}


def test_fields_and_origins_follow_their_tokens():
    first, second = packer([1, 3], 4)
    assert [plain(first), plain(second)] == [
        {"ids": [1, 9, 70_001, 70_001], "labels": [0, 9, 0, 1], "mask": [True] * 4, "weight": [0.5, 1, 0.5, 0.5]}
        | {"segment_ids": [1, 1, 2, 2], "positions": [0, 1, 0, 1], "origins": [0, 1, -1, -1]},
        {"ids": [70_001, 9, 0, 0], "labels": [2, 9, -100, -100], "mask": [True, True, False, False]}
        | {
            "weight": [0.5, 1, 0, 0],
            "segment_ids": [1, 1, 0, 0],
            "positions": [0, 1, 0, 0],
            "origins": [1, -1, -1, -1],
        },
    ]
    assert [first[key].dtype for key in FIELDS] == [torch.int64, torch.bool, torch.float32]


def test_origins_that_are_text_survive_collation():
    batch = next(nodes.Collator(packer([1, 3], 4, origin=lambda document: document["url"]), 2))
    assert batch["origins"] == ["web/0\nweb/1", "web/1"]


@given(st.lists(st.integers(1, 12), max_size=8), st.integers(0, 20))
def test_the_best_fit_is_the_best(lengths, room):
    subsets = itertools.chain.from_iterable(itertools.combinations(lengths, size) for size in range(len(lengths) + 1))
    assert sum(lengths[place] for place in best_fit(lengths, room)) == max(s for s in map(sum, subsets) if s <= room)


@given(st.lists(st.integers(0, 25), max_size=30), st.sampled_from([0, 1, 5]), st.integers(0, 20))
def test_every_token_comes_once_no_sequence_that_fits_is_cut_and_a_resume_is_exact(lengths, buffer_size, taken):
    def build():
        return nodes.Loader(packer(lengths, 10, split=False, buffer_size=buffer_size), False)

    rows, loader, other = list(map(plain, build())), build(), build()
    pieces = defaultdict(list)
    for row in rows:
        for segment, origin in enumerate(row["origins"][: max(row["segment_ids"])], 1):
            pieces[origin].append(
                [label for label, at in zip(row["labels"], row["segment_ids"], strict=True) if at == segment]
            )
    for number, size in enumerate(lengths):
        assert list(itertools.chain(*pieces[number])) == [*range(size), 9]
        assert size >= 10 or len(pieces[number]) == 1
    list(itertools.islice(loader, taken))
    other.load_state_dict(through_disk(loader.state_dict()))
    assert list(map(plain, other)) == rows[taken:]


@pytest.mark.parametrize("longest", [None, 2048])
def test_real_lengths_leave_under_one_percent_of_padding(longest):
    """The lengths are the word counts of the standard library's modules. With `longest`, all fit a row uncut."""
    folder = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for pattern in ("*.py", "[a-r]*/*.py", "[u-z]*/*.py") for path in folder.glob(pattern))
    lengths = [size for path in paths if 0 < (size := len(path.read_bytes().split())) <= (longest or size)]
    endless = nodes.Cycler(nodes.Shuffler(nodes.IterableWrapper([range(size) for size in lengths]), seed=0))
    rows = list(itertools.islice(nodes.Packer(endless, 2048, buffer_size=64), 600))
    assert torch.stack([row["segment_ids"] == 0 for row in rows]).float().mean() < 0.01


@pytest.mark.parametrize(
    ("item", "options", "error", "message"),
    [
        ({"tokens": [1], "labels": [1, 2]}, {"fields": {"labels": 0}}, ValueError, "one value of each field for each"),
        ({"tokens": [1]}, {"fields": {"labels": 0}}, TypeError, r"dicts with the keys \['tokens', 'labels'\]"),
        ({"tokens": [1], "mask": [0.5]}, {"fields": {"mask": 0}}, TypeError, "sequences of integer tokens for 'mask'"),
        ({"tokens": [1]}, {"fields": {"labels": 0}, "eos_id": 1}, ValueError, "a pair of numbers"),
        ({"tokens": [1]}, {"fields": {"positions": 0}}, ValueError, "has a 'positions' already"),
        ({"tokens": [1]}, {"origin": "id"}, TypeError, "dicts with the key 'id'"),
        ({"tokens": [1], "id": -1}, {"origin": "id"}, TypeError, "an origin must be"),
    ],
)
def test_bad_input(item, options, error, message):
    with pytest.raises(error, match=message):
        next(nodes.Packer(nodes.IterableWrapper([item]), 4, **options))


def test_a_state_needs_the_same_fields():
    state = nodes.Loader(packer([9], 4)).state_dict()
    with pytest.raises(StateError, match="Pass fields= and origin= as they were"):
        nodes.Loader(packer([9], 4, fields={})).load_state_dict(state)


def test_the_length_can_be_changed_between_rows():
    rows = nodes.Packer(nodes.IterableWrapper([range(9)]), 2)
    first = next(rows)
    rows.length = 4
    assert [first["tokens"].tolist(), next(rows)["tokens"].tolist()] == [[0, 1], [2, 3, 4, 5]]
