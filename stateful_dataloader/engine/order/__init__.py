"""The order of a map-style epoch. The loader seeks in the samplers that it knows, and iterates any other."""

from .batching import Batching, SamplerReader, batching_of
from .iterated import IteratedReader, sampler_to_run, without_users_indices
from .known_samplers import is_bare, is_ours_or_torchs
from .seekable import SeekableReader, ShardedReader

__all__ = [
    "Batching",
    "IteratedReader",
    "SamplerReader",
    "SeekableReader",
    "ShardedReader",
    "batching_of",
    "is_bare",
    "is_ours_or_torchs",
    "sampler_to_run",
    "without_users_indices",
]
