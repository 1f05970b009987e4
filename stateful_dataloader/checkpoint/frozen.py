"""A user's state held as a pickle, so that nothing can change it afterwards."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

from ..transport import codec
from .equality import is_equal


@dataclass(frozen=True, slots=True)
class Frozen:
    """Only `freeze` makes the bytes, here or in a worker. They never come from, or go into, a saved state."""

    data: bytes

    def thaw(self) -> Any:
        return pickle.loads(self.data)

    def matches(self, other: Frozen | None) -> bool:
        """Equality of the values. Their pickles may differ in which equal parts are one object."""
        return other is not None and (self == other or is_equal(self.thaw(), other.thaw()))


def freeze(value: object) -> Frozen:
    return Frozen(codec.dumps(value))
