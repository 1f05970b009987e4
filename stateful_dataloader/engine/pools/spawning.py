"""Gets a handler factory, and so the dataset, into a process that is started by `spawn` or `forkserver`.

Passing the factory as an argument of the process has three problems, and each has its remedy here:

- The dataset would be pickled once for each worker. `FactoryPickler` pickles it once for all of them.
- The trainer would block for ever if the process died before reading it all. With `DeferredFactory` it goes as the
  worker's first message instead.
- None of our code would run until the process had imported the main module. `with_calls` runs a few calls earlier.
"""

from __future__ import annotations

import copyreg
import functools
import io
import operator
import pickle
import types
from collections.abc import Callable, Iterable
from multiprocessing.context import get_spawning_popen, set_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from ...transport.shared_file import SharedFile
from . import signals
from .pool import HandlerFactory

Pickles = tuple[Any, Any]  # a factory in two pickles: its tensors and `SharedFile`s, and all the rest

_SET_ASIDE = (torch.Tensor, torch.nn.Parameter, SharedFile)  # pickled separately for each process
# `multiprocessing` pickles these types in its own way, as it does locks and pipes. But any process can load their
# pickles, so they do not force a separate pickle of the dataset for each worker.
_HARMLESS = {types.MethodType, types.MethodDescriptorType, types.WrapperDescriptorType, functools.partial}

# A factory's tensors and `SharedFile`s reach a worker in a separate pickle. `load_factory` keeps them here while it
# loads the main pickle, which refers to them by their index in this list.
_loaded_aside: list[object] = []


class FactoryPickler:
    """Pickles a `HandlerFactory`, which holds the dataset, once for all the processes that start together.

    The pickle of a tensor or a `SharedFile` hands a file descriptor to one particular process. So these objects are set
    aside, and pickled separately for each process. If the factory holds anything else of that kind, such as a lock, the
    whole factory is pickled for each process.
    """

    def __init__(self, factory: HandlerFactory) -> None:
        self.factory = factory
        # The factory's pickle without the objects in `_aside`. None until it is made, or if only one process can load
        # it, as when the dataset holds a lock.
        self._rest: memoryview | None = None
        self._aside: list[object] = []  # its tensors and `SharedFile`s, which must be pickled anew for each process

    def for_new_process(self) -> Pickles:
        """Return the pickles for one process. Call this while `multiprocessing` pickles that process's arguments."""
        rest = self._rest
        if rest is None:
            trial = _TrialPickle(self.factory)
            rest = trial.pickled
            self._rest = rest if trial.is_reusable else None
            self._aside = trial.aside
        return bytes(ForkingPickler.dumps(self._aside)), pickle.PickleBuffer(rest)

    def forget(self) -> None:
        """Drop the cached pickle, so that a process that starts later gets a fresh pickle of the dataset."""
        self._rest = None
        self._aside = []


def load_factory(pickles: Pickles) -> HandlerFactory:
    """Rebuild the factory in the worker, from what `FactoryPickler.for_new_process` returned."""
    aside, rest = pickles
    _loaded_aside[:] = pickle.loads(aside)
    factory: HandlerFactory = pickle.loads(rest)
    _loaded_aside.clear()
    return factory


def _from_aside(number: int) -> object:
    return _loaded_aside[number]


class _TrialPickle:
    """Pickles a factory, and finds out whether other processes can load the same pickle.

    Some objects, such as locks and pipes, are pickled for one particular process. To detect them, this object stands in
    for `multiprocessing`'s handle of the process being started. `is_reusable` becomes False if the pickling uses that
    handle, or calls one of the reducers that `multiprocessing` has for such objects.
    """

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


class DeferredFactory:
    """A process argument that arrives as None, but pickles the factory as a side effect of being pickled itself.

    Locks and shared tensors can be pickled only while a process is starting. But `multiprocessing` writes the arguments
    to a pipe, and waits for ever if the child dies before it has read them. So the factory's pickle stays here, for the
    caller to `take` and send later.
    """

    def __init__(self, factory: FactoryPickler, mask: Iterable[int], held: Iterable[int]) -> None:
        """`mask` is the signals that this thread always blocks. `held` are blocked only while the process starts."""
        self._factory = factory
        self._mask = mask
        self._held = held
        self._pickled: Pickles | None = None

    def take(self) -> Pickles | None:
        """Return the pickles, if any were made, and drop them here so that their memory is freed once they are sent."""
        pickled = self._pickled
        self._pickled = None
        return pickled

    def __reduce__(self) -> tuple[Any, ...]:
        # Ctrl-C is blocked while the worker starts. Pickling a dataset can take long, so unblock it meanwhile.
        self._pickled = signals.call_masked(self._mask, self._factory.for_new_process)
        # The worker must inherit a block on the `_held` signals, to survive them while it starts. Block them again,
        # since `multiprocessing` unblocks SIGINT and SIGTERM if it has just started its resource tracker.
        signals.block(self._held)
        return type(None), ()


def with_calls(name: str, *calls: Call) -> str:
    """Return a process name whose unpickling runs `calls`, as a way to run code early in a spawned process.

    The name is unpickled before the process spends seconds on importing the main module. The pickle mentions nothing of
    this package, so the calls run before torch is imported, provided that they are standard library functions.
    """
    named = _NameWithCalls(name)
    named.calls = calls
    return named


class Call(NamedTuple):
    """A function call that is made by unpickling this object."""

    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _NameWithCalls(str):
    """A string whose unpickling runs `calls`, and then gives a plain string."""

    calls: tuple[Call, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((*self.calls, str(self)), -1)
