"""What a worker has to tell the user about resuming."""

from __future__ import annotations

from ...errors import StateError
from .config import WorkerConfig
from .user_state import UserState

_REMEDIES = (
    "Give it state_dict() and load_state_dict() that cover all its randomness, or pass seed= to the loader, "
    'or pass resume="best_effort" to go on regardless'
)


class Caveats:
    """Warnings wait here for the worker's next reply, since only the main process can give them."""

    def __init__(self, config: WorkerConfig, user: UserState) -> None:
        self._is_best_effort = config.resume == "best_effort"
        self._user = user
        self._waiting: tuple[str, ...] = ()

    def add(self, warning: str) -> None:
        self._waiting += (warning,)

    def mismatch(self, what: str, remedies: str | None = None) -> None:
        """The resume is not exact. That is an error, unless the user has chosen to go on."""
        if not self._is_best_effort:
            remedies = remedies or self._user.adapters.replay_remedies() or _REMEDIES
            raise StateError(f"cannot resume exactly: {what}. {remedies}")
        self.add(f"This resume is not exact: {what}.")

    def take(self) -> tuple[str, ...]:
        warnings = self._waiting
        self._waiting = ()
        return warnings
