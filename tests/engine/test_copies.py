"""Copies of a dataset share what is read-only or mapped, and nothing else."""

import sys

import numpy as np
import pyarrow
import pytest
import torch
from torch.utils.data import IterableDataset

from stateful_dataloader import StatefulDataLoader, get_worker_info
from stateful_dataloader.streams import Partitioned


def read_only(array):
    array.flags.writeable = False
    return array


def loaded(path):
    torch.save(torch.zeros(9), path)
    return torch.load(path, mmap=True)


SHARED = {
    "memmap": lambda path: np.memmap(path, np.uint8, "r"),
    "writable memmap": lambda path: np.memmap(path, np.uint8),
    "view": lambda path: np.asarray(np.memmap(path, np.uint8, "r"))[8:].reshape(-1, 8),
    "read-only": lambda path: read_only(np.zeros(9)),
    "bytes": lambda path: np.frombuffer(bytes(9), np.uint8),
    "arrow": lambda path: pyarrow.array(range(9)),
}
if sys.platform == "linux":
    SHARED |= {"tensor": lambda path: torch.from_numpy(np.memmap(path, np.uint8)), "torch.load": loaded}
COPIED = {
    "array": lambda path: np.zeros(9),
    "read-only view": lambda path: read_only(np.zeros(9)[1:]),
    "memmap's copy": lambda path: np.memmap(path, np.uint8, "r").copy(),
    "tensor in memory": lambda path: torch.zeros(9),
    "shared tensor": lambda path: torch.zeros(9).share_memory_(),
}


def address_of(data):
    if isinstance(data, pyarrow.Array):
        return data.buffers()[1].address
    return data.data_ptr() if isinstance(data, torch.Tensor) else data.ctypes.data


class Holder(IterableDataset):
    def __init__(self, data):
        self.records = [{"name": "other"}] * 300 + [{"data": data}, {}]  # where the loader's search does not look

    def __iter__(self):
        yield get_worker_info().id, address_of(self.records[300]["data"])


@pytest.mark.parametrize("kind", SHARED | COPIED)
@pytest.mark.parametrize("in_threads", [False, True])
def test_what_copies_share(tmp_path, kind, in_threads):
    (tmp_path / "a").write_bytes(bytes(4096))
    data = (SHARED | COPIED)[kind](tmp_path / "a")
    options = {"num_workers": 2, "worker_method": "thread"} if in_threads else {}
    loader = StatefulDataLoader(Holder(data) if in_threads else Partitioned(Holder(data), 2), None, **options)
    assert [address == address_of(data) for _, address in loader] == [kind in SHARED] * 2
