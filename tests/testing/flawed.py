"""Loaders over datasets that make the usual mistakes."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from stateful_dataloader import DataLoader

LENGTH = 30


class Sound(IterableDataset):
    at = 0

    def order(self):
        return list(range(LENGTH))

    def sample(self, item):
        return {"id": item, "name": f"item {item}"}

    def __iter__(self):
        order = self.order()
        while self.at < LENGTH:
            self.at += 1
            yield self.sample(order[self.at - 1])
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OmitsOrder(Sound):
    def order(self):
        return np.random.default_rng().permutation(LENGTH).tolist()


class OmitsEpoch(Sound):
    laps = 0

    def order(self):
        self.laps += 1
        return np.random.default_rng(self.laps).permutation(LENGTH).tolist()


class OmitsGenerator(Sound):
    def __init__(self):
        self.rng = random.Random(0)

    def sample(self, item):
        return {"id": item, "noise": self.rng.random()}


class SavesGenerator(OmitsGenerator):
    def state_dict(self):
        return {"at": self.at, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.at = state["at"]
        self.rng.setstate(state["rng"])


class LocalGenerator(Sound):
    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        for sample in super().__iter__():
            yield sample | {"noise": torch.rand(2, generator=generator)}


class Lags(Sound):
    def __iter__(self):
        while self.at < LENGTH:
            yield self.sample(self.at)
            self.at += 1
        self.at = 0


class Restarts(Sound):
    def __iter__(self):
        self.at = 0
        return super().__iter__()


class OmitsBuffer(Sound):
    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 6:
                yield buffer.pop(sample["id"] * 7 % 5)
        yield from buffer


class CountsFromTheLoad(Sound):
    start = 0

    def __iter__(self):
        start, self.start, self.at = self.start, 0, 0
        for item in range(start, LENGTH):
            self.at += 1
            yield self.sample(item)

    def load_state_dict(self, state):
        self.start = state["at"]


class Augments(Dataset):
    def __init__(self):
        self.transform = {"rng": np.random.default_rng(0)}

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.transform["rng"].random(3), index


def loader_of(dataset_class, **options):
    return lambda: DataLoader(dataset_class(), batch_size=4, **options)


sound, omits_order = loader_of(Sound), loader_of(OmitsOrder)
