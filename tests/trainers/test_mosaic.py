"""MosaicML's `StreamingDataset`, whose workers wait for each other and share their count of epochs."""

import importlib
import importlib.util
import itertools
import multiprocessing
import os
import signal
import sys
import types

import pytest

from stateful_dataloader import DataLoader
from tests.compat.support import WORKERS, loaded, rows, train

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("streaming"), reason="needs mosaicml-streaming"),
    pytest.mark.filterwarnings("ignore:The dataset's own state is not used", "error:This resume"),
]


@pytest.fixture
def make_loader(tmp_path, monkeypatch):
    # The package's own `__init__` imports its datasets for vision and text, and their dependencies.
    package = types.ModuleType("streaming")
    package.__path__ = importlib.util.find_spec("streaming").submodule_search_locations
    monkeypatch.setitem(sys.modules, "streaming", package)
    base, numbers = importlib.import_module("streaming.base"), itertools.count()

    def make_loader(workers):
        folder = str(tmp_path / str(next(numbers)))  # Two datasets cannot share one.
        with base.MDSWriter(out=folder, columns={"x": "int"}, size_limit=300) as writer:
            for row in range(45):
                writer.write({"x": row})
        dataset = base.StreamingDataset(local=folder, shuffle=True, batch_size=10, num_canonical_nodes=1)
        return DataLoader(dataset, 10, collate_fn=rows, **WORKERS[workers])

    return make_loader


@pytest.mark.parametrize("workers", WORKERS)
def test_it_resumes_in_any_epoch(make_loader, workers):
    batches, checkpoints = train(make_loader(workers), 3)
    assert batches[:5] != batches[5:10] != batches[10:]
    assert sorted(itertools.chain(*batches[5:10])) == list(range(45))
    for done, state in (checkpoints[number] for number in (0, 4, 5, 6, 8, 10, 11)):
        assert train(loaded(lambda: make_loader(workers), state), 3)[0] == batches[done:], done


def test_a_peek_uses_up_no_epoch(make_loader):
    loader = make_loader("2")
    first = loader.peek()
    batches = list(loader)
    assert (first, batches) == (batches[0], list(make_loader("2")))


def test_a_workers_death_is_raised_since_none_can_start_alone(make_loader):
    others = set(multiprocessing.active_children())
    batches = iter(make_loader("2"))
    os.kill(min(child.pid for child in set(multiprocessing.active_children()) - others), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(batches)
