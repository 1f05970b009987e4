"""An object that pickles but cannot be unpickled costs only its own batch."""

import pytest
import torch

from stateful_dataloader import StatefulDataLoader, nodes
from tests.support import resumed


class OneWay(Exception):
    """Pickles, but fails to unpickle, because its `args` lack the second argument."""

    def __init__(self, first, second):
        super().__init__(first)


class Samples:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, torch.full((20_000,), index), OneWay(1, 2) if index == 5 else None


class Stream(Samples, torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(12))


def firsts(samples):
    return [int(sample[1][-1]) for sample in samples], samples


def outcomes(iterator):
    found = []
    while len(found) < 20:
        try:
            found.append(next(iterator))
        except StopIteration:
            break
        except TypeError as error:
            found.append(error)
    return found


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
@pytest.mark.parametrize(
    ("dataset", "workers", "where"),
    [(Samples(), 2, "indices [4, 5]"), (Stream(), 1, "worker 0 loaded for its next batch")],
)
def test_a_batch_that_cannot_be_unpickled_is_named_in_its_turn(dataset, workers, where, options):
    def build():
        return StatefulDataLoader(dataset, 2, num_workers=workers, collate_fn=firsts, **options)

    loader = build()
    iterator = iter(loader)
    assert [next(iterator)[0], next(iterator)[0]] == [[0, 1], [2, 3]]
    with pytest.raises(TypeError, match=r"cannot be unpickled.*OneWay") as caught:
        next(iterator)
    assert where in str(caught.value)
    assert next(iterator)[0] == [6, 7]
    state = loader.state_dict()
    for rest in (iterator, resumed(build(), state)):
        assert [batch[0] for batch in rest] == [[8, 9], [10, 11]]
    assert loader.stats().restarts == 0


class Echo:
    def __getitem__(self, key):
        return key


def test_an_index_that_cannot_be_unpickled_costs_its_batch():
    loader = StatefulDataLoader(Echo(), None, sampler=[0, OneWay(1, 2), 2], num_workers=1)
    first, error, last = outcomes(iter(loader))
    assert (first, last, loader.stats().restarts) == (0, 2, 0)
    assert "cannot be unpickled" in str(error)


def spoil_three(item):
    return OneWay(1, 2) if item == 3 else item


def test_a_mapper_in_processes_loses_only_the_item():
    found = outcomes(nodes.ParallelMapper(nodes.IterableWrapper(range(6)), spoil_three, 2, method="process"))
    assert "cannot be unpickled" in str(found.pop(3))
    assert found == [0, 1, 2, 4, 5]
