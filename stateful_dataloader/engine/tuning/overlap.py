"""What can be told about a user's function from its code, where its effects cannot be seen."""

from __future__ import annotations

import enum
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.utils.data import default_collate, default_convert

from ...errors import Advice
from ..messages import Task
from ..pools import Cancellation, Cancelled, Queued
from ..user_state.state import UserState
from ..worker.batch_maker import BatchMaker
from ..worker.config import WorkerConfig
from ..worker.context import Sample, Seed, WorkerContext
from ..worker.fetch import MapFetcher
from ..worker.first_use import Make
from .reads import Job, Load, PeekWatch, Read, Readers, load_of, load_of_many

_LOOK_EVERY = 0.005  # seconds, for new tasks and for cancellation
_NEVER_RANDOM = (default_collate, default_convert, list, tuple, len)  # as a `collate_fn`
_DRAWS = (
    "threads_per_worker is not used, because the dataset draws from a global or shared random generator: "
    "overlapped draws would come in an order of chance, so samples are made one at a time. Draw from "
    "stateful_dataloader.get_worker_info().generator, or move the random part out with View(reader).map(augment)."
)
_HAS_STATE = (
    "threads_per_worker is not used, because the dataset has a state: it could change in an order of chance, so "
    "samples are made one at a time. Raise num_workers instead."
)


class OverlappingBatchMaker(BatchMaker):
    """The `BatchMaker` of a worker with `threads_per_worker` above 1."""

    _overlap: Overlap | None = None  # from the first `iterate` on

    @property
    def is_overlapping(self) -> bool:
        return self._overlap is not None and self._overlap.pace is not Pace.ONE_AT_A_TIME

    def stop_reading(self) -> None:
        if self._overlap is not None:
            self._overlap.drop()

    def _map_fetcher(self, dataset: Any) -> MapFetcher:
        config = self._config
        seed = self._seeds.seed if config.seeded else None
        if self._overlap is None:
            self._overlap = Overlap(config, self._user, self._context, self._cancellation, seed, self._queued)
        self._overlap.drop()
        return OverlappedFetcher(dataset, config, self._cancellation, seed, self._context, self._overlap)

    def _guarded(self, make: Make) -> Make:
        return make if self._overlap is None else functools.partial(self._overlap.make, make)


class OverlappedFetcher(MapFetcher):
    """It seeds only what runs in the worker's own thread, since seeding would look like a draw."""

    def __init__(
        self,
        dataset: Any,
        config: WorkerConfig,
        cancellation: Cancellation,
        seed: Seed | None,
        context: WorkerContext,
        overlap: Overlap,
    ) -> None:
        super().__init__(dataset, config, cancellation, seed, context)
        self._overlap = overlap
        self._seconds: list[float] = []

    def fetch(self, task: Task) -> tuple[Any, int]:
        self.skipped = ()
        self._seconds = []
        if self._gets_many:
            return self._fetch_at_once(task)
        samples = self._fetch_each(self._load, task)
        return samples, len(samples)

    def durations(self) -> Sequence[float]:
        return () if self.skipped else self._seconds

    def seed_collation(self, task: Task) -> None:
        if self._overlap.pace is not Pace.CONTINUOUS:
            super().seed_collation(task)

    def _load(self, task: Task, offset: int, index: Any) -> Any:
        read = self._overlap.load(task, offset, is_whole=False)
        self._seconds.append(read.seconds)
        return read.value

    def _load_all(self, task: Task, indices: Any) -> Any:
        if indices is not task.indices:
            return self._load_alone(task, indices, 0, is_whole=True)
        read = self._overlap.load(task, 0, is_whole=True)
        self._seconds = [read.seconds / len(indices) for _ in indices]
        return read.value

    def _try_alone(self, task: Task, offset: int, index: Any) -> Any:
        self._load_alone(task, [index], offset, is_whole=False)
        return index

    def _load_alone(self, task: Task, indices: Any, offset: int, is_whole: bool) -> Any:
        read = self._overlap.read_of(load_of_many(self._dataset, indices), task, offset, is_whole)
        return self._overlap.load_alone(read).value


class Pace(enum.Enum):
    """How reads overlap. It only ever goes down this list."""

    CONTINUOUS = enum.auto()
    IN_WAVES = enum.auto()
    ONE_AT_A_TIME = enum.auto()


def _first_pace(config: WorkerConfig, context: WorkerContext) -> Pace:
    if context.is_borrowed or context.main:  # The generators are another's between two batches.
        return Pace.IN_WAVES
    return Pace.CONTINUOUS if any(config.collate_fn is known for known in _NEVER_RANDOM) else Pace.IN_WAVES


class Overlap:
    """One worker's reads. `_stillness` has the generators from before those that are not yet vouched for, if any."""

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        cancellation: Cancellation,
        seed: Seed | None,
        queued: Queued,
    ) -> None:
        """`seed` is given under `seed=`."""
        self._seed = seed
        self._queued = queued
        self.pace = _first_pace(config, context)
        self._config = config
        self._user = user
        self._context = context
        self._cancellation = cancellation
        self._readers = Readers(config.threads, context)
        self._jobs: deque[tuple[Task, Job]] = deque()
        self._stillness: RngGuard | None = None
        self._watch = PeekWatch()
        self._watched: set[type | None] = set()  # the kinds of dataset, of which one read each is watched

    def make(self, make: Make, task: Task) -> tuple[Any, int]:
        """Make a batch, and once more if a read drew meanwhile."""
        self._choose_pace()
        try:
            made = make(task)
        except Exception:
            if self._has_gone_well(task):
                raise
        except BaseException as error:
            self.drop(waits=isinstance(error, Cancelled))  # Ending in mid-read could leave a cache file half written.
            raise
        else:
            if self._has_gone_well(task):
                return made
        return self.make(make, task)

    def load(self, task: Task, offset: int, is_whole: bool) -> Read:
        """The sample at `offset`, or all of them in one call. Raises what the dataset does."""
        read = None
        # Undoing a draw may not undo all that a held generator's owner does at first use, so that is tried alone.
        if self.pace is not Pace.ONE_AT_A_TIME and (self._is_tried or self._user.private.is_empty):
            read = self._overlapped(task, offset, is_whole)
        if read is None:
            return self.load_alone(self._plan(task, offset, is_whole))
        if read.load.functions:
            read.sample.take_over_globals()
        return read.finish()

    def load_alone(self, read: Read) -> Read:
        """In this thread, as a worker without overlap does."""
        read.sample.take_over_globals()
        on_trial = self.pace is not Pace.ONE_AT_A_TIME and not self._is_tried
        stillness = RngGuard(self._user, self._context) if on_trial else None
        read.make()
        if stillness is not None:
            self._readers.first_has_ended.set()
            if self._watch.has_peeked or not stillness.is_kept():
                self._give_up(_DRAWS)
        return read.finish()

    def read_of(self, load: Load, task: Task, offset: int, is_whole: bool) -> Read:
        place = task.places[offset] if task.places else None
        sample = Sample(self._context, self._seed, "batch" if is_whole else "sample", place)
        is_watched = load.kind not in self._watched and self.pace is not Pace.ONE_AT_A_TIME
        self._watched.add(load.kind)
        return Read(load, sample, self._watch if is_watched else None)

    def drop(self, waits: bool = True) -> None:
        """Forget all that was read ahead."""
        jobs = [job for _, job in self._jobs]
        self._jobs.clear()
        for job in jobs:
            job.drop()
        if jobs:
            self._readers.first_has_ended.set()
        while waits and not all(job.is_done for job in jobs):
            self._readers.wait(_LOOK_EVERY)
        self._stillness = None
        self._context.hold_still(False)

    @property
    def _is_tried(self) -> bool:
        return self._readers.first_has_ended.is_set()

    def _slow_down(self) -> None:
        """Something is about to use the generators."""
        if self.pace is Pace.CONTINUOUS:
            self.pace = Pace.IN_WAVES
            self._context.hold_still(False)

    def _choose_pace(self) -> None:
        if self.pace is Pace.ONE_AT_A_TIME:
            return
        if self._user.has_state():
            self.drop()
            self._give_up(_HAS_STATE)
        elif not self._user.private.is_empty:  # Under `seed=` they are seeded and put back.
            self._slow_down()
        if self._readers.pid != os.getpid():  # A forked child has none of the threads.
            self._readers = Readers(self._config.threads, self._context)

    def _overlapped(self, task: Task, offset: int, is_whole: bool) -> Read | None:
        """None if it has to be made alone after all."""
        if not (self._jobs and self._jobs[0][0] is task):  # It was not read ahead, or is being made a second time.
            self._begin(task, offset, is_whole, self._jobs.appendleft)
        job = self._jobs[0][1]
        stillness = self._stillness
        if stillness is not None and not self._vouch_for(job, stillness, offset, is_whole):
            jobs = [each for _, each in self._jobs]
            is_first = not self._is_tried and self._seed is None
            self.drop()
            self._give_up(_DRAWS)
            if is_first and not any(each.has_begun_in_thread for each in jobs):  # It was alone, so its draws stand.
                return job.reads.pop(offset)
            stillness.restore()
            return None
        return job.reads.pop(offset)

    def _vouch_for(self, job: Job, stillness: RngGuard, offset: int, is_whole: bool) -> bool:
        """Wait for the job, or for the whole wave. At the continuous pace, draws are looked for after the batch."""
        if not self._is_tried:
            self._begin_queued(is_whole)
            try:
                job.reads[offset].make()
            finally:
                job.count_end()
            if isinstance(job.reads[offset].error, KeyboardInterrupt):
                job.reads[offset].raise_error()
            if self._watch.has_peeked or not stillness.is_kept():
                return False
            self._readers.first_has_ended.set()
        if not (offset and job.is_done and self.pace is Pace.CONTINUOUS):
            self._await(job, is_whole)
        if self._watch.has_peeked or (self.pace is Pace.IN_WAVES and not stillness.is_kept()):
            return False
        if self.pace is Pace.IN_WAVES:
            self._stillness = None
        return True

    def _await(self, job: Job, is_whole: bool) -> None:
        while True:
            self._begin_queued(is_whole)
            awaited = [job] if self.pace is Pace.CONTINUOUS else [each for _, each in self._jobs]
            if all(each.is_done for each in awaited):
                return
            if self._cancellation.requested:
                raise Cancelled
            self._readers.wait(_LOOK_EVERY)

    def _begin_queued(self, is_whole: bool) -> None:
        head = self._jobs[0][0]
        own = (request for request in self._queued() if request.worker == head.worker)
        tasks = itertools.takewhile(lambda request: isinstance(request, Task), own)  # and not the next epoch's
        for task in itertools.islice(tasks, len(self._jobs) - 1, None):
            assert isinstance(task, Task)
            self._begin(task, 0, is_whole, self._jobs.append)

    def _begin(self, task: Task, first: int, is_whole: bool, add: Callable[[tuple[Task, Job]], None]) -> None:
        offsets: Sequence[int] = [0] if is_whole else range(first, len(task.indices))
        job = Job({offset: self._plan(task, offset, is_whole) for offset in offsets})
        searches_alone = is_whole and self._config.skip_errors  # for a bad sample, and seeds each
        if searches_alone or any(read.load.functions for read in job.reads.values()):
            self._slow_down()
        if self._stillness is None:
            self._stillness = RngGuard(self._user, self._context)
            self._context.hold_still(self.pace is Pace.CONTINUOUS)
        first_of_all = None if self._is_tried or self._jobs else job.reads[first]
        add((task, job))
        self._readers.begin(job, apart_from=first_of_all)

    def _plan(self, task: Task, offset: int, is_whole: bool) -> Read:
        dataset = self._user.target
        try:
            load = load_of_many(dataset, task.indices) if is_whole else load_of(dataset, task.indices[offset])
        except Exception as error:  # such as an index out of range, which is raised in its turn
            load = Load(functools.partial(_raise, error))
        return self.read_of(load, task, offset, is_whole)

    def _has_gone_well(self, task: Task) -> bool:
        """Ends the task's job. In a wave its reads were vouched for before anything else ran."""
        stillness = self._stillness
        if stillness is not None and not stillness.is_kept():
            self.drop()
            stillness.restore()
            self._give_up(_DRAWS)
            return False
        if self._jobs and self._jobs[0][0] is task:
            self._jobs.popleft()
        return True

    def _give_up(self, why: str) -> None:
        self.pace = Pace.ONE_AT_A_TIME
        self._context.say(Advice(why))


class RngGuard:
    """Every generator that the worker can reach, as it stood at a moment when no read was in flight."""

    def __init__(self, user: UserState, context: WorkerContext) -> None:
        self._user = user
        self._context = context
        self._shared = context.shared_generators()
        self._states = self._shared.read()
        self._private = user.private.read()
        self._findings = user.search.findings

    def is_kept(self) -> bool:
        return self._shared.read() == self._states and not self._has_made_any() and self._private_is_kept()

    def restore(self) -> None:
        """No read may be in flight. A generator that they have made has no earlier state, and is seeded instead."""
        private = self._user.private
        private.seed(private.read().keys() - self._private.keys(), self._context.seed)
        private.write(self._private)
        self._shared.write(self._states)

    def _has_made_any(self) -> bool:
        """Generators, or parts with a state."""
        search = self._user.search
        search.poll()
        now = search.findings
        return now.generators is not self._findings.generators or now.parts is not self._findings.parts

    def _private_is_kept(self) -> bool:
        return self._user.private.read() == self._private


def _raise(error: Exception) -> NoReturn:
    raise error
