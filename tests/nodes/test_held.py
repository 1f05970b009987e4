"""Random generators that a pipeline's functions and iterables hold."""

import functools
import itertools
import pickle
import random
import threading
import time

import numpy as np
import pytest
import torch

from stateful_dataloader import ResumeWarning, StateError, StatefulDataLoader, nodes
from stateful_dataloader.errors import ShardUnavailable
from stateful_dataloader.sampler import StatefulDistributedSampler
from tests.nodes.parts import cut, numbers, resumed, take
from tests.support import through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")


class Noise:
    def __init__(self):
        self.numpy, self.torch = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def __call__(self, item):
        return [item, float(self.numpy.random()), torch.rand((), generator=self.torch).item()]

    __getitem__ = __call__


class LateNoise:
    rng = None

    def __call__(self, item):
        self.rng = self.rng or np.random.default_rng(0)
        return float(self.rng.random())


class Stream:
    """Shuffles as it starts, and draws for each item. Its generator is made "at once", or for "each pass"."""

    def __init__(self, made="at once"):
        self.made, self.loaded, self.position = made, None, 0
        self.rng = np.random.default_rng(0) if made == "at once" else None

    def __iter__(self):
        if self.made == "each pass":
            self.rng = np.random.default_rng(0)
        self.position, self.loaded = self.loaded or 0, None
        for item in self.rng.permutation(3).tolist()[self.position :]:
            self.position += 1
            yield [item, self.draw()]

    def draw(self):
        return float(self.rng.random())


class Forgetful(Stream):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.loaded = state["position"]


class ShufflesOnce(Forgetful):
    def draw(self):
        return 0


class Complete:
    def __init__(self):
        self.rng, self.reads = random.Random(0), 0

    def __iter__(self):
        while True:
            self.reads += 1
            yield self.rng.random()

    def state_dict(self):
        return {"rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])


class Coin:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def clear(self):
        self.size = 0

    def admit(self, item):
        self.size += 1
        return self.size == 1 or self.rng.random() < 0.5


def ignoring(held, item):
    return item


def closure():
    rng = random.Random(0)
    return lambda item: rng.random() < 0.7


def sources_sharing(function):
    sources = {name: nodes.Mapper(numbers(2), function) for name in "ab"}
    return nodes.Mixture(sources, {"a": 1, "b": 1}, stop_criteria="ALL_DATASETS_EXHAUSTED")


def with_origin():
    origin = functools.partial(lambda rng, item: int(rng.integers(99)), np.random.default_rng(0))
    rows = nodes.Packer(nodes.IterableWrapper([{"tokens": [1, 2]}] * 3), 2, origin=origin)
    return nodes.Mapper(rows, str)


PIPELINES = {
    "mapper": lambda: nodes.Mapper(numbers(3), Noise()),
    "filter": lambda: nodes.Filter(numbers(4), closure()),
    "collator": lambda: nodes.Collator(numbers(4), 2, collate_fn=Noise()),
    "strategy": lambda: nodes.DynamicBatcher(numbers(5), Coin()),
    "origin": with_origin,
    "map-style": lambda: nodes.MapStyleWrapper(Noise(), range(3)),
    "shared by sources": lambda: sources_sharing(Noise()),
    "stream": lambda: nodes.IterableWrapper(Stream(), sharded=True),
    "stream, each pass": lambda: nodes.IterableWrapper(Stream("each pass")),
    "shuffles once": lambda: nodes.IterableWrapper(ShufflesOnce()),
    "left early": lambda: nodes.Header(nodes.IterableWrapper(ShufflesOnce()), 2),
}


@pytest.mark.parametrize("reads_ahead", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_every_cut_resumes_exactly_and_quietly(name, reads_ahead):
    def pipeline():
        return nodes.Prefetcher(PIPELINES[name](), 2) if reads_ahead else PIPELINES[name]()

    loader = nodes.Loader(pipeline())
    items, cuts = [], []
    for epochs_left in (3, 2):
        for item in loader:
            items.append(item)
            cuts.append((len(items), epochs_left, loader.state_dict()))
        cuts.append((len(items), epochs_left, loader.state_dict()))
    items += loader
    for count, epochs_left, state in cuts:
        again = resumed(pipeline(), state)
        assert [item for _ in range(epochs_left) for item in again] == items[count:]


def test_the_state_does_not_depend_on_how_far_a_thread_has_read():
    def state_after(pause):
        with nodes.Loader(nodes.Prefetcher(nodes.Mapper(numbers(99), Noise()), 50)) as loader:
            take(loader, 2)
            time.sleep(pause)
            return through_disk(loader.state_dict())

    assert state_after(0) == state_after(0.02)


def test_a_stream_that_saves_its_generator_is_read_only_for_the_items_that_it_gives(caplog):
    _, state = cut(nodes.IterableWrapper(Complete()), 50)
    stream = Complete()
    assert take(resumed(nodes.IterableWrapper(stream), state), 1) == take(Complete(), 51)[50:]
    assert stream.reads == 1 and not caplog.text


def test_a_pickled_node_saves_its_own_copy_of_the_generators():
    node = nodes.IterableWrapper(Stream())
    node.reset()
    node = pickle.loads(pickle.dumps(node))
    next(node)
    again = nodes.IterableWrapper(Stream())
    again.reset(node.state_dict())
    assert list(again) == list(node)


@pytest.mark.parametrize("method", ["thread", "process"])
def test_workers_report_only_if_they_draw(method, caplog):
    function = Noise()
    assert list(nodes.ParallelMapper(numbers(2), functools.partial(ignoring, function), 1, method=method)) == [0, 1]
    assert not caplog.text
    list(nodes.ParallelMapper(numbers(2), function, 1, method=method))
    assert caplog.text.count("has moved while workers ran it") == 1


def test_a_generator_on_both_sides_of_a_prefetcher_warns_only_if_it_is_drawn_from():
    def around_a_prefetcher(function):
        return nodes.Mapper(nodes.Prefetcher(nodes.Mapper(numbers(3), function), 2), function)

    function = Noise()
    cut(around_a_prefetcher(functools.partial(ignoring, function)), 1)
    with pytest.warns(ResumeWarning, match="Give each its own generator"):
        cut(around_a_prefetcher(function), 1)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lambda: nodes.Mapper(numbers(3), LateNoise()), "make it in __init__"),
        (lambda: nodes.IterableWrapper(Forgetful()), "leaves out its random generator"),
    ],
)
def test_a_generator_that_cannot_be_restored_is_reported(pipeline, message, caplog):
    iter(resumed(pipeline(), cut(pipeline(), 2)[1]))
    assert message in caplog.text


def test_one_ranks_generators_are_refused_on_another():
    def pipeline(rank):
        return nodes.MapStyleWrapper(Noise(), StatefulDistributedSampler(range(4), 2, rank))

    with pytest.raises(StateError, match="Load each rank's own state"):
        resumed(pipeline(1), cut(pipeline(0), 1)[1])


@pytest.mark.filterwarnings("ignore:A Prefetcher in the loader's dataset")
@pytest.mark.parametrize(("function", "workers"), [(Noise, 0), (LateNoise, 0), (Noise, 2)])
def test_a_prefetcher_in_a_loaders_dataset_resumes(function, workers):
    def make():
        root = nodes.Prefetcher(nodes.Mapper(numbers(24), function()), 4)
        return StatefulDataLoader(root, batch_size=None, num_workers=workers, persistent_workers=bool(workers))

    with make() as loader:
        take(iterator := iter(loader), 7)
        time.sleep(0.01)
        state, rest = through_disk(loader.state_dict()), [*iterator, *loader]
    with make() as loader:
        loader.load_state_dict(state)
        assert [*loader, *loader] == rest


@pytest.mark.parametrize(("function", "lines"), [(lambda item: random.random(), 1), (str, 0)])
def test_a_save_logs_once_that_a_mapper_draws_from_a_global_generator(function, lines, caplog):
    loader = nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(2)), function))
    loader.state_dict()
    for _ in range(2):
        for _ in loader:
            loader.state_dict()
    assert caplog.text.count("which this state does not hold") == lines


def test_a_prefetcher_that_cannot_read_ahead_says_so():
    root = nodes.Prefetcher(nodes.Mapper(numbers(2), Noise()), 4)
    with pytest.warns(UserWarning, match="does not read ahead.*map_fn/numpy"):
        list(StatefulDataLoader(root, batch_size=None))


class ShufflesAsItStarts:
    def __init__(self, outage_at=None):
        self.rng, self.position, self.loaded, self.outage_at = random.Random(0), 0, 0, outage_at

    def __iter__(self):
        order = self.rng.sample(range(10), 10)
        self.position, self.loaded = self.loaded, 0
        while self.position < 10:
            if self.position == self.outage_at:
                self.outage_at = None
                raise ShardUnavailable("down")
            self.position += 1
            yield order[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.loaded = state["position"]


@pytest.mark.parametrize("has_outage", [False, True])
def test_a_shuffle_is_repeated_on_the_object_that_has_made_it(has_outage):
    loader = nodes.Loader(nodes.IterableWrapper(ShufflesAsItStarts(4 if has_outage else None)))
    head = take(items := iter(loader), 4)
    if has_outage:
        with pytest.raises(ShardUnavailable):
            next(items)
    else:
        loader.load_state_dict(loader.state_dict())
        items = iter(loader)
    assert head + list(items) == list(ShufflesAsItStarts())


def tokens(item):
    return [int(1000 * item[1])] * 5


def noisy_numbers():
    return nodes.Mapper(numbers(9), Noise())


class Shuffles:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(100), 3))


class GoesOn:
    """Keeps its position from one pass to the next, and leaves its generator out of its state."""

    def __init__(self):
        self.rng, self.position = random.Random(0), 0

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield self.position, self.rng.random()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


IN_A_DATASET = {
    "unbatched": lambda: nodes.Unbatcher(nodes.ParallelMapper(nodes.Batcher(noisy_numbers(), 2), list, 2)),
    "packed": lambda: nodes.Packer(nodes.ParallelMapper(noisy_numbers(), tokens, 2), 8),
    "rare snapshots": lambda: nodes.ParallelMapper(noisy_numbers(), list, 1, snapshot_frequency=3),
    "twice ahead": lambda: nodes.ParallelMapper(nodes.ParallelMapper(noisy_numbers(), list, 1), list, 1),
    "cycled": lambda: nodes.Header(nodes.Cycler(nodes.IterableWrapper(Shuffles())), 7),
    "cut short": lambda: nodes.Header(nodes.IterableWrapper(GoesOn()), 3),
}


def assert_dataset_resumes_everywhere(pipeline, **options):
    def steps(state):
        loader = StatefulDataLoader(pipeline(), None, collate_fn=str, **options)
        loader.load_state_dict(state)
        for _ in loader.epochs(2):
            yield from ((item, loader.state_dict()) for item in loader)
            yield None, loader.state_dict()

    items, states = zip(*steps({}), strict=True)
    for place, state in enumerate(states[: items.index(None) + 3], 1):
        assert tuple(item for item, _ in steps(state)) == items[place:]


@pytest.mark.forks
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("name", IN_A_DATASET)
def test_a_pipeline_in_a_loader_resumes_at_every_cut(name, options):
    assert_dataset_resumes_everywhere(IN_A_DATASET[name], **options)


def test_a_generator_that_only_a_later_node_draws_from_is_not_set_back():
    def build():
        noise = Noise()
        ahead = nodes.ParallelMapper(nodes.Mapper(numbers(9), functools.partial(ignoring, noise)), abs, 1)
        return StatefulDataLoader(nodes.Mapper(ahead, noise), None, resume="state")

    take(items := iter(loader := build()), 4)
    again = build()
    again.load_state_dict(loader.state_dict())
    assert list(again) == list(items)


class ShufflesAndGoesOn(GoesOn):
    def __iter__(self):
        order = self.rng.sample(range(5), 5)
        while self.position < 5:
            self.position += 1
            yield order[self.position - 1]
        self.position = 0


@pytest.mark.forks
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"resume": "state"}])
@pytest.mark.parametrize("kind", [ShufflesOnce, ShufflesAndGoesOn])
@pytest.mark.parametrize("hidden_by", ["a buffer", "another source"])
def test_a_source_that_the_last_batch_did_not_read_keeps_its_order(hidden_by, kind, options):
    def pipeline():
        source = nodes.IterableWrapper(kind())
        if hidden_by == "a buffer":
            return nodes.Unbatcher(nodes.Batcher(source, 2, drop_last=False))
        sources = {"shuffled": source, "plain": nodes.IterableWrapper(range(10, 13))}
        return nodes.Header(nodes.Mixture(sources, dict.fromkeys(sources, 1)), 9)

    assert_dataset_resumes_everywhere(pipeline, **options)


def test_a_mixtures_resume_reads_again_only_the_source_that_its_last_batch_did_not_test():
    class Noisy(GoesOn):
        reads = 0

        def __iter__(self):
            while True:
                self.position, self.reads = self.position + 1, self.reads + 1
                yield self.position + self.rng.random()

    def build(often, seldom):
        sources = {"often": nodes.IterableWrapper(often), "seldom": nodes.IterableWrapper(seldom)}
        return StatefulDataLoader(nodes.Mixture(sources, {"often": 49, "seldom": 1}), None)

    batches = iter(loader := build(Noisy(), Noisy()))
    take(batches, 500)
    again = build(often := Noisy(), Noisy())
    again.load_state_dict(through_disk(loader.state_dict()))
    assert take(iter(again), 100) == take(batches, 100)
    assert often.reads <= 101


def test_a_source_without_state_is_not_read_on_at_an_epochs_end():
    release = threading.Event()

    class Live:
        def __iter__(self):
            yield from range(2)
            release.wait()

    try:
        assert list(StatefulDataLoader(nodes.Header(nodes.Prefetcher(nodes.IterableWrapper(Live()), 8), 2), None)) == [
            0,
            1,
        ]
    finally:
        release.set()


class Counts(GoesOn):
    def __iter__(self):
        while True:
            self.position += 1
            yield self.position


@pytest.mark.parametrize("source", [Counts, ShufflesOnce])
@pytest.mark.parametrize(
    "ahead", [lambda node: nodes.ParallelMapper(node, list, 1), lambda node: nodes.Prefetcher(node, 2)]
)
@pytest.mark.filterwarnings("ignore:A Prefetcher")
def test_an_epoch_that_a_header_cuts_short_leaves_its_source_in_one_place(source, ahead):
    def pipeline():
        batches = nodes.Batcher(nodes.IterableWrapper(source()), 2, drop_last=False)
        return nodes.Header(nodes.Unbatcher(ahead(batches)), 2)

    assert_dataset_resumes_everywhere(pipeline)


class Filters:
    """Keeps a random `share` of its numbers, by a generator that its state omits, and adds global noise to some."""

    def __init__(self):
        self.rng, self.position, self.share, self.fails = random.Random(0), 0, 0.2, False

    def __iter__(self):
        return self

    def __next__(self):
        if self.fails:
            self.fails = False
            raise OSError("a passing fault")
        while self.position < 200:
            self.position += 1
            if self.rng.random() < self.share:
                return self.position + (torch.rand(()).item() if self.position > 30 else 0)
        raise StopIteration

    def state_dict(self):
        return {"position": self.position, "share": self.share}

    def load_state_dict(self, state):
        self.position, self.share = state["position"], state["share"]


@pytest.mark.parametrize("event", [None, "the source fails once", "the script raises the share"])
def test_reading_a_sources_pass_again_changes_no_later_item(event):
    def build(source):
        sources = {"filtered": nodes.IterableWrapper(source), "plain": nodes.IterableWrapper(range(-99, 0))}
        return StatefulDataLoader(nodes.Mixture(sources, {"filtered": 1, "plain": 3}), None)

    def next_filtered(batches):
        return list(itertools.islice((item for item in batches if item > 0), 3))

    batches = iter(loader := build(source := Filters()))
    take(batches, 12)
    source.share = 1 if event == "the script raises the share" else source.share
    take(batches, 240 if source.share == 1 else 20)
    while next(batches) < 0:
        pass
    next(batches)  # The last batch is thus the plain source's, and so is the next.
    again = build(source := Filters())
    again.load_state_dict(through_disk(loader.state_dict()))
    rest = iter(again)
    assert next(rest) == next(batches) < 0
    if event == "the source fails once":
        source.fails = True
        with pytest.raises(OSError, match="a passing fault"):
            take(rest, 4)
    assert next_filtered(rest) == next_filtered(batches)


def test_a_source_that_draws_from_a_global_generator_passes_the_check_between_epochs():
    class Noisy(GoesOn):
        def __iter__(self):
            return ((item, random.random()) for item in super().__iter__())

    def build():
        sources = {"noisy": nodes.IterableWrapper(Noisy()), "plain": nodes.IterableWrapper(range(9))}
        return StatefulDataLoader(nodes.Header(nodes.Mixture(sources, {"noisy": 1, "plain": 1}), 4), 2, collate_fn=str)

    list(loader := build()), list(loader)
    (again := build()).load_state_dict(through_disk(loader.state_dict()))
    assert list(again) == list(loader)


def test_a_source_whose_state_holds_a_global_generator_restores_it_between_epochs():
    class SavesGlobal:
        def __iter__(self):
            return (random.random() for _ in range(3))

        def state_dict(self):
            return {"random": random.getstate()}

        def load_state_dict(self, state):
            random.setstate(state["random"])

    list(loader := nodes.Loader(nodes.IterableWrapper(SavesGlobal())))
    state = through_disk(loader.state_dict())
    list(loader)
    again = nodes.Loader(nodes.IterableWrapper(SavesGlobal()))
    again.load_state_dict(state)
    first = list(again)
    again.load_state_dict(state)
    assert list(again) == first
