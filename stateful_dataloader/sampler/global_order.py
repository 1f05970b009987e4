"""Gets the same order from a user's sampler on every rank, and again after a resume, for `ShardedSampler`.

It does that by seeding every random generator that the sampler may use while it is iterated.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import SequentialSampler

from ..checkpoint.equality import is_equal
from ..checkpoint.frozen import Frozen, freeze
from ..checkpoint.generators import WorkerGenerators, derive_seed, without_spawner, wrap_generator
from ..errors import ResumeWarning
from ..introspection.probing import attribute, call_or_default
from ..introspection.references import GENERATOR_TYPES
from ..introspection.walk import Walk
from ..protocols import EPOCH_ATTRIBUTES, computes_order, is_ours_or_torchs, is_stateful, order_of

_MAX_UNSIZED = 1 << 24  # A sampler without a length that yields more than this is taken to be endless.
_MAX_WRAPPERS = 8  # how far to follow `sampler.sampler`
_NOT_SEEDED = random.SystemRandom, np.random.SeedSequence

_HAS_MEMORY = (
    "{name} gives another order each time, even under the same seeds. That is fine if it counts its iterations or "
    "shuffles in place: a resume iterates the earlier epochs again. If it draws from the system or the clock, ranks "
    "repeat and lose samples. Deriving its order from set_epoch() avoids both."
)
_CANNOT_GO_BACK = "This resume is not exact: {name} has been iterated beyond epoch {epoch}. Resume with a new sampler."
_CHANGED = (
    "A resume may not be exact: the state_dict() of {name} has changed between epochs, and ShardedSampler does not "
    "save it. Save it beside the loader's state, and load it first."
)


class GlobalOrder(NamedTuple):
    """One epoch's indices, or batches of indices, for all ranks together."""

    length: int
    take: Callable[[Sequence[int]], list[Any]]  # returns the items at these positions
    held: list[Any] | None = None  # the whole order, or None if it is computed on demand


class GlobalOrders:
    """Gets each epoch's order from a sampler, such that it is the same on every rank and again after a resume.

    While the sampler is iterated, the global generators and any that it holds are seeded for the epoch. Afterwards they
    are put back.

    A sampler *has memory* if its order changes at each iteration despite that seeding, as when it shuffles a list in
    place. Its order for epoch 3 then depends on epochs 0 to 2, so those are iterated first.
    """

    def __init__(self, sampler: Any, seed: int) -> None:
        self._sampler = sampler
        self._seed = seed
        self._name = type(sampler).__name__
        self._is_known = all(map(is_ours_or_torchs, sampler_chain(sampler)))
        # Whether the order differs between iterations under the same seeds. None until that has been tested.
        self._has_memory: bool | None = False if self._is_known else None
        self._latest: tuple[int, list[Any]] = (0, [])  # if `_has_memory`: the last epoch iterated, and its order
        self._left_as: Frozen | None = None  # the sampler's `state_dict()` after it was last iterated
        # `_given` pairs the sampler's generators with their states. The states are read now, since other code may later
        # draw from the generators, differently on each rank. A generator that our `RandomSampler` created for itself is
        # left out, since its state may differ between ranks already.
        unseeded = [id(link.generator) for link in sampler_chain(sampler) if attribute(link, "_made_its_generator")]
        given = [each for each in _generators_in(sampler) if id(each) not in unseeded]
        self._given = [(each, wrap_generator(each).read()) for each in given]

    def of_epoch(self, epoch: int) -> GlobalOrder:
        sampler = self._sampler
        if computes_order(sampler):
            return GlobalOrder(len(sampler), sampler._order_in(attribute(sampler, "epoch", 0)))
        if order_of(sampler) is SequentialSampler.__iter__:
            return GlobalOrder(len(sampler), list)
        if self._left_as is not None and not self._left_as.matches(self._sampler_state()):
            warnings.warn(_CHANGED.format(name=self._name), ResumeWarning, stacklevel=2)
        order = self._listed_order(epoch)
        self._left_as = self._sampler_state()
        return GlobalOrder(len(order), lambda places: [_copied(order[place]) for place in places], order)

    def _listed_order(self, epoch: int) -> list[Any]:
        """Return the epoch's order as a list. The first call iterates a user's sampler twice, to see if it repeats."""
        if self._has_memory is None:
            first = self._iterate(0)
            self._has_memory = not is_equal(first, self._iterate(0))
            if self._has_memory:
                self._latest = 0, first
                warnings.warn(_HAS_MEMORY.format(name=self._name), stacklevel=2)
            elif not epoch:
                return first
        if not self._has_memory:
            return self._iterate(epoch)
        if epoch < self._latest[0]:
            warnings.warn(_CANNOT_GO_BACK.format(name=self._name, epoch=epoch), ResumeWarning, stacklevel=2)
            self._latest = epoch, self._iterate(epoch)
        for later in range(self._latest[0] + 1, epoch + 1):
            self._latest = later, self._iterate(later)
        return self._latest[1]

    def _iterate(self, epoch: int) -> list[Any]:
        limit = None if hasattr(self._sampler, "__len__") else _MAX_UNSIZED + 1
        with self._generators_for(epoch):
            order = list(map(_copied, itertools.islice(self._sampler, limit)))
        if len(order) == limit:
            raise ValueError(
                f"ShardedSampler holds an epoch's order in memory, and {self._name} has gone past {_MAX_UNSIZED:,} "
                "indices. If it does end, give it a __len__"
            )
        return order

    @contextlib.contextmanager
    def _generators_for(self, epoch: int) -> Iterator[None]:
        """Seed the global generators and the sampler's own for `epoch`, and put them all back after the block.

        A generator that the sampler had at construction starts epoch 0 from the state that it had then (`_given`). In
        later epochs, that state goes into its seed.
        """
        with contextlib.ExitStack() as stack:
            shared = WorkerGenerators()
            stack.enter_context(shared.kept())
            for found in _generators_in(self._sampler):
                generator = wrap_generator(found)
                stack.callback(generator.write, generator.read())
                given = next((state for each, state in self._given if each is found), None)
                if given is not None and not epoch:
                    generator.write(given)
                else:
                    generator.seed(derive_seed(self._seed, epoch, zlib.crc32(without_spawner(given or b""))))
            shared.seed(derive_seed(self._seed, epoch, "order"))
            yield

    def _sampler_state(self) -> Frozen | None:
        """Return a copy of the `state_dict()` of a user's sampler, without its epoch, or None if it has none."""
        if self._is_known or not is_stateful(self._sampler):
            return None
        state = call_or_default(None, self._sampler.state_dict)
        # The caller warns if this state changes. Leave the epoch out, since `ShardedSampler` saves that itself.
        if isinstance(state, dict):
            state = {key: value for key, value in state.items() if key not in EPOCH_ATTRIBUTES}
        return call_or_default(None, freeze, state)


def sampler_chain(sampler: Any) -> list[Any]:
    """Return `sampler`, `sampler.sampler` and so on, the outermost first."""
    links = [sampler]
    while len(links) < _MAX_WRAPPERS and (inner := attribute(links[-1], "sampler")) is not None:
        links.append(inner)
    return links


def _generators_in(sampler: object) -> list[Any]:
    found = (each.value for each in Walk({"": sampler}).found)
    return [each for each in found if issubclass(type(each), GENERATOR_TYPES) and type(each) not in _NOT_SEEDED]


def _copied(item: Any) -> Any:
    """Return a batch as a new list, and an index as it is. A batch sampler may reuse one list, or yield iterators."""
    return list(item) if type(item) is list or (type(item) is not int and isinstance(item, Iterator)) else item
