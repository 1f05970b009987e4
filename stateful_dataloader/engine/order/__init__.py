"""The order of a map-style epoch. The loader seeks in the samplers that it knows, and iterates any other."""

from .batching import Batching, batching_of
from .iterated import IteratedReader, sampler_to_run, without_users_indices
from .reader import SamplerReader
from .samplers import is_bare, is_ours_or_torchs
from .seekable import SeekableReader
from .sharded import ShardedReader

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
