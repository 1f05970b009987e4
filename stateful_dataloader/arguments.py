"""The arguments that torch's constructor does not know: their checks, and how they are read off a loader."""

from __future__ import annotations

import contextlib
import threading
import typing
from collections.abc import Callable
from typing import Any

from .engine.settings import OnError, Resume, Settings, WorkerMethod
from .integers import check_integer
from .probing import attribute

_DEFAULTS = {
    "snapshot_every_n_steps": "auto",
    "resume": "auto",
    "worker_method": "multiprocessing",
    "max_worker_restarts": 3,
    "on_error": "raise",
}  # The others' is None.


def _one_of(kind: Any) -> Callable[[str, Any], Any]:
    choices = typing.get_args(kind)

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        return value

    return check


def _count(name: str, value: Any) -> int:
    return check_integer(name, value, least=0)


def _interval(name: str, value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "auto"):
        return value
    try:
        return _count(name, value)
    except ValueError:
        raise ValueError(f'{name} must be "auto", None or an integer from 0, got {value!r}') from None


# These may be changed between epochs, through the loader's attributes.
_ADJUSTABLE: dict[str, Callable[[str, Any], Any]] = {
    "snapshot_every_n_steps": _interval,
    "resume": _one_of(Resume),
    "worker_method": _one_of(WorkerMethod),
    "max_worker_restarts": _count,
    "on_error": _one_of(OnError),
}


def show_arguments(loader: object, arguments: dict[str, Any]) -> set[str]:
    """Make each an attribute of the loader. Returns the names that were left alone, because a subclass has them."""
    taken = set()
    for name, value in arguments.items():
        on_class = getattr(type(loader), name, None)
        is_code = callable(on_class) or (isinstance(on_class, property) and on_class.fset is None)
        is_in_use = name in vars(loader) or hasattr(type(loader), name)
        default = _DEFAULTS.get(name)
        is_default = type(value) is type(default) and value == default
        if is_code or (is_in_use and is_default):
            taken.add(name)
        else:
            setattr(loader, name, value)
    return taken


class OwnArguments:
    """Each is also an attribute of the loader, but a subclass may use that name for something of its own.

    So an attribute steers the loader only if it is adjustable, was not the subclass's already, and makes sense.
    """

    def __init__(self, given: dict[str, Any], taken: set[str]) -> None:
        """`taken` are the names that the subclass has used by now."""
        self._given = given | {name: check(name, given[name]) for name, check in _ADJUSTABLE.items()}
        self._adjustable = [name for name in _ADJUSTABLE if name not in taken]

    def read(self, loader: object) -> dict[str, Any]:
        arguments = self._given.copy()
        for name in self._adjustable:
            value = getattr(loader, name, arguments[name])
            if value is not arguments[name]:
                with contextlib.suppress(ValueError):
                    arguments[name] = _ADJUSTABLE[name](name, value)
        return arguments


def check_together(settings: Settings) -> None:
    if settings.resume == "state" and not settings.snapshot_every_n_steps:
        raise ValueError(
            f'resume="state" needs snapshots, but snapshot_every_n_steps is {settings.snapshot_every_n_steps!r}'
        )
    if settings.on_error == "skip" and settings.is_stream:
        raise ValueError(
            'on_error="skip" is for map-style datasets, because a generator that has raised is finished; '
            "catch the error inside the dataset's __iter__"
        )
    process = attribute(settings.multiprocessing_context, "Process")
    if isinstance(process, type) and issubclass(process, threading.Thread):
        raise ValueError('the multiprocessing_context starts threads; leave it out, and pass worker_method="thread"')
    if settings.worker_method == "thread" and settings.multiprocessing_context is not None:
        raise ValueError('multiprocessing_context cannot be used with worker_method="thread"')


def check_before_iterating(settings: Settings) -> None:
    """torch refuses these only at `iter()`, and with this type of error."""
    if settings.timeout and not settings.pool_size:
        raise AssertionError(f"timeout={settings.timeout} needs workers to wait for, but num_workers is 0")
    if settings.pool_size and settings.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be greater than 0")
