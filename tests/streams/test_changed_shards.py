"""Shards that were appended, moved or changed between a checkpoint and its resume."""

import itertools
import random

import pytest
from torch.utils.data import IterableDataset

from stateful_dataloader import ResumeWarning, ShardedStream, StateError, StatefulDataLoader, nodes
from stateful_dataloader.distributed import merge_states
from tests.partitions import Job
from tests.shards import flat, run_ranks
from tests.support import resumed

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:ShardedStream has fewer")


def read(path):
    first = 10 * int(path.rpartition("-")[2])
    return range(first, first + 10)


def stream(shards=8, root="/data", **options):
    return ShardedStream(read, [f"{root}/en/part-{shard}" for shard in range(shards)], shuffle=True, **options)


def loader(dataset, **options):
    return StatefulDataLoader(dataset, 3, collate_fn=list, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"snapshot_every_n_steps": None}, {"resume": "replay"}])
@pytest.mark.parametrize(("workers", "taken"), [(0, 0), (0, 7), (2, 1), (2, 9)])
def test_appended_shards_join_in_the_next_epoch_through_any_number_of_restarts(workers, taken, options, caplog):
    unbroken = loader(stream(), num_workers=workers, **options)
    batches = iter(unbroken)
    list(itertools.islice(batches, taken))
    grown = resumed(loader(stream(11, "s3://bucket"), num_workers=workers, **options), unbroken.state_dict())
    assert ["another root" in line and "grown from 8 to 11" in line for line in caplog.messages] == [True]
    some = list(itertools.islice(grown, 4))
    again = resumed(loader(stream(12), num_workers=workers, **options), grown.state_dict())
    assert some + list(again) == list(batches)
    assert sorted(flat(again)) == list(range(120))


def test_also_on_another_world_size_and_inside_partitioned():
    def build(shards):
        return lambda rank, size: loader(stream(shards, buffer_size=4, rank=rank, world_size=size))

    before, state = run_ranks(build(8), 2, batches=[5, 0])
    after, state = run_ranks(build(11), 3, state)
    assert sorted(flat(before + after)) == list(range(80))
    assert sorted(flat(run_ranks(build(11), 3, state)[0])) == list(range(110))

    job = Job(lambda: stream(12))
    batches = job.run(2, 0, 2)
    job.stream = lambda: stream(24, "/moved")
    assert batches + job.run(3, 0) == Job(lambda: stream(12)).run(1, 0)
    assert len(job.run(4, 0)) == 120


def test_not_while_ranks_are_on_either_side_of_an_epochs_start():
    loaders = [loader(stream(rank=rank, world_size=2)) for rank in range(2)]
    next(iter(loaders[0]))
    with pytest.raises(StateError, match="some ranks had begun its epoch and others had not"):
        loader(stream(9)).load_state_dict(merge_states([each.state_dict() for each in loaders]))


def test_in_a_pipeline_they_join_in_its_next_pass_and_several_readers_are_warned():
    def pipeline(shards, **ranks):
        return nodes.Loader(nodes.SamplerWrapper(stream(shards, **ranks)))

    unbroken = pipeline(8)
    items = iter(unbroken)
    next(items)
    grown = resumed(pipeline(9), unbroken.state_dict())
    assert (list(grown), sorted(grown)) == (list(items), list(range(90)))

    shared = pipeline(8, rank=0, world_size=2)
    next(iter(shared))
    with pytest.warns(ResumeWarning, match="appended to a shuffled ShardedStream"):
        iter(resumed(pipeline(9, rank=0, world_size=2), shared.state_dict()))


@pytest.mark.parametrize("names", ["021", "01", "013", "3012"])
@pytest.mark.parametrize("wrap", [loader, lambda each: nodes.Loader(nodes.IterableWrapper(each))])
def test_any_other_change_is_refused_at_the_load(names, wrap):
    saved = wrap(ShardedStream(read, [f"/old/part-{name}" for name in "012"]))
    next(iter(saved))
    with pytest.raises(StateError, match=r"Build the \w+ as it was"):
        wrap(ShardedStream(read, [f"/new/part-{name}" for name in names])).load_state_dict(saved.state_dict())


@pytest.mark.parametrize("changed", [[0, 2, 3, 4, 5], [0, 9, 1, 2, 3], [0, 2, 1, 3, 4], [0, 7, 2, 3]])
def test_a_reader_without_state_is_checked_on_all_that_it_had_given(changed):
    saved = StatefulDataLoader(ShardedStream(lambda _: iter(range(6)), [0]), 3)
    next(iter(saved))
    with (
        pytest.warns(ResumeWarning, match="own check"),
        pytest.raises(StateError, match="replaying 3 samples of the shard 0 gave other data"),
    ):
        list(resumed(StatefulDataLoader(ShardedStream(lambda _: iter(changed), [0]), 3), saved.state_dict()))


def test_but_not_on_what_it_drew_from_the_workers_generators():
    def build():
        return loader(ShardedStream(lambda _: (row and row + random.random() for row in range(9)), [0]), num_workers=1)

    unbroken = build()
    batches = iter(unbroken)
    next(batches)
    assert list(resumed(build(), unbroken.state_dict())) == list(batches)


def test_a_rank_with_nothing_left_merges_after_a_new_batch_size():
    def build(size):
        def of_rank(rank, world_size):
            return StatefulDataLoader(
                ShardedStream(range, [40], rank=rank, world_size=world_size), size, collate_fn=list
            )

        return of_rank

    state, seen = None, []
    for size, batches in (2, [1]), (2, [1, 1]), (4, [0, 0]), (4, [99, 99]):
        samples, state = run_ranks(build(size), len(batches), state, batches)
        seen += flat(samples)
    assert seen == list(range(40))


def test_a_moved_root_is_logged_inside_a_dataset_of_the_users_too(caplog):
    class Around(IterableDataset):
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return iter(self.inner)

    saved = loader(Around(stream()))
    batches = iter(saved)
    next(batches)
    assert list(resumed(loader(Around(stream(root="/moved"))), saved.state_dict())) == list(batches)
    assert ["another root" in line for line in caplog.messages] == [True]
