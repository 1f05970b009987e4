"""Makes every rank take the same number of steps in an epoch, however uneven their data.

Under DDP, a rank that leaves its loop early leaves the others waiting for its gradients for ever. So before each step
the ranks count how many of them still have a batch. If rank 0 has three batches and rank 1 has one:

                 rank 0 gets    rank 1 gets
    by default   a, b, c        x, None, None
    drop_rest    a              x
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from ..errors import StateError, logger
from ..loader import StatefulDataLoader
from .groups import Collectives, data_parallel_rank, process_group

if TYPE_CHECKING:
    from .groups import Group

T = TypeVar("T")

_END: Any = object()  # stands in for a batch once this rank has run out


def in_step(batches: Iterable[T], group: Group = None, *, drop_rest: bool = False) -> Iterator[T | None]:
    """Iterate over one epoch of `batches`, so that the loop ends on all ranks at the same step.

    A rank that has run out of batches gets None until every rank has run out, so no sample is lost. The cost is one
    small `all_reduce` for each step. If its tensor is on the CPU, it uses a gloo group of its own, so
    `dcp.async_save` can run meanwhile.

    To checkpoint such a loop, save a merged state, from `gather_state` or `DistributedState`. Load it without
    `skip_finished_epoch`, or each rank would decide for itself whether the epoch is over.

    Args:
        batches: This rank's loader.
        group: A process group or a one-dimensional mesh. By default, all processes.
        drop_rest: End the epoch as soon as one rank runs out. The other ranks read the batches that they have left,
            drop them, and log how many. After a change of world size late in an epoch, the epoch may end at once.
    """
    return InStep(batches, group, drop_rest)


class InStep(Iterator[T | None]):
    """The iterator that `in_step` returns. It lasts for one epoch.

    Lightning iterates the same object in every epoch, so `ExactResume` builds a new iterator from these attributes.
    """

    def __init__(self, batches: Iterable[T], group: Group, drop_rest: bool) -> None:
        self.batches = batches
        self.group = group
        self.drop_rest = drop_rest
        # Made at the first step, so that until then this object can be pickled, which a generator cannot.
        self._generator: Generator[T | None, None, None] | None = None

    def __next__(self) -> T | None:
        return next(self._steps())

    def close(self) -> None:
        """Leave the epoch, and let go of the loader's iterator."""
        self._steps().close()

    def _steps(self) -> Generator[T | None, None, None]:
        if self._generator is None:
            self._generator = one_epoch(self.batches, self.group, self.drop_rest)
        return self._generator


def one_epoch(
    batches: Iterable[T], group: Group, drop_rest: bool, before_dropping: Callable[[], object] | None = None
) -> Generator[T | None, None, None]:
    """Yield this rank's batches, and then None at each step until every rank has run out.

    With `drop_rest`, stop as soon as one rank runs out. On a rank that has batches left over, `before_dropping` is then
    called before they are read and dropped, so that `ExactResume` can save the loader as of the last step.
    """
    world_size = data_parallel_rank(group).world_size
    if world_size == 1:
        yield from batches
        return
    collectives = Collectives(process_group(group))
    iterator = iter(batches)
    _check_same_epoch(batches, collectives)
    needed = world_size if drop_rest else 1  # how many ranks must have a batch for the epoch to go on
    batch = next(iterator, _END)
    while True:
        [ranks_with_batch] = collectives.reduce([int(batch is not _END)])
        if ranks_with_batch < needed:
            break
        if batch is _END:
            yield None
        else:
            yield batch
            batch = next(iterator, _END)
    # Read the leftover batches too. A loader counts its epoch as finished only once it has been read to the end, and
    # all ranks must agree on which epoch comes next.
    if batch is not _END and before_dropping is not None:
        before_dropping()
    dropped = 0
    while batch is not _END:
        batch = next(iterator, _END)
        dropped += 1
    if dropped:
        logger.warning("Dropped this rank's last %d batches of the epoch, because another rank ran out.", dropped)


def _check_same_epoch(batches: object, collectives: Collectives) -> None:
    """Raise `StateError` on every rank unless the loaders of all ranks are in the same epoch."""
    epoch = batches._loader_progress().epoch if isinstance(batches, StatefulDataLoader) else 0
    last, negated_first = collectives.reduce([epoch, -epoch], dist.ReduceOp.MAX)
    first = -negated_first
    if first != last:
        raise StateError(
            f"the ranks are in different epochs, from {first} to {last}. A rank that had run out of data resumes an "
            "epoch ahead, unless the state is from gather_state or DistributedState and skip_finished_epoch is off"
        )
