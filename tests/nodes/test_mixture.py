"""Shares that hold, sources that change at a resume, and small corpora."""

import itertools
import logging
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stateful_dataloader import ResumeWarning, ShardedStream, StateError, StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.sampler import PermutationSampler
from stateful_dataloader.streams import Partitioned
from tests.partitions import Job
from tests.support import through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")


def read(shard):
    name, first, size = shard
    return (f"{name}{number}" for number in range(first, first + size))


def corpus(name, sizes=(500, 500), **options):
    firsts = itertools.accumulate(sizes, initial=0)
    return ShardedStream(read, [(name, first, size) for first, size in zip(firsts, sizes, strict=False)], **options)


def mixture(weights, names=None, **options):
    return nodes.Mixture({name: corpus(name) for name in names or weights}, weights, **options)


def first(items, count):
    return list(itertools.islice(items, count))


def of(name, items):
    return [int(item[1:]) for item in items if item[0] == name]


def test_shares_of_tokens_are_within_a_thousandth_of_their_weights_after_a_million():
    draw = random.Random(0)
    means = {"web": 5.5, "code": 6.5, "chat": 3.0}
    sources = {
        name: [range(min(2048, int(draw.lognormvariate(mean, 1)))) for _ in range(500)] for name, mean in means.items()
    }
    weights = {"web": 0.6, "code": 0.3, "chat": 0.1}
    tokens = Counter()
    for item in nodes.Mixture(sources, weights, size_fn=len, tag_output=True):
        tokens[item["dataset_key"]] += len(item["data"])
        if tokens.total() > 1_000_000:
            assert all(abs(tokens[name] / tokens.total() - weights[name]) < 0.001 for name in weights)
        if tokens.total() > 1_100_000:
            break


def test_shares_of_items_hold_to_one_item_and_stages_change_at_their_totals():
    items = first(mixture([(0, {"a": 3, "b": 1}), (400, {"b": 1, "c": 1}), (600, {"a": 1})], "abc"), 700)
    counts = [Counter(item[0] for item in part) for part in (items[:400], items[400:600], items[600:])]
    assert counts == [{"a": 300, "b": 100}, {"b": 100, "c": 100}, {"a": 100}]
    assert of("a", items) == list(range(400))


def test_a_stages_total_counts_over_all_copies():
    items = Job(lambda: mixture({0: {"a": 1}, 120: {"b": 1}}, "ab"), batch_size=None).run(3, 0, 50)
    assert [item[0] for item in items] == ["a"] * 120 + ["b"] * 30


@pytest.mark.parametrize(
    ("criteria", "expected"),
    [
        ("ALL_DATASETS_EXHAUSTED", "axbycz!"),
        ("FIRST_DATASET_EXHAUSTED", "axbycz"),
        ("CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED", "axbycza!b"),
    ],
)
def test_it_can_end(criteria, expected):
    loader = nodes.Loader(nodes.Mixture({"1": "abc", "2": "xyz!"}, {"1": 1, "2": 1}, stop_criteria=criteria))
    assert "".join(loader) == expected


# Resuming:


def with_nodes(root):
    return nodes.Loader(root)


def prefetched(root):
    return nodes.Loader(nodes.Prefetcher(nodes.ParallelMapper(root, str, 2, in_order=False, prebatch=4), 3))


def seldom_saved(root):
    return nodes.Loader(nodes.Prefetcher(root, 3, snapshot_frequency=8))


def in_worker(root):
    return StatefulDataLoader(root, batch_size=None, num_workers=1)


def replayed(root):
    return StatefulDataLoader(nodes.Prefetcher(root, 2), batch_size=None, num_workers=1, snapshot_every_n_steps=8)


def run(wrap, root, state, count):
    with wrap(root) as loader:
        loader.load_state_dict(state)
        items = iter(loader)
        return first(items, count), through_disk(loader.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("size_fn", [None, len])
@pytest.mark.parametrize("wrap", [with_nodes, prefetched, seldom_saved, in_worker, replayed])
def test_sources_are_added_dropped_reweighted_and_paused_and_each_goes_on_from_its_place(wrap, size_fn):
    plans = [{"a": 1, "b": 1}, {"c": 1, "b": 2, "a": 1}, {"a": 1, "b": 0, "c": 3}, {"c": 1, "a": 1}, {"b": 1, "a": 4}]
    if wrap in (seldom_saved, replayed):
        plans.insert(4, {"c": 0, "a": 1})
    state, items = {}, []
    for weights in plans:
        part, state = run(wrap, mixture(weights, size_fn=size_fn), state, 43)
        sizes = {name: sum((size_fn or bool)(item) for item in part if item[0] == name) for name in "abc"}
        for name, size in sizes.items():
            assert size / sum(sizes.values()) == pytest.approx(weights.get(name, 0) / sum(weights.values()), abs=0.03)
        items += part
    for name in "abc":
        assert of(name, items) == list(range(len(of(name, items))))


@pytest.mark.slow
@given(
    st.lists(st.integers(0, 30), max_size=4), st.sampled_from([None, len]), st.sampled_from([with_nodes, prefetched])
)
def test_with_no_change_but_the_order_of_the_sources_a_resume_is_exact(counts, size_fn, wrap):
    def build(names):
        sources = {"a": corpus("a", (3, 4), shuffle=True), "b": nodes.Shuffler(nodes.IterableWrapper("pqrst"), 2, 0)}
        stages = [(0, {"a": 1, "b": 2}), (25, {"a": 3, "b": 1})]
        return nodes.Mixture({name: sources[name] for name in names}, stages, size_fn=size_fn)

    state, items = {}, []
    for count, names in zip(counts, itertools.cycle(["ba", "ab"])):
        part, state = run(wrap, build(names), state, count)
        items += part
    assert items == first(build("ab"), sum(counts))


@pytest.mark.parametrize("wrap", [seldom_saved, replayed])
def test_a_source_that_a_replay_needs_cannot_be_dropped_and_the_load_says_what_to_do(wrap):
    _, state = run(wrap, mixture({"a": 1, "b": 1}), {}, 13)
    with pytest.raises(StateError, match=r"\['b'\] cannot be dropped.*with weight 0"):
        wrap(mixture({"a": 1})).load_state_dict(state)


@pytest.mark.parametrize("wrap", [with_nodes, in_worker])
def test_one_log_line_says_what_has_changed(wrap, caplog):
    _, state = run(wrap, mixture({"a": 1, "b": 1}), {}, 5)
    with caplog.at_level(logging.INFO, "stateful_dataloader"):
        run(wrap, mixture({"a": 2, "b": 2}), state, 5)
        assert not caplog.messages
        run(wrap, mixture({"a": 3, "c": 1}), state, 5)
    assert caplog.messages == [
        "The data has changed since the state was saved, in the Mixture: 'c' is added, 'b' is dropped, "
        "the weights were (a 50%, b 50%) and are (a 75%, c 25%)."
    ]


def test_steering_gives_the_same_global_batches_on_any_world_size_and_leaves_other_shuffles_alone():
    def stream(names):
        sources = {name: nodes.SamplerWrapper(torch.utils.data.RandomSampler(range(120))) for name in names}
        named = {name: nodes.Mapper(source, f"{name}{{}}".format) for name, source in sources.items()}
        return lambda: nodes.Mixture(named, dict.fromkeys(names, 1))

    def steered(world_size):
        job = Job(lambda: stream("b")(), batch_size=None)
        items = job.run(2, 0, 2)  # Most copies have not begun.
        job.stream = lambda: stream("ab")()
        return items + job.run(world_size, 0, 180 // world_size)

    assert steered(3) == steered(4)
    assert len(set(of("b", steered(3)))) == len(of("b", steered(3)))


# Counts:


@pytest.mark.slow
@pytest.mark.parametrize("interval", ["auto", 5, None])
def test_counts_are_exact_and_summed_over_ranks(interval):
    def stream():
        inner = nodes.Mixture({"b": corpus("b", (8,)), "c": corpus("c")}, {"b": 1, "c": 1})
        return nodes.Prefetcher(nodes.Mixture({"a": corpus("a", (10,) * 4), "more": inner}, {"a": 1, "more": 1}), 3)

    job = Job(stream, count=4, batch_size=None, snapshot_every_n_steps=interval)
    items = job.run(2, 1, 31) + job.run(4, 0, 32)
    counts = nodes.mixture_counts(job.state)
    assert [counts[name].items for name in ("a", "more/b", "more/c")] == [len(of(name, items)) for name in "abc"]
    assert counts["a"][1:] == (0, 2.0)


def test_counts_of_a_pipelines_own_states_and_of_a_finished_epoch():
    def build(rank):
        sources = {"a": corpus("a", (4, 4), rank=rank, world_size=2)}
        return nodes.Mixture(sources, {"a": 1}, size_fn=len)

    states = [run(with_nodes, build(rank), {}, count)[1] for rank, count in enumerate([5, 3])]
    assert nodes.mixture_counts(states) == {"a": (8, 16, 0.5)}
    with pytest.raises(StateError, match="comes twice"):
        nodes.mixture_counts(2 * states)
    loader = in_worker(mixture({"a": 1}, stop_criteria="ALL_DATASETS_EXHAUSTED"))
    with pytest.raises(StateError, match="no counts"):
        nodes.mixture_counts(loader.state_dict())
    list(loader)
    assert nodes.mixture_counts(loader.state_dict()) == {"a": (1000, 0, 1.0)}


# Small corpora:


def dealt(source, readers, count):
    """Count how often each document comes when every rank takes `count` of them."""
    ranks = [nodes.Mixture({"a": source(rank=rank, world_size=readers)}, {"a": 1}) for rank in range(readers)]
    return Counter(item for rank in ranks for item in first(rank, count))


@pytest.mark.parametrize("shuffle", [False, True])
def test_no_rank_stays_with_the_short_shard(shuffle):
    def source(**ranks):
        return corpus("a", (100, 100, 100, 10), shuffle=shuffle, **ranks)

    assert max(dealt(source, 4, 155).values()) <= 3
    assert Counter(dealt(source, 4, 310).values()) == {4: 310}


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "readers"), [((24,), 4), ((12, 12, 24), 12), ((9, 9, 9), 18)])
def test_rows_are_dealt_where_shards_are_too_few(sizes, readers):
    def shuffled(shard):
        return random.sample(list(read(shard)), shard[2])

    def source(**ranks):
        return ShardedStream(shuffled, [(f"{at}-", 0, size) for at, size in enumerate(sizes)], shuffle=True, **ranks)

    assert Counter(dealt(source, readers, sum(sizes)).values()) == {readers: sum(sizes)}
    if readers <= 16:
        assert Counter(dealt(source, readers, sum(sizes) // readers).values()) == {1: sum(sizes)}


@pytest.mark.slow
@pytest.mark.parametrize("source", [lambda: corpus("a", (5,)), lambda: range(5), lambda: PermutationSampler(5)])
def test_a_corpus_may_have_fewer_documents_than_there_are_copies(source):
    counts = Counter(Job(lambda: nodes.Mixture({"a": source()}, {"a": 1}), batch_size=None).run(2, 0, 300))
    assert len(counts) == 5
    assert max(counts.values()) <= 1.3 * min(counts.values())


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("before", [2, 4])
def test_appended_shards_join_in_the_next_cycle_and_move_no_old_one(before, shuffle):
    def stream(shards):
        return lambda: nodes.Mixture({"a": corpus("a", (12,) * shards, shuffle=shuffle)}, {"a": 1})

    job = Job(stream(before), count=4, batch_size=None)
    cycle = 3 * before
    early = job.ranks(4, 0, [2, 2, 2, cycle + 2])  # One copy is a cycle ahead.
    job.stream = stream(8)
    assert sorted(
        of("a", itertools.chain(*job.ranks(4, 0, [cycle - 2] * 3 + [0]), *early[:3], early[3][:cycle]))
    ) == list(range(12 * before))
    later = Counter(of("a", itertools.chain(early[3][cycle:], *job.ranks(4, 0, [24, 24, 24, cycle - 2]))))
    assert set(later.values()) == {1}
    assert set(range(12 * before)) < later.keys()


# Bad input:


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({"a": 1}, ValueError, "must name every source"),
        ({"a": 1, "b": 1, "c": 1}, ValueError, "and nothing else"),
        ({"a": 0, "b": 0}, ValueError, "not all 0"),
        ({"a": -1, "b": float("nan")}, ValueError, "finite numbers from 0"),
        ([(5, {"a": 1, "b": 1})], ValueError, "rise from 0"),
        ([(0, {"a": 1}), (0, {"b": 1})], ValueError, "rise from 0"),
        ([1, 2], TypeError, "a dict by source, or a list of stages"),
    ],
)
def test_bad_weights(weights, error, message):
    with pytest.raises(error, match=message):
        mixture(weights, "ab")


@pytest.mark.parametrize("source", [[], ["", ""], iter("x")])
def test_a_source_with_nothing_to_give_is_named(source):
    with pytest.raises(ValueError, match="'b' has nothing to give"):
        first(nodes.Mixture({"a": "abc", "b": source}, {"a": 1, "b": 1}, size_fn=len), 20)


def test_it_says_so_at_once_and_only_once_and_is_tried_again_at_a_resume():
    def build(rare):
        return nodes.Loader(nodes.Mixture({"a": "abcdefg", "b": rare}, {"a": 99, "b": 1}))

    loader, mended = build([]), build([])
    items = iter(loader)
    with pytest.raises(ValueError, match="'b' has nothing to give"):
        next(items)
    assert first(items, 200)[:3] == list("abc")
    mended.root.sources["b"].iterable.append("z")
    mended.load_state_dict(loader.state_dict())
    assert first(mended, 200).count("z") == 2


@pytest.mark.filterwarnings("error")
def test_the_readers_of_one_shard_see_one_seed():
    stream = ShardedStream(lambda size: random.Random(get_worker_info().seed).sample(range(size), size), [40])
    mixed = nodes.Mixture({"a": stream}, {"a": 1}, stop_criteria="ALL_DATASETS_EXHAUSTED")
    assert sorted(row for batch in Job(lambda: mixed, count=2).run(1, 0) for row in batch) == list(range(40))


def test_rows_that_come_in_another_order_for_each_reader_are_warned_of():
    stream = ShardedStream(lambda size: random.Random().sample(range(size), size), [9999])
    with pytest.warns(ResumeWarning, match="may be repeated and lost"):
        Job(lambda: nodes.Mixture({"a": stream}, {"a": 1}), count=2).run(1, 0, 1)


def test_a_finished_epochs_counts_survive_another_world_size():
    job = Job(lambda: nodes.Mixture({"a": range(9)}, {"a": 1}, stop_criteria="ALL_DATASETS_EXHAUSTED"), count=4)
    job.ranks(2, 0)
    loader = StatefulDataLoader(Partitioned(job.stream(), 4, seed=7), 2)
    loader.load_state_dict(job.state)
    assert nodes.mixture_counts(loader.state_dict()) == {"a": (9, 0, 1.0)}


@pytest.mark.parametrize("before", [1, 6])
def test_a_state_from_soon_after_a_change_resumes_exactly(before):
    def after_change(*runs):
        job = Job(lambda: mixture({"a": 1, "b": 1}), count=4, snapshot_every_n_steps=10)
        job.run(2, 0, before)
        job.stream = lambda: mixture({"a": 1, "b": 3})
        return [batch for world_size, steps in runs for batch in job.run(world_size, 0, steps)]

    assert after_change((2, 1), (1, 7), (4, 3), (1, 9)) == after_change((1, 30))


def test_a_second_epoch_says_that_the_stages_start_again():
    loader = StatefulDataLoader(mixture([(0, {"a": 1}), (9, {"b": 1})], "ab"))
    first(loader, 2)
    with pytest.warns(UserWarning, match="starts again from its first stage"):
        first(loader, 2)
