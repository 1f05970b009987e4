"""Either plain `torch.load` accepts a state, or the first save warns about the classes that it will refuse."""

import fractions
import warnings

import numpy as np
import pytest
import torch

from stateful_dataloader import ShardedStream, StatefulDataLoader, nodes
from stateful_dataloader.streams import JsonLines
from tests.checkpoint.test_equality import Curriculum
from tests.support import resumed, through_disk


def pipeline_holding(value):
    loader = nodes.Loader(nodes.Shuffler(nodes.IterableWrapper([value] * 9), 4))
    next(iter(loader))
    return loader


@pytest.mark.parametrize("build", [lambda value: StatefulDataLoader(Curriculum(value)), pipeline_holding])
def test_a_class_that_torch_refuses_is_named_once(build):
    loader = build([{"share": (fractions.Fraction(1, 3),)}, torch.float32])
    with pytest.warns(UserWarning, match=r"will refuse this state, because it holds fractions\.Fraction\. "):
        state = loader.state_dict()
    with pytest.raises(Exception, match="Weights only load failed"):
        through_disk(state)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader.state_dict()


@pytest.mark.filterwarnings("error")
def test_nothing_is_said_of_what_torch_takes_or_has_been_told_to():
    through_disk(StatefulDataLoader(Curriculum([torch.float32, torch.nn.Parameter(torch.ones(1))])).state_dict())
    with torch.serialization.safe_globals([fractions.Fraction]):
        through_disk(StatefulDataLoader(Curriculum(fractions.Fraction(1, 3))).state_dict())


@pytest.mark.filterwarnings("error")
def test_slices_of_a_memory_mapped_file_come_back_as_arrays(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(9)))
    state = StatefulDataLoader(Curriculum(np.memmap(tmp_path / "a", np.uint8, "r")[2:5])).state_dict()
    found = resumed(StatefulDataLoader(Curriculum(None)), through_disk(state)).dataset.state
    assert (type(found), found.dtype, found.tolist()) == (np.ndarray, np.uint8, [2, 3, 4])


@pytest.mark.parametrize(
    "line", ["9" * 700, f"[1, -{'9' * 700}]", f'{{"a": {"9" * 700}, "b": ""}}', r'"\ud800"', "1e999"]
)
def test_whatever_json_holds_passes(tmp_path, line):
    (tmp_path / "a").write_text(f"{line}\n" * 9)
    loader, other = (StatefulDataLoader(ShardedStream(JsonLines, [tmp_path / "a"], buffer_size=4), None) for _ in "ab")
    batches = iter(loader)
    next(batches)
    assert list(resumed(other, through_disk(loader.state_dict()))) == list(batches)
