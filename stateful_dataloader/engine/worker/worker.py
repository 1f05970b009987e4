"""The `Worker`, which runs a dataset in a process, a thread or inline, and also a user's sampler in the main process.

A worker answers each request with one `Reply`. It keeps no checkpoint itself: the main process builds a `WorkerState`
from the updates in the replies, and can start any new worker from that.

    worker.handle(Start(0, epoch, None))     # begins the epoch; the update describes the dataset before iter()
    worker.handle(Task(0, [4, 9]))           # the batch of samples 4 and 9, and what making it changed
    other.handle(Start(0, epoch, state))     # a new worker resumes from `state`, built from the two updates above
    other.handle(Task(0, [1, 7]))            # the batch that `worker` would have made next
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from time import perf_counter

from ...checkpoint.check_batches import CheckBatches
from ...checkpoint.frozen import size_of
from ...checkpoint.generators import States, differing
from ...checkpoint.records import new_record
from ...checkpoint.worker_state import StateUpdate, WorkerState, with_snapshot
from ...errors import Advice
from ...protocols import read_epoch
from ..failure import Failure
from ..messages import Check, EpochStart, Reply, Request, Start, Task
from ..pools import Cancellation, QueueAware, Queued
from ..user_state.state import UserState
from .batch_maker import BatchMaker
from .config import WorkerConfig
from .context import WorkerContext
from .epoch_setter import EpochSetter
from .reporting import WorkerWarnings
from .restore import Replayer
from .self_check import SamplerCheck, SelfCheck
from .snapshots import FAILED, Snapshotter
from .stopwatch import SLOW, Stopwatch

_NEVER_ASKED = (
    "the stream in Partitioned has not asked which worker it is. Have it yield only the share of "
    "get_worker_info().id among get_worker_info().num_workers"
)
# The fields of `get_worker_info()` that differ by worker or count the workers. A batch that uses them may depend on
# which worker makes it.
_IDENTITY = frozenset({"id", "seed", "num_workers"})


class Worker(QueueAware):
    """Starts from a state, makes one batch for each task, and reports how that changed its state.

    Two workers that start from the same state and get the same tasks give the same batches and updates.
    """

    def __init__(
        self,
        number: int,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        cancellation: Cancellation,
        in_own_process: bool,
        maker_class: type[BatchMaker],
    ) -> None:
        self._number = number
        self._id = config.shown_id(number)
        self._config = config
        self._user = user
        self._context = context
        self._warnings = warnings = WorkerWarnings(config, user, context)
        context.attach(user.private, warnings.add)
        self._maker = maker_class(config, user, context, cancellation, warnings, in_own_process)
        self._snapshotter = Snapshotter(config, user, context, warnings, sends_deltas=in_own_process)
        self._epoch_setter = setter = EpochSetter(context)
        self._replayer = Replayer(config, user, context, self._maker, warnings, setter)

        def replayer_for(its_config: WorkerConfig, copy: UserState) -> Replayer:
            maker = maker_class(its_config, copy, context, cancellation, warnings, in_own_process)
            return Replayer(its_config, copy, context, maker, warnings, setter)

        check = SamplerCheck if config.role == "sampler" else SelfCheck
        self._check = check(config, user, context, warnings, self._replayer, replayer_for)
        self._stopwatch = Stopwatch(shares_process=context.info is not None and not in_own_process)
        # Whether another worker might make different batches from the same tasks. Once true, it stays true.
        self._depends_on_worker = False
        self._starts = 0  # how many epochs this worker has begun or resumed
        self._set_apart: Collection[str] = ()  # the dataset's generators that `worker_init_fn` has seeded or made
        self._rebuilt: set[str] = set()  # the paths of objects with `set_epoch` that `worker_init_fn` has made
        self._has_more = False  # whether an epoch has started, and its data has not run out
        self._must_check_copies = False  # whether `_check_that_copies_differ` is due after the next batch
        if config.num_workers:
            user.adapters.in_worker()

    def handle(self, request: Request) -> Reply:
        if isinstance(request, Task):
            return self._context.run(self._step, request)
        return self._context.run(self._start, request)

    def set_queue(self, queued: Queued) -> None:
        self._maker.set_queue(queued)

    def read_shared(self) -> States:
        """Return the states of the generators that this worker shares with other code in the main process."""
        return self._context.read_shared()

    def rehearse(self, draws: Sequence[States], step: Callable[[], None]) -> None:
        """Call `step` once for each item of `draws`, with the main process's random generators set to those states.

        The generators are put back afterwards. A resume uses this when the checkpoint could not hold the prefetched
        indices: `step` then takes them from the sampler again, and the sampler draws the same random numbers as before.
        """

        def steps(_: None) -> None:
            with self._context.preserving_shared():
                for states in draws:
                    self._context.write_shared(states)
                    step()

        assert self._context.main is not None
        self._context.main.run(steps, None)

    def refreshed(self, state: WorkerState) -> WorkerState:
        """Return `state` with a fresh snapshot of the dataset's `state_dict()`, so a resume makes no batch again.

        If a new snapshot cannot replace the old one, whatever can be captured now goes into `state.present`. A resume
        then replays from the old snapshot, and uses `present` to add the training script's own changes to the dataset.
        Call this only on a worker that runs in the calling thread.
        """
        if not (state.started and state.steps):
            return state
        snapshot = self._snapshotter.capture_now()
        if snapshot is None:
            present = self._user.capture_beside_iterator() if self._config.resume != "replay" else None
            return state if present is None else state._replace(present=present)
        # `state.proof` is set if the stream's `state_dict()` leaves out random generators. It holds the batches just
        # before the old snapshot, on which a resume tests how to restore them. So the old snapshot must stay.
        if state.proof is not None:
            return state._replace(present=None if snapshot == state.user_state else snapshot)
        return with_snapshot(state, snapshot, self._context.read_parked(), self._user.first_uses)

    def _step(self, task: Task) -> Reply:
        """Make the batch for `task`. An error in the user's code goes into the reply as its `failure`."""
        if not self._has_more:
            return Reply(self._number)
        maker, snapshotter, stopwatch = self._maker, self._snapshotter, self._stopwatch
        snapshotter.before_step(task)
        is_timed = stopwatch.timed_steps_left > 0
        if is_timed != maker.fetcher.is_timed:
            maker.fetcher.time_samples(is_timed)
        if is_timed:
            stopwatch.start()
        started = perf_counter()
        failure = None
        try:
            batch, samples = maker.make(task)
            if self._must_check_copies and samples:
                self._check_that_copies_differ()
        except Exception as error:
            failure = self._failure(error, maker.where)
            batch = None
            samples = 0
        made = perf_counter()
        fetcher = maker.fetcher
        fetching = maker.fetched_at - started
        collating = made - maker.fetched_at
        timing = None
        # Timings are normally sent only for slow batches. When samples are read concurrently (`threads_per_worker`),
        # send a quick batch's too: its samples may have been slow to read, in threads that began before this call.
        if made - started >= SLOW or (is_timed and maker.is_overlapping):
            timing = stopwatch.read(fetching, collating, fetcher.durations, maker.is_overlapping)
        elif is_timed:
            stopwatch.end_quick_step()
        ended, skipped = fetcher.ended, fetcher.skipped
        self._has_more = not ended
        if fetcher.iterator is not snapshotter.iterator:
            # The iterator has changed: a stream that was restored to just after its last item needed a second `iter()`
            # to give this batch. Later snapshots must come from the new iterator.
            snapshotter.follow(fetcher.iterator)
        was_faulty = failure is not None or bool(skipped)
        update = snapshotter.after_step(FAILED if failure else batch, task, ended, was_faulty)
        sent = _bytes_in(update) if update else 0
        cost = (fetching, collating, perf_counter() - made, sent)
        if update is not None or (self._context.asked and self._context.asked & _IDENTITY):
            self._depends_on_worker = True
        warnings = self._warnings.take()
        fields = (
            self._number,
            batch,
            samples,
            update,
            cost,
            failure,
            skipped,
            warnings,
            timing,
            self._depends_on_worker,
            snapshotter.evidence,
            0,
        )
        return new_record(Reply, fields)  # quicker than `Reply(...)`, and this runs for every batch

    def _start(self, request: Start) -> Reply:
        config = self._config
        epoch = request.epoch
        self._has_more = False
        self._maker.stop_reading()
        seed = config.base_seed if epoch.seed is None else epoch.seed
        best_effort = config.resume == "best_effort"
        self._context.begin_epoch(epoch.number, seed, best_effort, epoch.shard_count, epoch.has_old_read_rules)
        try:
            self._initialise(epoch)
            update = self._start_from(request.state or WorkerState(), epoch, request.check)
        except Exception as error:
            return Reply(self._number, failure=self._failure(error, f"while starting the {config.role}"))
        return Reply(self._number, update=update, warnings=self._warnings.take())

    def _initialise(self, epoch: EpochStart) -> None:
        """Seed, shard the dataset and call `worker_init_fn`, in torch's order. A reused worker only reseeds."""
        config = self._config
        is_new = not self._starts
        if is_new:
            self._context.seed_like_torch(config.base_seed, self._id)
            self._user.adapters.shard(self._id, config.shown_workers, config.rank)
        if epoch.shared_seed is not None:
            self._user.adapters.apply_seed(epoch.shared_seed)
        if is_new and config.num_workers and config.worker_init_fn is not None:
            before = self._user.search.findings.with_epoch
            states = self._user.private.read()
            config.worker_init_fn(self._id)
            self._user.search.run()
            self._set_apart = differing(self._user.private.read(), states)
            now = self._user.search.findings.with_epoch
            self._rebuilt = {path for path in now if now[path] is not before.get(path)}
        # `asked` holds the fields of `get_worker_info()` that user code has read. Reading `id` normally marks batches
        # as tied to their worker, which disables `max_workers`. Forget reads made in `worker_init_fn`, since by passing
        # `max_workers` the user says that any worker will do. For a `Partitioned` stream keep the reads: they show that
        # this copy of the stream has picked its own share of the data.
        if is_new and not self._context.is_partition:
            self._context.asked.clear()
        self._starts += 1
        self._epoch_setter.begin(epoch, self._set_apart)
        self._seed_stream()

    def _start_from(self, state: WorkerState, epoch: EpochStart, check: Check | None) -> StateUpdate | None:
        """Resume the epoch that `state` was saved in, or begin a new one if `state` is from between epochs.

        `check` asks to verify a resume by making an already delivered batch again and comparing checksums. If that
        batch is from a finished epoch, do only that check, and start no epoch.
        """
        check_batches = CheckBatches() if check is None else check.check_batches
        if check is not None and check.finished is not None:
            self._check.between_epochs(check_batches, check.finished)
            return None
        if state.started:
            return self._resume_epoch(state, check_batches)
        if check is not None and not self._config.is_stream:
            self._check.before_first_task(check_batches.last)
        return self._begin_epoch(state, epoch)

    def _resume_epoch(self, state: WorkerState, check_batches: CheckBatches) -> StateUpdate | None:
        """Go back into the epoch that `state` was saved in."""
        replayer = self._replayer
        restore = functools.partial(self._check.restore, check_batches=check_batches)
        has_changed_course = replayer.go_into_epoch(state, restore)
        iterator = self._maker.fetcher.iterator
        self._snapshotter.resume(iterator, state, replayer.shared_after_replay, is_due=has_changed_course)
        self._has_more = True
        restored, checksum = replayer.last_restore
        # A state from torchdata or from an older format may lack the fingerprint (checksum) of the batches that a
        # resume makes again. Report the one just computed, so that the next resume can be checked against it.
        lacks_fingerprint = restored is state and state.fingerprint is None and state.steps_to_replay > 0
        return StateUpdate(fingerprint=checksum) if lacks_fingerprint else None

    def _begin_epoch(self, state: WorkerState, epoch: EpochStart) -> StateUpdate | None:
        """Start an epoch from its beginning, after restoring whatever `state` carries over from earlier epochs."""
        has_past = bool(state.previous_epoch_tail or state.user_state or state.generators)
        has_past |= state.epoch is not None or bool(state.part_epochs or state.first_uses)
        if has_past:
            self._replayer.go_to_boundary(state)
            self._seed_stream()
        if state.ended:
            if state.steps and self._config.num_workers and self._user.adapters.starts_together():
                self._join_others(state)
            return None
        self._maker.make_generators()
        self._user.before_epoch()
        if self._user.waiting:
            with self._context.preserving_own():
                self._user.renew_waiting_load()
        self._pass_on_epoch(epoch, has_past)
        self._epoch_setter.align_counters(self._user, self._config)
        is_as_built = epoch.is_first and not (self._user.was_iterated or state.user_state)
        snapshot = self._snapshotter.before_iter(is_as_built)
        self._maker.iterate()
        update = self._snapshotter.begin(self._maker.fetcher.iterator, snapshot)
        self._has_more = True
        self._must_check_copies = self._context.is_partition and self._config.shown_workers > 1
        return update

    def _join_others(self, state: WorkerState) -> None:
        """Begin again a stream that has ended, because the other workers wait for this one as they resume."""
        if state.last_state is None:
            self._epoch_setter.align_counters(self._user, self._config)
        else:
            self._user.load_object(state.last_state.thaw())
        next(iter(self._user.target), None)

    def _pass_on_epoch(self, epoch: EpochStart, has_past: bool) -> None:
        """Call `set_epoch` on the dataset and the objects inside it, unless they have had that call already.

        If `set_epoch` shuffles a list in place, a second call would shuffle it twice. `write_epoch` skips an object
        whose epoch attribute already has the right number, unless it is in `set_again`. An object with no such
        attribute is skipped here if it is the script's own object or a new copy of it, since that has had the call.
        """
        user = self._user
        dataset_epoch, part_epochs = epoch.dataset_epoch, epoch.part_epochs
        if not has_past and (self._context.main is not None or self._starts == 1):
            if read_epoch(user.target) is None:
                dataset_epoch = None
            if part_epochs:
                paths = user.parts.read_epochs().keys() | self._rebuilt
                part_epochs = {path: number for path, number in part_epochs.items() if path in paths}
        self._epoch_setter.write(user, dataset_epoch, part_epochs, epoch.set_again)

    def _check_that_copies_differ(self) -> None:
        """Raise or warn if a copy of a `Partitioned` stream has made a batch without using `get_worker_info()`.

        Such a copy does not know which share of the data is its own. It yields the same data as every other copy,
        unless `worker_init_fn` or random draws make the copies differ.
        """
        context = self._context
        if not (context.was_asked or self._user.adapters.is_sharded_by_loader()):
            if self._config.worker_init_fn is None and not context.has_drawn():
                raise ValueError(f"every copy would yield the same batches: {_NEVER_ASKED}")
            self._warnings.add(Advice(f"The copies may differ only in their random draws: {_NEVER_ASKED}."))
        self._must_check_copies = False

    def _seed_stream(self) -> None:
        """Under `seed=`, seed the generators of a stream's worker from the epoch's seed, the rank and the worker id."""
        if self._config.seeded and self._config.is_stream:
            self._context.seed_for(f"rank {self._config.rank.rank}", self._id)
            self._context.mark_seeded()

    def _failure(self, error: Exception, where: str) -> Failure:
        return Failure(error, where, self._number if self._config.num_workers else None)


def _bytes_in(update: StateUpdate) -> int:
    """Return the bytes of dataset state and generator states that `update` carries, for `loader.stats()`."""
    snapshot = update.snapshot
    if snapshot is None:
        return 0
    return size_of(snapshot.user_state or ()) + sum(map(len, snapshot.generators.values()))
