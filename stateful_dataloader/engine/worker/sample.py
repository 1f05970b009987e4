"""The random generator of one sample that loads at the same time as others, in a thread or a coroutine."""

from __future__ import annotations

import torch

from ...checkpoint.generators import derive_seed
from .context import Seed, WorkerContext, WorkerInfo


class Sample:
    """Gives one sample a generator of its own, so that its draws do not depend on others that load at the same time.

    Under `seed=`, that generator gives the numbers that the worker's generator would have given for this sample.
    """

    __slots__ = ("_generator", "_place", "_purpose", "_seed", "context")

    def __init__(self, context: WorkerContext, seed: Seed | None, purpose: str, place: int | None) -> None:
        """Prepare a generator for the sample at position `place` in the epoch.

        If `place` is None, the sample uses the worker's generator instead. `seed` is the function that seeds the
        worker's generators, or None if the loader has no `seed=`.
        """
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
            # Without `seed=`, persistent workers keep their seed from epoch to epoch, so the epoch is mixed in.
            epoch = () if self._seed else (context.epoch,)
            seed = derive_seed(context.seed, *epoch, self._purpose, self._place)
            self._generator = torch.Generator().manual_seed(seed)
        return context.info_with(self._generator)

    def switch_to_worker_generators(self) -> None:
        """Under `seed=`, seed the worker's generators for this sample, and use them for the rest of its loading.

        Call this only when no other sample is loading. If this sample has already drawn from a generator of its own,
        that state is copied into the worker's torch generator, so that the sequence of numbers continues.
        """
        if self._seed is None or self._place is None:
            return
        self._seed(self._purpose, self._place)
        workers = self.context.ambient_generators().torch
        if self._generator is not None:
            workers.set_state(self._generator.get_state())
        self._generator = workers
