"""Tells a finalizer whether it may use torch's generators.

`Generator.get_state()` makes its result while it holds the generator's lock. Up to Python 3.11, making any object can
start the garbage collector, which may find a forgotten iterator of a loader and stop it. If that used the same
generator, it would wait for the lock for ever. Later Pythons collect only between such calls.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator


class _Finalizer(threading.local):
    """What is known of the finalizer, if any, that the current thread is running."""

    is_in_collector = False


_finalizer = _Finalizer()


@contextlib.contextmanager
def finalizing() -> Iterator[None]:
    """Wrap the work of a finalizer, so that `may_hold_a_lock` can answer inside it."""
    outer = _finalizer.is_in_collector
    try:
        _finalizer.is_in_collector = sys.version_info < (3, 12) and gc.isenabled() and _is_collecting()
        yield
    finally:
        _finalizer.is_in_collector = outer


def may_hold_a_lock() -> bool:
    """Whether the garbage collector is running this code, perhaps inside a call that has locked a generator."""
    return _finalizer.is_in_collector


def _is_collecting() -> bool:
    # A collection does nothing while another is under way. `gc.callbacks` could tell too, but would swallow a Ctrl-C.
    before = gc.get_stats()
    gc.collect(0)
    return gc.get_stats() == before
