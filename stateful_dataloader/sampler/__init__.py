"""Samplers that can save and restore their position.

The loader resumes torch's samplers as they are. These add a shuffle in constant memory, a way to divide any sampler
among ranks, batching by length, and versions of torch's samplers that have a `state_dict` for your own code to call.
"""

# The docstring is part of the user's reference, so the map of the files is here.
#
#   permutation.py    PermutationSampler, and the computed shuffle that streams and views use too
#   sharded.py        ShardedSampler
#   token_budget.py   TokenBudgetSampler
#   global_order.py   how ShardedSampler gets one order on all ranks
#   random.py, batch.py, distributed.py   torch's samplers, with a state
#   counting.py       the base of the samplers whose state is an epoch and a count
#
# A user's checkpoint may hold a whole sampler, and a pickle names its class's module. So do not move these classes.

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
