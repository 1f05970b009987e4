"""Carries an exception from a worker to the trainer with its type, its traceback and its index."""

from __future__ import annotations

import pickle
import reprlib
import sys
import traceback
from typing import Any

from ..errors import ShardUnavailable


class Failure:
    """An exception, and where it was raised. It always pickles, is never a `StopIteration`, and is taken once."""

    def __init__(self, error: BaseException, where: str, worker: int | None) -> None:
        if isinstance(error, StopIteration):  # would end the trainer's loop as if all were well
            cause = error
            error = RuntimeError("StopIteration was raised where no iteration can stop")
            error.__cause__ = cause
        self.is_outage = isinstance(error, ShardUnavailable)
        self._error: Any = error
        self._in_worker = worker is not None
        self._detail = f"Raised {where}."
        if self._in_worker:
            trace = "".join(traceback.format_exception(error))
            self._detail = f"Raised in DataLoader worker {worker} {where}. Original {trace}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_error": pickle.dumps(_portable(self._error))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        try:
            self._error = pickle.loads(state["_error"])
        except Exception as cause:  # Its class may exist in the worker alone. The traceback still tells all.
            self._error = RuntimeError(f"a worker raised an exception that cannot be rebuilt here: {cause!r}")

    def take(self) -> BaseException:
        """The error, to be raised. Letting go of it avoids a cycle that would keep workers alive."""
        error: BaseException = self.__dict__.pop("_error")
        if not (self._in_worker and _extend_message(error, self._detail)):
            error.__dict__.setdefault("__notes__", []).append(self._detail)
            if sys.version_info < (3, 11) and error.__cause__ is None:  # notes are not shown
                error.__cause__ = RuntimeError(self._detail)
        return error


def describe_indices(indices: Any) -> str:
    if indices is None:
        return "its next batch"
    shortener = reprlib.Repr()
    shortener.maxlist = 64
    return f"indices {shortener.repr(indices)}"


class _Verbatim(str):
    """`KeyError` shows the `repr` of its message, which would fold a traceback into one line."""

    def __repr__(self) -> str:
        return str(self)


def _extend_message(error: BaseException, detail: str) -> bool:
    arguments = error.args
    if len(arguments) <= 1:
        error.args = (_Verbatim(f"{error}\n\n{detail}"),)
        if detail in str(error):
            return True
        error.args = arguments
    return False


def _survives(value: object) -> bool:
    try:
        copy = pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    if type(copy) is not type(value):
        return False
    return not isinstance(value, BaseException) or str(copy) == str(value)


def _portable(error: BaseException) -> object:
    return error if _survives(error) else _StandIn(error)


class _StandIn:
    """Unpickles as an exception whose own pickling fails, often because its constructor is its own."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        kind = next(kind for kind in type(error).__mro__ if _survives(kind))
        arguments = error.args if _survives(error.args) else (str(error),)
        attributes = {name: part if _survives(part) else repr(part) for name, part in vars(error).items()}
        return _rebuild, (kind, arguments, attributes)


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> object:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error
