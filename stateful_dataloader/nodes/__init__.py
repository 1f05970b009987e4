"""Pipelines built from small nodes, each of which can save its place and go back to it.

The names, arguments and defaults are those of `torchdata.nodes`. Workers, transport and saved values are the
loader's own.
"""

from ..protocols import Stateful
from .base import BaseNode, T
from .batch import Batcher, BatchStrategy, Collator, DynamicBatcher, TokenBudget, Unbatcher
from .dataset import PipelineDataset
from .flow import Cycler, Filter, Header
from .loader import Loader
from .map import Compose, Mapper, ParallelMapper
from .mix import MultiNodeRoundRobinSampler, MultiNodeWeightedSampler, StopCriteria
from .mixture import Mixture
from .pack import Packer
from .prefetch import PinMemory, Prefetcher
from .shuffle import Shuffler
from .sources import IterableWrapper, MapStyleWrapper, SamplerWrapper
from .tallies import mixture_counts

__all__ = [
    "BaseNode",
    "BatchStrategy",
    "Batcher",
    "Collator",
    "Compose",
    "Cycler",
    "DynamicBatcher",
    "Filter",
    "Header",
    "IterableWrapper",
    "Loader",
    "MapStyleWrapper",
    "Mapper",
    "Mixture",
    "MultiNodeRoundRobinSampler",
    "MultiNodeWeightedSampler",
    "Packer",
    "ParallelMapper",
    "PinMemory",
    "PipelineDataset",
    "Prefetcher",
    "SamplerWrapper",
    "Shuffler",
    "Stateful",
    "StopCriteria",
    "T",
    "TokenBudget",
    "Unbatcher",
    "mixture_counts",
]
