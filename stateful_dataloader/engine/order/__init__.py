"""Decides which indices each batch of a map-style dataset gets, in a way that can be saved and resumed.

For torch's samplers and this package's, the loader computes the order itself, so a resume can seek to any position. Any
other sampler is iterated, and a resume restores its state or replays it.

- `batching.py`: `SamplerReader`, the interface that the scheduler uses, and `Batching`, which groups indices.
- `known_samplers.py`: recognises the samplers whose order can be computed, and computes it.
- `seekable.py`: the readers for those samplers.
- `iterated.py`: the reader for all other samplers.

A *position* counts the indices that this rank's sampler gives in an epoch. A *place* counts them in the *global order*,
which all ranks share out. On rank 1 of 2, positions 0, 1 and 2 are places 1, 3 and 5.
"""

from .batching import Batching, SamplerReader, batching_of, torchs_batch_sampler
from .iterated import IteratedReader, sampler_to_run, without_users_indices
from .known_samplers import needs_no_search
from .seekable import SeekableReader, ShardedReader

__all__ = [
    "Batching",
    "IteratedReader",
    "SamplerReader",
    "SeekableReader",
    "ShardedReader",
    "batching_of",
    "needs_no_search",
    "sampler_to_run",
    "torchs_batch_sampler",
    "without_users_indices",
]
