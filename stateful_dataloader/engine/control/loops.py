"""The loops over epochs that a loader offers, which start wherever a checkpoint has put it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..settings import Settings
from .controller import Controller
from .lifecycle import IteratorId


class Handle(NamedTuple):
    """What a loop needs of its loader."""

    batches: Iterable[Any]
    set_epoch: Callable[[int], None]
    controller: Controller
    settings: Callable[[], Settings]


def epochs(loader: Handle, count: int) -> Iterator[int]:
    controller = loader.controller
    controller.begin_loop(loader.settings())
    epoch = controller.next_iterators_epoch
    while epoch < count:
        loads = controller.loads
        loader.set_epoch(epoch)
        with controller.body():
            yield epoch
        is_rolled_back = controller.loads != loads
        epoch = controller.next_iterators_epoch if is_rolled_back else epoch + 1


class OpenEpoch:
    """The iterator that all of a loader's cycles share, so that a new one goes on where the last has stopped."""

    iterator: Iterator[Any] | None = None
    iterator_id: IteratorId | None = None


class Cycle(Iterator[Any]):
    """It never ends. A dataset's error costs one `next()`, as it does in a loop over one epoch."""

    def __init__(self, loader: Handle, open_epoch: OpenEpoch) -> None:
        self._loader = loader
        self._open = open_epoch
        self._generation: int | None = None
        self._before = loader.controller.last_iterator_id
        loader.controller.cycles.add(self)

    def __next__(self) -> Any:
        self._join()
        for _ in range(2):  # the rest of one epoch, and the next
            iterator = self._begin_epoch() if self._open.iterator is None else self._open.iterator
            for batch in iterator:
                return batch
            self._open.iterator = None
        empty = self._loader.controller.epoch - 1
        raise ValueError(f"cycle() would never give a batch: epoch {empty} is empty. Check the dataset and drop_last")

    def _join(self) -> None:
        controller = self._loader.controller
        if self._generation is None:
            controller.begin_loop(self._loader.settings(), before_cycle=self._before)
            self._generation = controller.iterator_id.generation
        iterator_id = controller.iterator_id
        if iterator_id.generation != self._generation:
            raise RuntimeError(
                "this cycle began before load_state_dict() or close(), and is out of date; call loader.cycle() again"
            )
        if self._open.iterator_id != iterator_id:  # The state has gone to another iterator meanwhile.
            self._open.iterator = None

    def _begin_epoch(self) -> Iterator[Any]:
        loader = self._loader
        loader.set_epoch(loader.controller.next_iterators_epoch)
        # A subclass's `__iter__` may take the ticket only at its first batch.
        self._open.iterator_id = loader.controller.expect_cycle()
        self._open.iterator = iter(loader.batches)
        return self._open.iterator
