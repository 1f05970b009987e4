"""Datasets that save the global generators in their own state, as those written for torchdata do."""

import pickle

import pytest
import torch

from stateful_dataloader import StateError, StatefulDataLoader
from tests import data
from tests.support import cut, epochs, global_states, plain, resumed, seed_all, take, through_disk


class Opaque(data.Numbers):
    """Saves the generators in a form that the loader cannot recognise."""

    def state_dict(self):
        return {"generators": pickle.dumps(data.read_generators())}

    def load_state_dict(self, state):
        data.write_generators(pickle.loads(state["generators"]))


class Nested(data.SavesGenerators):
    def state_dict(self):
        return {"parts": [(0, super().state_dict())]}

    def load_state_dict(self, state):
        super().load_state_dict(state["parts"][0][1])


class Staged(data.DefersGenerators):
    """Has a setting that the trainer changes, so the main process's copy really has to be loaded."""

    stage = 0

    def sample(self, *fields):
        return super().sample(*fields, self.stage)

    def state_dict(self):
        return super().state_dict() | {"stage": self.stage}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.stage = state["stage"]


KINDS = [data.SavesGenerators, data.DefersGenerators, Nested, Opaque]


def reseed(worker):
    seed_all(100 + worker)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batches", [0, 1, 2])
@pytest.mark.parametrize("options", [{}, {"persistent_workers": True, "worker_init_fn": reseed}, {"seed": 1}])
def test_workers_that_had_yet_to_deliver_keep_their_own_seeds(kind, batches, options):
    def build():
        return StatefulDataLoader(kind(9, noisy=True), None, num_workers=3, **options)

    with build() as loader:
        iterator = iter(loader)
        take(iterator, batches)
        data.noise()
        state = through_disk(loader.state_dict())
        expected = [plain(iterator), plain(loader)]
    seed_all(5)
    before = global_states()
    with resumed(build(), state) as loader:
        assert global_states() == before
        assert epochs(loader, 2) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_saved_workers_that_finish_inline_keep_their_own_seeds_too(kind):
    loader = StatefulDataLoader(kind(9, noisy=True), None, num_workers=3)
    iterator = iter(loader)
    take(iterator, 1)
    state = loader.state_dict()
    assert plain(resumed(StatefulDataLoader(kind(9, noisy=True), None), state)) == plain(iterator)


@pytest.mark.slow
@pytest.mark.parametrize("batches", [1, None])
def test_a_main_copy_that_really_has_changed_is_loaded_without_its_generators(batches):
    loader = StatefulDataLoader(Staged(9, noisy=True), None, num_workers=3)
    loader.dataset.stage = 1
    iterator = iter(loader)
    take(iterator, batches)
    loader.dataset.stage = 2
    state = through_disk(loader.state_dict())
    expected = ([plain(iterator)] if batches else []) + epochs(loader, 2)
    seed_all(5)
    second = resumed(StatefulDataLoader(Staged(9, noisy=True), None, num_workers=3), state)
    assert epochs(second, len(expected)) == expected


@pytest.mark.parametrize("kind", [data.SavesGenerators, data.DefersGenerators, Nested])
@pytest.mark.parametrize("seed", [None, 1])
def test_without_workers_they_are_restored_before_anything_has_drawn(kind, seed):
    def build():
        return StatefulDataLoader(kind(6, noisy=True), 2, shuffle=kind is not data.DefersGenerators, seed=seed)

    loader = build()
    iterator = iter(loader)
    data.noise()
    state = through_disk(loader.state_dict())
    expected = [plain(iterator), plain(loader)]
    seed_all(5)
    assert epochs(resumed(build(), state), 2) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_without_workers_a_state_from_before_the_first_epoch_restores_them(kind):
    def build():
        return StatefulDataLoader(kind(6, noisy=True), 2, shuffle=kind is not data.DefersGenerators)

    loader = build()
    state = through_disk(loader.state_dict())
    expected = epochs(loader, 2)
    seed_all(5)
    assert epochs(resumed(build(), state), 2) == expected
    if kind is not Opaque:
        assert epochs(resumed(loader, state), 2) == expected


def test_a_copy_of_a_generator_that_the_dataset_keeps_is_data_and_is_restored():
    class Remembers(data.Numbers):
        def __init__(self):
            super().__init__(6)
            self.generator = torch.get_rng_state()

        def __getitem__(self, index):
            return torch.rand(1, generator=torch.Generator().set_state(self.generator)) + index

        def state_dict(self):
            return {"generator": self.generator}

        def load_state_dict(self, state):
            self.generator = state["generator"]

    loader = StatefulDataLoader(Remembers(), num_workers=1)
    expected = plain(loader)
    seed_all(5)
    assert plain(resumed(StatefulDataLoader(Remembers(), num_workers=1), loader.state_dict())) == expected


def test_a_load_that_is_refused_leaves_the_generators_alone():
    class Refuses(Opaque):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            raise KeyError("no")

    _, state = cut(StatefulDataLoader(Opaque(4), 2), 3)
    seed_all(5)
    before = global_states()
    with pytest.raises(StateError, match="refused"):
        StatefulDataLoader(Refuses(4), 2).load_state_dict(state)
    assert global_states() == before


@pytest.mark.slow
@pytest.mark.parametrize("into_next_epoch", [None, 0, 1])
@pytest.mark.parametrize("first_noisy_lap", [0, 1])
@pytest.mark.parametrize("seed", [None, 11])
@pytest.mark.parametrize("kind", [data.DefersGenerators, data.RewindsWithGenerators])
def test_the_saved_generators_never_undo_the_next_epochs_seeding(kind, seed, first_noisy_lap, into_next_epoch):
    class Warmed(kind):
        def sample(self, item, lap):
            self.noisy = lap >= first_noisy_lap
            return super().sample(item, lap)

    def build():
        return StatefulDataLoader(Warmed(6), None, num_workers=2, persistent_workers=True, seed=seed)

    seed_all(0)
    with build() as loader:
        epochs(loader, 1)
        rest = loader
        if into_next_epoch is not None:
            rest = iter(loader)
            take(rest, into_next_epoch)
        state = through_disk(loader.state_dict())
        expected = [plain(rest), plain(loader)]
    seed_all(1)
    with resumed(build(), state) as loader:
        assert epochs(loader, 2) == expected
