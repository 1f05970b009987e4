"""Every kind of tensor that torch's loader delivers arrives as it does there."""

import copyreg
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.testing.batches import record
from stateful_dataloader.transport import codec
from tests.support import cut, resumed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Image(torch.Tensor):
    pass


def with_attribute(tensor):
    tensor.unit = "metres"
    return tensor


def uncoalesced(tensor):
    sparse = tensor.to_sparse()
    return torch.sparse_coo_tensor(sparse.indices().repeat(1, 2), sparse.values().repeat(2), tensor.shape)


def per_channel(tensor):
    scales = torch.arange(1.0, 1 + len(tensor))
    return torch.quantize_per_channel(tensor, scales, torch.zeros(len(tensor), dtype=torch.long), 0, torch.quint8)


# Each function makes one kind of tensor from a matrix of floats with an even number of rows and columns.
KINDS = {
    "plain": lambda x: x,
    "scalar": lambda x: x.sum(),
    "empty": lambda x: x[:, :0],
    "bool": lambda x: x > 3,
    "bfloat16": lambda x: x.bfloat16(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "uint16": lambda x: x.to(torch.uint16),
    "conjugate": lambda x: (x * 1j).conj(),
    "negated": lambda x: (x * 1j).conj().imag,
    "transposed": lambda x: x.mT,
    "sliced": lambda x: x[1:, ::2],
    "expanded": lambda x: x[0].expand(3, -1),
    "windows": lambda x: x.unfold(1, 2, 1),
    "channels last": lambda x: x.reshape(1, 2, 2, -1).contiguous(memory_format=torch.channels_last),
    "requires grad": lambda x: x.requires_grad_(),
    "parameter": torch.nn.Parameter,
    "attribute": with_attribute,
    "subclass": lambda x: x.as_subclass(Image),
    "view of a subclass": lambda x: with_attribute(x.as_subclass(Image)[1:, ::2]),
    "subclass that requires grad": lambda x: x.as_subclass(Image).requires_grad_(),
    "coo": lambda x: x.to_sparse(),
    "hybrid coo": lambda x: x.to_sparse(1),
    "uncoalesced": uncoalesced,
    "coo of zeros": lambda x: (0 * x).to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr(2),
    "bsc": lambda x: x.to_sparse_bsc(2),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.qint8),
    "quantized view": lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.qint8)[1:, ::2],
    "quantized by channel": per_channel,
    "nested": lambda x: torch.nested.nested_tensor([x, x[:1]]),
    "jagged": lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    "meta": lambda x: x.to("meta"),
}
if torch.backends.mkldnn.is_available():
    KINDS["mkldnn"] = lambda x: x.to_mkldnn()


class Made:
    def __init__(self, kinds, columns):
        self.kinds, self.columns = kinds, columns

    def __len__(self):
        return 4

    def __getitem__(self, index):
        warnings.simplefilter("ignore")
        matrix = (torch.arange(4.0 * self.columns).reshape(4, -1) + index) % 7
        return {kind: KINDS[kind](matrix.clone()) for kind in self.kinds}


class Streamed(Made, IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(len(self)))


def describe(value):
    if isinstance(value, dict):
        return {key: describe(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(describe, value))
    traits = [type(value), value.dtype, value.layout, value.device, value.requires_grad, getattr(value, "unit", None)]
    if value.is_nested:
        return [*traits, describe(list(value.unbind()))]
    traits += [value.shape, value.is_sparse and value.is_coalesced(), value.is_quantized and value.qscheme()]
    if value.is_meta:
        return traits
    dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
    return [*traits, dense.resolve_conj().resolve_neg().to(torch.complex64).numpy().tobytes()]


def outcome(loader):
    try:
        return describe(list(loader))
    except RuntimeError:
        return "refused"


@pytest.mark.slow
@given(
    kinds=st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=3, unique=True),
    columns=st.sampled_from([2, 6, 9000]),
    style=st.sampled_from([Made, Streamed]),
    batching=st.sampled_from([{"batch_size": None}, {"batch_size": 2, "collate_fn": list}, {"batch_size": 2}]),
    workers=st.sampled_from([0, 1]),
)
def test_batches_are_torchs(kinds, columns, style, batching, workers):
    # Compare with torch's loader without workers: its workers lose the sign of a conjugate view, and hang on what they
    # cannot send.
    expected = outcome(torch.utils.data.DataLoader(style(kinds, columns), **batching))
    assert outcome(StatefulDataLoader(style(kinds, columns), num_workers=workers, **batching)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("columns", [2, 9000])
def test_a_stream_of_every_kind_is_delivered_resumed_and_checked(columns, workers):
    def build():
        return StatefulDataLoader(Streamed(KINDS, columns), None, num_workers=workers)

    expected, loader = list(torch.utils.data.DataLoader(Streamed(KINDS, columns), None)), build()
    batches = iter(loader)
    first = [next(batches), next(batches)]
    found = first + list(resumed(build(), loader.state_dict()))
    assert describe(found) == describe(expected)
    assert [record(batch, 0, 1) for batch in found] == [record(batch, 0, 1) for batch in expected]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_default_collate_in_a_worker_treats_each_kind_as_it_does_outside(kind):
    expected = outcome(torch.utils.data.DataLoader(Made([kind], 9000), 2))
    assert outcome(StatefulDataLoader(Made([kind], 9000), 2, num_workers=1)) == expected


@pytest.mark.parametrize(
    "kind", ["plain", "subclass", "attribute", "requires grad", "parameter", "quantized", "conjugate"]
)
def test_a_row_travels_without_the_rest_of_its_storage(kind):
    whole = KINDS[kind](torch.ones(2000, 500))
    rows = [whole[number] for number in range(2)]
    if kind in ("requires grad", "parameter", "attribute"):
        rows = [KINDS[kind](row.detach()) for row in rows]
    batch = next(iter(StatefulDataLoader(rows, 2, num_workers=1, collate_fn=list)))
    assert describe(batch) == describe(rows)
    assert all(row.untyped_storage().nbytes() == 500 * row.element_size() for row in batch)


def test_a_tensor_that_is_twice_in_a_batch_is_still_one():
    tensor = torch.ones(10_000)
    batch = next(iter(StatefulDataLoader([(tensor, tensor)], None, num_workers=1, collate_fn=tuple)))
    assert batch[0] is batch[1]


def test_a_large_expanded_mask_arrives_writable_and_a_huge_one_is_not_filled_out():
    masks = [torch.ones(1024, 1024).expand(8, -1, -1), torch.arange(3).expand(10**10, -1)]
    large, huge = StatefulDataLoader(masks, None, num_workers=1)
    assert large.mul_(2).min() == 2
    assert (huge.shape, huge[-1].tolist()) == ((10**10, 3), [0, 1, 2])


@pytest.mark.parametrize("register", [copyreg.pickle, ForkingPickler.register])
def test_a_reducer_that_is_registered_for_a_subclass_is_used(register):
    class Local(torch.Tensor):
        pass

    def prepare(worker):
        register(Local, lambda tensor: (list, (tensor.tolist(),)))

    rows = [torch.ones(2).as_subclass(Local)]
    assert list(StatefulDataLoader(rows, None, num_workers=1, worker_init_fn=prepare)) == [[1, 1]]


def over_storage(storage, shape):
    return torch.empty(0).set_(storage, 0, shape)


@pytest.mark.forks
@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_such_a_reducer_may_send_a_bare_storage(size):
    def prepare(worker):
        ForkingPickler.register(Image, lambda tensor: (over_storage, (tensor.untyped_storage(), tensor.shape)))

    rows = [torch.full((size,), float(number)).as_subclass(Image) for number in range(12)]
    batches = list(StatefulDataLoader(rows, None, num_workers=1, worker_init_fn=prepare))
    assert [batch.tolist() for batch in batches] == [row.tolist() for row in rows]


def test_a_tensor_whose_attribute_cannot_be_pickled_arrives_without_it():
    tensor = torch.ones(2, requires_grad=True)
    tensor.transform = lambda: None
    assert describe(list(StatefulDataLoader([tensor], None, num_workers=1))) == describe([tensor])


def test_a_large_fortran_array_can_be_pickled_whole():
    array = np.asfortranarray(np.arange(60_000.0).reshape(200, 300))
    copy = pickle.loads(codec.dumps(array))
    assert copy.flags.f_contiguous and np.array_equal(copy, array)


class OnGpu:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((20_000,), index, device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("pin_memory", [False, True])
def test_cuda_tensors_from_a_worker_stay_on_their_device(pin_memory):
    def build():
        return StatefulDataLoader(OnGpu(), 2, num_workers=1, multiprocessing_context="spawn", pin_memory=pin_memory)

    batches = [(batch.is_cuda, batch[:, -1].tolist()) for batch in resumed(build(), cut(build(), 1)[1])]
    assert batches == [(True, [2, 3]), (True, [4, 5]), (True, [6, 7])]
