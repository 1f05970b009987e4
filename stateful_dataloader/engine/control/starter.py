"""Starts a new epoch, and makes torch's random draws for it in torch's order, so that a seed gives torch's batches.

That order is: the seed that a DataPipe shares between ranks; `iter(sampler)`; the workers' base seed; if workers are
started, `iter(sampler)` and the shared seed a second time; and then the first indices, which is when a shuffle is
drawn. Persistent workers keep their base seed, so their later epochs draw only the first two and the shuffle.
"""

from __future__ import annotations

from collections import deque

from ...checkpoint.generators import States, derive_seed, draw_seed
from ...checkpoint.records import EpochConfig, EpochState, RngState, SamplerState, new_workers
from ...checkpoint.worker_state import WorkerState, carry_over
from ...errors import logger
from ..order import SeekableReader, batching_of
from ..user_state.epochs import is_workers_part
from .builder import EpochBuilder
from .resizing import resizes_at_start, start_up_size
from .scheduler import Scheduler
from .worker_group import WorkerGroup


class EpochStarter:
    """Starts one epoch, and draws its seeds and shuffle. After a load, `draw_ahead` may draw some of those early."""

    def __init__(self, builder: EpochBuilder, rng_before: RngState, variant: int) -> None:
        self.builder = builder
        self.rng_before = rng_before  # The generator states that `state_dict()` saves until the epoch has started.
        self._settings = builder.settings
        self._objects = builder.objects
        self._rng = builder.rng
        self._variant = variant
        self._wants_shared_seed = builder.objects.dataset.adapters.is_sharded_by_loader()
        self._seeds_drawn_ahead: deque[int] = deque()
        self._sampler_state = SamplerState()
        # If the shuffle in `draw_ahead` drew from generators that the dataset holds: their states before that shuffle.
        self._before_shuffle: States = {}

    def draw_ahead(self, last: EpochState) -> None:
        """Draw now the seeds and the shuffle that torch's loader draws in `iter(loader)`.

        After a load, the epoch starts only at the first `next()`. If these draws waited until then, loaders that share
        a generator could draw from it in another order than they do under torch.
        """
        settings = self._settings
        batching = None if settings.is_stream else batching_of(settings)
        if settings.seed is not None:
            return
        if batching and not batching.seekable and not batching.lazy:
            # torch calls `iter(sampler)` before these draws, and this sampler's `__iter__` may read an epoch number
            # that the script has yet to set. So leave all the draws for the first `next()`.
            return
        count = int(self._wants_shared_seed)
        if not self._continues_workers(last):
            count += 1 + (self._wants_shared_seed and settings.num_workers > 0)
        self._seeds_drawn_ahead.extend(self._draw() for _ in range(count))
        if batching and batching.seekable and batching.seekable.draws and settings.num_workers:
            reader = SeekableReader(batching, SamplerState(), self._rng, None, None)
            private = self._objects.dataset.private
            before = private.read()
            reader.skip(0)
            self._before_shuffle = {name: before[name] for name, now in private.read().items() if now != before[name]}
            self._sampler_state = reader.state

    def start_epoch(
        self, number: int, was_named: bool, last: EpochState, kept: WorkerGroup | None, skip: int
    ) -> Scheduler:
        """Return the scheduler of epoch `number`. `last` is the previous epoch, and `kept` its persistent workers."""
        settings = self._settings
        self._objects.epochs.lift()
        is_new_sampler = self._objects.bind(settings)
        self._rng.bind(settings)
        self._objects.epochs.advance_own_sampler(number, last.config.object_epochs)
        config = self._config(number, was_named, self._objects.epochs.note(), last)
        sampler = self._sampler_state
        if last.sampler and last.sampler.worker and not is_new_sampler:
            sampler = sampler._replace(worker=carry_over(last.sampler.worker))
        return self._begin(config, sampler, last, kept, skip)

    def start_aside(self, like: EpochConfig) -> Scheduler:
        """Return the scheduler of an extra loop over the loader, such as an evaluation inside the training loop.

        It starts workers of its own, and takes its epoch number from `like`.
        """
        config = self._config(like.epoch, False, self._objects.epochs.read(), EpochState(like))
        return self._begin(config, SamplerState(), EpochState(like), None, 0)

    def _begin(
        self, config: EpochConfig, sampler: SamplerState, last: EpochState, kept: WorkerGroup | None, skip: int
    ) -> Scheduler:
        number = config.seed_number
        reader = self.builder.make_reader(config, sampler)
        if reader:
            reader.start()
        if self._continues_workers(last):
            base_seed = self._continued_base_seed(number, last.config)
        else:
            base_seed = self._rng.salted(self._seed_for("workers", number))
            if reader and config.num_workers:
                reader.start()
            if self._wants_shared_seed and config.num_workers:
                self._seed_for("pipe", number)
        config = config._replace(base_seed=base_seed, main_generators=self._main_generators())
        state = EpochState(config, reader.state if reader else None, self._worker_states(last))
        scheduler = self.builder.begin(state, reader, kept, skip)
        # The loader draws from its own copies of the global generators, which it keeps refreshing from the script's
        # until the first batch. The workers have their seeds by this point, so stop refreshing the copies early.
        if config.num_workers and self._rng.data is not None:
            self._rng.data.stop_taking_over()
        return scheduler

    def _config(self, number: int, was_named: bool, epochs: dict[str, int], last: EpochState) -> EpochConfig:
        settings = self._settings
        before = last.config.object_epochs
        changed = [name for name in epochs if was_named or epochs[name] != before.get(name)]
        # The script's `set_epoch` did not reach persistent workers' copies of the dataset. They must get the call too,
        # even if its number is the same as in the last epoch.
        is_missed = was_named and self._continues_workers(last)
        same = [name for name in epochs if is_missed and epochs[name] == before.get(name)]
        resizes = resizes_at_start(settings, self._objects.built_batch_size)
        shared_seed = None
        if self._wants_shared_seed:
            shared_seed = self._objects.dataset.adapters.agree_on_seed(self._seed_for("pipe", number))
        return EpochConfig(
            epoch=number,
            variant=self._variant,
            num_workers=settings.num_workers,
            persistent=settings.persistent_workers,
            batch_size=self._objects.built_batch_size,
            resizes=resizes,
            start_up_size=start_up_size(self._objects, settings) or last.config.start_up_size,
            shared_seed=shared_seed,
            object_epochs=epochs,
            announce_epoch=was_named or epochs.get("dataset") != before.get("dataset"),
            announced_parts=tuple(filter(is_workers_part, changed)),
            set_again=tuple(same),
            main_dataset_state=self._objects.main_dataset_state(settings) if settings.num_workers else None,
        )

    def _main_generators(self) -> States:
        """Return the states that the dataset's own generators have when torch's loader copies the dataset to workers.

        That is after the base seed is drawn and before the shuffle. The moment matters if the dataset holds the
        generator that was passed as `generator=`, since both draws advance it.
        """
        return self._objects.dataset.private.read() | self._before_shuffle if self._settings.num_workers else {}

    def _seed_for(self, purpose: str, number: int) -> int:
        if self._settings.seed is not None:
            return derive_seed(self._settings.seed, number, purpose)
        if self._seeds_drawn_ahead:
            return self._seeds_drawn_ahead.popleft()
        return self._draw()

    def _draw(self) -> int:
        seed, _ = self._rng.draw(draw_seed, self._settings.generator)
        return seed

    def _continues_workers(self, last: EpochState) -> bool:
        """Whether the last epoch and this one both use persistent workers, in which case no base seed is drawn.

        A change of `num_workers` makes no difference: drawing a seed for the new workers would advance the generator,
        and so change the shuffle that is drawn next.
        """
        was_persistent = last.config.persistent and last.config.num_workers > 0 and bool(last.workers)
        return was_persistent and self._settings.persistent_workers and self._settings.num_workers > 0

    def _continued_base_seed(self, number: int, last: EpochConfig) -> int:
        if last.num_workers == self._settings.num_workers:
            return last.base_seed
        if self._settings.seed is not None:
            return self._seed_for("workers", number)
        return derive_seed(last.base_seed, number, "workers")  # New workers must not draw what the old ones drew.

    def _worker_states(self, last: EpochState) -> tuple[WorkerState, ...]:
        """Return the states that this epoch's workers begin with: those that they ended with, or blank ones."""
        num_workers = self._settings.num_workers
        carries_over = self._continues_workers(last) or not num_workers
        if last.workers and carries_over and last.config.num_workers == num_workers:
            return tuple(carry_over(worker, last.config.has_old_read_rules) for worker in last.workers)
        if last.config.persistent and any(worker.user_state for worker in last.workers):
            logger.warning(
                "The workers changed, so epoch %d starts from the dataset in the main process and not from "
                "the state that the %d saved workers ended with",
                last.config.epoch + 1,
                last.config.num_workers,
            )
        return new_workers(num_workers)
