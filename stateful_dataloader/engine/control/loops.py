"""`loader.epochs(n)` and `loader.cycle()`: loops over epochs that start wherever a checkpoint has put the loader."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..settings import Settings
from .controller import Controller
from .lifecycle import IteratorId


class Handle(NamedTuple):
    """What `epochs()` and `cycle()` need of a loader. They call its own methods, which a subclass may override."""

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
    """The epoch that `loader.cycle()` is reading. It is shared, so a second `cycle()` goes on where the first was."""

    iterator: Iterator[Any] | None = None
    iterator_id: IteratorId | None = None

    def begin(self, loader: Handle) -> Iterator[Any]:
        """Open the loader's next epoch."""
        loader.set_epoch(loader.controller.manager.next_iterators_epoch)
        # Get the id first: a subclass's `__iter__` may be a generator, which calls ours only at its first batch.
        self.iterator_id = loader.controller.expect_cycle()
        self.iterator = iter(loader.batches)
        return self.iterator

    def close(self) -> None:
        self.iterator = None


class Cycle(Iterator[Any]):
    """What `loader.cycle()` returns. It is not a generator, because a dataset's error would end one for good."""

    def __init__(self, loader: Handle, open_epoch: OpenEpoch) -> None:
        self._loader = loader
        self._open = open_epoch
        self._generation: int | None = None  # noted at the first batch, to detect a later load or `close()`
        self._before = loader.controller.manager.last_iterator_id
        loader.controller.add_cycle(self)

    def __next__(self) -> Any:
        self._join()
        for _ in range(2):  # the rest of one epoch, and the next
            iterator = self._open.begin(self._loader) if self._open.iterator is None else self._open.iterator
            for batch in iterator:
                return batch
            self._open.close()
        empty = self._loader.controller.manager.epoch_number - 1
        raise ValueError(f"cycle() would never give a batch: epoch {empty} is empty. Check the dataset and drop_last")

    def _join(self) -> None:
        """Raise if the loader was loaded or closed since the last batch. Leave an epoch that is no longer current."""
        controller = self._loader.controller
        if self._generation is None:
            controller.begin_loop(self._loader.settings(), before_cycle=self._before)
            self._generation = controller.manager.described_iterator_id.generation
        iterator_id = controller.manager.described_iterator_id
        if iterator_id.generation != self._generation:
            raise RuntimeError(
                "this cycle began before load_state_dict() or close(), and is out of date; call loader.cycle() again"
            )
        if self._open.iterator_id != iterator_id:  # `state_dict()` now describes another iterator.
            self._open.close()
