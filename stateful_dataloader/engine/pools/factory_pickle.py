"""Pickles a factory once for all the processes that start together.

Tensors and shared files can be handed to only one new process by each pickle. They are set aside, and pickled anew for
each process. If anything else of that sort is met, so is the whole factory.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import types
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen, set_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from ...transport.shared_file import SharedFile
from .pool import HandlerFactory

Pickles = tuple[Any, Any]  # of what was set aside, and of the rest

_SET_ASIDE = (torch.Tensor, torch.nn.Parameter, SharedFile)
_HARMLESS = {types.MethodType, types.MethodDescriptorType, types.WrapperDescriptorType, functools.partial}

_loaded_aside: list[object] = []  # in a worker, while it loads the rest


class FactoryPickle:
    """Until `forget`, every process gets the factory as it was when the first one started."""

    def __init__(self, factory: HandlerFactory) -> None:
        self.factory = factory
        self._rest: memoryview | None = None
        self._aside: list[object] = []

    def for_new_process(self) -> Pickles:
        """To be called while `multiprocessing` is pickling for that process."""
        rest = self._rest
        if rest is None:
            attempt = _Attempt(self.factory)
            rest = attempt.pickled
            self._rest = rest if attempt.is_reusable else None
            self._aside = attempt.aside
        return bytes(ForkingPickler.dumps(self._aside)), pickle.PickleBuffer(rest)

    def forget(self) -> None:
        self._rest = None
        self._aside = []


def load_factory(pickles: Pickles) -> HandlerFactory:
    aside, rest = pickles
    _loaded_aside[:] = pickle.loads(aside)
    factory: HandlerFactory = pickle.loads(rest)
    _loaded_aside.clear()
    return factory


def _from_aside(number: int) -> object:
    return _loaded_aside[number]


class _Attempt:
    """One pickle. While it is made, this stands in for the new process, to learn if anything is handed to that."""

    def __init__(self, factory: HandlerFactory) -> None:
        self.aside: list[object] = []
        self.is_reusable = True
        self._process = get_spawning_popen()
        file = io.BytesIO()
        pickler = ForkingPickler(file)
        reducers = dict(pickler.dispatch_table)
        for kind in reducers.keys() - copyreg.dispatch_table.keys() - _HARMLESS:
            reducers[kind] = functools.partial(self._reduce_for_one, reducers[kind])
        pickler.dispatch_table = reducers | dict.fromkeys(_SET_ASIDE, self._set_aside)
        try:
            set_spawning_popen(self)  # type: ignore[arg-type]
            pickler.dump(factory)
        finally:
            set_spawning_popen(self._process)
        self.pickled = file.getbuffer()

    def __getattr__(self, name: str) -> Any:
        self.is_reusable = False
        return getattr(self._process, name)

    def _reduce_for_one(self, reducer: Callable[[Any], Any], value: object) -> Any:
        self.is_reusable = False
        return reducer(value)

    def _set_aside(self, value: object) -> Any:
        self.aside.append(value)
        return _from_aside, (len(self.aside) - 1,)
