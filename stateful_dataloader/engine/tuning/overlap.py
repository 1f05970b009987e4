"""`threads_per_worker`: keeps several reads of a map-style dataset in flight, without changing their batches.

Random draws are the danger. Concurrent reads would draw in an unpredictable order, and we cannot tell which thread
drew. So a batch is given out only if no random generator has moved (changed its state) during its reads:

    note every generator's state               RngGuard
    read samples 4, 9, 1 and 7 in threads      reads.py
    no generator has moved                     give out the batch
    or one has                                 put the states back, warn, and read one at a time from now on

Any other code that may draw, such as a `collate_fn`, must therefore run while no read is in flight. That gives three
paces:

| pace          | reads are in flight                                | used for                                     |
|---------------|----------------------------------------------------|----------------------------------------------|
| continuous    | all the time, while batches are collated and sent  | a worker that runs no other code of a user's |
| in waves      | for all queued batches, and then none for a while  | `View.map`, a `collate_fn`, or no workers    |
| one at a time | singly, in the worker's own thread                 | reads that draw, and datasets with a state   |
"""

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
from ..worker.context import Seed, WorkerContext
from ..worker.fetch import MapFetcher
from ..worker.first_use import Make
from ..worker.sample import Sample
from .reads import GeneratorUseWatch, Job, Load, Read, Readers, load_of, load_of_many

_POLL_SECONDS = 0.005  # seconds between two checks for new tasks and for cancellation, while waiting for reads
_NEVER_RANDOM = (default_collate, default_convert, list, tuple, len)  # the `collate_fn`s that are known not to draw
_DRAWS = (
    "threads_per_worker is not used, because the dataset draws from a global or shared random generator: "
    "overlapped draws would come in an order of chance, so samples are made one at a time. Draw from "
    "stateful_dataloader.get_worker_info().generator, or move the random part out with View(reader).map(augment)."
)
_PROFILED = (
    "threads_per_worker is not used, because a profiler's hook keeps the loader from checking that the dataset uses no "
    "global random generator. Samples are made one at a time. A sampling profiler, such as py-spy, has no such effect."
)
_HAS_STATE = (
    "threads_per_worker is not used, because the dataset has a state: it could change in an order of chance, so "
    "samples are made one at a time. Raise num_workers instead."
)


class OverlappingBatchMaker(BatchMaker):
    """The `BatchMaker` of a worker with `threads_per_worker` above 1."""

    _overlap: Overlap | None = None  # created by `_map_fetcher` when the first epoch starts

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
    """A `MapFetcher` whose samples are read concurrently, by the threads of an `Overlap`.

    It seeds the worker's random generators only for code in the worker's own thread, while no read is in flight.
    Seeding at any other time would change their states, which `RngGuard` would mistake for a draw by a read.
    """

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
        read = self._overlap.load(task, offset, whole_batch=False)
        self._seconds.append(read.seconds)
        return read.value

    def _load_all(self, task: Task, indices: Any) -> Any:
        if indices is not task.indices:  # `on_error="skip"` is retrying the batch without its failed samples.
            return self._load_alone(task, indices, 0, whole_batch=True)
        read = self._overlap.load(task, 0, whole_batch=True)
        self._seconds = [read.seconds / len(indices) for _ in indices]
        return read.value

    def _try_alone(self, task: Task, offset: int, index: Any) -> Any:
        self._load_alone(task, [index], offset, whole_batch=False)
        return index

    def _load_alone(self, task: Task, indices: Any, offset: int, whole_batch: bool) -> Any:
        read = self._overlap.read_of(load_of_many(self._dataset, indices), task, offset, whole_batch)
        return self._overlap.load_alone(read).value


class Pace(enum.Enum):
    """How a worker's concurrent dataset reads are scheduled. A worker may change to a slower pace, but never back.

    `CONTINUOUS` keeps reading while batches are collated. `IN_WAVES` lets all reads end before any other user code
    runs, since that code may draw random numbers. `ONE_AT_A_TIME` uses no reader threads.
    """

    CONTINUOUS = enum.auto()
    IN_WAVES = enum.auto()
    ONE_AT_A_TIME = enum.auto()


def _first_pace(config: WorkerConfig, context: WorkerContext) -> Pace:
    # A worker that shares its process with the trainer or another worker shares the global random generators too. The
    # others may draw between two batches, so all reads must have ended by then, or one would be blamed for the draw.
    if context.is_borrowed or context.main:
        return Pace.IN_WAVES
    return Pace.CONTINUOUS if any(config.collate_fn is known for known in _NEVER_RANDOM) else Pace.IN_WAVES


class Overlap:
    """Runs one worker's dataset reads early and in threads, and verifies that they have drawn no random numbers.

    A *task* asks for one batch, and its *job* is the reads for that batch. Where a method takes `whole_batch`, that
    means that the batch is a single read, by `__getitems__`.
    """

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        cancellation: Cancellation,
        seed: Seed | None,
        queued: Queued,
    ) -> None:
        """`seed` is None without `seed=`. `queued` returns the requests that wait behind the current one."""
        self._seed = seed
        self._queued = queued
        self.pace = _first_pace(config, context)
        self._config = config
        self._user = user
        self._context = context
        self._cancellation = cancellation
        self._readers = Readers(config.threads, context)
        self._jobs: deque[tuple[Task, Job]] = deque()  # the reads of the current batch, then those of later ones
        # The random generators' states from before the pending reads began, to tell afterwards whether a read drew.
        self._guard: RngGuard | None = None
        self._watch = GeneratorUseWatch()
        # `_watch` detects a read that uses a generator without changing its state, as `torch.initial_seed()` does. It
        # is slow, so only one read of each dataset class is watched. These classes have had theirs.
        self._watched: set[type | None] = set()

    def make(self, make: Make, task: Task) -> tuple[Any, int]:
        """Return `make(task)`. If a read drew random numbers, undo that and make the batch again without threads."""
        self._choose_pace()
        try:
            made = make(task)
        except Exception:
            if self._finish_task(task):
                raise
        except BaseException as error:
            # A cancelled worker waits for its reads, since ending in mid-read could leave a cache file half written.
            self.drop(waits=isinstance(error, Cancelled))
            raise
        else:
            if self._finish_task(task):
                return made
        return self.make(make, task)

    def load(self, task: Task, offset: int, whole_batch: bool) -> Read:
        """Return the finished read of the sample at `offset`, or of the whole batch. Raises what the dataset raised."""
        read = None
        # A dataset that holds random generators may use them to set itself up at its first read, as by shuffling a
        # list. Restoring the generators would not undo that, so such a dataset's first read is not overlapped.
        if self.pace is not Pace.ONE_AT_A_TIME and (self._first_read_is_over or self._user.private.is_empty):
            read = self._overlapped(task, offset, whole_batch)
        if read is None:
            return self.load_alone(self._plan(task, offset, whole_batch))
        if read.load.functions:
            read.sample.switch_to_worker_generators()
        return read.finish()

    def load_alone(self, read: Read) -> Read:
        """Run `read` in this thread, and not in a reader thread.

        If it is the worker's first read and it uses a random generator, reader threads are turned off for good.
        """
        read.sample.switch_to_worker_generators()
        on_trial = self.pace is not Pace.ONE_AT_A_TIME and not self._first_read_is_over
        guard = RngGuard(self._user, self._context) if on_trial else None
        read.make()
        if guard is not None:
            self._readers.first_has_ended.set()
            if self._watch.has_seen_use or not guard.is_unchanged():
                self._stop_overlapping(_DRAWS)
        return read.finish()

    def read_of(self, load: Load, task: Task, offset: int, whole_batch: bool) -> Read:
        """Return a `Read` for `load`, without starting it. Each read gets a random generator of its own."""
        place = task.places[offset] if task.places else None
        sample = Sample(self._context, self._seed, "batch" if whole_batch else "sample", place)
        is_watched = load.kind not in self._watched and self.pace is not Pace.ONE_AT_A_TIME
        self._watched.add(load.kind)
        return Read(load, sample, self._watch if is_watched else None)

    def drop(self, waits: bool = True) -> None:
        """Discard every sample that was read ahead. If `waits`, also wait for the reads in flight to end."""
        jobs = [job for _, job in self._jobs]
        self._jobs.clear()
        for job in jobs:
            job.drop()
        if jobs:
            self._readers.first_has_ended.set()
        while waits and not all(job.is_done for job in jobs):
            self._readers.wait(_POLL_SECONDS)
        self._guard = None
        self._context.pin_own(False)

    @property
    def _first_read_is_over(self) -> bool:
        """Whether the worker's first read has ended. It runs in this thread, to see if the dataset uses a generator."""
        return self._readers.first_has_ended.is_set()

    def _slow_down(self) -> None:
        """Switch to `Pace.IN_WAVES`, where reads end before other user code runs, as that code may use generators."""
        if self.pace is Pace.CONTINUOUS:
            self.pace = Pace.IN_WAVES
            self._context.pin_own(False)

    def _choose_pace(self) -> None:
        if self.pace is Pace.ONE_AT_A_TIME:
            return
        if self._user.has_state():
            self.drop()
            self._stop_overlapping(_HAS_STATE)
        elif not self._user.private.is_empty:
            # The dataset holds random generators, which `seed=` seeds and restores around each batch. If reads ran
            # meanwhile, that change would be mistaken for a draw by one of them.
            self._slow_down()
        if self._readers.pid != os.getpid():  # A forked child has none of the threads.
            self._readers = Readers(self._config.threads, self._context)

    def _overlapped(self, task: Task, offset: int, whole_batch: bool) -> Read | None:
        """Wait for the reader threads to finish the read at `offset`, and return it.

        Return None if some read has drawn random numbers. The caller must then repeat this one in its own thread.
        """
        if not (self._jobs and self._jobs[0][0] is task):
            # This batch's reads have not been started: it was not read ahead, or is being made a second time.
            self._begin(task, offset, whole_batch, self._jobs.appendleft)
        job = self._jobs[0][1]
        guard = self._guard
        if guard is not None and not self._wait_and_verify(job, guard, offset, whole_batch):
            jobs = [each for _, each in self._jobs]
            is_first = not self._first_read_is_over and self._seed is None
            self.drop()
            self._stop_overlapping(_DRAWS)
            if is_first and not any(each.has_begun_in_thread for each in jobs):
                # The draw came from the worker's first read, and no other had begun. So that read got the same random
                # numbers as it would without threads, and its result can be kept.
                return job.reads.pop(offset)
            guard.restore()
            return None
        return job.reads.pop(offset)

    def _wait_and_verify(self, job: Job, guard: RngGuard, offset: int, whole_batch: bool) -> bool:
        """Wait for one batch's reads (`job`), and return False if any read has used a random generator.

        Under `Pace.IN_WAVES`, also wait for the reads of later batches. Under `Pace.CONTINUOUS`, the generators' states
        are compared only after the whole batch is made, by `_finish_task`.
        """
        if not self._first_read_is_over:
            self._begin_queued(whole_batch)
            try:
                job.reads[offset].make()
            finally:
                job.count_end()
            if isinstance(job.reads[offset].error, KeyboardInterrupt):
                job.reads[offset].raise_error()
            if self._watch.has_seen_use or not guard.is_unchanged():
                return False
            self._readers.first_has_ended.set()
        if not (offset and job.is_done and self.pace is Pace.CONTINUOUS):
            self._await(job, whole_batch)
        if self._watch.has_seen_use or (self.pace is Pace.IN_WAVES and not guard.is_unchanged()):
            return False
        if self.pace is Pace.IN_WAVES:
            self._guard = None
        return True

    def _await(self, job: Job, whole_batch: bool) -> None:
        """Wait for `job`'s reads, or under `IN_WAVES` for all reads. Start those of batches requested meanwhile."""
        while True:
            self._begin_queued(whole_batch)
            jobs = [job] if self.pace is Pace.CONTINUOUS else [each for _, each in self._jobs]
            if all(each.is_done for each in jobs):
                return
            if self._cancellation.requested:
                raise Cancelled
            self._readers.wait(_POLL_SECONDS)

    def _begin_queued(self, whole_batch: bool) -> None:
        """Start the reads for each batch that is queued for this worker and has not been started yet."""
        head = self._jobs[0][0]
        own = (request for request in self._queued() if request.worker == head.worker)
        # Stop at a `Start` request, since the tasks behind it belong to the next epoch.
        tasks = itertools.takewhile(lambda request: isinstance(request, Task), own)
        for task in itertools.islice(tasks, len(self._jobs) - 1, None):
            assert isinstance(task, Task)
            self._begin(task, 0, whole_batch, self._jobs.append)

    def _begin(self, task: Task, first: int, whole_batch: bool, add: Callable[[tuple[Task, Job]], None]) -> None:
        """Start reading the samples of `task` from offset `first` on. `add` is `_jobs.append` or `_jobs.appendleft`."""
        offsets: Sequence[int] = [0] if whole_batch else range(first, len(task.indices))
        job = Job({offset: self._plan(task, offset, whole_batch) for offset in offsets})
        # No read may be in flight while this thread uses the random generators. It does so for `View.map` functions,
        # and when it retries each index alone after `__getitems__` has failed under `on_error="skip"`.
        searches_alone = whole_batch and self._config.skip_errors
        if searches_alone or any(read.load.functions for read in job.reads.values()):
            self._slow_down()
        if self._guard is None:
            self._guard = RngGuard(self._user, self._context)
            self._context.pin_own(self.pace is Pace.CONTINUOUS)
        first_of_all = None if self._first_read_is_over or self._jobs else job.reads[first]
        add((task, job))
        self._readers.begin(job, apart_from=first_of_all)

    def _plan(self, task: Task, offset: int, whole_batch: bool) -> Read:
        """Return the `Read` for the sample at `offset`, or for the whole batch, without starting it."""
        dataset = self._user.target
        try:
            load = load_of_many(dataset, task.indices) if whole_batch else load_of(dataset, task.indices[offset])
        except Exception as error:  # Such as an index out of range. Raise it only when this sample is asked for.
            load = Load(functools.partial(_raise, error))
        return self.read_of(load, task, offset, whole_batch)

    def _finish_task(self, task: Task) -> bool:
        """Forget a finished batch's reads and return True. If a read drew random numbers, undo that and return False.

        Under `Pace.IN_WAVES` there is nothing left to check: `_wait_and_verify` has compared the generators' states.
        """
        guard = self._guard
        if guard is not None and not guard.is_unchanged():
            self.drop()
            guard.restore()
            self._stop_overlapping(_DRAWS)
            return False
        if self._jobs and self._jobs[0][0] is task:
            self._jobs.popleft()
        return True

    def _stop_overlapping(self, why: str) -> None:
        """Read one sample at a time from now on, and tell the user `why`."""
        self.pace = Pace.ONE_AT_A_TIME
        self._context.say(Advice(_PROFILED if self._watch.was_blind else why))


class RngGuard:
    """Records the state of every random generator that the worker can reach, to detect and undo draws by reads.

    Create it while no read is in flight.
    """

    def __init__(self, user: UserState, context: WorkerContext) -> None:
        self._user = user
        self._context = context
        self._ambient = context.ambient_generators()
        self._states = self._ambient.read()
        self._private = user.private.read()
        self._findings = user.search.findings

    def is_unchanged(self) -> bool:
        """Whether no generator's state has changed, and the dataset has created no generator or stateful object."""
        return self._ambient.read() == self._states and not self._has_created_objects() and self._private_is_unchanged()

    def restore(self) -> None:
        """Restore the generators' recorded states. Call this only while no read is running.

        A generator that the reads have created has no recorded state, so it is seeded.
        """
        private = self._user.private
        private.seed(private.read().keys() - self._private.keys(), self._context.seed)
        private.write(self._private)
        self._ambient.write(self._states)

    def _has_created_objects(self) -> bool:
        """Whether the dataset has created or replaced a generator or an object with a `state_dict()`."""
        search = self._user.search
        search.poll()
        now = search.findings
        return now.generators is not self._findings.generators or now.parts is not self._findings.parts

    def _private_is_unchanged(self) -> bool:
        return self._user.private.read() == self._private


def _raise(error: Exception) -> NoReturn:
    raise error
