"""Pipelines built from small nodes, each of which can save its place and go back to it.

Chain the nodes, and loop over a `Loader` of the last one, or give that node to a `StatefulDataLoader` as its dataset.
The names, arguments and defaults are those of `torchdata.nodes`.

Items that a node holds are part of the state, so shuffle before decoding. An error from `next()` costs only the item
that caused it, unless the source is a generator. A pipeline can be about 90 nodes deep.

These random draws resume exactly:

- those of `Shuffler`, the weighted mixture and torch's samplers, within one release of torch;
- those of a `ParallelMapper`'s function: in a process from the global generators, and in a thread from
  `get_worker_info().generator`;
- those of a source without state, from a global generator, up to its first item, but only in the interrupted epoch;
- any in a `StatefulDataLoader`'s process worker, if no later node reads ahead.

No other draw from a global generator does, since those belong to the trainer.

Examples:
    >>> node = Batcher(Mapper(IterableWrapper("abcd"), str.upper), batch_size=2)
    >>> list(Loader(node))
    [['A', 'B'], ['C', 'D']]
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
