"""Data pipelines built from small steps, called nodes, each of which can be saved and resumed.

Chain the nodes, and loop over a `Loader` of the last one, or give that node to a `StatefulDataLoader` as its dataset.
The names, arguments and defaults are those of `torchdata.nodes`. A pipeline can be about 90 nodes deep.

Items that a node has buffered are part of its state, so shuffle before decoding, while items are small. An error from
`next()` costs only the item that caused it, unless it comes from a Python generator, which ends when it raises.

These random draws resume exactly:

- the draws of `Shuffler`, `MultiNodeWeightedSampler` and torch's samplers, within one release of torch;
- draws from a generator that a node's function or a wrapped iterable holds, such as `self.rng`. Three cases may not be
  exact, and are logged: a `ParallelMapper`'s workers draw from the generator, it is made only at first use, or the
  iterable's own `state_dict()` leaves it out. In a loader's dataset, the third case is found only if the last batch
  read from the iterable. A save warns if a generator is held both before and after a node that reads ahead. A load sets
  every generator that the function can reach, so keep the trainer's generators out of its reach. A node of your own
  must save its generators itself;
- the draws of a `ParallelMapper`'s function: from the global generators with process workers, and from
  `get_worker_info().generator` with thread workers;
- what a source without `state_dict()` draws from a global generator up to its first item, such as a shuffle at the top
  of `__iter__`, but only for the interrupted epoch;
- every draw in a `StatefulDataLoader`'s worker process, if no later node reads ahead.

No other draw from a global generator resumes, because the training loop draws from those generators too. A save logs a
warning if a `Mapper`'s function drew from one for its first item.

Anything else that a function keeps, such as a count, is saved only if the pipeline is a loader's dataset and the
function has a `state_dict()`.

Examples:
    >>> node = Batcher(Mapper(IterableWrapper("abcd"), str.upper), batch_size=2)
    >>> list(Loader(node))
    [['A', 'B'], ['C', 'D']]
"""

# The files, of which each imports only from those below it:
#
#   loader.py    `Loader`, which loops over a pipeline and checkpoints it
#   mixture.py   `Mixture`: exact shares, and sources that can change at a resume
#   mix.py       torchdata's weighted and round-robin mixers, and the stop rules of all three
#   batch.py     batching and unbatching
#   flow.py      filtering, truncating, repeating and shuffling
#   pack.py      packing token sequences into rows
#   sources.py   the nodes that wrap an iterable or a sampler
#   parallel.py  mapping and prefetching, in threads or processes
#   ahead.py     how a node that reads ahead saves only what it has delivered
#   cursor.py    how a position in a user's iterable is saved and found again
#   base.py      `BaseNode`, and the base classes of the built-in nodes
#   dataset.py   a pipeline as the dataset of a `StatefulDataLoader`
#   tallies.py   how much a pipeline has taken from each source of its mixtures
#   graph.py     walking a pipeline, and the hooks that a walk calls on built-in nodes
#   held.py      the generators that a user's function or iterable holds
#   format.py    a node's state, cheap snapshots of it, and the form in which it is saved

from ..protocols import Stateful
from .base import BaseNode
from .batch import Batcher, BatchStrategy, Collator, DynamicBatcher, TokenBudget, Unbatcher
from .dataset import PipelineDataset
from .flow import Cycler, Filter, Header, Shuffler
from .graph import T
from .loader import Loader
from .mix import MultiNodeRoundRobinSampler, MultiNodeWeightedSampler, StopCriteria
from .mixture import Mixture
from .pack import Packer
from .parallel import Compose, Mapper, ParallelMapper, PinMemory, Prefetcher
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
