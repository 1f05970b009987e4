"""Trains with random worker deaths, signals and restarts, and compares the samples with those of an unbroken run.

    python -m tests.chaos [FAULTS] [SEED]

It sends signals to its whole process group, so it first moves into a group of its own.
"""

import collections
import gc
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
import warnings

import psutil
import torch

from stateful_dataloader import StatefulDataLoader
from tests import data
from tests.support import seed_all, through_disk

EPOCHS = 3
KINDS = [data.Numbers, data.Counting, data.Stream, data.Rewinding, data.Deferred, data.OnIterator, data.OwnIterator]
FAULTS = ["worker killed", "worker killed", "SIGTERM", "Ctrl-C", "restart"]


def widen(samples):
    """Collate the samples, and repeat their values until the batch is large enough to go through shared memory."""
    return torch.stack(samples)[:, :, None].repeat(1, 1, 3000)


class Trial:
    """One randomly configured loader, run once without faults and once with them."""

    def __init__(self, generator, counts):
        self.random, self.counts = generator, counts
        self.kind, workers = generator.choice(KINDS), generator.choice([0, 1, 2, 2, 3, 3])
        self.options = {
            "batch_size": generator.choice([2, 3]),
            "shuffle": self.kind in KINDS[:2],
            "num_workers": workers,
            "persistent_workers": workers > 0 and generator.random() < 0.5,
            "snapshot_every_n_steps": generator.choice(
                ["auto", 3, None] if self.can_do_without_snapshots(workers) else ["auto", 3]
            ),
            "seed": generator.choice([None, 5]),
        }
        self.delivered, self.saved, self.interruptible = [], None, False

    def can_do_without_snapshots(self, workers):
        # Going on after Ctrl-C takes an inline dataset back to its last snapshot, and is refused without one.
        return workers or not hasattr(self.kind, "state_dict")

    def build(self, seed):
        seed_all(seed)
        return StatefulDataLoader(self.kind(40, True), collate_fn=widen, max_worker_restarts=9, **self.options)

    def run(self):
        """Return the samples of the unbroken run, and those of the run with faults."""
        with self.build(0) as loader:
            expected = [batch for _ in range(EPOCHS) for batch in loader]
        self.loader = self.build(0)
        signal.signal(signal.SIGTERM, lambda *_: self.save())
        signal.signal(signal.SIGALRM, self.strike)
        signal.signal(signal.SIGINT, self.interrupt)
        while not self.train():
            self.loader.close()
            count, state = self.saved
            del self.delivered[count:]
            self.loader = self.build(self.random.randrange(1, 1000))
            self.loader.load_state_dict(through_disk(state))
        self.loader.close()
        delivered, self.delivered = self.delivered, []
        return [[tuple(sample) for batch in run for sample in batch[..., -1].tolist()] for run in (expected, delivered)]

    def train(self):
        """Train from the loader's epoch on. Return True at the end, or False to restart from the last checkpoint."""
        for _ in range(self.loader.epoch, EPOCHS):
            iterator, count = iter(self.loader), None
            while count != len(self.delivered):
                count = len(self.delivered)
                fault = self.random.choice(FAULTS) if count and self.random.random() < 0.3 else None
                if fault == "restart" and self.saved:
                    self.counts[fault] += 1
                    return False
                try:
                    self.step(iterator, fault)
                except KeyboardInterrupt:
                    self.save()
                    count = None
        return True

    def step(self, iterator, fault):
        """Fetch one batch, with `fault` striking before or during the fetch."""
        self.fault = fault
        if fault and fault != "Ctrl-C" and self.random.random() < 0.5:
            self.strike()
        try:
            self.interruptible = True
            if self.fault:  # lands somewhere inside next()
                signal.setitimer(signal.ITIMER_REAL, self.random.uniform(1e-5, 4e-4))
            # All in C, so no handler runs between the loader's return and the list.
            self.delivered.extend(itertools.islice(iterator, 1))
        finally:
            self.interruptible = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def strike(self, *_):
        fault, self.fault = self.fault, None
        if fault == "worker killed" and (workers := multiprocessing.active_children()):
            self.counts[fault] += 1
            self.random.choice(workers).kill()
        elif fault == "SIGTERM":
            self.counts[fault] += 1
            os.killpg(0, signal.SIGTERM)
        elif fault == "Ctrl-C":
            os.killpg(0, signal.SIGINT)

    def interrupt(self, number, frame):
        # The standard library leaks a pipe if it is interrupted while it starts or closes a process.
        in_multiprocessing = any("multiprocessing" in at.f_code.co_filename for at, _ in traceback.walk_stack(frame))
        if self.interruptible and not in_multiprocessing:
            self.interruptible = False
            self.counts["Ctrl-C"] += 1
            raise KeyboardInterrupt

    def save(self):
        self.saved = len(self.delivered), self.loader.state_dict()


def resources():
    multiprocessing.active_children()  # forgets those that have ended
    gc.collect()
    process = psutil.Process()
    return {
        "descriptors": process.num_fds(),
        "processes": len(process.children(recursive=True)),
        "threads": threading.active_count(),
        "shared mappings": sum("memfd" in region.path for region in process.memory_maps(grouped=False)),
        "megabytes": process.memory_info().rss - process.memory_info().shared >> 20,  # not the libraries' pages
    }


def main(faults=1000, seed=0):
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    multiprocessing.set_start_method("fork")  # Any other start takes seconds, and there are hundreds.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    generator, counts, totals = random.Random(seed), collections.Counter(), collections.Counter()
    for _ in range(3):  # so that lazy imports and caches do not count as leaks
        Trial(generator, collections.Counter()).run()
    before = resources()
    while counts.total() < faults:
        trial = Trial(generator, counts)
        expected, found = trial.run()
        if found != expected:
            print("differs:", trial.kind.__name__, trial.options, file=sys.stderr)
        totals.update(
            runs=1,
            samples=len(expected),
            lost=(collections.Counter(expected) - collections.Counter(found)).total(),
            repeated=(collections.Counter(found) - collections.Counter(expected)).total(),
            runs_that_differ=int(found != expected),
        )
    print(json.dumps({"faults": counts, **totals, "before": before, "after": resources()}, indent=1))
    return int(totals["runs_that_differ"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
