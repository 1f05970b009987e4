"""How a worker tells the user that something is wrong: by a warning in its next reply, or by `StateError`."""

from __future__ import annotations

from ...errors import StateError
from ..user_state.state import UserState
from .config import WorkerConfig
from .context import WorkerContext

_REMEDIES = (
    "Keep its data as it was, give it state_dict() and load_state_dict() that cover all that it depends on, "
    '{}or pass resume="best_effort" to go on regardless'
)
_SEED = "pass seed=, since outside the loader's own thread the data shares the program's generators, "


class WorkerWarnings:
    """Holds a worker's warnings until its next reply, since only the main process can show them to the user."""

    def __init__(self, config: WorkerConfig, user: UserState, context: WorkerContext) -> None:
        self._is_best_effort = config.resume == "best_effort"
        self._user = user
        self._main = context.main
        self._waiting: tuple[str, ...] = ()

    def add(self, warning: str) -> None:
        self._waiting += (warning,)

    def mismatch(self, what: str, remedies: str | None = None) -> None:
        """Raise `StateError` because the resume is not exact, or only warn under `resume="best_effort"`."""
        if not self._is_best_effort:
            remedies = remedies or self._user.adapters.replay_remedies() or _REMEDIES.format(self._seed_remedy())
            raise StateError(f"cannot resume exactly: {what}. {remedies}")
        self.add(f"This resume is not exact: {what}.")

    def _seed_remedy(self) -> str:
        """Return the words for the error message that say whether passing `seed=` would help."""
        data = self._main and self._main.data
        return _SEED if data and not data.program.may_swap else "(seed= would not help) "

    def take(self) -> tuple[str, ...]:
        warnings = self._waiting
        self._waiting = ()
        return warnings
