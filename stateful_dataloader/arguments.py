"""Checks the arguments that torch's constructor does not know."""

from __future__ import annotations

import typing

from .engine.settings import OnError, Resume, Settings, WorkerMethod
from .streams import ShardedStream


def check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 0:
        raise ValueError(f"{name} must be an integer that is not negative, got {value!r}")


def check_arguments(settings: Settings) -> None:
    for name, kind in (("resume", Resume), ("worker_method", WorkerMethod), ("on_error", OnError)):
        if getattr(settings, name) not in typing.get_args(kind):
            raise ValueError(f"{name} must be one of {typing.get_args(kind)}, got {getattr(settings, name)!r}")
    check_count("max_worker_restarts", settings.max_worker_restarts)
    interval = settings.snapshot_every_n_steps
    if interval not in ("auto", None) and (type(interval) is not int or interval < 0):
        raise ValueError(f'snapshot_every_n_steps must be "auto", None or an integer from 0, got {interval!r}')
    if settings.resume == "state" and not interval:
        raise ValueError(f'resume="state" needs snapshots, but snapshot_every_n_steps is {interval!r}')
    if settings.seed is not None and abs(settings.seed) >= 1 << 64:
        raise ValueError(f"seed must fit in 64 bits, got {settings.seed}")
    if settings.on_error == "skip" and settings.is_stream:
        raise ValueError(
            'on_error="skip" is for map-style datasets, because a generator that has raised is finished; '
            "catch the error inside the dataset's __iter__"
        )
    if settings.worker_method == "thread" and settings.multiprocessing_context is not None:
        raise ValueError('multiprocessing_context cannot be used with worker_method="thread"')


def check_before_iterating(settings: Settings) -> None:
    """torch refuses these only at `iter()`, and with this type of error."""
    if settings.timeout and not settings.num_workers:
        raise AssertionError(f"timeout={settings.timeout} needs workers to wait for, but num_workers is 0")
    if settings.num_workers and settings.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be greater than 0")
    if isinstance(settings.dataset, ShardedStream):
        settings.dataset._warn_of_idle_workers(settings.num_workers)
