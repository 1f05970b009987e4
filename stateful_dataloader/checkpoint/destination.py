"""What the checks on a checkpoint know of the loader that is to take it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ranks import Rank
from .frozen import Frozen
from .generators import States
from .records import Signature


class Destination(NamedTuple):
    """Facts that were read off a loader, so that checking cannot change it."""

    signature: Signature
    outer_rank: Rank  # what its rank would be taken for without looking inside wrappers
    dataset: Any
    batch_size: int | None
    num_workers: int
    persistent_workers: bool
    resume: str
    generators: tuple[str, ...]  # the names of those that the loader and its samplers were given
    global_generator: str | None  # that of torch's global one, which is not among them
    seeds: tuple[int | None, int]  # torch's `initial_seed()` as the loader was built, and now
    globals_at: tuple[States, ...]  # the program's generators at those two moments
    parts: Frozen | None  # of a map-style dataset that has no state of its own

    @property
    def is_stream(self) -> bool:
        return self.signature.kind == "iterable"
