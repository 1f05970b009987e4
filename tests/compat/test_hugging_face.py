import copy
import functools
import itertools
import pickle
import random
import sys
import warnings

import pytest
import torch
from torch.utils.data import IterableDataset

from stateful_dataloader import DataLoader, ResumeWarning, StateError, get_worker_info, nodes
from stateful_dataloader.compat.hugging_face import HuggingFaceAdapter
from stateful_dataloader.introspection.walk import Walk
from stateful_dataloader.streams import Partitioned
from stateful_dataloader.testing import check_resume
from tests.compat.support import WORKERS, assert_resumes, loaded, rows, train
from tests.partitions import Job
from tests.support import ROOT, output_of, through_disk

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:The dataset's own state is not used")

ROWS = 24


def stream(first=0, count=ROWS):
    return copy.deepcopy(_original(first, count))


@functools.cache
def _original(first, count):
    return datasets.Dataset.from_dict({"x": range(first, first + count)}).to_iterable_dataset(num_shards=count // 3)


def shuffled(count=ROWS, seed=1):
    return stream(count=count).shuffle(seed=seed, buffer_size=8)


def six_sources():
    """A worker's share of this has fewer sources than the whole, so their states differ in shape."""
    return datasets.concatenate_datasets([stream(first, 3) for first in range(0, 18, 3)])


STREAMS = {
    "plain": stream,
    "transformed": lambda: stream().map(lambda row: row, batched=True, batch_size=5).filter(lambda row: row["x"] % 5),
    "interleaved": lambda: datasets.interleave_datasets([stream(0, 12), stream(50, 12)], [0.6, 0.4], seed=1),
    "concatenated": lambda: datasets.concatenate_datasets([stream(0, 12), stream(50, 9)]).map(dict),
    "concatenated_unlike": lambda: datasets.concatenate_datasets(
        [stream(0, 12), stream(50, 3), stream(60, 3).map(dict)]
    ),
    "shuffled": shuffled,
    "shuffled_then_mapped": lambda: shuffled().map(lambda row: {"x": -row["x"]}),
    "shuffled_then_interleaved": lambda: datasets.interleave_datasets([stream(50, 12), shuffled(12)]),
}


class Forwarding(IterableDataset):
    def __init__(self, inner):
        self.sources = {"text": [inner]}

    @property
    def inner(self):
        return self.sources["text"][0]

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class Endless(Forwarding):
    def __init__(self, inner, reshuffles):
        super().__init__(inner)
        self.reshuffles = reshuffles

    def __iter__(self):
        while True:
            yield from self.inner
            self.inner.set_epoch(self.inner.epoch + self.reshuffles)


class TwoLaps(Forwarding):
    """Starts its stream again in mid-pass, with no change of epoch to make a loaded state stale."""

    def __init__(self, inner, read):
        super().__init__(inner)
        self.read, self.lap = read, 0

    def __iter__(self):
        while self.lap < 2:
            yield from self.read(self.inner)
            self.lap += 1
        self.lap = 0

    def state_dict(self):
        return {**super().state_dict(), "lap": self.lap}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.lap = state["lap"]


def by_row(inner):
    return (int(row["x"]) for row in inner)


def by_table(inner):
    return (table["x"][0].as_py() for table in inner)


def by_batch(inner):
    return (int(sum(batch["x"])) for batch in inner.iter(batch_size=3))


def by_thread(inner):
    """A stream takes no share in a thread, where torch says that there is no worker."""
    return (row for row in by_row(inner) if row % 2 == get_worker_info().id)


class InTurn(IterableDataset):
    def __init__(self):
        self.streams = stream(0, 12), stream(50, 12)

    def __iter__(self):
        return itertools.chain(*self.streams)

    def state_dict(self):
        return {"streams": [inner.state_dict() for inner in self.streams]}

    def load_state_dict(self, state):
        for inner, position in zip(self.streams, state["streams"], strict=True):
            inner.load_state_dict(position)


class OpensLate(IterableDataset):
    inner = waiting = None

    def __iter__(self):
        self.inner = shuffled()
        if self.waiting:
            self.inner.load_state_dict(self.waiting)
        yield from self.inner

    def state_dict(self):
        return {"inner": self.inner and self.inner.state_dict()}

    def load_state_dict(self, state):
        self.waiting = state["inner"]


def loader_of(dataset, workers="0", **options):
    return DataLoader(dataset, batch_size=4, collate_fn=rows, **WORKERS[workers], **options)


def is_distrusted(dataset):
    return HuggingFaceAdapter(dataset).why_release_is_distrusted() is not None


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def tell_dataset(loader, epoch):
    loader.dataset.set_epoch(epoch)


def state_after(loader, batches):
    with loader:
        return list(itertools.islice(iterator := iter(loader), batches)), loader.state_dict(), list(iterator)


@pytest.mark.parametrize(
    ("workers", "name"), [*itertools.product(["0", "persistent"], STREAMS), ("2", "plain"), ("2", "shuffled")]
)
def test_resumes_exactly(name, workers):
    batches = assert_resumes(lambda: loader_of(STREAMS[name](), workers), set_epoch=tell_dataset)
    expected = []
    for epoch in range(2):  # anew, since in 2.21 some streams can be read only once
        plain_torch = torch.utils.data.DataLoader(STREAMS[name](), 4, collate_fn=rows, **WORKERS[workers])
        tell_dataset(plain_torch, epoch)
        expected += plain_torch
    if (name, workers, datasets.__version__) == ("concatenated_unlike", "0", "2.21.0"):  # which loses its last source
        assert {row for batch in batches for row in batch} == {*range(12), 50, 51, 52, 60, 61, 62}
    else:
        assert batches == expected


@pytest.mark.parametrize("workers", ["0", "persistent"])
def test_later_passes_start_from_the_first_row(workers):
    assert_resumes(lambda: loader_of(stream(), workers), epochs=3)


@pytest.mark.parametrize("name", ["plain", "shuffled"])
@pytest.mark.parametrize(("saved_with", "resumed_with"), [("0", "0"), ("persistent", "persistent"), ("2", "0")])
def test_set_epoch_need_not_be_repeated(name, saved_with, resumed_with):
    loader = loader_of(STREAMS[name](), saved_with)
    loader.dataset.set_epoch(1)
    _, state, rest = state_after(loader, 3)
    with loaded(lambda: loader_of(STREAMS[name](), resumed_with), state) as resumed:
        assert list(resumed) == rest


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_save_straight_after_a_load_keeps_the_position(workers):
    _, state, rest = state_after(loader_of(stream(), workers), 3)
    loader = loaded(lambda: loader_of(stream(), workers), state)
    iterator = iter(loader)
    states = [loader.state_dict()]
    assert next(iterator) == rest[0]
    states.append(loader.state_dict())  # the second worker has still read nothing
    for skipped, state in enumerate(states):
        assert list(loaded(lambda: loader_of(stream(), workers), through_disk(state))) == rest[skipped:]


def test_a_worker_whose_share_has_another_shape_than_the_whole_stream():
    def make_loader():
        return loader_of(six_sources(), "2")

    _, state, rest = state_after(make_loader(), 2)
    assert list(loaded(make_loader, state)) == rest


@pytest.mark.skipif(is_distrusted(stream().map(dict)), reason="it is replayed on this release")
def test_an_unshuffled_stream_is_not_read_again():
    read = []

    def make_loader():
        return loader_of(stream().map(lambda row: read.append(row["x"]) or row), resume="state")

    _, state, rest = state_after(make_loader(), 4)
    read.clear()
    loader = loaded(make_loader, state)
    assert list(loader) == rest
    assert read == list(range(16, ROWS))
    assert sum(map(len, loader)) == ROWS


def test_leaving_a_resumed_loop_starts_the_next_epoch_afresh():
    first, state, rest = state_after(loader_of(stream()), 2)
    loader = loaded(lambda: loader_of(stream()), state)
    list(itertools.islice(loader, 2))
    assert list(loader) == first + rest


@pytest.mark.parametrize("workers", ["0", "2"])
def test_says_once_and_early_that_a_shuffled_stream_is_replayed(workers):
    loader = loader_of(shuffled(), workers)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResumeWarning)
        next(iter(loader))
        early = [str(warning.message) for warning in caught if warning.category is ResumeWarning]
        list(loader)
    assert len(early) == sum(warning.category is ResumeWarning for warning in caught) == 1
    assert "shuffle buffer" in early[0] and "reads the epoch again" in early[0] and "fast exact resume" in early[0]


@pytest.mark.skipif(is_distrusted(stream()), reason="it is replayed on this release")
@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
def test_nothing_is_said_where_replay_was_asked_for_or_is_not_needed():
    assert_resumes(lambda: loader_of(shuffled(), resume="replay"), set_epoch=tell_dataset)
    assert len(list(loader_of(stream()))) == 6


def test_a_shuffled_stream_is_refused_where_replay_is_forbidden():
    with pytest.warns(ResumeWarning, match="will not load"):
        _, state, _ = state_after(loader_of(shuffled(), resume="state"), 2)
    with pytest.raises(StateError, match="forbids replay"):
        loaded(lambda: loader_of(shuffled(), resume="state"), state)


def test_another_shuffle_seed_gives_way_to_the_saved_one():
    _, state, rest = state_after(loader_of(shuffled()), 2)
    assert list(loaded(lambda: loader_of(shuffled(seed=2)), state)) == rest


@pytest.mark.parametrize("name", ["plain", "shuffled"])
@pytest.mark.parametrize("workers", ["0", "persistent"])
def test_a_wrapper_that_forwards_its_state(name, workers):
    def make_loader():
        return loader_of(Forwarding(STREAMS[name]()), workers)

    batches = assert_resumes(make_loader, set_epoch=lambda loader, e: loader.dataset.inner.set_epoch(e))
    first, second = STREAMS[name](), STREAMS[name]()
    second.set_epoch(1)  # which in older releases reorders only a shuffled stream
    assert (batches[: len(batches) // 2] != batches[len(batches) // 2 :]) == (rows(first) != rows(second))


@pytest.mark.parametrize("workers", ["0", "persistent"])
def test_a_wrapper_that_is_never_told_an_epoch(workers):
    assert_resumes(lambda: loader_of(Forwarding(stream()), workers), epochs=3)


@pytest.mark.parametrize("reshuffles", [False, True])
@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_wrapper_that_loops_for_ever(reshuffles, workers):
    def make_loader():
        return loader_of(Endless(stream(), reshuffles), workers)

    with make_loader() as loader:
        steps = [(batch, loader.state_dict()) for batch in itertools.islice(loader, 20)]
    for cut in (5, 6, 9):  # 6 is on the last row of a lap
        with loaded(make_loader, steps[cut - 1][1]) as loader:
            assert list(itertools.islice(loader, 20 - cut)) == [batch for batch, _ in steps[cut:]]


def assert_resumes_in_each_lap(make_dataset, saved_with, resumed_with):
    with loader_of(make_dataset(), **saved_with) as loader:
        steps = [(batch, loader.state_dict()) for batch in loader]
    for cut in (1, 2, len(steps) - 1):
        with loaded(lambda: loader_of(make_dataset(), **resumed_with), steps[cut - 1][1]) as loader:
            assert list(loader) == [batch for batch, _ in steps[cut:]]


@pytest.mark.parametrize("options", [{}, {"workers": "2"}], ids=["inline", "processes"])
@pytest.mark.parametrize(
    ("form", "read"), [(None, by_row), ("torch", by_row), ("arrow", by_table), (None, by_batch), ("numpy", by_batch)]
)
def test_a_position_holds_for_one_lap_however_the_stream_is_read(form, read, options):
    assert_resumes_in_each_lap(lambda: TwoLaps(stream(count=18).with_format(form), read), options, options)


@pytest.mark.parametrize("resumed_with", [{}, {"workers": "2"}], ids=["inline", "processes"])
def test_a_position_holds_for_one_lap_of_a_share(resumed_with):
    assert_resumes_in_each_lap(lambda: TwoLaps(six_sources(), by_row), {"workers": "2"}, resumed_with)


def test_a_position_holds_for_one_lap_in_a_thread():
    threads = {"workers": "2", "worker_method": "thread"}
    assert_resumes_in_each_lap(lambda: TwoLaps(stream(count=18), by_thread), threads, threads)


def test_a_position_reaches_a_spawned_workers_share():
    _, state, rest = state_after(loader_of(TwoLaps(six_sources(), by_row), "2"), 2)
    spawning = loader_of(TwoLaps(six_sources(), by_row), "2", multiprocessing_context="spawn")
    with loaded(lambda: spawning, state):
        assert list(spawning) == rest


def test_a_worker_with_no_share():
    assert_resumes_in_each_lap(lambda: TwoLaps(stream(count=3), by_row), {"workers": "2"}, {"workers": "2"})


def test_a_position_holds_for_one_lap_in_a_node():
    def make_node():
        return nodes.IterableWrapper(TwoLaps(stream(count=6), by_row))

    node = make_node()
    node.reset()
    steps = [(row, node.state_dict()) for row in node]
    for cut in (2, 6, 8):
        node = make_node()
        node.reset(steps[cut - 1][1])
        assert list(node) == [row for row, _ in steps[cut:]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, lambda inner: inner.map(dict)])
@pytest.mark.parametrize("started", [False, True])
def test_a_copy_of_a_resumed_stream_is_whole_and_leaves_it_its_position(duplicate, started):
    _, state, rest = state_after(loader_of(stream()), 2)
    loader = loaded(lambda: loader_of(stream()), state)
    iterator = iter(loader)
    batches = [next(iterator)] if started else []
    twin = duplicate(duplicate(loader.dataset))
    assert type(twin) is type(loader.dataset) is datasets.IterableDataset
    assert rows(twin) == list(range(ROWS))
    assert list(loader_of(twin, "2")) == list(loader_of(stream(), "2"))
    assert batches + list(iterator) == rest


def test_a_resumed_pass_leaves_nothing_on_the_stream():
    _, state, _ = state_after(loader_of(stream()), 2)
    loader = loaded(lambda: loader_of(stream()), state)
    list(loader)
    assert vars(loader.dataset).keys() == vars(stream()).keys()


def test_a_wrapper_that_reads_streams_in_turn():
    check_resume(lambda: loader_of(InTurn()), cuts=6)
    assert_resumes(lambda: loader_of(InTurn(), "persistent"))


def test_a_wrapper_that_opens_a_shuffled_stream_late():
    with pytest.warns(ResumeWarning, match="shuffle buffer"):
        _, state, rest = state_after(loader_of(OpensLate()), 2)
    assert list(loaded(lambda: loader_of(OpensLate()), state)) == rest


def test_a_map_style_dataset():
    table = datasets.Dataset.from_dict({"x": range(ROWS)})
    assert_resumes(lambda: loader_of(table, shuffle=True))


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("name", ["plain", "shuffled"])
@pytest.mark.parametrize(("workers", "cut"), [("0", 3), ("2", 1), ("2", 4)])
def test_a_state_of_torchdatas_keeps_its_epoch_and_its_shuffle_buffer(name, workers, cut):
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")
    theirs = torchdata.StatefulDataLoader(STREAMS[name](), batch_size=4, collate_fn=rows, **WORKERS[workers])
    theirs.dataset.set_epoch(1)
    steps = [(batch, copy.deepcopy(theirs.state_dict())) for batch in theirs]
    loader = loader_of(STREAMS[name](), workers)
    if "epoch" not in theirs.dataset.state_dict():  # before 3.4
        loader.set_epoch(1)
    loader.load_state_dict(steps[cut - 1][1])
    assert loader.epoch == 1
    assert train(loader, 2)[0] == [batch for batch, _ in steps[cut:]]


def test_two_ranks():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = output_of([*launch, *meeting, "-m", "tests.compat.two_ranks"], cwd=ROOT)
    assert output.count("resumed exactly") == 2


def test_the_example():
    assert "identical" in output_of([sys.executable, str(ROOT / "examples" / "hugging_face_datasets.py")])


@pytest.mark.parametrize("name", ["plain", "shuffled"])
def test_partitioned_gives_the_same_global_batches_through_changes_of_ranks_and_workers(name):
    def job():
        return Job(STREAMS[name], count=4, batch_size=1, collate_fn=rows)

    whole, broken = job(), job()
    expected = whole.run(1, 0)
    assert sorted(itertools.chain(*expected)) == list(range(ROWS))
    assert broken.run(2, 1, 3) + broken.run(4, 0, 2) + broken.run(1, 2) == expected
    assert broken.run(2, 0) == whole.run(1, 1)


def test_partitioned_refuses_a_stream_that_is_split_by_node():
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(ValueError, match="only the share of rank 0 of 2"):
        Partitioned(split_dataset_by_node(stream(), 0, 2), 4)


@pytest.mark.parametrize("sharded", [None, False])
@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_in_a_pipeline_it_is_shared_out_once(sharded, method):
    def of_rank(rank):
        pipeline = nodes.PipelineDataset(nodes.IterableWrapper(stream(), sharded=sharded), rank=rank, world_size=2)
        return itertools.chain(*DataLoader(pipeline, 2, collate_fn=rows, num_workers=2, worker_method=method))

    assert sorted([*of_rank(0), *of_rank(1)]) == list(range(ROWS))


@pytest.mark.filterwarnings("ignore:This resume is exact, but slow")
@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize("size", [2, 6])
def test_a_batched_map_that_draws_resumes_from_every_batch(size, workers):
    def noisy(batch):
        return {"x": [1000 * x + int(torch.randint(1000, ())) for x in batch["x"]]}

    def build():
        return loader_of(stream().map(noisy, batched=True, batch_size=size), workers)

    batches, checkpoints = train(build(), 1)
    for count, state in checkpoints:
        assert train(loaded(build, state), 1)[0] == batches[count:], count


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize("source", [stream, six_sources])
def test_a_shuffle_without_a_seed_resumes(source, workers):
    assert_resumes(lambda: loader_of(source().shuffle(buffer_size=8), workers))


def test_the_generator_that_names_its_cache_files_is_not_taken_for_the_datas():
    rows = datasets.Dataset.from_dict({"row": range(4)})
    found = Walk({"dataset": [rows, rows.flatten, rows.to_iterable_dataset()]}).found
    assert not [each.path for each in found if each.is_global and isinstance(each.value, random.Random)]
