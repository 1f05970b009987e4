"""Samplers that can save and restore their place."""

from .batch import BatchSampler
from .distributed import StatefulDistributedSampler
from .permutation import PermutationSampler
from .random import RandomSampler

__all__ = ["BatchSampler", "PermutationSampler", "RandomSampler", "StatefulDistributedSampler"]
