"""Files that were split by rank inside `Partitioned` are refused, and streams that only look so are not."""

import argparse
import collections
import functools
import pickle

import numpy as np
import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset

from stateful_dataloader import ShardedStream, StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.streams import Partitioned, TextLines, file_check
from tests.distributed.support import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.forks]


@pytest.fixture(autouse=True)
def in_a_new_program(monkeypatch):
    monkeypatch.setattr(file_check, "_built", collections.defaultdict(list))
    monkeypatch.setattr(file_check, "_compared", set())


class Files(IterableDataset):
    def __init__(self, records, path_in=str):
        self.records, self.path_in = records, path_in

    def __iter__(self):
        info = get_worker_info()
        return (line for each in self.records[info.id :: info.num_workers] for line in TextLines(self.path_in(each)))


class Configured(IterableDataset):
    def __init__(self, settings):
        self.settings = settings

    def __iter__(self):
        return iter(Files(self.settings.data["files"]))


class Opened(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def by_default(paths):
    return Opened(lambda paths=paths: Files(paths))


def as_keys(paths):
    sizes = dict.fromkeys(paths, 1)
    return Opened(lambda: Files(list(sizes)))


STREAMS = {
    "closure": lambda paths: Opened(lambda: Files(paths)),
    "partial": lambda paths: Opened(functools.partial(Files, paths)),
    "default": by_default,
    "keys": as_keys,
    "shards": lambda paths: ShardedStream(TextLines, paths),
    "own stream": lambda paths: Files(list(map(str, paths))),
    "array": lambda paths: Files(np.array(list(map(str, paths)))),
    "dicts": lambda paths: Files([{"rows": 1, "path": path} for path in paths], lambda record: record["path"]),
    "pairs": lambda paths: Files([(path, 1) for path in paths], lambda record: record[0]),
    "settings": lambda paths: Configured(argparse.Namespace(data={"files": paths})),
    "row groups": lambda paths: ShardedStream(lambda shard: TextLines(shard[0]), [(path, 0) for path in paths]),
    "mixture": lambda paths: nodes.Header(nodes.Mixture({"a": ShardedStream(TextLines, paths)}, {"a": 1}), 2),
}


def corpus(folder, text="row"):
    folder.mkdir(exist_ok=True)
    for number in range(8):
        (folder / f"{number}.txt").write_text(f"{text} {number}\n")
    return sorted(folder.glob("*.txt"))


def outcome(stream):
    try:
        return len(list(StatefulDataLoader(stream, None)))
    except ValueError as error:
        assert "has other files on rank" in str(error)
        return "refused"


@pytest.mark.parametrize("kind", STREAMS)
def test_files_that_are_split_by_rank(tmp_path, kind):
    paths = corpus(tmp_path)
    assert (
        on_ranks(2, lambda: outcome(Partitioned(STREAMS[kind](paths[dist.get_rank() :: 2]), 4))).count("refused") == 1
    )


def test_a_seed_for_each_rank_does_not_hide_a_split(tmp_path):
    def train():
        return outcome(Partitioned(ShardedStream(TextLines, paths[dist.get_rank() :: 2]), 4, seed=dist.get_rank()))

    paths = corpus(tmp_path)
    assert on_ranks(2, train).count("refused") == 1


def test_a_rank_reads_on_when_the_store_has_gone():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", store.port), rank=0, world_size=1)
    try:
        stream = Partitioned(ShardedStream(range, [1] * 8), 4, rank=0, world_size=2)
        del store
        assert outcome(stream) == 4
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("texts", "refusals"), [("aa", 0), ("ab", 1)])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_folder_for_each_rank_must_hold_the_same_corpus(tmp_path, kind, texts, refusals):
    paths = [corpus(tmp_path / str(rank), text) for rank, text in enumerate(texts)]
    found = on_ranks(2, lambda: outcome(Partitioned(STREAMS[kind](paths[dist.get_rank()]), 4)))
    assert found.count("refused") == refusals


def test_a_split_is_seen_behind_a_stream_that_is_whole(tmp_path):
    def train():
        whole = outcome(Partitioned(ShardedStream(TextLines, paths), 4))
        return whole, outcome(Partitioned(ShardedStream(TextLines, paths[dist.get_rank() :: 2]), 4))

    paths = corpus(tmp_path)
    assert set(on_ranks(2, train)) == {(4, 2), (4, "refused")}


def test_ranks_may_iterate_alone_in_any_order_and_with_signatures_of_their_own():
    def train():
        rank = dist.get_rank()
        urls = [[f"https://data.invalid/{split}-{part}?Signature={rank}" for part in range(4)] for split in "abc"]
        streams = [Partitioned(ShardedStream(lambda url: [0], each), 4) for each in urls]
        own = Partitioned(ShardedStream(lambda url: [0], urls[rank][:2]), 2, rank=0, world_size=1)
        found = [outcome(stream) for stream in (streams if rank else streams[:0:-1])]
        return [*found, outcome(own)]

    assert on_ranks(2, train) == [[2] * 3, [2] * 4]


@pytest.mark.parametrize(("ranks", "expected"), [({"rank": 0, "world_size": 1}, [8, 8]), ({}, [8, "refused"])])
def test_a_stream_that_one_rank_builds_first_and_alone_must_say_so(ranks, expected):
    def train():
        if dist.get_rank() == 0:
            assert outcome(Partitioned(ShardedStream(range, [1] * 8), 4, **ranks)) == (8 if ranks else 4)
        dist.barrier()
        return outcome(Partitioned(ShardedStream(range, [2] * 8), 4))

    assert on_ranks(2, train) == expected


def test_files_in_a_table(tmp_path):
    pandas = pytest.importorskip("pandas")

    def train():
        own = table[dist.get_rank() :: 2]
        return outcome(Partitioned(Opened(lambda: Files(list(own["path"]))), 4))

    table = pandas.DataFrame({"path": list(map(str, corpus(tmp_path))), "rows": 1})
    assert on_ranks(2, train).count("refused") == 1


def test_a_stream_that_never_starts_does_not_hide_a_split():
    def train():
        if dist.get_rank() == 0:
            Partitioned(ShardedStream(range, [1] * 8), 4)
        return outcome(Partitioned(ShardedStream(range, [2 + dist.get_rank()] * 8), 4))

    assert on_ranks(2, train).count("refused") == 1


def test_streams_that_were_sent_to_the_ranks_may_start_in_any_order():
    def train():
        file_check._built.clear()  # as in a spawned process
        return [outcome(stream) for stream in pickle.loads(sent)[:: 1 if dist.get_rank() else -1]]

    sent = pickle.dumps([Partitioned(ShardedStream(range, [rows] * 8), 4) for rows in (1, 2)])
    assert on_ranks(2, train) == [[8, 4], [4, 8]]


def test_a_rank_may_build_a_stream_again_or_one_more_after_the_others():
    def train():
        if dist.get_rank() == 0:
            assert [outcome(Partitioned(ShardedStream(range, [rows] * 8), 4)) for rows in (2, 2, 1)] == [8, 8, 4]
        dist.barrier()
        return outcome(Partitioned(ShardedStream(range, [2] * 8), 4))

    assert on_ranks(2, train) == [8, 8]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
def test_hugging_face_with_a_folder_and_a_cache_for_each_rank(tmp_path, is_streamed, is_split):
    datasets = pytest.importorskip("datasets")

    def build(rank):
        files = list(map(str, corpus(tmp_path / str(rank))))[rank if is_split else 0 :: 2]
        rows = datasets.Dataset.from_text(files, cache_dir=str(tmp_path / f"cache{rank}"), streaming=is_streamed)
        return rows if is_streamed else rows.to_iterable_dataset(4)

    streams = [build(rank) for rank in range(2)]
    assert on_ranks(2, lambda: outcome(Partitioned(streams[dist.get_rank()], 4))).count("refused") == is_split
