"""Shows that overlapped reads have drawn no random number, and undoes their draws if they have."""

from __future__ import annotations

from .context import WorkerContext
from .user_state import UserState


class Stillness:
    """Every generator that the worker can reach, as it stood at a moment when no read was in flight."""

    def __init__(self, user: UserState, context: WorkerContext) -> None:
        self._user = user
        self._context = context
        self._shared = context.shared_generators()
        self._states = self._shared.read()
        self._private = user.private.read()
        self._findings = user.search.findings

    def is_kept(self) -> bool:
        return self._shared.read() == self._states and not self._has_made_any() and self._private_is_kept()

    def restore(self) -> None:
        """No read may be in flight. A generator that they have made has no earlier state, and is seeded instead."""
        private = self._user.private
        private.seed(private.read().keys() - self._private.keys(), self._context.seed)
        private.write(self._private)
        self._shared.write(self._states)

    def _has_made_any(self) -> bool:
        """Generators, or parts with a state."""
        search = self._user.search
        search.poll()
        now = search.findings
        return now.generators is not self._findings.generators or now.parts is not self._findings.parts

    def _private_is_kept(self) -> bool:
        return self._user.private.read() == self._private
