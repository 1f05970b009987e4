"""Sources, functions and checks that the tests of nodes share."""

import itertools
import random

import numpy as np
import torch

from stateful_dataloader.nodes import BaseNode, IterableWrapper, Loader
from tests.support import through_disk


def numbers(count):
    return IterableWrapper(range(count))


def take(iterable, count):
    return list(itertools.islice(iterable, count))


def cut(root, count):
    """Return the first `count` items of a pipeline, and its state after them."""
    with Loader(root) as loader:
        return take(loader, count), through_disk(loader.state_dict())


def resumed(root, state):
    loader = Loader(root, restart_on_stop_iteration=False)
    loader.load_state_dict(state)
    return loader


def outcomes(iterator, limit=1000):
    """Return the items of `iterator`, with the type of each error in place of the item that it cost."""
    seen = []
    while len(seen) < limit:
        try:
            seen.append(next(iterator))
        except StopIteration:
            break
        except Exception as error:
            seen.append(type(error))
    return seen


def same(item):
    return item


def noisy(item):
    return [item, random.random(), float(np.random.random()), torch.rand(()).item()]


def fails_on_three(item):
    if item == 3:
        raise KeyError("three")
    return item


class Restarting:
    """An iterable that starts from 0 at every `iter()`, unless a state has just been loaded."""

    def __init__(self, length):
        self.length, self.position, self.loaded = length, 0, None

    def __iter__(self):
        self.position, self.loaded = self.loaded or 0, None
        while self.position < self.length:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.loaded = state["position"]


class Rewinding:
    """An iterable that keeps its position across `iter()` calls, and at its end rewinds and counts an epoch.

    Its `state_dict()` returns the very dict that it goes on changing.
    """

    def __init__(self, length):
        self.length, self.state = length, {"position": 0, "epoch": 0}

    def __iter__(self):
        while self.state["position"] < self.length:
            self.state["position"] += 1
            yield self.state["position"] - 1 + 100 * self.state["epoch"]
        self.state.update(position=0, epoch=self.state["epoch"] + 1)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Counter(BaseNode):
    """A user's own source node, which counts up to `length`."""

    def __init__(self, length):
        super().__init__()
        self.values = range(length)

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.position = initial_state["position"] if initial_state else 0

    def next(self):
        if self.position == len(self.values):
            raise StopIteration
        self.position += 1
        return self.values[self.position - 1]

    def get_state(self):
        return {"position": self.position}


class Relay(BaseNode):
    """A user's node in the middle of a pipeline."""

    def __init__(self, source):
        super().__init__()
        self.source = source

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.source.reset(initial_state["source"] if initial_state else None)

    def next(self):
        return next(self.source)

    def get_state(self):
        return {"source": self.source.state_dict()}
