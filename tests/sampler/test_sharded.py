"""Any sampler shared among ranks, and batches of similar lengths."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from stateful_dataloader import ResumeWarning, StateError, StatefulDataLoader, nodes, sampler
from stateful_dataloader.distributed import merge_states
from stateful_dataloader.sampler import ShardedSampler, TokenBudgetSampler
from tests.partitions import by_number
from tests.shards import flat, run_ranks
from tests.support import global_states, resumed, seed_all

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:.*another order each time")

SIZE = 23


class Private:
    def __init__(self):
        self.draw = np.random.default_rng(3)

    def __iter__(self):
        return iter(self.draw.permutation(SIZE).tolist())


class Counting:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(SIZE), SIZE))


class Ragged:
    """A batch sampler that has no length, varies its number of batches, and refills one list for all of them."""

    def __iter__(self):
        batch = []
        for index in random.sample(range(SIZE), SIZE):
            batch.append(index)
            if random.random() < 0.4:
                yield batch
                batch.clear()
        yield from [batch] * bool(batch)


class Noisy(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index, random.random()


SAMPLERS = {
    "weighted": lambda: data.WeightedRandomSampler(range(1, SIZE + 1), 31),
    "generator": lambda: data.RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(1)),
    "ours": lambda: sampler.RandomSampler(range(SIZE)),
    "permutation": lambda: sampler.PermutationSampler(SIZE),
    "sequential": lambda: data.SequentialSampler(range(SIZE)),
    "private": Private,
    "counting": Counting,
}
BATCH_SAMPLERS = {
    "batches": lambda: data.BatchSampler(data.RandomSampler(range(SIZE)), 2, False),
    "ragged": Ragged,
    "budget": lambda: TokenBudgetSampler([1 + index % 4 for index in range(SIZE)], 6),
}


def builder(name, pad=False, **options):
    def build(rank, world_size):
        seed_all(random.SystemRandom().randrange(99))
        shared = ShardedSampler((SAMPLERS | BATCH_SAMPLERS)[name](), world_size, rank, pad=pad)
        order = {"sampler": shared, "batch_size": 2} if name in SAMPLERS else {"batch_sampler": shared}
        return StatefulDataLoader(Noisy(), collate_fn=list, seed=0, **order, **options)

    return build


restarts = st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=4), min_size=1, max_size=3)


@pytest.mark.slow
@given(st.sampled_from([*SAMPLERS, *BATCH_SAMPLERS]), restarts, st.integers(0, 1), st.sampled_from([0, 0, 0, 1]))
def test_each_sample_comes_once_with_its_augmentation_through_changes_of_world_size(name, restarts, epoch, workers):
    whole = builder(name)(0, 1)
    expected = [flat(whole) for _ in range(3)]
    state = run_ranks(builder(name), 2)[1] if epoch else None
    seen = []
    for batches in [*restarts, [99, 99, 99]]:
        samples, state = run_ranks(builder(name, num_workers=workers), len(batches), state, batches)
        seen += flat(samples)
        if resumed(builder(name)(0, 1), state).epoch > epoch:
            break
    assert sorted(seen) == sorted(expected[epoch])
    assert sorted(flat(run_ranks(builder(name), 4, state)[0])) == sorted(expected[epoch + 1])


@pytest.mark.parametrize("name", [*SAMPLERS, *BATCH_SAMPLERS])
def test_ranks_deal_one_order_that_changes_by_epoch_and_leaves_the_programs_generators_alone(name):
    def epochs(rank, world_size, pad=False):
        seed_all(rank)
        shared = ShardedSampler((SAMPLERS | BATCH_SAMPLERS)[name](), world_size, rank, pad=pad)
        before = global_states()
        orders = [shared.set_epoch(epoch) or list(shared) for epoch in range(2)]
        assert global_states() == before
        return orders

    first, second = epochs(0, 1)
    assert (first == second) == (name == "sequential")
    assert by_number([epochs(rank, 4)[1] for rank in range(4)]) == second
    assert by_number([epochs(rank, 4, pad=True)[0] for rank in range(4)]) == (first + first)[: -(-len(first) // 4) * 4]


def test_the_first_epoch_is_the_samplers_own_and_later_ones_differ_without_set_epoch():
    shared = ShardedSampler(SAMPLERS["generator"]())
    orders = [list(shared), list(shared)]
    assert orders[0] == list(SAMPLERS["generator"]()) != orders[1]
    loader = StatefulDataLoader(range(SIZE), None, sampler=ShardedSampler(SAMPLERS["generator"]()))
    assert [list(loader), list(loader)] == orders


def test_draws_that_others_make_from_the_samplers_generator_do_not_part_the_ranks():
    def second_epoch(rank):
        shared = ShardedSampler(SAMPLERS["generator"](), 2, rank, pad=False)
        list(shared)
        torch.rand(1 + rank, generator=shared.sampler.generator)
        return list(shared)

    assert sorted(second_epoch(0) + second_epoch(1)) == list(range(SIZE))


def test_weights_hold_over_all_ranks_and_must_be_the_same_at_a_resume():
    def build(rank, weights=(1, 9)):
        return StatefulDataLoader(
            "ab", None, sampler=ShardedSampler(data.WeightedRandomSampler(weights, 2000), 2, rank)
        )

    assert Counter([*build(0), *build(1)])["a"] == pytest.approx(200, abs=50)
    loaders = [build(0), build(1, (5, 5))]
    for loader in loaders:
        next(iter(loader))
    with pytest.raises(StateError, match="another order"):
        list(resumed(build(0, (5, 5)), loaders[0].state_dict()))
    with pytest.raises(StateError, match="fingerprint of the order"):
        merge_states([loader.state_dict() for loader in loaders])


def test_one_ranks_state_serves_the_others_unless_it_may_have_run_out_first():
    def after(batches, pad):
        loader = builder("weighted", pad)(1, 2)
        iterator = iter(loader)
        list(itertools.islice(iterator, batches))
        return loader.state_dict()

    assert list(resumed(builder("weighted")(0, 2), after(3, False))) == list(builder("weighted")(0, 2))[3:]
    assert list(resumed(builder("weighted", True)(0, 2), after(8, True))) == []
    with pytest.raises(StateError, match="from rank 1 of 2"):
        builder("weighted")(0, 2).load_state_dict(after(8, False))


def test_progress_and_skip_count_a_batch_samplers_batches_and_samples():
    expected, loader = list(builder("ragged")(0, 2)), builder("ragged", num_workers=1)(0, 2)
    loader.skip(2)
    assert next(iter(loader)) == expected[2]
    assert loader.progress[1:4] == (3, len(flat(expected[:3])), len(expected))


def test_it_resumes_in_a_pipeline_on_the_same_world_size_only():
    def build(world_size=2):
        return nodes.Loader(nodes.SamplerWrapper(ShardedSampler(SAMPLERS["weighted"](), world_size, 0)))

    loader = build()
    list(loader)
    items = iter(loader)
    next(items)
    other = resumed(build(), loader.state_dict())
    assert [list(other), list(other)] == [list(items), list(loader)]
    with pytest.raises(StateError, match="from 2 ranks, and there are 3"):
        ShardedSampler(range(9), 3, 0).load_state_dict(ShardedSampler(range(9), 2, 0).state_dict())


def test_what_it_cannot_answer_for_is_said():
    class Adapting(Private):
        level = 0

        def state_dict(self):
            return {"level": self.level}

        def load_state_dict(self, state):
            self.level = state["level"]

    with pytest.warns(UserWarning, match="another order each time"):
        list(ShardedSampler(Counting()))
    shared = ShardedSampler(Adapting())
    list(shared)
    shared.sampler.level = 1
    with pytest.warns(ResumeWarning, match="does not save it"):
        list(shared)
    with pytest.raises(ValueError, match="sharing that out again"):
        ShardedSampler(data.BatchSampler(data.DistributedSampler(range(9), 2, 0), 2, False), 2, 0)
    with pytest.raises(TypeError, match="each time that it is iterated"):
        ShardedSampler(iter(range(9)))
    with pytest.raises(ValueError, match="rank must be from 0"):
        ShardedSampler(range(9), 2, 2)


@given(st.lists(st.integers(0, 60), max_size=60), st.integers(60, 400), st.booleans())
def test_token_budget_batches_cover_all_samples_within_the_budget_with_little_padding(lengths, budget, shuffle):
    batches = TokenBudgetSampler(lengths, budget, shuffle=shuffle)
    for epoch in range(2):
        batches.set_epoch(epoch)
        assert (sorted(flat(batches)), len(list(batches))) == (list(range(len(lengths))), len(batches))
        for batch in batches:
            sizes = [lengths[index] for index in batch]
            assert len(sizes) * max(sizes) <= budget
            assert sum(sizes) > 0.9 * len(sizes) * max(sizes) or not any(sizes)


def test_token_budget_batches_are_full_and_change_and_all_ranks_take_as_many_steps():
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 20_000).astype(int).clip(1, 1024)
    batches = TokenBudgetSampler(lengths, 4096)
    first = set(map(frozenset, batches))
    assert lengths.sum() > 0.85 * 4096 * len(first)
    batches.set_epoch(1)
    assert len(first & set(map(frozenset, batches))) < len(first) / 10
    assert len({len(list(ShardedSampler(batches, 7, rank))) for rank in range(7)}) == 1
    with pytest.raises(ValueError, match="1 samples are longer than max_tokens=8, such as index 1 with 9"):
        TokenBudgetSampler([8, 9], 8)


class Fragile(Noisy):
    def __getitem__(self, index):
        return index + 0 // (index != 3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "order",
    [
        lambda: {"batch_size": 4, "shuffle": True},
        lambda: {"batch_size": None, "shuffle": True},
        lambda: {"batch_sampler": BATCH_SAMPLERS["budget"]()},
        lambda: {"batch_sampler": ShardedSampler(Ragged(), 2, 1)},
    ],
)
def test_last_indices_are_those_of_the_batch_just_delivered(order, workers):
    loader = StatefulDataLoader(Fragile(), num_workers=workers, on_error="skip", **order())
    assert loader.last_indices is None
    for step, batch in enumerate(loader):
        if step == 1:
            loader.peek()
        assert loader.last_indices == torch.as_tensor(batch).tolist()
    assert resumed(loader, loader.state_dict()).last_indices is None


@pytest.mark.parametrize("change", [{"max_tokens": 12}, {"seed": 1}, {"shuffle": False}, {"lengths": [2] * SIZE}])
def test_a_token_budget_changes_between_epochs_and_not_inside_one(change):
    def build(**changes):
        batches = TokenBudgetSampler(**{"lengths": [1] * SIZE, "max_tokens": 4} | changes)
        return StatefulDataLoader(range(SIZE), batch_sampler=batches, collate_fn=list)

    loader = build()
    batches = iter(loader)
    next(batches)
    with pytest.raises(StateError, match="Finish that epoch as it was"):
        list(resumed(build(**change), loader.state_dict()))
    list(batches)
    assert list(resumed(build(**change), loader.state_dict())) == list(build(**change))
