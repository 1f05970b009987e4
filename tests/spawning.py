"""Lets tests that define their datasets inside functions run under spawn."""

import io
import multiprocessing
import types
from multiprocessing.reduction import ForkingPickler

import cloudpickle


def use_spawn():
    """Make spawn the default, and have it send local classes and functions by value."""
    multiprocessing.set_start_method("spawn", force=True)
    by_value = cloudpickle.Pickler(io.BytesIO())
    for kind in (types.CodeType, types.CellType, types.ModuleType, types.MappingProxyType, property, staticmethod):
        ForkingPickler.register(kind, by_value.dispatch_table[kind])
    ForkingPickler.reducer_override = lambda pickler, value: by_value.reducer_override(value)
