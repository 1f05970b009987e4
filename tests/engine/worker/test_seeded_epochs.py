"""A stream that saves the global generators, on persistent workers, resumed around the turn of an epoch."""

import pytest

from stateful_dataloader import StatefulDataLoader
from tests import data
from tests.support import epochs, plain, resumed, seed_all, take, through_disk


class RewindsWithGenerators(data.Rewinding):
    """Like `DefersGenerators`, it sets them only when it is next iterated."""

    generators = None

    def __iter__(self):
        if self.generators:
            data.write_generators(self.generators)
        self.generators = None
        return super().__iter__()

    def state_dict(self):
        return super().state_dict() | {"generators": data.read_generators()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.generators = state["generators"]


@pytest.mark.parametrize("into_next_epoch", [None, 0, 1])
@pytest.mark.parametrize("first_noisy_lap", [0, 1])
@pytest.mark.parametrize("seed", [None, 11])
@pytest.mark.parametrize("kind", [data.DefersGenerators, RewindsWithGenerators])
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
