"""The errors, the warning and the logger that the package speaks through."""

from __future__ import annotations

import contextlib
import logging
import operator
import re
import warnings
from asyncio import CancelledError
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger("stateful_dataloader")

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


# Takes passwords and query strings out of URLs. A signed URL's query is as good as a password.


# "user@" or "user:password@". A password may hold slashes, so a colon counts unless a port or a second colon follows.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/:?]*:(?!:|\d+(?:[/?]|$))[^@]*@(?:[^/?@]*@)*|[^/?]*@)")
_URL_IN_TEXT = re.compile(r"://\S+")
# A URL may hold spaces and quotes, so its end is unknown. Whatever looks like a query in the rest of its line goes.
_REST_OF_LINE = re.compile(r"://.*")
_QUERY = re.compile(r"(?:\?|&(?=[^\s=]+=))\S*(?<![\])}>'\",:.])")


def without_secrets(path: str) -> str:
    """`"https://me:pw@host/a.gz?sig=1"` becomes `"https://host/a.gz"`. A local path stays as it is."""
    return _CREDENTIALS.sub("", path).partition("?")[0] if "://" in path else path


def redact(text: str) -> str:
    """The same for every URL in a text."""
    text = _URL_IN_TEXT.sub(lambda url: _CREDENTIALS.sub("", url[0]), text)
    return _REST_OF_LINE.sub(lambda rest: _QUERY.sub("", rest[0]), text)


def describe_error(error: BaseException) -> str:
    """In place of `repr`, which for an HTTP client's error shows the request's headers."""
    text = redact(str(error))
    return f"{type(error).__name__}({text!r})" if text else f"{type(error).__name__}()"


def redact_log_record(record: logging.LogRecord) -> bool:
    """A logging filter. It lets every record through."""
    message = record.getMessage()
    if "://" in message:
        record.msg = redact(message)
        record.args = ()
    return True


logger.addFilter(redact_log_record)


# The one check of an integer argument.


class NotAnInteger(TypeError, ValueError):
    """It is both, because a caller may fairly expect either."""


def check_integer(name: str, value: Any, *, least: int | None = None, bits: int | None = None) -> int:
    """`value` as an `int`. Whatever Python takes for an index will do, such as NumPy's integers.

    Args:
        least: Makes it a count from this number, which a `bool` is not.
        bits: Limits its size, if it goes into a state.
    """
    try:
        number = operator.index(value)
    except TypeError:
        raise NotAnInteger(_expected(name, value, least)) from None
    if least is not None and (number < least or isinstance(value, bool)):
        raise ValueError(_expected(name, value, least))
    if bits is not None and number.bit_length() > bits:
        raise ValueError(f"{name} must fit in {bits} bits, got {number}")
    return number


def _expected(name: str, value: object, least: int | None) -> str:
    limit = "" if least is None else f" from {least}"
    return f"{name} must be an integer{limit}, got {value!r}"
