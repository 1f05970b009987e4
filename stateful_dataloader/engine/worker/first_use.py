"""Generators and stateful parts that a map-style dataset makes, or seeds, only when it is first read from.

They cannot be given a state or a seed before they exist. So a worker's state lists the batches that made them, and a
resume loads those again before it restores anything. Under `seed=`, such a batch is made a second time at once.
So is a worker's first batch if it took a seed from the system, with one from the worker in its place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ...checkpoint import values
from ..findings import Findings
from ..messages import Task
from .blanks import Blanks, Filled, empty
from .context import WorkerContext
from .system_seeds import SystemSeeds
from .user_state import UserState

MAX_FIRST_USES = 64  # in one worker's state
_SET_UP = "set up"  # stands among the names for an object that has filled in its blanks

Make = Callable[[Task], tuple[Any, int]]


class FirstUse:
    """Watches one worker's batches. The first is followed by a whole search, and the others by a cheap look."""

    def __init__(self, user: UserState, context: WorkerContext, seeds_private: bool, in_own_process: bool) -> None:
        self._in_own_process = in_own_process
        self._user = user
        self._context = context
        self._seeds_private = seeds_private
        self._is_first = self._is_wary = True

    def make(self, make: Make, task: Task) -> tuple[Any, int]:
        user = self._user
        if self._is_wary:
            return self._make_warily(make, task)
        search = user.search
        before = search.findings
        made = make(task)
        if search.watch.has_changed():
            search.poll()
        if search.findings is before:
            return made
        is_new = self._note(task, self._made_since(before))
        return make(task) if is_new and self._seeds_private and not user.has_state() else made

    def begin(self) -> None:
        """The worker has been started, perhaps from a state."""
        self._is_wary = True

    def _make_warily(self, make: Make, task: Task) -> tuple[Any, int]:
        """Ready to undo it. A state is still awaited if the batch that made its owner could not be listed."""
        user = self._user
        search = user.search
        awaited = user.private.awaited.keys() | user.parts.awaited.keys()
        if not (awaited or self._is_first):
            self._is_wary = False
            return self.make(make, task)
        blanks = Blanks(user)
        watches_seeds = self._is_first and self._in_own_process and not self._seeds_private
        may_undo = bool(awaited) or watches_seeds or self._seeds_private
        generators = self._context.read_everything() if awaited or watches_seeds else {}
        snapshot = user.try_capture() if may_undo and user.has_state() else None
        seeds = SystemSeeds()
        with seeds.watching() if watches_seeds else contextlib.nullcontext():
            made = make(task)
        if self._is_first:
            search.refresh()
        search.poll()
        names = self._made_since(blanks.findings)
        if self._is_first and blanks.was_set_up():
            names.add(_SET_UP)
        tables = blanks.tables() if self._is_first and self._seeds_private and blanks.findings.generators else []
        self._is_first = False
        self._is_wary = bool(awaited)  # Only a start makes a state wait, and this batch may have found its owner.
        is_new = self._note(task, names)
        by_chance = [name for name in names - awaited if seeds.gave(search.findings.generators.get(name))]
        needs_seeds = is_new and self._seeds_private and bool(search.findings.generators)
        if not (names & awaited or by_chance or tables or needs_seeds):
            return made
        if tables:
            self._rebuild(tables, task)
        user.load_object(snapshot.thaw() if snapshot else {})
        self._context.write(generators)
        if by_chance:  # No new worker would come by the same numbers.
            assert self._context.info is not None
            user.private.seed(by_chance, self._context.info.seed)
        return make(task)

    def _rebuild(self, tables: list[Filled], task: Task) -> None:
        """A table that is drawn once from a generator of the dataset's must be the same in every worker."""
        user = self._user
        empty(tables)
        with user.private.kept(), contextlib.suppress(Exception):
            user.target[task.indices[0]]

    def _made_since(self, before: Findings) -> set[str]:
        search = self._user.search
        known = before.generators | before.parts
        now = search.findings.generators | search.findings.parts
        return {name for name, value in now.items() if known.get(name) is not value}

    def _note(self, task: Task, names: set[str]) -> bool:
        """Returns whether any is made for the first time. One that every sample makes anew needs nothing more."""
        user = self._user
        if names <= user.made_at_first_use:
            return False
        user.made_at_first_use |= names
        is_needed = not self._seeds_private or not names.isdisjoint(user.parts.found)
        entry = [task.indices, task.places]
        if is_needed and len(user.first_uses) < MAX_FIRST_USES and values.is_standard(entry):
            user.first_uses = [*user.first_uses, entry]
        return True
