"""Every hook that the engine looks for on a dataset, a sampler or an iterator.

Users implement `Stateful` and `HasEpoch`. Through the other hooks, this package's own samplers, views, streams and
pipelines tell the engine what they can do, so that the engine need not import them. Those methods have private names,
because users subclass the classes that have them.

Each hook is a `Protocol`, followed by the function that detects it. Use that function, not `isinstance` or `hasattr`.
For example, `PermutationSampler` has `_order_in`, so `computes_order(sampler)` is true and a resume jumps straight to
its position. If a user's subclass overrides `__iter__`, the inherited `_order_in` may describe the wrong order.
`computes_order` is then false, and the loader iterates over that sampler as over any other.
"""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import torch

from .introspection.probing import attribute, has_method

# The attributes in which an object that has `set_epoch` may keep its epoch, in the order in which they are tried.
EPOCH_ATTRIBUTES = ("epoch", "_epoch", "current_epoch")

# Functions that are applied to a sample one after the other.
Functions = tuple[Callable[[Any], Any], ...]


# Hooks that users implement.


@runtime_checkable
class Stateful(Protocol):
    """A dataset, sampler or iterator that can save its position and go back to it. It need not inherit from this class.

    To resume, the loader calls `load_state_dict` on the dataset or sampler, calls `iter()` on it once, and then calls
    `load_state_dict` on the iterator. An object that is its own iterator is saved once, and restored after `iter()`.
    Each worker's copy of a dataset has its own state, and so has the dataset in the main process.
    """

    def state_dict(self) -> dict[str, Any]:
        """Return everything that decides the next item, as picklable values. The loader copies them at once.

        It may be called before `iter()`. If it raises at that point, or returns None at any time, the loader takes that
        to mean that there is nothing to save.
        """

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None:
        """Go back to the position at which `state_dict()` was called. The argument is a copy that you may keep."""


def is_stateful(value: object) -> bool:
    """Whether `value` implements `Stateful`. The loader calls the two methods in `engine.user_state`."""
    save = attribute(value, "state_dict")
    return (
        save is not None
        and _saves_position(save)
        and has_method(value, "load_state_dict")
        and not needs_arguments(save)
    )


def has_position(value: object) -> bool:
    """Whether `value.state_dict` saves a position in the data, rather than weights or tensors.

    Unlike `is_stateful`, this is also true if `state_dict` needs arguments or there is no `load_state_dict`.
    """
    return _saves_position(attribute(value, "state_dict"))


def _saves_position(save: object) -> bool:
    """Whether `save` is callable, and is not the `state_dict` of an optimizer, a model or a container of tensors."""
    if inspect.ismethod(save):
        owner = save.__self__
        return not isinstance(owner, torch.optim.Optimizer) and (
            not _saves_tensors(save.__func__) or _has_only_extra_state(owner)
        )
    return callable(save)


def _has_only_extra_state(owner: object) -> bool:
    """Whether `owner` is an `nn.Module` without parameters that saves a state through `get_extra_state`."""
    module = torch.nn.Module
    if not isinstance(owner, module) or type(owner).get_extra_state is module.get_extra_state:
        return False
    return next(module.parameters(owner), None) is None


@functools.lru_cache(maxsize=256)
def _saves_tensors(function: Callable[..., object]) -> bool:
    """Whether a `state_dict` function takes `keep_vars`, as those of `nn.Module` and tensor containers do."""
    return "keep_vars" in inspect.signature(function).parameters


def needs_arguments(method: object) -> bool:
    """Whether a bound method cannot be called without arguments. The loader cannot use such a `state_dict`."""
    return inspect.ismethod(method) and _needs_more_than_self(method.__func__)


@functools.lru_cache(maxsize=256)
def _needs_more_than_self(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return True
    return False


class HasEpoch(Protocol):
    """A dataset, a sampler or an object inside one that can be told the epoch, as torch's `DistributedSampler` can.

    Implemented by users, and by our samplers and streams. Called by `engine.user_state`, to pass on `loader.set_epoch`
    and to restore the epoch of a state.
    """

    def set_epoch(self, epoch: int, /) -> None: ...


def has_epoch(value: object) -> TypeGuard[HasEpoch]:
    return has_method(value, "set_epoch")


def read_epoch(value: object) -> int | None:
    """Return the epoch of `value`, or None unless it has `set_epoch` and an integer in one of `EPOCH_ATTRIBUTES`."""
    if has_epoch(value):
        for name in EPOCH_ATTRIBUTES:
            epoch = attribute(value, name)
            if isinstance(epoch, numbers.Integral):
                return int(epoch)
    return None


# How the hooks of our own classes are detected.


def _declares(value: object, hook: Callable[..., object], describes: str | None = None) -> bool:
    """Whether the class of `value` has a method with the name of `hook`.

    `describes` names a method that the hook makes a promise about, such as `__iter__`. If a subclass overrides that
    method and not the hook, the promise may no longer hold, and the result is False.

    Only classes are looked at, so a wrapper that forwards attributes is not mistaken for the object that it wraps.
    """
    for kind in type(value).__mro__:
        if hook.__name__ in vars(kind):
            return True
        if describes is not None and describes in vars(kind):
            return False
    return False


# Hooks of our samplers.


class FollowsLoader(Protocol):
    """A sampler class that the loader itself instantiates for `shuffle=True` with `seed=`.

    The user never calls `set_epoch` on such an instance, so the loader does. Implemented by `PermutationSampler`. Used
    by `engine.user_state` to advance its epoch, and by `engine.order` and the loader to recognise it.
    """

    def _follows_loader(self) -> bool:
        """Whether a loader made this sampler for itself, and so sets its epoch without being asked."""


def follows_loader(sampler: Any) -> bool:
    return _declares(sampler, FollowsLoader._follows_loader) and bool(sampler._follows_loader())


class CountsIndices(Protocol):
    """A sampler whose whole state is its epoch and the number of indices that it has yielded.

    The loader can then compute the order without iterating over the sampler, and keep the sampler's count up to date.
    Implemented by `CountingSampler`, the base of our samplers that have such a state. Called by `engine.order`.
    """

    def _start_count(self) -> int:
        """Begin an epoch, and return the position to begin at: that of a state loaded into the sampler, or else 0."""

    def _set_count(self, yielded: int) -> None:
        """Record that `yielded` indices of this epoch have been taken."""


def counts_indices(sampler: object) -> TypeGuard[CountsIndices]:
    return _declares(sampler, CountsIndices._start_count, describes="state_dict")


class ComputesOrder(Protocol):
    """A shuffling sampler that can compute the index at any position of any epoch, so that a resume can seek.

    Implemented by `PermutationSampler`. Called by `engine.order`, and by a `ShardedSampler` that wraps it.
    """

    seed: int

    def __len__(self) -> int: ...

    def _order_in(self, epoch: int) -> Callable[[Sequence[int]], list[int]]:
        """Return a function that maps positions in `epoch` to the dataset indices at those positions."""


def is_ours_or_torchs(sampler: object) -> bool:
    """Whether the sampler's class is one of this package's or torch's, and not a user's subclass of one.

    Such a sampler always gives the same order under the same seeds and epoch.
    """
    return str(type(sampler).__module__).startswith(("torch.utils.data.", f"{__package__}.sampler."))


def computes_order(sampler: object) -> TypeGuard[ComputesOrder]:
    return _declares(sampler, ComputesOrder._order_in, describes="__iter__")


class SharesOrder(Protocol):
    """A distributed sampler that can build the order of indices for all ranks, of which each rank reads a slice.

    The loader does the slicing itself, and so can divide the rest of an epoch among another number of ranks.
    Implemented by `ShardedSampler`. Called by `engine.order`.
    """

    rank: int
    num_replicas: int
    pad: bool
    seed: int

    def _global_order(self, epoch: int) -> Any:
        """Return the `GlobalOrder` of `epoch`: the order of all ranks together."""


def shares_order(sampler: object) -> TypeGuard[SharesOrder]:
    return _declares(sampler, SharesOrder._global_order, describes="__iter__")


class KeepsOrder(Protocol):
    """A subclass of one of torch's samplers that overrides `__iter__`, but yields exactly what torch's class would.

    The loader can then compute the order as it does for torch's class. Implemented by our `BatchSampler` and
    `StatefulDistributedSampler`. Used by `engine.order`, through `order_of`.
    """

    def _same_order_as(self) -> type:
        """Return the torch sampler class that yields the same order as this sampler."""


def order_of(sampler: Any) -> object:
    """Return the `__iter__` function that decides the sampler's order, for comparing with those of torch's samplers.

    A subclass of a known sampler is thus recognised for as long as it does not override `__iter__`.
    """
    if _declares(sampler, KeepsOrder._same_order_as, describes="__iter__"):
        return sampler._same_order_as().__iter__
    return getattr(type(sampler), "__iter__", None)


# Hooks of our map-style datasets.


class LoopsOverItems(Protocol):
    """A dataset whose `__getitems__` may be just a loop over `__getitem__`.

    If so, the loader fetches the samples one by one, which lets it seed each sample and skip one that fails.
    Implemented by `View`. Called by `engine.worker`.
    """

    def _loops_over_items(self) -> bool:
        """Whether this instance's `__getitems__` only calls `__getitem__` for each index."""


def loops_over_items(dataset: Any) -> bool:
    hook = LoopsOverItems._loops_over_items
    return _declares(dataset, hook, describes="__getitems__") and bool(dataset._loops_over_items())


class SplitsLoading(Protocol):
    """A dataset that reads each sample from another dataset and then applies functions to it, and can separate the two.

    Under `threads_per_worker`, several reads run at once in threads, but the functions run one sample after another,
    since they may draw random numbers. Implemented by `View`. Called by `engine.worker`.
    """

    def _source_of(self, index: Any) -> tuple[Any, int, Functions]:
        """Return the dataset that the sample `index` is read from, its index there, and the functions to apply."""

    def _source_of_many(self, indices: Sequence[Any]) -> tuple[Callable[[], Any], Functions]:
        """Return a function that reads all of `indices` in one call, and the functions to apply to each sample."""


def splits_loading(dataset: object) -> TypeGuard[SplitsLoading]:
    hook = SplitsLoading._source_of
    return _declares(dataset, hook, describes="__getitem__") and _declares(dataset, hook, describes="__getitems__")


# Hooks of our streams and pipelines.


class BecomesStream(Protocol):
    """A pipeline of nodes, which must be wrapped in an `IterableDataset` before a loader can read it.

    Implemented by `BaseNode` and `nodes.Loader`. Called by `StatefulDataLoader` and `Partitioned` on their argument.
    """

    def _as_stream(self, seed: int) -> Any: ...


def as_stream(dataset: Any, seed: int) -> Any:
    """Return a pipeline wrapped as a dataset, and any other `dataset` as it is."""
    return dataset._as_stream(seed) if _declares(dataset, BecomesStream._as_stream) else dataset


class KeepsParts(Protocol):
    """Marks a dataset that itself saves the states, and sets the epochs, of the objects inside it.

    So as not to do either twice, the loader saves nothing from inside such a dataset except its random generators.
    Implemented by `PipelineDataset`. Looked for by `engine.user_state`.
    """

    def _has_stateful_source(self) -> bool:
        """Whether the pipeline reads from an object with a `state_dict()`, which may carry state between epochs."""


def keeps_its_parts(dataset: object) -> TypeGuard[KeepsParts]:
    return hasattr(type(dataset), KeepsParts._has_stateful_source.__name__)


class SeedsByRank(Protocol):
    """Marks a source that has `rank` and `world_size` attributes only to derive its seed, and does not split its data.

    `Partitioned` and `ShardedStream` refuse a stream that splits by rank, and this mark exempts it. Implemented by
    `MultiNodeWeightedSampler`. Looked for by `streams`; the method is never called.
    """

    def _only_seeds_by_rank(self) -> None: ...


def only_seeds_by_rank(source: object) -> bool:
    return _declares(source, SeedsByRank._only_seeds_by_rank)


class ChecksState(Protocol):
    """A stream that can tell whether its iterator will accept a state, without reading any data.

    A state that does not fit then fails in `load_state_dict`, not later in a worker. Implemented by `ShardedStream` and
    `PipelineDataset`. Called by `checkpoint.validation`, and by a node that wraps the stream.
    """

    def _check_state(self, state: Any, is_replayed: bool) -> list[str]:
        """Raise `StateError` if the iterator cannot load `state`. Otherwise describe each harmless change to the data.

        An example is appended shards. `is_replayed` says that the resume must make the batches that came after `state`
        again, exactly as they were, so fewer changes are harmless.
        """


def checks_state(dataset: object) -> TypeGuard[ChecksState]:
    return _declares(dataset, ChecksState._check_state, describes="__iter__")


class Sharding(NamedTuple):
    """Everything that decides the order of a `ShardedStream`, apart from the epoch."""

    shards: int  # the number of shards
    checksum: int  # a checksum of the shards, in their order
    shuffle: bool
    seed: int
    buffer_size: int
    # The checksum of the shards without their common root, so that a moved folder is recognised. 0 if it is unknown.
    names: int = 0


class Reshardable(Protocol):
    """A stream whose only state is its iterator's record of the shards still to be read, a `WorkerShards`.

    The rest of an epoch can therefore be divided among other ranks or workers, and nothing carries over to the next
    epoch. Implemented by `ShardedStream`. Used through `sharding_of` by `checkpoint`, to check and reshard a state, and
    by the engine and `nodes`.
    """

    def _describe_shards(self, count: int = 0) -> Sharding:
        """Return how the stream is split and shuffled, or with `count`, how its first `count` shards would be.

        If the first `count` shards match a saved state's `Sharding`, the list has only been appended to since the save.
        """


def sharding_of(dataset: Any, count: int = 0) -> Sharding | None:
    """Return the `Sharding` of a `Reshardable` stream, or None for any other dataset.

    A subclass that adds a `state_dict()` has state besides its shards, and gets None too.
    """
    if not _declares(dataset, Reshardable._describe_shards, describes="__iter__") or is_stateful(dataset):
        return None
    sharding: Sharding = dataset._describe_shards(count)
    return sharding


# Hooks of our streams' iterators.


class TakesBack(Protocol):
    """An iterator that can go on after it has raised in mid-batch, and be handed back that batch's earlier samples.

    If the third sample of a batch raises, the first two are handed back and yielded again, so they are not lost.
    Implemented by the iterators of `ShardedStream` and `PipelineDataset`, and by `TextLines`, `JsonLines` and
    `ParquetRows`. Called by `engine.worker`.
    """

    def _take_back(self, samples: list[Any]) -> None:
        """Yield `samples` again, before any others, because the batch that they were read for has failed."""


def takes_back(iterator: object) -> TypeGuard[TakesBack]:
    return _declares(iterator, TakesBack._take_back, describes="__next__")


class ReportsProgress(Protocol):
    """An iterator that can say how far it has got, cheaply enough to be asked after every batch.

    Implemented by the iterator of `ShardedStream`. Called by `engine.worker`.
    """

    def _progress(self) -> tuple[int, int]:
        """Return `(counter, mark)`.

        `counter` changes whenever the worker should call the iterator's `state_dict()`, as when a shard begins or ends.
        `mark` is the exact position: the numbers of shards begun and samples yielded, packed into one integer. It is
        saved after every batch, even when `state_dict()` is not called.
        """


def reports_progress(iterator: object) -> TypeGuard[ReportsProgress]:
    return _declares(iterator, ReportsProgress._progress)


class KeepsTallies(Protocol):
    """An iterator over a pipeline with a `Mixture`, which can cheaply say after every batch how much each source gave.

    Implemented by the iterator of `PipelineDataset`. Called by `engine.worker`, which keeps the counts in the state.
    """

    def _tallies(self) -> dict[str, Any]:
        """Return how many items, tokens and epochs a `Mixture` has taken from each source, by the source's name."""


def keeps_tallies(iterator: object) -> TypeGuard[KeepsTallies]:
    return _declares(iterator, KeepsTallies._tallies)
