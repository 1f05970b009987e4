"""The errors, the warning and the logger that the package speaks through."""

import logging
import warnings

logger = logging.getLogger("stateful_dataloader")


class StateError(ValueError):
    """A state cannot be taken, or cannot be resumed exactly."""


class ResumeWarning(UserWarning):
    """Training goes on, but a resume may not be exact."""


class WarnOnce:
    """Gives one `ResumeWarning` for each kind of trouble, however many workers and batches meet it.

    A message's kind is its text up to the first colon.
    """

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def __call__(self, message: str) -> None:
        kind = message.partition(":")[0]
        if kind not in self._kinds:
            self._kinds.add(kind)
            warnings.warn(message, ResumeWarning, stacklevel=2)

    def forget(self) -> None:
        self._kinds.clear()
