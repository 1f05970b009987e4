"""Generators and stateful parts that a map-style dataset makes, or seeds, only when it is first read from.

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng()

They cannot be given a state or a seed before they exist. So a worker's state lists the batches that made them, and a
resume loads those again before it restores anything. Under `seed=`, such a batch is made a second time at once.

The generator above would also start elsewhere in every new worker, so no later epoch could resume. To find that out, a
worker makes that batch again on copies of the dataset as it was. If the copies' generators differ, the real one is
seeded from the worker's seed.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
from collections.abc import Callable
from typing import Any

from ...checkpoint import values
from ...checkpoint.generators import States
from ...introspection.references import own_attributes
from ..messages import Task
from ..user_state.copies import light_copy_of, throwaway
from ..user_state.search import SearchResult
from ..user_state.state import UserState
from .awaiting import all_awaited, awaited
from .context import WorkerContext
from .fetch import gets_many

MAX_FIRST_USES = 64  # in one worker's state
_SET_UP = "set up"  # stands among the names for an object that has changed as it was first used

Make = Callable[[Task], tuple[Any, int]]


class FirstUse:
    """Watches one worker's batches. The first is followed by a whole search, and the others by a cheap look."""

    def __init__(self, user: UserState, context: WorkerContext, seeds_private: bool, in_own_process: bool) -> None:
        self._in_own_process = in_own_process
        self._user = user
        self._context = context
        self._seeds_private = seeds_private
        self._is_first = self._is_wary = True
        self._last: _Before | None = None  # from since a generator was last made, if copies are tried

    def make(self, make: Make, task: Task) -> tuple[Any, int]:
        user = self._user
        if self._is_wary:
            return self._make_warily(make, task)
        search = user.search
        before = search.findings
        generators = self._context.last_read
        made = make(task)
        if search.watch.has_changed():
            search.poll()
        if search.findings is before:
            return made
        names = self._made_since(before)
        if not self._note(task, names) or user.has_state():
            return made
        if self._seeds_private:
            return make(task)
        if self._last is not None and self._context.keeps_own and len(user.first_uses) < MAX_FIRST_USES:
            if by_chance := self._seeded_by_chance(names, self._last, task, generators):
                made = self._make_again(make, task, generators, by_chance)
            self._last = _Before(user)
        return made

    def begin(self) -> None:
        """The worker has been started, perhaps from a state."""
        self._is_wary = True

    def _make_warily(self, make: Make, task: Task) -> tuple[Any, int]:
        """Makes the batch so that it can be made again: the first, and any while a saved state waits for its owner."""
        user = self._user
        search = user.search
        awaited = user.private.awaited.keys() | user.parts.awaited.keys()
        if not (awaited or self._is_first):
            self._is_wary = False
            return self.make(make, task)
        before = _Before(user)
        tries_copy = self._is_first and self._in_own_process and not self._seeds_private
        generators = self._context.read_everything() if awaited or tries_copy else {}
        snapshot = user.try_capture() if (awaited or tries_copy or self._seeds_private) and user.has_state() else None
        if self._seeds_private and search.findings.generators and not user.is_set_up:
            self._set_up(task)
            user.load_object(snapshot.thaw() if snapshot else {})
        made = make(task)
        if self._is_first:
            search.refresh()
        search.poll()
        names = self._made_since(before.findings)
        if self._is_first and not self._seeds_private and search.findings.generators and before.changed_owners():
            names.add(_SET_UP)
        self._is_first = False
        self._is_wary = bool(awaited)  # Only a start makes a state wait, and this batch may have found its owner.
        is_new = self._note(task, names)
        by_chance = self._seeded_by_chance(names - awaited, before, task, generators) if tries_copy else []
        if tries_copy:
            self._last = _Before(user) if names else before
        needs_seeds = is_new and self._seeds_private and bool(search.findings.generators)
        if not (names & awaited or by_chance or needs_seeds):
            return made
        user.load_object(snapshot.thaw() if snapshot else {})
        return self._make_again(make, task, generators, by_chance)

    def _make_again(self, make: Make, task: Task, generators: States, by_chance: list[str]) -> tuple[Any, int]:
        self._context.write(generators)
        if by_chance:
            assert self._context.info is not None
            self._user.private.seed(by_chance, self._context.info.seed)
        return make(task)

    def _set_up(self, task: Task) -> None:
        """Load one sample unseeded. A table that it draws from its own generator is then the same in every worker."""
        user = self._user
        user.is_set_up = True
        with user.private.kept(), contextlib.suppress(Exception):
            sample = user.target[task.indices[0]]
            if inspect.iscoroutine(sample):
                sample.close()

    def _seeded_by_chance(self, names: set[str], before: _Before, task: Task, generators: States) -> list[str]:
        """Those of `names` that stand elsewhere each time that `task` is made from the same `generators`."""
        found = sorted(names & self._user.search.findings.generators.keys())
        if not found:
            return []
        present = last = self._context.read_everything()
        try:
            for _ in range(2):  # One copy may differ from the real dataset only because of a cache or a counter.
                self._context.write(generators)
                with throwaway({}) as made:
                    again = self._made_by_copy(found, before.copy_of_roots(made), task)
                found = [name for name in found if name in again and again[name] != last[name]]
                last = again
                if not found:
                    break
        except Exception:  # It cannot be copied, or cannot be read twice.
            return []
        finally:
            self._context.write(present)
        return found

    def _made_by_copy(self, names: list[str], roots: dict[str, Any], task: Task) -> States:
        """Without the generators that a copy shares, as in a class or a module."""
        user = self._user
        dataset = roots[user.role]
        if gets_many(dataset):
            samples = all_awaited(dataset.__getitems__(task.indices), awaited)
        else:
            samples = [awaited(dataset[index]) for index in task.indices]
        if any(name.startswith("collate_fn") for name in names):
            roots["collate_fn"](samples)
        trial = UserState(dataset, user.role, ())
        trial.look_in(roots.get("collate_fn"))
        own = user.search.findings.generators
        made = trial.search.findings.generators
        return {name: state for name, state in trial.private.read().items() if made[name] is not own.get(name)}

    def _made_since(self, before: SearchResult) -> set[str]:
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


class _Before:
    """The attributes of a dataset's objects, and the items of its lists that have room, before a batch."""

    def __init__(self, user: UserState) -> None:
        self.findings = user.search.findings
        self._user = user
        self._contents = {id(holder): (holder, _contents_of(holder)) for holder in user.search.containers}

    def changed_owners(self) -> list[tuple[Any, dict[Any, Any]]]:
        """Those on the way to a generator or a part, each with the attributes or items that it had."""
        owners = {id(step.parent.value): step.parent.value for step in self._user.search.ways if step.parent}
        found = [(owner, self._contents.get(id(_container_of(owner)))) for owner in owners.values()]
        return [(owner, entry[1]) for owner, entry in found if entry and not _has_same_items(*entry)]

    def copy_of_roots(self, made: dict[int, Any]) -> dict[str, Any]:
        """`made` gets the copies, by the ids of their originals."""
        changed = self.changed_owners()
        made.update({id(owner): copy.copy(owner) for owner, _ in changed})
        for owner, contents in changed:
            copied = light_copy_of(contents, contents, made)
            earlier = _container_of(made[id(owner)])
            if type(earlier) is list:
                earlier[:] = copied.values()
            else:
                earlier.clear()
                earlier.update(copied)
        roots = dict(self._user.search.roots)
        return light_copy_of(roots, roots, made)


def _container_of(owner: Any) -> Any:
    return owner if issubclass(type(owner), dict) or type(owner) is list else own_attributes(owner)


def _contents_of(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container)) if type(container) is list else dict.copy(container)


def _has_same_items(container: Any, contents: dict[Any, Any]) -> bool:
    now = _contents_of(container)
    return now.keys() == contents.keys() and all(map(operator.is_, now.values(), contents.values()))
