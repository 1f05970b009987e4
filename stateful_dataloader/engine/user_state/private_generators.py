"""Saves, restores and seeds *private* generators: those that users' objects hold, as opposed to the three global ones.

A generator's name is its path, a colon and its kind. With `self.rng = random.Random(0)` in a dataset:

    states = private.read()   # {"dataset/rng:Random": b"..."}
    private.write(states)

If the dataset only creates `self.rng` in its first `__getitem__`, `write` keeps the state until the generator exists.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ...checkpoint.generators import Seedable, States, derive_seed, is_private, without_spawner, wrap_generator
from .search import Search

# A sampler that refers to its dataset saves the dataset's generators too, under names with this prefix.
_BORROWED = "borrowed/"
_LOADED: weakref.WeakSet[MainPrivateGenerators] = weakref.WeakSet()  # one for each loader that has loaded a state


class PrivateGenerators:
    """Reads, writes and seeds the random generators inside one dataset or sampler, which `search` finds."""

    def __init__(self, search: Search) -> None:
        self.awaited: States = {}  # loaded states of generators that the dataset has not created yet
        # While a checkpoint is being loaded: the names of the generators that it has no state for. They are left out of
        # saves, and are not rewound after a resume has replayed batches.
        self._unknown: Collection[str] = ()
        self.search = search
        self._found: dict[str, Any] = {}  # the search's generators when `_members` was last updated
        self._members: dict[str, Seedable] = {}  # a wrapper around each generator, to read and write it as bytes
        self._borrowed: dict[str, Seedable] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.search.findings.generators or self.awaited or self._borrowed)

    def read(self) -> States:
        """Return the states of all the generators, including the dataset's if this is a sampler that can reach them."""
        if self.is_empty:
            return {}
        return self.read_own() | self.read_borrowed() if self._borrowed else self.read_own()

    def read_own(self) -> States:
        """Return the states of the object's own generators, with loaded states for any that it has yet to create."""
        members = self._current()
        return self.awaited | {name: member.read() for name, member in members.items()}

    def read_borrowed(self) -> States:
        return {name: member.read() for name, member in self._borrowed.items()}

    def expect(self, names: Collection[str] | None) -> None:
        """Record which generators a checkpoint being loaded has states for, for `only_known`. None clears that."""
        self._unknown = () if names is None else self.read_own().keys() - set(names)

    def only_known(self, states: States) -> States:
        """Return `states` without any generator that the checkpoint being resumed has no state for (see `expect`)."""
        return {name: states[name] for name in states if name not in self._unknown} if self._unknown else states

    def borrow(self, lender: PrivateGenerators | None) -> None:
        """Read and write the generators of `lender` as well, as for a sampler that draws from its dataset's."""
        self._borrowed = {} if lender is None else {_BORROWED + name: each for name, each in lender._current().items()}

    def write(self, states: States) -> None:
        """Set the generators that `states` names. Names that belong to other objects are ignored."""
        for name in self._borrowed.keys() & states.keys() if self._borrowed else ():
            self._borrowed[name].write(states[name])
        own = [name for name in states if self.is_own(name)]
        members = self._current() if own else {}
        for name in own:
            if name in members:
                members[name].write(states[name])
            else:
                self.awaited = self.awaited | {name: states[name]}

    def is_own(self, name: str) -> bool:
        """Whether `name` is a path into this object, such as "dataset/rng:Random", even if nothing is there yet."""
        return is_private(name) and _root_of(name) in self.search.roots

    def forget_awaited(self) -> None:
        self.awaited = {}

    @contextlib.contextmanager
    def kept(self, only_known: bool = False) -> Iterator[States]:
        """Yield the generators' current states, and restore them after the block."""
        states = self.only_known(self.read()) if only_known else self.read()
        try:
            yield states
        finally:
            self.forget_awaited()
            self.write(states)

    def seeder(self, states: States, late: Collection[str] = ()) -> Callable[[int], None]:
        """Return a function that seeds all the generators from one number, each differently.

        The exception is generators whose `states` are equal. They get the same seed, so that an image's transform and
        its mask's keep drawing alike.

        `late` names the generators that were created while samples were read. In a `ConcatDataset`, which of those
        exist depends on the samples read so far, and that must not affect their seeds. So two of them share a seed only
        if their paths also have the same list indices, such as the 2 in "dataset/datasets/2/rng".
        """
        members = self._current()
        keys = {
            name: (without_spawner(states[name]), _list_indices_in(name) if name in late else None)
            for name in sorted(members)
        }
        salts: dict[object, int] = {}
        salted = [(members[name].seed, salts.setdefault(key, derive_seed(name))) for name, key in keys.items()]

        def seed_all(seed: int) -> None:
            for seed_one, salt in salted:
                seed_one(seed ^ salt)

        return seed_all

    def seed(self, names: Iterable[str], seed: int) -> None:
        """Seed each of the named generators from `seed` and its name."""
        members = self._current() | self._borrowed
        for name in members.keys() & set(names):
            members[name].seed(derive_seed(seed, name))

    def _current(self) -> dict[str, Seedable]:
        """Return the generators that exist now. One that has just appeared first gets its loaded state, if any."""
        self.search.poll()
        found = self.search.findings.generators
        if found is not self._found:
            kept = {name: member for name, member in self._members.items() if found.get(name) is self._found[name]}
            self._members = {name: kept.get(name) or wrap_generator(generator) for name, generator in found.items()}
            self._found = found
            for name in self.awaited.keys() & found.keys():
                self._members[name].write(self.awaited[name])
            self.awaited = {name: state for name, state in self.awaited.items() if name not in found}
        return self._members


class MainPrivateGenerators:
    """The generators that the main process's dataset and sampler hold, such as `self.rng`, as one set."""

    def __init__(self, is_trial: bool = False) -> None:
        self._sets: tuple[PrivateGenerators, ...] = ()
        self._is_trial = is_trial  # True in the temporary loader of `peek()`, whose effects are all undone.
        self._claimed: set[int] = set()  # the ids of generators that other loaders have used since this one's load

    def bind(self, *sets: PrivateGenerators) -> None:
        self._sets = sets

    def read(self, only_known: bool = False) -> States:
        states: States = {}
        for generators in self._sets:
            # This runs for every batch, and most datasets hold no generator.
            if generators.search.findings.generators or generators.awaited:
                states |= generators.only_known(generators.read_own()) if only_known else generators.read_own()
        return states

    def expect(self, names: Collection[str] | None) -> None:
        """Record the `names` of the generators in a state that is being loaded, or None once an epoch has begun."""
        for generators in self._sets:
            generators.expect(names)

    def seed_all(self, seed: int) -> None:
        for generators in self._sets:
            generators.seeder(generators.read())(seed)

    def claim(self) -> None:
        """Tell other loaders that this one is beginning or resuming an epoch, and so is using its generators.

        Two loaders may share a generator, as in a common transform. If both have loaded a checkpoint, the second to
        resume must not reset that generator to its saved state, which would undo the first loader's draws.
        """
        own = {
            id(generator) for generators in self._sets for generator in generators.search.findings.generators.values()
        }
        for other in list(_LOADED) if own and not self._is_trial else ():
            if other is not self:
                other._claimed |= own

    def claimed_by_others(self) -> set[str]:
        """Return the names of the generators that another loader has used since this one's load."""
        found = (item for generators in self._sets for item in generators.search.findings.generators.items())
        return {name for name, generator in found if id(generator) in self._claimed}

    def note_load(self) -> None:
        self._claimed = set()
        _LOADED.add(self)

    def write(self, states: States) -> None:
        for generators in self._sets:
            generators.write(states)

    def load(self, states: States) -> None:
        """Set the generators to `states`, and drop any earlier states that await generators not yet created."""
        for generators in self._sets:
            generators.forget_awaited()
        self.write(states)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        states = self.read()
        try:
            yield
        finally:
            self.load(states)


def _list_indices_in(name: str) -> tuple[str, ...]:
    """Return the numeric components of a generator's path: ("2",) for "dataset/datasets/2/rng:Random"."""
    return tuple(filter(str.isdigit, name.partition(":")[0].split("/")))


def _root_of(name: str) -> str:
    return name.partition("/")[0].partition(":")[0]
