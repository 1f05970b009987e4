"""Where base seeds and the draws of torch's own samplers come from.

The first epoch draws from torch's global generator, as torch does. Later epochs draw from a copy of it,
which is in the state, so they do not depend on what the model drew meanwhile. They still advance the
global generator as torch would. Seeding it between two epochs renews the copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from ..state.generators import TorchGenerator
from ..state.records import Seeds

T = TypeVar("T")

_GLOBAL = TorchGenerator(torch.default_generator)


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))


def generator_at(state: bytes, device: torch.device | str = "cpu") -> torch.Generator:
    generator = TorchGenerator(torch.Generator(device))
    generator.write(state)
    return generator.generator


class Seeding:
    def __init__(self) -> None:
        self.seeds: Seeds | None = None
        self.starting_up = False  # a state was loaded, and no pass has begun since
        self._follows_global = False
        self._advances_global = True
        self._global_matched = False
        self._noted_seed: int | None = None
        self._noted_fresh = False

    def begin_epoch(self) -> None:
        seeds = self.seeds = self.saved(self.seeds)
        self._follows_global = seeds.renew and (self._global_matched or seeds.copy == _GLOBAL.read())
        self._advances_global = True
        self.seeds = seeds._replace(renew=False)
        self.starting_up = self._global_matched = self._noted_fresh = False
        self._noted_seed = torch.initial_seed()

    def resume_epoch(self, dataset_shares_global: bool) -> None:
        # A shuffle that is still to be drawn moves the generator that the dataset then draws from.
        self._follows_global, self._advances_global = False, dataset_shares_global
        self.starting_up = self._global_matched = False
        self._note()

    def restore(self, seeds: Seeds | None) -> None:
        self.seeds, self.starting_up = seeds, True
        # A program that has come to the same point as the saved one may go on drawing as that one did.
        self._global_matched = seeds is not None and seeds.copy == _GLOBAL.read()
        self._note()

    def draw(self, make: Callable[[torch.Generator], T]) -> tuple[T, bytes]:
        """What `make` draws, and the state of the generator that it was given."""
        assert self.seeds is not None
        before = _GLOBAL.read()
        if self._follows_global or (self._advances_global and before == self.seeds.copy):
            generator = torch.default_generator
        else:
            if self._advances_global:
                make(torch.default_generator)
            before = self.seeds.copy
            generator = generator_at(before)
        made = make(generator)
        self.seeds = self.seeds._replace(copy=TorchGenerator(generator).read())
        return made, before

    def saved(self, seeds: Seeds | None) -> Seeds:
        """`seeds` with any seeding since the last epoch taken into account."""
        seed = torch.initial_seed()
        if seeds is None:
            return Seeds(_GLOBAL.read(), seed, seed, renew=True)
        if self._was_seeded(seeds):
            return Seeds(_GLOBAL.read(), seed, seeds.first_seed, renew=True)
        return seeds

    def is_startup_seed(self) -> bool:
        return self.starting_up and self.seeds is not None and torch.initial_seed() == self.seeds.first_seed

    def _was_seeded(self, seeds: Seeds) -> bool:
        seed = torch.initial_seed()
        if self.is_startup_seed():
            return False
        if _GLOBAL.is_freshly_seeded():
            return not (self._noted_fresh and seed == self._noted_seed)
        return seed not in (self._noted_seed, seeds.seed)  # the latter is a checkpoint's generator, restored

    def _note(self) -> None:
        self._noted_seed, self._noted_fresh = torch.initial_seed(), _GLOBAL.is_freshly_seeded()
