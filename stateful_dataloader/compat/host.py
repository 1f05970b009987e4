"""The hooks for a library that holds the loader itself, and not a part of its data.

Such a library wraps or rebuilds a loader without telling it. So a host asks the garbage collector for the library's
objects. That takes some tens of milliseconds, and is done only around a loader's first batch.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar


class Host:
    """What the loader must do to resume exactly inside one library. No hook imports that library.

    `loader` is the `StatefulDataLoader`, which this package cannot import.
    """

    library: ClassVar[str] = ""  # its name in messages
    remedy: ClassVar[str] = ""  # what to do instead of saving a loader that the library has replaced
    # An attribute that the library reads from a loader only when it is about to build another in its place.
    probe: ClassVar[str | None] = None

    @classmethod
    def is_probing(cls) -> bool:
        """Whether a read of `probe` at this moment means that the loader is being replaced."""
        return False

    @classmethod
    def before_replacing(cls, loader: Any) -> None:
        """Called when such a read shows that `loader` is being replaced."""

    @classmethod
    def has_replaced(cls, loader: Any) -> bool:
        """Whether one of the library's loaders has taken the place of `loader`, which has given one batch at most."""
        return False

    @classmethod
    def before_first_save(cls, loader: Any) -> None:
        """Called at the start of a loader's first `state_dict()`, if it has never been iterated."""

    @classmethod
    def before_iter(cls, loader: Any) -> None:
        """Called at the start of the loader's `__iter__`."""


def instances_of(modules: Iterable[str], name: str) -> list[Any]:
    """Return the live instances of the class `name` in any of `modules` that has been imported."""
    kinds = tuple(kind for module in modules if (kind := getattr(sys.modules.get(module), name, None)))
    objects = gc.get_objects() if kinds else []
    found = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    return [each for each in objects if type(each) in found] if found else []


def even_if_frozen(search: Callable[[], list[Any]]) -> list[Any]:
    """Return `search()`. If that finds nothing, try again with the objects that `gc.freeze()` has hidden."""
    found = search()
    if found or not gc.get_freeze_count():
        return found
    gc.unfreeze()
    try:
        return search()
    finally:
        gc.freeze()
