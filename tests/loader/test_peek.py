"""`peek()` runs copies, which must leave the real objects, their files and the loop as they are."""

import functools
import gc
import itertools
import random
import sqlite3
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset
from torch.utils.data import DataLoader as TorchLoader

from stateful_dataloader import DataLoader, ResumeWarning, StateError
from tests import data
from tests.support import cut, global_states, plain, resumed, seed_all, take

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")


class Lazy(data.Numbers):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(np.random.randint(1 << 30))
        return torch.tensor(self.rng.random())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_does_not_run_the_datasets_finalizer(workers, tmp_path):
    class InFile(Lazy):
        def __getitem__(self, index):
            return super().__getitem__(index) + len(self.path.read_text())

        def __del__(self):
            self.path.unlink()

    dataset = InFile(4)
    dataset.path = tmp_path / "rows"
    dataset.path.write_text("a")
    loader = DataLoader(dataset, num_workers=workers)
    peeked = loader.peek().tolist()
    gc.collect()
    assert plain(loader)[0] == peeked
    assert dataset.path.exists()


def test_in_mid_epoch_a_sample_is_loaded_once():
    class Scaled(data.Numbers):
        rows = torch.full((3, 1), 255.0)

        def __getitem__(self, index):
            return self.rows[index].div_(255)

    batches = iter(loader := DataLoader(Scaled(3), None))
    next(batches)
    assert loader.peek().tolist() == [1]
    assert plain(batches) == [[1], [1]]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("uniform", [random.uniform, np.random.uniform])
def test_a_copy_draws_from_the_global_generator_behind_a_held_function(uniform, seed):
    class Holding(data.Numbers):
        def __getitem__(self, index):
            return self.uniform(0, 1)

    loader = DataLoader(Holding(4), 2, seed=seed)
    loader.dataset.uniform = uniform
    plain(loader)
    assert loader.peek().tolist() == plain(loader)[0]


class Widening:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([[0, self.epoch]] * 2)


def test_the_generators_that_a_capped_epoch_made_are_made_again_before_the_next():
    def build():
        seed_all(0)
        return DataLoader(ConcatDataset([Lazy(1), Lazy(1)]), batch_sampler=Widening())

    def next_epoch(loader):
        loader.set_epoch(1)
        return plain(loader)

    take(loader := build(), 1)
    state = loader.state_dict()
    expected = next_epoch(loader)
    assert next_epoch(resumed(build(), state)) == expected


def test_a_look_after_a_load_that_makes_one_is_warned_of():
    def build():
        return DataLoader(ConcatDataset([Lazy(4), Lazy(4)]), 2)

    loader = resumed(build(), cut(build(), 2)[1])
    take(loader, 1)
    with pytest.warns(ResumeWarning, match="made the generator dataset/datasets/1/rng"):
        iter(loader)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_with_torchs_global_generator_given(workers):
    def run(peeks):
        seed_all(0)
        loader = DataLoader(data.Numbers(6, noisy=True), 2, True, generator=torch.manual_seed(9), num_workers=workers)
        batches, found = loader.cycle(), []
        for _ in range(7):
            peeked = peeks and loader.peek().tolist()
            found.append(next(batches).tolist())
            assert peeked in (False, found[-1])
        return found, global_states()

    assert run(True) == run(False)


def test_a_key_that_is_renamed_after_a_peek_reaches_the_next_batch():
    class Named(data.Numbers):
        def __getitem__(self, index):
            return dict(self.columns)

    (dataset := Named(4)).columns = {"old": 1}
    batches = iter(loader := DataLoader(dataset, None))
    next(batches), loader.peek()
    dataset.columns["new"] = dataset.columns.pop("old")
    assert next(batches) == {"new": 1}


def test_the_loop_gets_the_batch_that_was_peeked_at_though_the_dataset_has_changed_since(caplog):
    class ReadsOn(data.Numbers):
        rows = itertools.count()

        def __getitem__(self, index):
            return next(self.rows)

    batches = iter(loader := DataLoader(ReadsOn(4), None))
    next(batches), loader.peek()
    loader.dataset.step = 1
    assert list(batches) == [1, 2, 3]
    assert "made a batch early" in caplog.text


class Scaled(data.Numbers):
    scale = 1

    def __getitem__(self, index):
        return self.scale * index + random.random()


@pytest.mark.parametrize("peeks_again", [False, True])
def test_a_change_to_the_dataset_after_a_peek_reaches_the_next_batch(peeks_again):
    def run(peeks):
        seed_all(0)
        loader, seen = DataLoader(Scaled(12), 2, shuffle=True), []
        for batch in loader:
            assert not (peeks and peeks_again and seen) or plain(batch) == expected  # noqa: F821
            seen.append(plain(batch))
            peeks and loader.peek()
            loader.dataset.scale += 1
            expected = peeks and peeks_again and plain(loader.peek())  # noqa: F841
        return seen

    assert run(True) == run(False)


class ShufflesItsHalves:
    def __init__(self):
        self.order = np.arange(8)
        self.halves = self.order[:4], self.order[:3:-1]

    def __iter__(self):
        for half in self.halves:
            np.random.shuffle(half)
        return iter(self.order.tolist())


def test_a_copys_views_share_its_array():
    seed_all(0)
    loader = DataLoader(range(8), 8, sampler=ShufflesItsHalves())
    for _ in range(2):
        assert plain([loader.peek()]) == plain(loader) != [list(range(8))]


class Counts(DataLoader):
    def __iter__(self):
        for step, batch in enumerate(super().__iter__()):
            yield batch + 100 * step


class ReadsAhead(DataLoader):
    def __iter__(self):
        for batch, _ in itertools.pairwise(super().__iter__()):
            yield batch


class ReadsAheadAndCopies(ReadsAhead):
    def __iter__(self):
        yield from map(torch.clone, super().__iter__())


class CountsOnItself(DataLoader):
    step = 0

    def __iter__(self):
        for batch in super().__iter__():
            self.step += 1
            yield batch + 100 * self.step + random.random()


@pytest.mark.parametrize("kind", [Counts, ReadsAheadAndCopies])
def test_a_subclasss_iterator_that_keeps_something_between_batches_is_warned_of(kind):
    batches = iter(loader := kind(range(8)))
    next(batches)
    with pytest.warns(ResumeWarning, match=f"the iterator of {kind.__name__} keeps something"):
        loader.peek()


@pytest.mark.parametrize("kind", [CountsOnItself, ReadsAhead])
def test_one_that_keeps_it_on_the_loader_or_only_reads_ahead_is_peeked_at_exactly(kind):
    batches = iter(loader := kind(range(8), shuffle=True))
    next(batches)
    assert plain(loader.peek()) == plain(next(batches))


class Lines(torch.utils.data.IterableDataset):
    """Its state leaves out the file's position, so only a copy can be read from without harm."""

    def __init__(self, handle):
        self.handle, self.lock = handle, threading.Lock()

    def __iter__(self):
        with self.lock:
            yield from map(int, iter(self.handle.readline, self.handle.read(0)))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_a_copy_has_locks_and_files_of_its_own(mode, tmp_path):
    (path := tmp_path / "lines").write_text("0\n1\n2\n")
    with path.open(mode) as file:
        file.readline()
        loader = DataLoader(Lines(file), None)
        with loader.dataset.lock:
            assert loader.peek() == 1
        assert list(loader) == [1, 2]


def test_a_dataset_with_state_that_cannot_be_copied_is_refused_between_epochs():
    dataset = data.Counting(4)
    dataset.connection = sqlite3.connect(":memory:")
    loader = DataLoader(dataset)
    with pytest.raises(StateError, match="__deepcopy__"):
        loader.peek()
    assert plain(loader) == plain(DataLoader(data.Counting(4)))
    dataset.connection.close()


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.sampler))


class KeepsItsIterator(DataLoader):
    def __init__(self, wrap, **options):
        super().__init__(range(8), 2, **options)
        vars(self)["batch_sampler"] = Repeated(self.batch_sampler)
        self.iterator = wrap(super().__iter__())

    def __iter__(self):
        return (next(self.iterator) + 100 for _ in range(4))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_that_keeps_one_iterator(workers):
    with KeepsItsIterator(iter, num_workers=workers) as loader:
        batches = iter(loader)
        found = [(loader.peek().tolist(), next(batches).tolist()) for _ in range(4)]
    assert found == [(batch, batch) for batch in plain(TorchLoader(range(100, 108), 2))]


@pytest.mark.parametrize("wrap", [lambda batches: (batch for batch in batches), functools.partial(map, abs)])
def test_one_that_keeps_it_inside_another_is_refused_and_loses_nothing(wrap):
    loader = KeepsItsIterator(wrap)
    with pytest.raises(StateError, match="attribute 'iterator'"):
        loader.peek()
    assert plain(loader) == plain(TorchLoader(range(100, 108), 2))


SCALE = {"of all": 1}


class Visited(data.Numbers):
    def __getitem__(self, index):
        return SCALE["of all"] * self.weights[index] + self.offset


@pytest.mark.parametrize("change", ["global", "class", "array"])
def test_so_does_a_change_to_what_it_reads(change, monkeypatch):
    dataset = Visited(4)
    dataset.weights = np.ones(2000, int)
    monkeypatch.setattr(Visited, "offset", 0, raising=False)
    batches = iter(loader := DataLoader(dataset, None))
    assert next(batches) == loader.peek() == 1
    if change == "array":
        dataset.weights += 1
    else:
        monkeypatch.setitem(SCALE, "of all", 2) if change == "global" else monkeypatch.setattr(Visited, "offset", 1)
    assert next(batches) == loader.peek() == next(batches) == 2


class ShufflesInPlace:
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        np.random.shuffle(self.indices)
        return iter(list(map(int, self.indices)))


@pytest.mark.parametrize("kind", [list, np.array])
def test_at_every_step_over_a_sampler_that_shuffles_what_its_dataset_holds(kind, caplog):
    def run(peeks):
        seed_all(0)
        dataset = data.Numbers(6)
        dataset.order = kind(range(6))
        loader = DataLoader(dataset, 2, sampler=ShufflesInPlace(dataset.order))
        steps = [(batch.tolist(), peeks and loader.peek().tolist()) for _ in range(3) for batch in loader]
        return map(list, zip(*steps, strict=True))

    (batches, peeked), (expected, _) = run(True), run(False)
    assert batches == expected
    assert peeked[:-1] == batches[1:]
    assert not caplog.text


def test_a_dataset_that_changes_its_samples_as_they_are_read_is_warned_of():
    class Doubles(data.Numbers):
        def __getitem__(self, index):
            self.samples[index] *= 2
            return self.samples[index]

    dataset = Doubles(4)
    dataset.samples = np.ones((4, 2))
    with pytest.warns(ResumeWarning, match=r"peek\(\) has changed the dataset"):
        DataLoader(dataset).peek()


def test_an_attribute_of_the_loader_that_cannot_be_copied_is_no_obstacle():
    loader = DataLoader(range(4), 2)
    loader.notes = [("views", {}.values())]
    assert loader.peek().tolist() == [0, 1]
