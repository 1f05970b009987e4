"""The arguments that torch's constructor does not know: their checks, and how they are read off a loader."""

from __future__ import annotations

import contextlib
import math
import numbers
import threading
import typing
from collections.abc import Callable
from typing import Any

from .engine.settings import OnError, Resume, Settings, WorkerMethod
from .errors import check_integer
from .introspection.probing import attribute

MAX_THREADS = 1024

_DEFAULTS = {
    "snapshot_every_n_steps": "auto",
    "resume": "auto",
    "worker_method": "multiprocessing",
    "max_worker_restarts": 3,
    "on_error": "raise",
    "threads_per_worker": 1,
}  # The others' is None.
_ADDED = {"threads_per_worker": 1, "max_workers": None, "stall_timeout": None}  # An older loader's pickle lacks them.


def _one_of(kind: Any) -> Callable[[str, Any], Any]:
    choices = typing.get_args(kind)

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        return value

    return check


def _count(name: str, value: Any) -> int:
    return check_integer(name, value, least=0)


def _threads(name: str, value: Any) -> int:
    count = check_integer(name, value, least=1)
    if count > MAX_THREADS:
        raise ValueError(f"{name} must be at most {MAX_THREADS}, got {count}")
    return count


def _most_workers(name: str, value: Any) -> int | None:
    return None if value is None else check_integer(name, value, least=1)


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be None or a number of seconds above 0, got {value!r}")
    return float(value)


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
    "threads_per_worker": _threads,
    "max_workers": _most_workers,
    "stall_timeout": _seconds,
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

    has_prefetch_factor = False  # from the user. torch's constructor fills one in.

    def __init__(self, given: dict[str, Any], taken: set[str]) -> None:
        """`taken` are the names that the subclass has used by now."""
        self._given = given | {name: check(name, given[name]) for name, check in _ADJUSTABLE.items()}
        self._adjustable = [name for name in _ADJUSTABLE if name not in taken]

    def read(self, loader: object) -> dict[str, Any]:
        arguments = _ADDED | self._given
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
    _check_slow_samples(settings)


def _check_slow_samples(settings: Settings) -> None:
    if settings.threads_per_worker > 1 and settings.is_stream:
        raise ValueError(
            "threads_per_worker is for map-style datasets, because a stream gives one sample after another; "
            "raise num_workers, or use nodes.ParallelMapper"
        )
    if settings.max_workers is None:
        return
    if settings.is_stream:
        raise ValueError("max_workers is for map-style datasets, because each worker of a stream has its own share")
    if settings.seed is None:
        raise ValueError("max_workers needs seed=, without which a batch depends on the worker that makes it")
    if not 0 < settings.num_workers <= settings.max_workers:
        raise ValueError(
            f"max_workers={settings.max_workers} needs num_workers from 1 to {settings.max_workers} to grow from, "
            f"got {settings.num_workers}"
        )


def check_before_iterating(settings: Settings) -> None:
    """torch refuses these only at `iter()`, and with this type of error."""
    if settings.timeout and not settings.pool_size:
        raise AssertionError(f"timeout={settings.timeout} needs workers to wait for, but num_workers is 0")
    if settings.pool_size and settings.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be greater than 0")
