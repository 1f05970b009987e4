"""How far an epoch has come."""

from __future__ import annotations

from typing import NamedTuple

from ..probing import length_of
from ..state.records import Ledger, Place, Plan
from .order import layout_of
from .restore import samples_left
from .run import Run
from .settings import Settings


class Progress(NamedTuple):
    """This rank's progress through `epoch`. A total is None where the data cannot say."""

    epoch: int
    batches: int
    samples: int
    total_batches: int | None
    total_samples: int | None


def progress_of(run: Run, settings: Settings) -> Progress:
    current = run.current
    ledger = Ledger(Plan(), Place()) if run.is_between_epochs else current.saved_ledger(live=False)
    batches, samples = ledger.batches, ledger.samples
    total_batches = total_samples = None
    if settings.is_stream:
        size, length = settings.batch_size or 1, length_of(settings.dataset)
        if length is not None:
            total_samples = length - length % size if settings.drop_last else length
            total_batches = -(-total_samples // size)
    else:
        layout, left = layout_of(settings), samples_left(settings, ledger)
        size = 0 if layout.yields_batches else layout.size
        if left is not None:  # counted from here, since the batch size or world size may have changed
            total_batches, total_samples = batches + -(-left // size), samples + left
        elif layout.yields_batches:
            total_batches = length_of(layout.sampler)
    batches = _at_most(batches + current.skip, total_batches) if current.skip else batches
    samples = _at_most(samples + current.skip * size, total_samples) if current.skip else samples
    return Progress(run.epoch, batches, samples, total_batches, total_samples)


def _at_most(count: int, total: int | None) -> int:
    return count if total is None else min(count, total)
