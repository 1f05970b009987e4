import random

import pytest
import torch
from torch.utils import data

from stateful_dataloader import StateError, nodes
from stateful_dataloader.streams import JsonLines, ShardedStream
from tests.nodes.parts import Restarting, Rewinding, cut, outcomes, resumed, take
from tests.support import global_states


class Shuffling:
    def __iter__(self):
        yield from random.sample(range(20), 20)


def test_torchs_random_sampler_has_its_own_first_epoch_and_resumes_whatever_the_model_draws():
    sampler = data.RandomSampler(range(20))
    torch.manual_seed(3)
    expected = list(sampler)
    torch.manual_seed(3)
    loader = nodes.Loader(nodes.SamplerWrapper(sampler))
    head = take(iterator := iter(loader), 5)
    again = resumed(nodes.SamplerWrapper(sampler), loader.state_dict())
    assert head + list(iterator) == expected
    second = list(loader)
    torch.rand(7)
    assert [list(again), list(again)] == [expected[5:], second]
    assert second != expected
    assert sampler.generator is None


def test_an_iterable_that_shuffles_as_it_starts_is_replayed_under_the_same_generators():
    loader = nodes.Loader(nodes.IterableWrapper(Shuffling()))
    take(iterator := iter(loader), 5)
    state, before = loader.state_dict(), global_states()
    assert list(resumed(nodes.IterableWrapper(Shuffling()), state)) == list(iterator)
    assert global_states() == before


def test_a_replay_of_other_data_is_refused():
    _, state = cut(nodes.IterableWrapper([1, 2, 3, 4]), 3)
    with pytest.raises(StateError, match="3 items of list gave other data than the first time"):
        iter(resumed(nodes.IterableWrapper([2, 1, 3, 4]), state))
    with pytest.raises(StateError, match="ended after 2"):
        iter(resumed(nodes.IterableWrapper([1, 2], verify=False), state))
    assert list(resumed(nodes.IterableWrapper([2, 1, 3, 4], verify=False), state)) == [4]


@pytest.mark.parametrize("kind", [Restarting, Rewinding])
@pytest.mark.parametrize("read", [0, 2, 3, 4, 5])
@pytest.mark.parametrize("begins_next", [False, True])
def test_a_loaded_position_does_not_leak_into_the_next_pass(kind, read, begins_next):
    node, again = nodes.IterableWrapper(kind(4)), nodes.IterableWrapper(kind(4))
    take(node, read)
    if begins_next:
        node.reset()
    again.reset(node.state_dict())
    assert again.state_dict() == node.state_dict()
    node.reset()
    again.reset()
    assert list(again) == list(node)


def test_epochs_reach_the_sampler_even_inside_torchs_batch_sampler():
    sampler = data.DistributedSampler(range(8), 1, 0)
    loader = nodes.Loader(nodes.SamplerWrapper(data.BatchSampler(sampler, 2, False), 3, lambda epoch: 2 * epoch))
    epochs = []
    for _ in range(3):
        iter(loader)  # A pass that nothing is asked of does not count.
        list(loader)
        epochs.append(sampler.epoch)
    assert epochs == [3, 6, 12]


def test_a_generators_error_is_tried_again_after_a_resume():
    def items(fails):
        yield 0
        if fails:
            raise OSError("the network is down")
        yield 1

    for wrap in (lambda node: node, lambda node: nodes.Prefetcher(node, 4)):
        loader = nodes.Loader(wrap(nodes.IterableWrapper(items(True))))
        assert outcomes(iter(loader), 2) == [0, OSError]
        assert list(resumed(wrap(nodes.IterableWrapper(items(False))), loader.state_dict())) == [1]


def test_an_iterator_that_goes_on_after_an_error_resumes_past_it():
    loader = nodes.Loader(nodes.IterableWrapper(map(int, "1x23")))
    assert outcomes(iter(loader), 3) == [1, ValueError, 2]
    assert list(resumed(nodes.IterableWrapper(map(int, "1x23")), loader.state_dict())) == [3]


@pytest.mark.parametrize("count", [0, 4, 12, 15])
def test_a_sharded_stream_resumes_through_cycles(tmp_path, count):
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text("".join(f"{3 * shard + line}\n" for line in range(3)))

    def pipeline():
        stream = ShardedStream(JsonLines, sorted(tmp_path.iterdir()), shuffle=True, buffer_size=2)
        return nodes.Prefetcher(nodes.Cycler(nodes.SamplerWrapper(stream), 3), 2)

    whole = list(pipeline())
    head, state = cut(pipeline(), count)
    assert head + list(resumed(pipeline(), state)) == whole
    assert whole[:12] != whole[12:24]


def test_a_sharded_stream_behind_a_prefetcher_leaves_the_trainers_generators_alone():
    def read(shard):
        yield torch.initial_seed()

    torch.manual_seed(5)
    assert list(nodes.Prefetcher(nodes.IterableWrapper(ShardedStream(read, range(3))), 2)) == [5, 5, 5]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_hugging_face_stream_resumes_and_its_next_pass_is_whole(shuffle):
    datasets = pytest.importorskip("datasets")

    def pipeline():
        stream = datasets.Dataset.from_dict({"n": list(range(12))}).to_iterable_dataset(num_shards=3)
        return nodes.Prefetcher(nodes.SamplerWrapper(stream.shuffle(seed=1, buffer_size=4) if shuffle else stream), 2)

    loader = nodes.Loader(pipeline())
    first, second = list(loader), list(loader)
    for count in (0, 5, 12, 13):
        again = resumed(pipeline(), cut(pipeline(), count)[1])
        assert [list(again), list(again)] == [first[count:], second]
