"""Lets tests that define their datasets inside functions run under spawn."""

import io
import types
from multiprocessing.reduction import ForkingPickler

import cloudpickle


def pickle_local_definitions():
    """Make `multiprocessing` pickle local classes and functions by value, as cloudpickle does."""
    by_value = cloudpickle.Pickler(io.BytesIO())
    for kind in (types.CodeType, types.CellType, types.ModuleType, types.MappingProxyType, property, staticmethod):
        ForkingPickler.register(kind, by_value.dispatch_table[kind])
    ForkingPickler.reducer_override = lambda pickler, value: by_value.reducer_override(value)
