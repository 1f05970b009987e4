"""Tells a finalizer whether it may use torch's generators.

`Generator.get_state()` allocates its result while it holds the generator's lock. Up to Python 3.11, any allocation can
start the garbage collector, which may finalize a loader's abandoned iterator. If the finalizer used the same generator,
it would wait for the lock for ever. Later Pythons never collect in the middle of such a call.
"""

from __future__ import annotations

import gc
import sys


def may_hold_a_lock() -> bool:
    """Whether the garbage collector is running this code, perhaps inside a call that has locked a generator.

    It requests a quick collection of the youngest objects. Python ignores that request during another collection, so
    unchanged statistics mean that one is running. `gc.callbacks` could show this too, but would swallow a Ctrl-C.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return False
    before = gc.get_stats()
    gc.collect(0)
    return gc.get_stats() == before
