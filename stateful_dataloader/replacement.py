"""Notices a loader whose state cannot be right, because the training's batches do not come through it.

That happens in two ways. A library *replaces* the loader by one that it builds from the same dataset, as
`accelerator.prepare(loader)` does. Or a subclass's `__iter__` *bypasses* ours, and takes its batches from elsewhere.
Neither is a fault until the loader is saved, as a validation loader never is. So only `state_dict()` raises.
"""

from __future__ import annotations

import functools
import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from .compat import HOSTS
from .compat.host import Host
from .engine.control.manager import EpochManager
from .errors import StateError

_REPLACED = "{0} has replaced this loader by one of its own, so {1}. {2}"
_TORCHS_ITERATOR = (
    "{0}._get_iterator() returns one of torch's iterators, whose batches are not counted. "
    "Return super()._get_iterator(), or a wrapper around it"
)
_BYPASSED = (
    "{0}.__iter__ has never called super().__iter__(), so its batches are not counted. "
    "If it reads another loader, convert that one with make_stateful(), and save it"
)


class Usage:
    """What one loader knows of whether the training's batches come through it."""

    def __init__(self, manager: EpochManager) -> None:
        self.uses_torchs_iterator = False
        self._was_saved = False
        self._manager = manager
        self._replaced: tuple[str, str] | None = None  # the library that has replaced the loader, and its remedy
        self._batches_when_replaced = 0
        self._was_iterated = False  # whether a subclass's `__iter__` has been called
        self._generator: Callable[[], Any] = type(None)  # returns the generator that it last returned, or None

    def note_replaced(self, library: str, remedy: str) -> None:
        self._replaced = library, remedy
        self._batches_when_replaced = self._manager.meter.batches
        if self._manager.is_loaded:
            self.warn_of_lost_load()

    def note_iterated(self, batches: object) -> None:
        """Note that a subclass's `__iter__` has returned `batches`."""
        self._was_iterated = True
        inside = gc.get_referents(batches)  # The generator may be in a wrapper, such as `map`.
        generator = next(filter(inspect.isgenerator, [batches, *inside, *gc.get_referents(*inside)]), None)
        self._generator = type(None) if generator is None else weakref.ref(generator)

    def warn_of_lost_load(self) -> None:
        if replaced := self._replacement():
            self._manager.warn(_REPLACED.format(replaced[0], "its loaded state has no effect", replaced[1]) + ".")

    def before_save(self, loader: Any) -> None:
        """Raise `StateError` unless the state of `loader` describes the training."""
        manager = self._manager
        if manager.meter.batches <= 1:
            self._ask_hosts(loader)
        name = type(loader).__name__
        problem = None
        if replaced := self._replacement():
            problem = _REPLACED.format(replaced[0], "its state never moves", replaced[1])
        elif self.uses_torchs_iterator:
            problem = _TORCHS_ITERATOR.format(name)
        elif self._was_iterated and not self._manager.last_iterator_id.number and not self._has_yet_to_start():
            problem = _BYPASSED.format(name)
        if problem:
            raise StateError(f"no checkpoint can be taken: {problem}")

    def _ask_hosts(self, loader: Any) -> None:
        manager = self._manager
        is_new = not (self._was_saved or manager.last_iterator_id.number)
        self._was_saved = True
        for host in HOSTS:
            if is_new:
                host.before_first_save(loader)
            if manager.running_epoch() is None and not self._replaced and host.has_replaced(loader):
                self.note_replaced(host.library, host.remedy)

    def _replacement(self) -> tuple[str, str] | None:
        """Return `_replaced`, unless the script has since trained on this loader itself. A look does not count."""
        batches = self._manager.meter.batches - self._batches_when_replaced
        if self._replaced and (batches > 1 or (batches and self._manager.running_epoch())):
            self._replaced = None
        return self._replaced

    def _has_yet_to_start(self) -> bool:
        generator = self._generator()
        return generator is not None and inspect.getgeneratorstate(generator) == inspect.GEN_CREATED


def note_calls_of_iter(kind: type[Any]) -> None:
    """Wrap the `__iter__` of a subclass, so that the loader learns of each call."""
    own = vars(kind).get("__iter__")
    is_generator = inspect.isgeneratorfunction(kind.__iter__)

    @functools.wraps(kind.__iter__)
    def __iter__(loader: Any) -> Any:
        # An inherited method is looked up at each call, since a further subclass may put another before it.
        batches = super(kind, loader).__iter__() if own is None else own(loader)
        return loader._loader_iterated(batches, is_generator)

    kind.__iter__ = __iter__


class Probe:
    """A descriptor for an attribute that a library reads just before it replaces a loader. See `Host.probe`.

    To the library it is a plain attribute, which is missing until it is set.
    """

    def __init__(self, host: type[Host], name: str) -> None:
        self._host = host
        self._name = name

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: Any, kind: type | None = None) -> Any:
        host = self._host
        if loader is not None and host.is_probing() and loader._loader_replaced(host.library, host.remedy):
            host.before_replacing(loader)
        if loader is None or self._name not in vars(loader):
            raise AttributeError(self._name)
        return vars(loader)[self._name]


PROBES = {host.probe: Probe(host, host.probe) for host in HOSTS if host.probe}


def forget_probes(loader: object) -> None:
    """Delete what a library has stored on `loader` under the name of a probe."""
    for name in PROBES:
        vars(loader).pop(name, None)
