"""The hooks for a library that holds the loader itself, and not a part of its data."""

from __future__ import annotations

from typing import Any, ClassVar


class Host:
    """What the loader must do to resume exactly inside one library. Each hook first checks that the library is there.

    `loader` is the `StatefulDataLoader`, which this package cannot import.
    """

    # The library's functions that build another loader in place of one that they are given, as `(module, function)`.
    replacers: ClassVar[tuple[tuple[str, str], ...]] = ()
    remedy: ClassVar[str] = ""  # what to do instead of saving a loader that one of those has replaced

    @classmethod
    def after_init(cls, loader: Any) -> None:
        """Called at the end of the loader's `__init__`."""

    @classmethod
    def before_iter(cls, loader: Any) -> None:
        """Called at the start of the loader's `__iter__`."""
