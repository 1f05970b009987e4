"""Shows that overlapped reads have drawn no random number, and undoes their draws if they have."""

from __future__ import annotations

from .blanks import Blanks
from .context import WorkerContext
from .user_state import UserState


class Stillness:
    """Every generator that the worker can reach, as it stood at a moment when no read was in flight."""

    def __init__(self, user: UserState, context: WorkerContext) -> None:
        self._user = user
        self._shared = context.shared_generators()
        self._states = self._shared.read()
        self._private = user.private.read()
        self._blanks = Blanks(user)

    def is_kept(self) -> bool:
        return self._shared.read() == self._states and not self._has_made_any() and self._private_is_kept()

    def restore(self) -> None:
        """No read may be in flight."""
        if self._has_made_any():
            self._blanks.unmake(self._blanks.made())
        self._user.private.write(self._private)
        self._shared.write(self._states)

    def _has_made_any(self) -> bool:
        """Generators, or parts with a state."""
        search = self._user.search
        search.poll()
        now = search.findings
        before = self._blanks.findings
        return now.generators is not before.generators or now.parts is not before.parts

    def _private_is_kept(self) -> bool:
        return self._user.private.read() == self._private
