"""Datasets and samplers that keep their state in each of the places, and each of the styles, met in the wild."""

import operator
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

from stateful_dataloader import StatefulDataLoader


def noise():
    return random.getrandbits(20) + int(np.random.randint(1 << 20)) + int(torch.randint(1 << 20, ()))


def share(length):
    """This worker's items. The shares are uneven on purpose."""
    info = get_worker_info()
    if info is None:
        return list(range(length))
    return [item for item in range(length) if (item + item // 3) % info.num_workers == info.id]


class Numbers(Dataset):
    def __init__(self, length, noisy=False):
        self.length, self.noisy = length, noisy

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)

    def sample(self, *fields):
        return torch.tensor([*map(operator.index, fields), noise() if self.noisy else 0])


class Flawed(Numbers):
    """Some of its samples cannot be read."""

    def __init__(self, length, bad, noisy=False):
        super().__init__(length, noisy)
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("a bad file")
        return self.sample(index)


class Counting(Numbers):
    """Map-style, with a state that every sample changes in place."""

    def __init__(self, length, noisy=False):
        super().__init__(length, noisy)
        self.state = {"seen": []}

    def __getitem__(self, index):
        self.state["seen"].append(operator.index(index))
        return self.sample(index, sum(self.state["seen"]))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def read_generators():
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}


def write_generators(states):
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])


class SavesGenerators(Numbers):
    """Keeps its augmentations exact in the way that torchdata's users do."""

    def state_dict(self):
        return read_generators()

    def load_state_dict(self, state):
        write_generators(state)


class Stream(IterableDataset):
    """No state, so it is replayed."""

    __init__, sample = Numbers.__init__, Numbers.sample

    def __iter__(self):
        return (self.sample(item) for item in share(self.length))


class Rewinding(Stream):
    """Carries on from its cursor, and rewinds it when exhausted."""

    cursor = laps = 0

    def __iter__(self):
        items = share(self.length)
        while self.cursor < len(items):
            self.cursor += 1
            yield self.sample(items[self.cursor - 1], self.laps)
        self.cursor, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"cursor": self.cursor, "laps": self.laps}

    def load_state_dict(self, state):
        self.cursor, self.laps = state["cursor"], state["laps"]


class Deferred(Stream):
    """Starts afresh, unless a loaded position is waiting."""

    cursor = waiting = laps = 0

    def __iter__(self):
        self.cursor, self.waiting = self.waiting, 0
        for item in share(self.length)[self.cursor :]:
            self.cursor += 1
            yield self.sample(item, self.laps)
        self.laps += 1

    def state_dict(self):
        return {"cursor": self.cursor, "laps": self.laps}

    def load_state_dict(self, state):
        self.waiting, self.laps = state["cursor"], state["laps"]


class SetsGeneratorsAtIter:
    """Makes a stream save the global generators too, and set them only when it is next iterated."""

    generators = None

    def __iter__(self):
        if self.generators:
            write_generators(self.generators)
        self.generators = None
        return super().__iter__()

    def state_dict(self):
        return super().state_dict() | {"generators": read_generators()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.generators = state["generators"]


class DefersGenerators(SetsGeneratorsAtIter, Deferred):
    pass


class RewindsWithGenerators(SetsGeneratorsAtIter, Rewinding):
    pass


class Cursor:
    def __init__(self, items, make=int):
        self.items, self.make, self.at = items, make, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at >= len(self.items):
            raise StopIteration
        self.at += 1
        return self.make(self.items[self.at - 1])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OnIterator(Stream):
    """Its iterator saves only a position, and the order is drawn in `iter()`."""

    def __iter__(self):
        items = share(self.length)
        if self.noisy:
            random.shuffle(items)
        return Cursor(items, self.sample)


class OwnIterator(Stream):
    at = laps = 0

    def __iter__(self):
        self.items, self.at, self.laps = share(self.length), 0, self.laps + 1
        return self

    def __next__(self):
        if self.at >= len(self.items):
            raise StopIteration
        self.at += 1
        return self.sample(self.items[self.at - 1], self.laps)

    def state_dict(self):
        return {"at": self.at, "laps": self.laps}

    def load_state_dict(self, state):
        self.at, self.laps = state["at"], state["laps"]


class Shuffled(Sampler):
    """No state, and it draws from the program's generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(np.random.permutation(self.length).tolist())


class RewindingSampler(Shuffled):
    cursor = laps = 0
    state_dict, load_state_dict = Rewinding.state_dict, Rewinding.load_state_dict

    def __iter__(self):
        while self.cursor < self.length:
            self.cursor += 1
            yield (self.cursor + self.laps + random.randrange(3)) % self.length
        self.cursor, self.laps = 0, self.laps + 1


class DeferredSampler(Shuffled):
    cursor = waiting = laps = 0
    state_dict, load_state_dict = Deferred.state_dict, Deferred.load_state_dict

    def __iter__(self):
        self.cursor, self.waiting = self.waiting, 0
        while self.cursor < self.length:
            self.cursor += 1
            yield (self.cursor + self.laps) % self.length
        self.laps += 1


class SamplerWithCursor(Shuffled):
    def __iter__(self):
        return Cursor(np.random.permutation(self.length))


class Buckets:
    """A batch sampler without state, whose batches vary in size and share one list."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        batch = []
        for index in self.sampler:
            batch.append(index)
            if index % 3 == 0:
                yield batch
                batch.clear()
        if batch:
            yield batch


class BatchesWithCursor(Shuffled):
    def __iter__(self):
        order = np.random.permutation(self.length).tolist()
        return Cursor([order[start : start + 3] for start in range(0, self.length, 3)], list)

    def __len__(self):
        return -(-self.length // 3)


# Objects with generators and stateful parts of their own, which say nothing of them to the loader.


SHARED = random.Random(0)


class Jitter:
    """Seeded from the program's generators, so a new process gets other ones."""

    def __init__(self):
        self.python = random.Random(noise())
        self.numpy = {"new": np.random.default_rng(noise()), "old": np.random.RandomState(noise())}
        self.torch = torch.Generator().manual_seed(noise())

    def __call__(self):
        drawn = self.python.getrandbits(20), self.numpy["new"].integers(1 << 20), self.numpy["old"].randint(1 << 20)
        return int(sum(drawn) + torch.randint(1 << 20, (), generator=self.torch))


class Jittered(Numbers):
    def __init__(self, length, noisy=False):
        super().__init__(length, noisy)
        self.jitter = Jitter()

    def __getitem__(self, index):
        return self.sample(index, self.jitter())


class MakesGeneratorLate(Numbers):
    rng = None

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = random.Random(5)
        return self.sample(index, self.rng.getrandbits(20))


class HidesCounting(Numbers):
    def __init__(self, length, noisy=False):
        super().__init__(length, noisy)
        self.parts = [Counting(length, noisy)]

    def __getitem__(self, index):
        return self.parts[0][index]


class Jitters:
    """Makes a stream draw for each item from generators that its state, if it has one, leaves out."""

    def __init__(self, length, noisy=False):
        super().__init__(length, noisy)
        self.jitter = Jitter()

    def sample(self, *fields):
        return super().sample(*fields, self.jitter())


class JitteredStream(Jitters, Stream):
    pass


class JitteredRewinding(Jitters, Rewinding):
    pass


class JitteredDeferred(Jitters, Deferred):
    pass


class ShufflesAndJitters(Jitters, Stream):
    """Its order comes from the same generators, and its state is only a position."""

    cursor = waiting = 0

    def __iter__(self):
        self.cursor, self.waiting = self.waiting, 0
        items = share(self.length)
        self.jitter.python.shuffle(items)
        for item in items[self.cursor :]:
            self.cursor += 1
            yield self.sample(item)
        self.cursor = 0

    def state_dict(self):
        return {"cursor": self.cursor}

    def load_state_dict(self, state):
        self.waiting = state["cursor"]


class HidesRewinding(Stream):
    inner = Rewinding

    def __init__(self, length, noisy=False):
        self.parts = [self.inner(length, noisy)]

    def __iter__(self):
        yield from self.parts[0]


class HidesDeferred(HidesRewinding):
    inner = Deferred


class PrivatelyShuffled(Shuffled):
    def __init__(self, length):
        super().__init__(length)
        self.rng = random.Random(noise())

    def __iter__(self):
        return (self.rng.randrange(self.length) for _ in range(self.length))


class Key:
    """An index that plain `torch.load` would refuse."""

    def __init__(self, index):
        self.index = index

    def __index__(self):
        return self.index


class KeySampler(DeferredSampler):
    def __iter__(self):
        return map(Key, super().__iter__())


class ShuffledByDataset(Shuffled):
    """It draws from a generator of the dataset's, which the samples may draw from too."""

    def __init__(self, dataset):
        super().__init__(len(dataset))
        self.dataset = dataset
        if not hasattr(dataset, "jitter"):
            dataset.jitter = Jitter()

    def __iter__(self):
        yield from self.dataset.jitter.python.sample(range(self.length), self.length)


class HoldsOneBack(StatefulDataLoader):
    """It reads one batch ahead, as a prefetcher does."""

    def __iter__(self):
        held = []
        for batch in super().__iter__():
            yield from held
            held = [batch]
        yield from held
