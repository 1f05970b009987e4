"""The readers' errors, and how a file system's error becomes one that is safe to show.

A file system's errors hold request headers and signed URLs, so none is ever shown, raised or chained. `fault_of`
reduces one to a `Fault`: a few safe words, and whether a retry may help. For example, aiohttp's error for a 503 becomes
the transient fault "ClientResponseError, HTTP status 503". If the retries run out, the user gets that text in a
`ShardUnavailable`.

Each library keeps the HTTP status in a different place:

| library      | the HTTP status is in                                                                |
|--------------|--------------------------------------------------------------------------------------|
| fsspec, HTTP | `status`, often of the cause of a `FileNotFoundError`, raised for any failure        |
| s3fs         | the `response` dict of the cause, which is botocore's error                          |
| gcsfs        | `code`; but a 403 is a plain `OSError` that begins with "Forbidden"                  |
| Hugging Face | `response.status_code`                                                               |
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
_MAX_CAUSES = 8  # how far to follow an error's `__cause__`
# errors that mean a wrong argument or a missing package
_MISUSE = (ImportError, ValueError, TypeError, NotImplementedError)
_BAD_PATH_ERRNOS = (errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.ENOTDIR)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")  # botocore's, Google's


class UnreadableShard(OSError):
    """A file reader, such as `JsonLines`, has given up on its file. It raises this once, and yields no more rows."""


class MissingShard(UnreadableShard, FileNotFoundError):
    """A reader has given up on its file, because the file does not exist."""


class ForbiddenShard(UnreadableShard, PermissionError):
    """A reader has given up on its file, because permission was refused."""


class ShardIsFolder(UnreadableShard, IsADirectoryError):
    """A reader has given up on its file, because the path names a folder."""


class FileChanged(Exception):
    """The file was replaced in mid-read, so further bytes would be of another version. The message is safe to show."""


class NotTheFile(Exception):
    """An HTTP response that is neither an error nor the file, such as a 202, or a redirect without a location."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self.headers = headers


_ERRNO_BY_TYPE = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, IsADirectoryError: errno.EISDIR}
_ERRNO_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_ERROR_BY_ERRNO = {errno.ENOENT: MissingShard, errno.EACCES: ForbiddenShard, errno.EISDIR: ShardIsFolder}


class Fault(NamedTuple):
    """What went wrong, in words that are safe to show."""

    text: str
    is_transient: bool = False  # whether a retry may help, as after a 503 but not after a 404
    error_number: int | None = None  # an errno, for a file that is missing, forbidden or a folder
    retry_after: float = 0.0  # seconds that the server has asked for

    def to_error(self, name: str, where: str) -> OSError:
        """Return the exception to raise. `name` is the path without secrets; `where` is text like " after line 7"."""
        if self.is_transient:
            return ShardUnavailable(f"{name} cannot be reached{where}: {self.text}. Reading on tries again from there")
        if self.error_number is not None:
            message = f"{os.strerror(self.error_number)} ({self.text}), so reading on passes over this shard"
            return _ERROR_BY_ERRNO[self.error_number](self.error_number, message, name)
        return UnreadableShard(f"{name} cannot be read{where}: {self.text}. Reading on passes over the rest of it")


def fault_of(error: Exception, url: str, options: Mapping[str, Any]) -> Fault:
    """Describe a file system's error, without showing any credentials from the file's `url` or storage `options`."""
    causes = list(_causes_of(error))
    if changed := next((cause for cause in causes if isinstance(cause, FileChanged)), None):
        return Fault(str(changed))
    for cause in causes:
        if status := _status_of(cause):
            # S3 reports a timeout as a 400, which s3fs raises as `TimeoutError`.
            is_transient = _is_transient(status) or isinstance(error, TimeoutError)
            text = _describe_status(cause, status)
            return Fault(text, is_transient, _ERRNO_BY_STATUS.get(status), _retry_after(cause))
    # fsspec's HTTP file system raises `FileNotFoundError` for any failure, with the real error as its cause.
    is_catch_all = isinstance(error, FileNotFoundError) and any(part in url for part in ("http://", "https://"))
    cause = causes[1] if is_catch_all and causes[1:] else error
    name = type(cause).__name__
    if isinstance(cause, _MISUSE) or name in _NO_CREDENTIALS:
        return Fault(f"{name}: {_mask_secrets(str(cause), url, options)}")
    if number := errno_of(cause):
        return Fault(name, error_number=number)
    code = getattr(cause, "errno", None) or 0
    text = f"{name}: {os.strerror(code)}" if code in errno.errorcode else name
    return Fault(text, is_transient=code not in _BAD_PATH_ERRNOS)


def errno_of(error: BaseException) -> int | None:
    """Return the errno for an error that means a missing file, a refused permission or a folder, and else None."""
    return next((number for kind, number in _ERRNO_BY_TYPE.items() if isinstance(error, kind)), None)


def _causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, its cause, and so on."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    """Return the HTTP status in an error of aiohttp, botocore, gcsfs or Hugging Face, if it has one."""
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or vars(error).get("status") or vars(error).get("code")
    return int(status) if re.fullmatch(r"[2-5]\d\d", str(status)) else None


def _is_transient(status: int) -> bool:
    return status in (202, 408, 429) or (status >= 500 and status != 501)


def _describe_status(error: BaseException, status: int) -> str:
    if status == 412:  # s3fs sends the file's ETag with each read, and 412 means that it no longer matches.
        return "it was replaced while it was being read"
    response = getattr(error, "response", None)
    code = str(response.get("Error", {}).get("Code")) if isinstance(response, Mapping) else ""  # such as ExpiredToken
    return f"{code if code.isalpha() else type(error).__name__}, HTTP status {status}"


def _retry_after(error: BaseException) -> float:
    """Return the seconds that the response's Retry-After header asks for, up to a limit, or 0."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error if response is None else response, "headers", None)
    value = str((headers or {}).get("retry-after", "")).strip()
    seconds = 0.0
    with contextlib.suppress(ValueError, OverflowError):  # The header holds either seconds or a date.
        seconds = int(value) if value.isdigit() else email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return min(max(seconds, 0.0), LONGEST_RETRY_AFTER)


def _mask_secrets(message: str, url: str, options: Mapping[str, Any]) -> str:
    """Return the error `message` with *** for every word that may be a secret.

    Those are the words in `options`, and the words that `url` has only in its credentials or query. An error about a
    wrong argument is worth showing, but it often quotes that argument.
    """
    given = _words_in(url) - _words_in(without_secrets(url)) | _words_in(options)
    return re.sub(r"[^\W_]+", lambda word: "***" if word[0] in given else word[0], redact(message))


def _words_in(value: object) -> set[str]:
    if isinstance(value, Mapping):
        return set().union(*map(_words_in, value.values()))
    return set(re.findall(r"[^\W_]+", f"{value} {value!r}"))
