"""`pin_memory=` and `device=` give the right bytes, however far the GPU lags behind."""

import dataclasses
import time

import pytest
import torch
from torch.utils.data import IterableDataset

from stateful_dataloader import DataLoader, nodes
from tests import data
from tests.engine.test_faults import die, sabotaged
from tests.support import cut, epochs, output_of, plain, resumed, script, seed_all

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}]
STAGING = [{"pin_memory": True}, {"device": "cuda"}, {"pin_memory": True, "device": "cuda"}]


def keep_busy(milliseconds):
    """Queue a kernel that takes about this long, on the current stream."""
    torch.cuda._sleep(milliseconds * 2_000_000)


class Filled:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.full((500_000,), index)


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("staging", STAGING, ids=str)
@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_dropped_batch_is_not_overwritten_before_the_gpu_has_read_it(workers, staging, own_stream):
    ranges = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in DataLoader(Filled(), 2, **workers, **staging):
            assert batch.is_cuda if "device" in staging else batch.is_pinned()
            keep_busy(20)
            ranges.append(torch.stack(batch.to("cuda", non_blocking=True).aminmax()))
        assert plain(ranges) == [[n, n + 1] for n in range(0, 96, 2)]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_batch_is_not_read_before_its_copy_has_ended(workers):
    large = [torch.full((25_000_000,), n) for n in range(6)]
    last = [batch[-1].clone() for batch in DataLoader(large, None, device="cuda", **workers)]
    assert plain(last) == list(range(6))


class Refilled(IterableDataset):
    """Gives the same pinned buffer each time, and rewrites its end first, which is what a copy reads last."""

    def __init__(self, wrap):
        self.buffer, self.wrap = torch.zeros(50_000_000, dtype=torch.int64).pin_memory(), wrap

    def __iter__(self):
        for number in range(12):
            self.buffer[-1] = number
            yield self.wrap(self.buffer)


@dataclasses.dataclass
class Custom:
    pixels: torch.Tensor

    def pin_memory(self):
        return Custom(self.pixels.pin_memory())

    def to(self, device, non_blocking=False):
        return Custom(self.pixels.to(device, non_blocking=non_blocking))

    def __getitem__(self, index):
        return self.pixels[index]


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("wrap", [torch.Tensor.detach, Custom])
def test_a_dataset_may_refill_its_own_pinned_buffer(wrap, pin_memory):
    loader = DataLoader(Refilled(wrap), None, collate_fn=lambda batch: batch, device="cuda", pin_memory=pin_memory)
    assert plain([batch[-1].clone() for batch in loader]) == list(range(12))


def unusual_tensors():
    dense = torch.arange(24.0).reshape(1, 2, 3, 4)
    return {
        "channels last": dense.contiguous(memory_format=torch.channels_last),
        "strided": dense[..., ::2],
        "expanded": dense.expand(3, 2, 3, 4),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "bfloat16": dense.bfloat16(),
        "bool": dense > 5,
        "conjugate": torch.complex(dense, dense).conj(),
        "needs grad": dense.clone().requires_grad_(),
        "parameter": torch.nn.Parameter(dense),
        "coo": dense.to_sparse(),
        "csr": dense[0, 0].to_sparse_csr(),
        "jagged": torch.nested.nested_tensor([dense[0, 0], dense[0, 1, :2]], layout=torch.jagged),
        "packed": torch.nn.utils.rnn.pack_sequence([dense[0, 0], dense[0, 1, :2]]),
    }


def values_of(tensor):
    if isinstance(tensor, torch.nn.utils.rnn.PackedSequence):
        return tensor.data.tolist(), tensor.batch_sizes.tolist(), tensor.batch_sizes.device
    return plain(tensor.unbind()) if tensor.is_nested else tensor.to_dense().resolve_conj().tolist()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("staging", STAGING, ids=str)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", unusual_tensors())
def test_every_kind_of_tensor_arrives(kind, workers, staging):
    sample = unusual_tensors()[kind]
    [batch] = DataLoader([sample], None, num_workers=workers, collate_fn=lambda batch: batch, **staging)
    assert batch.is_cuda if "device" in staging else kind in ("empty", "coo", "csr") or batch.is_pinned()
    assert values_of(batch) == values_of(sample)


@pytest.mark.parametrize("staging", STAGING, ids=str)
@pytest.mark.parametrize("kind", [data.Numbers, data.Counting, data.Deferred])
def test_deaths_and_resumes_change_no_batch(kind, staging):
    def build(deaths=0, **options):
        seed_all(0)
        return DataLoader(sabotaged(kind, die, times=deaths), 2, num_workers=2, persistent_workers=True, **options)

    expected = epochs(build(), 2)
    assert epochs(build(2, **staging), 2) == expected
    first, state = cut(build(**staging), 5)
    rest, second = epochs(resumed(build(**staging), state), 2)
    assert [first + rest, second] == expected


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_peek_gives_the_next_batch_on_the_device(workers):
    loader = DataLoader(torch.arange(8), 2, device="cuda", **workers)
    iterator = iter(loader)
    next(iterator)
    peeked = loader.peek()
    assert peeked.is_cuda and peeked.tolist() == next(iterator).tolist() == [2, 3]


@pytest.mark.skipif(not hasattr(torch.cuda, "host_memory_stats"), reason="needs torch 2.7")
@pytest.mark.parametrize("staging", STAGING, ids=str)
def test_a_steady_run_allocates_no_more_memory(staging):
    loader = DataLoader(Filled(), 2, num_workers=2, **staging)

    def held_after(count):
        for _ in range(count):
            for batch in loader:
                batch.cuda().sum().item()
        return torch.cuda.memory_reserved(), torch.cuda.host_memory_stats()["num_host_alloc"]

    device, blocks = held_after(2)
    later_device, later_blocks = held_after(10)
    assert later_device - device <= 4 * 8_000_000 and later_blocks - blocks <= 4


@pytest.mark.parametrize("staging", STAGING, ids=str)
def test_a_cuda_graph_can_be_captured_while_batches_are_staged(staging):
    iterator = iter(DataLoader(Filled(), 2, num_workers=2, **staging))
    static = next(iterator).cuda().clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        largest = static.max()
        time.sleep(0.2)
    found = []
    for batch in iterator:
        static.copy_(batch, non_blocking=True)
        graph.replay()
        found.append(largest.clone())
    assert plain(found) == list(range(3, 96, 2))


def test_a_loader_copies_on_one_stream_in_every_epoch():
    def streams():
        return {segment["stream"] for segment in torch.cuda.memory_snapshot()}

    torch.cuda.empty_cache()
    before = streams()
    loader = DataLoader(torch.ones(64, 100_000), 8, num_workers=2, device="cuda")
    for _ in range(40):
        assert sum(int(batch.sum()) for batch in loader) == 6_400_000
    assert len(streams() - before - {0}) <= 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_staging_thread_uses_the_requested_device():
    class Asking:
        def pin_memory(self):
            return torch.cuda.current_device()

    loader = DataLoader([Asking()], None, num_workers=1, worker_method="thread", pin_memory=True, device="cuda:1")
    assert list(loader) == [1]


def test_a_pipeline_pins():
    pipeline = nodes.PinMemory(nodes.IterableWrapper(list(torch.arange(12).reshape(6, 2))))
    assert [(batch.is_pinned(), int(batch[0])) for batch in nodes.Loader(pipeline)] == [(True, 2 * n) for n in range(6)]


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_a_program_can_end_in_mid_epoch(method):
    source = f"""
        import torch
        from stateful_dataloader import DataLoader

        samples = torch.ones(40, 5_000_000)
        batches = iter(DataLoader(samples, 4, num_workers=2, device="cuda", worker_method={method!r}))
        print(int(next(batches).max()))
    """
    assert output_of(script(source)) == "1\n"
