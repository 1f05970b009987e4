"""The training program's own generators, which samplers and inline datasets share with it."""

from __future__ import annotations

import torch

from ..state.generators import GeneratorSet, States, TorchGenerator, global_generators

_FIRST_WATCHED = 8
_WATCHED_EVERY = 64


class Program(GeneratorSet):
    """A global generator joins the state once it is seen drawn from; one handed to us is always in it."""

    def __init__(self, shares_globals: bool) -> None:
        super().__init__(global_generators() if shares_globals else {})
        self.unseen = frozenset(self.members)
        self.watching = False
        self._seen: tuple[str, ...] = ()
        self._watched: States = {}  # as they stood when the user's code that is now running began
        self.given: dict[str, torch.Generator] = {}

    def give(self, name: str, generator: object) -> None:
        if isinstance(generator, torch.Generator) and all(generator is not g for g in self.given.values()):
            self.given[name] = generator
            self.members[name] = TorchGenerator(generator)
            self._see(self.unseen)

    def watch_step(self, step: int) -> None:
        # Reading all three generators twice costs as much as a small batch, so most steps go unwatched.
        self.watching = (step < _FIRST_WATCHED or not step % _WATCHED_EVERY) and bool(self.unseen)

    def read_relevant(self) -> States:
        """Those in the state, and those that this step could add to it."""
        if self.watching:
            return self.read()
        return self.read(self._seen) if self._seen else {}

    def begin_watch(self) -> None:
        self._watched = self.read(self.unseen)

    def end_watch(self) -> None:
        self._see(self.unseen - self._drawn_under_watch())
        self._watched = {}

    def saved(self, states: States | None = None) -> States:
        """The part of `states`, or of the present, that belongs in a checkpoint."""
        if states is None:
            return self.read(self._seen)
        unseen = self.unseen - self._drawn_under_watch()
        return {name: state for name, state in states.items() if name not in unseen}

    def restore(self, states: States) -> None:
        self._see(frozenset(self.members) - states.keys() - self.given.keys())
        self.write(states)

    def undo_seeding(self, states: States) -> None:
        """Restore again those that the program has seeded since they were restored."""
        seeded = {name for name in states.keys() & self.members.keys() if self.members[name].is_freshly_seeded()}
        self.write({name: state for name, state in states.items() if name in seeded})

    def _drawn_under_watch(self) -> set[str]:
        return {name for name, state in self._watched.items() if state != self.members[name].read()}

    def _see(self, unseen: frozenset[str]) -> None:
        self.unseen, self._seen = unseen, tuple(name for name in self.members if name not in unseen)
