"""The surroundings in which a worker runs users' code: its worker info and its random generators.

| where it runs                          | its generators                                 |
|----------------------------------------|------------------------------------------------|
| a process of its own                   | the globals, which are then its own            |
| a process or the trainer, with others  | the globals, *borrowed* and put back each step |
| a thread                               | one torch generator of its own                 |
| the trainer, with no workers or `seed` | the data's own, which `MainRng` swaps in       |

The private generators of its dataset go with those: they are its own, borrowed, or the main process's.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import torch

from ... import torch_private
from ...checkpoint.generators import GLOBAL_NAMES, GlobalGenerators, States, WorkerGenerators, derive_seed
from ...errors import StateError, warn_of_resume
from ...ranks import reading_for_all
from ...transport.collate import collating_unshared
from ..pools import Where
from ..rng.main import MainRng
from ..user_state.private_generators import PrivateGenerators
from ..user_state.state import UserState
from .config import WorkerConfig

T = TypeVar("T")
U = TypeVar("U")
Seed = Callable[[str, int], None]  # seeds all of a worker's generators, for a purpose and a place

_AS_IT_IS = contextlib.nullcontext()
_REMEDIES = (
    "Keep its data as it was, give it state_dict() and load_state_dict() that cover all that it depends on, "
    '{}or pass resume="best_effort" to go on regardless'
)
_SEED = "pass seed=, since outside the loader's own thread the data shares the program's generators, "


@dataclass(frozen=True)
class WorkerInfo:
    """torch's fields, and a generator that belongs to this worker alone and is part of the state."""

    id: int
    num_workers: int
    seed: int
    dataset: Any
    generator: torch.Generator


@dataclass
class Restoring:
    """A worker is going back into its epoch. A stream that is to go on differently from there says so here."""

    will_replay: bool  # Those batches must be made as they first were.
    change_course: Callable[[], None] | None = None  # is called after them


class WorkerContext:
    """Code that it runs sees this worker's info and generators, and leaves those of all others as they were."""

    def __init__(
        self,
        own: WorkerGenerators | None,
        info: WorkerInfo | None = None,
        *,
        is_borrowed: bool = False,
        seeds_each_sample: bool = False,
        is_partition: bool = False,
        is_dispatched: bool = False,
        main: MainRng | None = None,
    ) -> None:
        self.info = info
        self.info_was_read = False
        self.is_partition = is_partition  # one copy of a partitioned stream, which is to see a single rank
        self.main = main  # if it works on the user's own object, in the main process
        self.private: PrivateGenerators | None = None
        self.say: Callable[[str], None] = warn_of_resume
        self.keeps_own = own is not None and not seeds_each_sample  # so that their states matter
        self.is_borrowed = own is not None and is_borrowed
        self.epoch = 0  # the loader's
        self.seed = 0  # of this epoch: the same on all ranks under `seed=`, and otherwise this rank's base seed
        self.best_effort = False
        self.shard_count = 0  # of a ShardedStream as this epoch began, if it has more now
        self.reads_unguarded = False  # this epoch, as `EpochConfig` explains
        self.restoring: Restoring | None = None
        self.asked: set[str] = set()  # of either info, where that is watched
        self._is_watched = is_partition or is_dispatched
        self.torch_info = info and self._watched(
            torch_private.make_worker_info(info.id, info.num_workers, info.seed, info.dataset)
        )
        self._shown_info = self._watched(info) if is_dispatched else info
        self._own = own
        self._shared = own
        # The same generators if their states matter, read in a way that is quick if none has moved.
        self._kept = (GlobalGenerators() if own.is_global else own) if own and self.keeps_own else None
        self.last_read: States = {}  # by `read_own`, which follows every step
        self._held_still: States | None = None
        self._as_seeded: States = {}
        self._moved: set[str] = set()
        self._parked: States = {}
        self._parked_private: States = {}
        self._own_private: PrivateGenerators | None = None  # unless they are the main process's

    def attach(self, private: PrivateGenerators, say: Callable[[str], None]) -> None:
        """Take up the generators that its dataset holds, and the way to warn the user."""
        self.private = private
        self._own_private = private if self.main is None else None
        self.say = say

    def run(self, action: Callable[[T], U], argument: T) -> U:
        outer = running.context
        try:
            running.context = self
            if self.is_partition:
                with reading_for_all():
                    return self._run_borrowed(action, argument) if self.is_borrowed else action(argument)
            if self.is_borrowed:
                return self._run_borrowed(action, argument)
            data = self.main and self.main.data
            return data.run(action, argument) if data else action(argument)
        finally:
            running.context = outer

    def begin_epoch(
        self, number: int, seed: int, best_effort: bool = False, shard_count: int = 0, reads_unguarded: bool = False
    ) -> None:
        self.epoch = number
        self.seed = seed
        self.best_effort = best_effort
        self.shard_count = shard_count
        self.reads_unguarded = reads_unguarded

    @contextlib.contextmanager
    def while_restoring(self, will_replay: bool) -> Iterator[Restoring]:
        outer = self.restoring
        restoring = self.restoring = Restoring(will_replay)
        try:
            yield restoring
        finally:
            self.restoring = outer
        if restoring.change_course is not None:
            restoring.change_course()

    @contextlib.contextmanager
    def by_rules_of(self, reads_unguarded: bool) -> Iterator[None]:
        """For replaying an earlier epoch, which a migration may have marked as `EpochConfig` explains."""
        own = self.reads_unguarded
        try:
            self.reads_unguarded = own or reads_unguarded
            yield
        finally:
            self.reads_unguarded = own

    # Worker info:

    def replace_torch_info(self, torch_info: Any) -> None:
        self.torch_info = torch_info

    def read_info(self) -> WorkerInfo | None:
        self.info_was_read = True
        return self._shown_info

    def info_with(self, generator: torch.Generator) -> WorkerInfo:
        """Without workers, the trainer passes for the only one."""
        info = self.info or WorkerInfo(0, 1, self.seed, self.private and self.private.search.target, generator)
        return self._watched(WorkerInfo(info.id, info.num_workers, info.seed, info.dataset, generator))

    def _watched(self, info: T) -> T:
        return cast(T, _Watched(info, self.asked)) if self._is_watched else info

    @property
    def was_asked(self) -> bool:
        """Which worker it is. Only a partition can tell if that was through torch's function."""
        return self.info_was_read or not self.asked.isdisjoint(("id", "seed", "dataset"))

    def has_drawn(self) -> bool:
        """From its own generators, since they were seeded."""
        return self._own is not None and self._own.read() != self._as_seeded

    # Seeding:

    def seed_like_torch(self, base_seed: int, worker: int) -> None:
        if self._own is not None:
            self._own.seed_like_torch(base_seed, worker)
            self.mark_seeded()

    def seed_for(self, purpose: str, place: int) -> int:
        assert self._own is not None
        seed = derive_seed(self.seed, purpose, place)
        self._own.seed(seed)
        return seed

    def mark_seeded(self) -> None:
        """Generators that stay as they are now need no place in the state: seeding brings them back."""
        self._as_seeded = self._kept.read() if self._kept else {}
        self._moved = set()

    # States:

    @property
    def global_names(self) -> frozenset[str]:
        """The global generators whose states the loader answers for here."""
        if self._own is not None:
            return GLOBAL_NAMES if self._own.is_global else frozenset()
        return GLOBAL_NAMES if self.main else frozenset()

    def shared_generators(self) -> WorkerGenerators:
        """Those that its code reaches without holding them: its own, or else the globals."""
        self._shared = self._shared or WorkerGenerators()
        return self._shared

    def hold_still(self, is_still: bool) -> None:
        """While reads are in flight any draw will be undone, so it must not get into a state."""
        self._held_still = None
        if is_still:
            self._held_still = self.read_own()

    def read_own(self) -> States:
        if self._held_still is not None:
            return self._held_still
        own = self._without_seeded(self._kept.read()) if self._kept else {}
        private = self._own_private
        self.last_read = own if private is None or private.is_empty else own | private.read()
        return self.last_read

    def read_parked(self) -> States:
        """`read_own`, from outside `run`. Only for a worker in the main process."""
        return self._without_seeded(self._parked)

    def read_private(self) -> States:
        return {} if self.private is None else self.private.read()

    def read_all(self) -> States:
        """All that a resume needs."""
        return self.read_own() | self.read_shared()

    def read_shared(self) -> States:
        """Those that other code in the main process may move between two steps."""
        main = self.main
        if main is None:
            return {}
        held = main.given.read() | self.read_private()
        return held if main.data is None else main.data.program.generators.read() | held

    def read_everything(self) -> States:
        """Those that stand as they were seeded too."""
        return (self._own.read() if self._own else {}) | self.read_all()

    def write(self, states: States) -> None:
        if self._own is not None:
            self._own.write(self._as_seeded | states)
        self.write_shared(states)

    def write_shared(self, states: States) -> None:
        if self.main is not None:
            self.main.given.write(states)
            if self.main.data is not None:
                self.main.data.program.generators.write(states)
        if self.private is not None:
            self.private.write(states)

    def own_kept(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._own is None else self._own.kept()

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Going over old ground leaves the generators of the main process as they were."""
        if self.main is None:
            yield
            return
        assert self.private is not None
        data = self.main.data
        with (
            self.main.given.kept(),
            data.program.generators.kept() if data else _AS_IT_IS,
            self.private.kept(only_known=True),
        ):
            yield

    def _without_seeded(self, states: States) -> States:
        if states != self._as_seeded:
            self._moved.update(name for name in states if states[name] != self._as_seeded[name])
        if not self._moved:
            return {}
        return {name: state for name, state in states.items() if name in self._moved}

    def _run_borrowed(self, action: Callable[[T], U], argument: T) -> U:
        assert self._own is not None
        lenders_states = self._own.read()
        lenders_info = torch.utils.data.get_worker_info()
        try:
            self._own.write(self._parked)
            torch_private.set_worker_info(self.torch_info or lenders_info)
            with _AS_IT_IS if self.torch_info is None else collating_unshared():
                return action(argument) if self._own_private is None else self._run_on_private(action, argument)
        finally:
            self._parked = self._own.read() if self.keeps_own else {}
            self._own.write(lenders_states)
            torch_private.set_worker_info(lenders_info)

    def _run_on_private(self, action: Callable[[T], U], argument: T) -> U:
        """Copies of a dataset still share the generators of its class, its closures and its module."""
        private = self._own_private
        assert private is not None
        with private.kept():
            private.write(self._parked_private)
            try:
                return action(argument)
            finally:
                self._parked_private = private.read()


class _Watched:
    """Stands in for our worker info or torch's, and notes the names that it is asked for."""

    def __init__(self, info: object, asked: set[str]) -> None:
        object.__setattr__(self, "parts", (info, asked))

    def __getattribute__(self, name: str) -> Any:
        info, asked = object.__getattribute__(self, "parts")
        asked.add(name)
        return getattr(info, name)


def make_contexts(
    datasets: dict[int, Any],
    num_workers: int,
    base_seed: int,
    where: Where,
    seeds_each_sample: bool,
    is_partition: bool = False,
    is_dispatched: bool = False,
) -> dict[int, WorkerContext]:
    """For the workers that run in one place, given each one's dataset by its number. It also sets a process up."""
    is_borrowed = where is Where.INLINE or (where is Where.PROCESS and len(datasets) > 1)
    contexts = {}
    for number, dataset in datasets.items():
        own = WorkerGenerators(torch.Generator() if where is Where.THREAD else None)
        info = WorkerInfo(number, num_workers, base_seed + number, dataset, own.torch)
        contexts[number] = WorkerContext(
            own,
            info,
            is_borrowed=is_borrowed,
            seeds_each_sample=seeds_each_sample,
            is_partition=is_partition,
            is_dispatched=is_dispatched,
        )
    if where is Where.PROCESS:
        first = min(datasets)
        _seed_accelerators(base_seed + first)  # Each worker seeds the CPU's generator.
        torch_private.set_worker_info(contexts[first].torch_info)
    return contexts


def _seed_accelerators(seed: int) -> None:
    # torch formats the whole stack for each kind of device that it seeds, which is a tenth of a short epoch.
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        torch.manual_seed(seed)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


class _Running(threading.local):
    """What this thread is doing."""

    context: WorkerContext | None = None
    reads_ahead = False  # for a pipeline, while the thread that owns the generators goes on drawing from them

    def read_ahead_for(self, context: WorkerContext | None) -> None:
        self.context = context
        self.reads_ahead = True


class HasInfo(Protocol):
    """A sample that is being loaded beside others, or a shard that is being read. It has a worker info of its own."""

    context: WorkerContext

    def info(self) -> WorkerInfo | None: ...


running = _Running()
# Not a thread's, because coroutines share one.
current_sample: contextvars.ContextVar[HasInfo | None] = contextvars.ContextVar("current_sample", default=None)


def get_worker_info() -> WorkerInfo | None:
    """Like `torch.utils.data.get_worker_info()`, and right in thread workers too.

    Returns:
        None outside a worker. Otherwise `id`, `num_workers`, `seed`, `dataset` and `generator`. The last is a
            `torch.Generator` that resumes exactly. Under `threads_per_worker`, each sample has its own. Inside a
            `ShardedStream`'s `read`, `id` is 0 and `num_workers` is 1.
    """
    context = running.context
    sample = current_sample.get()
    if sample is not None and context in (None, sample.context):  # and not a loader inside the dataset
        return sample.info()
    return worker_info_of(context)


def worker_info_of(context: WorkerContext | None) -> WorkerInfo | None:
    """The worker's own, whatever it is loading."""
    if context is not None and context.info is not None:
        return context.read_info()
    info = torch.utils.data.get_worker_info()
    if info is None:
        return None
    return WorkerInfo(info.id, info.num_workers, info.seed, info.dataset, torch.default_generator)


class Sample:
    """Under `seed=`, its generator gives the numbers that the worker's own would have given for it."""

    __slots__ = ("_generator", "_place", "_purpose", "_seed", "context")

    def __init__(self, context: WorkerContext, seed: Seed | None, purpose: str, place: int | None) -> None:
        """Without a `place` it has the worker's generator."""
        self.context = context
        self._seed = seed
        self._purpose = purpose
        self._place = place
        self._generator: torch.Generator | None = None  # made on demand, since most samples ask for none

    def info(self) -> WorkerInfo | None:
        context = self.context
        if self._place is None:
            return context.read_info()
        if self._generator is None:
            # Persistent workers keep their base seed from epoch to epoch.
            epoch = () if self._seed else (context.epoch,)
            seed = derive_seed(context.seed, *epoch, self._purpose, self._place)
            self._generator = torch.Generator().manual_seed(seed)
        return context.info_with(self._generator)

    def take_over_globals(self) -> None:
        """The rest of its loading runs alone, on the worker's generators. They go on from where its own stands."""
        if self._seed is None or self._place is None:
            return
        self._seed(self._purpose, self._place)
        workers = self.context.shared_generators().torch
        if self._generator is not None:
            workers.set_state(self._generator.get_state())
        self._generator = workers


class WorkerWarnings:
    """Warnings wait here for the worker's next reply, since only the main process can give them."""

    def __init__(self, config: WorkerConfig, user: UserState, context: WorkerContext) -> None:
        self._is_best_effort = config.resume == "best_effort"
        self._user = user
        self._main = context.main
        self._waiting: tuple[str, ...] = ()

    def add(self, warning: str) -> None:
        self._waiting += (warning,)

    def mismatch(self, what: str, remedies: str | None = None) -> None:
        """The resume is not exact. That is an error, unless the user has chosen to go on."""
        if not self._is_best_effort:
            remedies = remedies or self._user.adapters.replay_remedies() or _REMEDIES.format(self._about_seed())
            raise StateError(f"cannot resume exactly: {what}. {remedies}")
        self.add(f"This resume is not exact: {what}.")

    def _about_seed(self) -> str:
        data = self._main and self._main.data
        return _SEED if data and not data.program.may_swap else "(seed= would not help) "

    def take(self) -> tuple[str, ...]:
        warnings = self._waiting
        self._waiting = ()
        return warnings
