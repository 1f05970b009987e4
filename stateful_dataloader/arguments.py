"""The arguments that this loader adds to torch's: how they are checked, and how they are read off a loader.

Each is also an attribute of the loader, and most can be changed between epochs:

    loader.on_error = "skip"      # applies from the next epoch
    loader.resume = "repaly"      # raises `ValueError`, as the argument would

A subclass that was written for torch's loader may use one of these names for something of its own, as in
`self.resume = True`. So on a subclass an invalid value is only logged, and the loader ignores it. The loader also
ignores an attribute that the subclass had before our `__init__` ran, unless the user passes that argument.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import threading
import typing
from collections.abc import Callable
from typing import Any

from . import torch_private
from .compat import ADAPTERS
from .engine.settings import OnError, Resume, Settings, WorkerMethod
from .errors import check_integer
from .introspection.probing import attribute

MAX_THREADS = 1024

DEFAULTS: dict[str, Any] = {
    "snapshot_every_n_steps": "auto",
    "seed": None,
    "resume": "auto",
    "worker_method": "multiprocessing",
    "max_worker_restarts": 3,
    "on_error": "raise",
    "device": None,
    "threads_per_worker": 1,
    "max_workers": None,
    "stall_timeout": None,
}
_read_torchs_arguments = operator.attrgetter(*Settings._fields[: Settings._fields.index("snapshot_every_n_steps")])


class OwnArguments:
    """One loader's values for the arguments in `DEFAULTS`."""

    def __init__(self, loader: object, given: dict[str, Any], has_prefetch_factor: bool) -> None:
        """Check the `given` arguments, and make each an attribute of `loader`, unless a subclass uses that name.

        `has_prefetch_factor` says that the user passed `prefetch_factor`. The loader's attribute cannot tell that,
        since torch's constructor fills in 2.
        """
        self.has_prefetch_factor = has_prefetch_factor
        self._given = given | {name: check(name, given[name]) for name, check in _CHECKS.items()}
        shown = [name for name, value in given.items() if show_argument(loader, name, value)]
        self._adjustable = [name for name in shown if name in _CHECKS]

    def is_adjustable(self, name: str) -> bool:
        """Whether setting this attribute of the loader changes an argument."""
        return name in self._adjustable

    def read(self, loader: object) -> dict[str, Any]:
        """Return the arguments as the loader's attributes have them now."""
        arguments = dict(self._given)
        for name in self._adjustable:
            value = getattr(loader, name, arguments[name])
            if value is not arguments[name]:
                # Ignore an invalid value: it means that a subclass uses this attribute name for something else.
                with contextlib.suppress(ValueError):
                    arguments[name] = check_argument(name, value)
        return arguments

    def settings_of(self, loader: Any) -> Settings:
        """Return the present values of all the loader's arguments, both ours and torch's, as one `Settings`."""
        arguments = self.read(loader)
        arguments["adapters"] = ADAPTERS
        arguments["may_prefetch_more"] = not self.has_prefetch_factor and loader.prefetch_factor == 2
        arguments["reported_length"] = torch_private.reported_length(loader)
        settings = Settings(*_read_torchs_arguments(loader), **arguments)
        if type(settings.num_workers) is int and type(settings.persistent_workers) is bool:
            return settings
        # torch also accepts a NumPy integer, or 1 for True. These two are saved, and a state must have plain types.
        return settings._replace(
            num_workers=int(settings.num_workers), persistent_workers=bool(settings.persistent_workers)
        )


def show_argument(loader: object, name: str, value: Any) -> bool:
    """Make an argument an attribute of the loader and return True, unless a subclass uses that name for its own ends.

    A subclass's method or read-only property is never overwritten. Its other attributes are overwritten only by a
    `value` that is not the argument's default.
    """
    on_class = getattr(type(loader), name, None)
    is_code = callable(on_class) or (isinstance(on_class, property) and on_class.fset is None)
    is_in_use = name in vars(loader) or hasattr(type(loader), name)
    default = DEFAULTS.get(name)
    if is_code or (is_in_use and type(value) is type(default) and value == default):
        return False
    setattr(loader, name, value)
    return True


# Checks of one argument:


def check_argument(name: str, value: Any) -> Any:
    """Check an argument that may change between epochs. Return its value in normal form, or raise `ValueError`."""
    return _CHECKS[name](name, value)


def check_seed(seed: Any) -> int | None:
    return None if seed is None else check_integer("seed", seed, bits=64)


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


# The arguments that may be changed between epochs. `seed` and `device` are fixed.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "snapshot_every_n_steps": _interval,
    "resume": _one_of(Resume),
    "worker_method": _one_of(WorkerMethod),
    "max_worker_restarts": _count,
    "on_error": _one_of(OnError),
    "threads_per_worker": _threads,
    "max_workers": _most_workers,
    "stall_timeout": _seconds,
}


# Checks of several arguments:


def check_together(settings: Settings) -> None:
    """Raise `ValueError` if some arguments cannot be combined."""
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
    """Refuse what torch refuses only at `iter()`, with the same type of error."""
    if settings.timeout and not settings.pool_size:
        raise AssertionError(f"timeout={settings.timeout} needs workers to wait for, but num_workers is 0")
    if settings.pool_size and settings.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be greater than 0")
