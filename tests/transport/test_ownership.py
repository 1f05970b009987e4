"""A delivered batch is the user's for ever, whatever is done with it and whoever collated it."""

import gc
import io
import json
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import default_collate

from stateful_dataloader import StatefulDataLoader, nodes
from tests.stress import KEEPERS, holds
from tests.support import ROOT, output_of

FORK = multiprocessing.get_context("fork")


class Rows:
    def __init__(self, length, size=10_000):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), index // 2)


def wrong(batches):
    return [number for number, batch in enumerate(batches) if not holds(batch, number)]


@pytest.mark.slow
def test_a_short_stress_run_finds_no_wrong_batch():
    counts = json.loads(output_of([sys.executable, "-m", "tests.stress", "4000"], cwd=ROOT))
    assert (counts["batches"], counts["wrong"]) == (4000, 0)
    assert counts["forks"] > 2 and counts["kept"] > 1000


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 10_000])
@pytest.mark.parametrize("name", KEEPERS)
def test_memory_that_outlives_or_leaves_its_tensor_stays_intact(name, size):
    kept = list(map(KEEPERS[name], StatefulDataLoader(Rows(60, size), 2, num_workers=1)))
    gc.collect()
    assert len(kept) == 30 and wrong(kept) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", KEEPERS)
def test_what_a_collate_function_keeps_stays_intact(name):
    kept = []

    def collate(samples):
        kept.append(KEEPERS[name](default_collate(samples)))
        return default_collate(samples), wrong(kept)

    for number, (batch, spoilt) in enumerate(StatefulDataLoader(Rows(40), 2, num_workers=1, collate_fn=collate)):
        assert holds(batch, number) and spoilt == []


REPOINTED = {
    "shrunk": lambda batch: batch.resize_(1, 9_000),
    "first row": lambda batch: batch.set_(batch[0]),
    "last row": lambda batch: batch.set_(batch[1]),
    "other memory": lambda batch: batch.set_(batch + 1),
    "other dtype": lambda batch: setattr(batch, "data", batch.view(torch.int32)),
    "moved and changed": lambda batch: batch.share_memory_().add_(1),
}


@pytest.mark.parametrize("name", REPOINTED)
def test_a_collated_tensor_that_is_pointed_elsewhere_arrives_as_it_then_is(name):
    def collate(samples):
        batch = default_collate(samples)
        REPOINTED[name](batch)
        return batch

    rows = torch.arange(80_000).view(8, -1)
    delivered = list(StatefulDataLoader(rows, 2, num_workers=1, collate_fn=collate))
    torch.testing.assert_close(delivered, [collate(list(pair)) for pair in rows.split(2)], rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "worker_method": "thread"}])
def test_labels_that_are_collated_in_this_process_own_their_memory(options):
    (labels,) = StatefulDataLoader(range(4), 4, **options)
    assert labels.resize_(100)[:4].tolist() == [0, 1, 2, 3]


def test_a_batch_saves_as_an_ordinary_tensor():
    batch, file = next(iter(StatefulDataLoader(Rows(4), 2, num_workers=1))), io.BytesIO()
    batch.note = "mine"
    torch.save(batch, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert torch.equal(loaded, batch) and vars(loaded) == {"note": "mine"}
    assert file.tell() < batch.nbytes + 3000


@pytest.mark.parametrize("workers", [0, 1])
def test_each_column_of_ints_keeps_its_values_as_batches_change_size(workers):
    samples = [(number, {"negative": -number}) for number in range(9)]
    sizes = [[0, 1], [2, 3], [4, 5, 6], [7], [8, 0]]
    batches = list(StatefulDataLoader(samples, batch_sampler=sizes, num_workers=workers))
    assert [numbers.tolist() for numbers, _ in batches] == sizes
    assert [(-rest["negative"]).tolist() for _, rest in batches] == sizes


def test_collating_in_several_threads_of_a_worker():
    def collate(samples):
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(lambda shift: default_collate([row + shift for row in samples]), range(8)))

    batches = StatefulDataLoader(Rows(300), 2, num_workers=1, collate_fn=collate)
    assert [all(holds(part, n + shift) for shift, part in enumerate(parts)) for n, parts in enumerate(batches)] == [
        True
    ] * 150


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2])
def test_a_batch_that_a_worker_also_puts_on_a_queue_arrives_whole(step):
    queue = FORK.Queue()

    def collate(numbers):
        batch = [torch.full((1_000_000,), numbers[0], dtype=torch.int32)[::step] for _ in range(6)]
        queue.cancel_join_thread()
        queue.put(batch)  # The queue's thread moves each tensor's storage while the loader is reading it.
        return batch

    loader = StatefulDataLoader(range(25), num_workers=1, collate_fn=collate)
    assert [all(holds(part, number) for part in parts) for number, parts in enumerate(loader)] == [True] * 25


def test_threaded_nodes_inside_a_worker():
    def pipeline():
        pairs = nodes.Batcher(nodes.IterableWrapper(map(Rows(600, 100_000).__getitem__, range(600))), 2)
        return nodes.Prefetcher(nodes.ParallelMapper(pairs, default_collate, 3, method="thread"), 2)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (batch + 0 if number % 2 else batch for number, batch in enumerate(pipeline()))

    batches = StatefulDataLoader(Stream(), None, num_workers=1)
    assert [holds(batch, number) for number, batch in enumerate(batches)] == [True] * 300


def test_a_child_of_a_worker_collates_in_memory_of_its_own():
    def collate(samples):
        batch = default_collate(samples)
        if not (pid := os.fork()):
            batch = [default_collate([row - 1000 for row in samples]) for _ in range(4)]
            os._exit(0)
        os.waitpid(pid, 0)
        return batch

    assert wrong(StatefulDataLoader(Rows(40), 2, num_workers=1, collate_fn=collate)) == []


def test_a_child_of_a_worker_keeps_what_was_collated_before_it_was_forked():
    go, verdict, children = FORK.Event(), FORK.Value("i", -1), []

    def collate(samples):
        batch = default_collate(samples)
        if holds(batch, 5):
            children.append(os.fork())
            if not children[0]:
                verdict.value = go.wait(30) and holds(batch, 5)
                os._exit(0)
        if holds(batch, 29):
            go.set()
            os.waitpid(children[0], 0)
        return batch

    assert wrong(batch.add_(0) for batch in StatefulDataLoader(Rows(60), 2, num_workers=1, collate_fn=collate)) == []
    assert verdict.value == 1


def test_after_a_fork_neither_side_sees_what_the_other_writes():
    iterator = iter(StatefulDataLoader(Rows(60), 2, num_workers=1))
    ours, theirs, written = next(iterator), next(iterator), FORK.Event()

    def in_child():
        theirs.fill_(-1)
        os._exit(not (written.wait(30) and holds(ours, 0)))

    child = FORK.Process(target=in_child)
    child.start()
    ours.fill_(-2)
    written.set()
    child.join()
    assert child.exitcode == 0 and holds(ours, -2) and holds(theirs, 1)
    ours = theirs = None
    assert [holds(batch, number) for number, batch in enumerate(iterator, 2)] == [True] * 28


def test_batches_of_one_loader_can_be_the_dataset_of_another():
    batches = list(StatefulDataLoader(Rows(40), 2, num_workers=1))
    changed = StatefulDataLoader(batches, None, num_workers=2, collate_fn=lambda batch: batch.add_(1))
    assert wrong(batch - 1 for batch in changed) == wrong(batches) == []


def test_a_batch_sent_as_an_index_reaches_the_worker_whole():
    class Echo:
        def __getitem__(self, index):
            return index

    keys = [torch.full((10_000,), number) for number in range(40)]
    assert wrong(list(StatefulDataLoader(Echo(), None, sampler=keys, num_workers=2))) == wrong(keys) == []
