"""Files that were split by rank inside `Partitioned` are refused, and streams that only look so are not."""

import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset

from stateful_dataloader import ShardedStream, StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.streams import Partitioned, TextLines, same_on_all_ranks
from tests.distributed.support import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.forks]


@pytest.fixture(autouse=True)
def in_a_new_program(monkeypatch):
    monkeypatch.setattr(same_on_all_ranks, "PATIENCE", 0.2)
    monkeypatch.setattr(same_on_all_ranks, "_built", set())


class Files(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        info = get_worker_info()
        return (line for path in self.paths[info.id :: info.num_workers] for line in TextLines(path))


STREAMS = {
    "shards": lambda paths: ShardedStream(TextLines, paths),
    "own stream": lambda paths: Files(list(map(str, paths))),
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


@pytest.mark.parametrize(("texts", "refusals"), [("aa", 0), ("ab", 1)])
def test_a_folder_for_each_rank_must_hold_the_same_corpus(tmp_path, texts, refusals):
    paths = [corpus(tmp_path / str(rank), text) for rank, text in enumerate(texts)]
    found = on_ranks(2, lambda: outcome(Partitioned(ShardedStream(TextLines, paths[dist.get_rank()]), 4)))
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


def test_a_stream_that_one_rank_has_built_alone_is_no_split():
    def train():
        if dist.get_rank() == 0:
            assert outcome(Partitioned(ShardedStream(range, [1] * 8), 4)) == 4
        stream = Partitioned(ShardedStream(range, [2] * 8), 4)
        dist.barrier()
        return outcome(stream)

    assert on_ranks(2, train) == [8, 8]
