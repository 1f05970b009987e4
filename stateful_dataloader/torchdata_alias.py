"""`replace_torchdata`: makes the names under `torchdata.stateful_dataloader` import ours."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import default_collate, default_convert

from .compat.torchdata import is_replaced_by
from .engine.worker.context import get_worker_info
from .loader import StatefulDataLoader
from .protocols import Stateful
from .sampler import BatchSampler, RandomSampler, StatefulDistributedSampler

_PACKAGE = "torchdata.stateful_dataloader"
_VERSION = "0.11.0"  # the release whose names these are
_PUBLIC: dict[str, list[Any]] = {
    _PACKAGE: [Stateful, StatefulDataLoader],
    f"{_PACKAGE}.sampler": [BatchSampler, RandomSampler, StatefulDistributedSampler],
    f"{_PACKAGE}.stateful": [Stateful],
    f"{_PACKAGE}.stateful_dataloader": [StatefulDataLoader, default_collate, default_convert, get_worker_info],
}
_TOO_LATE = (
    f"replace_torchdata() comes too late: {_PACKAGE} has been imported, so some code may hold its classes. "
    "Call it at the top of the script, before importing any library that uses torchdata"
)


def replace_torchdata() -> None:
    """Make `torchdata.stateful_dataloader` and its public modules name this package's classes, in this process.

    It is for libraries that import torchdata, and that you cannot edit. Call it before you import them:

    ```python
    import stateful_dataloader

    stateful_dataloader.replace_torchdata()
    ```

    torchdata need not be installed. If it is, its other modules, such as `torchdata.nodes`, stay its own. A second call
    does nothing.

    Raises:
        RuntimeError: torchdata's own loader has been imported already.
    """
    if _PACKAGE in sys.modules:
        if not is_replaced_by(StatefulDataLoader):
            raise RuntimeError(_TOO_LATE)
        return
    if importlib.util.find_spec("torchdata") is None:
        vars(_add_module("torchdata", is_package=True)).update(__version__=_VERSION)
        sys.meta_path.append(_Metadata())
    importlib.import_module("torchdata")
    for name, members in _PUBLIC.items():
        module = _add_module(name, is_package=name == _PACKAGE)
        vars(module).update({each.__name__: each for each in members}, __all__=[each.__name__ for each in members])
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)


def _add_module(name: str, is_package: bool) -> ModuleType:
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=is_package))
    return module


class _Metadata(importlib.metadata.Distribution):
    """Answers `importlib.metadata.version("torchdata")`, which Accelerate asks before it imports the loader."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: torchdata\nVersion: {_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)

    # These two make it a finder for `sys.meta_path`, of itself and of no module.

    def find_distributions(self, context: Any = None) -> list[_Metadata]:
        return [self] if getattr(context, "name", None) == "torchdata" else []

    def find_spec(self, *arguments: Any) -> None:
        return None
