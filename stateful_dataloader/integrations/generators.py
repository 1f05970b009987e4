"""The program's global generators, which the adapters save for the model's sake."""

from __future__ import annotations

from ..checkpoint.generators import GlobalGenerators

GENERATORS = GlobalGenerators()
