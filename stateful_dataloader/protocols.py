"""Every hook that the engine looks for on a dataset, a sampler or an iterator.

The first two are for users' objects. The rest are how this package's own samplers, streams and views tell the engine
what they can do, so that it need not import them. Their names are private, since users subclass those classes.
"""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import torch

from .introspection.probing import attribute, has_method

EPOCH_ATTRIBUTES = ("epoch", "_epoch", "current_epoch")


@runtime_checkable
class Stateful(Protocol):
    """A dataset, sampler or iterator that can say where it is, and go back there. It need not inherit from this.

    To resume, the loader restores the object, calls `iter()` once, and restores the iterator. An object that is its
    own iterator is saved once, and restored after `iter()`. Each worker's copy of a dataset has its own state, and so
    has the one in the main process.
    """

    def state_dict(self) -> dict[str, Any]:
        """All that decides the next item, as picklable values. The loader copies them at once.

        It may be called before `iter()`. An error there, or None at any time, means that there is no state.
        """

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None:
        """Go back to where `state_dict()` was called. The argument is a copy that is yours to keep."""


def is_stateful(value: object) -> bool:
    save = attribute(value, "state_dict")
    return (
        save is not None and _is_position(save) and has_method(value, "load_state_dict") and not needs_arguments(save)
    )


def has_position(value: object) -> bool:
    """It has a `state_dict()` that says where it is, even if only another protocol can call or load that."""
    return _is_position(attribute(value, "state_dict"))


def _is_position(save: object) -> bool:
    if inspect.ismethod(save):
        owner = save.__self__
        return not isinstance(owner, torch.optim.Optimizer) and (
            not _saves_tensors(save.__func__) or _adds_state(owner)
        )
    return callable(save)


def _adds_state(owner: object) -> bool:
    """A module without weights that has put a state of its own into torch's."""
    module = torch.nn.Module
    if not isinstance(owner, module) or type(owner).get_extra_state is module.get_extra_state:
        return False
    return next(module.parameters(owner), None) is None


@functools.lru_cache(maxsize=256)
def _saves_tensors(function: Callable[..., object]) -> bool:
    """Modules save weights, and the containers of tensors that imitate them save data. Both take this argument."""
    return "keep_vars" in inspect.signature(function).parameters


def needs_arguments(method: object) -> bool:
    """A `state_dict` that cannot be called bare belongs to some other protocol."""
    return inspect.ismethod(method) and _needs_more_than_self(method.__func__)


@functools.lru_cache(maxsize=256)
def _needs_more_than_self(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return True
    return False


class HasEpoch(Protocol):
    """A dataset or sampler that is told the epoch. It may show it in an attribute."""

    def set_epoch(self, epoch: int, /) -> None: ...


def has_epoch(value: object) -> TypeGuard[HasEpoch]:
    return has_method(value, "set_epoch")


def read_epoch(value: object) -> int | None:
    if has_epoch(value):
        for name in EPOCH_ATTRIBUTES:
            epoch = attribute(value, name)
            if isinstance(epoch, numbers.Integral):
                return int(epoch)
    return None


class FollowsLoader(Protocol):
    """A sampler that a loader may have made for itself, and then has to move from epoch to epoch."""

    def _follows_loader(self) -> bool: ...


def follows_loader(sampler: Any) -> bool:
    return _declares(sampler, FollowsLoader._follows_loader) and bool(sampler._follows_loader())


class CountsIndices(Protocol):
    """A sampler whose whole state is its epoch and a count, so the loader can do the counting for it."""

    def _start_count(self) -> int:
        """Begin an epoch. Returns the position that a loaded state asks it to begin at."""

    def _set_count(self, yielded: int) -> None: ...


def counts_indices(sampler: object) -> TypeGuard[CountsIndices]:
    return _declares(sampler, CountsIndices._start_count, speaks_for="state_dict")


class ComputesOrder(Protocol):
    """A shuffle that can give the index at any position of any epoch."""

    seed: int

    def __len__(self) -> int: ...

    def _order_in(self, epoch: int) -> Callable[[Sequence[int]], list[int]]: ...


def computes_order(sampler: object) -> TypeGuard[ComputesOrder]:
    return _declares(sampler, ComputesOrder._order_in, speaks_for="__iter__")


class SharesOrder(Protocol):
    """A sampler that gives its rank a slice of an order which it can build whole."""

    rank: int
    num_replicas: int
    pad: bool
    seed: int

    def _global_order(self, epoch: int) -> Any: ...


def shares_order(sampler: object) -> TypeGuard[SharesOrder]:
    return _declares(sampler, SharesOrder._global_order, speaks_for="__iter__")


class KeepsOrder(Protocol):
    """A subclass of one of torch's samplers whose own `__iter__` yields exactly what torch's does."""

    def _same_order_as(self) -> type: ...


def order_of(sampler: Any) -> object:
    """The `__iter__` that decides its order. So a subclass is known for as long as it leaves that alone."""
    if _declares(sampler, KeepsOrder._same_order_as, speaks_for="__iter__"):
        return sampler._same_order_as().__iter__
    return getattr(type(sampler), "__iter__", None)


class LoopsOverItems(Protocol):
    """A dataset whose `__getitems__` may be only a loop, in which case the loader seeds and skips single samples."""

    def _loops_over_items(self) -> bool: ...


def loops_over_items(dataset: Any) -> bool:
    hook = LoopsOverItems._loops_over_items
    return _declares(dataset, hook, speaks_for="__getitems__") and bool(dataset._loops_over_items())


Functions = tuple[Callable[[Any], Any], ...]


class SplitsLoading(Protocol):
    """A dataset whose items are read from others and then put through functions. Only the reads may overlap."""

    def _source_of(self, index: Any) -> tuple[Any, int, Functions]:
        """The dataset to read, the index there, and the functions."""

    def _source_of_many(self, indices: Sequence[Any]) -> tuple[Callable[[], Any], Functions]:
        """One read for them all, and the functions for each item of it."""


def splits_loading(dataset: object) -> TypeGuard[SplitsLoading]:
    hook = SplitsLoading._source_of
    return _declares(dataset, hook, speaks_for="__getitem__") and _declares(dataset, hook, speaks_for="__getitems__")


class KeepsParts(Protocol):
    """A dataset that saves the states of what it holds, and sets their epochs, in a way of its own."""

    def _keeps_its_parts(self) -> None: ...


def keeps_its_parts(dataset: object) -> bool:
    return hasattr(type(dataset), KeepsParts._keeps_its_parts.__name__)


class BecomesStream(Protocol):
    """A pipeline, which has to be wrapped to be a dataset."""

    def _as_stream(self, seed: int) -> Any: ...


def as_stream(dataset: Any, seed: int) -> Any:
    return dataset._as_stream(seed) if _declares(dataset, BecomesStream._as_stream) else dataset


class SeedsByRank(Protocol):
    """It shows a rank, but takes no share by it."""

    def _only_seeds_by_rank(self) -> None: ...


def only_seeds_by_rank(source: object) -> bool:
    return _declares(source, SeedsByRank._only_seeds_by_rank)


class ChecksState(Protocol):
    """A stream that can tell, without being read, whether its iterator will take a state."""

    def _check_state(self, state: Any, is_replayed: bool) -> list[str]:
        """Raises `StateError`, or says what has changed. `is_replayed` if batches since `state` will be made again."""


def checks_state(dataset: object) -> TypeGuard[ChecksState]:
    return _declares(dataset, ChecksState._check_state, speaks_for="__iter__")


class KeepsTallies(Protocol):
    """An iterator over mixtures, which can cheaply say how much they have given, after every batch."""

    def _tallies(self) -> dict[str, Any]: ...


def keeps_tallies(iterator: object) -> TypeGuard[KeepsTallies]:
    return _declares(iterator, KeepsTallies._tallies)


class Sharding(NamedTuple):
    """What decides the order of a stream of shards, apart from the epoch."""

    shards: int
    checksum: int
    shuffle: bool
    seed: int
    buffer_size: int
    names: int = 0  # the checksum without the shards' common root, or 0 if that is not known


class Reshardable(Protocol):
    """A stream whose only state is its iterator's `WorkerShards`.

    So what is left of an epoch can be shared out again, and nothing carries over from one epoch to the next.
    """

    def _describe_shards(self, count: int = 0) -> Sharding:
        """As it was when it had only its first `count` shards, if that is given."""


def sharding_of(dataset: Any, count: int = 0) -> Sharding | None:
    if not _declares(dataset, Reshardable._describe_shards, speaks_for="__iter__") or is_stateful(dataset):
        return None
    sharding: Sharding = dataset._describe_shards(count)
    return sharding


class TakesBack(Protocol):
    """An iterator that goes on after an error. The samples of the batch that failed are then not lost."""

    def _take_back(self, samples: list[Any]) -> None:
        """Give these again, before any others."""


def takes_back(iterator: object) -> TypeGuard[TakesBack]:
    return _declares(iterator, TakesBack._take_back, speaks_for="__next__")


class ReportsProgress(Protocol):
    """An iterator that can cheaply say how far it is, after every batch."""

    def _progress(self) -> tuple[int, int]:
        """A count that moves when it wants a snapshot, and a mark that is saved even when no snapshot is taken."""


def reports_progress(iterator: object) -> TypeGuard[ReportsProgress]:
    return _declares(iterator, ReportsProgress._progress)


def _declares(value: object, hook: Callable[..., object], speaks_for: str | None = None) -> bool:
    """Whether its class has the hook, and no subclass has since replaced the method that the hook `speaks_for`.

    Only classes are looked at, so a wrapper that forwards attributes does not pass for what it wraps.
    """
    for kind in type(value).__mro__:
        if hook.__name__ in vars(kind):
            return True
        if speaks_for is not None and speaks_for in vars(kind):
            return False
    return False
