"""Fingerprints, discovery and statistics never fail on what torch's loader accepts."""

import dataclasses
import signal
import weakref

import pytest
import torch
from torch.utils.data import IterableDataset

from stateful_dataloader import StateError, StatefulDataLoader
from stateful_dataloader.checkpoint.fingerprint import fingerprint
from tests.engine.test_signals import handling
from tests.support import cut, epochs, plain, resumed


def refuse(*_):
    raise KeyError("not known")


class Record:
    """Looks up any attribute in its data, as many records and configurations do."""

    __slots__ = ()
    __getattr__ = refuse


class Lenient:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


class NotReady:
    epoch = rank = world_size = sampler = generator = milestone = state_dict = property(refuse)

    def set_epoch(self, epoch):
        pass


class Endless:
    def __getattr__(self, name):
        return getattr(self.inner, name)


class Unsized:
    __len__ = refuse


class Unreadable(dict):
    values = items = refuse


@dataclasses.dataclass
class Lazy:
    pixels: object

    def __getattribute__(self, name):
        return refuse() if name == "pixels" else super().__getattribute__(name)


class BrokenImage:
    __array_interface__ = property(refuse)


def nested_in_itself():
    parts = []
    parts.append(parts)
    return parts


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("oddity", [Record, Lenient, NotReady, Endless, Unsized])
@pytest.mark.parametrize("role", ["stream", "iterator", "dataset", "sampler"])
def test_an_object_whose_attributes_raise_is_loaded_and_resumed(role, oddity, workers):
    class Stream(oddity, IterableDataset):
        def __iter__(self):
            return Cursor() if role == "iterator" else iter(torch.arange(6))

    class Cursor(oddity):
        at = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.at += 1
            return next(iter(torch.arange(6)[self.at - 1 :]))

    class Rows(oddity):
        def __getitem__(self, index):
            return torch.tensor(index)

    class Order(oddity):
        def __iter__(self):
            return iter(range(6))

    def build(kind=StatefulDataLoader):
        if role in ("stream", "iterator"):
            return kind(Stream(), None, num_workers=workers)
        dataset, sampler = (Rows(), range(6)) if role == "dataset" else (torch.arange(6), Order())
        return kind(dataset, None, sampler=sampler, num_workers=workers)

    loader = build()
    assert epochs(loader, 2) == epochs(build(torch.utils.data.DataLoader), 2)
    assert (loader.stats().batches, loader.progress.epoch) == (12, 2)
    first, state = cut(build(), 2)
    assert first + plain(resumed(build(), state)) == list(range(6))


@pytest.mark.parametrize(
    "make",
    [Record, Endless, Unreadable, lambda: Lazy(1), BrokenImage, nested_in_itself, lambda: weakref.proxy(Lazy(1))],
)
def test_a_part_that_cannot_be_read_is_left_out_of_the_check_and_the_rest_counts(make):
    class Stream(IterableDataset):
        def __init__(self, start):
            self.start = start

        def __iter__(self):
            return ((make(), number) for number in range(self.start, 6))

    def build(start):
        return StatefulDataLoader(Stream(start), None, collate_fn=tuple)

    loader = build(0)
    batches = iter(loader)
    assert next(batches)[1] == 0
    state = loader.state_dict()
    assert [batch[1] for batch in resumed(build(0), state)] == [1, 2, 3, 4, 5]
    with pytest.raises(StateError, match="other data"):
        next(iter(resumed(build(1), state)))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc])
def test_sparse_tensors_are_told_apart(convert):
    eye = torch.eye(3)
    assert fingerprint(convert(eye)) == fingerprint(convert(eye.clone()))
    assert len({fingerprint(convert(each)) for each in (eye, 2 * eye, eye.flip(0))}) == 3


def test_an_error_from_a_signal_handler_is_not_taken_for_a_fault_in_the_data():
    signals = [signal.SIGUSR1]

    class Interrupted(dict):
        def items(self):
            while signals:
                signal.raise_signal(signals.pop())
            return super().items()

    with handling(signal.SIGUSR1, refuse), pytest.raises(KeyError, match="not known"):
        fingerprint([[Interrupted(a=1)]])
