"""Lightning Fabric, which saves only rank 0's state and keeps a count of epochs of its own."""

import gc
import importlib
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from stateful_dataloader import DataLoader, ResumeWarning, StateError, make_stateful
from tests.data import Flawed, Numbers
from tests.integrations import support
from tests.integrations.support import RANK, WORLD_SIZE, noisy_numbers
from tests.support import seed_all

pytest.importorskip("lightning.fabric")

LENGTH = 10 * WORLD_SIZE
LOADERS = {
    "shuffled": lambda: DataLoader(noisy_numbers(LENGTH), 2, True),
    "workers": lambda: DataLoader(noisy_numbers(LENGTH), 2, True, num_workers=1),
    "seed=": lambda: DataLoader(noisy_numbers(LENGTH), 2, True, seed=1),
    "own": lambda: DataLoader(Numbers(LENGTH), 2, sampler=DistributedSampler(range(LENGTH), WORLD_SIZE, RANK)),
    "wrapped": lambda: DataLoader(Numbers(9), 2, sampler=WeightedRandomSampler(range(1, 10), LENGTH), num_workers=1),
}


def launched(package):
    strategy = "ddp" if WORLD_SIZE > 1 else "auto"
    fabric = importlib.import_module(package).Fabric(accelerator="cpu", devices=WORLD_SIZE, strategy=strategy)
    fabric.launch()
    return fabric


def train(fabric, make_loader, folder, checkpoint=None, looks=False):
    seed_all(0)
    state = {"loader": fabric.setup_dataloaders(make_loader()), "epoch": 0, "step": 0}
    if checkpoint == "step9":
        gc.freeze()  # which hides the wrapper from the garbage collector
    if checkpoint:
        fabric.load(folder / checkpoint, state)
    if looks:
        next(iter(state["loader"]))
    first, seen = state["step"], []

    def save(name):
        if not checkpoint:
            fabric.save(folder / name, state)

    save("start")
    while state["epoch"] < 3:
        for batch in state["loader"]:
            seen.append(batch.tolist())
            torch.rand(())  # as dropout would
            state["step"] += 1
            save(f"step{state['step']}")
        state["epoch"] += 1
        save(f"epoch{state['epoch']}")
    return first, seen


def check_resumes(fabric, name, folder):
    _, unbroken = train(fabric, LOADERS[name], folder)
    assert unbroken[:5] != unbroken[5:10] != unbroken[10:]
    for cut, looks in [
        ("start", 0),
        ("step2", 0),
        ("step7", 0),
        ("step7", 1),
        ("step9", 0),
        ("step10", 0),
        ("epoch2", 0),
    ]:
        done, rest = train(fabric, LOADERS[name], folder, cut, looks)
        assert rest == unbroken[done:], (name, cut, looks)


@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize("name", ["own", "seed="])
def test_one_device(name, package, tmp_path):
    check_resumes(launched(package), name, tmp_path)


def test_two_devices(tmp_path):
    assert support.launch(2, "-m", __name__, tmp_path).count("all exact") == 2


def check_each_ranks_stand_in(fabric, file):
    def make():
        return fabric.setup_dataloaders(DataLoader(Flawed(12, {5, 7}), sampler=list(range(12)), on_error="skip"))

    loader, seen = make(), []
    for batch in loader:
        seen.append(batch.tolist())
        fabric.save(file / str(len(seen)), {"loader": loader})
    for done in (2, 3):
        fabric.load(file / str(done), {"loader": (loader := make())})
        assert [batch.tolist() for batch in loader] == seen[done:], done


def on_two_devices(folder):
    warnings.simplefilter("error", ResumeWarning)
    fabric = launched("lightning.fabric")
    gc.freeze()  # for speed
    for name in LOADERS:
        check_resumes(fabric, name, folder / name)
    loader = DataLoader(Flawed(8, {2}), on_error="skip")
    assert len(list(fabric.setup_dataloaders(loader))) == 4
    with pytest.raises(StateError, match=r"Lightning has replaced this loader.*setup_dataloaders"):
        loader.state_dict()
    converted = make_stateful(type("Theirs", (torch.utils.data.DataLoader,), {})(Numbers(8)), seed=5)
    assert fabric.setup_dataloaders(converted).seed == 5
    check_each_ranks_stand_in(fabric, folder / "stand-in")
    print("all exact")


if __name__ == "__main__":
    on_two_devices(Path(sys.argv[1]))
