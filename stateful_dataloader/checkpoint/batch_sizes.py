"""The record of batch sizes that the training script has set through `loader.batch_sampler.batch_size`.

A loader that was built with `batch_size=2`, and whose batches have 8 samples from the sixth on, has the record
`(Resize(first=5, size=8),)`. `engine/control/resizing.py` writes it.
"""

from __future__ import annotations

from typing import NamedTuple


class Resize(NamedTuple):
    """From the batch numbered `first` on, counted from 0, batches have `size` samples."""

    first: int
    size: int


Resizes = tuple[Resize, ...]  # in order of `first`


def size_at(resizes: Resizes, batch: int, built: int) -> int:
    """Return the size of the batch with this number. `built` is the size before any change."""
    return next((size for first, size in reversed(resizes) if first <= batch), built)


def with_resize(resizes: Resizes, first: int, size: int) -> Resizes:
    """Return `resizes` with `size` for every batch from `first` on."""
    earlier = tuple(each for each in resizes if each.first < first)
    return earlier if earlier and earlier[-1].size == size else (*earlier, Resize(first, size))


def from_batch(resizes: Resizes, batch: int) -> Resizes:
    """Drop the changes that affect only the batches before `batch`."""
    past = sum(each.first <= batch for each in resizes)
    return resizes[max(0, past - 1) :]


def as_at_end(resizes: Resizes) -> Resizes:
    """Return a record that gives every batch the latest size, for when the batches are numbered anew."""
    return resizes and (Resize(0, resizes[-1].size),)
