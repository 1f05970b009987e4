"""Takes passwords and query strings out of URLs. A signed URL's query is as good as a password."""

from __future__ import annotations

import logging
import re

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
