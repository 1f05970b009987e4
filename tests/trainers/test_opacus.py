"""Opacus's `BatchMemoryManager`: a resumed optimizer must step at the same batches."""

import importlib
import warnings

import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning, StateError, make_stateful
from tests.support import through_disk

opacus = pytest.importorskip("opacus")
memory = importlib.import_module("opacus.utils.batch_memory_manager")

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def private(loader, poisson=True):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    options = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "poisson_sampling": poisson}
    return opacus.PrivacyEngine().make_private(module=model, optimizer=optimizer, data_loader=loader, **options)


def build(workers, poisson=True):
    data = torch.utils.data.TensorDataset(torch.arange(40.0)[:, None])
    model, optimizer, loader = private(torch.utils.data.DataLoader(data, 5, True, num_workers=workers), poisson)
    return (
        model,
        optimizer,
        make_stateful(memory.wrap_data_loader(data_loader=loader, max_batch_size=2, optimizer=optimizer)),
    )


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch[0]).sum().backward()
    optimizer.step()
    return batch[0].flatten().tolist(), not optimizer._is_last_step_skipped


def train(workers, poisson, state=None):
    torch.manual_seed(bool(state))
    model, optimizer, loader = build(workers, poisson)
    loader.load_state_dict(state or {})
    seen, states = [], []
    for _ in loader.epochs(2):
        for batch in loader:
            seen.append(step(model, optimizer, batch))
            if seen[-1][1]:
                states.append((len(seen), through_disk(loader.state_dict())))
        states.append((len(seen), through_disk(loader.state_dict())))
    return seen, states


@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
@pytest.mark.parametrize("poisson", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_it_steps_at_the_same_batches(workers, poisson):
    seen, states = train(workers, poisson)
    assert not all(has_stepped for _, has_stepped in seen)
    for done, state in states[:11]:
        assert train(workers, poisson, state)[0] == seen[done:], done


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_batches_take_their_signals_with_them(workers):
    model, optimizer, loader = build(workers, poisson=False)
    batches = iter(loader)
    loader.skip(2)
    assert [step(model, optimizer, batch)[1] for batch in batches] == [True] + [False, False, True] * 7


def test_a_save_inside_a_logical_batch_warns():
    model, optimizer, loader = build(0, poisson=False)
    step(model, optimizer, next(iter(loader)))
    with pytest.warns(ResumeWarning, match="inside a logical batch"):
        loader.state_dict()


def test_the_loader_that_it_has_replaced_cannot_be_saved():
    original = DataLoader(torch.utils.data.TensorDataset(torch.zeros(8, 1)), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        _, _, replacement = private(original)
        assert list(replacement)
    with pytest.raises(StateError, match=r"Opacus has replaced this loader.*make_stateful"):
        original.state_dict()
    assert make_stateful(replacement).state_dict()
