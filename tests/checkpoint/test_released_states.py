"""A state that an earlier release wrote resumes with the same batches as under that release."""

import pytest
import torch

from stateful_dataloader import StateError
from tests.fixtures.released import archive, hidden, loaders, ranks

pytestmark = pytest.mark.parametrize("release", archive.RELEASES)


def on_each_world_size(jobs):
    return [(name, size) for name, job in jobs.items() for size in job.resumed_on]


def torch_draws_as_it_did_for_the_fixtures():
    """Some builds of torch draw another order without replacement from the same seed."""
    order = torch.multinomial(torch.ones(9).double(), 9, generator=torch.Generator().manual_seed(0))
    return order.tolist() == [6, 7, 2, 8, 4, 1, 5, 3, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", loaders.LOADERS)
def test_a_loaders_state(release, name):
    saved = archive.read(release, "loaders", name)
    if name == "weighted-without-replacement" and not torch_draws_as_it_did_for_the_fixtures():
        with pytest.raises(StateError, match="another order"):
            loaders.resume(loaders.LOADERS[name], saved["state"])
    else:
        assert loaders.resume(loaders.LOADERS[name], saved["state"]) == saved["expected"]


def test_another_order_than_the_saved_one_is_refused(release, monkeypatch):
    saved = archive.read(release, "loaders", "weighted-without-replacement")
    draw = torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda *args, **options: draw(*args, **options).flip(0))
    with pytest.raises(StateError, match="another order"):
        loaders.resume(loaders.LOADERS["weighted-without-replacement"], saved["state"])


@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same")
@pytest.mark.parametrize("name", hidden.LOADERS)
def test_a_state_that_did_not_see_into_its_objects(release, name):
    saved = archive.read(release, "hidden", name)
    assert loaders.resume(hidden.LOADERS[name], saved["state"]) == saved["expected"]


@pytest.mark.parametrize("name", loaders.PIPELINES)
def test_a_pipelines_state(release, name):
    saved = archive.read(release, "pipelines", name)
    assert loaders.resume(loaders.PIPELINES[name], saved["state"]) == saved["expected"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "world_size"), on_each_world_size(ranks.MERGED))
def test_a_merged_state(release, name, world_size):
    saved = archive.read(release, "merged", name)
    assert ranks.resume_merged(ranks.MERGED[name], saved["state"], world_size) == saved["expected"][world_size]


@pytest.mark.forks
@pytest.mark.parametrize(("name", "world_size"), on_each_world_size(ranks.FOLDERS))
def test_a_folder_of_torch_distributed_checkpoint(release, name, world_size, tmp_path):
    saved = archive.read(release, "folders", name)
    folder = archive.unpack(saved["files"], tmp_path)
    assert ranks.resume_folder(ranks.FOLDERS[name], folder, world_size) == saved["expected"][world_size]
