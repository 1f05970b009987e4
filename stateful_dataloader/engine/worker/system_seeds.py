"""Notices generators that are seeded from the operating system, which their states do not show."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np


class SystemSeeds:
    """Those that were taken while it watched."""

    def __init__(self) -> None:
        self._python: list[random.Random] = []
        self._numpy: list[int] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For a worker process only, since it stands in for two functions meanwhile. They give what they would."""
        python: Any = random.Random
        numpy: Any = np.random.bit_generator
        seed = python.seed
        randbits = numpy.randbits

        def noting_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None:
                self._python.append(generator)
            seed(generator, a, version)

        def noting_randbits(count: int) -> int:
            self._numpy.append(randbits(count))
            return self._numpy[-1]

        try:
            python.seed = noting_seed
            numpy.randbits = noting_randbits
            yield
        finally:
            python.seed = seed
            numpy.randbits = randbits

    def gave(self, generator: Any) -> bool:
        if isinstance(generator, random.Random):
            return any(generator is each for each in self._python)
        bits = getattr(generator, "_bit_generator", generator)
        entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
        return type(entropy) is int and entropy in self._numpy
