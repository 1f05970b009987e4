"""The generator that belongs to one sample, where several are loaded at once."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...checkpoint.generators import derive_seed
from .context import WorkerContext, WorkerInfo

Seed = Callable[[str, int], None]  # seeds all of a worker's generators, for a purpose and a place


class Sample:
    """Under `seed=`, its generator gives the numbers that the worker's own would have given for it."""

    __slots__ = ("_generator", "_place", "_purpose", "_seed", "context")

    def __init__(self, context: WorkerContext, seed: Seed | None, purpose: str, place: int | None) -> None:
        """Without a `place` it has the worker's generator."""
        self.context = context
        self._seed = seed
        self._purpose = purpose
        self._place = place
        self._generator: torch.Generator | None = None  # made on demand, since most samples ask for none

    def info(self) -> WorkerInfo | None:
        context = self.context
        if self._place is None:
            return context.read_info()
        if self._generator is None:
            # Persistent workers keep their base seed from epoch to epoch.
            epoch = () if self._seed else (context.epoch,)
            seed = derive_seed(context.seed, *epoch, self._purpose, self._place)
            self._generator = torch.Generator().manual_seed(seed)
        return context.info_with(self._generator)

    def take_over_globals(self) -> None:
        """The rest of its loading runs alone, on the worker's generators. They go on from where its own stands."""
        if self._seed is None or self._place is None:
            return
        self._seed(self._purpose, self._place)
        workers = self.context.shared_generators().torch
        if self._generator is not None:
            workers.set_state(self._generator.get_state())
        self._generator = workers
