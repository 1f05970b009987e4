"""Whatever splits itself by worker or by rank gives the whole shard inside `read`."""

import concurrent.futures
import contextvars
import functools
import itertools
import json
import queue
import threading
import time

import pytest
import torch
from torch.utils.data import IterableDataset

from stateful_dataloader import ShardedStream, StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.streams import Partitioned
from tests.shards import flat, shards_of
from tests.support import resumed

SHARDS = shards_of([10] * 4)


class ByWorker(IterableDataset):
    """Splits its items by worker. It asks for the worker info before each, as a library may before each file."""

    def __init__(self, items, ask=torch.utils.data.get_worker_info):
        self.items, self.ask = items, ask

    def __iter__(self):
        for place, item in enumerate(self.items):
            info = self.ask()
            if info is None or place % info.num_workers == info.id:
                yield item


def in_a_thread(shard):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(list, ByWorker(shard)).result()


READS = {
    "torch's info": ByWorker,
    "our info": lambda shard: ByWorker(shard, get_worker_info),
    "in a thread": in_a_thread,
    "sharded again": lambda shard: ShardedStream(ByWorker, [shard[:5], shard[5:]]),
    "a pipeline": lambda shard: nodes.PipelineDataset(nodes.Prefetcher(nodes.IterableWrapper(shard), 2)),
}
LOADERS = {
    "processes": lambda stream: StatefulDataLoader(stream, 3, num_workers=2, collate_fn=list),
    "threads": lambda stream: StatefulDataLoader(stream, 3, num_workers=2, collate_fn=list, worker_method="thread"),
    "partitioned": lambda stream: StatefulDataLoader(Partitioned(stream, 4), 3, collate_fn=list),
    "partitioned workers": lambda stream: StatefulDataLoader(Partitioned(stream, 4), 3, num_workers=2, collate_fn=list),
    "torch's": lambda stream: torch.utils.data.DataLoader(stream, 3, num_workers=2, collate_fn=list),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", LOADERS)
def test_every_row_comes_once_and_resumes(read, kind):
    loader, other = (LOADERS[kind](ShardedStream(READS[read], SHARDS)) for _ in range(2))
    batches = iter(loader)
    head = [next(batches) for _ in range(5)]
    state = None if kind == "torch's" else loader.state_dict()
    tail = list(batches)
    assert sorted(flat(head + tail)) == list(range(40))
    assert state is None or list(resumed(other, state)) == tail


def test_a_stream_beside_it_and_the_collate_fn_still_see_their_worker():
    def collate(samples):
        return [(sample, torch.utils.data.get_worker_info().id, get_worker_info().id) for sample in samples]

    sources = {
        "shards": nodes.Prefetcher(nodes.IterableWrapper(ShardedStream(ByWorker, shards_of([500] * 4))), 50),
        "other": nodes.Prefetcher(nodes.IterableWrapper(ByWorker(range(2000, 4000)), sharded=True), 50),
    }
    mixed = nodes.Mixture(sources, {"shards": 1, "other": 1}, stop_criteria="ALL_DATASETS_EXHAUSTED")
    samples = flat(StatefulDataLoader(mixed, 100, num_workers=2, collate_fn=collate))
    assert sorted(sample for sample, _, _ in samples) == list(range(4000))
    assert {tuple(ids) for _, *ids in samples} == {(0, 0), (1, 1)}


class Wrapper(IterableDataset):
    """Yields a `ShardedStream`, and then more items that are split by worker, by default in a thread."""

    def __init__(self, read, other=in_a_thread):
        self.stream, self.other = ShardedStream(read, SHARDS), other

    def __iter__(self):
        yield from self.stream
        yield from self.other(range(40, 50))


def in_a_thread_with_context(shard):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, list, ByWorker(shard)).result()


def in_a_thread_that_may_die(shard):
    rows = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(rows.extend, ByWorker(shard))
    return rows


@pytest.mark.parametrize("kind", ["processes", "partitioned", "partitioned workers", "torch's"])
def test_inside_a_wrapper_a_thread_of_read_needs_its_context(kind):
    start = threading.Thread.start
    other = ByWorker if "partitioned" in kind else in_a_thread  # A thread cannot tell which copy it is.
    assert sorted(flat(LOADERS[kind](Wrapper(in_a_thread_with_context, other)))) == list(range(50))
    for read in (in_a_thread, in_a_thread_that_may_die):
        with pytest.raises(RuntimeError, match="copy_context"):
            list(LOADERS[kind](Wrapper(read, ByWorker)))
    assert threading.Thread.start is start


@pytest.mark.parametrize("kind", ["processes", "partitioned workers"])
def test_a_wrapper_may_read_its_iterators_in_a_thread(kind):
    class Threaded(IterableDataset):
        streams = ShardedStream(ByWorker, SHARDS[:2]), ShardedStream(ByWorker, SHARDS[2:])

        def __iter__(self):
            first, second = map(iter, self.streams)
            yield from itertools.islice(first, 1)
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                yield from pool.submit(list, second).result()
            yield from first

    assert sorted(flat(LOADERS[kind](Threaded()))) == list(range(40))


def test_a_stream_that_is_a_shard_is_not_split_again_in_a_thread():
    inner = ShardedStream(ByWorker, SHARDS)

    def read(shard):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(list, inner).result()

    with pytest.raises(RuntimeError, match="copy_context"):
        list(LOADERS["processes"](Wrapper(read)))


def running_ahead(shard, ask=torch.utils.data.get_worker_info, has_context=False):
    """A `read` whose thread reads ahead, and so asks for the worker info between the loader's steps too."""
    rows = queue.Queue(1)

    def fill():
        for row in ByWorker(shard, ask):
            rows.put(row)
            time.sleep(0.002)
        rows.put(None)

    target = functools.partial(contextvars.copy_context().run, fill) if has_context else fill
    threading.Thread(target=target, daemon=True).start()
    return iter(rows.get, None)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_thread_that_runs_ahead_of_read_sees_one_reader(kind):
    assert sorted(flat(LOADERS[kind](ShardedStream(running_ahead, SHARDS)))) == list(range(40))


@pytest.mark.parametrize("ask", [torch.utils.data.get_worker_info, get_worker_info])
@pytest.mark.parametrize("kind", LOADERS)
def test_so_does_one_with_its_context_inside_a_wrapper(kind, ask):
    stream = Wrapper(
        lambda shard: running_ahead(shard, ask, has_context=True), lambda rows: ByWorker(rows, get_worker_info)
    )
    assert sorted(flat(LOADERS[kind](stream))) == list(range(50))


def test_a_loader_inside_read_has_workers_of_its_own():
    def read(shard):
        return StatefulDataLoader(ShardedStream(ByWorker, [shard[:5], shard[5:]]), None, num_workers=2)

    assert sorted(StatefulDataLoader(ShardedStream(read, SHARDS), None)) == list(range(40))


def test_a_stream_that_splits_a_ranks_shard_by_rank_again_is_refused():
    def read(shard):
        return ShardedStream(ByWorker, [shard[:5], shard[5:]], rank=0, world_size=2)

    with pytest.raises(ValueError, match="that `read` returns reads only the share of rank 0 of 2"):
        list(ShardedStream(read, SHARDS, rank=0, world_size=2))
    assert len(list(ShardedStream(read, SHARDS, rank=0, world_size=1))) == 20


def with_hugging_face(folder):
    datasets = pytest.importorskip("datasets")
    opening = threading.Lock()
    for number, shard in enumerate(SHARDS):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps({"id": row}) + "\n" for row in shard))

    def read(path):
        with opening:  # The library's progress bar is not thread-safe.
            rows = datasets.Dataset.from_json(str(path), cache_dir=str(folder / "cache")).to_iterable_dataset(2)
        return (row["id"] for row in rows)

    return ShardedStream(read, sorted(folder.glob("*.jsonl")))


def with_webdataset(folder):
    webdataset = pytest.importorskip("webdataset")
    for number, shard in enumerate(SHARDS):
        with webdataset.TarWriter(str(folder / f"{number}.tar")) as tar:
            for row in shard:
                tar.write({"__key__": str(row), "txt": "a"})

    def read(path):
        return webdataset.WebDataset(str(path), shardshuffle=False).compose(
            lambda rows: (int(row["__key__"]) for row in rows)
        )

    return ShardedStream(read, sorted(folder.glob("*.tar")))


@pytest.mark.parametrize("library", [with_hugging_face, with_webdataset])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_real_library_gives_every_row(tmp_path, library, kind):
    assert sorted(flat(LOADERS[kind](library(tmp_path)))) == list(range(40))


def test_a_library_that_would_split_the_shard_among_the_jobs_ranks_is_refused(tmp_path, monkeypatch):
    stream = Partitioned(with_webdataset(tmp_path), 4)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"that `read` returns splits itself by rank.*nodesplitter=None"):
        list(StatefulDataLoader(stream))


@pytest.mark.parametrize("wrap", [lambda rows: (row for row in rows), lambda rows: map(dict, rows)])
def test_so_is_one_that_read_loops_over(wrap):
    datasets = pytest.importorskip("datasets")
    from datasets.distributed import split_dataset_by_node

    def read(shard):
        rows = datasets.Dataset.from_dict({"id": list(shard)}).to_iterable_dataset()
        return wrap(split_dataset_by_node(rows, 0, 2))

    with pytest.raises(ValueError, match="that `read` returns reads only the share of rank 0 of 2"):
        list(ShardedStream(read, SHARDS, rank=0, world_size=2))
