"""What users' code sees of the worker that runs it: the worker info and the random generators.

A worker handles each request inside `WorkerContext.run`:

    context.run(lambda index: dataset[index], 3)

Inside that call, `get_worker_info()` describes this worker, and random draws come from this worker's generators. Which
generators those are depends on where the worker runs:

| the worker runs                                       | its generators are                                   |
|-------------------------------------------------------|------------------------------------------------------|
| alone in a process                                    | the global ones                                      |
| beside others in a process, or inline in the trainer  | the global ones, borrowed                            |
| in a thread                                           | one `torch.Generator`, `get_worker_info().generator` |
| with `num_workers=0` and `seed=`                      | the global ones, borrowed                            |
| with `num_workers=0` and no `seed=`                   | the global ones, with states that `MainRng` swaps in |

To *borrow* them is to write the worker's states in for each call, and put the previous ones back afterwards.

In method names, a generator is *own* if only this worker draws from it, and *shared* if other code in the main process
can too. Generators inside the dataset are *private*: own if the dataset is a copy, and shared if it is the original.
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
from ...checkpoint.cuda_generator import CudaGenerator, GeneratorsWithCuda
from ...checkpoint.generators import GLOBAL_NAMES, GlobalGenerators, States, WorkerGenerators, derive_seed
from ...errors import warn_of_resume
from ...ranks import reading_for_all
from ...transport.collate import collating_in_private_memory
from ..pools import Where
from ..rng.main import MainRng
from ..user_state.private_generators import PrivateGenerators

T = TypeVar("T")
U = TypeVar("U")
# Seeds all of a worker's generators, given a purpose ("sample", "batch" or "collate") and a position in the epoch.
Seed = Callable[[str, int], None]

_AS_IT_IS = contextlib.nullcontext()


@dataclass(frozen=True)
class WorkerInfo:
    """The fields of torch's worker info, and a `generator` that belongs to this worker alone and resumes exactly."""

    id: int
    num_workers: int
    seed: int
    dataset: Any
    generator: torch.Generator


@dataclass
class Restoring:
    """Tells a stream's `load_state_dict` that its worker is resuming an epoch from a checkpoint.

    The resume may make some earlier batches again, which must come out as they did in the saved run. So a stream that
    has been changed, such as a mixture with new weights, must keep its old behaviour until that replay is over. The
    stream sets `after_replay` to a function that switches to the new behaviour.
    """

    will_replay: bool  # whether batches will be made again after the load, which must come out as they first did
    after_replay: Callable[[], None] | None = None  # called once those batches have been made


class WorkerContext:
    """Runs code so that it sees one worker's info and generators, and leaves everyone else's as they were."""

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
        """`own` holds the generators that only this worker draws from, or is None if it uses the main process's.

        `info` is None without workers. `is_dispatched` is true under `max_workers`, where a batch may go to any worker.
        """
        self.info = info
        self.info_was_read = False  # whether users' code has called our `get_worker_info()`
        # Whether the worker runs one partition of a `Partitioned` stream, which must not split its data by rank again.
        self.is_partition = is_partition
        # The main process's generators, if the worker runs in that process on the user's dataset or sampler itself and
        # not on a copy. Otherwise None.
        self.main = main
        self.private: PrivateGenerators | None = None  # the generators that the dataset holds, set by `attach`
        self.say: Callable[[str], None] = warn_of_resume  # gives the user a warning
        # Whether checkpoints include the generators in `own`. They need not, if those are reseeded for each sample.
        self.keeps_own = own is not None and not seeds_each_sample
        # Whether the worker shares the global generators with other code in its process. If so, `run` swaps this
        # worker's states into them for each call, and back out afterwards.
        self.is_borrowed = own is not None and is_borrowed
        self.epoch = 0  # the loader's epoch number
        self.seed = 0  # the epoch's seed: the same on all ranks under `seed=`, and otherwise this rank's base seed
        self.best_effort = False
        # How many shards a `ShardedStream` had when the epoch began, if more have been appended since. Otherwise 0.
        self.shard_count = 0
        # Whether this epoch was resumed from checkpoint format 1 to 3, and so keeps the behaviour of those formats:
        # inside a `ShardedStream`'s `read`, `get_worker_info()` gives the real worker and not worker 0 of 1, and the
        # samples of a batch that fails are lost.
        self.has_old_read_rules = False
        self.restoring: Restoring | None = None
        self.is_testing_load = False  # True inside a `testing_load` block
        self.asked: set[str] = set()  # the worker info fields that users' code has read; see `_records_reads`
        self._records_reads = is_partition or is_dispatched
        self.torch_info = info and self._recording(
            torch_private.make_worker_info(info.id, info.num_workers, info.seed, info.dataset)
        )
        self._shown_info = self._recording(info) if is_dispatched else info
        self._own = own
        self._ambient = own
        # The generators that checkpoints include, or None. If `own` wraps the global generators, they are read through
        # `GlobalGenerators`, which is faster when none has been drawn from since the last read.
        is_three_globals = own is not None and own.members.keys() == GLOBAL_NAMES
        self._kept = (GlobalGenerators() if is_three_globals else own) if self.keeps_own else None
        self.last_read: States = {}  # the last result of `read_own`, which is called after every batch
        self._pinned: States | None = None  # if set by `pin_own`, `read_own` returns this and not the live states
        self._as_seeded: States = {}  # the states of the generators in `own` just after they were last seeded
        self._moved: set[str] = set()  # the names of the generators in `own` that were drawn from since that seeding
        self._parked: States = {}  # if `is_borrowed`: this worker's states of the global generators, between calls
        self._parked_private: States = {}  # likewise, its states of the generators that its dataset holds
        # The same as `self.private` if the worker has its own copy of the dataset, and otherwise None.
        self._own_private: PrivateGenerators | None = None

    def attach(self, private: PrivateGenerators, say: Callable[[str], None]) -> None:
        """Set the generators that the dataset holds, and the function that warns the user."""
        self.private = private
        self._own_private = private if self.main is None else None
        self.say = say

    def run(self, action: Callable[[T], U], argument: T) -> U:
        """Return `action(argument)`, called with this worker's info and generators in place."""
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
        self, number: int, seed: int, best_effort: bool = False, shard_count: int = 0, has_old_read_rules: bool = False
    ) -> None:
        self.epoch = number
        self.seed = seed
        self.best_effort = best_effort
        self.shard_count = shard_count
        self.has_old_read_rules = has_old_read_rules

    @contextlib.contextmanager
    def while_restoring(self, will_replay: bool) -> Iterator[Restoring]:
        """Set `restoring` for the block, and then call any `after_replay` that the stream has set on it."""
        outer = self.restoring
        restoring = self.restoring = Restoring(will_replay)
        try:
            yield restoring
        finally:
            self.restoring = outer
        if restoring.after_replay is not None:
            restoring.after_replay()

    @contextlib.contextmanager
    def testing_load(self) -> Iterator[None]:
        """Mark the block as a trial resume, whose batches the caller will compare with the saved run's.

        In a `nodes` pipeline, a source whose `state_dict()` omits a random generator normally resumes by reading its
        data again from the start. In a trial it just loads its state, which is quicker and may prove to be enough.
        """
        outer = self.is_testing_load
        try:
            self.is_testing_load = True
            yield
        finally:
            self.is_testing_load = outer

    @contextlib.contextmanager
    def under_old_read_rules(self, has_old_read_rules: bool) -> Iterator[None]:
        """If `has_old_read_rules`, make streams behave in the block as they did under checkpoint formats 1 to 3.

        This is for replaying an epoch that began in such a format. Inside a `ShardedStream`'s `read`,
        `get_worker_info()` gives the real worker and not worker 0 of 1, and the samples of a failed batch are lost.
        """
        own = self.has_old_read_rules
        try:
            self.has_old_read_rules = own or has_old_read_rules
            yield
        finally:
            self.has_old_read_rules = own

    # Worker info:

    def replace_torch_info(self, torch_info: Any) -> None:
        self.torch_info = torch_info

    def read_info(self) -> WorkerInfo | None:
        self.info_was_read = True
        return self._shown_info

    def info_with(self, generator: torch.Generator) -> WorkerInfo:
        """Return this worker's info with another `generator`. Without workers, the trainer is worker 0 of 1."""
        info = self.info or WorkerInfo(0, 1, self.seed, self.private and self.private.search.target, generator)
        return self._recording(WorkerInfo(info.id, info.num_workers, info.seed, info.dataset, generator))

    def _recording(self, info: T) -> T:
        return cast(T, _RecordingInfo(info, self.asked)) if self._records_reads else info

    @property
    def was_asked(self) -> bool:
        """Whether users' code has asked which worker this is.

        This package's `get_worker_info()` always counts. torch's counts only for `Partitioned` or under `max_workers`.
        """
        return self.info_was_read or not self.asked.isdisjoint(("id", "seed", "dataset"))

    def has_drawn(self) -> bool:
        """Whether the worker's random generators have been drawn from since they were seeded."""
        return self._own is not None and self._own.read() != self._as_seeded

    # Seeding:

    def seed_like_torch(self, base_seed: int, worker: int) -> None:
        if self._own is not None:
            self._own.seed_like_torch(base_seed, worker)
            self.mark_seeded()

    def seed_for(self, purpose: str, place: int) -> int:
        """Seed the worker's generators from the epoch's seed, a label (`purpose`) and a position. Return the seed."""
        assert self._own is not None
        seed = derive_seed(self.seed, purpose, place)
        self._own.seed(seed)
        return seed

    def mark_seeded(self) -> None:
        """Record the generators' states just after seeding.

        Checkpoints leave out a generator that is still in this state, since a resume gets it back by seeding again.
        """
        self._as_seeded = self._kept.read() if self._kept else {}
        self._moved = set()

    # Reading and writing the generators' states:

    @property
    def global_names(self) -> frozenset[str]:
        """The names of the global generators that the loader saves and restores for this worker."""
        if self._own is not None:
            return GLOBAL_NAMES if self._own.is_global else frozenset()
        return GLOBAL_NAMES if self.main else frozenset()

    def ambient_generators(self) -> WorkerGenerators:
        """Return the worker's own generators, or the global ones (`random`, NumPy, torch) if it has none of its own."""
        self._ambient = self._ambient or WorkerGenerators()
        return self._ambient

    def pin_own(self, is_pinned: bool) -> None:
        """If `is_pinned`, make `read_own` keep returning the current states. Otherwise let it read live states again.

        This is used while `threads_per_worker` reads ahead for later batches. Any draws that those reads make from the
        worker's generators will be undone, and so must not get into a checkpoint.
        """
        self._pinned = None
        if is_pinned:
            self._pinned = self.read_own()

    def read_own(self) -> States:
        """Return the states of the worker's generators that were drawn from since they were seeded.

        If the worker has its own copy of the dataset, the generators inside that copy are included too.
        """
        if self._pinned is not None:
            return self._pinned
        own = self._without_seeded(self._kept.read()) if self._kept else {}
        private = self._own_private
        self.last_read = own if private is None or private.is_empty else own | private.read()
        return self.last_read

    def read_parked(self) -> States:
        """Return the states in which the last `run` left the worker's generators. Only for `num_workers=0`.

        Generators that have not been drawn from since they were seeded are left out.
        """
        return self._without_seeded(self._parked)

    def read_private(self) -> States:
        return {} if self.private is None else self.private.read()

    def read_for_state(self) -> States:
        """Return all the generator states that a resume needs."""
        return self.read_own() | self.read_shared()

    def read_shared(self) -> States:
        """Return the states of the generators that the script or sampler may draw from between two batches.

        Those are the `generator=` arguments, the generators inside the dataset, the GPU's, and, unless the loader has
        `seed=`, the three global ones. A worker that runs on a copy of the dataset shares none of them, and gets `{}`.
        """
        main = self.main
        if main is None:
            return {}
        held = main.given.read() | self.read_private() | main.cuda.read()
        return held if main.data is None else main.data.program.generators.read() | held

    def read_everything(self) -> States:
        """Return every generator's state. Unlike `read_for_state`, include those not drawn from since seeding."""
        return (self._own.read() if self._own else {}) | self.read_for_state()

    def write(self, states: States) -> None:
        """Restore `states`. Any of the worker's generators that is not in `states` is reset to how it was seeded."""
        if self._own is not None:
            self._own.write(self._as_seeded | states)
        self.write_shared(states)

    def write_shared(self, states: States) -> None:
        """Restore the main process's generators and the dataset's, as far as `states` has them."""
        if self.main is not None:
            self.main.given.write(states)
            self.main.cuda.write(states)
            if self.main.data is not None:
                self.main.data.program.generators.write(states)
        if self.private is not None:
            self.private.write(states)

    def preserving_models_gpu(self) -> contextlib.AbstractContextManager[None]:
        """Undo whatever the block does to the GPU's global generator, if this worker shares it with the model."""
        return _AS_IT_IS if self.main is None else self.main.cuda.kept()

    def generators_for_shard(self) -> WorkerGenerators:
        """Return the generators that a `ShardedStream`'s `read` draws from, which are seeded for each shard."""
        if self.main is not None and self.main.cuda.read():
            return GeneratorsWithCuda(CudaGenerator())
        return self.ambient_generators()

    def preserving_own(self) -> contextlib.AbstractContextManager[None]:
        """Undo whatever the block draws from the worker's own generators."""
        return contextlib.nullcontext() if self._own is None else self._own.kept()

    @contextlib.contextmanager
    def preserving_shared(self) -> Iterator[None]:
        """Undo whatever the block does to the main process's generators, as when a resume makes old batches again."""
        if self.main is None:
            yield
            return
        assert self.private is not None
        data = self.main.data
        with (
            self.main.given.kept(),
            self.main.cuda.kept(),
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
        """Run `action` with this worker's states in the global generators, and put the previous states back."""
        assert self._own is not None
        outer_states = self._own.read()
        outer_info = torch.utils.data.get_worker_info()
        try:
            self._own.write(self._parked)
            torch_private.set_worker_info(self.torch_info or outer_info)
            with _AS_IT_IS if self.torch_info is None else collating_in_private_memory():
                return action(argument) if self._own_private is None else self._run_on_private(action, argument)
        finally:
            self._parked = self._own.read() if self.keeps_own else {}
            self._own.write(outer_states)
            torch_private.set_worker_info(outer_info)

    def _run_on_private(self, action: Callable[[T], U], argument: T) -> U:
        """Run `action` with this worker's states in the generators that the dataset holds, then put the old ones back.

        Each worker has a copy of the dataset, but copies in one process still share a generator that is stored on a
        class or in a module.
        """
        private = self._own_private
        assert private is not None
        with private.kept():
            private.write(self._parked_private)
            try:
                return action(argument)
            finally:
                self._parked_private = private.read()


class _RecordingInfo:
    """Stands in for our worker info or torch's, and adds the name of each field that is read to `asked`."""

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
    """Return a context for each of the workers that share one process or thread. `datasets` is keyed by worker id.

    In a worker process, this also seeds the accelerators and sets torch's worker info, as torch's own workers do.
    """
    is_borrowed = where is Where.INLINE or (where is Where.PROCESS and len(datasets) > 1)
    cuda = CudaGenerator() if where is Where.PROCESS and torch_private.can_start_cuda() else None
    contexts = {}
    for number, dataset in datasets.items():
        thread_generator = torch.Generator() if where is Where.THREAD else None
        own = WorkerGenerators(thread_generator) if cuda is None else GeneratorsWithCuda(cuda)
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
        _seed_accelerators(base_seed + first)  # The CPU's generator is seeded later, by each worker.
        torch_private.set_worker_info(contexts[first].torch_info)
    return contexts


def _seed_accelerators(seed: int) -> None:
    # `torch.manual_seed` formats the whole call stack for each kind of device, which can take a tenth of a short epoch.
    # Setting `sys.tracebacklimit` to 0 makes that cheap.
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        torch.manual_seed(seed)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


class _Running(threading.local):
    """The worker, if any, for which the current thread runs users' code."""

    context: WorkerContext | None = None
    # Whether this is the prefetching thread of a `nodes` pipeline. It must not read or set the worker's generators,
    # because the worker's own thread may be drawing from them at the same time.
    reads_ahead = False

    def read_ahead_for(self, context: WorkerContext | None) -> None:
        self.context = context
        self.reads_ahead = True


class HasInfo(Protocol):
    """Supplies the result of `get_worker_info()` while one sample or one shard is being loaded."""

    context: WorkerContext

    def info(self) -> WorkerInfo | None: ...


running = _Running()
# The sample or shard that is being loaded. A context variable and not a thread-local, since coroutines share a thread.
current_sample: contextvars.ContextVar[HasInfo | None] = contextvars.ContextVar("current_sample", default=None)


def get_worker_info() -> WorkerInfo | None:
    """Describe the current worker, as `torch.utils.data.get_worker_info()` does, but in thread workers too.

    Returns:
        None outside a worker. Otherwise an object with torch's `id`, `num_workers`, `seed` and `dataset`, and a
            `generator`: a `torch.Generator` whose draws resume exactly. Under `threads_per_worker`, each sample has
            its own generator. Inside a `ShardedStream`'s `read`, `id` is 0 and `num_workers` is 1.
    """
    context = running.context
    sample = current_sample.get()
    # If the contexts differ, the code that loads `sample` is running a nested loader. Describe that loader's worker.
    if sample is not None and context in (None, sample.context):
        return sample.info()
    return worker_info_of(context)


def worker_info_of(context: WorkerContext | None) -> WorkerInfo | None:
    """Return the id, seed and generator of the worker that runs in `context`, or else those of torch's own worker.

    `get_worker_info()` may give other values, since a shard's `read` and a sample that loads in a reader thread each
    see an info of their own. This function always gives the worker's.
    """
    if context is not None and context.info is not None:
        return context.read_info()
    info = torch.utils.data.get_worker_info()
    if info is None:
        return None
    return WorkerInfo(info.id, info.num_workers, info.seed, info.dataset, torch.default_generator)
