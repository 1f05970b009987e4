"""Reads a sampler of the user's own. It is a stream of indices, so a worker in the main process runs it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...checkpoint.records import SamplerState
from ...checkpoint.worker_state import WorkerState, after_start, after_step
from ...protocols import is_stateful
from ...ranks import Rank
from ..messages import EpochStart, Reply, Start, Task
from ..program_generators import ProgramGenerators
from ..settings import Resume, Settings
from ..worker import UserState, WorkerConfig, make_local_worker
from .batching import Batching
from .reader import SamplerReader

_STEP = Task(0)


class _AroundStateful:
    """A sampler without state around one that has it. The inner state means something between epochs only."""

    def __init__(self, outer: Iterable[Any], inner: Any) -> None:
        self._outer = outer
        self.state_dict = inner.state_dict
        self.load_state_dict = inner.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return iter(self._outer)


def sampler_to_run(settings: Settings, sampler: Any) -> Any:
    if is_stateful(sampler):
        return sampler
    inner = [link for link in settings.samplers.values() if is_stateful(link)]
    return _AroundStateful(sampler, inner[-1]) if inner else sampler


class IteratedReader(SamplerReader):
    """Its state is the sampler as it stands, ahead of the trainer, with the indices that are not yet delivered.

    Nothing is pulled twice, so a sampler that adapts to training resumes too.
    """

    def __init__(
        self,
        batching: Batching,
        state: SamplerState,
        sampler: UserState,
        program: ProgramGenerators,
        epoch: EpochStart,
        rank: Rank,
        resume: Resume,
        warn: Callable[[str], None],
    ) -> None:
        self.batching = batching
        self._rank = rank
        self._warn = warn
        self._epoch = EpochStart(epoch.number, epoch.is_first, epoch.seed)
        self._worker_state = state.worker or WorkerState()
        self._pulled = state.pulled
        self._positions = list(state.undelivered)
        self._indices = list(state.undelivered_indices or ())
        self._is_in_step = False
        pull_size = state.pull_size or batching.size
        self.state = state._replace(pull_size=pull_size, worker=self._worker_state)
        config = WorkerConfig(
            role="sampler",
            is_stream=True,
            batched=True,
            batch_size=pull_size,
            collate_fn=_copy_batches if batching.yields_batches else list,
            seeded=epoch.seed is not None,
            resume="auto" if resume == "replay" else resume,
            carries_over=True,
            has_mid_epoch_state=not isinstance(sampler.target, _AroundStateful),
        )
        self._worker = make_local_worker(config, sampler, program)

    def start(self) -> None:
        if not self.batching.lazy:
            self._start_worker(None)

    def resume(self) -> None:
        state = self._worker_state
        # One that had not started is only brought to the boundary. Its `iter()` comes with the first pull.
        self._start_worker(state if state.started else state._replace(ended=True))

    def pull(self, worker: int) -> Task | None:
        size = self.batching.size
        while len(self._indices) < size and not self._worker_state.ended:
            self._step()
        is_dropped = self.batching.drop_last and len(self._indices) < size
        task = self._take_task(worker) if self._indices and not is_dropped else None
        self._publish()
        return task

    def skip(self, batches: int) -> tuple[int, int]:
        skipped = samples = 0
        while skipped < batches and (task := self.pull(0)):
            skipped += 1
            samples += len(task.positions)
        return skipped, samples

    def refreshed(self) -> SamplerState:
        if self._is_in_step:
            return self.state
        return self.state._replace(worker=self._worker.refreshed(self._worker_state))

    def _take_task(self, worker: int) -> Task:
        size = self.batching.size
        indices = self._indices[:size]
        positions = self._positions[:size]
        del self._indices[:size]
        del self._positions[:size]
        if self.batching.yields_batches:
            [indices] = indices
            positions = list(range(positions[0], positions[0] + max(1, len(indices))))
        places = None
        if self._epoch.seed is not None:
            places = [position * self._rank.world_size + self._rank.rank for position in positions]
        return self.batching.task(worker, indices, places, positions)

    def _publish(self) -> None:
        self._is_in_step = False
        self.state = self.state._replace(
            pulled=self._pulled,
            undelivered=tuple(self._positions),
            undelivered_indices=self._indices[:] or None,
            worker=self._worker_state,
        )

    def _start_worker(self, state: WorkerState | None) -> None:
        reply = self._worker.handle(Start(0, self._epoch, state))
        self._warn_or_raise(reply)
        if reply.update:
            self._worker_state = after_start(self._worker_state, reply.update)
        self._publish()

    def _step(self) -> None:
        if not self._worker_state.started:
            self._start_worker(None)
        self._is_in_step = True  # and stays so if the sampler raises, so that a checkpoint tries again
        reply = self._worker.handle(_STEP)
        assert reply.update is not None
        self._worker_state = after_step(self._worker_state, reply.update)
        self._warn_or_raise(reply)
        indices = reply.batch or []
        self._indices += indices
        if self.batching.yields_batches and indices:
            self._positions.append(self._pulled)
            self._pulled += max(1, len(indices[0]))
        else:
            self._positions += range(self._pulled, self._pulled + len(indices))
            self._pulled += len(indices)

    def _warn_or_raise(self, reply: Reply) -> None:
        for warning in reply.warnings:
            self._warn(warning)
        if reply.failure:
            raise reply.failure.take()


def _copy_batches(batches: list[Any]) -> list[Any]:
    """A batch sampler may refill one list, or yield iterators."""
    return [list(batch) if isinstance(batch, Iterator) else copy.copy(batch) for batch in batches]
