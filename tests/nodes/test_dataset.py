"""A pipeline as the dataset of a StatefulDataLoader."""

import json
import random
import sys

import pytest
from torch.utils import data

from stateful_dataloader import StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.sampler import RandomSampler
from stateful_dataloader.streams import ShardedStream
from stateful_dataloader.views import View
from tests.nodes.parts import Counter, Relay, Restarting, Rewinding, noisy, numbers, same, take
from tests.support import ENVIRONMENT, LOOPBACK, output_of, through_disk


class ShardedCounter(Counter):
    def set_shard(self, index, count):
        self.values = range(index, 24, count)


class ByWorker:
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        info = get_worker_info()
        return iter(range(self.rank, 24, 2)[info.id :: info.num_workers] if info else range(self.rank, 24, 2))


def loader_of(root, workers, rank=0, world_size=1, **options):
    dataset = nodes.PipelineDataset(root, rank=rank, world_size=world_size)
    return StatefulDataLoader(dataset, batch_size=None, num_workers=workers, **options)


SOURCES = {
    "range": lambda rank: numbers(24),
    "view": lambda rank: nodes.IterableWrapper(View(range(24)).shuffle()),
    "random": lambda rank: nodes.MapStyleWrapper(range(24), data.RandomSampler(range(24))),
    "own_generator": lambda rank: nodes.SamplerWrapper(RandomSampler(range(24))),
    "distributed": lambda rank: nodes.SamplerWrapper(data.DistributedSampler(range(24), 2, rank)),
    "told_whole": lambda rank: nodes.IterableWrapper(Restarting(24), sharded=False),
    "told_sharded": lambda rank: nodes.IterableWrapper(ByWorker(rank), sharded=True),
    "set_shard": lambda rank: Relay(ShardedCounter(24)),
    "stream": lambda rank: nodes.IterableWrapper(
        ShardedStream(same, [range(start, start + 3) for start in range(0, 24, 3)], rank=rank, world_size=2)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(("workers", "method"), [(0, "thread"), (3, "thread"), (2, "multiprocessing")])
def test_each_item_reaches_exactly_one_worker_of_one_rank(name, workers, method):
    def pipeline(rank):
        return nodes.Prefetcher(nodes.Shuffler(SOURCES[name](rank), 4), 2)

    shares = [list(loader_of(pipeline(rank), workers, rank, 2, worker_method=method)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(24))
    assert len(shares[0]) == 12


def mixed():
    sources = {
        "a": nodes.SamplerWrapper(data.RandomSampler(range(12))),
        "b": nodes.IterableWrapper(Rewinding(8), sharded=False),
    }
    node = nodes.MultiNodeWeightedSampler(sources, {"a": 2.0, "b": 1.0}, nodes.StopCriteria.ALL_DATASETS_EXHAUSTED)
    return nodes.Mapper(nodes.ParallelMapper(nodes.Shuffler(node, 4), same, 2, in_order=False), noisy)


@pytest.mark.slow
@pytest.mark.parametrize("count", [7, 20, 21])
@pytest.mark.parametrize(
    ("workers", "options"), [(0, {}), (2, {"snapshot_every_n_steps": 3}), (2, {"persistent_workers": True})]
)
def test_it_resumes_exactly_and_every_epoch_has_a_new_order(count, workers, options):
    def make():
        return loader_of(mixed(), workers, seed=1, **options)

    with make() as loader:
        first, second = list(loader), list(loader)
    assert [item[0] % 100 for item in first] != [item[0] % 100 for item in second]
    with make() as loader:
        head, state = take(loader, count), through_disk(loader.state_dict())
    with make() as loader:
        loader.load_state_dict(state)
        assert head + [item for _ in range(loader.epoch, 2) for item in loader] == first + second


def test_it_finishes_its_epoch_on_another_number_of_workers():
    with loader_of(mixed(), 2, seed=1) as loader:
        take(iterator := iter(loader), 5)
        state, rest = loader.state_dict(), list(iterator)
    with loader_of(mixed(), 0, seed=1) as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest


@pytest.mark.parametrize("wrap", [same, nodes.Loader])
def test_the_loader_takes_a_bare_pipeline(wrap):
    loader = StatefulDataLoader(wrap(numbers(8)), batch_size=2, num_workers=2)
    assert [batch.tolist() for batch in loader] == [[0, 2], [1, 3], [4, 6], [5, 7]]


class Shuffling:
    def __iter__(self):
        return iter(random.sample(range(9), 9))


@pytest.mark.parametrize(
    ("root", "error", "message"),
    [
        (lambda: nodes.Batcher(Counter(9), 2), TypeError, "would yield all of Counter"),
        (lambda: nodes.IterableWrapper(Restarting(9)), TypeError, "not known whether Restarting shards itself"),
        (lambda: nodes.IterableWrapper({"a", "b"}), TypeError, "not known whether set"),
        (lambda: nodes.IterableWrapper(Shuffling(), sharded=False), ValueError, "would repeat and lose items"),
        (lambda: nodes.IterableWrapper(ShardedStream(range, [1, 2])), ValueError, "the rank and the world size"),
        (lambda: nodes.ParallelMapper(numbers(9), same, 1, method="process"), RuntimeError, "may not start processes"),
    ],
)
def test_what_would_be_duplicated_or_cannot_run_is_refused(root, error, message):
    with pytest.raises(error, match=message):
        list(loader_of(root(), 1, 0, 2))


def test_an_older_iterator_does_not_share_the_newer_ones_items():
    dataset = nodes.PipelineDataset(numbers(4))
    older, newer = iter(dataset), iter(dataset)
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(older)
    assert list(newer) == [0, 1, 2, 3]


RANK = """
import json, sys
import torch
from stateful_dataloader import StatefulDataLoader, nodes

if __name__ == "__main__":
    dataset = nodes.PipelineDataset(nodes.SamplerWrapper(torch.utils.data.RandomSampler(range(30))))
    torch.distributed.init_process_group("gloo")
    loaders = [StatefulDataLoader(dataset, None, num_workers=1, multiprocessing_context=c) for c in ("spawn", "fork")]
    with open(f"{sys.argv[1]}/{torch.distributed.get_rank()}.json", "w") as file:
        json.dump([list(loader) for loader in loaders], file)
    torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_the_ranks_of_a_process_group_share_the_items_even_in_spawned_workers(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, tmp_path / "rank.py", tmp_path]
    output_of(command, env=ENVIRONMENT | LOOPBACK)
    zero, one = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert zero[0] == zero[1]
    assert sorted(zero[0] + one[0]) == list(range(30))


@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
@pytest.mark.parametrize("source", [Restarting, Rewinding])
def test_a_loader_goes_back_into_the_first_epoch_of_its_own_pipeline(source, caplog):
    loader = StatefulDataLoader(nodes.Header(nodes.IterableWrapper(source(7)), 3), batch_size=None)

    def run():
        for _ in loader.epochs(3):
            for item in loader:
                yield item, loader.state_dict()

    unread = loader.state_dict()
    items, states = zip(*run(), strict=True)
    for place in range(4):
        loader.load_state_dict(states[place])
        assert tuple(item for item, _ in run()) == items[place + 1 :]
    caplog.clear()
    loader.load_state_dict(unread)
    assert "needs a newly built pipeline" in caplog.text


@pytest.mark.parametrize("items", [1, 3, None])
def test_another_pipelines_loader_resumes_as_a_source(items):
    def build():
        return StatefulDataLoader(nodes.IterableWrapper(nodes.Loader(numbers(3))), batch_size=None)

    loader = build()
    take(running := iter(loader), items)
    (resumed := build()).load_state_dict(loader.state_dict())
    rest = list(resumed) if items else []
    assert (rest, list(resumed)) == (list(running), list(loader))


def test_such_a_loader_can_still_be_saved_and_loaded_by_itself():
    inner = nodes.Loader(numbers(6))
    running = iter(nodes.Loader(nodes.IterableWrapper(inner)))
    take(running, 2)
    state = inner.state_dict()
    assert list(running) == [2, 3, 4, 5]
    outer = nodes.Loader(nodes.IterableWrapper(inner := nodes.Loader(numbers(6))))
    inner.load_state_dict(state)
    assert list(outer) == [2, 3, 4, 5]


def test_such_a_loader_that_a_header_stopped_at_its_last_item_passes_over_no_epoch():
    def build():
        inner = nodes.Loader(nodes.SamplerWrapper(data.DistributedSampler(range(4), 1, 0)))
        return nodes.Loader(nodes.Header(nodes.IterableWrapper(inner), 4))

    list(loader := build())
    (resumed := build()).load_state_dict(loader.state_dict())
    assert [list(resumed), list(resumed)] == [list(loader), list(loader)]
    assert resumed.root.source.iterable.restart_on_stop_iteration
