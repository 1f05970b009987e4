"""`dataset_states`."""

import pytest
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from stateful_dataloader import DataLoader, StateError, dataset_states
from tests.data import Counting, Deferred, Rewinding, Stream
from tests.support import cut, plain


class Uneven(IterableDataset):
    """Its iterator has the state."""

    def __iter__(self):
        return Countdown()


class Countdown:
    left = 5

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("make", [lambda: Rewinding(14), lambda: Deferred(14), Uneven])
def test_it_gives_what_torchdata_saves_after_every_batch(make, workers):
    ours, theirs = (kind(make(), 2, num_workers=workers) for kind in (DataLoader, TorchdataLoader))
    for step, _ in enumerate(zip(ours, theirs, strict=True), 1):
        started = min(step, max(1, workers))
        found = dataset_states(ours.state_dict())
        assert len(found) == max(1, workers)
        assert found[:started] == dataset_states(theirs.state_dict())[:started], step
        assert None not in found[:started]


@pytest.mark.parametrize(
    ("options", "laps"),
    [({}, [1]), ({"num_workers": 2}, [0, 0]), ({"num_workers": 2, "persistent_workers": True}, [1, 1])],
)
def test_between_epochs_it_gives_what_the_next_epoch_starts_from(options, laps):
    loader = DataLoader(Rewinding(8), 2, **options)
    assert dataset_states(loader.state_dict()) == [{"cursor": 0, "laps": 0}] * len(laps)
    plain(loader)
    assert dataset_states(loader.state_dict()) == [{"cursor": 0, "laps": each} for each in laps]


def test_a_map_style_datasets_copies_come_in_the_workers_order():
    state = cut(DataLoader(Counting(14), 2, num_workers=3), 2)[1]
    assert dataset_states(state) == [{"seen": [0, 1]}, {"seen": [2, 3]}, {"seen": []}]


def test_a_dataset_without_state_gives_none():
    assert dataset_states(cut(DataLoader(Stream(8), 2, num_workers=2), 3)[1]) == [None, None]


def test_anything_else_is_refused():
    with pytest.raises(StateError, match="not a loader's state"):
        dataset_states({"model": {}})
