"""One state for all ranks, which loads on any number of them."""

from .gather import DistributedState, gather_state
from .groups import data_parallel_rank
from .lockstep import in_step
from .merge import merge_states

__all__ = ["DistributedState", "data_parallel_rank", "gather_state", "in_step", "merge_states"]
