"""`loader.epochs(n)` and `loader.cycle()`: loops over epochs that start wherever a checkpoint has put the loader."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..settings import Settings
from .controller import Controller
from .lifecycle import IteratorId


class Handle(NamedTuple):
    """The parts of a loader that `epochs()` and `cycle()` use.

    They call the loader's `__iter__` and `set_epoch`, not just its controller, so that a subclass's overrides run.
    """

    batches: Iterable[Any]  # the loader itself
    set_epoch: Callable[[int], None]
    controller: Controller
    settings: Callable[[], Settings]


def epochs(loader: Handle, count: int) -> Iterator[int]:
    controller, manager = loader.controller, loader.controller.manager
    controller.begin_loop(loader.settings())
    epoch = manager.next_iterators_epoch
    while epoch < count:
        load_count = manager.load_count
        loader.set_epoch(epoch)
        with controller.body():
            yield epoch
        is_rolled_back = manager.load_count != load_count
        epoch = manager.next_iterators_epoch if is_rolled_back else epoch + 1


class OpenEpoch:
    """The epoch that `loader.cycle()` is reading. A loader's cycles share it, so each continues the previous one."""

    iterator: Iterator[Any] | None = None
    iterator_id: IteratorId | None = None

    def begin(self, loader: Handle) -> Iterator[Any]:
        """Open the loader's next epoch."""
        loader.set_epoch(loader.controller.manager.next_iterators_epoch)
        # Ask in advance for the id that the new iterator will get. It may not exist yet after `iter()`: a subclass's
        # `__iter__` may be a generator, which calls the base class's `__iter__` only at its first batch.
        self.iterator_id = loader.controller.expect_cycle()
        self.iterator = iter(loader.batches)
        return self.iterator

    def close(self) -> None:
        self.iterator = None


class Cycle(Iterator[Any]):
    """What `loader.cycle()` returns. Unlike a generator, it can go on after an error from the dataset was caught."""

    def __init__(self, loader: Handle, open_epoch: OpenEpoch) -> None:
        self._loader = loader
        self._open = open_epoch
        # The loader's count of `load_state_dict()` and `close()` calls, as of this cycle's first batch.
        self._generation: int | None = None
        self._before = loader.controller.manager.last_iterator_id
        loader.controller.add_cycle(self)

    def __next__(self) -> Any:
        self._join()
        for _ in range(2):  # Try the open epoch, and if it has no batch left, the next one.
            iterator = self._open.begin(self._loader) if self._open.iterator is None else self._open.iterator
            for batch in iterator:
                return batch
            self._open.close()
        empty = self._loader.controller.manager.epoch_number - 1
        raise ValueError(f"cycle() would never give a batch: epoch {empty} is empty. Check the dataset and drop_last")

    def _join(self) -> None:
        """Prepare for a fetch. Raise if `load_state_dict()` or `close()` was called since this cycle's last batch."""
        controller = self._loader.controller
        if self._generation is None:
            controller.begin_loop(self._loader.settings(), before_cycle=self._before)
            self._generation = controller.manager.described_iterator_id.generation
        iterator_id = controller.manager.described_iterator_id
        if iterator_id.generation != self._generation:
            raise RuntimeError(
                "this cycle began before load_state_dict() or close(), and is out of date; call loader.cycle() again"
            )
        # If `state_dict()` would now save the position of another iterator, such as a newer `iter(loader)`, drop the
        # cycle's iterator. The fetch then opens a new one.
        if self._open.iterator_id != iterator_id:
            self._open.close()
