"""The same global batches on any number of ranks and workers."""

import itertools
import os
import random
import signal

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from stateful_dataloader import ShardedStream, StateError, StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.distributed import merge_states
from stateful_dataloader.streams import Partitioned
from tests import torchrun_partitioned
from tests.partitions import COUNT, Job, by_number, pipeline
from tests.support import global_states, plain, seed_all, take, through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")


def drawn():
    return [random.randrange(99), int(np.random.randint(99)), int(torch.randint(99, ()))]


class Replayed(IterableDataset):
    def __init__(self, length=240):
        self.length = length

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return (torch.tensor([at, *drawn()]) for at in range(info.id, self.length, info.num_workers))


class Seeking(IterableDataset):
    at = 0

    def __init__(self):
        self.own = random.Random(1)

    def __iter__(self):
        info = get_worker_info()
        share = range(info.id, 240, info.num_workers)
        while self.at < len(share):
            self.at += 1
            yield torch.tensor([share[self.at - 1], info.seed % 99, self.own.randrange(99), *drawn()])
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def read(shard):
    return (torch.tensor([10 * shard + row, *drawn()]) for row in range(10))


def sharded():
    return ShardedStream(read, range(24), shuffle=True, buffer_size=4)


STREAMS = [Replayed, Seeking, sharded, pipeline]


@pytest.mark.slow
@pytest.mark.parametrize("stream", STREAMS)
def test_every_world_size_and_number_of_workers_gives_the_same_global_sequence(stream):
    expected = Job(stream).run(1, 0)
    assert len(expected) == 120
    for world_size, workers in [(1, 3), (2, 2), (3, 0), (4, 1), (6, 0), (12, 0)]:
        seed_all(world_size)
        assert Job(stream).run(world_size, workers) == expected


@pytest.mark.parametrize("stream", [Replayed, Seeking, sharded])
def test_batch_n_is_that_of_worker_n_modulo_count_under_the_same_seed(stream):
    assert Job(stream, count=3).run(3, 0) == plain(StatefulDataLoader(stream(), 2, num_workers=3, seed=7))


runs = st.tuples(st.sampled_from([1, 2, 3, 4, 6]), st.sampled_from([0, 0, 0, 1, 2]), st.integers(0, 6))


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 5)
@given(st.sampled_from(STREAMS), st.lists(runs, min_size=1, max_size=3), st.sampled_from(["auto", 3, None]))
def test_kills_that_change_the_ranks_and_the_workers_change_nothing(stream, restarts, interval):
    whole = Job(stream, snapshot_every_n_steps=interval)
    job = Job(stream, snapshot_every_n_steps=interval)
    batches = [batch for restart in restarts for batch in job.run(*restart)] + job.run(2, 0)
    assert batches == whole.run(1, 0)
    assert job.run(3, 0, 5) == whole.run(1, 0, 15)


def test_epochs_and_seeds_differ_and_neither_persistence_nor_the_loaders_seed_matters():
    def two_epochs(seed=0, **options):
        with StatefulDataLoader(Partitioned(Seeking(), 4, seed=seed), 30, **options) as loader:
            return [plain(loader), plain(loader)]

    first, second = two_epochs()
    assert first != second
    assert two_epochs(seed=1)[0] != first
    assert two_epochs(num_workers=2, persistent_workers=True, in_order=False) == [first, second]
    assert plain(StatefulDataLoader(Partitioned(Seeking(), 4), 30, seed=9)) == first


def test_the_trainers_generators_worker_info_and_descriptors_are_left_alone():
    loader = StatefulDataLoader(Partitioned(Replayed(), COUNT), 1)
    before, descriptors = global_states(), psutil.Process().num_fds()
    kept = list(loader)
    assert (len(kept), global_states(), torch.utils.data.get_worker_info()) == (240, before, None)
    assert psutil.Process().num_fds() <= descriptors


def test_ranks_that_were_not_in_step_catch_up_in_the_global_order():
    expected = Job(Seeking).run(1, 0)
    job = Job(Seeking)
    job.ranks(2, 0, [20, 3])
    left = [n for n in range(120) if n // 2 >= (20, 3)[n % 2]]
    assert job.ranks(3, 0) == [[expected[n] for n in left if n % 3 == rank] for rank in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 5, 8, 9, 20])
def test_once_a_copy_has_ended_each_batch_still_comes_once_and_unchanged(steps):
    def uneven():
        return ShardedStream(lambda size: (torch.tensor([size, at, *drawn()]) for at in range(size)), range(1, 13))

    expected = Job(uneven).ranks(1, 0)[0]
    job = Job(uneven)
    batches = [*job.ranks(6, 0, [steps] * 6), *(job.ranks(4, 1) if steps < 20 else [])]
    assert sorted(itertools.chain(*batches)) == sorted(expected)


def test_a_rank_that_had_finished_leaves_a_state_that_goes_on_through_more_changes():
    job = Job(lambda: ShardedStream(range, [2, 40, 2, 40]), count=4)
    batches = [*job.ranks(2, 0, [99, 3]), *job.ranks(4, 0, [0, 1, 0, 1]), *job.ranks(1, 0)]
    assert sorted(itertools.chain(*itertools.chain(*batches))) == sorted([*range(40), 0, 1] * 2)


def test_a_killed_process_is_replaced_with_all_its_copies():
    expected = Job(Seeking).run(1, 0)
    others = set(psutil.Process().children())
    batches = iter(StatefulDataLoader(Partitioned(Seeking(), COUNT, seed=7), 2, num_workers=2))
    first = take(batches, 17)
    os.kill((set(psutil.Process().children()) - others).pop().pid, signal.SIGKILL)
    assert first + plain(batches) == expected


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"worker_method": "thread"}, {"multiprocessing_context": "spawn"}])
def test_threads_and_spawned_workers_give_the_same(options):
    def stream():
        return ShardedStream(range, [10] * 24, shuffle=True, buffer_size=3)

    def second_rank(**options):
        return plain(StatefulDataLoader(Partitioned(stream(), COUNT, rank=1, world_size=3), 2, **options))

    assert second_rank(num_workers=1, **options) == second_rank()


class SetUp(IterableDataset):
    def __iter__(self):
        return iter(self.share)


def set_up(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.share = range(worker, 24, info.num_workers)


def test_worker_init_fn_and_datapipes_shard_by_copy():
    assert by_number(Job(SetUp, worker_init_fn=set_up).ranks(3, 0)) == [[n, n + 12] for n in range(12)]
    piped = [Job(lambda: IterableWrapper(range(48)).shuffle().sharding_filter()).run(size, 0) for size in (1, 4)]
    assert piped[0] == piped[1]
    assert sorted(itertools.chain(*piped[0])) == list(range(48))


def test_without_a_loader_it_gives_its_ranks_samples_in_turn():
    dataset = Partitioned(Replayed(12), 4, rank=1, world_size=2)
    first = plain(dataset)
    assert [sample[0] for sample in first] == [1, 3, 5, 7, 9, 11]
    dataset.set_epoch(1)
    assert plain(dataset) != first


def test_peek_skip_and_after_batch_count_this_ranks_batches():
    def build():
        return StatefulDataLoader(Partitioned(Seeking(), COUNT, rank=1, world_size=2), 2)

    expected, loader = plain(build()), build()
    assert loader.peek().tolist() == expected[0]
    loader.skip(3)
    assert take(iter(loader), 6) == expected[3:9]
    other = build()
    other.load_state_dict(through_disk(loader.state_dict(after_batch=7)))
    assert (other.progress[:3], plain(other)) == ((0, 7, 14), expected[7:])


def test_the_resume_still_checks_itself_on_another_world_size():
    class Lossy(Seeking):
        def __iter__(self):
            first = get_worker_info().id
            return map(torch.tensor, itertools.count(first, 2))

        def load_state_dict(self, state):
            pass

    states = []
    for rank in range(2):
        loader = StatefulDataLoader(Partitioned(Lossy(), 2, rank=rank, world_size=2), 2, num_workers=1)
        batches = iter(loader)
        take(batches, 3)
        states.append(loader.state_dict())
    loader = StatefulDataLoader(Partitioned(Lossy(), 2), 2)
    loader.load_state_dict(merge_states(states))
    with pytest.warns(UserWarning, match="exact, but slow"):
        assert take(loader, 2) == [[12, 14], [13, 15]]


# What is refused:


def test_another_world_size_is_refused_with_those_that_would_work():
    with pytest.raises(ValueError, match=r"cannot run on 5 ranks.*\[1, 2, 3, 4, 6, 12\]"):
        Partitioned(Replayed(), COUNT, rank=0, world_size=5)


class ByRank(Replayed):
    rank, world_size = 1, 2


class Holder(Replayed):
    def __init__(self, inner):
        self.inner = inner


@pytest.mark.parametrize(
    "stream",
    [
        ByRank,
        lambda: Holder([ShardedStream(range, [1, 2], rank=0, world_size=2)]),
        lambda: nodes.SamplerWrapper(DistributedSampler(range(9), 2, 0)),
        lambda: nodes.PipelineDataset(nodes.IterableWrapper(range(9)), rank=1, world_size=2),
    ],
)
def test_a_stream_that_also_splits_by_rank_is_refused(stream):
    with pytest.raises(ValueError, match=r"reads only the share of rank \d of 2"):
        Partitioned(stream(), 2)


def test_so_is_one_that_is_opened_late_and_one_that_looks_its_rank_up_is_warned_of():
    class Late(IterableDataset):
        def __iter__(self):
            yield from ShardedStream(range, [1, 2], rank=0, world_size=2)

    class Asking(Replayed):
        def share(self):
            return torch.distributed.get_rank(), torch.distributed.get_world_size()

    with pytest.raises(ValueError, match="shared out again"):
        list(Partitioned(Late(), 2))
    with pytest.warns(UserWarning, match="looks up get_rank and get_world_size"):
        list(Partitioned(nodes.IterableWrapper(Asking(4), sharded=True), 2, rank=0, world_size=2))


def test_a_rank_that_only_seeds_is_no_share():
    def stream(rank):
        sources = {"a": nodes.IterableWrapper(range(20)), "b": nodes.IterableWrapper(range(20, 40))}
        return nodes.MultiNodeWeightedSampler(sources, {"a": 1, "b": 1}, rank=rank, world_size=2)

    assert list(Partitioned(stream(0), 2)) == list(Partitioned(stream(1), 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_shard_itself_says_so(workers):
    class Whole(IterableDataset):
        def __init__(self, draw):
            self.draw = draw

        def __iter__(self):
            return (self.draw(at) for at in range(3))

    with pytest.raises(ValueError, match="every copy would yield the same batches"):
        list(StatefulDataLoader(Partitioned(Whole(abs), 2, rank=0, world_size=2), num_workers=workers))
    with pytest.warns(UserWarning, match="may differ only in their random draws"):
        list(StatefulDataLoader(Partitioned(Whole(abs), 2), num_workers=workers, worker_init_fn=random.seed))
    with pytest.warns(UserWarning, match="may differ only in their random draws"):
        list(StatefulDataLoader(Partitioned(Whole(lambda at: random.random()), 2), num_workers=workers))


def test_it_must_be_the_dataset_itself():
    class Around(IterableDataset):
        def __iter__(self):
            yield from Partitioned(Replayed(), 2)

    for loader in StatefulDataLoader(Around()), DataLoader(Partitioned(Replayed(), 2), num_workers=1):
        with pytest.raises(TypeError, match="must itself be the dataset"):
            list(loader)
    with pytest.raises(TypeError, match="For indexed data"):
        Partitioned(range(9), 2)


@pytest.mark.parametrize(
    ("dataset", "batch_size", "message"),
    [
        (lambda: Partitioned(Seeking(), 6, seed=7), 2, "count of Partitioned was 12"),
        (lambda: Partitioned(Seeking(), COUNT), 2, "seed= was 7"),
        (lambda: Partitioned(Seeking(), COUNT, seed=7), 3, "cannot change its batch size"),
        (Seeking, 2, "count of Partitioned"),
    ],
)
def test_a_state_needs_the_same_count_seed_and_batch_size(dataset, batch_size, message):
    job = Job(Seeking)
    job.run(2, 0, 3)
    with pytest.raises(StateError, match=message):
        StatefulDataLoader(dataset(), batch_size).load_state_dict(job.state)


def test_one_ranks_state_is_refused_on_another_and_unlike_ranks_do_not_merge():
    def loader(rank, seed=0):
        return StatefulDataLoader(Partitioned(Seeking(), 4, seed=seed, rank=rank, world_size=2))

    with pytest.raises(StateError, match="from rank 0 of 2, and this is rank 1"):
        loader(1).load_state_dict(loader(0).state_dict())
    with pytest.raises(StateError, match="the seed is 0 on rank 0 and 1 on rank 1"):
        merge_states([loader(0).state_dict(), loader(1, seed=1).state_dict()])


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_under_torchrun_a_kill_on_two_ranks_and_a_resume_on_three_change_nothing():
    assert torchrun_partitioned.after((2, 1, 7), (3, 0, 0)) == Job(pipeline).run(1, 0)
