"""Check batches: delivered batches that are recorded, so that a resume can make them again and compare.

A resume is exact only if the state holds everything that the batches depend on. A counter in a `collate_fn`, a buffer
that `state_dict()` forgets, or a changed file is not in the state, but shows when a batch is made a second time:

    batch 7 is delivered    the loader records its indices, its fingerprint, and the worker's state before it
    save, then load
    the first next()        the worker goes back to that state, makes batch 7 again, and compares the fingerprints

Which batches are recorded depends only on their number in the epoch, so two runs at the same batch have equal states.
`engine/worker/self_check.py` does the checking.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from . import values
from .equality import is_equal
from .frozen import Frozen, freeze
from .generators import States
from .worker_state import WorkerState, trim

# Recording a batch of small samples can cost as much as making it. So for a map-style dataset, only some batches are
# recorded for a resume to make again: each worker's first 16 in an epoch, then one in 64, and from 1,024 on one in 256.
_EVERY_BATCH_UNTIL = 16
_EVERY_64TH_UNTIL = 1024


class CheckBatch(NamedTuple):
    """A delivered batch that a resume makes again from the state `before`, to check that it comes out the same."""

    # The worker's state before the batch. None if a resume will not start from it, for example because it replays the
    # batch anyway.
    before: WorkerState | None
    step: int  # the batch's number among those that its worker made in the epoch, counted from 1
    task: Any  # `[indices, their offsets in the epoch's order over all ranks]`, or None for an iterable dataset
    draws: States  # the main process's generators that making the batch drew from, in their states before it
    fingerprint: int


class CheckBatches(NamedTuple):
    """The first and the latest of one worker's batches in an epoch that were recorded for a resume to make again."""

    first: CheckBatch | None = None
    last: CheckBatch | None = None


def next_check_batch(batch: int, workers: int) -> int:
    """Return the number of the next batch to record, which is `batch` or later, for a map-style dataset.

    A resume makes a recorded batch again, as a check. A stream needs no such schedule: all its batches are recorded.
    """
    turn = batch // workers
    gap = 1 if turn < _EVERY_BATCH_UNTIL else 64 if turn < _EVERY_64TH_UNTIL else 256
    return (turn + -turn % gap) * workers if turn % gap else batch


def for_next_epoch(check_batches: tuple[CheckBatches, ...], workers_carry_over: bool) -> CheckBatches:
    """Choose the one recorded batch of a finished epoch that a resume will make again, to check that it is exact.

    The result's `first` is that batch, always one of worker 0's. Its `last` holds only the `step` of worker 0's latest
    recorded batch.

    The latest batch is chosen if the dataset is map-style and its worker outlives the epoch. Otherwise the epoch's
    first is: a new worker lacks whatever the old one had accumulated, and reaching a stream's end may take a long
    replay.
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
    """Return the workers' records of batches to make again at a resume, without what that resume will not use."""
    if is_finished:
        checked, last = for_next_epoch(check_batches, workers_carry_over)
        checked = _trimmed(checked)
        return () if checked is None else (CheckBatches(checked, last),)
    saved = [to_save_in_mid_epoch(each, worker) for each, worker in zip(check_batches, workers, strict=False)]
    # Return the very same tuple if nothing changed, so that `schema.AsText` can reuse its JSON from the last save.
    return check_batches if all(map(operator.is_, saved, check_batches)) else tuple(saved)


def to_save_in_mid_epoch(check_batches: CheckBatches, worker: WorkerState) -> CheckBatches:
    """Return what to save, in mid-epoch, of one worker's records of batches to make again at a resume.

    For a stream, the worker's state from before the latest recorded batch (`last.before`) is saved only if a resume
    will use it. It will not if it replays the batches since the last snapshot, since that is a check in itself. Nor
    will it if the stream has ended, or if the worker has made another batch since `last`.
    """
    first, last = map(_trimmed, check_batches)
    if last is not None and last.task is None and (worker.needs_replay or worker.ended or last.step != worker.steps):
        last = last._replace(before=None, draws={})
    return check_batches if first is check_batches.first and last is check_batches.last else CheckBatches(first, last)


def to_save_for_sampler(check_batches: CheckBatches, worker: WorkerState) -> CheckBatches:
    """Return what to save of a sampler's recorded batches of indices, which a resume draws again as a check.

    Only the epoch's first batch is kept, unless the sampler has a snapshot from inside the epoch (`mid_epoch`).
    """
    if worker.mid_epoch:
        return to_save_in_mid_epoch(check_batches, worker)
    first = _trimmed(check_batches.first)
    # A sampler that has not ended is replayed from the epoch's start. `worker` holds that starting state already, so
    # `first` need not repeat it in `before`.
    return CheckBatches(first if worker.ended else first and first._replace(before=None))


def _trimmed(check_batch: CheckBatch | None) -> CheckBatch | None:
    """Return `check_batch` ready for saving, or None if its indices are the user's own objects.

    Such objects would make plain `torch.load` refuse the checkpoint.
    """
    if check_batch is None or not (check_batch.task is None or values.is_standard(check_batch.task[0])):
        return None
    before = check_batch.before and trim(check_batch.before)
    return check_batch if before is check_batch.before else check_batch._replace(before=before)


def with_outside_changes(check_batch: CheckBatch, remade: Frozen | None, saved: Frozen | None) -> CheckBatch | None:
    """Return `check_batch` with the trainer's changes to the dataset put into `before`, or None if there are none.

    `check_batch` is a delivered batch that a resume makes again, from an earlier `state_dict()` of the dataset.
    With `num_workers=0`, the trainer may have changed the dataset between that state and the batch, as by raising a
    curriculum's level. Such a value is unchanged in `remade`, the state after making the batch again, but differs in
    `saved`, the state in the checkpoint.
    """
    before = check_batch.before
    if before is None or before.user_state is None or remade is None or saved is None:
        return None
    changed = freeze(_with_changes(before.user_state.thaw(), remade.thaw(), saved.thaw()))
    if changed.matches(before.user_state):
        return None
    return check_batch._replace(before=before._replace(user_state=changed))


def _with_changes(before: Any, remade: Any, saved: Any) -> Any:
    """Return `before`, the dataset's state before a batch, with the training script's changes put in.

    `remade` is the state after making that batch again, and `saved` is the checkpoint's. An entry that the batch leaves
    alone, such as a curriculum's level, can differ in `saved` only if the script set it, so it is taken from there. One
    that the batch changes, such as a position, stays as in `before`.
    """
    if not all(type(each) is dict for each in (before, remade, saved)):
        return saved if is_equal(before, remade) else before
    common = before.keys() & remade.keys() & saved.keys()
    return {key: _with_changes(old, remade[key], saved[key]) if key in common else old for key, old in before.items()}
