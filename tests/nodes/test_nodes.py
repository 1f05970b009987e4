"""The contract of a node, the small nodes, and bad arguments."""

import inspect
import pickle
from collections import Counter as Tally

import numpy as np
import pytest
import torch

from stateful_dataloader import StateError, nodes
from stateful_dataloader.nodes import StopCriteria
from tests.nodes.parts import Counter, cut, fails_on_three, numbers, outcomes, resumed, same, take


def test_names_arguments_and_defaults_are_torchdatas():
    theirs = pytest.importorskip("torchdata.nodes")

    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert set(theirs.__all__) <= set(nodes.__all__)
    for name in set(theirs.__all__) - {"T", "Stateful", "StopCriteria"}:
        assert positional(getattr(nodes, name)) == positional(getattr(theirs, name)), name
    assert all(getattr(StopCriteria, k) == v for k, v in vars(theirs.StopCriteria).items() if k.isupper())


def test_a_node_derived_from_torchdatas_class_can_be_a_source():
    theirs = pytest.importorskip("torchdata.nodes")
    head, state = cut(nodes.Prefetcher(theirs.IterableWrapper(range(9)), 3), 4)
    assert head + list(resumed(nodes.Prefetcher(theirs.IterableWrapper(range(9)), 3), state)) == list(range(9))


def test_a_node_resets_itself_on_first_use_and_its_state_loads_any_number_of_times():
    node = nodes.Shuffler(nodes.Mapper(Counter(9), lambda item: [item]), 4, seed=1)
    next(node)
    state = node.state_dict()
    rest = [item.pop() for item in node]
    for _ in range(2):
        node.reset(state)
        assert [item.pop() for item in node] == rest


def test_a_reset_that_skips_the_base_class_is_named():
    class Forgetful(Counter):
        def reset(self, initial_state=None):
            pass

    with pytest.raises(NotImplementedError, match=r"Forgetful.reset\(\) must call super"):
        next(Forgetful(3))


def test_a_subclass_can_add_to_the_state_of_one_of_our_nodes():
    class Numbering(nodes.Header):
        def reset(self, initial_state=None):
            super().reset(initial_state)
            self.count = initial_state["count"] if initial_state else 0

        def next(self):
            item = super().next()
            self.count += 1
            return self.count, item

        def get_state(self):
            return super().get_state() | {"count": self.count}

    _, state = cut(nodes.Prefetcher(Numbering(numbers(9), 4), 2), 2)
    assert list(resumed(nodes.Prefetcher(Numbering(numbers(9), 4), 2), state)) == [(3, 2), (4, 3)]


def test_none_is_an_ordinary_item():
    def pipeline():
        node = nodes.ParallelMapper(nodes.IterableWrapper([None] * 7), same, 2, method="process")
        return nodes.Prefetcher(nodes.Unbatcher(nodes.Batcher(nodes.Shuffler(node, 3), 2, drop_last=False)), 2)

    _, state = cut(pipeline(), 3)
    loader = nodes.Loader(pipeline())
    loader.load_state_dict(state)
    assert list(loader) == [None] * 4


def test_filter_header_and_cycler():
    assert list(nodes.Filter(numbers(7), lambda item: item % 3 == 0)) == [0, 3, 6]
    assert [list(nodes.Header(numbers(3), n)) for n in (0, 2, 5)] == [[], [0, 1], [0, 1, 2]]
    assert list(nodes.Cycler(numbers(2), max_cycles=3)) == [0, 1] * 3
    assert take(nodes.Cycler(numbers(2)), 101) == [0, 1] * 50 + [0]
    assert list(nodes.Cycler(numbers(0))) == []


def test_collator_and_compose():
    assert [batch.tolist() for batch in nodes.Collator(numbers(5), 2)] == [[0, 1], [2, 3]]
    assert list(nodes.Collator(numbers(5), 2, drop_last=False, collate_fn=sum)) == [1, 5, 4]
    assert list(nodes.Mapper(numbers(2), pickle.loads(pickle.dumps(nodes.Compose([float, str]))))) == ["0.0", "1.0"]


@pytest.mark.parametrize(
    ("criteria", "expected"),
    [
        (StopCriteria.ALL_DATASETS_EXHAUSTED, "axbycd"),
        (StopCriteria.FIRST_DATASET_EXHAUSTED, "axbyc"),
        (StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED, "axbycxdy"),
        (StopCriteria.CYCLE_FOREVER, "axbycxdyaxby"),
    ],
)
def test_round_robin(criteria, expected):
    mixture = nodes.MultiNodeRoundRobinSampler([nodes.IterableWrapper(text) for text in ("abcd", "xy")], criteria)
    assert "".join(take(mixture, 12)) == expected


def test_round_robin_tags_its_output():
    mixture = nodes.MultiNodeRoundRobinSampler({"one": numbers(1), "two": numbers(1)}, tag_output=True)
    assert take(mixture, 2) == [{"dataset_key": "one", "data": 0}, {"dataset_key": "two", "data": 0}]


def test_a_mixture_follows_its_weights_and_refuses_to_cycle_a_spent_generator():
    def mixture(first):
        sources = {"a": nodes.IterableWrapper(first), "b": nodes.IterableWrapper("b")}
        return nodes.MultiNodeWeightedSampler(sources, {"a": 3, "b": 1}, StopCriteria.CYCLE_FOREVER)

    assert 1400 < Tally(take(mixture("a" * 50), 2000))["a"] < 1600
    with pytest.raises(ValueError, match="'a' again, but it has no items"):
        take(mixture(iter("aaa")), 100)


def test_a_shuffle_differs_by_seed_and_pass_and_is_uniform():
    loader = nodes.Loader(nodes.Shuffler(numbers(3), seed=0))
    orders = Tally(tuple(loader) for _ in range(1200))
    assert len(orders) == 6
    assert all(150 < count < 250 for count in orders.values())
    by_seed = [list(nodes.Shuffler(numbers(30), seed=seed)) for seed in (1, 1, 2)]
    assert by_seed[0] == by_seed[1] != by_seed[2]


def test_packer_by_example():
    def rows(**options):
        source = nodes.IterableWrapper([[1, 2], np.array([3, 4, 5], np.uint16), torch.tensor([6])])
        return [[values.tolist() for values in row.values()] for row in nodes.Packer(source, 4, **options)]

    assert rows() == [[[1, 2, 3, 4], [1, 1, 2, 2], [0, 1, 0, 1]], [[5, 6, 0, 0], [1, 2, 0, 0], [0, 0, 0, 0]]]
    assert [row[0] for row in rows(split=False, pad_id=-1)] == [[1, 2, -1, -1], [3, 4, 5, 6]]
    assert [row[0] for row in rows(eos_id=9, drop_last=True)] == [[1, 2, 9, 3], [4, 5, 9, 6]]


@pytest.mark.parametrize("item", ["text", [0.5], [[1], [2]], {"input_ids": [1]}, None])
def test_packer_refuses_what_is_not_tokens(item):
    with pytest.raises(TypeError, match="flat sequences of integer tokens"):
        next(nodes.Packer(nodes.IterableWrapper([item]), 4))


def test_an_item_over_the_token_budget_is_refused_or_alone():
    def batches(**options):
        return outcomes(nodes.DynamicBatcher(nodes.IterableWrapper([1, 9, 2]), nodes.TokenBudget(4, int, **options)))

    assert batches() == [ValueError, [1, 2]]
    assert batches(oversized="alone") == [[1], [9], [2]]


def test_a_strategy_of_ones_own():
    class SameLetter:
        def clear(self):
            self.letter = None

        def admit(self, word):
            self.letter = self.letter or word[0]
            return word[0] == self.letter

    def pipeline():
        return nodes.DynamicBatcher(nodes.IterableWrapper(["ant", "ape", "bee", "bat", "cow"]), SameLetter())

    head, state = cut(pipeline(), 1)
    assert head + list(resumed(pipeline(), state)) == [["ant", "ape"], ["bee", "bat"], ["cow"]]


def test_an_error_costs_one_item_and_not_its_batch_also_across_a_resume():
    def pipeline():
        return nodes.Batcher(nodes.Mapper(numbers(7), fails_on_three), 2)

    loader = nodes.Loader(pipeline())
    iterator = iter(loader)
    assert outcomes(iterator, 2) == [[0, 1], KeyError]
    assert list(resumed(pipeline(), loader.state_dict())) == list(iterator) == [[2, 4], [5, 6]]


@pytest.mark.parametrize(
    "wrap", [nodes.Mapper, nodes.Filter, lambda source, function: nodes.ParallelMapper(source, function, 2)]
)
def test_a_functions_stop_iteration_does_not_end_the_pass_in_silence(wrap):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(wrap(numbers(3), lambda item: next(iter(()))))


def test_only_a_checkpoint_fails_on_items_that_cannot_be_pickled():
    loader = nodes.Loader(nodes.Prefetcher(nodes.Shuffler(nodes.IterableWrapper([lambda: 0] * 9), 4), 2))
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(StateError, match="Shuffler's buffer cannot be pickled"):
        loader.state_dict()
    assert len(list(iterator)) == 8


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nodes.Batcher([1, 2], 2), TypeError, "wrap an iterable in IterableWrapper"),
        (lambda: nodes.Loader(range(3)), TypeError, "root must be a node"),
        (lambda: nodes.IterableWrapper(3), TypeError, "needs an iterable"),
        (lambda: next(nodes.Unbatcher(numbers(3))), TypeError, "needs batches"),
        (lambda: nodes.Batcher(numbers(3), 0), ValueError, "batch_size must be an integer from 1"),
        (lambda: nodes.Shuffler(numbers(3), 2.5), ValueError, "buffer_size"),
        (lambda: nodes.Header(numbers(3), -1), ValueError, "n must"),
        (lambda: nodes.Cycler(numbers(3), 0), ValueError, "max_cycles"),
        (lambda: nodes.Prefetcher(numbers(3), 0), ValueError, "prefetch_factor"),
        (lambda: nodes.Prefetcher(numbers(3), 1, -1), ValueError, "snapshot_frequency"),
        (lambda: nodes.ParallelMapper(numbers(3), same, 1, method="fibre"), ValueError, "method"),
        (lambda: nodes.ParallelMapper(numbers(3), same, 1, prebatch=0), ValueError, "prebatch"),
        (lambda: nodes.MultiNodeRoundRobinSampler([]), ValueError, "at least one source"),
        (lambda: nodes.MultiNodeRoundRobinSampler([numbers(1)], "SOON"), ValueError, "stop_criteria"),
        (lambda: nodes.MultiNodeWeightedSampler({"a": numbers(1)}, {"b": 1.0}), ValueError, "keys"),
        (lambda: nodes.MultiNodeWeightedSampler({"a": numbers(1)}, {"a": 0.0}), ValueError, "above 0"),
        (lambda: nodes.MultiNodeWeightedSampler({"a": numbers(1)}, {"a": float("nan")}), ValueError, "finite"),
        (lambda: nodes.PipelineDataset(numbers(1), rank=2, world_size=2), ValueError, "rank must be"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
