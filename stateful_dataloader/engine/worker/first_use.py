"""Handles generators and stateful objects that a map-style dataset creates, or seeds, only when it is first read.

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng()

Such a generator cannot be restored or seeded before it exists. So a worker's state lists, as `first_uses`, the indices
of the batches that created any, and a resume loads those again before it restores the rest. Under `seed=`, a batch that
creates a generator is made a second time at once, with the new generator seeded.

The generator above also takes its seed from the system. It would give other numbers in every new worker, so no later
epoch could resume. To detect that, a worker makes the batch again on copies of the dataset as it was before the batch.
If the copies' generators differ from each other, the real one is seeded from the worker's seed.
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

# The most batches that a checkpoint lists, for one worker, as having created a generator or a stateful object.
MAX_FIRST_USES = 64
# A dummy path, listed among the generators that a batch has created. It says that the first batch changed an object
# that already held a generator, as by setting `self.is_seeded = True`, so a resume must repeat that batch too.
_SET_UP = "set up"

Make = Callable[[Task], tuple[Any, int]]


class FirstUse:
    """Makes one worker's batches, and notices when a batch has created a generator or a stateful object.

    After the first batch, the whole dataset is searched for such objects. That is slow, so after later batches it is
    searched again only if a cheap test sees a change.
    """

    def __init__(self, user: UserState, context: WorkerContext, seeds_private: bool, in_own_process: bool) -> None:
        self._in_own_process = in_own_process
        self._user = user
        self._context = context
        self._seeds_private = seeds_private
        # While `_is_careful`, batches go through the slower `_make_repeatably`, which can undo a batch. That is needed
        # for the first batch, and while a checkpoint has a state for an object that the dataset has yet to create.
        self._is_first = self._is_careful = True
        # A record of the dataset after the first batch, or after the latest one that created a generator. From it,
        # `_find_unrepeatable` builds copies to test whether a new generator is seeded from the system or the clock.
        # None if the worker skips that test: outside a worker process, or if `seed=` seeds the dataset's generators.
        self._last: _ObjectsBefore | None = None

    def make(self, make: Make, task: Task) -> tuple[Any, int]:
        """Return `make(task)`, calling it again if the batch has created a generator that needs a seed."""
        user = self._user
        if self._is_careful:
            return self._make_repeatably(make, task)
        search = user.search
        before = search.findings
        generators = self._context.last_read
        made = make(task)
        if search.watch.has_changed():
            search.poll()
        if search.findings is before:
            return made
        names = self._made_since(before)
        if not self._record_first_use(task, names) or user.has_state():
            return made
        if self._seeds_private:
            return make(task)
        if self._last is not None and self._context.keeps_own and len(user.first_uses) < MAX_FIRST_USES:
            if unrepeatable := self._find_unrepeatable(names, self._last, task, generators):
                made = self._make_again(make, task, generators, unrepeatable)
            self._last = _ObjectsBefore(user)
        return made

    def begin(self) -> None:
        """Make the next batch undoable: if it creates a generator that has a loaded state, it must be made again."""
        self._is_careful = True

    def _make_repeatably(self, make: Make, task: Task) -> tuple[Any, int]:
        """Make a batch so that it can be undone, and make it again if the dataset has created a generator meanwhile.

        This is for the worker's first batch, and for any batch while a checkpoint has a state for a generator or object
        that the dataset has yet to create (`awaited`). Before the second attempt, the new generator gets that state. If
        there is none, it is seeded: from `seed=`, or from the worker's seed if it had seeded itself from the system.
        """
        user = self._user
        search = user.search
        awaited = user.private.awaited.keys() | user.parts.awaited.keys()
        if not (awaited or self._is_first):
            self._is_careful = False
            return self.make(make, task)
        before = _ObjectsBefore(user)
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
        # Keep using this slow method only while some object is `awaited`. That set is from before this batch, so if the
        # batch created the last such object, the next call clears the flag. After another load, `begin` sets it.
        self._is_careful = bool(awaited)
        is_new = self._record_first_use(task, names)
        unrepeatable = self._find_unrepeatable(names - awaited, before, task, generators) if tries_copy else []
        if tries_copy:
            self._last = _ObjectsBefore(user) if names else before
        needs_seeds = is_new and self._seeds_private and bool(search.findings.generators)
        if not (names & awaited or unrepeatable or needs_seeds):
            return made
        user.load_object(snapshot.thaw() if snapshot else {})
        return self._make_again(make, task, generators, unrepeatable)

    def _make_again(self, make: Make, task: Task, generators: States, unrepeatable: list[str]) -> tuple[Any, int]:
        """Restore the states in `generators`, reseed those named in `unrepeatable`, and make the batch again."""
        self._context.write(generators)
        if unrepeatable:
            assert self._context.info is not None
            self._user.private.seed(unrepeatable, self._context.info.seed)
        return make(task)

    def _set_up(self, task: Task) -> None:
        """Load one sample and discard it, before `seed=` starts to reseed the dataset's generators for each sample.

        A dataset may fill a table from its own generator on first use. If that happened under a sample's seed, the
        table would differ from worker to worker, since each begins with a different sample.
        """
        user = self._user
        user.note_set_up()
        with user.private.kept(), self._context.preserving_models_gpu(), contextlib.suppress(Exception):
            sample = user.target[task.indices[0]]
            if inspect.iscoroutine(sample):
                sample.close()

    def _find_unrepeatable(self, names: set[str], before: _ObjectsBefore, task: Task, generators: States) -> list[str]:
        """Return the generators in `names` whose state after `task`'s batch differs each time that it is made again.

        Each attempt runs on a copy of the dataset as it was `before`, from the states in `generators`. So a generator
        that still differs must have been seeded from outside the loader's control, as by the system or the clock.
        """
        found = sorted(names & self._user.search.findings.generators.keys())
        if not found:
            return []
        present = last = self._context.read_everything()
        try:
            # Compare one copy with the real dataset, and then a second copy with the first. A single difference may
            # come from a cache or a counter that only the real dataset has, and not from a random seed.
            for _ in range(2):
                self._context.write(generators)
                with throwaway({}) as made:
                    again = self._made_by_copy(found, before.copy_of_roots(made), task)
                found = [name for name in found if name in again and again[name] != last[name]]
                last = again
                if not found:
                    break
        except Exception:  # The dataset cannot be copied, or cannot be read twice.
            return []
        finally:
            self._context.write(present)
        return found

    def _made_by_copy(self, names: list[str], roots: dict[str, Any], task: Task) -> States:
        """Load `task` from the copied dataset in `roots`, and return the states of the copy's generators.

        Generators that the copy shares with the real dataset, such as class attributes and globals, are left out.
        """
        user = self._user
        dataset = roots[user.role]
        if gets_many(dataset):
            samples = all_awaited(dataset.__getitems__(task.indices), awaited)
        else:
            samples = [awaited(dataset[index]) for index in task.indices]
        if any(name.startswith("collate_fn") for name in names):
            roots["collate_fn"](samples)
        trial = UserState(dataset, user.role, ())
        trial.search_in(roots.get("collate_fn"))
        own = user.search.findings.generators
        made = trial.search.findings.generators
        return {name: state for name, state in trial.private.read().items() if made[name] is not own.get(name)}

    def _made_since(self, before: SearchResult) -> set[str]:
        """Return the paths of the generators and stateful objects that are new or replaced since `before`."""
        search = self._user.search
        known = before.generators | before.parts
        now = search.findings.generators | search.findings.parts
        return {name for name, value in now.items() if known.get(name) is not value}

    def _record_first_use(self, task: Task, names: set[str]) -> bool:
        """Record that loading `task` made the dataset create the generators or stateful objects at the paths `names`.

        A resume loads the tasks in `first_uses` again, so that those objects exist to be restored. Returns whether any
        path is new: if every sample assigns a new `self.rng`, that is recorded only the first time.
        """
        user = self._user
        if names <= user.made_at_first_use:
            return False
        # Generators that are seeded for each sample have no state to restore, so a resume need not create them.
        is_needed = not self._seeds_private or not names.isdisjoint(user.parts.found)
        entry = [task.indices, task.places]
        is_saved = is_needed and len(user.first_uses) < MAX_FIRST_USES and values.is_standard(entry)
        user.note_first_use(names, [*user.first_uses, entry] if is_saved else user.first_uses)
        return True


class _ObjectsBefore:
    """A shallow record of the attributes and items of the dataset's objects, taken before a batch.

    From it, a copy of the dataset as it was before the batch can be built later, in the rare case that one is needed.
    """

    def __init__(self, user: UserState) -> None:
        self.findings = user.search.findings
        self._user = user
        self._contents = {id(holder): (holder, _contents_of(holder)) for holder in user.search.containers}

    def changed_owners(self) -> list[tuple[Any, dict[Any, Any]]]:
        """Return each object that has changed since this record was taken, with its old attributes or items.

        Only objects that hold a generator or a stateful object, directly or through others, are included.
        """
        owners = {id(step.parent.value): step.parent.value for step in self._user.search.ways if step.parent}
        found = [(owner, self._contents.get(id(_container_of(owner)))) for owner in owners.values()]
        return [(owner, entry[1]) for owner, entry in found if entry and not _has_same_items(*entry)]

    def copy_of_roots(self, made: dict[int, Any]) -> dict[str, Any]:
        """Return copies of the dataset and `collate_fn` as they were when this record was taken.

        Every object that is copied on the way is added to `made`, under the id of its original.
        """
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
    """Return `owner` if it is a dict or a list, and otherwise the dict of its attributes."""
    return owner if issubclass(type(owner), dict) or type(owner) is list else own_attributes(owner)


def _contents_of(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container)) if type(container) is list else dict.copy(container)


def _has_same_items(container: Any, contents: dict[Any, Any]) -> bool:
    now = _contents_of(container)
    return now.keys() == contents.keys() and all(map(operator.is_, now.values(), contents.values()))
