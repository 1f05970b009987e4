"""The errors, the warning and the logger that the package speaks through."""

import contextlib
import logging
import warnings
from asyncio import CancelledError
from collections.abc import Iterator

from .redaction import redact_log_record

logger = logging.getLogger("stateful_dataloader")
logger.addFilter(redact_log_record)

# A client library may cancel a request of its own. That is one sample's error, though it is no `Exception`.
DATA_ERRORS = (Exception, CancelledError)


class ShardUnavailable(ConnectionError):
    """An outage has outlasted a reader's retries. It says nothing of the data, so the step is tried again."""


class StateError(ValueError):
    """A state cannot be taken, or cannot be resumed exactly. The message names the cause."""


class ResumeWarning(UserWarning):
    """Training goes on, but a resume may not be exact, or will be slow.

    To stop instead, call `warnings.simplefilter("error", ResumeWarning)`.
    """


class AtSave(str):
    """A message about a resume that will fail. It does not concern a program that never saves."""


class Advice(str):
    """A message about the data that has no bearing on a resume."""


def warn_of_resume(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=3)


def log_changes(changes: list[str]) -> None:
    """Those that a resume accepts."""
    if changes:
        logger.warning("The data has changed since the state was saved, in %s.", "; in ".join(dict.fromkeys(changes)))


class WarnOnce:
    """Gives one `ResumeWarning` for each kind of trouble, however many workers and batches meet it.

    A message's kind is its text up to the first colon.
    """

    def __init__(self, is_silent: bool = False) -> None:
        self.is_silent = is_silent
        self._kinds: set[str] = set()
        self._until_save: dict[str, None] = {}

    def __call__(self, message: str) -> None:
        if isinstance(message, AtSave):
            self._until_save[str(message)] = None
            return
        kind = message.partition(":")[0]
        if kind not in self._kinds and not self.is_silent:
            self._kinds.add(kind)
            warnings.warn(str(message), UserWarning if isinstance(message, Advice) else ResumeWarning, stacklevel=2)

    def log(self, message: str) -> None:
        """The same as a log line, for a program that may never load the state."""
        if message not in self._kinds and not self.is_silent:
            self._kinds.add(message)
            logger.warning(message)

    def at_save(self) -> None:
        while self._until_save:
            message, _ = self._until_save.popitem()
            self(message)

    def forget(self) -> None:
        self._kinds.clear()
        self._until_save.clear()


@contextlib.contextmanager
def replaying_errors() -> Iterator[None]:
    """A replay passes over the data's errors, which the user got the first time round. An outage is a new one."""
    try:
        yield
    except ShardUnavailable:
        raise
    except DATA_ERRORS:
        pass
