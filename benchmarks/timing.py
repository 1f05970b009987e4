"""Interleaved measurement, and the results as text."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from .workloads import touch

_MIN_BATCHES = 12


class Row(NamedTuple):
    name: str
    rates: dict[str, list[float]]  # of each contender, one for each round
    baseline: str = "torch"

    def ratios(self, contender: str) -> list[float]:
        return [rate / base for rate, base in zip(self.rates[contender], self.rates[self.baseline], strict=True)]


def interleave(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round measures every contender once, starting with a different one."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def steady_rate(batches: Iterator[Any], seconds: float, prefetched: int) -> float:
    """Batches a second, after those that were prefetched while the others ran."""
    for _ in range(prefetched):
        touch(next(batches))
    started, count = perf_counter(), 0
    while perf_counter() - started < seconds or count < max(_MIN_BATCHES, 2 * prefetched):
        touch(next(batches))
        count += 1
    return count / (perf_counter() - started)


def spread(values: Sequence[float]) -> str:
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
