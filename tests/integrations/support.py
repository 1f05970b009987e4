"""What the tests of the three frameworks share."""

import argparse
import functools
import inspect
import multiprocessing
import os
import random
import sys

import numpy as np
import torch
from torch.utils.data import DistributedSampler, IterableDataset, Sampler, get_worker_info

from stateful_dataloader import DataLoader, ShardedStream
from stateful_dataloader.streams import Partitioned
from tests.data import Numbers, Rewinding, Stream
from tests.support import ENVIRONMENT, LOOPBACK, ROOT, output_of

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if WORLD_SIZE > 1:  # as conftest.py does under pytest
    multiprocessing.set_start_method("fork", force=True)


def launch(processes, *arguments, run=output_of):
    """Run a script, or `-m module`, under torchrun on loopback."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = ENVIRONMENT | LOOPBACK | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    return run([*torchrun, *loopback, *map(str, arguments)], env=environment, cwd=ROOT, timeout=400)


def accepted(function, **options):
    """Those that the installed release takes."""
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


def from_all_ranks(value):
    values = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def noisy_numbers(length):
    return Numbers(length, noisy=True)


class Endless(Rewinding):
    def __iter__(self):
        while True:
            self.cursor += 1
            yield self.sample(self.cursor, 0)


class Replayed(Stream):
    """No state. A replay has no model to draw between batches, so this keeps off the generator of dropout."""

    def sample(self, *fields):
        return torch.tensor([*fields, random.getrandbits(20)])


class Sized(Replayed):
    def __len__(self):
        return self.length


class ByEpoch(Replayed):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        items = range(info.id, self.length, info.num_workers) if info else range(self.length)
        return (self.sample(item, self.epoch) for item in items)


class Audited(Rewinding):
    """Notes what it reads."""

    def __init__(self, length):
        super().__init__(length)
        self.read = []

    def sample(self, *fields):
        self.read.append(fields[0])
        return super().sample(*fields)


def _read_shard(shard):
    return (torch.tensor([4 * shard + row, 0]) for row in range(4))


def sharded_stream():
    """The numbers below 24."""
    return ShardedStream(_read_shard, range(6), shuffle=True)


def partitioned_stream():
    """The same, in copies that two ranks share."""
    return Partitioned(sharded_stream(), 6)


def uneven_stream(rows=(4, 13)):
    """On two ranks, each has one shard."""
    return ShardedStream(functools.partial(_read_rows, rows), range(len(rows)), buffer_size=3)


def _read_rows(rows, shard):
    return (torch.tensor([100 * shard + row, 0]) for row in range(rows[shard]))


class Curriculum:
    """The trainer raises its level, in one of the `CHANGES`."""

    level = 0

    def __init__(self, ballast=0):
        self.ballast, self.cursor = bytes(ballast), 0
        self.options, self.weights, self.tensor = argparse.Namespace(level=[0]), np.zeros(3, int), torch.zeros(1)

    def sample(self, index):
        return torch.tensor([index, self.level + self.options.level[0] + self.weights[1] + int(self.tensor)])

    def state_dict(self):
        return {name: getattr(self, name) for name in ("level", "ballast", "cursor", "weights", "tensor")} | {
            "nested": self.options.level
        }

    def load_state_dict(self, state):
        self.options.level = state.pop("nested")
        vars(self).update(state)


class IndexedCurriculum(Curriculum):
    __getitem__ = Curriculum.sample

    def __len__(self):
        return 12


class StreamedCurriculum(Curriculum, IterableDataset):
    def __iter__(self):
        while self.cursor < 12:
            self.cursor += 1
            yield self.sample(self.cursor)
        self.cursor = 0


CHANGES = {
    "attribute": lambda dataset: setattr(dataset, "level", 7),
    "nested": lambda dataset: dataset.options.level.__setitem__(0, 7),
    "array": lambda dataset: dataset.weights.fill(7),
    "tensor": lambda dataset: dataset.tensor.add_(7),
}


class WrapsASampler(Sampler):
    """It has one rank's share, and does not say so."""

    def __init__(self, length):
        self.inner = DistributedSampler(range(length), WORLD_SIZE, RANK)

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Asked(DataLoader):
    """Counts the calls of `state_dict`."""

    calls = 0

    def state_dict(self, **options):
        self.calls += 1
        return super().state_dict(**options)


def tiny_model():
    """Its dropout draws from the generator that datasets without workers draw from."""
    return torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))


def loss_of(model, batch):
    return model(batch.float().sum(1, keepdim=True).sin()).sin().mean()


def weights_of(model):
    return [weight.tolist() for weight in model.parameters()]
