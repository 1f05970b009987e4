"""All the randomness of the main process.

The first epoch draws its base seed and its shuffle from torch's global generator, as torch does. Later epochs draw
from a copy of it, which is in the checkpoint, so they do not depend on what the model drew meanwhile. They still
advance the global generator as torch would. Seeding it between two epochs renews the copy.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch

from ..checkpoint.generators import States, TorchGenerator, derive_seed, generator_at, is_private
from ..checkpoint.records import RngState, Seeds
from ..probing import attribute
from .lifecycle import RngBeforeFetch
from .private_generators import MainPrivateGenerators
from .program_generators import ProgramGenerators
from .settings import Settings

T = TypeVar("T")

SAME_SEED = (
    "A resume may not be exact, because torch.manual_seed was called between two epochs with the number that the "
    "first one had. After a load, that call looks like the script's start-up, and the loader ignores it. "
    "Seed each epoch with a new number, such as seed + epoch, or give the loader seed=."
)

_GLOBAL = TorchGenerator(torch.default_generator)


class _Source(enum.Enum):
    """Where this epoch's draws come from."""

    GLOBAL = enum.auto()
    COPY_AND_GLOBAL = enum.auto()  # The copy gives the numbers, and the global generator is advanced alike.
    COPY = enum.auto()


class _LastLook(NamedTuple):
    """torch's global generator when it was last looked at, which is how a later `manual_seed` shows."""

    seed: int | None = None
    was_fresh: bool = False
    at_load: bool = False  # and no epoch has begun since
    matched_copy: bool = False  # The program had come to the same point as the saved one.
    was_drawn_from: bool = False  # by the loader since, so it cannot be fresh unless it was seeded again


class _BeforeResume(NamedTuple):
    """All that trying a loaded epoch can change."""

    last_look: _LastLook
    seeds: Seeds | None
    generators: States
    seeded: list[str]  # the generators that the program had seeded since the load


class MainRng:
    """The only owner of the program's generators and the private ones beside them, the copy of torch's, and the salt.

    `saved()` holds enough to make every later draw of the loader's the same again, and draws nothing itself.
    """

    def __init__(self, settings: Settings, private: MainPrivateGenerators) -> None:
        self.private = private
        self.seeds_private = True
        self._uses_global = settings.seed is None
        self.program = ProgramGenerators(shares_globals=self._uses_global)
        self._seeds: Seeds | None = None  # None until the first epoch
        self._salt = 0
        self._source = _Source.COPY_AND_GLOBAL
        self._last_look = _LastLook()
        self._loaded: States = {}
        self._named_epoch = 0
        self._before_naming: States = {}
        self._before_resume: _BeforeResume | None = None
        self._only_seeds = RngBeforeFetch({}, None)
        self.bind(settings)

    def bind(self, settings: Settings) -> None:
        """Take up the generators of the loader and its samplers, which may have been swapped since."""
        self.program.give("generator", settings.generator)
        for name, sampler in settings.samplers.items():
            self.program.give(f"{name}.generator", attribute(sampler, "generator"))

    # Drawing:

    def draw(self, make: Callable[[torch.Generator], T]) -> tuple[T, bytes]:
        """What `make` draws, and the state of the generator that it was given."""
        assert self._seeds is not None
        before = _GLOBAL.read()
        advances_global = self._source is _Source.COPY_AND_GLOBAL
        if self._source is _Source.GLOBAL or (advances_global and before == self._seeds.copy):
            generator = torch.default_generator
        else:
            if advances_global:
                make(torch.default_generator)
            before = self._seeds.copy
            generator = generator_at(before)
        made = make(generator)
        if self._source is not _Source.COPY:
            self._last_look = self._last_look._replace(was_drawn_from=True)
        self._seeds = self._seeds._replace(copy=TorchGenerator(generator).read())
        return made, before

    def salted(self, seed: int) -> int:
        return derive_seed(seed, self._salt) if self._salt else seed

    # Epochs:

    @contextlib.contextmanager
    def naming(self, epoch: int, is_loaded: bool) -> Iterator[None]:
        """Around `set_epoch`, which may draw an order from a private generator. After a load it draws that again."""
        if is_loaded and epoch == self._named_epoch:
            self.private.write(self._before_naming)
        before = self.private.read()
        yield
        if before:
            self._before_naming = {
                name: before[name] for name, now in self.private.read().items() if now != before.get(name, now)
            }
            self._named_epoch = epoch if self._before_naming else 0

    def undo_startup_seed(self) -> None:
        """Before a new epoch. A program that seeds itself as the saved one did must not repeat an old shuffle."""
        if self._has_startup_seed():
            self.program.write(self._lost_to_seeding())

    def repeats_first_seed(self) -> bool:
        """Before a new epoch. The program has gone back to the seed that it began with, as a start-up would."""
        seeds = self._seeds
        if seeds is None or not self._last_look.was_drawn_from:
            return False
        return torch.initial_seed() == seeds.first_seed and self._was_seeded(seeds)

    def begin_epoch(self) -> None:
        self.private.expect(None)
        self.private.go_on()
        if not self._uses_global:
            return
        seeds = self._renewed(self._seeds)
        is_in_step = self._last_look.matched_copy or seeds.copy == _GLOBAL.read()
        self._source = _Source.GLOBAL if seeds.renew and is_in_step else _Source.COPY_AND_GLOBAL
        self._seeds = seeds._replace(renew=False)
        self._last_look = _LastLook(torch.initial_seed())

    def resume_epoch(self) -> None:
        """Before a loaded epoch goes on. No seeding since the load counts."""
        if self._before_resume is None:
            seeded = self.program.freshly_seeded(self._loaded)
            private = self.private.read()
            seeded += [name for name, state in private.items() if state != self._loaded.get(name)]
            self._before_resume = _BeforeResume(self._last_look, self._seeds, self.program.read() | private, seeded)
        self.write(self._to_resume_with())
        self.private.go_on()
        # A shuffle that is still to be drawn moves the generator that the dataset then draws from.
        self._source = _Source.COPY_AND_GLOBAL if "torch" in self._loaded else _Source.COPY
        self._last_look = _look()

    def pass_over_epoch(self) -> None:
        """The resumed epoch had no batch left. Go on as if the checkpoint had been taken after its end."""
        before = self._before_resume
        if before is not None:
            self._loaded = self._read_saved()
            self.write({name: before.generators[name] for name in before.seeded})
            self._last_look = before.last_look
            self._before_resume = None

    def undo_resume(self) -> None:
        """The epoch was only tried, to see whether it had a batch left."""
        before = self._before_resume
        if before is not None:
            self.write(before.generators)
            self._seeds = before.seeds
            self._last_look = before.last_look
            self._before_resume = None

    # Fetches:

    def before_fetch(self) -> RngBeforeFetch:
        generators = self.program.read_relevant()
        if private := self.private.read(only_known=True):
            generators |= private
        if generators:
            return RngBeforeFetch(generators, self._seeds)
        if self._only_seeds.seeds is not self._seeds:  # Most fetches can share one.
            self._only_seeds = RngBeforeFetch({}, self._seeds)
        return self._only_seeds

    def rewind(self, before: RngBeforeFetch) -> None:
        self.write(self.program.only_seen(before.generators))
        self._seeds = before.seeds

    # Checkpoints:

    def saved(self, before: RngBeforeFetch | None = None, shuffle_is_due: bool = False) -> RngState:
        """As of now, or as of the start of a fetch that has not delivered."""
        if before is None:
            generators = self._read_saved()
            if self._has_startup_seed():
                generators |= self._lost_to_seeding()
            before = RngBeforeFetch(generators, self._seeds)
            seeds = self._renewed(self._seeds) if self._uses_global else None
        else:
            seeds = before.seeds
        if seeds and shuffle_is_due and self._source is _Source.GLOBAL:
            # It will be drawn from the global generator, which the program may have moved since `iter()`.
            seeds = seeds._replace(copy=before.generators.get("torch") or _GLOBAL.read())
        return self._state(self.program.only_seen(before.generators), seeds)

    def saved_for_resume(self) -> RngState:
        """While a loaded epoch waits to go on: as `resume_epoch` will leave them."""
        return self._state(self._read_saved() | self._to_resume_with(), self._seeds)

    def as_if_new(self) -> Seeds | None:
        """The copy for a state that holds none."""
        return self._renewed(None) if self._uses_global else None

    def load(self, state: RngState) -> None:
        self.program.load(state.generators)
        self.private.load(state.generators)
        self.private.note_load()
        self.seeds_private = state.seeds_private
        self._loaded = state.generators
        self._named_epoch = state.named_epoch
        self._before_naming = state.before_naming
        self._seeds = state.seeds
        self._salt = state.salt
        self._source = _Source.COPY
        self._before_resume = None
        matches_copy = state.seeds is not None and state.seeds.copy == _GLOBAL.read()
        self._last_look = _look()._replace(at_load=True, matched_copy=matches_copy)

    def read(self) -> RngBeforeFetch:
        """All of it, seen or not."""
        return RngBeforeFetch(self.program.read() | self.private.read(), self._seeds)

    def go_to(self, moment: RngBeforeFetch) -> None:
        self.write(moment.generators)
        self._seeds = moment.seeds

    @contextlib.contextmanager
    def as_at(self, generators: States) -> Iterator[None]:
        """These stand in meanwhile, for a fetch that was first made before the trainer's last steps."""
        present = self.read().generators
        try:
            self.write(generators)
            yield
        finally:
            self.write({name: present[name] for name in generators if name in present})

    def write(self, states: States) -> None:
        self.program.write(states)
        self.private.write(states)

    def _state(self, generators: States, seeds: Seeds | None) -> RngState:
        return RngState(generators, seeds, self._salt, self.seeds_private, self._named_epoch, self._before_naming)

    def _read_saved(self) -> States:
        return self.program.read(self.program.seen) | self.private.read(only_known=True)

    def _to_resume_with(self) -> States:
        """A loop's `set_epoch` may have seeded the private ones again, for the epoch that they are in the middle of."""
        names = set(filter(is_private, self._loaded)) - self.private.in_others_use()
        return self._lost_to_seeding() | {name: self._loaded[name] for name in names}

    def _lost_to_seeding(self) -> States:
        """The loaded states of the generators that the program has seeded since."""
        return {name: self._loaded[name] for name in self.program.freshly_seeded(self._loaded)}

    def _renewed(self, seeds: Seeds | None) -> Seeds:
        """`seeds` with any seeding since the last look taken into account."""
        seed = torch.initial_seed()
        if seeds is None:
            return Seeds(_GLOBAL.read(), seed, first_seed=seed, renew=True)
        if self._was_seeded(seeds):
            return Seeds(_GLOBAL.read(), seed, seeds.first_seed, renew=True)
        return seeds

    def _has_startup_seed(self) -> bool:
        return self._last_look.at_load and self._seeds is not None and torch.initial_seed() == self._seeds.first_seed

    def _was_seeded(self, seeds: Seeds) -> bool:
        if self._has_startup_seed():
            return False
        seed = torch.initial_seed()
        if _GLOBAL.is_freshly_seeded():
            return not (self._last_look.was_fresh and seed == self._last_look.seed)
        return seed not in (self._last_look.seed, seeds.seed)  # the latter is a checkpoint's generator, restored


def _look() -> _LastLook:
    return _LastLook(torch.initial_seed(), _GLOBAL.is_freshly_seeded())
