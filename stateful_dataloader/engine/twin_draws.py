"""Notices workers that make the same augmentations, because each has a copy of one generator."""

from __future__ import annotations

from collections.abc import Callable

from ..checkpoint.generators import States, is_private
from ..errors import Advice

_TWINS = (
    "All workers draw the same random numbers: each has a copy of the generator {path}, as under torch's loader. "
    "Pass seed= to the loader, which seeds it for each sample, or seed it in worker_init_fn."
)


class TwinDraws:
    """It is shown each worker's generators before and after its first snapshot of an epoch."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._seen: set[tuple[str, bytes]] = set()

    def note(self, before: States, after: States, made_anew: bool) -> None:
        """If the step has `made_anew` or seeded any, only where they have come to says whether they are copies."""
        moved = [name for name in after if is_private(name) and after[name] != before.get(name)]
        marks = {(name, after[name] if made_anew else before.get(name, after[name])) for name in moved}
        if twins := marks & self._seen:
            name, _ = min(twins)
            self._warn(Advice(_TWINS.format(path=name.partition(":")[0])))
        self._seen |= marks
