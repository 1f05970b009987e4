"""Whole training scripts, written from ordinary habits. Each resumes exactly and quietly, and no read changes it."""

import contextlib
import itertools
import random
import warnings
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from stateful_dataloader import DataLoader, ResumeWarning, ShardedStream
from tests import data
from tests.compat.support import WORKERS
from tests.support import seed_all, through_disk

EPOCHS = 3
LENGTH = 12
CAP = 4


class Rare(data.Numbers):
    def __getitem__(self, index):
        return torch.tensor([index, random.getrandbits(20) if index == 7 else 0])


class Poisson:
    """It draws as it goes."""

    def __len__(self):
        return LENGTH // 2

    def __iter__(self):
        return (torch.randint(LENGTH, (2,)).tolist() for _ in range(len(self)))


class ShufflesWhenTold:
    order = range(LENGTH)

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, random.Random(epoch).sample(range(LENGTH), LENGTH)

    def __len__(self):
        return LENGTH

    def __iter__(self):
        return iter(self.order)


def noisy_rows(shard):
    return (torch.tensor([3 * shard + row, data.noise()]) for row in range(3))


DATASETS = {
    "plain": lambda: data.Numbers(LENGTH),
    "noisy": lambda: data.Numbers(LENGTH, noisy=True),
    "rare": lambda: Rare(LENGTH),
    "held generator": lambda: data.Jittered(LENGTH),
    "counting": lambda: data.Counting(LENGTH, noisy=True),
}
STREAMS = {
    "stream": lambda: data.Stream(LENGTH, noisy=True),
    "shards": lambda: ShardedStream(noisy_rows, range(4), shuffle=True),
    "rewinding": lambda: data.Rewinding(LENGTH, noisy=True),
    "deferred": lambda: data.Deferred(LENGTH, noisy=True),
}
ORDERS = {
    "sequential": lambda: {"batch_size": 2},
    "shuffled": lambda: {"batch_size": 2, "shuffle": True},
    "given": lambda: {"batch_size": 2, "shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "given global": lambda: {"batch_size": 2, "shuffle": True, "generator": torch.default_generator},
    "weighted": lambda: {"batch_size": 2, "sampler": WeightedRandomSampler(range(1, LENGTH + 1), LENGTH)},
    "distributed": lambda: {"batch_size": 2, "sampler": DistributedSampler(range(LENGTH), 1, 0)},
    "own": lambda: {"batch_size": 2, "sampler": data.Shuffled(LENGTH)},
    "told": lambda: {"batch_size": 2, "sampler": ShufflesWhenTold()},
    "stateful": lambda: {"batch_size": 2, "sampler": data.RewindingSampler(LENGTH)},
    "poisson": lambda: {"batch_sampler": Poisson()},
}
LOOPS = ["epochs", "range", "set_epoch", "cycle", "capped epochs", "capped set_epoch", "zip"]


class Script(NamedTuple):
    dataset: str
    order: str
    workers: str
    seed: int | None
    loop: str
    start_up: str  # when it seeds: "before the load", "after the load" or "never"
    seeds_epochs: str | None  # with "the same" number, or "another" each time
    model_draws: bool
    looks_first: bool
    looks_in_each_epoch: bool
    estimates: int  # batches, on every third step
    measures_accuracy: bool
    validates: bool  # on another loader, after each save

    @property
    def shares_a_position(self):
        """Between passes, as under torch."""
        has_state = self.dataset in ("counting", "rewinding", "deferred") and self.workers == "0"
        return has_state or (self.order == "stateful" and self.dataset in DATASETS)


def scripts(workers):
    return st.builds(
        Script,
        dataset=st.sampled_from([*DATASETS, *STREAMS]),
        order=st.sampled_from(list(ORDERS)),
        workers=st.sampled_from(workers),
        seed=st.sampled_from([None, None, 5]),
        loop=st.sampled_from(LOOPS),
        start_up=st.sampled_from(["before the load", "after the load", "never"]),
        seeds_epochs=st.sampled_from([None, None, "the same", "another"]),
        model_draws=st.booleans(),
        looks_first=st.booleans(),
        looks_in_each_epoch=st.booleans(),
        estimates=st.sampled_from([0, 0, 1, 3]),
        measures_accuracy=st.booleans(),
        validates=st.booleans(),
    ).map(within_the_rules)


def within_the_rules(script):
    """Leaves out the habits that the manual lists as meaning something else in that kind of loop."""
    is_in_epochs = script.loop in ("epochs", "capped epochs")
    if not is_in_epochs:
        script = script._replace(measures_accuracy=False, looks_in_each_epoch=False)
    is_carried_over = script.workers == "persistent" and script.dataset == "rewinding"
    if script.shares_a_position or is_carried_over:
        script = script._replace(looks_first=script.looks_first and is_in_epochs)
        script = script._replace(estimates=0, measures_accuracy=False)
    if script.loop == "zip" and (script.dataset == "rewinding" or script.order == "stateful"):
        script = script._replace(loop="range")  # They rewind only at their end, so every other epoch would be empty.
    if script.loop == "capped set_epoch":  # One batch, and then a later epoch, is a cap that is met at once.
        script = script._replace(looks_first=False)
    if script.loop == "capped epochs" and (script.dataset == "rewinding" or script.order == "stateful"):
        script = script._replace(looks_first=False, looks_in_each_epoch=False)  # An epoch may be empty, as under torch.
    if script.loop == "cycle":
        script = script._replace(seeds_epochs=None)
    if script.loop == "capped epochs":  # After a resume on the cap, its one batch would be taken for a look.
        script = script._replace(measures_accuracy=False)
    return script


class Run:
    def __init__(self, script, saved=None, reads=False):
        self.script, self.reads = script, reads
        self.batches, self.saves = [], []
        self.step, self.epoch = (saved["step"], saved["epoch"]) if saved else (0, 0)
        seed_all(0 if script.start_up != "never" else 1000 + self.step)
        options = {"batch_size": 2} if script.dataset in STREAMS else ORDERS[script.order]()
        dataset = (DATASETS | STREAMS)[script.dataset]()
        with DataLoader(dataset, seed=script.seed, **options, **WORKERS[script.workers]) as self.loader:
            torch.rand(5)  # the model's weights
            if saved:
                self.loader.load_state_dict(saved["loader"])
            if script.start_up == "after the load":
                seed_all(0)
            if script.looks_first and not (saved and saved["is_on_last_batch"]):
                next(iter(self.loader))
            self.read()
            self.train()

    def read(self, peeks=False):
        if not self.reads:
            return None
        loader = self.loader
        assert loader.progress.epoch == loader.epoch
        loader.stats(), loader.state_dict()
        return loader.peek().tolist() if peeks else None

    def train(self):
        loader, loop = self.loader, self.script.loop
        if loop == "cycle":
            self.steps(batch for _, batch in zip(range(self.step, 15), loader.cycle(), strict=False))
            return
        first = loader.epoch if loop == "range" else self.epoch
        for self.epoch in loader.epochs(EPOCHS) if "epochs" in loop else range(first, EPOCHS):
            if self.script.seeds_epochs:
                seed_all(0 if self.script.seeds_epochs == "the same" else 100 + self.epoch)
            if "set_epoch" in loop:
                loader.set_epoch(self.epoch)
            self.one_epoch()

    def one_epoch(self):
        loader, script = self.loader, self.script
        if script.looks_in_each_epoch and loader.progress.batches < 6:
            next(iter(loader))
        self.read(peeks=True)
        if script.loop == "capped epochs":
            self.steps(itertools.takewhile(lambda _: loader.progress.batches <= CAP, loader))
        elif script.loop == "capped set_epoch":
            self.steps(itertools.islice(loader, CAP), saves=False)
        elif script.loop == "zip":
            self.steps((batch for _, batch in zip(range(6), loader, strict=False)), saves=False)
        else:
            self.steps(loader)
        if script.loop != "capped epochs":
            self.save(self.epoch + 1)
        if script.measures_accuracy:
            list(loader)

    def steps(self, batches, saves=True):
        peeked = None
        for taken, batch in enumerate(batches, 1):
            assert peeked in (None, batch.tolist())
            self.step += 1
            self.batches.append(batch.tolist())
            if self.script.model_draws:
                data.noise()
            # A loop that has given one batch could be a look.
            is_known = taken > 1 or self.script.loop == "cycle"
            is_known |= (
                "epochs" in self.script.loop and self.loader.progress.batches < 4
            )  # as could a whole pass after it
            if saves:
                self.save(self.epoch)
            if self.script.estimates and self.step % 3 == 0:
                list(itertools.islice(self.loader, self.script.estimates))
                if saves and is_known:
                    self.save(self.epoch)
            peeked = self.read(peeks=is_known and self.step % 2)

    def save(self, epoch):
        place = {"step": self.step, "epoch": epoch, "is_on_last_batch": self.loader.progress.batches == 6}
        self.saves.append(place | {"loader": through_disk(self.loader.state_dict())})
        if self.script.validates:
            list(DataLoader(data.Numbers(4, noisy=True), 2, shuffle=True))


def is_the_inexact_boundary(script, saved):
    """At the first epoch's end, the run's first seed is taken for the start-up, and any other for the next epoch's."""
    return saved["step"] <= 6 and saved["epoch"] == 1 and script.seeds_epochs == "the same"


def check(script, choose):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", ResumeWarning)
        whole = Run(script)
        assert Run(script, reads=True).batches == whole.batches
        run = whole
        for _ in range(2):
            saved = run.saves[choose(len(run.saves))]
            if is_the_inexact_boundary(script, saved):
                with contextlib.suppress(ResumeWarning):
                    assert Run(script, saved).batches == whole.batches[saved["step"] :]
                break
            run = Run(script, saved)
            assert run.batches == whole.batches[saved["step"] :], (saved["step"], saved["epoch"])
            if not run.saves:
                break


@settings(max_examples=2 * settings.default.max_examples)
@given(script=scripts(["0"]), choose=st.data())
def test_without_workers(script, choose):
    check(script, lambda count: choose.draw(st.integers(0, count - 1)))


@pytest.mark.slow
@pytest.mark.forks
@settings(max_examples=settings.default.max_examples // 5)
@given(script=scripts([name for name in WORKERS if name != "0"]), choose=st.data())
def test_with_workers(script, choose):
    check(script, lambda count: choose.draw(st.integers(0, count - 1)))
