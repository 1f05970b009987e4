"""Pinning, and moving batches to a device, as far as that can be tested without a GPU. See `tests/cuda`."""

import collections
import dataclasses
import threading
import types
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

from stateful_dataloader import StatefulDataLoader, torch_private
from tests import data
from tests.engine.test_faults import die, sabotaged
from tests.support import cut, epochs, eventually, output_of, plain, resumed, script, seed_all


def identity(value):
    return value


@pytest.fixture
def pinning(monkeypatch):
    """Pin by torch's rules even without an accelerator. That works for batches with their own `pin_memory()`."""
    monkeypatch.setattr(torch_private, "pin_function", lambda *_: torch_private.pin)


class SelfPinning:
    pinned = ()

    def __init__(self, number):
        self.number = number

    def pin_memory(self):
        if self.number == "bad":
            raise MemoryError("cannot pin")
        type(self).pinned += (self.number,)
        return self.number, threading.current_thread(), torch.get_num_threads()


def self_pinning(numbers, **options):
    SelfPinning.pinned = ()
    return StatefulDataLoader(list(map(SelfPinning, numbers)), None, num_workers=1, pin_memory=True, **options)


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_pinning_runs_in_a_thread_with_one_intra_op_thread_even_when_the_trainer_waits(method, pinning):
    torch.set_num_threads(2)
    try:
        numbers, threads, counts = zip(*self_pinning(range(20), worker_method=method), strict=True)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert numbers == SelfPinning.pinned == tuple(range(20))
    assert threading.current_thread() not in threads and set(counts) == {1}
    assert eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_the_next_batch_is_pinned_while_the_trainer_computes(pinning):
    iterator = iter(self_pinning(range(5)))
    next(iterator)
    assert eventually(lambda: SelfPinning.pinned == (0, 1))


def test_a_batch_that_cannot_be_pinned_costs_one_batch(pinning):
    loader = self_pinning([0, "bad", 2])
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(MemoryError, match="cannot pin"):
        next(iterator)
    assert loader.progress.batches == 1
    assert [batch[0] for batch in iterator] == [2]


class Graph:
    def __init__(self):
        self.nodes = torch.ones(2)

    def to(self, device):
        self.nodes, self.thread = self.nodes.to(device), threading.current_thread()
        return self


class Encoding(collections.UserDict):
    def to(self, device, non_blocking=False):
        return Encoding({key: part.to(device) for key, part in self.items()} | {"moved": True})


class InPlace(Graph):
    def to(self, device):
        super().to(device)


class ReadOnly(collections.abc.Mapping):
    def __init__(self, parts):
        self._parts = parts

    def __getitem__(self, key):
        return self._parts[key]

    def __iter__(self):
        return iter(self._parts)

    def __len__(self):
        return len(self._parts)


@dataclasses.dataclass(frozen=True)
class Frozen:
    pixels: torch.Tensor


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batchs_own_to_is_used_and_containers_keep_their_types(workers):
    one = torch.ones(1)
    batch = [Graph(), InPlace(), Encoding(ids=one), ReadOnly({"x": one}), Frozen(one), collections.deque([one]), "text"]
    loader = StatefulDataLoader([batch], None, num_workers=workers, collate_fn=identity, device="meta")
    [moved] = loader
    graph, in_place, encoding, read_only, frozen, queue, text = moved
    assert list(map(type, moved)) == list(map(type, batch))
    assert all(t.is_meta for t in (graph.nodes, in_place.nodes, encoding["ids"], read_only["x"], frozen.pixels, *queue))
    assert (graph.thread, encoding["moved"], text) == (threading.current_thread(), True, "text")
    assert batch[3]["x"] is batch[4].pixels is batch[5][0] is one
    assert batch[0].nodes.is_cpu and batch[1].nodes.is_cpu


def test_a_mapping_proxy_is_moved():
    dataset = [types.MappingProxyType({"x": torch.ones(1)})]
    [moved] = StatefulDataLoader(dataset, None, collate_fn=identity, device="meta")
    assert type(moved) is types.MappingProxyType and moved["x"].is_meta


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"pin_memory_device": "cpu"}])
def test_the_arguments_for_pinning_warn_as_under_torch(options):
    said = []
    for kind in (torch.utils.data.DataLoader, StatefulDataLoader):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert plain(kind(range(2), **options)) == [[0], [1]]
        said.append({str(warning.message) for warning in caught})
    assert said[0] == said[1] or (torch.__version__ < "2.7" and said[0] < said[1])  # 2.6 drops pinning in silence


@pytest.mark.slow
@pytest.mark.parametrize("kind", [data.Numbers, data.Counting, data.Deferred])
def test_staging_ahead_changes_no_batch_across_deaths_resumes_and_epochs(kind):
    def build(deaths=0, **options):
        seed_all(0)
        dataset = sabotaged(kind, die, times=deaths)
        return StatefulDataLoader(dataset, 2, num_workers=2, persistent_workers=True, **options)

    expected = epochs(build(), 2)
    assert epochs(build(2, device="cpu"), 2) == expected
    first, state = cut(build(device="cpu"), 5)
    rest, second = epochs(resumed(build(device="cpu"), state), 2)
    assert [first + rest, second] == expected


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pinning_works_when_ours_has_been_put_in_torchs_place(monkeypatch):
    monkeypatch.setattr(torch.utils.data, "DataLoader", StatefulDataLoader)
    assert plain(torch.utils.data.DataLoader(range(2), pin_memory=True)) == [[0], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_a_program_can_end_while_a_batch_is_being_pinned(method):
    source = f"""
        import time, torch
        from stateful_dataloader import DataLoader, torch_private

        def slow(batch):
            for _ in range(30):
                torch.ones(10_000_000)
            return batch

        torch_private.pin_function = lambda *_: slow
        batches = iter(DataLoader(range(9), None, num_workers=1, pin_memory=True, worker_method={method!r}))
        print(next(batches))
        time.sleep(0.05)
    """
    assert output_of(script(source)) == "0\n"


def test_an_expanded_tensor_is_filled_out_before_it_is_pinned(pinning):
    class PinsByCopying(TorchFunctionMode):
        """Pins as torch does, by copying with the same strides, but into ordinary memory."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.pin_memory:
                return torch.empty_strided(args[0].shape, args[0].stride()).copy_(args[0])
            return func(*args, **kwargs or {})

    with PinsByCopying():
        [batch] = StatefulDataLoader([torch.arange(2.0).expand(3, 2)], None, pin_memory=True)
    assert batch.tolist() == [[0, 1]] * 3
