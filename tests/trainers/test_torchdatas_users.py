"""verl and NeMo Automodel, which import torchdata themselves. Each runs in a new process, after `replace_torchdata`."""

import importlib.util
import multiprocessing
import sys
import warnings

import pytest

import stateful_dataloader
from tests.data import Numbers
from tests.support import output_of, seed_all, through_disk


def verls_loader(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from verl.trainer.ppo.utils import create_rl_sampler

    class Config(dict):
        shuffle = True

    dataset = Numbers(21, noisy=True)
    sampler = create_rl_sampler(Config(seed=1), dataset)
    assert type(sampler) is stateful_dataloader.sampler.RandomSampler
    return StatefulDataLoader(dataset=dataset, batch_size=4, num_workers=workers, drop_last=True, sampler=sampler)


def nemos_loader(workers):
    from nemo_automodel.components.datasets.loader import ParallelAwareDataloader
    from nemo_automodel.recipes.base_recipe import is_dataloader

    loader = ParallelAwareDataloader(
        Numbers(40, noisy=True), dp_rank=1, dp_world_size=2, batch_size=4, num_workers=workers
    )
    assert is_dataloader(loader) and is_dataloader(stateful_dataloader.DataLoader(range(4)))
    return loader


def train(loader, first_epoch=0):
    batches, states = [], []
    for epoch in range(first_epoch, 3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            batches.append(batch.tolist())
            states.append((epoch, through_disk(loader.state_dict())))
    return batches, states


def main(make_loader):
    stateful_dataloader.replace_torchdata()
    warnings.simplefilter("error", stateful_dataloader.ResumeWarning)

    def build(workers, seed):
        loader = make_loader(workers)
        assert isinstance(loader, stateful_dataloader.DataLoader)
        multiprocessing.set_start_method("fork", force=True)  # NeMo asks for spawn, which is slow.
        seed_all(seed)
        return loader

    for workers in (0, 2):
        batches, states = train(build(workers, 0))
        assert batches[:5] != batches[5:10]
        for done in (2, 5, 8):
            loader, (epoch, state) = build(workers, 1), states[done - 1]
            loader.load_state_dict(state)
            assert train(loader, epoch)[0] == batches[done:], (workers, done)
    print("all exact")


@pytest.mark.parametrize(("library", "make_loader"), [("verl", verls_loader), ("nemo_automodel", nemos_loader)])
def test_its_own_loader_is_ours_and_resumes(library, make_loader):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    assert "all exact" in output_of([sys.executable, "-m", __name__, make_loader.__name__])


if __name__ == "__main__":
    main(globals()[sys.argv[1]])
