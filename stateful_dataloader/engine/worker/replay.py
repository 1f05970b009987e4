"""The one replay. Workers, users' samplers, a stream's open shard and a pipeline's source all find their place by it.

Each restores its last snapshot, or begins again if it has none, and hands the steps since then to `replay`:

    items = iter(source)
    found = replay(lambda step: next(items, END), saved["steps"], "items of the source")
    if problem := found.problem(saved["checksum"]):
        raise StateError(problem)

The first run has folded the same steps into its checksum as they were made, so the two agree if the data does.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from ...checkpoint.fingerprint import describe_unread, fingerprint
from ...errors import logger
from ..messages import END
from ..pools.heartbeat import report_progress

_LOG_EVERY = 10.0  # seconds

Fold = Callable[[Any, int, set[str]], int]  # a step's outcome into a checksum, as `fingerprint` does


def replay(make: Callable[[int], Any], steps: int, what: str, fold: Fold = fingerprint) -> Replayed:
    """`make` is given each step's number from 0. `what` names the steps, as in "batches of the dataset"."""
    checksum = 0
    unread: set[str] = set()
    logged_at = monotonic()
    for step in range(steps):
        outcome = make(step)
        if outcome is END:
            return Replayed(what, steps, step, checksum, unread)
        checksum = fold(outcome, checksum, unread)
        report_progress()
        if monotonic() - logged_at > _LOG_EVERY:
            logged_at = monotonic()
            logger.warning("Replaying to resume: %d of %d %s", step + 1, steps, what)
    return Replayed(what, steps, steps, checksum, unread)


class Replayed(NamedTuple):
    """What a replay has found."""

    what: str
    wanted: int  # steps
    made: int
    checksum: int
    unread: set[str]  # kinds of object that the checksum does not cover

    def problem(self, saved: int | None) -> str | None:
        """None if it is as the first run. Without a `saved` checksum, only the count is compared."""
        if self.made < self.wanted:
            return f"replaying {self.wanted} {self.what}, it ended after {self.made}"
        if saved not in (None, self.checksum):
            return (
                f"replaying {self.wanted} {self.what} gave other data than the first time "
                f"(fingerprint {self.checksum}, saved {saved})"
            )
        return None

    def gap(self) -> str | None:
        """A warning, if the comparison has left something out."""
        if not self.unread:
            return None
        return (
            f"This resume is not fully checked: {describe_unread(self.unread)} in the {self.what} that were replayed. "
            "If it has no pickle, give it one with __reduce__ or __getstate__."
        )
