"""SpeechBrain's and Ray's subclasses of torch's loader. SpeechBrain patches torch, so it gets a process of its own."""

import importlib
import importlib.util

import pytest
import torch

from stateful_dataloader import DataLoader, StateError, make_stateful
from tests.support import output_of, plain, script

SPEECHBRAIN = """
    import sys
    from speechbrain.dataio.dataloader import SaveableDataLoader
    from speechbrain.utils.checkpoints import Checkpointer
    from stateful_dataloader import make_stateful

    saved, resumed = (make_stateful(SaveableDataLoader(range(8), batch_size=2)) for _ in range(2))
    next(iter(saved))
    Checkpointer(sys.argv[1], {"loader": saved}).save_checkpoint(end_of_epoch=False)
    Checkpointer(sys.argv[1], {"loader": resumed}).recover_if_possible()
    print([batch.tolist() for batch in resumed], len(list(resumed)))
"""


@pytest.mark.skipif(not importlib.util.find_spec("speechbrain"), reason="needs speechbrain")
def test_speechbrains_own_checkpoint_resumes_a_converted_loader(tmp_path):
    assert output_of([*script(SPEECHBRAIN), tmp_path]).endswith("[[2, 3], [4, 5], [6, 7]] 4\n")


@pytest.fixture
def rays_wrapper():
    kind = pytest.importorskip("ray.train.torch.train_loop_utils")._WrappedDataLoader
    return lambda loader: kind(loader, torch.device("cpu"), auto_transfer=False)


def test_rays_wrapper_is_refused_and_the_advice_works(rays_wrapper):
    wrapper = rays_wrapper(torch.utils.data.DataLoader(range(6), 2))
    with pytest.raises(TypeError, match=r"x._dataloader = make_stateful\(x._dataloader\).*after_batch"):
        make_stateful(wrapper)
    wrapper._dataloader = make_stateful(wrapper._dataloader)
    next(iter(wrapper))
    resumed = DataLoader(range(6), 2)
    resumed.load_state_dict(wrapper._dataloader.state_dict(after_batch=1))
    assert plain(resumed) == [[2, 3], [4, 5]]


def test_a_loader_that_ray_has_replaced_cannot_be_saved(rays_wrapper):
    original = DataLoader(list(range(6)), 2)
    wrapper = rays_wrapper(torch.utils.data.DataLoader(original.dataset, 2))  # as on several workers
    assert len(list(wrapper)) == 3
    with pytest.raises(StateError, match="Ray Train has replaced this loader"):
        original.state_dict()
