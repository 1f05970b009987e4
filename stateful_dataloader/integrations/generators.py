"""The program's global generators, which a dataset without workers shares with the model.

A trainer that reads ahead fetches batch k + 1, runs step k and then saves. To resume, that batch is fetched
again under the generators in the loader's state, and only then do they go on from where step k left them.
"""

from __future__ import annotations

from typing import Any

from ..checkpoint.codec import decode, encode
from ..checkpoint.generators import GeneratorSet, global_generators
from ..checkpoint.records import Saved

GENERATORS = GeneratorSet(global_generators())


def rewound(state: dict[str, Any], fetches: int) -> dict[str, Any]:
    """A state from `after_batch`, with its generators as they were that many fetches later, and not as they are now.

    It is for a trainer that will take the steps since then again, and so will draw again what they drew.
    """
    [checkpoint] = decode(state).checkpoints
    if len(checkpoint.read_ahead) <= fetches:
        return state
    rng = checkpoint.rng._replace(generators=checkpoint.rng.generators | checkpoint.read_ahead[fetches])
    return encode(Saved((checkpoint._replace(rng=rng, read_ahead=checkpoint.read_ahead[:fetches]),)))
