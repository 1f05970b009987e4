"""Makes the batches or items since the last saved state again, and checks that they are the same as the first time.

Workers, users' samplers, a stream's open shard and a pipeline's source all find their position this way. Each restores
its last saved state, or starts from the beginning if it has none, and then calls `replay`:

    items = iter(source)
    found = replay(lambda step: next(items, END), saved["steps"], "items of the source")
    if problem := found.problem(saved["checksum"]):
        raise StateError(problem)

The original run computed `saved["checksum"]` over the same items, so the two checksums agree if the data does.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from ...checkpoint.fingerprint import describe_unread, fingerprint
from ...errors import logger
from ..messages import END
from ..pools.heartbeat import report_progress

_LOG_EVERY = 10.0  # seconds between two lines of progress in the log

# Adds one replayed batch or item to a checksum, as `fingerprint` does. It takes the item, the checksum so far, and a
# set in which to note the kinds of object that it cannot read.
Fold = Callable[[Any, int, set[str]], int]


def replay(make: Callable[[int], Any], steps: int, what: str, fold: Fold = fingerprint) -> Replayed:
    """Call `make(0)`, `make(1)` and so on for `steps` steps, or until it returns `END`, and checksum the outcomes.

    `what` names the steps in messages, as in "batches of the dataset".
    """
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
    """The result of `replay`, which makes batches or items again to reach a saved position. Each is one *step*."""

    what: str
    wanted: int  # the steps that were asked for
    made: int  # the steps that were made, which are fewer if the data ran out
    checksum: int
    unread: set[str]  # the kinds of object in the data that the checksum could not cover

    def problem(self, saved: int | None) -> str | None:
        """Return how the replay differs from the first run, or None. `saved` is that run's checksum, if known."""
        if self.made < self.wanted:
            return f"replaying {self.wanted} {self.what}, it ended after {self.made}"
        if saved not in (None, self.checksum):
            return (
                f"replaying {self.wanted} {self.what} gave other data than the first time "
                f"(fingerprint {self.checksum}, saved {saved})"
            )
        return None

    def gap(self) -> str | None:
        """Return a warning if the checksum could not cover some of the data, or None."""
        if not self.unread:
            return None
        return (
            f"This resume is not fully checked: {describe_unread(self.unread)} in the {self.what} that were replayed. "
            "Give such an object a pickle, with __reduce__ or __getstate__. Leave moving batches to a GPU to device=."
        )
