"""The training program's own generators, which samplers and datasets without workers share with it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from ..checkpoint.generators import GeneratorSet, States, TorchGenerator, global_generators

_FIRST_WATCHED = 8  # steps
_WATCHED_EVERY = 64


class ProgramGenerators(GeneratorSet):
    """A global generator joins the checkpoint once it is seen to be used. One that was handed to us is always in it."""

    def __init__(self, shares_globals: bool) -> None:
        super().__init__(global_generators() if shares_globals else {})
        self.given: dict[str, torch.Generator] = {}
        self.seen: tuple[str, ...] = ()
        self.unseen = frozenset(self.members)
        self.is_due = False  # This step is one of those that are looked at.
        self.is_watching = False  # and there are generators left to see
        self._watched: States = {}  # as they stood when the user's code that is now running began

    def give(self, name: str, generator: object) -> None:
        if not isinstance(generator, torch.Generator) or any(generator is known for known in self.given.values()):
            return
        self.given[name] = generator
        self.members[name] = TorchGenerator(generator)
        self._set_unseen(self.unseen)

    def mark_seen(self, names: Iterable[str]) -> None:
        self._set_unseen(self.unseen.difference(names))

    @contextlib.contextmanager
    def as_if_seen(self, names: Iterable[str]) -> Iterator[None]:
        unseen = self.unseen
        try:
            self.mark_seen(names)
            yield
        finally:
            self._set_unseen(unseen)

    def watch_step(self, step: int | None) -> None:
        """Reading all three generators twice costs as much as a small batch, so most steps go unwatched."""
        self.is_due = step is not None and (step < _FIRST_WATCHED or not step % _WATCHED_EVERY)
        self.is_watching = self.is_due and bool(self.unseen)

    def begin_watch(self) -> None:
        self._watched = self.read(self.unseen)

    def end_watch(self) -> None:
        self.mark_seen(self._drawn_under_watch())
        self._watched = {}

    def read_relevant(self) -> States:
        """Those in the checkpoint, and those that this step could add to it."""
        if self.is_watching:
            return self.read()
        return self.read(self.seen) if self.seen else {}

    def only_seen(self, states: States) -> States:
        unseen = self.unseen - self._drawn_under_watch()
        return {name: state for name, state in states.items() if name not in unseen}

    def load(self, states: States) -> None:
        self._set_unseen(frozenset(self.members) - states.keys() - self.given.keys())
        self.write(states)

    def freshly_seeded(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.members and self.members[name].is_freshly_seeded()]

    def _drawn_under_watch(self) -> set[str]:
        return {name for name, state in self._watched.items() if state != self.members[name].read()}

    def _set_unseen(self, unseen: frozenset[str]) -> None:
        self.seen = tuple(name for name in self.members if name not in unseen)
        self.unseen = unseen
