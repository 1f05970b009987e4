"""Batches that were delivered, recorded so that a resume can make them again and compare.

A state is exact only if it holds all that the batches depend on. A counter in a `collate_fn`, a buffer that
`state_dict()` forgets, or a file that has changed is in no state, but shows when a batch is made a second time:

    batch 7 is delivered      the witness: the worker's state before it, its indices and its fingerprint
    save, and load
    the first next()          the worker goes back to that state, makes batch 7 again, and compares the fingerprints

Which batches are witnesses depends only on their place in the epoch, so two runs at one place have equal states.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from . import values
from .equality import is_equal
from .frozen import Frozen, freeze
from .generators import States
from .worker_state import WorkerState, trim

EVERY_BATCH_UNTIL = 16  # of a map-style dataset's worker in one epoch
THEN_EVERY = 64  # A fingerprint takes a fifth as long as a batch of small samples.


class CheckBatch(NamedTuple):
    """Making `task` from the state `before` gives a batch with this fingerprint."""

    before: WorkerState | None  # None where a resume replays the batch anyway, or must not go back
    step: int  # of its worker in the epoch, counted from 1
    task: Any  # [indices, places], or None for a stream
    draws: States  # the generators in the main process that it drew from, as it found them
    fingerprint: int


class CheckBatches(NamedTuple):
    """Those of one worker, in one epoch."""

    first: CheckBatch | None = None
    last: CheckBatch | None = None


def next_check_batch(batch: int, workers: int) -> int:
    """The first batch from `batch` on that is a witness, for a map-style dataset. A stream's all are."""
    turn = batch // workers
    return batch if turn < EVERY_BATCH_UNTIL or not turn % THEN_EVERY else (turn + -turn % THEN_EVERY) * workers


def for_next_epoch(check_batches: tuple[CheckBatches, ...], workers_carry_over: bool) -> CheckBatches:
    """For when no batch of their epoch is left: the first worker's one to check, and its last, for its step alone.

    A new worker has none of what the old one had gathered, so only a first batch can be expected of it. Going back
    into a stream may take a long replay, so that is checked by its first batch too.
    """
    first, last = check_batches[0] if check_batches else CheckBatches()
    checked = last if workers_carry_over and last is not None and last.task is not None else first
    return CheckBatches(checked, last and CheckBatch(None, last.step, None, {}, 0))


def to_save(
    check_batches: tuple[CheckBatches, ...],
    workers: tuple[WorkerState, ...],
    workers_carry_over: bool,
    is_finished: bool,
) -> tuple[CheckBatches, ...]:
    """Only what a resume will use."""
    if is_finished:
        checked, last = for_next_epoch(check_batches, workers_carry_over)
        checked = _trimmed(checked)
        return () if checked is None else (CheckBatches(checked, last),)
    saved = [of_worker(each, worker) for each, worker in zip(check_batches, workers, strict=False)]
    # Given the very same tuple as last time, the codec need not encode it again.
    return check_batches if all(map(operator.is_, saved, check_batches)) else tuple(saved)


def with_outside_changes(check_batch: CheckBatch, remade: Frozen | None, saved: Frozen | None) -> CheckBatch | None:
    """Without workers, the trainer can change the dataset between a witness's snapshot and its batch.

    Such a change is an entry that making the batch again has left alone, but that differs in the saved snapshot.
    Returns the witness with those entries put in, or None if there are none.
    """
    before = check_batch.before
    if before is None or before.user_state is None or remade is None or saved is None:
        return None
    changed = freeze(_with_changes(before.user_state.thaw(), remade.thaw(), saved.thaw()))
    return (
        None if changed.matches(before.user_state) else check_batch._replace(before=before._replace(user_state=changed))
    )


def _with_changes(before: Any, remade: Any, saved: Any) -> Any:
    if not all(type(each) is dict for each in (before, remade, saved)):
        return saved if is_equal(before, remade) else before
    common = before.keys() & remade.keys() & saved.keys()
    return {key: _with_changes(old, remade[key], saved[key]) if key in common else old for key, old in before.items()}


def of_worker(check_batches: CheckBatches, worker: WorkerState) -> CheckBatches:
    """What is saved of one worker's, in mid-epoch."""
    first, last = map(_trimmed, check_batches)
    if last is not None and last.task is None and (worker.needs_replay or worker.ended or last.step != worker.steps):
        last = last._replace(before=None, draws={})
    return check_batches if first is check_batches.first and last is check_batches.last else CheckBatches(first, last)


def _trimmed(check_batch: CheckBatch | None) -> CheckBatch | None:
    """Indices that are the user's own objects would make plain `torch.load` refuse the checkpoint."""
    if check_batch is None or not (check_batch.task is None or values.is_standard(check_batch.task[0])):
        return None
    before = check_batch.before and trim(check_batch.before)
    return check_batch if before is check_batch.before else check_batch._replace(before=before)
