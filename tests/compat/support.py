"""A training loop over a stream, and its resumption from the checkpoints that it took."""

import torch

from tests.support import through_disk

WORKERS = {"0": {}, "2": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def rows(samples):
    """A collate function that keeps what identifies each sample."""
    return [sample if isinstance(sample, int) else sample.get("x", sample.get("__key__")) for sample in samples]


def train(loader, epochs, set_epoch=None):
    """The batches, and each checkpoint with the number of batches before it."""
    batches, checkpoints = [], []
    with loader:
        for epoch in range(loader.epoch, epochs):
            if set_epoch:
                set_epoch(loader, epoch)
            for batch in loader:
                batches.append(batch)
                checkpoints.append((len(batches), through_disk(loader.state_dict())))
            checkpoints.append((len(batches), through_disk(loader.state_dict())))
    return batches, checkpoints


def assert_resumes(make_loader, epochs=2, set_epoch=None):
    """From inside two epochs, on an epoch's last batch and after it, and once from a run that had itself resumed."""
    torch.manual_seed(0)
    batches, checkpoints = train(make_loader(), epochs, set_epoch)
    end = next(n for n in range(1, len(checkpoints)) if checkpoints[n][0] == checkpoints[n - 1][0])
    for number in (end - 1, end, end + 2, 0):
        count, state = checkpoints[number]
        rest, later = train(loaded(make_loader, state), epochs, set_epoch)
        assert rest == batches[count:], f"checkpoint {number}, after {count} batches"
    more, state = later[1]
    assert train(loaded(make_loader, state), epochs, set_epoch)[0] == batches[count + more :]
    return batches


def loaded(make_loader, state):
    loader = make_loader()
    loader.load_state_dict(state)
    return loader
