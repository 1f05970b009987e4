import copy
import itertools
import json

import pytest
from torch.utils.data import DistributedSampler

from stateful_dataloader import ShardedStream, StateError, StatefulDataLoader
from stateful_dataloader.distributed import DistributedState, data_parallel_rank, gather_state, in_step, merge_states
from tests import data
from tests.shards import flat, run_ranks, seek, shards_of
from tests.support import body, resumed, seed_all, through_disk


def sampled(rank, world_size, length=48, sampler_seed=0, **options):
    sampler = DistributedSampler(range(length), world_size, rank, seed=sampler_seed)
    return StatefulDataLoader(range(length), 2, sampler=sampler, collate_fn=list, **options)


def streamed(rank, world_size, sizes=(4, 20, 2, 22), **options):
    stream = ShardedStream(seek, shards_of(sizes), rank=rank, world_size=world_size)
    return StatefulDataLoader(stream, 2, collate_fn=list, **options)


def state_of(loader, batches=1, epoch=None):
    if epoch is not None:
        loader.set_epoch(epoch)
    list(itertools.islice(loader, batches))
    return loader.state_dict()


@pytest.mark.parametrize("build", [sampled, streamed])
def test_merging_is_pure_and_takes_any_order(build):
    states = [state_of(build(rank, 3), rank + 1) for rank in range(3)]
    originals, merged = copy.deepcopy(states), merge_states(states)
    assert all(merge_states(order) == merged for order in itertools.permutations(states))
    assert merge_states([merged]) == merged == json.loads(json.dumps(merged))
    assert states == originals


def resharded_on_one_rank(build):
    _, state = run_ranks(build, 4, batches=[1] * 4)
    return [state_of(build(0, 2)), state_of(resumed(build(1, 2), state))]


def other_shuffle():
    loader = sampled(1, 2)
    loader.sampler.set_epoch(4)
    return [state_of(sampled(0, 2)), state_of(loader)]


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (lambda: [], "no states"),
        (lambda: [state_of(sampled(rank, 4)) for rank in (0, 2)], r"there are 2: the ranks \[1, 3\] are missing"),
        (lambda: [state_of(sampled(rank, 2)) for rank in (0, 1, 1)], r"more than one state for the ranks \[1\] of 2"),
        (lambda: [state_of(sampled(0, 2)), state_of(sampled(1, 3))], r"different world sizes, \[2, 3\]"),
        (lambda: [state_of(sampled(rank, 2), epoch=rank) for rank in (0, 1)], "epoch is 0 on rank 0 and 1 on rank 1"),
        (lambda: [state_of(sampled(0, 2)), state_of(sampled(1, 2, 50))], "length is 48 on rank 0 and 50 on rank 1"),
        (lambda: [state_of(sampled(rank, 2, 48, rank)) for rank in (0, 1)], "seed of the order is 0 on rank 0 and 1"),
        (lambda: [state_of(sampled(0, 2)), state_of(streamed(1, 2))], "kind of dataset"),
        (lambda: [state_of(streamed(rank, 2, (4, 5 + rank))) for rank in (0, 1)], "checksum of the shards"),
        (lambda: [merge_states([state_of(sampled(0, 1))])] * 2, "merged already"),
        (lambda: [state_of(sampled(0, 2)), {"step": 3}], r"states\[1\] cannot be merged: not a loader's state"),
        (lambda: resharded_on_one_rank(sampled), "last resharding of the samples"),
        (lambda: resharded_on_one_rank(streamed), "last resharding of the shards"),
        (other_shuffle, "epoch from set_epoch"),
    ],
)
def test_states_that_do_not_belong_together_are_refused(states, message):
    with pytest.raises(StateError, match=message):
        merge_states(states())


def test_a_single_state_is_no_list():
    with pytest.raises(TypeError, match="a list with one state for each rank"):
        merge_states(state_of(sampled(0, 1)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("build", [sampled, streamed])
@pytest.mark.filterwarnings("ignore:ShardedStream has fewer shards")
def test_a_rank_that_has_finished_waits_in_the_epoch_of_the_others(build, world_size, options):
    def threaded(*ranks):
        return build(*ranks, worker_method="thread", **options)

    head, state = run_ranks(threaded, 2, batches=[None, 6])
    loaders = [resumed(threaded(rank, world_size), state) for rank in range(world_size)]
    assert {loader.epoch for loader in loaders} == {0}
    assert sorted(flat(head) + flat(flat(loaders))) == list(range(48))
    assert {loader.epoch for loader in loaders} == {1}
    assert sorted(flat(flat(loaders))) == list(range(48))


def with_rank(owner, rank):
    owner.rank, owner.world_size = rank, 2
    return owner


@pytest.mark.parametrize(
    "build",
    [
        lambda rank: StatefulDataLoader(with_rank(data.Rewinding(5 + 9 * rank), rank), 2),
        lambda rank: StatefulDataLoader(with_rank(data.Stream(5 + 9 * rank), rank), 2, num_workers=2),
        lambda rank: StatefulDataLoader(range(20), 2, sampler=with_rank(data.DeferredSampler(5 + 9 * rank), rank)),
    ],
)
def test_ranks_with_data_of_their_own_get_their_own_states_back(build):
    def rest(loader):
        return [batch.tolist() for _ in range(loader.epoch, 2) for batch in loader]

    seed_all(0)
    loaders = [build(rank) for rank in (0, 1)]
    merged = through_disk(merge_states([state_of(loader, 5) for loader in loaders]))
    for rank, loader in enumerate(loaders):
        restored = resumed(build(rank), merged)
        assert restored.epoch == 0
        assert rest(restored) == rest(resumed(build(rank), loader.state_dict()))


def test_a_map_style_position_needs_nothing_for_each_rank():
    def size(world_size):
        def build(*ranks):
            return sampled(*ranks, 999, seed=1, num_workers=2, worker_method="thread")

        _, state = run_ranks(build, world_size, batches=[3] * world_size)
        assert len(body(state)["ranks"]) == 1
        return len(json.dumps(state))

    assert size(32) == pytest.approx(size(2), abs=16)  # Some numbers have more digits, such as a batch's indices.


def test_everything_works_without_a_process_group():
    loader = streamed(0, 1)
    head = list(itertools.islice(in_step(loader), 3))
    assert data_parallel_rank() == (0, 1)
    assert gather_state(loader) == merge_states([loader.state_dict()])
    restored = streamed(0, 1)
    DistributedState(restored).load_state_dict(through_disk(DistributedState(loader).state_dict()))
    assert flat(head + list(restored)) == list(range(48))
    with pytest.raises(StateError, match="not a DistributedState's state"):
        DistributedState(restored).load_state_dict(loader.state_dict())
    with pytest.raises(TypeError, match=r"expected a stateful_dataloader\.StatefulDataLoader"):
        DistributedState([])
    with pytest.raises(TypeError, match="group must be"):
        gather_state(loader, group="dp")
