"""Carries an exception from a worker to the trainer, with its type, its traceback and the index that caused it.

    failure = Failure(error, "while loading index 13", worker=1)  # in the worker
    raise failure.take()  # in the trainer

The trainer gets an error of the same type, whose message goes on: "Raised in DataLoader worker 1 while loading index
13. Original Traceback ...".
"""

from __future__ import annotations

import pickle
import reprlib
import sys
import traceback
from typing import Any

from ..errors import ShardUnavailable


class Failure:
    """An exception and where it was raised, in a form that can always be pickled."""

    def __init__(self, error: BaseException, where: str, worker: int | None) -> None:
        """`where` follows the word "Raised", as in "while starting". `worker` is None for the trainer's own thread."""
        if isinstance(error, StopIteration):  # Raised from `next()`, it would silently end the trainer's loop.
            cause = error
            error = RuntimeError("StopIteration was raised where no iteration can stop")
            error.__cause__ = cause
        self.is_outage = isinstance(error, ShardUnavailable)  # A file stayed unreachable through all its retries.
        self._error: Any = error
        self._in_worker = worker is not None
        self._detail = f"Raised {where}."
        if self._in_worker:
            trace = "".join(traceback.format_exception(error))
            self._detail = f"Raised in DataLoader worker {worker} {where}. Original {trace}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_error": pickle.dumps(_picklable(self._error))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        try:
            self._error = pickle.loads(state["_error"])
        except Exception as cause:  # Its class may exist only in the worker. `_detail` still has the traceback.
            self._error = RuntimeError(f"a worker raised an exception that cannot be rebuilt here: {cause!r}")

    def take(self) -> BaseException:
        """Return the error to raise, with the details added to its message or its notes. Call this only once.

        The failure drops its reference to the error, because a cycle through the traceback would keep the workers
        alive.
        """
        error: BaseException = self.__dict__.pop("_error")
        if not (self._in_worker and _extend_message(error, self._detail)):
            error.__dict__.setdefault("__notes__", []).append(self._detail)
            if sys.version_info < (3, 11) and error.__cause__ is None:  # Python 3.10 does not print notes.
                error.__cause__ = RuntimeError(self._detail)
        return error


def describe_indices(indices: Any) -> str:
    """Return a phrase for a task's indices to use in messages, such as "indices [4, 5]". A stream has None."""
    if indices is None:
        return "its next batch"
    shortener = reprlib.Repr()
    shortener.maxlist = 64
    return f"indices {shortener.repr(indices)}"


class _Verbatim(str):
    """A message whose `repr` is itself. `KeyError` prints the `repr`, which would fold a traceback into one line."""

    def __repr__(self) -> str:
        return str(self)


def _extend_message(error: BaseException, detail: str) -> bool:
    """Append `detail` to the error's message. If `str(error)` would not show it, change nothing and return False."""
    arguments = error.args
    if len(arguments) <= 1:
        error.args = (_Verbatim(f"{error}\n\n{detail}"),)
        if detail in str(error):
            return True
        error.args = arguments
    return False


def _survives_pickling(value: object) -> bool:
    """Whether a pickled copy of `value` has the same type and, for an exception, the same message."""
    try:
        copy = pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    if type(copy) is not type(value):
        return False
    return not isinstance(value, BaseException) or str(copy) == str(value)


def _picklable(error: BaseException) -> object:
    return error if _survives_pickling(error) else _StandIn(error)


class _StandIn:
    """Unpickles as a close copy of an exception that does not survive pickling, often due to a custom `__init__`.

    The copy is made without calling `__init__`, from the nearest class that can be pickled. Arguments and attributes
    that cannot be pickled become text.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        kind = next(kind for kind in type(error).__mro__ if _survives_pickling(kind))
        arguments = error.args if _survives_pickling(error.args) else (str(error),)
        attributes = {name: part if _survives_pickling(part) else repr(part) for name, part in vars(error).items()}
        return _rebuild, (kind, arguments, attributes)


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> object:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error
