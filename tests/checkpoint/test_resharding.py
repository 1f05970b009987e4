"""Resuming with other numbers of workers and ranks, and other batch sizes. Ranks are simulated one after another."""

import itertools
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from stateful_dataloader import ResumeWarning, ShardedStream, StateError, StatefulDataLoader
from stateful_dataloader.sampler import StatefulDistributedSampler
from tests import data
from tests.recipes import ORDERS, STREAMS, Recipe
from tests.shards import augment, flat, generate, run_ranks, scramble, seek, seek_and_augment, shards_of
from tests.support import body, cut, epochs, indices, plain, resumed, seed_all, take, through_disk

pytestmark = pytest.mark.filterwarnings("ignore:ShardedStream has fewer shards")

FEWER = settings(max_examples=settings().max_examples // 3)  # fewer examples, for costly tests
WORKERS = st.sampled_from([0, 1, 2, 3])


def rows(samples):
    return [tuple(sample.tolist()) for sample in samples]


@pytest.mark.slow
@FEWER
@given(
    dataset=st.sampled_from([data.Counting, *STREAMS]),
    legs=st.lists(st.tuples(WORKERS, st.integers(1, 3)), min_size=2, max_size=3),
    last_workers=WORKERS,
    interval=st.sampled_from(["auto", 2, None]),
    persistent=st.booleans(),
)
def test_saved_workers_finish_their_epoch_on_any_number(dataset, legs, last_workers, interval, persistent):
    options = {"batch_size": 2, "drop_last": False, "snapshot_every_n_steps": interval}
    recipe = Recipe(dataset, 23, True, "sequential", options | {"persistent_workers": persistent})
    seed_all(0)
    with recipe.build(num_workers=legs[0][0]) as loader:
        expected = plain(loader)
    found, state = [], {}
    for start, (workers, batches) in enumerate([*legs, (last_workers, None)]):
        seed_all(start)
        with resumed(recipe.build(num_workers=workers), state) as loader:
            found += take(loader, batches)
            state = through_disk(loader.state_dict())
    assert found == expected
    with resumed(recipe.build(num_workers=legs[0][0]), state) as loader:
        assert sorted(indices(plain(loader))) == list(range(23))


class WhoLoads(data.Numbers):
    def __getitem__(self, index):
        return self.sample(index, data.get_worker_info().num_workers)


class WhoStreams(data.Stream):
    def __iter__(self):
        return (self.sample(item, data.get_worker_info().num_workers) for item in data.share(self.length))


@pytest.mark.parametrize(("dataset", "counts"), [(WhoLoads, [{3}, {3}]), (WhoStreams, [{2}, {3}])])
def test_new_workers_start_at_once_without_state_and_otherwise_with_the_next_epoch(dataset, counts):
    _, state = cut(StatefulDataLoader(dataset(20), 2, num_workers=2), 3)
    passes = epochs(resumed(StatefulDataLoader(dataset(20), 2, num_workers=3), state), 2)
    assert [{sample[1] for sample in flat(batches)} for batches in passes] == counts


@pytest.mark.slow
@given(
    order=st.sampled_from([name for name in ORDERS if "batches" not in name and "buckets" not in name]),
    legs=st.lists(st.tuples(st.sampled_from([0, 0, 2]), st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=3),
    seed=st.sampled_from([None, 4]),
)
def test_samples_keep_their_order_under_any_batch_size_and_workers(order, legs, seed):
    recipe = Recipe(data.Numbers, 31, seed is not None, order, {"seed": seed, "drop_last": False})
    seed_all(0)
    expected = flat(plain(recipe.build(num_workers=0, batch_size=1)))
    found, state = [], {}
    for start, (workers, size, batches) in enumerate([*legs, (0, 4, None)]):
        seed_all(start)
        with resumed(recipe.build(start, num_workers=workers, batch_size=size), state) as loader:
            found += flat(take(loader, batches)) if loader.epoch == 0 else []
            state = through_disk(loader.state_dict())
    assert found == expected


def test_only_a_sharded_stream_may_change_its_batch_size():
    _, state = cut(StatefulDataLoader(data.Rewinding(20), 2), 3)
    with pytest.raises(StateError, match="it was 2 when the state was saved, and is 3 now"):
        StatefulDataLoader(data.Rewinding(20), 3).load_state_dict(state)


@st.composite
def jobs(draw, workers, most_batches):
    """Draw the runs that share one epoch: each has a world size, workers, a batch size and batches per rank."""
    runs = []
    for _ in range(draw(st.integers(1, 3))):
        world_size, batches = draw(st.integers(1, 4)), st.integers(0, most_batches)
        in_step = batches.map(lambda count, world_size=world_size: [count] * world_size)
        cuts = draw(in_step | st.lists(batches, min_size=world_size, max_size=world_size))
        runs.append((world_size, draw(workers), draw(st.integers(1, 4)), cuts))
    return [*runs, (draw(st.integers(1, 4)), draw(workers), draw(st.integers(1, 4)), None)]


def run_job(job, build):
    """Run a job. Return the first epoch's samples, each rank's samples in the last run, and the final state."""
    found, state = [], None
    for world_size, workers, size, cuts in job:
        ranks, state = run_ranks(lambda *ranks: build(*ranks, workers, size), world_size, state, cuts)  # noqa: B023
        found += flat(ranks)
        if resumed(build(0, world_size, workers, size), state).epoch:
            return found, ranks, state
    raise AssertionError("the epoch never ended")


def check_sampled_job(job, length, kind, shuffle, seed, in_order=True):
    def build(rank, world_size, workers, size):
        dataset = data.Numbers(length, noisy=True)
        sampler = kind(dataset, world_size, rank, shuffle, seed=3)
        options = {"num_workers": workers, "seed": seed, "in_order": in_order or not workers}
        return StatefulDataLoader(dataset, size, sampler=sampler, collate_fn=rows, **options)

    found, _, state = run_job(job, build)
    assert {index for index, _ in found} == set(range(length))
    assert len(found) - length <= sum(world_size - 1 for world_size, *_ in job)
    if seed is not None:
        assert set(found) == set(flat(build(0, 1, 0, 1)))
    following, _ = run_ranks(lambda *ranks: build(*ranks, 0, 2), 2, state)
    assert [[index for index, _ in rank] for rank in following] == [
        list(DistributedSampler(range(length), 2, rank, shuffle, seed=3)) for rank in (0, 1)
    ]


SAMPLED = {
    "length": st.integers(1, 60),
    "kind": st.sampled_from([DistributedSampler, StatefulDistributedSampler]),
    "shuffle": st.booleans(),
    "seed": st.sampled_from([None, 7]),
}


@pytest.mark.slow
@example(job=[(2, 0, 1, [3, 0]), (2, 0, 1, None)], length=2, kind=DistributedSampler, shuffle=False, seed=None)
@example(job=[(2, 0, 1, [1, 2]), (1, 0, 1, None)], length=1, kind=DistributedSampler, shuffle=False, seed=None)
@given(job=jobs(st.just(0), 4), **SAMPLED)
def test_a_sampler_gives_every_sample_once_on_any_world_sizes(job, length, kind, shuffle, seed):
    check_sampled_job(job, length, kind, shuffle, seed)


@pytest.mark.slow
@settings(FEWER, max_examples=FEWER.max_examples // 2)
@given(job=jobs(WORKERS, 3), in_order=st.booleans(), **SAMPLED)
def test_a_sampler_gives_every_sample_once_on_any_workers_too(job, length, kind, shuffle, seed, in_order):
    check_sampled_job(job, length, kind, shuffle, seed, in_order)


def sampled(rank, world_size, dataset=None, drop_last=False, **options):
    dataset = dataset or data.Numbers(120, noisy=True)
    sampler = DistributedSampler(dataset, world_size, rank, drop_last=drop_last)
    return StatefulDataLoader(dataset, 3, sampler=sampler, collate_fn=rows, **options)


@pytest.mark.parametrize(
    ("world_size", "drop_last", "lost", "repeated"), [(2, False, 0, 0), (5, False, 0, 4), (5, True, 1, 0)]
)
def test_the_only_repeats_are_padding_and_ranks_stay_even(world_size, drop_last, lost, repeated):
    head, state = run_ranks(lambda *ranks: sampled(*ranks, drop_last=drop_last), 4, batches=[2] * 4)
    tail, _ = run_ranks(lambda *ranks: sampled(*ranks, drop_last=drop_last), world_size, state)
    counts = Counter(index for index, _ in flat(head + tail))
    assert (120 - len(counts), counts.total() - len(counts)) == (lost, repeated)
    assert len(set(map(len, tail))) == 1


def test_the_samplers_epoch_survives_a_new_world_size():
    def in_epoch_three(rank, world_size):
        loader = sampled(rank, world_size)
        loader.sampler.set_epoch(3)
        return loader

    _, state = run_ranks(in_epoch_three, 4, batches=[2] * 4)
    tail, _ = run_ranks(sampled, 1, state)
    assert [index for index, _ in tail[0]] == list(in_epoch_three(0, 1).sampler)[24:]


@pytest.mark.parametrize("world_size", [2, 3])
def test_one_ranks_state_serves_all_with_other_augmentations(world_size):
    seed_all(0)
    head, _ = run_ranks(sampled, 2, batches=[4, 4])
    loader = sampled(0, 2, num_workers=1)
    list(itertools.islice(loader, 4))
    state = loader.state_dict()
    tails = [
        (seed_all(rank), resumed(sampled(rank, world_size, num_workers=1), state))[1] for rank in range(world_size)
    ]
    rest = flat(flat(tails))
    assert sorted(index for index, _ in flat(head) + rest) == list(range(120))
    later = flat(flat(tails))
    assert len({noise for _, noise in rest + later}) >= len(rest + later) - 1  # Two draws may be equal by chance.


def test_a_datasets_own_state_stays_with_its_rank():
    def build(rank, world_size):
        return sampled(rank, world_size, data.Counting(120))

    whole, _ = run_ranks(build, 2)
    head, state = run_ranks(build, 2, batches=[2, 2])
    assert [a + b for a, b in zip(head, run_ranks(build, 2, state)[0], strict=True)] == whole
    with pytest.warns(ResumeWarning, match="dropped on 3"):
        tail, _ = run_ranks(build, 3, state)
    assert sorted(sample[0] for sample in flat(head + tail)) == list(range(120))
    loader = build(0, 2)
    next(iter(loader))
    with pytest.raises(StateError, match="from rank 0 of 2, and this is rank 1 of 2"):
        build(1, 2).load_state_dict(loader.state_dict())


def test_a_waiting_skip_is_warned_of():
    loader = sampled(0, 2)
    loader.skip(3)
    with pytest.warns(ResumeWarning, match="skip"):
        sampled(0, 3).load_state_dict(loader.state_dict())


STREAMED = {
    "sizes": st.lists(st.integers(0, 25), min_size=1, max_size=12),
    "buffer_size": st.sampled_from([0, 3, 10]),
    "persistent": st.booleans(),
    "seed": st.sampled_from([None, 7]),
}


def check_streamed_job(job, sizes, read, buffer_size, persistent, **options):
    def build(rank, world_size, workers, size):
        ranks = {"rank": rank, "world_size": world_size}
        stream = ShardedStream(read, shards_of(sizes), shuffle=True, buffer_size=buffer_size, **ranks)
        keep = {"persistent_workers": persistent and workers > 0}
        return StatefulDataLoader(stream, size, num_workers=workers, collate_fn=list, **keep, **options)

    found, _, state = run_job(job, build)
    assert sorted(found) == list(range(sum(sizes)))
    if resumed(build(0, 2, 0, 2), state).epoch == 0:  # New ranks cannot tell that none of the others has a batch left.
        rest, state = run_ranks(lambda *ranks: build(*ranks, 0, 2), 2, state)
        assert rest == [[], []]
    following, _ = run_ranks(lambda *ranks: build(*ranks, 0, 2), 2, state)
    assert sorted(flat(following)) == list(range(sum(sizes)))


@pytest.mark.slow
@settings(max_examples=settings().max_examples * 2)
@given(
    job=jobs(WORKERS, 6),
    read=st.sampled_from([generate, seek]),
    interval=st.sampled_from(["auto", 4, 100, None]),
    in_order=st.booleans(),
    **STREAMED,
)
def test_a_stream_gives_every_sample_once_on_any_world_sizes(
    job, sizes, read, buffer_size, persistent, seed, interval, in_order
):
    options = {"worker_method": "thread", "snapshot_every_n_steps": interval, "in_order": in_order}
    check_streamed_job(job, sizes, read, buffer_size, persistent, seed=seed, **options)


@pytest.mark.slow
@settings(FEWER, max_examples=FEWER.max_examples // 2)
@given(job=jobs(WORKERS, 5), interval=st.sampled_from(["auto", 4, None]), **STREAMED)
def test_a_stream_that_shuffles_within_shards_gives_every_sample_once_in_processes(
    job, sizes, buffer_size, persistent, seed, interval
):
    check_streamed_job(job, sizes, scramble, buffer_size, persistent, seed=seed, snapshot_every_n_steps=interval)


def streamed(rank, world_size, read=seek, sizes=(10,) * 24, buffer_size=0, batch_size=2, **options):
    stream = ShardedStream(read, shards_of(sizes), buffer_size=buffer_size, rank=rank, world_size=world_size)
    return StatefulDataLoader(stream, batch_size, collate_fn=list, **options)


@pytest.mark.parametrize("interval", ["auto", 100, None])
def test_the_shards_that_are_left_are_dealt_evenly(interval):
    def build(*ranks):
        return streamed(*ranks, num_workers=2, worker_method="thread", snapshot_every_n_steps=interval)

    _, state = run_ranks(build, 2, batches=[14, 14])
    tail, _ = run_ranks(build, 5, state)
    assert [len({sample // 10 for sample in rank}) for rank in tail] == [4] * 5


def test_buffered_samples_are_dealt_evenly():
    _, state = run_ranks(lambda *ranks: streamed(*ranks, sizes=[32], buffer_size=50), 1, batches=[1])
    tail, _ = run_ranks(lambda *ranks: streamed(*ranks, sizes=[32], buffer_size=50), 3, state)
    assert list(map(len, tail)) == [10] * 3


def test_a_large_buffer_whose_snapshots_lag_is_dealt_again():
    def build(*ranks):
        def read(shard):
            return (f"{item:2000}" for item in shard)

        return streamed(*ranks, read, [150] * 4, buffer_size=100, num_workers=1, worker_method="thread")

    head, state = run_ranks(build, 2, batches=[7, 40])
    assert all(rank["state"]["workers"][0]["steps_to_replay"] for rank in body(state)["ranks"])
    middle, state = run_ranks(build, 3, state, batches=[0, 5, 9])
    tail, _ = run_ranks(build, 2, state)
    assert sorted(map(int, flat(head + middle + tail))) == list(range(600))


def test_a_dropped_last_batch_stays_dropped():
    def build(*ranks):
        return streamed(*ranks, sizes=[3, 8], drop_last=True)

    head, state = run_ranks(build, 2, batches=[2, 2])
    assert (head, run_ranks(build, 1, state)[0]) == ([[0, 1], [3, 4, 5, 6]], [[7, 8, 9, 10]])


@pytest.mark.parametrize("options", [{"seed": 1}, {"seed": 1, "num_workers": 1}, {"num_workers": 1}])
def test_a_stream_does_not_draw_its_augmentations_again(options):
    def build(*ranks):
        loader = streamed(*ranks, augment, [9] * 6, **options)
        loader.collate_fn = lambda samples: [(drawn, data.noise()) for _, drawn in samples]
        return loader

    seed_all(0)
    head, state = run_ranks(build, 2, batches=[3, 3])
    tail, _ = run_ranks(build, 3, state)
    assert len({number for pair in flat(head + tail) for number in pair}) == 2 * 54


@pytest.mark.slow
@FEWER
@given(
    job=jobs(st.just(0), 6),
    read=st.sampled_from([augment, seek_and_augment]),
    interval=st.sampled_from(["auto", None]),
    buffer_size=st.sampled_from([0, 5]),
)
def test_under_a_seed_a_streams_augmentations_are_those_of_an_unbroken_run(job, read, interval, buffer_size):
    def build(rank, world_size, workers, size):
        options = {"seed": 2, "snapshot_every_n_steps": interval}
        return streamed(rank, world_size, read, [9, 4, 12, 7, 8], buffer_size, size, **options)

    assert sorted(run_job(job, build)[0]) == sorted(flat(build(0, 1, 0, 1)))


def test_replay_cannot_follow_a_new_deal():
    _, state = run_ranks(streamed, 2, batches=[2, 2])
    with pytest.raises(StateError, match="another world size or batch size needs it"):
        streamed(0, 3, resume="replay").load_state_dict(state)
    _, state = run_ranks(streamed, 3, state, batches=[1] * 3)
    with pytest.raises(StateError, match="dealt out again since"):
        streamed(0, 3, resume="replay").load_state_dict(state)


class Doubled(ShardedStream):
    def __iter__(self):
        return (2 * item for item in super().__iter__())


def test_a_stream_with_its_own_iteration_needs_the_same_world_size():
    def build(rank, world_size):
        stream = Doubled(generate, shards_of([5] * 4), rank=rank, world_size=world_size)
        return StatefulDataLoader(stream, 2, collate_fn=list)

    head, state = run_ranks(build, 2, batches=[1, 3])
    assert sorted(flat(head + run_ranks(build, 2, state)[0])) == list(range(0, 40, 2))
    with pytest.raises(StateError, match=r"world size of 2, and this one is 3.*needs the same world size"):
        build(0, 3).load_state_dict(state)
