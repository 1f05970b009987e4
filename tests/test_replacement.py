"""A subclass whose batches do not come through our loader. `integrations/` tests the libraries that replace it."""

import pytest
import torch

from stateful_dataloader import DataLoader, StateError, make_stateful
from tests.support import plain, resumed

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")

TorchLoader = torch.utils.data.DataLoader


def returning(base):
    class Returning(base):
        def __iter__(self):
            return iter(TorchLoader(self.dataset))

    return Returning(range(3))


def yielding(base):
    class Yielding(base):
        def __iter__(self):
            yield from TorchLoader(self.dataset)

    return Yielding(range(3))


@pytest.mark.parametrize("base", [DataLoader, TorchLoader])
@pytest.mark.parametrize("make", [returning, yielding])
def test_it_iterates_in_peace_and_raises_when_it_is_saved(make, base):
    loader = make(base) if base is DataLoader else make_stateful(make(base))
    assert loader.state_dict()
    assert plain(loader) == [[0], [1], [2]]
    with pytest.raises(StateError, match=r"ing.__iter__ has never called super.*make_stateful"):
        loader.state_dict()


def test_a_generator_that_has_yet_to_start_can_be_saved():
    class Passing(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    loader = Passing(range(2))
    batches = iter(loader)
    assert plain(resumed(Passing(range(2)), loader.state_dict())) == plain(batches) == [[0], [1]]


def test_one_that_is_inside_another_iterator_can_too():
    class Mapping(DataLoader):
        def batches(self):
            yield from super().__iter__()

        def __iter__(self):
            return map(torch.neg, self.batches())

    loader = Mapping(range(2))
    batches = iter(loader)
    assert plain(resumed(Mapping(range(2)), loader.state_dict())) == plain(batches) == [[0], [-1]]


def test_subclasses_keep_their_order_of_methods():
    class Adding(DataLoader):
        def __iter__(self):
            return (batch + 1 for batch in super().__iter__())

    class Plain(Adding):
        pass

    class Doubling(Adding):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    class Both(Plain, Doubling):
        pass

    assert plain(Both(range(2))) == [[2], [4]]
