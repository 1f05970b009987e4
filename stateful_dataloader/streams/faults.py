"""The readers' errors, and how a file system's error becomes one.

A fault either may pass, as a 503 does, or lasts, as a 404 does. Each library reports them in its own way:

| library      | an HTTP status is in                                                                 |
|--------------|--------------------------------------------------------------------------------------|
| fsspec, HTTP | `status`, often of the cause of a `FileNotFoundError` that stands for any failure    |
| s3fs         | the `response` dict of the cause, which is botocore's error                          |
| gcsfs        | `code`; but a 403 is a plain `OSError` that begins with "Forbidden"                  |
| Hugging Face | `response.status_code`                                                               |

Their errors hold headers and signed URLs, so none is ever shown, raised or chained. Only a `Fault` leaves this file.
"""

from __future__ import annotations

import contextlib
import email.utils
import errno
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import ShardUnavailable, redact, without_secrets

LONGEST_RETRY_AFTER = 300.0  # seconds
_MAX_CAUSES = 8
_MISUSE = (ImportError, ValueError, TypeError, NotImplementedError)
_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.ENOTDIR)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")  # botocore's, Google's


class UnreadableShard(OSError):
    """A reader has given its file up, and has ended."""


class MissingShard(UnreadableShard, FileNotFoundError):
    """The same, because it is not there."""


class ForbiddenShard(UnreadableShard, PermissionError):
    """The same, because it may not be read."""


class ShardIsFolder(UnreadableShard, IsADirectoryError):
    """The same, because it is no file."""


class FileChanged(Exception):
    """The bytes that come next would be from another version of the file. Its message holds no secret."""


class NotTheFile(Exception):
    """An HTTP answer that is no error and no file either, such as a 202, or a redirect to nowhere."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self.headers = headers


_BY_TYPE = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, IsADirectoryError: errno.EISDIR}
_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_ERRORS = {errno.ENOENT: MissingShard, errno.EACCES: ForbiddenShard, errno.EISDIR: ShardIsFolder}


class Fault(NamedTuple):
    """What went wrong, in words that are safe to show."""

    text: str
    may_pass: bool = False
    number: int | None = None  # an errno, for a file that is missing, forbidden or a folder
    retry_after: float = 0.0  # seconds that the server has asked for

    def to_error(self, name: str, where: str) -> OSError:
        if self.may_pass:
            return ShardUnavailable(f"{name} cannot be reached{where}: {self.text}. Reading on tries again from there")
        if self.number is not None:
            message = f"{os.strerror(self.number)} ({self.text}), so reading on passes over this shard"
            return _ERRORS[self.number](self.number, message, name)
        return UnreadableShard(f"{name} cannot be read{where}: {self.text}. Reading on passes over the rest of it")


def fault_of(error: Exception, url: str, options: Mapping[str, Any]) -> Fault:
    """`error` came from a file system that was given this URL and these options."""
    causes = list(_causes_of(error))
    if changed := next((cause for cause in causes if isinstance(cause, FileChanged)), None):
        return Fault(str(changed))
    for cause in causes:
        if status := _status_of(cause):
            # S3 reports a timeout as a 400.
            may_pass = status in (202, 408, 429) or (status >= 500 and status != 501) or isinstance(error, TimeoutError)
            return Fault(_describe_status(cause, status), may_pass, _BY_STATUS.get(status), _retry_after(cause))
    stands_for_any = isinstance(error, FileNotFoundError) and any(part in url for part in ("http://", "https://"))
    cause = causes[1] if stands_for_any and causes[1:] else error
    name = type(cause).__name__
    if isinstance(cause, _MISUSE) or name in _NO_CREDENTIALS:
        return Fault(f"{name}: {_without_given_words(str(cause), url, options)}")
    if number := number_of(cause):
        return Fault(name, number=number)
    code = getattr(cause, "errno", None) or 0
    text = f"{name}: {os.strerror(code)}" if code in errno.errorcode else name
    return Fault(text, may_pass=code not in _BAD_PATH)


def number_of(error: BaseException) -> int | None:
    return next((number for kind, number in _BY_TYPE.items() if isinstance(error, kind)), None)


def _causes_of(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or vars(error).get("status") or vars(error).get("code")
    return int(status) if re.fullmatch(r"[2-5]\d\d", str(status)) else None


def _describe_status(error: BaseException, status: int) -> str:
    if status == 412:  # to the If-Match that s3fs sends
        return "it was replaced while it was being read"
    response = getattr(error, "response", None)
    code = str(response.get("Error", {}).get("Code")) if isinstance(response, Mapping) else ""  # such as ExpiredToken
    return f"{code if code.isalpha() else type(error).__name__}, HTTP status {status}"


def _retry_after(error: BaseException) -> float:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error if response is None else response, "headers", None)
    value = str((headers or {}).get("retry-after", "")).strip()
    seconds = 0.0
    with contextlib.suppress(ValueError, OverflowError):  # It is a count of seconds or a date.
        seconds = int(value) if value.isdigit() else email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return min(max(seconds, 0.0), LONGEST_RETRY_AFTER)


def _without_given_words(message: str, url: str, options: Mapping[str, Any]) -> str:
    """A complaint about an argument is worth showing, but often quotes that argument."""
    given = _words_in(url) - _words_in(without_secrets(url)) | _words_in(options)
    return re.sub(r"[^\W_]+", lambda word: "***" if word[0] in given else word[0], redact(message))


def _words_in(value: object) -> set[str]:
    if isinstance(value, Mapping):
        return set().union(*map(_words_in, value.values()))
    return set(re.findall(r"[^\W_]+", f"{value} {value!r}"))
