"""Tells which of a stream's private generators have moved in this epoch, and are not in its own state."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

from ...checkpoint.generators import States, is_private, without_spawner
from ...checkpoint.worker_state import WorkerState
from .user_state import UserState

_PARTS = "its stateful parts"  # stands for them among the generators' names


def checksums_of(states: States, names: Iterable[str]) -> dict[str, int]:
    return {name: zlib.crc32(without_spawner(states.get(name, b""))) for name in names}


class Unsaved:
    """A snapshot of a stream that has any needs a `Proof`. Each generator is tested once."""

    def __init__(self, user: UserState) -> None:
        self._user = user
        self._at_iter: States = {}
        self._is_saved: dict[str, bool] = {}

    def begin(self, at_iter: States) -> None:
        self._at_iter = {name: state for name, state in at_iter.items() if is_private(name)}

    def resume(self, state: WorkerState) -> None:
        self.begin(state.generators_at_iter if state.mid_epoch else state.generators)

    def find(self, iterator: Any, drawn: set[str], finds_its_place: bool) -> dict[str, int]:
        """Their checksums. An iterator that `finds_its_place` sees to the generators itself.

        Of those that a sampler has borrowed from its dataset, only the ones that it has `drawn` from count.
        """
        user = self._user
        borrowed = {name: state for name, state in user.private.read_borrowed().items() if name in drawn}
        now = {} if finds_its_place else user.private.read_own() | borrowed
        moved = [name for name, state in now.items() if state != self._at_iter.get(name)]
        untested = [name for name in moved if name not in self._is_saved]
        if untested and not self._is_in_state(untested, iterator):
            self._is_saved |= dict.fromkeys(untested, False)
        for name in untested:
            if name not in self._is_saved:
                self._is_saved[name] = len(untested) == 1 or self._is_in_state([name], iterator)
        unsaved = [name for name in moved if not self._is_saved[name]]
        # An iterator that finds its place by reading up to it would move the parts a second time.
        return checksums_of(now, [*unsaved, _PARTS] if user.parts.has_any_inside() else unsaved)

    def _is_in_state(self, names: list[str], iterator: Any) -> bool:
        """Whether the state changes if any of them does."""
        user = self._user
        before = user.try_capture(iterator)
        with user.private.kept():
            user.private.seed(names, 0)
            return before != user.try_capture(iterator)
