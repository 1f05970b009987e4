"""`SharedList`, and the one pickle that new processes share."""

import copy
import gc
import multiprocessing
import os
import pickle
import threading

import numpy as np
import psutil
import pytest
import torch

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.views import SharedList, View

RECORDS = [{"path": "a.jpg", "boxes": [1, 2]}, None, b"", "é", (1.5, {2}), range(3)]


def test_it_reads_as_a_list_does():
    shared = SharedList(iter(RECORDS))
    assert (list(shared), len(shared), list(reversed(shared))) == (RECORDS, 6, RECORDS[::-1])
    assert (shared[-1], shared[np.int64(3)], shared[torch.tensor(0)]) == (range(3), "é", RECORDS[0])
    assert (shared[1:5:2], shared[::-1], shared[9:]) == (RECORDS[1:5:2], RECORDS[::-1], [])
    assert (shared.index("é"), None in shared, list(View(shared)[4:])) == (3, True, RECORDS[4:])
    assert (list(SharedList([])), repr(SharedList())) == ([], "<SharedList of 0 records, 8 bytes>")
    for index in (6, -7):
        with pytest.raises(IndexError, match="6 records"):
            shared[index]
    with pytest.raises(TypeError, match="integer"):
        shared["path"]


def test_nothing_that_is_done_to_a_record_reaches_the_list():
    shared = SharedList([{"row": np.arange(3), "tensor": torch.ones(2, dtype=torch.bfloat16)}])
    shared[0]["row"][:] = 7
    shared[0]["tensor"].zero_()
    assert (shared[0]["row"].tolist(), shared[0]["tensor"].tolist()) == ([0, 1, 2], [1, 1])
    with pytest.raises(TypeError):
        shared[0] = None


def test_a_record_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"records\[1\]\['lock'\]"):
        SharedList([{}, {"lock": threading.Lock()}])


def test_a_pickle_holds_the_records_and_a_copy_shares_them():
    shared = SharedList(RECORDS)
    descriptors = psutil.Process().num_fds()
    copied = copy.deepcopy(shared)
    assert psutil.Process().num_fds() <= descriptors
    pickled = pickle.dumps(shared)
    del shared
    assert list(copied) == list(pickle.loads(pickled)) == RECORDS
    del copied
    gc.collect()
    assert psutil.Process().num_fds() < descriptors


class Pickled:
    """A dataset that counts how often it is pickled. Each sample says where its list's memory comes from."""

    def __init__(self, lock=None, counter=None):
        self.records = SharedList(range(6))
        self.labels = torch.arange(6)
        self.same_labels = self.labels
        self.lock, self.counter = lock, counter
        self.pickles = 0

    def __getstate__(self):
        self.pickles += 1
        return vars(self)

    def __len__(self):
        return 6

    def inode(self):
        return os.fstat(self.records._file._file.fileno()).st_ino

    def __getitem__(self, index):
        if self.counter is not None:
            with self.lock:
                self.counter.value += 1
        is_one_object = self.labels is self.same_labels
        return self.records[index], int(self.labels[index]), is_one_object, gc.isenabled(), self.inode()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "has_counter"), [("spawn", False), ("forkserver", False), ("spawn", True)])
def test_new_processes_map_the_same_memory_and_share_one_pickle_where_they_can(method, has_counter):
    context = multiprocessing.get_context(method)
    dataset = Pickled(context.Lock(), context.RawValue("i", 0) if has_counter else None)
    loader = StatefulDataLoader(dataset, None, num_workers=2, multiprocessing_context=context)
    assert list(loader) == [[index, index, True, True, dataset.inode()] for index in range(6)]
    assert dataset.pickles == 1 + has_counter
    assert not has_counter or dataset.counter.value == 6


@pytest.mark.slow
@pytest.mark.forks
def test_a_workers_memory_does_not_grow_with_the_records_that_it_reads():
    def grown_by(records):
        loader = StatefulDataLoader(records, 1000, True, num_workers=1, collate_fn=lambda _: private_bytes())
        sizes = list(loader)
        return sizes[-1] - sizes[1]

    records = [{"path": f"images/{number}.jpg", "boxes": [number]} for number in range(200_000)]
    assert grown_by(SharedList(records)) < 2 << 20 < grown_by(records)


def private_bytes():
    return psutil.Process().memory_full_info().uss


def test_a_subclass_keeps_its_attributes():
    class Scaled(SharedList):
        scale = 1

    scaled = Scaled([1, 2])
    scaled.scale = 5
    assert (copy.deepcopy(scaled).scale, list(copy.copy(scaled))) == (5, [1, 2])
