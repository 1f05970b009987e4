"""The reader for a sampler whose order the loader cannot compute, such as a user's own.

A sampler is a stream of indices, so it is run by the same `Worker` class as an iterable dataset, in the main process.
That worker saves the sampler's state, restores it at a resume, and checks that the sampler then gives the same indices.
To *pull* is to take indices from the sampler, and a *step* pulls up to one batch's worth.

Prefetching keeps the sampler ahead of the trainer. If it has yielded 5 batches and the trainer has had 3, the
checkpoint has the sampler as it is after 5, and the indices of batches 4 and 5. A resume hands those out first. They
are not asked for again, so a sampler that adapts to training resumes exactly too.

The exception is indices that are instances of the user's classes, which would make plain `torch.load` refuse the
checkpoint. In their place it holds the sampler's state from before batch 4, and a resume pulls them again.
"""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...checkpoint import values
from ...checkpoint.check_batches import CheckBatch, CheckBatches
from ...checkpoint.fingerprint import fingerprint
from ...checkpoint.frozen import freeze
from ...checkpoint.generators import States
from ...checkpoint.records import PullAgain, SamplerState
from ...checkpoint.worker_state import WorkerState, after_start, after_step, rewound, trim
from ...errors import StateError
from ...introspection.walk import Walk
from ...protocols import is_stateful
from ...ranks import Rank
from ..messages import Check, EpochStart, FinishedEpoch, Reply, Request, Start, Task
from ..rng.main import MainRng
from ..settings import MAX_FAILURES_IN_A_ROW, Resume, Settings
from ..user_state.sampler_attributes import ChangedAttributes
from ..user_state.state import UserState
from ..worker import WorkerConfig, make_local_worker
from .batching import Batching, SamplerReader

_STEP = Task(0)  # asks the sampler's worker for its next indices
_OTHER_INDICES = (
    "This resume is not exact: the sampler's indices are objects that a checkpoint cannot hold, so it was asked for "
    "the prefetched ones again, and gave others. Make it repeatable from its state, or have it yield plain indices."
)
_NO_SIGNALS = (
    "cannot resume exactly: the sampler had queued signals for its prefetched batches, and the state lacks them. "
    "Load a checkpoint from another step"
)


class IteratedReader(SamplerReader):
    """Iterates a sampler. Its state is the sampler's own, plus the indices yielded but not yet put into a batch."""

    def __init__(
        self,
        batching: Batching,
        state: SamplerState,
        sampler: UserState,
        dataset: UserState,
        rng: MainRng,
        epoch: EpochStart,
        rank: Rank,
        resume: Resume,
        warn: Callable[[str], None],
    ) -> None:
        self.batching = batching
        self._sampler = sampler
        self._rng = rng
        self._rank = rank
        self._warn = warn
        self._epoch = EpochStart(epoch.number, epoch.is_first, epoch.seed, before_set_epoch=epoch.before_set_epoch)
        self._worker_state = state.worker or WorkerState()
        self._check_batches = state.check_batches
        self._check = Check(state.check_batches) if resume != "state" and state.check_batches else None
        self._pulled = state.pulled  # how many samples' indices the sampler has yielded in this epoch
        # The indices that the sampler has yielded and that are in no batch yet, and their offsets in the epoch's order.
        self._positions = list(state.undelivered)
        self._indices = list(state.undelivered_indices or ())
        # The sampler's state before it yielded `_indices[0]`. If the indices are objects that cannot be saved, a resume
        # has the sampler yield them again from this state.
        self._origin: _PullRecord | None = state.origin
        self._last_pull: _PullRecord | None = None
        # Attributes that the sampler changes as it runs, like `self.calls`, are saved as its state. These are the ones
        # whose values from before `iter(sampler)` are already in `_worker_state`.
        self._saved_attributes: frozenset[str] | None = None
        # Whether to record the sampler's state before each request for indices, so that a resume can repeat the
        # request. Turned off if the first indices are plain data, since a checkpoint can hold those.
        self._records_pulls = True
        self._is_in_step = False
        # After a load of another rank's state: this rank's last batches before the saved position, latest first.
        self._earlier: deque[Task] = deque()
        self._has_signals = sampler.adapters.read_signals() is not None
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
            has_mid_epoch_state=not isinstance(sampler.target, _StatelessWrapper),
        )
        # If the sampler holds a reference to the dataset, it may draw from the dataset's random generators too.
        sampler.private.borrow(dataset.private if sampler.search.met_outside else None)
        self._dataset = dataset
        self._worker = make_local_worker(config, sampler, rng)

    def start(self) -> None:
        if not self.batching.lazy:
            self._start_worker(None)

    def resume(self) -> None:
        state = self._worker_state
        if self._sampler.attributes is not None:
            self._sampler.attributes.rewind()
        if self.state.pull_again is None or not self._pull_again(self.state.pull_again):
            self._worker_state = state
            # If the sampler had not begun the epoch, `ended=True` restores it without calling `iter(sampler)`. That
            # call is made when the first indices are needed.
            self._start_worker(state if state.started else state._replace(ended=True), self._check)
        self.keep_signals(len(self._indices))

    def keep_signals(self, batches: int) -> None:
        # A state of an earlier format has no signals, but a replay of the sampler has just queued them again.
        signals = self.state.signals or self._sampler.adapters.read_signals()
        if signals is not None:
            if len(signals) < batches:
                raise StateError(_NO_SIGNALS)
            self._sampler.adapters.write_signals(signals[len(signals) - batches :])

    def check_first_batch(self, is_left: bool = False) -> None:
        first = self._check_batches and self._check_batches.first
        # To verify a resume, have the sampler yield the epoch's first batch again, and compare it with the saved
        # checksum. Do so only if the sampler has ended or the epoch was left early (`is_left`). A sampler that will
        # continue its epoch is checked by `resume` instead.
        if first is not None and (is_left or self._worker_state.ended) and not self._follows_training():
            first = first._replace(before=first.before or rewound(self._worker_state))
            check = Check(CheckBatches(first), FinishedEpoch())
            self._warn_or_raise(self._worker.handle(Start(0, self._epoch, None, check)))
            self.keep_signals(0)

    def _follows_training(self) -> bool:
        """Whether the sampler refers to a model, or to a dataset with state, so that its order may depend on training.

        Such a sampler's first batch cannot be made again as a check. The checkpoint does not have the model or the
        dataset as they were at that batch, and iterating the sampler could change them.
        """
        sampler = self._sampler
        if sampler.search.met_outside and self._dataset.has_state():
            return True
        found = Walk({"sampler": sampler.target}, outside=sampler.outside).found
        return any(issubclass(type(each.value), torch.nn.Module) for each in found)

    def pull(self, worker: int) -> Task | None:
        size = self.batching.size
        while len(self._indices) < size and not self._worker_state.ended:
            self._step()
        is_dropped = self.batching.drop_last and len(self._indices) < size
        task = self._take_task(worker) if self._indices and not is_dropped else None
        if self._has_signals and task is not None:
            self.state = self.state._replace(signals=self._sampler.adapters.read_signals() or ())
        self._publish()
        return task

    def skip(self, batches: int) -> tuple[int, int]:
        skipped = samples = 0
        while skipped < batches and (task := self.pull(0)):
            skipped += 1
            samples += len(task.positions)
        return skipped, samples

    def batches_before(self, task: Task) -> Iterator[Task]:
        return iter(self._earlier)

    def may_run_ahead(self) -> bool:
        """Whether indices may be taken earlier than torch would take them.

        That is safe only if the sampler has no state and can reach no random generator that is in use. A sampler with
        state would be left further on after a `break`, and one that draws would do so in another order relative to
        the dataset's draws.
        """
        return (
            not (self._rng.may_have_drawn or self._worker_state.user_state or self._sampler.has_state())
            and self._sampler.private.is_empty
        )

    def refreshed(self) -> SamplerState:
        if self._is_in_step:
            return self.state
        worker = self._worker_state
        if not (worker.started or worker.ended):  # `iter(sampler)` has not been called yet.
            return self.state._replace(
                worker=worker._replace(user_state=self._sampler.try_capture() or worker.user_state)
            )
        return self.state._replace(worker=self._worker.refreshed(worker))

    def _pull_again(self, again: PullAgain) -> bool:
        """Have the sampler yield again the prefetched indices that the checkpoint could not hold.

        Return whether that has also brought the sampler to its saved state, so that it needs no further restoring.
        """
        saved = self.state
        self._worker_state = again.worker
        self._pulled = again.pulled
        self._positions = []
        self._start_worker(again.worker)
        self._worker.rehearse(again.draws, self._step)
        by_position = dict(zip(self._positions, self._indices, strict=True))
        if again.fingerprint is None:  # The positions are another rank's, whose batches may have had other sizes.
            delivered = max(0, len(self._positions) - len(saved.undelivered))
            self._positions, undelivered = self._positions[:delivered], self._positions[delivered:]
            self._note_earlier_batches()
            self._positions = undelivered
        else:
            self._positions = [position for position in saved.undelivered if position in by_position]
            self._pulled = saved.pulled
        self._indices = [by_position[position] for position in self._positions]
        if again.fingerprint not in (None, fingerprint(self._indices)):
            self._warn(_OTHER_INDICES)
        self.state = saved._replace(pull_again=None)
        self._publish()
        return saved.worker is not None and _is_as_saved(saved.worker, self.refreshed().worker)

    def _note_earlier_batches(self) -> None:
        """Keep the last batches of `_positions`, whose indices are the first in `_indices`, for `batches_before`."""
        size = self.batching.size
        start = max(0, len(self._positions) - size * MAX_FAILURES_IN_A_ROW)
        self._indices, self._positions = self._indices[start : len(self._positions)], self._positions[start:]
        while self._positions:
            self._earlier.appendleft(self._take_task(0))

    def _take_task(self, worker: int) -> Task:
        """Remove one batch's indices from `_indices`, and return the task that asks `worker` to load that batch."""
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
        origin = self._origin
        while self._origin and self._origin.next and self._origin.next.pulled <= self._first_position():
            self._origin = self._origin.next
        return self.batching.task(worker, indices, places, positions, origin)

    def _first_position(self) -> int:
        return self._positions[0] if self._positions else self._pulled

    def _publish(self) -> None:
        """Copy the reader's progress into `state`, in one assignment, so that a save never sees it half updated."""
        self._is_in_step = False
        self.state = self.state._replace(
            pulled=self._pulled,
            undelivered=tuple(self._positions),
            undelivered_indices=self._indices[:] or None,
            worker=self._worker_state,
            check_batches=self._check_batches,
            origin=self._origin if self._indices else None,
        )

    def _start_worker(self, state: WorkerState | None, check: Check | None = None) -> None:
        reply = self._handle(Start(0, self._epoch, state, check))
        self._warn_or_raise(reply)
        if reply.update:
            self._worker_state = after_start(self._worker_state, reply.update)
        self._publish()

    def _step(self) -> None:
        """Have the sampler yield up to one batch's worth of indices, and add them to `_indices`."""
        if not self._worker_state.started:
            self._start_worker(None)
        if self._records_pulls:
            self._record_pull()
        # If the sampler raises, `_is_in_step` stays set. `refreshed` then returns the state from before this call, so a
        # resume asks for these indices again.
        self._is_in_step = True
        reply = self._handle(_STEP)
        assert reply.update is not None
        before = self._worker_state
        if reply.evidence is not None and not reply.failure:
            self._note_check_batch(before, *reply.evidence[:2])
        self._worker_state = after_step(before, reply.update)
        if self._worker_state.ended:
            self._note_end(before)
        elif self._sampler.attributes is not None and not self._worker_state.mid_epoch:
            self._worker_state = self._with_attributes(self._worker_state, self._sampler.attributes)
        self._warn_or_raise(reply)
        indices = reply.batch or []
        self._indices += indices
        if self._records_pulls and self._last_pull is self._origin and indices and values.is_standard(indices):
            # The indices are plain data that a checkpoint can hold, so they need never be yielded again. Stop recording
            # the random generators before each step, which is slow.
            self._records_pulls = False
            self._origin = self._last_pull = None
        if self.batching.yields_batches and indices:
            self._positions.append(self._pulled)
            self._pulled += max(1, len(indices[0]))
        else:
            self._positions += range(self._pulled, self._pulled + len(indices))
            self._pulled += len(indices)

    def _note_check_batch(self, before: WorkerState, checksum: int, draws: States) -> None:
        """Keep checksums of the sampler's first and latest batch of indices, for a resume to verify itself against."""
        check_batch = CheckBatch(before, before.steps + 1, None, draws, checksum)
        first = (self._check_batches and self._check_batches.first) if before.steps else check_batch
        self._check_batches = CheckBatches(first, check_batch)

    def _handle(self, request: Request) -> Reply:
        """Pass `request` to the sampler's worker, and note which attributes (like `self.calls`) the sampler changes."""
        attributes = self._sampler.attributes
        if attributes is None:
            return self._worker.handle(request)
        tracked = attributes.tracked
        with attributes.stepping():
            reply = self._worker.handle(request)
        if reply.failure:
            attributes.forget_failed_step(tracked)
        return reply

    def _with_attributes(self, start: WorkerState, attributes: ChangedAttributes) -> WorkerState:
        """Add to `start`, the sampler's state before `iter()`, the values that its changing attributes had then.

        An attribute is known to be state only once the sampler changes it, so `start` must be updated whenever
        `attributes.tracked` gains a name.
        """
        if attributes.tracked is self._saved_attributes:
            return start
        self._saved_attributes = attributes.tracked
        if not (at_iter := attributes.read_at_iter()):
            return start
        others = start.user_state.thaw() if start.user_state else {}
        return start._replace(user_state=freeze(others | {"attributes": at_iter}))

    def _note_end(self, last: WorkerState) -> None:
        """As the sampler ends, keep its state from the epoch's start, so that a resume can check the first batch.

        `last` is the sampler's state before the request that found its end. The starting state can be recovered from
        `last` only if `last` holds a snapshot from before `iter(sampler)`, and not one from mid-epoch.
        """
        attributes = self._sampler.attributes
        first = self._check_batches and self._check_batches.first
        with contextlib.nullcontext() if attributes is None else attributes.ending():
            if first is not None and not last.mid_epoch:
                start = rewound(last if attributes is None else self._with_attributes(last, attributes))
                self._check_batches = CheckBatches(first._replace(before=start))

    def _record_pull(self) -> None:
        """Record the sampler's state and the random generators, so that a resume can get the next indices again."""
        pull = _PullRecord(self._worker_state, self._pulled, self._rng.run(lambda _: self._worker.read_shared(), None))
        if self._last_pull is not None:
            self._last_pull.next = pull
        self._last_pull = pull
        if not self._indices:
            self._origin = pull

    def _warn_or_raise(self, reply: Reply) -> None:
        for warning in reply.warnings:
            self._warn(warning)
        if reply.failure:
            raise reply.failure.take()


class _PullRecord:
    """The sampler's state just before it yielded one batch of indices, from which it can yield that batch again.

    Each record links only to the next one, so a record is freed once its batch and all earlier ones are delivered.
    """

    __slots__ = ("draws", "next", "pulled", "worker")

    def __init__(self, worker: WorkerState, pulled: int, draws: States) -> None:
        self.worker = worker
        self.pulled = pulled
        self.draws = draws
        self.next: _PullRecord | None = None


def without_users_indices(state: SamplerState) -> SamplerState:
    """Return `state` without any prefetched indices that are objects of the user's classes, which `torch.load` refuses.

    A `PullAgain` takes their place: the sampler's earlier state, from which a resume has it yield them again.
    """
    first: _PullRecord | None = state.origin
    if first is None or values.is_standard(state.undelivered_indices):
        return state._replace(origin=None) if first else state
    draws = []
    pull: _PullRecord | None = first
    while pull is not None and pull.pulled < state.pulled:
        draws.append(pull.draws)
        pull = pull.next
    again = PullAgain(trim(first.worker), first.pulled, tuple(draws), fingerprint(state.undelivered_indices))
    return state._replace(undelivered_indices=None, pull_again=again, origin=None)


class _StatelessWrapper:
    """Gives a sampler without `state_dict()` the `state_dict` and `load_state_dict` of a sampler that it wraps.

    That state is usable only between epochs. In mid-epoch the outer sampler may hold indices that it has taken from the
    inner one and not yet yielded.
    """

    def __init__(self, outer: Iterable[Any], inner: Any) -> None:
        self._outer = outer
        self.state_dict = inner.state_dict
        self.load_state_dict = inner.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return iter(self._outer)


def sampler_to_run(settings: Settings, sampler: Any) -> Any:
    """Return `sampler`, wrapped so that it has a state if only a sampler inside it has `state_dict()`."""
    if is_stateful(sampler):
        return sampler
    inner = [link for link in settings.samplers.values() if is_stateful(link)]
    return _StatelessWrapper(sampler, inner[-1]) if inner else sampler


def _is_as_saved(saved: WorkerState, now: WorkerState | None) -> bool:
    """Whether the sampler's state `now`, after it has yielded the prefetched indices again, equals the `saved` one.

    The two can differ if the training script changed the sampler after its last indices were taken and before the save.
    """
    if now is None or saved.ended or not saved.mid_epoch or saved.user_state is None:
        return saved.present is None
    return saved.user_state.matches(now.user_state)


def _copy_batches(batches: list[Any]) -> list[Any]:
    """Copy each batch, since a batch sampler may refill one list or yield iterators."""
    return [list(batch) if isinstance(batch, Iterator) else copy.copy(batch) for batch in batches]
