"""The program's global generators, which a dataset without workers shares with the model.

A trainer that reads ahead fetches batch k + 1, runs step k and then saves. To resume, that batch is fetched
again under the generators in the loader's state, and only then do they go on from where step k left them.
"""

from __future__ import annotations

from ..checkpoint.generators import GeneratorSet, global_generators

GENERATORS = GeneratorSet(global_generators())
