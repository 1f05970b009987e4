"""Checks that shared memory is never reused too early, by keeping, viewing, sharing and dropping batches at random.

Every element of a batch is the batch's number, so a slot that was overwritten while in use shows at once.

    python -m tests.stress [BATCHES] [SEED]
"""

import collections
import copy
import gc
import json
import os
import pickle
import queue
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from stateful_dataloader import StatefulDataLoader

# Lengths of a row. From 4,096 on, a batch goes through shared memory.
SIZES = [3, 2000, 4096, 4500, 6000, 9000, 20_000, 50_000]
LARGE = 700_000
BATCHES_AN_EPOCH = 2000
MAX_KEPT = 700  # more slots than the receiver will borrow, so that it sometimes copies


def make(number, seed):
    """Return a batch of two rows in which every element is `number`. Their length depends on `number` and `seed`."""
    generator = random.Random(number * 1000 + seed)
    size = LARGE if generator.random() < 0.003 else generator.choice(SIZES) + generator.randrange(200)
    return default_collate([torch.full((size,), number, dtype=torch.int32)] * 2)


def holds(array, number):
    return bool((np.asarray(array) == number).all())


def through_a_queue(batch):
    array, pipe = batch.numpy(), torch.multiprocessing.SimpleQueue()
    pipe.put(batch)
    pipe.get()
    pipe.close()
    return array


def outliving(export, change):
    """Return a keeper that exports a batch, then applies `change` to the batch, and keeps only the export."""

    def keep(batch):
        exported = export(batch)
        change(batch)
        return exported

    return keep


def replace_data(batch):
    batch.data = torch.zeros(1, dtype=batch.dtype)


def swap(batch):
    other = torch.zeros(1)
    torch.utils.swap_tensors(batch, other)
    return other


# Every way in which memory can outlive or leave its tensor. Each returns an object that must keep its contents.
KEEPERS = {
    "itself": lambda batch: batch,
    "view": lambda batch: batch[1, ::2],
    "detached": lambda batch: batch.detach(),
    "numpy": lambda batch: batch.numpy()[1],
    "memoryview": lambda batch: memoryview(batch.numpy()),
    "storage": lambda batch: torch.empty(0, dtype=batch.dtype).set_(batch.untyped_storage()),
    "pickled": lambda batch: pickle.loads(pickle.dumps(batch)),
    "deep copy": copy.deepcopy,
    "swapped": swap,
    "shared": lambda batch: batch.share_memory_().numpy().copy(),
    "numpy, then shared": outliving(torch.Tensor.numpy, torch.Tensor.share_memory_),
    "numpy of a detached view, then shared": lambda batch: KEEPERS["numpy, then shared"](batch.detach()[1]),
    "numpy, then queued": through_a_queue,
    "numpy, then set_": outliving(torch.Tensor.numpy, torch.Tensor.set_),
    "numpy, then .data": outliving(torch.Tensor.numpy, replace_data),
    "DLPack": np.from_dlpack,
    "DLPack, then shared": outliving(np.from_dlpack, torch.Tensor.share_memory_),
    "DLPack, then set_": outliving(torch.from_dlpack, torch.Tensor.set_),
    "DLPack, then .data": outliving(np.from_dlpack, replace_data),
}
_RARE = [name for name in KEEPERS if "shared" in name or "queued" in name]  # Each of these holds a descriptor.


class CollatedInThreads(IterableDataset):
    """A stream whose batches are collated ahead, in threads. The worker also keeps some, and checks them later."""

    def __init__(self, seed):
        self.seed, self.epochs = seed, 0

    def __iter__(self):
        info, ready = get_worker_info(), queue.Queue(3)
        numbers = range(self.epochs * BATCHES_AN_EPOCH, (self.epochs + 1) * BATCHES_AN_EPOCH)
        self.epochs += 1
        threading.Thread(target=self.fill, args=(numbers[info.id :: info.num_workers], ready), daemon=True).start()
        generator, kept = random.Random(self.seed + info.id), collections.deque(maxlen=5)
        for number, futures in iter(ready.get, None):
            first, second = (future.result() for future in futures)
            if generator.random() < 0.05:
                kept.append((number, first.numpy()))
            wrong = sum(not holds(array, earlier) for earlier, array in kept) if number % 8 < 2 else 0
            yield number, first, generator.choice([second, second.numpy(), second + 0]), wrong

    def fill(self, numbers, ready):
        with ThreadPoolExecutor(3) as threads:
            for number in numbers:
                ready.put((number, [threads.submit(make, number, self.seed + part) for part in range(2)]))
        ready.put(None)


class Consumer:
    """The trainer: it checks each batch, keeps some in random ways, and counts those whose contents are wrong."""

    def __init__(self, seed):
        self.random, self.counts = random.Random(seed), collections.Counter(wrong=0)
        self.kept, self.limit, self.child = [], 10, None

    def take(self, number, first, second, wrong_in_worker):
        self.counts.update(batches=1, wrong=wrong_in_worker)
        for part in (first, second):
            self.check(number, part)
            if isinstance(part, torch.Tensor) and self.random.random() < 0.3:
                self.keep(number, part)
        if self.random.random() < 0.002:
            self.limit = self.random.choice([0, 3, 30, MAX_KEPT])
        while len(self.kept) > self.limit:
            self.check(*self.kept.pop(self.random.randrange(len(self.kept))))
        if self.random.random() < 0.002:
            self.fork()

    def keep(self, number, tensor):
        name = self.random.choice(list(KEEPERS))
        if name not in _RARE or self.random.random() < 0.3:
            self.kept.append((number, KEEPERS[name](tensor)))
            self.counts["kept"] += 1

    def check(self, number, part):
        self.counts.update(checks=1, wrong=not holds(part, number))

    def fork(self):
        """Fork a child that checks the batches kept now, but only at the next fork, when the parent has moved on."""
        self.end_child()
        go, tell = os.pipe()
        if not (pid := os.fork()):
            os.close(tell)
            os.read(go, 1)
            os._exit(min(100, sum(not holds(part, number) for number, part in self.kept)))
        os.close(go)
        self.child = pid, tell
        self.counts["forks"] += 1

    def end_child(self):
        if self.child:
            (pid, tell), self.child = self.child, None
            os.write(tell, b".")
            os.close(tell)
            self.counts["wrong"] += abs(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def main(batches=200_000, seed=0):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    consumer = Consumer(seed)
    options = {"num_workers": 2, "persistent_workers": True, "max_worker_restarts": 0, "collate_fn": tuple}
    with StatefulDataLoader(CollatedInThreads(seed), None, **options) as loader:
        while consumer.counts["batches"] < batches:
            for batch in loader:
                consumer.counts["wrong"] += batch[0] != consumer.counts["batches"]
                consumer.take(*batch)
    del loader
    gc.collect()
    consumer.end_child()
    for kept in consumer.kept:
        consumer.check(*kept)
    print(json.dumps(consumer.counts))
    return int(consumer.counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
