"""Guesses why a resumed run differs, for the last line of a `ResumeMismatch`.

The guess compares samples. If the unbroken run went on with samples 4, 5, 6 and the resumed run with 3, 4, 5, the saved
position lags by one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from .batches import Batch

_LEFT_OUT = "state_dict() leaves out something that changes while iterating, or load_state_dict() does not use it."
_LOCAL_GENERATOR = "If a generator is a local variable of __iter__, make it an attribute, so that the loader saves it."
_UNREPEATABLE = (
    "Two unbroken runs differ too: something depends on the clock, an unseeded generator or a file listing, or "
    "state_dict() has a side effect. Seed it, or put it in the state."
)


class Divergence(NamedTuple):
    """The first epoch in which a resumed run differs from the unbroken run."""

    before: list[Batch]  # the epoch's batches from before the state was saved
    expected: list[Batch]  # the rest of the epoch in the unbroken run
    found: list[Batch]  # the rest of the epoch in the resumed run
    is_later_epoch: bool  # The state was saved in an earlier epoch, which resumed correctly.
    reached_end: bool  # The unbroken run read this epoch to its end, and was not stopped by `max_batches`.


def likely_cause(divergence: Divergence | None, repeatable: bool) -> str:
    """Return a sentence or two on what the state probably lacks, and how to mend that.

    Args:
        divergence: How the runs differ, or None if the resumed run raised an error.
        repeatable: Whether two unbroken runs gave the same batches.
    """
    if divergence is not None and (cause := _wrong_position(divergence)):
        return cause
    content = divergence and _wrong_content(divergence)
    return f"{content or _LEFT_OUT} {_LOCAL_GENERATOR if repeatable else _UNREPEATABLE}"


def _samples(batches: Iterable[Batch]) -> list[tuple[int, ...]]:
    return [sample for batch in batches for sample in batch.samples]


def _wrong_position(divergence: Divergence) -> str | None:
    """Explain a resumed epoch that is empty, starts again, starts too early or too late, or loses samples."""
    before = _samples(divergence.before)
    expected = _samples(divergence.expected)
    found = _samples(divergence.found)
    epoch = before + expected
    if not found:
        return "The epoch was empty: the position is left at the end, and not reset when an epoch is exhausted."
    if before and _begins_alike(found, epoch):
        return "The epoch started again: the position is not in the state, or __iter__ resets it after a load."
    for start, sample in enumerate(epoch):
        if sample != found[0] or start == len(before):
            continue
        ends_alike = len(found) == len(epoch) - start or not divergence.reached_end
        if ends_alike and _begins_alike(found, epoch[start:]):
            return _shifted(start - len(before))
    if not Counter(found) - Counter(expected) and len(found) < len(expected):
        return f"{len(expected) - len(found)} samples were lost: the state leaves out a buffer of samples read ahead."
    return None


def _wrong_content(divergence: Divergence) -> str | None:
    """Explain a difference in only some fields, only in the samples' order, or only in an epoch after the saved one."""
    epoch = set(_samples(divergence.before + divergence.expected))
    found = set(_samples(divergence.found))
    pairs = list(zip(divergence.expected, divergence.found, strict=False))
    varying = {path for ours, theirs in pairs for path in ours.differing_fields(theirs)}
    if pairs and varying and varying < pairs[0][0].fields.keys():
        return (
            f"The samples are the right ones, but {', '.join(sorted(varying))} differs: "
            "the state leaves out a generator or a counter that it depends on."
        )
    if found <= epoch or (not divergence.reached_end and found & epoch):
        return (
            "The samples come in another order: the state leaves out the shuffle order. "
            "Save it, or the seed and the epoch count that it is drawn from."
        )
    if divergence.is_later_epoch:
        return "Only a later epoch differs: the state leaves out something that changes from one epoch to the next."
    return None


def _begins_alike(found: list[Any], other: list[Any]) -> bool:
    return all(ours == theirs for ours, theirs in zip(found, other, strict=False))


def _shifted(samples: int) -> str:
    if samples < 0:
        return (
            f"{-samples} sample(s) came again, so the saved position lags: advance it before the yield, "
            "and go on counting from a loaded position."
        )
    return f"{samples} sample(s) were skipped, so the saved position is ahead: the state leaves out what is read ahead."
