"""The generators that users' objects hold, as opposed to the three global ones."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ...checkpoint.generators import Seedable, States, derive_seed, is_private, without_spawner, wrap_generator
from .search import Search

_BORROWED = "borrowed/"


class PrivateGenerators:
    """Those of one search, by their paths. A state for one that does not exist yet is `awaited`, and waits for it."""

    def __init__(self, search: Search) -> None:
        self.awaited: States = {}
        self.unknown: Collection[str] = ()  # A loaded state has nothing for them, so they are as a replay leaves them.
        self.search = search
        self._found: dict[str, Any] = {}
        self._members: dict[str, Seedable] = {}
        self._borrowed: dict[str, Seedable] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.search.findings.generators or self.awaited or self._borrowed)

    def read(self) -> States:
        if self.is_empty:
            return {}
        return self.read_own() | self.read_borrowed() if self._borrowed else self.read_own()

    def read_own(self) -> States:
        members = self._present()
        return self.awaited | {name: member.read() for name, member in members.items()}

    def read_borrowed(self) -> States:
        return {name: member.read() for name, member in self._borrowed.items()}

    def only_known(self, states: States) -> States:
        return {name: states[name] for name in states if name not in self.unknown} if self.unknown else states

    def borrow(self, lender: PrivateGenerators | None) -> None:
        """Count another's as well: a sampler may draw from its dataset's."""
        self._borrowed = {} if lender is None else {_BORROWED + name: each for name, each in lender._present().items()}

    def write(self, states: States) -> None:
        """Names that belong to other objects are left alone."""
        for name in self._borrowed.keys() & states.keys() if self._borrowed else ():
            self._borrowed[name].write(states[name])
        own = [name for name in states if self.is_own(name)]
        members = self._present() if own else {}
        for name in own:
            if name in members:
                members[name].write(states[name])
            else:
                self.awaited = self.awaited | {name: states[name]}

    def is_own(self, name: str) -> bool:
        return is_private(name) and _root_of(name) in self.search.roots

    def forget_awaited(self) -> None:
        self.awaited = {}

    @contextlib.contextmanager
    def kept(self, only_known: bool = False) -> Iterator[States]:
        """Whatever is done to those that there are now is undone."""
        states = self.only_known(self.read()) if only_known else self.read()
        try:
            yield states
        finally:
            self.forget_awaited()
            self.write(states)

    def seeder(self, states: States, late: Collection[str] = ()) -> Callable[[int], None]:
        """Gives each its own numbers from one seed. Those in equal `states` stay equal, for an image and its mask.

        Which of the `late` ones exist depends on the samples so far, as with the parts of a `ConcatDataset`. So those
        are a pair only if their paths lead through the same places in every list.
        """
        members = self._present()
        keys = {
            name: (without_spawner(states[name]), _list_places_in(name) if name in late else None)
            for name in sorted(members)
        }
        salts: dict[object, int] = {}
        salted = [(members[name].seed, salts.setdefault(key, derive_seed(name))) for name, key in keys.items()]

        def seed_all(seed: int) -> None:
            for seed_one, salt in salted:
                seed_one(seed ^ salt)

        return seed_all

    def seed(self, names: Iterable[str], seed: int) -> None:
        members = self._present() | self._borrowed
        for name in members.keys() & set(names):
            members[name].seed(derive_seed(seed, name))

    def _present(self) -> dict[str, Seedable]:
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
    """Those of the dataset and of the sampler in the main process, as one set."""

    def __init__(self) -> None:
        self._sets: tuple[PrivateGenerators, ...] = ()
        self.is_trial = False  # All that it does will be undone.
        self._in_use: set[int] = set()  # Another loader has gone on with these since our load.

    def bind(self, *sets: PrivateGenerators) -> None:
        self._sets = sets

    def read(self, only_known: bool = False) -> States:
        states: States = {}
        for generators in self._sets:
            if generators.search.findings.generators or generators.awaited:  # `is_empty`, without the cost of a call
                states |= generators.only_known(generators.read_own()) if only_known else generators.read_own()
        return states

    def expect(self, names: Collection[str] | None) -> None:
        """A state that is being loaded has only these. None once its epoch is under way."""
        for generators in self._sets:
            generators.unknown = () if names is None else generators.read_own().keys() - set(names)

    def seed_all(self, seed: int) -> None:
        for generators in self._sets:
            generators.seeder(generators.read())(seed)

    def go_on(self) -> None:
        """An epoch begins or resumes. Loaders may share a transform, and the others must not set it back."""
        own = {
            id(generator) for generators in self._sets for generator in generators.search.findings.generators.values()
        }
        for other in list(_LOADED) if own and not self.is_trial else ():
            if other is not self:
                other._in_use |= own

    def in_others_use(self) -> set[str]:
        found = (item for generators in self._sets for item in generators.search.findings.generators.items())
        return {name for name, generator in found if id(generator) in self._in_use}

    def note_load(self) -> None:
        self._in_use = set()
        _LOADED.add(self)

    def write(self, states: States) -> None:
        for generators in self._sets:
            generators.write(states)

    def load(self, states: States) -> None:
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


_LOADED: weakref.WeakSet[MainPrivateGenerators] = weakref.WeakSet()


def _list_places_in(name: str) -> tuple[str, ...]:
    return tuple(filter(str.isdigit, name.partition(":")[0].split("/")))


def _root_of(name: str) -> str:
    return name.partition("/")[0].partition(":")[0]
