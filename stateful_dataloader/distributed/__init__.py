"""Checkpoints for jobs with several ranks: one merged state for all ranks, which can load on another world size."""

# merge.py     makes that state: `gather_state`, `DistributedState` and `merge_states`.
# lockstep.py  has `in_step`, which gives ranks with uneven data the same number of steps.
# groups.py    has `data_parallel_rank`, and the collectives that the other two files use.

from .groups import data_parallel_rank
from .lockstep import in_step
from .merge import DistributedState, gather_state, merge_states

__all__ = ["DistributedState", "data_parallel_rank", "gather_state", "in_step", "merge_states"]
