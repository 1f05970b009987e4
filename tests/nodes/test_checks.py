"""A pipeline's state is checked as it is loaded, and knows its rank."""

import itertools

import pytest

from stateful_dataloader import ShardedStream, StateError, StatefulDataLoader, nodes
from stateful_dataloader.sampler import StatefulDistributedSampler
from stateful_dataloader.streams import Partitioned
from tests.support import resumed


class Own(nodes.BaseNode):
    def __init__(self, source):
        self.source = source

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.source.reset(initial_state and initial_state["inner"])

    def next(self):
        return next(self.source)

    def get_state(self):
        return {"inner": self.source.state_dict()}


def mixed(names="ab", shards=(5, 6), shuffled=True):
    sources = {name: nodes.IterableWrapper(ShardedStream(range, shards)) for name in names}
    mixer = nodes.MultiNodeRoundRobinSampler(sources)
    return nodes.Batcher(Own(nodes.Prefetcher(nodes.Shuffler(mixer, 2, 0) if shuffled else mixer, 1)), 2)


def state_of(loader, count=1):
    list(itertools.islice(loader, count))
    return loader.state_dict()


@pytest.mark.parametrize(
    "wrap", [nodes.Loader, StatefulDataLoader, lambda root: StatefulDataLoader(Partitioned(root, 1))]
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": "ac"}, "of a mixture of"),
        ({"shards": (6, 5)}, "from a stream with"),
        ({"shuffled": False}, "another pipeline"),
    ],
)
def test_another_pipeline_refuses_it_at_the_load_and_stays_as_it_was(wrap, change, message):
    loader = wrap(mixed(**change))
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(state_of(wrap(mixed())))
    assert str(list(loader)) == str(list(wrap(mixed(**change))))


@pytest.mark.parametrize(("rank", "world_size"), [(1, 2), (0, 1), (0, 3)])
@pytest.mark.parametrize("wrap", [lambda node: node, Own, lambda node: nodes.Mixture({"a": node}, {"a": 1})])
def test_another_ranks_state_is_refused(wrap, rank, world_size):
    def build(rank, world_size):
        return nodes.Loader(wrap(nodes.SamplerWrapper(ShardedStream(range, [4] * 6, rank=rank, world_size=world_size))))

    state = state_of(build(0, 2))
    assert next(iter(resumed(build(0, 2), state))) == 1
    with pytest.raises(StateError, match=f"from rank 0 of 2, and this pipeline is rank {rank} of {world_size}"):
        build(rank, world_size).load_state_dict(state)


def test_unless_position_alone_decides():
    def in_turn(node):
        return nodes.MultiNodeRoundRobinSampler([node])

    def build(rank, wrap=lambda node: node):
        sampler = StatefulDistributedSampler(range(8), 2, rank, shuffle=False)
        return nodes.Loader(nodes.Batcher(wrap(nodes.SamplerWrapper(sampler)), 2))

    assert list(resumed(build(1), state_of(build(0)))) == [[5, 7]]
    assert list(resumed(build(1, in_turn), state_of(build(0, in_turn)))) == [[5, 7]]
    with pytest.raises(StateError, match="from rank 0 of 2"):
        build(1, nodes.Shuffler).load_state_dict(state_of(build(0, nodes.Shuffler)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "taken"),
    [({"worker_method": "thread"}, 1), ({"worker_method": "thread"}, 9), ({"multiprocessing_context": "spawn"}, 1)],
)
def test_a_pipeline_that_has_run_here_can_still_be_copied_to_workers(options, taken):
    root = nodes.Prefetcher(nodes.Mapper(nodes.IterableWrapper(ShardedStream(range, [3, 3])), abs), 2)
    dataset = nodes.PipelineDataset(root)
    list(itertools.islice(StatefulDataLoader(dataset, 2), taken))
    assert len(list(StatefulDataLoader(dataset, 2, num_workers=1, **options))) == 3


def test_torchdatas_newer_arguments():
    shuffled = [nodes.Shuffler(nodes.IterableWrapper(range(9)), 4, 0, store_buffer=each) for each in (True, False)]
    loader = nodes.Loader(shuffled[1])
    assert list(resumed(loader, state_of(loader, 3))) == list(shuffled[0])[3:]
    assert list(nodes.MapStyleWrapper("abc", [2, 0, 1], num_workers=2)) == ["c", "a", "b"]
    tagged = nodes.MultiNodeWeightedSampler({"a": nodes.IterableWrapper([7])}, {"a": 1}, tag_output=True)
    assert list(tagged) == [{"dataset_key": "a", "data": 7}]
