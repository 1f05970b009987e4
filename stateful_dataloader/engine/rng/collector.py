"""Tells a finalizer whether it may use torch's generators.

`Generator.get_state()` makes its result while it holds the generator's lock. Up to Python 3.11, making any object can
start the garbage collector, which may find a forgotten iterator of a loader. If stopping that used the same generator,
it would wait for the lock for ever. Later Pythons collect only between such calls.
"""

from __future__ import annotations

import gc
import sys


def may_hold_a_lock() -> bool:
    """Whether the garbage collector is running this code, perhaps inside a call that has locked a generator.

    To find out, it asks for a collection of the youngest objects, which is quick, and does nothing while another is
    under way. `gc.callbacks` could tell too, but would swallow a Ctrl-C.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return False
    before = gc.get_stats()
    gc.collect(0)
    return gc.get_stats() == before
