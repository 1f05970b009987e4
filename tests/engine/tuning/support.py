"""Datasets that wait, and ways to see who is loading what without timing anything."""

import asyncio
import multiprocessing
import os
import random
import time

import numpy as np
import torch

from stateful_dataloader import get_worker_info
from tests.support import eventually


def draws():
    return [random.random(), np.random.random(), torch.rand(()).item()]


def own_draw():
    info = get_worker_info()
    return torch.rand((), generator=info and info.generator).item()


def augment(sample):
    return [*sample, *draws()]


def noisy_collate(samples):
    return [samples, draws()]


def doze(most=0.002):
    """For a time that no generator decides."""
    time.sleep(most * os.urandom(1)[0] / 255)


class Reader:
    """It counts the calls in flight in its process, and each sample has the most that there have been."""

    def __init__(self, length=40, seconds=0.01):
        self.length, self.seconds = length, seconds
        self.in_flight, self.peak = [], [0]

    def __len__(self):
        return self.length

    def begin(self):
        self.in_flight.append(None)
        self.peak.append(len(self.in_flight))

    def end(self, index):
        self.in_flight.pop()
        return [index, max(self.peak)]

    def __getitem__(self, index):
        self.begin()
        time.sleep(self.seconds)
        return self.end(index)


class AsyncReader(Reader):
    async def __getitem__(self, index):
        self.begin()
        await asyncio.sleep(self.seconds)
        return self.end(index)


class Uneven:
    """Each sample is its index and what `extra` makes of that, after a wait of no fixed length."""

    def __init__(self, length=40, extra=None):
        self.length, self.extra = length, extra

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        doze()
        return [index, self.extra and self.extra(index)]


class Gated:
    """Sample 0 is held back until `needed` others have been loaded, or `patience` runs out."""

    def __init__(self, length, needed, patience=20, nbytes=0):
        self.length, self.needed, self.patience, self.nbytes = length, needed, patience, nbytes
        self.loaded = multiprocessing.Value("i", 0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 0:
            eventually(lambda: self.loaded.value >= self.needed, self.patience)
        with self.loaded.get_lock():
            self.loaded.value += 1
            return self.loaded.value - 1, torch.empty(self.nbytes, dtype=torch.uint8)
