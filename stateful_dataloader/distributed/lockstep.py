"""Makes every rank take the same number of steps, however uneven their data."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from ..errors import StateError, logger
from ..loader import StatefulDataLoader
from .groups import data_parallel_rank, process_group
from .own_group import OwnGroup

if TYPE_CHECKING:
    from .groups import Group

T = TypeVar("T")

_END: Any = object()


def in_step(batches: Iterable[T], group: Group = None, *, drop_rest: bool = False) -> Iterator[T | None]:
    """One epoch of `batches` that ends on all ranks at once, for one small `all_reduce` a step.

    A rank that has run out gets None until every rank has, so no sample is lost. Save a merged state, and load it
    without `skip_finished_epoch`, which each rank would decide for itself. On the CPU it uses a gloo group of its own,
    so `dcp.async_save` can run meanwhile.

    Args:
        batches: This rank's loader.
        group: A process group or a one-dimensional mesh. By default, all processes.
        drop_rest: Ends the epoch when one rank runs out. The others read what they have left, drop it, and log that.
            After a change of world size late in an epoch, that may be at once.
    """
    return InStep(batches, group, drop_rest)


class InStep(Generator[T | None, None, None]):
    """A generator that shows what it was made from, so that a trainer's adapter can make one for each epoch."""

    def __init__(self, batches: Iterable[T], group: Group, drop_rest: bool) -> None:
        self.batches = batches
        self.group = group
        self.drop_rest = drop_rest
        self._epoch: Generator[T | None, None, None] | None = None  # made late, since it cannot be pickled

    def send(self, value: None, /) -> T | None:
        return self._steps().send(value)

    def throw(self, *error: Any) -> T | None:
        return self._steps().throw(*error)

    def _steps(self) -> Generator[T | None, None, None]:
        if self._epoch is None:
            self._epoch = one_epoch(self.batches, self.group, self.drop_rest)
        return self._epoch


def one_epoch(
    batches: Iterable[T], group: Group, drop_rest: bool, before_dropping: Callable[[], object] | None = None
) -> Generator[T | None, None, None]:
    world_size = data_parallel_rank(group).world_size
    if world_size == 1:
        yield from batches
        return
    members = OwnGroup(process_group(group))
    iterator = iter(batches)
    _check_epoch(batches, members)
    needed = world_size if drop_rest else 1  # ranks with a batch, for the epoch to go on
    batch = next(iterator, _END)
    while True:
        [busy] = members.reduce([int(batch is not _END)])
        if busy < needed:
            break
        if batch is _END:
            yield None
        else:
            yield batch
            batch = next(iterator, _END)
    # Only an epoch that is read to its end counts as finished, and the ranks must agree on which comes next.
    if batch is not _END and before_dropping is not None:
        before_dropping()
    dropped = 0
    while batch is not _END:
        batch = next(iterator, _END)
        dropped += 1
    if dropped:
        logger.warning("Dropped this rank's last %d batches of the epoch, because another rank ran out.", dropped)


def _check_epoch(batches: object, members: OwnGroup) -> None:
    epoch = batches._loader_progress().epoch if isinstance(batches, StatefulDataLoader) else 0
    last, negated_first = members.reduce([epoch, -epoch], dist.ReduceOp.MAX)
    first = -negated_first
    if first != last:
        raise StateError(
            f"the ranks are in different epochs, from {first} to {last}. A rank that had run out of data resumes an "
            "epoch ahead, unless the state is from gather_state or DistributedState and skip_finished_epoch is off"
        )
