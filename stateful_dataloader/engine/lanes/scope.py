"""The surroundings in which a lane runs users' code: its worker info and its random generators.

| host                                   | generators                                     |
|----------------------------------------|------------------------------------------------|
| a process with one lane                | the globals, which are the lane's own          |
| a process or the trainer, with others  | the globals, *borrowed* and put back each step |
| a thread                               | one torch generator of its own                 |
| the trainer, with no workers or `seed` | the *program's*, shared as under torch         |
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ... import torch_private
from ...state.generators import States, WorkerGenerators
from ..program import Program
from .worker_info import LaneContext


class Scope:
    def __init__(
        self, own: WorkerGenerators | None = None, *, borrowed: bool = False, program: Program | None = None
    ) -> None:
        self.own, self.program = own, program
        self.context = LaneContext()
        self.torch_info: Any = None
        self.keeps_own = own is not None  # not if every sample is seeded afresh
        self._borrowed = own if borrowed else None
        self._as_seeded: States = {}
        self._moved: set[str] = set()
        self._parked: States = {}
        self._lender: tuple[States, Any] = ({}, None)

    def __enter__(self) -> None:
        if self._borrowed is not None:
            self._lender = self._borrowed.read(), torch.utils.data.get_worker_info()
            self._borrowed.write(self._parked)
            torch_private.set_worker_info(self.torch_info or self._lender[1])
        if self.program is not None and self.program.watching:
            self.program.begin_watch()

    def __exit__(self, *exception: object) -> None:
        if self._borrowed is not None:
            self._parked = self._borrowed.read() if self.keeps_own else {}
            self._borrowed.write(self._lender[0])
            torch_private.set_worker_info(self._lender[1])
        if self.program is not None and self.program.watching:
            self.program.end_watch()

    def mark_seeded(self) -> None:
        """Generators that stay as they are now need no place in the state: seeding brings them back."""
        self._as_seeded, self._moved = self.own.read() if self.own and self.keeps_own else {}, set()

    def read_own(self) -> States:
        return self._without_seeded(self.own.read()) if self.own and self.keeps_own else {}

    def _without_seeded(self, states: States) -> States:
        if states != self._as_seeded:
            self._moved.update(name for name in states if states[name] != self._as_seeded[name])
        return {name: state for name, state in states.items() if name in self._moved} if self._moved else {}

    def read_parked(self) -> States:
        """`read_own`, from outside the scope."""
        return self._without_seeded(self._parked)

    def read_all(self) -> States:
        return self.read_own() | (self.program.read() if self.program else {})

    def write(self, states: States) -> None:
        if self.own is not None:
            self.own.write(self._as_seeded | states)
        if self.program is not None:
            self.program.write(states)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Going over old ground leaves the program's generators as they were."""
        states = self.program.read() if self.program else {}
        try:
            yield
        finally:
            if self.program:
                self.program.write(states)
