"""The package's errors, warnings and logger, and the removal of passwords and signatures from their messages."""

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

# What to catch around the user's data code. `CancelledError` is not a subclass of `Exception`, but an async client
# raises it when it cancels one of its own requests, and that should fail one sample like any other error.
DATA_ERRORS = (Exception, CancelledError)

# Matches the "user@" or "user:password@" after "://". A password may hold slashes, so all from a colon to "@" counts as
# a password, unless the colon starts a port, as in "host:80/a@b", or is the "::" between chained fsspec URLs.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/:?]*:(?!:|\d+(?:[/?]|$))[^@]*@(?:[^/?@]*@)*|[^/?]*@)")
# Matches a URL's query: from "?" or "&name=" to the next space, without the punctuation of the sentence around it.
_QUERY = re.compile(r"(?:\?|&(?=[^\s=]+=))\S*(?<![\])}>'\",:.])")
_URL_IN_TEXT = re.compile(r"://\S+")
_REST_OF_LINE = re.compile(r"://.*")


# Errors.


class StateError(ValueError):
    """A state cannot be saved, or cannot be resumed exactly. The message names the cause."""


class ShardUnavailable(ConnectionError):
    """A file or URL is still unreachable after a reader's last retry.

    Unlike other errors, this is no fault of the data. So the batch is not skipped, and the next `next()` tries it
    again.
    """


class UsageError(Exception):
    """Bad input on the command line, which is shown as one line without a traceback."""


class NotAnInteger(TypeError, ValueError):
    """An argument that must be an integer is not one. It can be caught as a `TypeError` or as a `ValueError`."""


@contextlib.contextmanager
def replaying_errors() -> Iterator[None]:
    """Swallow the dataset's errors while a resume makes earlier batches again: the user has already had them once.

    `ShardUnavailable` is let through, because an outage during the replay is a new error.
    """
    try:
        yield
    except ShardUnavailable:
        raise
    except DATA_ERRORS:
        pass


def check_integer(name: str, value: Any, *, least: int | None = None, bits: int | None = None) -> int:
    """Return the argument `value` as an `int`, or raise an error that calls it `name`.

    Anything that Python accepts as an index will do, such as a NumPy integer.

    Args:
        least: The smallest value allowed. If this is given, the argument is a count, and a `bool` is refused too.
        bits: The most bits that the value may have, for a number that is saved in a state.
    """
    try:
        number = operator.index(value)
    except TypeError:
        raise NotAnInteger(_integer_message(name, value, least)) from None
    if least is not None and (number < least or isinstance(value, bool)):
        raise ValueError(_integer_message(name, value, least))
    if bits is not None and number.bit_length() > bits:
        raise ValueError(f"{name} must fit in {bits} bits, got {number}")
    return number


def _integer_message(name: str, value: object, least: int | None) -> str:
    limit = "" if least is None else f" from {least}"
    return f"{name} must be an integer{limit}, got {value!r}"


# Warnings.


class ResumeWarning(UserWarning):
    """Warns that a resume may not be exact, or will be slow. Training goes on.

    To raise an error instead, call `warnings.simplefilter("error", ResumeWarning)`.
    """


class SaveTimeMessage(str):
    """A message that `WarnOnce` holds back until a state is saved, since a run that never saves need not hear it."""


class Advice(str):
    """A message that has nothing to do with resuming, so `WarnOnce` gives it as a plain `UserWarning`."""


class WarnOnce:
    """Gives one warning for each kind of problem, however many workers and batches run into it.

    Call it with a message, whose kind is its text up to the first colon. A plain `str` becomes a `ResumeWarning`, an
    `Advice` becomes a `UserWarning`, and a `SaveTimeMessage` waits for `at_save()`. With `is_silent` nothing is issued,
    which suits the temporary copy of a loader that `peek()` makes.
    """

    def __init__(self, is_silent: bool = False) -> None:
        self.is_silent = is_silent
        self._already_given: set[str] = set()  # the kinds already warned of, and the messages already logged
        self._until_save: dict[str, None] = {}  # the `SaveTimeMessage` messages that are held back, as an ordered set

    def __call__(self, message: str) -> None:
        if isinstance(message, SaveTimeMessage):
            self._until_save[str(message)] = None
            return
        kind = message.partition(":")[0]
        if kind not in self._already_given and not self.is_silent:
            self._already_given.add(kind)
            warnings.warn(str(message), UserWarning if isinstance(message, Advice) else ResumeWarning, stacklevel=2)

    def log(self, message: str) -> None:
        """Log `message` once instead of warning, for a problem that matters only if the state is ever loaded."""
        if message not in self._already_given and not self.is_silent:
            self._already_given.add(message)
            logger.warning(message)

    def at_save(self) -> None:
        """Give the `SaveTimeMessage` warnings that were held back. Call this when a state is saved."""
        while self._until_save:
            message, _ = self._until_save.popitem()
            self(message)

    def forget(self) -> None:
        """Let every warning be given again, as after a load, and drop the warnings that are held back."""
        self._already_given.clear()
        self._until_save.clear()


def warn_of_resume(message: str) -> None:
    """Give a `ResumeWarning` at once, attributed to the line that called the caller."""
    warnings.warn(message, ResumeWarning, stacklevel=3)


def log_changes(changes: list[str]) -> None:
    """Log the changes to the data that a resume has found and accepted, such as appended shards."""
    if changes:
        logger.warning("The data has changed since the state was saved, in %s.", "; in ".join(dict.fromkeys(changes)))


# Keeping secrets out of messages. The query of a signed URL is as good as a password.


def without_secrets(path: str) -> str:
    """Return `path` without its credentials and its query, if it is a URL. A local path stays as it is.

    For example, "https://me:pw@host/a.gz?sig=1" becomes "https://host/a.gz".
    """
    return _CREDENTIALS.sub("", path).partition("?")[0] if "://" in path else path


def redact(text: str) -> str:
    """Return `text` with the credentials and the query of every URL in it removed."""
    text = _URL_IN_TEXT.sub(lambda url: _CREDENTIALS.sub("", url[0]), text)
    # A URL may hold spaces and quotes, so its end is unknown. Remove all that looks like a query up to the line's end.
    return _REST_OF_LINE.sub(lambda rest: _QUERY.sub("", rest[0]), text)


def describe_error(error: BaseException) -> str:
    """Return an error's type and redacted message. Its `repr` is unsafe, as it may show an HTTP request's headers."""
    text = redact(str(error))
    return f"{type(error).__name__}({text!r})" if text else f"{type(error).__name__}()"


def redact_log_record(record: logging.LogRecord) -> bool:
    """Redact the URLs in a log record, in place. As a logging filter, this lets every record through."""
    message = record.getMessage()
    if "://" in message:
        record.msg = redact(message)
        record.args = ()
    return True


logger.addFilter(redact_log_record)
