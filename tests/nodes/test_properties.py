"""Random pipelines, described as nested tuples so that each can be built any number of times."""

import copy
import itertools
import json
import time
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from stateful_dataloader import nodes, sampler
from tests.nodes.parts import Counter, Relay, Restarting, Rewinding, cut, numbers, resumed, take
from tests.support import through_disk

CRITERIA = [name for name in vars(nodes.StopCriteria) if name.isupper()]
LIMIT = 25  # the most items to take from one pass, since a pipeline may be endless


def number(item):
    return zlib.crc32(repr(item).encode())


def stamp(item):
    """Changes its argument, as many real functions do."""
    if isinstance(item, list):
        item.append("seen")
        return item
    return None if number(item) % 7 == 0 else [item]


SOURCES = {
    "range": lambda lib, n: lib.IterableWrapper(range(n)),
    "distributed": lambda lib, n: lib.SamplerWrapper(data.DistributedSampler(range(2 * n), 2, 1), initial_epoch=n),
    "map_style": lambda lib, n: lib.MapStyleWrapper("abcdefghijklm", data.SequentialSampler(range(n))),
    "restarting": lambda lib, n: lib.IterableWrapper(Restarting(n)),
    "own_generator": lambda lib, n: lib.SamplerWrapper(
        data.RandomSampler(range(n), generator=torch.Generator().manual_seed(n))
    ),
    # Nodes that torchdata lacks, or whose order it cannot repeat:
    "rewinding": lambda lib, n: lib.IterableWrapper(Rewinding(n)),
    "random": lambda lib, n: lib.SamplerWrapper(data.BatchSampler(data.RandomSampler(range(n)), 2, False)),
    "stateful_random": lambda lib, n: lib.SamplerWrapper(sampler.RandomSampler(range(n))),
    "stateful_batches": lambda lib, n: lib.SamplerWrapper(sampler.BatchSampler(data.RandomSampler(range(n)), 2, False)),
    "permutation": lambda lib, n: lib.SamplerWrapper(sampler.PermutationSampler(n)),
    "node": lambda lib, n: Counter(n),
}
STEPS = {
    "map": lambda lib, source, n: lib.Mapper(source, stamp),
    "batch": lambda lib, source, n: lib.Batcher(source, n, drop_last=False),
    "rebatch": lambda lib, source, n: lib.Unbatcher(lib.Batcher(source, n, drop_last=False)),
    "threads": lambda lib, source, n: lib.ParallelMapper(source, stamp, 2, snapshot_frequency=n % 3, prebatch=n),
    "prefetch": lambda lib, source, n: lib.Prefetcher(source, n, snapshot_frequency=n % 3),
    # Nodes that torchdata lacks:
    "drop_last": lambda lib, source, n: lib.Batcher(source, n),
    "filter": lambda lib, source, n: lib.Filter(lib.Header(source, 40), lambda item: number(item) % (n + 1)),
    "header": lambda lib, source, n: lib.Header(source, 2 * n),
    "cycle": lambda lib, source, n: lib.Cycler(source, n),
    "shuffle": lambda lib, source, n: lib.Shuffler(source, 3 * n, seed=None if n % 2 else n),
    "budget": lambda lib, source, n: lib.DynamicBatcher(source, lib.TokenBudget(3 + n, lambda x: 1 + number(x) % 4)),
    "pack": lambda lib, source, n: lib.Mapper(
        lib.Packer(lib.Mapper(source, lambda x: [number(x)] * (number(x) % 6)), 4, split=n % 2, eos_id=1),
        lambda row: [values.tolist() for values in row.values()],
    ),
    "relay": lambda lib, source, n: Relay(source),
}


def pipelines(sources, steps, mixers):
    def extend(inner):
        step = st.tuples(st.sampled_from(steps), inner, st.integers(1, 4))
        mixture = st.tuples(st.sampled_from(mixers), st.lists(inner, min_size=2, max_size=3), st.sampled_from(CRITERIA))
        return step | st.tuples(st.sampled_from(steps), step, st.integers(1, 4)) | mixture

    return extend(st.recursive(st.tuples(st.sampled_from(sources), st.integers(1, 12)), extend, max_leaves=4))


def build(plan, lib=nodes):
    name, *arguments = plan
    if name in SOURCES:
        return SOURCES[name](lib, *arguments)
    if name in STEPS:
        return STEPS[name](lib, build(arguments[0], lib), arguments[1])
    sources = {f"s{index}": build(inner, lib) for index, inner in enumerate(arguments[0])}
    if name == "round_robin":
        return lib.MultiNodeRoundRobinSampler(sources, arguments[1])
    return lib.MultiNodeWeightedSampler(sources, {key: 1.0 + i for i, key in enumerate(sources)}, arguments[1], seed=5)


def events(loader, passes=3, delivered=0):
    """Yield each item and each end of a pass, with the (epoch, items delivered) that the loader is then at."""
    for epoch in range(3 - passes, 3):
        iterator = iter(loader)
        while delivered < LIMIT:
            yield (epoch, delivered), "ready"
            try:
                item = [next(iterator)]
            except StopIteration:
                yield (epoch, delivered), "ended"
                break
            except ValueError as error:  # a mixture's empty source
                assert "has no items" in str(error)
                return
            delivered += 1
            yield (epoch, delivered), copy.deepcopy(item)
        delivered = 0


def items_of(story):
    return [(place, event) for place, event in story if isinstance(event, list)]


@pytest.mark.slow
@settings(max_examples=3 * settings().max_examples)
@given(pipelines(list(SOURCES), list(STEPS), ["weighted", "round_robin"]), st.lists(st.integers(0, 160), max_size=4))
def test_a_pipeline_cut_anywhere_and_again_resumes_to_the_same_items(plan, cuts):
    torch.manual_seed(0)
    with nodes.Loader(build(plan)) as loader:
        unbroken = items_of(events(loader))
    torch.manual_seed(0)
    loader, story = nodes.Loader(build(plan)), []
    running = events(loader)
    for steps in cuts:
        steps = 1 + steps % (2 * len(unbroken) + 1)
        story += (part := take(running, steps))
        if len(part) < steps:
            break
        state = through_disk(loader.state_dict())
        loader.shutdown()
        torch.manual_seed(steps)
        loader, (epoch, delivered) = resumed(build(plan), state), story[-1][0]
        running = events(loader, 3 - epoch, delivered)
    with loader:
        assert items_of([*story, *running]) == unbroken


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(pipelines(list(SOURCES)[:4], list(STEPS)[:5], ["weighted"]))
def test_the_first_pass_and_any_after_a_whole_one_are_torchdatas(plan):
    theirs = pytest.importorskip("torchdata.nodes")
    loaders = [lib.Loader(build(plan, lib)) for lib in (nodes, theirs)]
    for _ in range(2):
        found, expected = (take(loader, 2 * LIMIT) for loader in loaders)
        assert found == expected
        if len(found) == 2 * LIMIT or ("weighted" in repr(plan) and ("threads" in repr(plan) or "fetch" in repr(plan))):
            break  # How far torchdata has read ahead is a matter of timing.


@pytest.mark.parametrize("criteria", CRITERIA)
def test_a_weighted_mixture_is_torchdatas_over_thousands_of_draws_and_several_passes(criteria):
    theirs = pytest.importorskip("torchdata.nodes")

    def passes(lib):
        sources = {"a": lib.IterableWrapper(range(900)), "b": lib.IterableWrapper(range(1000, 2500))}
        loader = lib.Loader(lib.MultiNodeWeightedSampler(sources, {"b": 0.7, "a": 0.3}, criteria, 1, 3, seed=11))
        return [take(loader, 4000) for _ in range(3)]

    assert passes(nodes) == passes(theirs)


def jitter(item):
    time.sleep(number(item) % 3 / 2000)
    return item


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.sampled_from(["unordered", "prefetch", "rebatch", "threads", "shuffle", "relay"]), max_size=3),
    st.integers(1, 4),
    st.lists(st.integers(0, 15), min_size=1, max_size=3),
)
def test_unordered_mapping_loses_and_repeats_nothing_whatever_follows_it(steps, n, cuts):
    def pipeline():
        node = nodes.ParallelMapper(numbers(50), jitter, 3, in_order=False, prebatch=n, snapshot_frequency=n % 3)
        for step in steps:
            if step in ("unordered", "threads"):
                node = nodes.ParallelMapper(node, jitter, 2, in_order=step == "threads", prebatch=n)
            else:
                node = STEPS[step](nodes, node, n)
        return node

    seen, state = [], {}
    for count in [*cuts, None]:
        with resumed(pipeline(), state) as loader:
            seen += take(loader, count)
            state = through_disk(loader.state_dict())
    assert sorted(seen) == list(range(50))


@pytest.mark.parametrize("length", [0, *(2**power + offset for power in (1, 3, 6, 10) for offset in (-1, 0, 1))])
@pytest.mark.parametrize("buffer_size", [1, 8, 1024])
def test_a_shuffle_is_a_permutation(length, buffer_size):
    items = list(nodes.Shuffler(numbers(length), buffer_size, seed=length))
    assert sorted(items) == list(range(length))
    assert all(item < position + buffer_size for position, item in enumerate(items))


@given(st.lists(st.integers(0, 20), max_size=12), st.integers(1, 9), st.booleans())
def test_packing_keeps_every_token_in_order_and_marks_the_segments(lengths, length, split):
    sequences = [[100 * index + offset for offset in range(size)] for index, size in enumerate(lengths)]
    rows = list(nodes.Packer(nodes.IterableWrapper(sequences), length, split=split, pad_id=-1))
    segments = []
    for row in rows:
        assert all(values.shape == (length,) and values.dtype == torch.int64 for values in row.values())
        assert torch.equal(row["segment_ids"] == 0, row["tokens"] == -1)
        for segment in range(1, int(row["segment_ids"].max()) + 1):
            inside = row["segment_ids"] == segment
            assert row["positions"][inside].tolist() == list(range(inside.sum()))
            segments.append(row["tokens"][inside].tolist())
    assert [token for segment in segments for token in segment] == [token for s in sequences for token in s]
    assert all(segment[0] // 100 == segment[-1] // 100 for segment in segments)
    if split:
        assert len(rows) == -(-sum(lengths) // length)
    else:
        assert all(sequence in segments for sequence in sequences if 0 < len(sequence) <= length)


@given(st.lists(st.integers(0, 10), max_size=30), st.booleans(), st.none() | st.integers(1, 4))
def test_a_token_budget_makes_the_longest_batches_that_fit(lengths, padded, max_items):
    def fits(batch):
        return (len(batch) * max(batch) if padded else sum(batch)) <= 10 and len(batch) <= (max_items or 99)

    budget = nodes.TokenBudget(10, int, padded=padded, max_items=max_items)
    batches = list(nodes.DynamicBatcher(nodes.IterableWrapper(lengths), budget))
    assert [length for batch in batches for length in batch] == lengths
    assert all(map(fits, batches))
    assert not any(fits([*batch, following[0]]) for batch, following in itertools.pairwise(batches))


def test_a_state_of_plain_items_survives_json():
    plan = ("prefetch", ("shuffle", ("weighted", [("range", 9), ("own_generator", 5)], CRITERIA[0]), 2), 2)
    head, state = cut(build(plan), 5)
    assert head + list(resumed(build(plan), json.loads(json.dumps(state, sort_keys=True)))) == list(build(plan))
