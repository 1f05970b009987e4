"""Which streams' own states are right on which releases of Hugging Face's `datasets`, as the tests have found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..introspection.probing import release_of

OLDEST = "2.21.0"
NEWEST = "5.2.0"

Steps = Sequence[Any]


class Fault(NamedTuple):
    """It is in every release from `first` to `last`, for the streams whose steps it `applies` to."""

    first: str
    last: str
    applies: Callable[[Steps], bool]
    what: str


def _reads_tables(steps: Steps) -> bool:
    """As streams of Parquet, JSON, CSV and Arrow files do."""
    return any(type(step).__name__.endswith("ArrowExamplesIterable") for step in steps)


def _maps_tables(steps: Steps) -> bool:
    return _reads_tables(steps) and any(map(_is_map_or_filter, steps))


def _regroups_tables(steps: Steps) -> bool:
    regroups = (_is_filter(step) or (_is_map_or_filter(step) and step.batched) for step in steps)
    return _reads_tables(steps) and any(regroups)


def _is_map_or_filter(step: Any) -> bool:
    return type(step).__name__ == "MappedExamplesIterable" or _is_filter(step)


def _is_filter(step: Any) -> bool:
    return type(step).__name__ == "FilteredExamplesIterable"


_FAULTS = (
    Fault("3.4.0", "3.5.1", _reads_tables, "a stream of tables loses rows at a resume"),
    Fault("5.0.0", "5.0.0", lambda steps: True, "a stream's state stops moving once it has been loaded"),
    Fault("3.3.0", "4.8.4", _maps_tables, "a stream of tables under .map() or .filter() loses rows at a resume"),
    Fault("4.8.5", "5.0.1", _regroups_tables, "a stream of tables can lose rows under .filter() or a batched .map()"),
)


def why_distrusted(version: str, steps: Steps) -> str | None:
    """A patch release has broken this before, so each one in the range is tested, and no other is trusted."""
    release = release_of(version)
    if not release_of(OLDEST) <= release <= release_of(NEWEST):
        return f"it was tested on datasets {OLDEST} to {NEWEST}, and this is {version}"
    for fault in _FAULTS:
        if release_of(fault.first) <= release <= release_of(fault.last) and fault.applies(steps):
            return f"in datasets {version}, {fault.what}"
    return None
