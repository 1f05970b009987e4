"""The supported releases of each framework.

An integration checks the installed release when it is constructed, so that a run fails at its start and not at its
first resume.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable
from typing import NamedTuple

from ..introspection.probing import version_numbers


class Releases(NamedTuple):
    """The oldest and the newest tested release of one package."""

    package: str
    oldest: str
    newest: str

    @property
    def version(self) -> str:
        """The installed release. Reading this imports the package."""
        return str(importlib.import_module(self.package).__version__)

    def is_before(self, version: str) -> bool:
        """Whether the installed release is older than `version`."""
        return version_numbers(self.version) < version_numbers(version)

    def check(self, adapter: str, names: Iterable[str]) -> None:
        """Raise if the installed release is older than `oldest`, or lacks any of the `names` that `adapter` uses.

        `adapter` names the integration in the message. Each of `names` has the form `package.module:Class.method`.
        A release after `newest` is accepted if it has them all.
        """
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
