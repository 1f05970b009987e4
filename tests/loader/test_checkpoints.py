"""What a state means, when it can be taken, and what a load refuses."""

import copy
import itertools
import json
import logging
import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from stateful_dataloader import ResumeWarning, StateError, StatefulDataLoader
from tests import data
from tests.support import ROOT, cut, epochs, indices, plain, resumed, seed_all, take, through_disk

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


class Metered(data.Numbers):
    """Counts, across processes, the samples that are loaded."""

    def __init__(self, length):
        super().__init__(length)
        self.loaded = multiprocessing.Array("i", length)

    def sample(self, index, *fields):
        self.loaded[index] += 1
        return super().sample(index, *fields)


class MeteredStream(data.Rewinding):
    def __init__(self, length, padding=0):
        super().__init__(length)
        self.reads, self.snapshots = multiprocessing.Value("i"), multiprocessing.Value("i")
        self.padding = bytes(padding)

    def sample(self, *fields):
        with self.reads.get_lock():
            self.reads.value += 1
        return super().sample(*fields)

    def state_dict(self):
        self.snapshots.value += 1
        return super().state_dict() | {"padding": self.padding}


@pytest.mark.slow
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("kind", [data.Counting, data.Deferred, data.Stream])
@pytest.mark.parametrize("batches", [None, 0, 3, 99])
def test_a_state_is_a_json_value_that_loads_any_number_of_times_and_is_given_back(kind, options, batches):
    def build():
        return StatefulDataLoader(kind(20, noisy=bool(options)), 2, **options)

    loader = build()
    iterator = None if batches is None else iter(loader)
    take([] if iterator is None else iterator, batches or 0)
    state = loader.state_dict()
    text = json.dumps(state, sort_keys=True)
    expected = ([plain(iterator)] if batches in (0, 3) else []) + epochs(loader, 1)
    children = multiprocessing.active_children()
    assert resumed(build(), state).state_dict() == state
    assert set(multiprocessing.active_children()) <= set(children)
    for source in (state, json.loads(text)):
        assert epochs(resumed(loader, source), len(expected)) == expected
    assert json.dumps(state, sort_keys=True) == text


@pytest.mark.parametrize("options", WORKERS)
def test_after_a_break_iter_starts_the_next_epoch_but_an_earlier_state_continues(options):
    def build():
        seed_all(0)
        return StatefulDataLoader(range(12), 2, shuffle=True, **options)

    first, second = epochs(build(), 2)
    loader = build()
    take(loader, 2)
    state = loader.state_dict()
    assert plain(loader) == second
    assert epochs(resumed(build(), state), 2) == [first[2:], second]


def test_the_state_follows_the_newest_iterator():
    loader = StatefulDataLoader(range(12), 2, shuffle=True)
    older, newer = iter(loader), iter(loader)
    take(newer, 2)
    next(older)
    state = loader.state_dict()
    assert plain(resumed(StatefulDataLoader(range(12), 2, shuffle=True), state)) == plain(newer)


def test_states_taken_from_another_thread_agree_with_their_own_count():
    def build():
        return StatefulDataLoader(data.Rewinding(6000, noisy=True), 4)

    loader, states, done = build(), [], threading.Event()

    def save():
        while not done.wait(0.001):
            states.append(loader.state_dict())

    iterator = iter(loader)
    batches = take(iterator, 1)
    thread = threading.Thread(target=save)
    thread.start()
    batches += take(iterator, 1400)
    done.set()
    thread.join()
    batches += plain(iterator)
    assert len(states) > 3
    for state in states[:40]:
        loader = resumed(build(), state)
        count = loader.progress.batches
        assert take(loader, 2) == batches[count : count + 2]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [None, data.Shuffled(100), data.DeferredSampler(100)])
@pytest.mark.parametrize("resume", ["auto", "state"])
def test_resuming_a_map_style_dataset_loads_only_each_workers_last_batch_twice(sampler, workers, resume):
    if resume == "state" and type(sampler) is data.Shuffled:
        pytest.skip("It can only be replayed.")

    def build(dataset):
        return StatefulDataLoader(dataset, 5, sampler=copy.copy(sampler), num_workers=workers, resume=resume)

    first, state = cut(build(Metered(100)), 7)
    dataset = Metered(100)
    plain(resumed(build(dataset), state))
    once = indices(first if resume == "state" else first[: -max(1, workers)])
    assert list(dataset.loaded) == [index not in once for index in range(100)]


@pytest.mark.parametrize(
    ("interval", "padding", "snapshots", "replayed"),
    [("auto", 0, 48, 1), (1, 0, 48, 1), (10, 0, 5, 7), (None, 0, 0, 48), (0, 0, 0, 48), ("auto", 100_000, 7, 5)],
)
def test_the_snapshot_interval_trades_snapshots_for_replay(interval, padding, snapshots, replayed):
    def build(dataset):
        return StatefulDataLoader(dataset, None, num_workers=1, prefetch_factor=1, snapshot_every_n_steps=interval)

    dataset = MeteredStream(100, padding)
    _, state = cut(build(dataset), 48)
    # The rest: three of the main process's copy, one before `iter()`, and one of a prefetched batch.
    assert snapshots <= dataset.snapshots.value <= (snapshots and snapshots + 5)
    dataset = MeteredStream(100, padding)
    assert [sample[0] for sample in plain(resumed(build(dataset), state))] == list(range(48, 100))
    assert dataset.reads.value == 52 + replayed


def test_without_snapshots_a_used_dataset_is_refused():
    loader = StatefulDataLoader(data.Rewinding(9), snapshot_every_n_steps=None)
    iterator = iter(loader)
    state = loader.state_dict()
    take(iterator, 2)
    with pytest.raises(StateError, match="new dataset object"):
        plain(resumed(loader, state))


def test_unchanged_parts_of_a_state_are_not_sent_again():
    loader = StatefulDataLoader(MeteredStream(100, 1_000_000), None, num_workers=1, snapshot_every_n_steps=1)
    plain(loader)
    assert 0 < loader.stats().workers[0].delta_bytes < 100 * 300


class Unrepeatable(data.Stream):
    def __iter__(self):
        return (torch.tensor(list(os.urandom(8))) for _ in range(self.length))


class UnrepeatableSampler(data.Shuffled):
    def __iter__(self):
        return iter(sorted(range(self.length), key=lambda index: os.urandom(8)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("arguments", [(Unrepeatable(60), 2), (range(60), 2, False, UnrepeatableSampler(60))])
def test_a_replay_that_differs_is_an_error_with_remedies_or_a_warning_if_asked(arguments, workers):
    _, state = cut(StatefulDataLoader(*arguments, num_workers=workers), 4)
    with pytest.raises(StateError, match=r"state_dict.*seed=.*best_effort"):
        plain(resumed(StatefulDataLoader(*arguments, num_workers=workers), state))
    with pytest.warns(ResumeWarning, match="not exact"):
        assert plain(resumed(StatefulDataLoader(*arguments, num_workers=workers, resume="best_effort"), state))
    with pytest.raises(StateError, match="forbids replay"):
        StatefulDataLoader(*arguments, num_workers=workers, resume="state").load_state_dict(state)


def test_a_stream_that_has_become_shorter_is_an_error():
    _, state = cut(StatefulDataLoader(data.Stream(20), 2), 6)
    with pytest.raises(StateError, match="replaying 6 batches"):
        plain(resumed(StatefulDataLoader(data.Stream(8), 2), state))


def test_a_sampler_with_other_weights_is_an_error():
    def build(weights):
        return StatefulDataLoader(range(9), sampler=torch.utils.data.WeightedRandomSampler(weights, 50))

    with pytest.raises(StateError, match="another order"):
        plain(resumed(build([1] * 8 + [50]), cut(build([1] * 9), 3)[1]))


def test_a_long_replay_is_logged(caplog):
    _, state = cut(StatefulDataLoader(data.Stream(1100)), 1050)
    assert len(plain(resumed(StatefulDataLoader(data.Stream(1100)), state))) == 50
    assert "Replaying 1050 batches" in caplog.text


class Lossy(data.Deferred):
    def load_state_dict(self, state):
        self.waiting = state["cursor"] + 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("saved_with", ["replay", "auto"])
def test_replay_can_be_forced_on_a_dataset_whose_state_is_lossy(saved_with, workers):
    def build(resume):
        return StatefulDataLoader(Lossy(20), 2, num_workers=workers, resume=resume)

    first, state = cut(build(saved_with), 3)
    assert first + plain(resumed(build("replay"), state)) == plain(build("auto"))


@pytest.mark.slow
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("kind", [data.Numbers, data.Rewinding, data.Stream])
@pytest.mark.parametrize("length", [11, 12])
def test_the_last_batch_leaves_an_empty_pass_unless_that_is_skipped(kind, options, length, caplog):
    def build():
        return StatefulDataLoader(kind(length, noisy=True), 2, **options)

    loader, states = build(), []
    first = [(batch.tolist(), states.append(loader.state_dict()))[0] for batch in loader]
    after, second = loader.state_dict(), plain(loader)

    with caplog.at_level(logging.WARNING):
        loader = resumed(build(), states[-1])
        assert (loader.epoch, epochs(loader, 2), loader.epoch) == (0, [[], second], 2)
    assert "skip_finished_epoch" in caplog.text
    for state, skip in [(states[-1], True), (after, True), (after, False)]:
        loader = resumed(build(), state, skip_finished_epoch=skip)
        assert (loader.epoch, plain(loader)) == (1, second)
    loader = resumed(build(), states[-2], skip_finished_epoch=True)
    assert (loader.epoch, epochs(loader, 2)) == (0, [first[-1:], second])


class ByEpoch(data.Stream):
    epoch = calls = 0

    def set_epoch(self, epoch):
        self.epoch, self.calls = epoch, self.calls + 1

    def __iter__(self):
        for item in data.share(self.length):
            yield torch.tensor([item, self.epoch])


def distributed(**options):
    dataset = data.Numbers(24)
    return StatefulDataLoader(dataset, 2, sampler=DistributedSampler(dataset, 2, 0), **options)


def by_epoch(**options):
    return StatefulDataLoader(ByEpoch(12), 2, **options)


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("build", [distributed, by_epoch])
def test_the_saved_epoch_wins_only_while_its_pass_is_being_finished(build, options):
    loader, orders = build(**options), {}
    for epoch in (0, 3, 7):
        loader.set_epoch(epoch)
        assert loader.epoch == epoch
        orders[epoch] = plain(loader)
    assert orders[0] != orders[3] != orders[7]
    loader.set_epoch(3)
    _, state = cut(loader, 2)
    assert epochs(resumed(build(**options), state), 2) == [orders[3][2:], orders[3]]

    loader = resumed(build(**options), state)
    iterator = iter(loader)
    loader.set_epoch(7)
    assert (loader.epoch, plain(iterator), loader.epoch, plain(loader)) == (3, orders[3][2:], 7, orders[7])

    between = loader.state_dict()
    assert plain(resumed(build(**options), between)) == orders[7]
    loader = resumed(build(**options), between)
    iterator = iter(loader)
    (loader.sampler if build is distributed else loader.dataset).set_epoch(0)
    assert plain(iterator) == orders[0]


@pytest.mark.parametrize("build", [distributed, lambda: StatefulDataLoader(range(24), 2, shuffle=True, seed=0)])
def test_a_rollback_forgets_the_epoch_of_the_run_that_it_abandons(build):
    loader = build()
    loader.set_epoch(1)
    state, expected = loader.state_dict(), plain(loader)
    loader.set_epoch(2)
    assert plain(resumed(loader, state)) == expected


def test_set_epoch_may_follow_iter_in_every_epoch():
    def train(state):
        loader = resumed(StatefulDataLoader(data.Numbers(6, noisy=True), 3, seed=1), state)
        for epoch in range(loader.epoch, 3):
            iterator = iter(loader)
            loader.set_epoch(epoch)
            yield plain(iterator), loader.state_dict()

    seen, states = zip(*train({}), strict=True)
    assert seen[0] != seen[1]
    assert [batches for batches, _ in train(states[0])] == list(seen[1:])


@pytest.mark.parametrize(("workers", "shared"), [(0, False), (0, True), (1, True)])
def test_two_loaders_that_share_a_generator_resume_between_epochs(workers, shared):
    def train(states):
        options = {"num_workers": workers, "generator": torch.Generator() if shared else None}
        loaders = [resumed(StatefulDataLoader(data.Numbers(6, True), 2, True, **options), state) for state in states]
        for _ in range(loaders[0].epoch, 3):
            batches = [plain(pair) for pair in itertools.zip_longest(*loaders)]
            yield batches, [loader.state_dict() for loader in loaders]

    seen, states = zip(*train([{}, {}]), strict=True)
    assert [batches for batches, _ in train(states[0])] == list(seen[1:])


def test_a_state_taken_between_a_load_and_the_first_batch_is_the_loaded_one():
    loader = StatefulDataLoader(range(9), 2, shuffle=True, num_workers=1)
    plain(loader)
    state, expected = loader.state_dict(), plain(loader)
    iter(resumed(loader, state))
    assert (loader.state_dict(), plain(loader)) == (state, expected)


def test_set_epoch_is_never_called_unasked():
    loader = by_epoch()
    epochs(loader, 2)
    state = cut(loader, 2)[1]
    other = resumed(by_epoch(), state)
    epochs(other, 2)
    assert loader.dataset.calls == other.dataset.calls == 0


class Curriculum(data.Numbers):
    def __init__(self):
        self.length, self.level, self.secret = 6, 0, os.urandom(1)[0]

    def __getitem__(self, index):
        return torch.tensor([self.level, self.secret])

    def state_dict(self):
        return {"level": self.level, "secret": self.secret}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batches", [1, 99])
def test_what_the_user_does_to_the_dataset_between_epochs_resumes(workers, batches):
    def finish(loader, rest):
        rest = plain(rest)
        loader.dataset.level += 1
        return rest, plain(loader)

    loader = StatefulDataLoader(Curriculum(), num_workers=workers)
    loader.dataset.level = 5
    iterator = iter(loader)
    take(iterator, batches)
    other = resumed(StatefulDataLoader(Curriculum(), num_workers=workers), loader.state_dict())
    assert finish(other, other if batches == 1 else []) == finish(loader, iterator)


def test_a_change_to_the_dataset_in_mid_epoch_reaches_the_next_epochs_workers_only():
    loader = StatefulDataLoader(Curriculum(), num_workers=2)
    iterator = iter(loader)
    take(iterator, 1)
    loader.dataset.level = 5
    other = resumed(StatefulDataLoader(Curriculum(), num_workers=2), loader.state_dict())
    assert epochs(other, 2) == [plain(iterator), plain(loader)]


def test_a_sampler_that_adapts_to_training_resumes():
    class Adaptive:
        offset = count = 0

        def __iter__(self):
            while self.count < 40:
                self.count += 1
                yield (self.count + self.offset) % 50

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    def train(state):
        loader = resumed(StatefulDataLoader(range(50), 2, sampler=Adaptive(), num_workers=2), state)
        for batch in loader:
            loader.sampler.offset += int(batch.sum())
            yield batch.tolist(), loader.state_dict()

    batches, states = zip(*train({}), strict=True)
    assert [batch for batch, _ in train(states[5])] == list(batches[6:])


def test_the_object_is_restored_then_iterated_once_then_its_iterator_is_restored():
    calls = []

    class Iterator(data.Cursor):
        def load_state_dict(self, state):
            calls.append("iterator")
            super().load_state_dict(state)

    class Both(data.Stream):
        def __iter__(self):
            calls.append("iter")
            return Iterator(range(9))

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            calls.append("object")

    _, state = cut(StatefulDataLoader(Both(9), None, collate_fn=torch.tensor), 7)
    calls.clear()
    assert list(resumed(StatefulDataLoader(Both(9), None, resume="state"), state)) == [7, 8]
    assert calls == ["object", "iter", "iterator"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: StatefulDataLoader(data.Counting(21), 2, True), "length was 20 .* is 21"),
        (lambda: StatefulDataLoader(data.Counting(20), 2), "shuffled .* unshuffled"),
        (lambda: StatefulDataLoader(data.Stream(20), 2), "map-style .* iterable"),
        (lambda: StatefulDataLoader(data.Counting(20), 2, True, seed=4), "seed= was None .* is 4"),
        (lambda: StatefulDataLoader(data.Counting(20), 2, True, generator=torch.Generator()), "generator="),
        (lambda: StatefulDataLoader(data.Numbers(20), 2, True), "Numbers has no state_dict"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(build, message):
    _, state = cut(StatefulDataLoader(data.Counting(20), 2, True), 3)
    loader = build()
    iterator = iter(loader)
    take(iterator, 1)
    before = loader.state_dict()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == before
    assert len(plain(iterator)) == len(plain(build())) - 1


def test_a_stream_cannot_change_its_batch_size_within_an_epoch():
    with pytest.raises(StateError, match=r"was 2 .* is 3"):
        StatefulDataLoader(data.Stream(20), 3).load_state_dict(cut(StatefulDataLoader(data.Stream(20), 2), 1)[1])


def test_a_dataset_that_refuses_its_state_leaves_the_loader_as_it_was():
    class Refusing(data.Counting):
        def load_state_dict(self, state):
            raise KeyError("cursor")

    finished = StatefulDataLoader(data.Counting(4))
    plain(finished)
    loader = StatefulDataLoader(Refusing(4))
    with pytest.raises(StateError, match=r"refused.*cursor"):
        loader.load_state_dict(finished.state_dict())
    assert (loader.epoch, len(plain(loader))) == (0, 4)


def test_class_names_are_not_compared_and_an_empty_dict_is_no_state():
    class Renamed(data.Rewinding):
        pass

    first, state = cut(StatefulDataLoader(data.Rewinding(6)), 2)
    assert first + plain(resumed(StatefulDataLoader(Renamed(6)), state)) == plain(
        resumed(StatefulDataLoader(Renamed(6)), {})
    )


@pytest.mark.parametrize("options", WORKERS)
def test_an_iterator_from_before_a_load_raises(options):
    loader = StatefulDataLoader(range(8), **options)
    iterator = iter(loader)
    next(iterator)
    loader.load_state_dict(through_disk(loader.state_dict()))
    assert len(plain(loader)) == 7
    with pytest.raises(RuntimeError, match="before load_state_dict"):
        next(iterator)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": False, "persistent_workers": None},
        {"num_workers": True, "persistent_workers": 1},
        {"num_workers": np.int64(1), "persistent_workers": np.True_},
    ],
    ids=str,
)
def test_arguments_of_the_looser_types_that_torch_takes_give_a_state_that_loads(options):
    state = cut(StatefulDataLoader(range(6), 2, **options), 1)[1]
    assert plain(resumed(StatefulDataLoader(range(6), 2, **options), state)) == [[2, 3], [4, 5]]


@pytest.mark.parametrize(("line", "options"), [(0, {"num_workers": 1, "persistent_workers": True}), (1, {})])
def test_a_state_of_format_3_that_has_such_types_loads(line, options):
    state = json.loads((ROOT / "tests/fixtures/loose_types.jsonl").read_text().splitlines()[line])
    assert plain(resumed(StatefulDataLoader(range(6), 2, seed=1, **options), state)) == [[2, 3], [4, 5]]
