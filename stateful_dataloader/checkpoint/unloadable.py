"""Names what a state holds that plain `torch.load` will refuse, while there is still time to change it."""

from __future__ import annotations

import io
import warnings
from typing import Any

import torch

from ..probing import unless_it_raises
from .values import foreign_parts


class UnloadableCheck:
    """It warns once for each class, at the first save that holds one."""

    def __init__(self) -> None:
        self._tried: set[type] = set()

    def warn_of(self, packed: Any) -> None:
        untried = {type(part): part for part in foreign_parts(packed) if type(part) not in self._tried}
        self._tried.update(untried)
        refused = [kind for kind, part in untried.items() if not unless_it_raises(False, _loads, part)]
        if refused:
            names = ", ".join(sorted(f"{kind.__module__}.{kind.__qualname__}" for kind in refused))
            warnings.warn(
                f"Plain torch.load will refuse this state, because it holds {names}. Save plain values instead, or "
                "allow that with torch.serialization.add_safe_globals, or load with weights_only=False.",
                stacklevel=3,
            )


def _loads(value: object) -> bool:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    torch.load(file, weights_only=True)
    return True
