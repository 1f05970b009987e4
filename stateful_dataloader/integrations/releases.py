"""The releases of each framework that its adapter works with, and the check that it makes when it is constructed."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable
from typing import NamedTuple

from ..introspection.probing import release_of


class Releases(NamedTuple):
    """A release after `newest` is accepted too, for as long as it has all the names that the adapter uses."""

    package: str
    oldest: str
    newest: str

    @property
    def version(self) -> str:
        return str(importlib.import_module(self.package).__version__)

    def is_before(self, version: str) -> bool:
        return release_of(self.version) < release_of(version)

    def check(self, adapter: str, names: Iterable[str]) -> None:
        """`names` are like `package.module:Class.method`."""
        found = f"{adapter} supports {self.package} {self.oldest} to {self.newest}, and found {self.version}"
        remedy = f"Run: pip install '{self.package}>={self.oldest},<={self.newest}'"
        if self.is_before(self.oldest):
            raise RuntimeError(f"{found}. {remedy}")
        for name in names:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise RuntimeError(f"{found}, which lacks {name.replace(':', '.')}. {remedy}") from error


ACCELERATE = Releases("accelerate", "1.1", "1.16.0")
TRANSFORMERS = Releases("transformers", "4.46", "5.27.1")
LIGHTNING = (Releases("lightning", "2.2", "2.6.6"), Releases("pytorch_lightning", "2.2", "2.6.6"))
