"""Samplers that can save and restore their place."""

from .batch import BatchSampler
from .distributed import StatefulDistributedSampler
from .permutation import PermutationSampler
from .random import RandomSampler
from .sharded import ShardedSampler
from .token_budget import TokenBudgetSampler

__all__ = [
    "BatchSampler",
    "PermutationSampler",
    "RandomSampler",
    "ShardedSampler",
    "StatefulDistributedSampler",
    "TokenBudgetSampler",
]
