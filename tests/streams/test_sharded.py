import copy
import itertools
import json
import os
import pickle
import random
import signal
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stateful_dataloader import ResumeWarning, ShardedStream, StateError, StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.streams import JsonLines
from tests.data import Cursor
from tests.shards import augment, flat, generate, scramble, seek, seek_and_augment, shards_of
from tests.streams import support
from tests.support import body, global_states, resumed, seed_all, through_disk

pytestmark = pytest.mark.filterwarnings("ignore:ShardedStream has fewer shards")

SHARDS = shards_of([5, 3, 0, 7, 4, 6])
EVERYTHING = list(range(25))


def load(stream, batch_size=2, **options):
    return StatefulDataLoader(stream, batch_size, collate_fn=list, **options)


def cut(loader, batches):
    iterator = iter(loader)
    return list(itertools.islice(iterator, batches)), through_disk(loader.state_dict())


def test_lists_are_split_in_step_and_all_else_is_shared():
    def read(images, labels, columns, root):
        yield images, labels, columns, root

    shards = {"images": list("abcdef"), "labels": list("ABCDEF"), "columns": ("x", "y"), "root": "/data"}
    samples = list(ShardedStream(read, shards, shuffle=True))
    assert sorted(samples) == [(name, name.upper(), ("x", "y"), "/data") for name in "abcdef"]
    assert samples != sorted(samples)


def test_a_dict_without_lists_is_one_shard():
    assert list(ShardedStream(lambda sizes: sizes, {"sizes": (1, 2)})) == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shards": {"a": [1, 2], "b": [1, 2, 3], "c": (1,)}}, ValueError, "'a' has 2, 'b' has 3. Make a tuple"),
        ({"shards": []}, ValueError, "shards is empty"),
        ({"shards": {"files": []}}, ValueError, "shards is empty"),
        ({"shards": range(1 << 40)}, ValueError, "at most 8388608"),
        ({"shards": "data/*.txt"}, TypeError, "got str"),
        ({"shards": {"a.txt", "b.txt"}}, TypeError, "same order in every process.*got set"),
        ({"shards": iter([1])}, TypeError, "got list_iterator"),
        ({"shards": {1: [1]}}, TypeError, "strings"),
        ({"read": SHARDS}, TypeError, "read must be a function"),
        ({"buffer_size": -1}, ValueError, "buffer_size must not be negative"),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
        ({"rank": 1}, ValueError, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank=2 and world_size=2"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ShardedStream(**{"read": generate, "shards": SHARDS} | arguments)


def reader_of(shard):
    yield shard, get_worker_info().seed


@pytest.mark.parametrize("method", ["thread", "multiprocessing"])
def test_shards_are_dealt_evenly_over_ranks_and_workers(method):
    streams = [ShardedStream(reader_of, range(20), shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    ranks = [flat(load(stream, num_workers=2, worker_method=method)) for stream in streams]
    assert sorted(shard for shard, _ in flat(ranks)) == list(range(20))
    assert [[count for _, count in sorted(Counter(seed for _, seed in rank).items())] for rank in ranks] == [
        [4, 3],
        [4, 3],
        [3, 3],
    ]


def test_too_few_shards_warn_in_the_main_process():
    with pytest.warns(UserWarning, match=r"fewer shards \(3\) than workers \(4: 2 on each of 2 ranks\)") as caught:
        list(load(ShardedStream(generate, SHARDS[:3], rank=0, world_size=2), num_workers=2))
    assert [warning.filename for warning in caught if "fewer" in str(warning.message)] == [__file__]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ShardedStream")
        list(load(ShardedStream(generate, SHARDS[:2], rank=0, world_size=2)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_each_epoch_has_its_own_order_with_or_without_set_epoch(options):
    def build():
        return load(ShardedStream(generate, SHARDS, shuffle=True, buffer_size=3), **options)

    with build() as following, build() as told:
        orders = [flat(following) for _ in range(3)]
        assert len(set(map(tuple, orders))) == 3
        assert all(sorted(order) == EVERYTHING for order in orders)
        for epoch in (2, 2, 0):
            told.dataset.set_epoch(epoch)
            assert flat(told) == orders[epoch]


def test_set_epoch_after_iter_counts_without_workers():
    early, late = (load(ShardedStream(generate, SHARDS, shuffle=True)) for _ in range(2))
    iterator = iter(late)
    early.set_epoch(3), late.set_epoch(3)
    assert list(iterator) == list(early)


def test_an_interrupted_epoch_keeps_its_order_whatever_epoch_is_set():
    def build():
        return load(ShardedStream(generate, SHARDS, shuffle=True), num_workers=3, worker_method="thread")

    head, state = cut(build(), 1)
    loader = resumed(build(), state)
    loader.dataset.set_epoch(5)
    assert head + list(loader) == list(build())


@pytest.mark.slow
@given(
    sizes=st.lists(st.integers(0, 9), min_size=1, max_size=7),
    read=st.sampled_from([generate, seek, scramble, augment, seek_and_augment]),
    buffer_size=st.sampled_from([0, 1, 4, 50]),
    workers=st.sampled_from([0, 0, 2]),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 4),
            "drop_last": st.booleans(),
            "snapshot_every_n_steps": st.sampled_from(["auto", 3, None]),
            "seed": st.sampled_from([None, 5]),
        }
    ),
    persistent=st.booleans(),
    cuts=st.lists(st.integers(0, 6), min_size=1, max_size=2),
)
def test_a_resume_is_exact(sizes, read, buffer_size, workers, options, persistent, cuts):
    def build(seed):
        seed_all(seed)
        stream = ShardedStream(read, shards_of(sizes), shuffle=True, buffer_size=buffer_size)
        return load(stream, num_workers=workers, persistent_workers=persistent and workers > 0, **options)

    def batches_of(loader):
        return (batch for _ in range(loader.epoch, 2) for batch in loader)

    with build(0) as loader:
        expected = list(batches_of(loader))
    found, state = [], {}
    for start, count in enumerate([*cuts, None]):
        with resumed(build(start if found else 0), state) as loader:
            found += itertools.islice(batches_of(loader), count)
            state = through_disk(loader.state_dict())
    assert found == expected


def test_a_random_reader_and_the_program_do_not_disturb_each_other():
    def train(loader, batches=None):
        for batch in itertools.islice(loader, batches):
            random.random()
            yield from batch

    def build():
        seed_all(0)
        return load(ShardedStream(scramble, shards_of([30, 30])))

    loader = build()
    head = list(train(loader, 9))
    assert head + list(train(resumed(build(), loader.state_dict()))) == flat(build())
    iterator, before = iter(load(ShardedStream(augment, SHARDS))), global_states()
    assert len(list(iterator)) == 13
    assert global_states() == before


@pytest.mark.parametrize("kind", [StatefulDataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_reader_draws_other_numbers_in_each_shard_and_epoch(kind, options):
    seed_all(0)
    loader = kind(ShardedStream(augment, SHARDS), 5, collate_fn=list, **options)
    assert len({noise for _ in range(3) for _, noise in flat(loader)}) == 75


class Spy:
    """A `read` that records the shards opened and the samples read. Its samples are large, so snapshots lag."""

    def __init__(self, seeks):
        self.seeks, self.opened, self.samples = seeks, [], 0

    def __call__(self, shard):
        self.opened.append(shard)
        return Cursor(shard, self.sample) if self.seeks else map(self.sample, shard)

    def __deepcopy__(self, memo):
        return self  # so that it also sees what thread workers do

    def sample(self, item):
        self.samples += 1
        return f"{item:4000}"


@pytest.mark.slow
@pytest.mark.parametrize("seeks", [False, True])
def test_a_resume_opens_no_finished_shard(seeks):
    shards = shards_of([21] * 4)
    for batches in range(1, 43):
        before, after = Spy(seeks), Spy(seeks)
        threads = {"num_workers": 1, "worker_method": "thread"}
        head, state = cut(load(ShardedStream(before, shards, buffer_size=20), **threads), batches)
        tail = list(resumed(load(ShardedStream(after, shards, buffer_size=20), **threads), state))
        assert sorted(map(int, flat(head + tail))) == list(range(84))
        read = 2 * batches + 19
        assert after.opened == [shard for shard in shards if shard.stop >= read]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "worker_method": "thread", "persistent_workers": True}])
def test_a_resume_at_the_end_of_an_epoch_opens_only_the_first_shard_for_its_check(options):
    loader, spy = load(ShardedStream(Spy(False), SHARDS), **options), Spy(False)
    _, state = cut(loader, 13)
    assert list(resumed(load(ShardedStream(spy, SHARDS), **options), state)) == []
    assert set(spy.opened) == {SHARDS[0]}


def test_the_cost_of_a_resume_does_not_grow_with_the_position():
    def cost(batches):
        spy = Spy(seeks=True)
        _, state = cut(load(ShardedStream(Spy(True), [range(10_000)], buffer_size=8), 10), batches)
        next(iter(resumed(load(ShardedStream(spy, [range(10_000)], buffer_size=8), 10), state)))
        return spy.samples, round(len(json.dumps(body(state)["user"])), -2)

    assert cost(2) == cost(900)
    assert cost(900)[0] == 20  # the next batch, and the last one for the check


def test_the_state_does_not_list_the_shards():
    _, state = cut(load(ShardedStream(range, range(1, 50_000), shuffle=True)), 1)
    assert len(json.dumps(body(state)["user"])) < 600


def test_the_buffer_mixes_evenly():
    stream, firsts = ShardedStream(generate, [range(4)], buffer_size=4), []
    for epoch in range(1200):
        stream.set_epoch(epoch)
        firsts.append(tuple(stream))
    assert all(20 < firsts.count(order) < 85 for order in itertools.permutations(range(4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shards": SHARDS[:5]}, "number of shards was 6.*is 5 now"),
        ({"shards": SHARDS[::-1]}, "checksum of the shards"),
        ({"shuffle": True}, "was unshuffled.*is shuffled now"),
        ({"seed": 1}, "stream's seed was 0.*is 1 now"),
        ({"buffer_size": 9}, "buffer_size was 0.*is 9 now"),
        ({"rank": 1}, "from rank 0 of 2, and this is rank 1 of 2"),
    ],
)
def test_another_streams_state_is_refused_at_once(change, message):
    arguments = {"read": generate, "shards": SHARDS, "rank": 0, "world_size": 2}
    _, state = cut(load(ShardedStream(**arguments)), 1)
    with pytest.raises(StateError, match=message):
        load(ShardedStream(**arguments | change)).load_state_dict(state)


def test_files_may_move_if_their_directory_is_a_shared_argument(tmp_path):
    def build(root):
        shards = {"root": tmp_path / root, "name": ["a.jsonl", "b.jsonl"]}
        return load(ShardedStream(lambda root, name: JsonLines(root / name), shards))

    (tmp_path / "old").mkdir()
    (tmp_path / "old/a.jsonl").write_text("0\n1\n2\n")
    (tmp_path / "old/b.jsonl").write_text("3\n4\n")
    head, state = cut(build("old"), 1)
    (tmp_path / "old").rename(tmp_path / "new")
    assert flat(head + list(resumed(build("new"), state))) == list(range(5))


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (reversed, r"range\(0, 5\) begins with another sample"),
        (lambda shard: shard[:3], "replaying 4 samples of .* it ended after 3"),
    ],
)
@pytest.mark.filterwarnings("ignore:This resume is not exact, by its own check")
def test_a_shard_that_reads_differently_is_noticed(read, message):
    _, state = cut(load(ShardedStream(generate, SHARDS)), 2)
    with pytest.raises(StateError, match=message):
        list(resumed(load(ShardedStream(read, SHARDS)), state))
    with pytest.warns(ResumeWarning, match=message):
        assert list(resumed(load(ShardedStream(read, SHARDS), resume="best_effort"), state))


def outcomes(loader):
    iterator = iter(loader)
    while True:
        try:
            yield next(iterator)[0]
        except StopIteration:
            return
        except ValueError:
            yield "error"


@pytest.mark.parametrize(
    ("read", "expected"),
    [(JsonLines, [0, "error", 2, 3, 4]), (lambda path: (row for row in JsonLines(path)), [0, "error", 3, 4])],
)
def test_an_error_costs_a_seeking_reader_one_line_and_a_generator_its_shard(tmp_path, read, expected):
    paths = [tmp_path / "a", tmp_path / "b"]
    paths[0].write_text("0\n?\n2\n")
    paths[1].write_text("3\n4\n")
    for done in range(1, len(expected)):
        loader = load(ShardedStream(read, paths), 1)
        head = list(itertools.islice(outcomes(loader), done))
        tail = list(outcomes(resumed(load(ShardedStream(read, paths), 1), loader.state_dict())))
        assert (head, tail) == (expected[:done], expected[done - (head[-1] == "error") :])  # A resume retries it.


def with_a_bad_line(folder):
    (folder / "a").write_text("".join("?\n" if row in (6, 7) else f"{row}\n" for row in range(14)))
    (folder / "b").write_text("14\n15\n")
    return [folder / "a", folder / "b"]


@pytest.mark.parametrize(
    "wrap", [lambda stream: stream, lambda stream: nodes.Mapper(nodes.IterableWrapper(stream), int)]
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"snapshot_every_n_steps": 0}])
def test_a_bad_line_costs_a_batch_none_of_its_other_rows(tmp_path, wrap, options):
    def build():
        return StatefulDataLoader(wrap(ShardedStream(JsonLines, paths)), 4, collate_fn=list, **options)

    paths = with_a_bad_line(tmp_path)
    loader = build()
    batches = iter(loader)
    assert next(batches) == [0, 1, 2, 3]
    for _ in range(2):
        with pytest.raises(ValueError, match="expected one JSON value"):
            next(batches)
    state = through_disk(loader.state_dict())
    assert list(batches) == [[4, 5, 8, 9], [10, 11, 12, 13], [14, 15]]
    batches = iter(resumed(build(), state))
    for line in 7, 8:  # The state is that of the last batch, so both are tried again.
        with pytest.raises(ValueError, match=f"line {line}: expected"):
            next(batches)
    assert list(batches) == [[4, 5, 8, 9], [10, 11, 12, 13], [14, 15]]


def test_the_rows_of_a_failed_batch_move_to_other_ranks(tmp_path):
    paths = with_a_bad_line(tmp_path)
    loader = StatefulDataLoader(ShardedStream(JsonLines, paths), 4, collate_fn=list)
    batches = iter(loader)
    next(batches)
    for _ in range(2):
        with pytest.raises(ValueError, match="expected one JSON value"):
            next(batches)
    streams = [ShardedStream(JsonLines, paths, rank=rank, world_size=2) for rank in range(2)]
    ranks = [resumed(StatefulDataLoader(stream, None), loader.state_dict()) for stream in streams]
    assert sorted(flat(support.rows_in(support.outcomes(rank)) for rank in ranks)) == [4, 5, *range(8, 16)]


def test_a_killed_worker_changes_nothing(tmp_path):
    def read(shard):
        for item in shard:
            if item == 17 and (tmp_path / "armed").exists():
                (tmp_path / "armed").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            yield item, random.random()

    def run():
        return list(load(ShardedStream(read, SHARDS, shuffle=True, buffer_size=3), num_workers=2, seed=1))

    expected = run()
    (tmp_path / "armed").touch()
    assert run() == expected
    assert not (tmp_path / "armed").exists()


def test_it_works_in_torchs_loader_and_without_any():
    stream = ShardedStream(seek, SHARDS, shuffle=True, buffer_size=4)
    assert sorted(torch.utils.data.DataLoader(stream, None, num_workers=2)) == EVERYTHING
    first, second = iter(stream), iter(pickle.loads(pickle.dumps(copy.deepcopy(stream))))
    head = list(itertools.islice(first, 9))
    second.load_state_dict(through_disk(first.state_dict()))
    assert head + list(second) == head + list(first) == list(stream)
    with pytest.raises(StateError, match="Build the stream as it was"):
        iter(ShardedStream(seek, SHARDS)).load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="it lacks"):
        second.load_state_dict({})
