"""Builds what an epoch runs on, from an `EpochState`: the sampler's reader, the workers and the scheduler.

A new epoch and a resumed one differ only in the state that they are built from:

    builder.begin(state, reader, kept, skip)     # `state` is from `EpochStarter`; `kept` are any persistent workers.
    builder.resume(state, skip)                  # `state` is from a checkpoint, or from before a Ctrl-C.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ...checkpoint.batch_sizes import size_at
from ...checkpoint.check_batches import CheckBatches
from ...checkpoint.generators import derive_seed, epoch_seed
from ...checkpoint.records import EpochConfig, EpochState, SamplerState, new_workers
from ...checkpoint.resharding import has_dataset_state
from ...checkpoint.worker_state import WorkerState
from ...errors import Advice, WarnOnce, logger
from ...introspection.probing import has_method
from ...protocols import is_ours_or_torchs
from ...transport.staging import Stager, Streams
from ..messages import Check, EpochStart
from ..order import IteratedReader, SamplerReader, SeekableReader, ShardedReader, batching_of, torchs_batch_sampler
from ..pools import Cancellation, InlinePool, Pool, Supervisor, ThreadPool, TimedOut, Where, start_processes
from ..rng.main import MainRng
from ..settings import Settings
from ..tuning.elastic import ExtraWorkers
from ..tuning.overlap import OverlappingBatchMaker
from ..tuning.prefetch import PrefetchPolicy
from ..tuning.sizing import PoolSizer
from ..tuning.stats import Meter
from ..user_state.changes import ContentsWatch
from ..user_state.search import InheritedSearch
from ..worker import Worker, WorkerConfig, WorkerFactory, make_local_worker
from ..worker.batch_maker import BatchMaker
from .scheduler import Scheduler
from .signature import has_equal_shares, outer_rank
from .user_objects import UserObjects
from .worker_group import DuplicateDraws, WorkerGroup, WorkerStates

_LONG_REPLAY = 1000  # batches
_GLOBAL_DRAW = (
    "The dataset drew from a global random generator in a thread worker. Threads share those, so the draws "
    "will not resume exactly: use stateful_dataloader.get_worker_info().generator."
)
_PRIVATE_DRAW = (
    "The dataset drew from a generator of its own in a thread worker. Threads share it, so the draws will not resume "
    "exactly: use process workers, or stateful_dataloader.get_worker_info().generator."
)
_HAS_STATE = (
    "max_workers is not used, because the dataset has a state: each batch must then come from one worker in its turn. "
    "Raise num_workers instead."
)


@dataclass(frozen=True)
class EpochBuilder:
    """Builds an epoch's sampler reader, workers and scheduler. Its fields are the parts of the loader that they use."""

    settings: Settings
    objects: UserObjects
    rng: MainRng
    meter: Meter
    warn: WarnOnce
    streams: Streams  # the loader's CUDA streams, for copies to a device
    follows_an_epoch: bool = False  # This loader has run an epoch before, so its dataset may have changed.
    sizer: PoolSizer | None = None

    def begin(self, state: EpochState, reader: SamplerReader | None, kept: WorkerGroup | None, skip: int) -> Scheduler:
        """Return a scheduler for a new epoch. `kept` are the last epoch's persistent workers, if any."""
        warm = kept is not None or not state.config.num_workers
        return self._launch(state, reader, kept or self.make_workers(state.config), warm, skip)

    def resume(self, state: EpochState, skip: int, checks_itself: bool = False) -> Scheduler:
        """Return a scheduler that goes on from `state`: after a load, or after a `next()` was interrupted.

        A user's `state_dict()` may leave something out. To detect that, a resume makes the last delivered batch of a
        stream or a sampler again, and compares it with the saved run's. Pass `checks_itself` to check a map-style
        dataset in the same way.
        """
        state = self._on_present_workers(state)
        if state.steps_to_replay >= _LONG_REPLAY:
            logger.warning(
                "Replaying %d batches to resume; a dataset with state_dict() avoids that", state.steps_to_replay
            )
        epochs = self.objects.epochs
        private = self.rng.private
        with private.kept():  # A dataset's `set_epoch` may seed its generators.
            epochs.impose(state.config.object_epochs)
        # A torchdata state lacks the dataset's and samplers' epoch numbers, so use those that the script has set.
        config = state.config._replace(object_epochs=epochs.read())
        # A checkpoint leaves out any of the dataset's generators that had not changed since the epoch began, so fill
        # those in from the live dataset.
        if config.num_workers:
            config = config._replace(main_generators=self.objects.dataset.private.read() | config.main_generators)
        reader = self.make_reader(config, state.sampler)
        if reader:
            # `reader.resume()` verifies a sampler that has indices left. If prefetching had exhausted the sampler,
            # verify it here, by drawing its first batch again.
            if checks_itself and self.settings.checks_itself:
                reader.check_first_batch()
            reader.resume()
            if not (reader.state.worker and reader.state.worker.started):
                # The sampler had not begun this epoch. Restoring it replayed the end of the previous one, which left it
                # with the previous epoch's number, so set the right number again.
                with private.kept():
                    epochs.write(config.object_epochs)
            elif reader.state.pulled and not has_method(reader.batching.sampler, "__len__"):
                # `impose` has set the samplers to the saved epoch number until this epoch ends. But a sampler without a
                # length may restart its inner samplers for ever, and never end. So give the inner samplers the number
                # from the script's last `set_epoch` now. They read it only when they restart, so their present order is
                # not affected.
                epochs.lift([name for name, link in self.settings.samplers.items() if is_ours_or_torchs(link)])
        is_checked = self.settings.checks_itself and (checks_itself or self.settings.is_stream)
        checks = [Check(each) for each in state.check_batches if is_checked]
        scheduler = self._launch(state._replace(config=config), reader, self.make_workers(config), False, skip, checks)
        private.expect(None)
        return scheduler

    def finish_prefetched(self, state: EpochState) -> EpochState:
        """Return the state that the workers reach from `state` by making all the batches that were prefetched.

        After a `break`, persistent workers still make those batches, which advances their copies of the dataset.
        """
        scheduler = self.resume(state, 0)
        try:
            return state._replace(config=scheduler.config, workers=tuple(scheduler.hand_over().states.all))
        finally:
            scheduler.close()

    def make_reader(self, config: EpochConfig, state: SamplerState | None) -> SamplerReader | None:
        settings = self.settings
        if settings.is_stream:
            return None
        batching = batching_of(settings)
        if config.batch_size and torchs_batch_sampler(settings) is not None:
            batching.size = size_at(config.resizes, 0, config.batch_size)
        state = state or SamplerState()
        epoch = self.epoch_start(config)
        if batching.seekable is not None:
            warn = self.warn if settings.resume == "best_effort" else None
            reader = ShardedReader if batching.seekable.kind == "sharded" else SeekableReader
            return reader(batching, state, self.rng, epoch.seed, warn, epoch.number, config.variant)
        rank = outer_rank(settings)
        users = self.objects.sampler, self.objects.dataset
        return IteratedReader(batching, state, *users, self.rng, epoch, rank, settings.resume, self.warn)

    def make_workers(self, config: EpochConfig) -> WorkerGroup:
        worker_config = self._worker_config(config)
        local: Worker | None = None
        if config.num_workers:
            private = self.objects.dataset.private
            with private.kept() if config.main_generators else contextlib.nullcontext():
                # New workers copy the dataset, so give its generators the states that they had at the epoch's start.
                private.write(config.main_generators)
                pool = self._make_pool(worker_config)
        else:  # An epoch begun with `num_workers=0` draws from this process's generators, so it must finish here.
            local = make_local_worker(worker_config, self.objects.dataset, self.rng, self._maker_class())
            pool = InlinePool([local])
        states = WorkerStates(self.warn, self._duplicates(config), self.objects.epochs.read)
        count = max(1, config.num_workers)
        settings = self.settings
        supervisor = Supervisor(
            pool,
            count,
            0 if self.objects.dataset.adapters.starts_together() else settings.max_worker_restarts,
            journal=states,
            on_restart=self.meter.count_restart,
            stall_timeout=settings.stall_timeout,
            threads=settings.threads_per_worker,
        )
        return WorkerGroup(pool, states, supervisor, local, self._extra_workers(pool, supervisor, states, config))

    def _extra_workers(
        self, pool: Pool, supervisor: Supervisor, states: WorkerStates, config: EpochConfig
    ) -> ExtraWorkers | None:
        """Return the object that adds workers up to `max_workers`, or None if no workers are to be added."""
        most = self.settings.max_workers
        if self.sizer is None or most is None or not 0 < config.num_workers < most:
            return None
        if not self._shares_work(config):
            self.warn(Advice(_HAS_STATE))
            return None
        self.sizer.bound(config.num_workers, most)
        is_copied = self.settings.worker_method != "thread"
        contents = ContentsWatch(self.objects.dataset.search.roots if is_copied else {}, for_workers=True)
        contents.note()
        return ExtraWorkers(pool, supervisor, self.sizer, states.start_request, contents.has_changed, self.warn)

    def _shares_work(self, config: EpochConfig) -> bool:
        """Whether any worker can make any batch, as far as the trainer's process can tell."""
        settings = self.settings
        if settings.is_stream or not 0 < config.num_workers == settings.num_workers:
            return False
        return self._ignores_workers() and not self.objects.dataset.has_state()

    def _maker_class(self) -> type[BatchMaker]:
        return BatchMaker if self.settings.threads_per_worker == 1 else OverlappingBatchMaker

    def _make_pool(self, config: WorkerConfig) -> Pool:
        settings = self.settings
        dataset = self.objects.dataset
        found = dataset.search.findings
        copies_collate_fn = any(name.startswith("collate_fn") for name in found.parts | found.generators)
        factory = WorkerFactory(
            config,
            settings.dataset,
            settings.adapters,
            dataset.waiting_load(),
            dataset.has_state(),
            copies_collate_fn,
            InheritedSearch(dataset.search),
            self._maker_class(),
        )
        count = min(settings.pool_size, config.num_workers)
        if not count:
            return InlinePool(factory.make(range(factory.size), Where.INLINE, Cancellation()))
        if settings.worker_method == "thread":
            shared = (dataset.private.read, functools.partial(self.warn, _PRIVATE_DRAW))
            return ThreadPool(factory, count, functools.partial(self.warn, _GLOBAL_DRAW), [shared])
        return start_processes(factory, count, settings.multiprocessing_context)

    def _launch(
        self,
        state: EpochState,
        reader: SamplerReader | None,
        workers: WorkerGroup,
        warm: bool,
        skip: int,
        checks: Sequence[Check] = (),
    ) -> Scheduler:
        """Start `workers` at `state`, and return a scheduler that has begun to prefetch. On an error, close them."""
        settings = self.settings
        try:
            waits = self._must_await_start(state, workers, warm)
            epoch = self.epoch_start(state.config)._replace(trainer_waits=waits)
            stager = Stager(settings.pin_memory, settings.pin_memory_device, settings.device, self.streams)
            remake = functools.partial(self.make_workers, state.config)
            has_state = self.objects.dataset.has_state()
            is_inline = workers.pool.is_inline
            is_dispatched = settings.max_workers is not None and self._shares_work(state.config)
            # If the script is changing the batch size, batches that were made further ahead would have to be undone.
            paced = settings._replace(may_prefetch_more=False) if state.config.resizes else settings
            policy = PrefetchPolicy(paced, len(state.workers), is_inline, has_state, is_dispatched)
            scheduler = Scheduler(
                settings, state, reader, workers, epoch, remake, stager, self.meter, policy, self._needs_every_batch
            )
            workers.start(state.workers, epoch, warm, checks)
            if not (skip and reader):  # Prefetching would load samples that are to be skipped.
                scheduler.prefetch()
            if waits:
                workers.supervisor.await_start(settings.timeout or None)
            elif settings.worker_init_fn is not None and not warm and settings.worker_method != "thread":
                # Wait, so that an error in `worker_init_fn` comes from `iter()`, as in torchdata. Thread workers start
                # only at the first `next()`, so they are not waited for.
                with contextlib.suppress(TimedOut):  # A timeout is left for `next()` to raise.
                    workers.supervisor.await_start(settings.timeout or None)
        except BaseException:
            workers.close()
            raise
        return scheduler

    def _needs_every_batch(self) -> bool:
        return self.objects.length_is_relied_on or has_equal_shares(self.settings, self.objects)

    def _must_await_start(self, state: EpochState, workers: WorkerGroup, warm: bool) -> bool:
        """Whether `iter()` must wait until `workers` have started. `warm` means that they are not newly created."""
        has_set_epoch = self.objects.epochs.dataset_has_set_epoch()
        # As with torch's loader, user code that runs as an epoch starts, such as a stream's `__iter__`, must be done
        # when `iter()` returns, if there are no workers or if persistent workers are being reused.
        runs_users_code = self.objects.dataset.has_state() or self.settings.is_stream or has_set_epoch
        if workers.pool.is_inline or (warm and runs_users_code):
            return True
        # A resumed thread worker sets the process's global generators while it repeats `set_epoch`, so the model must
        # not draw from them meanwhile.
        is_resumed = state.workers != new_workers(len(state.workers))
        return self.settings.worker_method == "thread" and has_set_epoch and is_resumed

    def _on_present_workers(self, state: EpochState) -> EpochState:
        """Return `state` converted to the loader's present `num_workers`, if it was saved with another number.

        No conversion is possible for a stream, or if the saved workers' copies of the dataset have state besides random
        generators. In those cases `state` is returned unchanged: the epoch keeps its saved number of dataset copies,
        and the present processes share them out.
        """
        settings = self.settings
        config = state.config
        if config.num_workers == settings.num_workers or settings.is_stream or self._has_dataset_state(state):
            return state
        if settings.seed is None:  # With the old seed, new workers would repeat the draws from the epoch's start.
            config = config._replace(base_seed=derive_seed(config.base_seed, state.batches))
        lasts = [last._replace(before=WorkerState(started=True)) for _, last in state.check_batches if last]
        kept = [CheckBatches(last=last) for last in lasts if self._ignores_workers()]
        config = config._replace(num_workers=settings.num_workers, persistent=settings.persistent_workers)
        workers = new_workers(settings.num_workers)
        check_batches = (*kept, *[CheckBatches()] * len(workers))[: len(workers)]
        return state._replace(config=config, workers=workers, turn=0, check_batches=check_batches)

    def _has_dataset_state(self, state: EpochState) -> bool:
        """Whether the saved workers' copies of the dataset hold something that new copies would lack."""
        dataset = self.objects.dataset
        if not (dataset.has_state() or any(worker.first_uses for worker in state.workers)):
            return False
        if dataset.has_own_state() or any(worker.tasks for worker in state.workers):
            return True
        return has_dataset_state(state, self.objects.parts_alone(self.settings))

    def _ignores_workers(self) -> bool:
        """Whether a map-style dataset's batch is the same whichever worker makes it."""
        return self.settings.seed is not None and (self.rng.seeds_private or self.objects.dataset.private.is_empty)

    def _duplicates(self, config: EpochConfig) -> DuplicateDraws | None:
        is_at_risk = config.num_workers > 1 and not self.settings.is_stream and self.settings.seed is None
        return DuplicateDraws(self.warn) if is_at_risk else None

    def epoch_start(self, config: EpochConfig) -> EpochStart:
        return EpochStart(
            number=config.epoch,
            is_first=not (config.epoch or self.follows_an_epoch),
            seed=epoch_seed(self.settings.seed, config.seed_number),
            shared_seed=config.shared_seed,
            dataset_epoch=config.object_epochs.get("dataset") if config.announce_epoch else None,
            part_epochs={name: epoch for name, epoch in config.object_epochs.items() if name in config.announced_parts},
            set_again=config.set_again,
            before_set_epoch=self.rng.before_set_epoch(config.object_epochs.values()),
            shard_count=config.shard_count,
            has_old_read_rules=config.has_old_read_rules,
        )

    def _worker_config(self, config: EpochConfig) -> WorkerConfig:
        settings = self.settings
        rank = outer_rank(settings)
        seeded = settings.seed is not None
        return WorkerConfig(
            is_stream=settings.is_stream,
            batched=settings.batch_sampler is not None,
            batch_size=settings.batch_size or 1,
            drop_last=settings.drop_last,
            collate_fn=settings.collate_fn,
            worker_init_fn=settings.worker_init_fn,
            num_workers=config.num_workers,
            base_seed=derive_seed(config.base_seed, rank.rank) if seeded else config.base_seed,
            seeded=seeded,
            seeds_private=self.rng.seeds_private,
            rank=rank,
            interval=settings.snapshot_every_n_steps or None,
            resume=settings.resume,
            skip_errors=settings.on_error == "skip",
            carries_over=config.workers_carry_over,
            partitions=settings.partitions,
            threads=settings.threads_per_worker,
            max_workers=settings.max_workers,
        )
