"""What code that was written for torchdata relies on: its imports, and two of its attributes."""

import itertools

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from stateful_dataloader import DataLoader, StateError, make_stateful, replace_torchdata
from tests.data import Numbers, Rewinding
from tests.support import cut, output_of, plain, resumed, script

NAMES = """
    import importlib.metadata, sys
    import stateful_dataloader as ours

    assert "torchdata" not in sys.modules
    ours.replace_torchdata()
    ours.replace_torchdata()
    import torchdata.stateful_dataloader.sampler
    from torchdata.stateful_dataloader import Stateful, StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import *
    from torchdata.stateful_dataloader.stateful import Stateful as Again
    from torchdata.stateful_dataloader.stateful_dataloader import get_worker_info

    assert (StatefulDataLoader, Stateful, Again) == (ours.DataLoader, ours.Stateful, ours.Stateful)
    assert torchdata.stateful_dataloader.sampler.BatchSampler is BatchSampler is ours.sampler.BatchSampler
    assert RandomSampler is ours.sampler.RandomSampler and get_worker_info is ours.get_worker_info
    assert importlib.util.find_spec("torchdata.stateful_dataloader.worker") is None
    print(importlib.metadata.version("torchdata"), bool(importlib.util.find_spec("torchdata.nodes")))
"""
# Takes torchdata off the path, by way of a folder with links to all the other packages.
WITHOUT_TORCHDATA = """
    import importlib.util, pathlib, sys
    packages = pathlib.Path(importlib.util.find_spec("torchdata").origin).parents[1]
    for each in packages.iterdir():
        if not each.name.startswith("torchdata"):
            pathlib.Path(sys.argv[1], each.name).symlink_to(each)
    sys.path[sys.path.index(str(packages))] = sys.argv[1]
"""


def test_the_public_names_become_ours_and_the_rest_stays():
    assert output_of(script(NAMES)) == "0.11.0 True\n"


def test_torchdata_need_not_be_installed(tmp_path):
    assert output_of([*script(WITHOUT_TORCHDATA + NAMES), tmp_path]) == "0.11.0 False\n"


def test_it_raises_once_torchdatas_loader_has_been_imported():
    with pytest.raises(RuntimeError, match="too late"):
        replace_torchdata()


@pytest.mark.parametrize("kind", [DataLoader, TorchdataLoader])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [lambda: Numbers(9), lambda: Rewinding(9)])
def test_next_iter_state_cancels_a_load_until_an_iterator_has_it(make, workers, kind):
    def build():
        return kind(make(), 2, num_workers=workers)

    whole = plain(build())
    saved = build()
    assert len(list(itertools.islice(saved, 2))) == 2
    loader = resumed(build(), saved.state_dict())
    assert loader.next_iter_state is not None
    loader.next_iter_state = None
    assert plain(loader) == whole

    loader = build()
    loader.next_iter_state = saved.state_dict()
    batches = iter(loader)
    assert loader.next_iter_state is None
    loader.next_iter_state = None
    assert plain(batches) == whole[2:]


def test_a_cancelled_load_is_logged_and_keeps_a_later_set_epoch(caplog):
    loader = resumed(DataLoader(range(8), 2, True, seed=0), cut(DataLoader(range(8), 2, True, seed=0), 1)[1])
    loader.set_epoch(4)
    loader.next_iter_state = None
    fresh = DataLoader(range(8), 2, True, seed=0)
    fresh.set_epoch(4)
    assert plain(loader) == plain(fresh)
    assert "has cancelled the load" in caplog.text


def test_a_load_into_a_running_epoch_cannot_be_cancelled():
    loader = DataLoader(range(8), 2)
    loader.load_state_dict(cut(loader, 2)[1])
    with pytest.raises(StateError, match="cannot be cancelled"):
        loader.next_iter_state = None
    assert plain(loader) == [[4, 5], [6, 7]]


def test_a_conversion_keeps_what_torchdatas_loader_has_loaded():
    saved = TorchdataLoader(range(6), 2)
    next(iter(saved))
    assert plain(make_stateful(resumed(TorchdataLoader(range(6), 2), saved.state_dict()))) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("kind", [DataLoader, TorchdataLoader])
def test_an_iterator_counts_its_batches_with_those_before_a_resume(kind):
    loader = kind(range(8), 2)
    batches = iter(loader)
    assert [batches._num_yielded, *(batches._num_yielded for _ in itertools.islice(batches, 2))] == [0, 1, 2]
    batches = iter(resumed(kind(range(8), 2), loader.state_dict()))
    assert [batches._num_yielded, *(batches._num_yielded for _ in batches)] == [2, 3, 4]


def test_cancelling_undoes_every_load_that_was_never_used():
    saved = DataLoader(range(4), 2)
    saved.batch_sampler.batch_size = 3
    state = cut(saved, 1)[1]
    loader = resumed(resumed(DataLoader(range(4), 2), state), state)
    loader.next_iter_state = None
    assert plain(loader) == [[0, 1], [2, 3]]


def test_a_subclass_may_keep_something_else_under_that_name():
    loader = type("Own", (DataLoader,), {})(range(2))
    loader.next_iter_state = "warm"
    assert (loader.next_iter_state, plain(loader)) == ("warm", [[0], [1]])


def test_next_iter_state_refuses_a_dict_that_is_no_state():
    loader = DataLoader(range(2))
    with pytest.raises(StateError):
        loader.next_iter_state = {"loader": loader.state_dict()}
