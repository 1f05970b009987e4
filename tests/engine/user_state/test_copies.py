"""Copies of a dataset share what is read-only or mapped, and nothing else."""

import mmap
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from torch.utils.data import IterableDataset

from stateful_dataloader import StatefulDataLoader, get_worker_info
from stateful_dataloader.engine.user_state.copies import copy_of
from stateful_dataloader.streams import Partitioned


def read_only(array):
    array.flags.writeable = False
    return array


SHARED = {
    "memmap": lambda path: np.memmap(path, np.uint8, "r"),
    "writable memmap": lambda path: np.memmap(path, np.uint8),
    "view": lambda path: np.asarray(np.memmap(path, np.uint8, "r"))[8:].reshape(-1, 8),
    "read-only": lambda path: read_only(np.zeros(9)),
    "bytes": lambda path: np.frombuffer(bytes(9), np.uint8),
    "arrow": lambda path: pyarrow.array(range(9)),
}
if sys.platform == "linux":
    SHARED |= {"tensor": lambda path: torch.from_numpy(np.memmap(path, np.uint8))}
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


def test_an_array_of_mapped_files_is_looked_into(tmp_path):
    (tmp_path / "a").write_bytes(bytes(9))
    files = np.empty(1, object)
    files[0] = np.memmap(tmp_path / "a", np.uint8, "r")
    assert copy_of(files) is not files and copy_of(files)[0] is files[0]


def loaded(path):
    torch.save(torch.arange(9000), path)
    return torch.load(path, mmap=True)


def copy_on_write(path):
    np.save(path, np.arange(9000))
    return np.load(path, mmap_mode="c")


def is_in_file(data, path):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    return any(address_of(data) in range(*(int(edge, 16) for edge in line.split()[0].split("-"))) for line in lines)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is copied")
@pytest.mark.parametrize("load", [loaded, copy_on_write])
@pytest.mark.parametrize("is_written", [False, True])
def test_a_private_mapping_stays_each_copys_own(tmp_path, load, is_written):
    data = load(tmp_path / "a.npy")
    if is_written:
        data[6003] = -1
    part = data[6000:6012].reshape(3, 4)[:, 1::2]
    before = part.tolist()
    first, second = copy_of([part]), copy_of([part])
    first[0][...] = 0
    assert second[0].tolist() == part.tolist() == before
    assert type(second[0]) is type(part)
    assert is_in_file(second[0], tmp_path / "a.npy") != is_written


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is refused")
def test_each_copy_of_an_mmap_has_its_own_position(tmp_path):
    (tmp_path / "a").write_bytes(bytes(mmap.PAGESIZE) + b"1\n2\n3\n")
    with open(tmp_path / "a", "rb") as file:
        lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, offset=mmap.PAGESIZE)
    lines.readline()
    assert [each.read() for each in (copy_of(lines), copy_of(lines), lines)] == [b"2\n3\n"] * 3


def test_an_optimizer_is_copied_without_its_weights_and_without_a_change_to_its_class():
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, weight):
            self.weight, self.queue = weight, [1]

        def step(self):
            return "stepped"

    original = Wrapping(torch.ones(1))
    [copied] = copy_of([original])
    copied.queue.append(2)
    assert (copied.weight is original.weight, original.queue, original.step()) == (True, [1], "stepped")
