"""Decides how many workers `max_workers` runs. It is told what has happened, and does nothing itself."""

from __future__ import annotations

import math
from dataclasses import dataclass

_WINDOW = 0.25  # seconds, at least, behind each decision
_NOTICEABLE_WAIT = 0.05  # of the trainer's time
_BUSY = 0.6  # of the workers' time. Below it, more of them would be idle too.
_MOSTLY_COMPUTING = 0.6  # of a batch's time. The rest may be no more than the noise of a shared machine.
_MAX_GROWTH = 4  # times, in one step
_SPARE = 1.3  # times the workers that would just keep up
_SURPLUS = 0.75  # of the pool. It shrinks only if this many would do,
_SURPLUS_SECONDS = 2.0  # and has been so for this long.
_FIRST_PAUSE = 10.0  # seconds, before growth that did not help is tried again
_LONGEST_PAUSE = 600.0


@dataclass(slots=True)
class Usage:
    """What some batches have taken, in seconds."""

    batches: int = 0
    elapsed: float = 0.0  # for the trainer
    waited: float = 0.0  # of that
    busy: float = 0.0  # for the workers
    computing: float = 0.0  # of that
    waiting: float = 0.0  # likewise. What is left over went on waiting for a core.

    @property
    def batch_seconds(self) -> float:
        return self.busy / self.batches


class Sizer:
    """`size` outlasts an epoch, so that the next need not find it again."""

    def __init__(self) -> None:
        self.size = 0
        self._bounds = (0, 0)
        self._ceiling = 0  # below the most, for a while after growth that did not help
        self._pause = _FIRST_PAUSE
        self._pause_left = 0.0
        self._before_growth: tuple[int, float] | None = None  # the size, and a batch's seconds
        self._surplus: list[tuple[int, float]] = []  # the size that would have done, and for how long

    def bound(self, least: int, most: int) -> None:
        if (least, most) != self._bounds:
            self._bounds = least, most
            self._ceiling = most
            self.size = least
            self._before_growth = None

    def is_enough(self, usage: Usage) -> bool:
        """To decide by."""
        return usage.elapsed >= _WINDOW and usage.batches >= self.size

    def decide(self, usage: Usage, cores: float, are_threads: bool = False) -> None:
        least, most = self._bounds
        self._pause_left -= usage.elapsed
        if self._pause_left <= 0:
            self._ceiling = most
        if self._undo_useless_growth(usage):
            return
        wanted = max(least, min(self._needed(usage), _fitting(usage, cores), self._ceiling))
        if are_threads and usage.computing > _BUSY * usage.elapsed:  # Their waiting may be for the GIL.
            wanted = min(wanted, max(self.size, int(cores)))
        if wanted > self.size:
            self._before_growth = self.size, usage.batch_seconds
            self.size = wanted
        if wanted <= _SURPLUS * self.size:
            self._shrink_if_lasting(wanted, usage.elapsed)
        else:
            self._surplus = []

    def hold_at(self, size: int) -> None:
        """No more can be had, or none would help."""
        self.size = self._ceiling = max(self._bounds[0], size)
        self._before_growth = None
        self._pause_left = self._pause
        self._pause = min(_LONGEST_PAUSE, 2 * self._pause)

    def _needed(self, usage: Usage) -> int:
        at_work = usage.busy / usage.elapsed
        if usage.waited < _NOTICEABLE_WAIT * usage.elapsed or at_work < _BUSY * self.size:
            return min(self.size, math.ceil(_SPARE * at_work))
        trainers_own = max(usage.elapsed - usage.waited, 1e-9)
        return min(_MAX_GROWTH * self.size, max(self.size, math.ceil(_SPARE * usage.busy / trainers_own)))

    def _undo_useless_growth(self, usage: Usage) -> bool:
        """Workers that queue for one disk, lock or server make each batch slower, and the whole no faster."""
        before = self._before_growth
        self._before_growth = None
        if before is None:
            return False
        size, batch_seconds = before
        worth = self.size * batch_seconds / usage.batch_seconds  # in workers that do not hinder each other
        if worth - size >= (self.size - size) / 2:
            return False
        self.hold_at(size if worth < 1.2 * size else min(self.size, math.ceil(_SPARE * worth)))
        return True

    def _shrink_if_lasting(self, wanted: int, seconds: float) -> None:
        """One long pause of the trainer's, as for validation, is not enough."""
        self._surplus.append((wanted, min(seconds, _SURPLUS_SECONDS / 2)))
        if sum(seconds for _, seconds in self._surplus) >= _SURPLUS_SECONDS:
            self.size = max(size for size, _ in self._surplus)
            self._surplus = []


def _fitting(usage: Usage, cores: float) -> int:
    """The workers that would use all the cores."""
    share = usage.computing / max(usage.computing + usage.waiting, 1e-9)
    return int(cores if share >= _MOSTLY_COMPUTING else _SPARE * cores / max(share, 1e-6))
