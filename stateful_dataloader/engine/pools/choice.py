"""Chooses between the two pools of processes."""

from __future__ import annotations

import os
import sys
from typing import Any

from .pool import HandlerFactory
from .portable import PortablePool
from .processes import ProcessPool

_VARIABLE = "STATEFUL_DATALOADER_TRANSPORT"


def start_processes(factory: HandlerFactory, count: int, context: Any) -> ProcessPool[Any]:
    transport = os.environ.get(_VARIABLE) or "auto"
    if transport not in ("auto", "portable"):
        raise ValueError(f'{_VARIABLE} must be "auto" or "portable", got {transport!r}')
    if transport == "portable" or sys.platform != "linux":
        return PortablePool(factory, count, context)
    from .linux import LinuxPool

    return LinuxPool(factory, count, context)
