"""The weights of a `Mixture`: checked, looked up by total, and compared with those of a saved state."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

Weights = Mapping[str, float]
Stages = Sequence[tuple[float, Weights]] | Mapping[int, Weights]

_is_held = ContextVar("holds_saved_plans", default=False)


class Period(NamedTuple):
    """From the total `start` on. The shares add up to 1, are in the order of their names, and leave out those of 0."""

    start: int
    shares: dict[str, float]


Plan = tuple[Period, ...]


def plan_of(weights: Weights | Stages, names: Collection[str]) -> Plan:
    stages = _stages_in(weights)
    starts = [start for start, _ in stages]
    are_counts = all(isinstance(start, numbers.Real) and math.isfinite(start) for start in starts)
    if not (are_counts and starts[:1] == [0] and starts == sorted(set(starts))):
        raise ValueError(f"the stages must start at totals that rise from 0, got {starts}")
    named = {name for _, each in stages for name in each}
    if named != set(names):
        raise ValueError(
            f"the weights must name every source and nothing else, but they name {sorted(named, key=str)} and the "
            f"sources are {sorted(names)}. Give a source the weight 0 to pause it"
        )
    return tuple(Period(math.ceil(start), _shares_of(each)) for start, each in stages)


def describe_changes(saved: Plan, plan: Plan, saved_names: Sequence[str], names: Sequence[str]) -> list[str]:
    changes = [f"{name!r} is added" for name in names if name not in saved_names]
    changes += [f"{name!r} is dropped" for name in saved_names if name not in names]
    if [name for name in names if name in saved_names] != [name for name in saved_names if name in names]:
        changes.append("the sources are reordered, which has no effect")
    if saved != plan:
        changes.append(f"the weights were {_describe(saved, saved_names)} and are {_describe(plan, names)}")
    return changes


@contextlib.contextmanager
def holding_saved_plans() -> Iterator[None]:
    """A mixture that is restored meanwhile keeps its saved weights, since what it gave next is to be made again."""
    token = _is_held.set(True)
    try:
        yield
    finally:
        _is_held.reset(token)


def holds_saved_plans() -> bool:
    return _is_held.get()


def _stages_in(weights: Any) -> list[tuple[Any, Weights]]:
    if isinstance(weights, Mapping):
        is_staged = any(isinstance(each, Mapping) for each in weights.values())
        weights = list(weights.items()) if is_staged else [(0, weights)]
    is_pairs = isinstance(weights, Sequence) and all(isinstance(each, Sequence) and len(each) == 2 for each in weights)
    if not (is_pairs and all(isinstance(each, Mapping) for _, each in weights)):
        raise TypeError(
            f"weights must be a dict by source, or a list of stages such as [(0, {{...}}), (10**9, {{...}})], "
            f"got {weights!r}"
        )
    return [(start, each) for start, each in weights]


def _shares_of(weights: Weights) -> dict[str, float]:
    are_numbers = all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in weights.values())
    if not (are_numbers and any(weights.values())):
        raise ValueError(f"weights must be finite numbers from 0, and not all 0, got {dict(weights)}")
    total = math.fsum(weights.values())
    return {name: float(weights[name]) / total for name in sorted(weights) if weights[name]}


def _describe(plan: Plan, names: Sequence[str]) -> str:
    def of_period(period: Period) -> str:
        shares = ", ".join(f"{name} {100 * period.shares.get(name, 0):.4g}%" for name in names)
        return f"({shares}) from {period.start:,}" if period.start else f"({shares})"

    return " then ".join(map(of_period, plan))
