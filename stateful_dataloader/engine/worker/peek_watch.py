"""What can be told about a user's function from its code, where its effects cannot be seen."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator

_GENERATOR_READERS = frozenset({"initial_seed", "get_rng_state", "fork_rng", "get_state", "getstate"})
_GENERATOR_OWNERS = frozenset({"random", "torch", "default_generator"})


class PeekWatch:
    """Code may use a global generator and leave it as it was: through its seed, or by putting its state back."""

    def __init__(self) -> None:
        self.has_peeked = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The functions that this thread calls meanwhile. Some of NumPy's report no call, so names are looked for."""
        if sys.getprofile() is not None:  # A profiler's hook could not be put back.
            yield
            return
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _note(self, frame: types.FrameType, event: str, argument: object) -> None:
        if event == "call":
            names = frame.f_code.co_names
            self.has_peeked |= not (_GENERATOR_READERS.isdisjoint(names) or _GENERATOR_OWNERS.isdisjoint(names))
