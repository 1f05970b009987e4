"""The seam for other libraries' datasets. The adapters themselves are in `compat`, which the engine never imports."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..checkpoint.records import Orders
from ..ranks import Rank


class StateAdapter:
    """What one library needs in order to resume exactly. There is one for each copy of each user's object.

    That object, the target, may be the library's, may hold some of the library's, or may have nothing to do with it.
    The defaults are right for the last case.
    """

    def __init__(self, target: Any) -> None:
        self._target = target

    @staticmethod
    def rank_of(value: object) -> Rank | None:
        """The share of the data that one of the library's streams or samplers reads."""
        return None

    # What it says of the target's own state:

    def starts_afresh(self) -> bool:
        """That state means nothing between two epochs."""
        return False

    def shows_last_epoch(self) -> bool:
        """That state has yet to move in this epoch, so it cannot be used yet."""
        return False

    def why_replayed(self) -> str | None:
        """Why that state cannot say where in an epoch the target is, if so."""
        return None

    def why_distrusted(self) -> str | None:
        """Why the library's installed release may not go on rightly from such a state, if so."""
        return None

    def why_unrepeatable(self) -> str | None:
        """Why a replay will give other data, if that is known."""
        return None

    def splits_by_worker(self) -> bool:
        """The target is the library's, and takes its share by torch's `get_worker_info()`."""
        return False

    def why_split_by_rank(self) -> str | None:
        """How it takes its rank's share by asking the process group, and so without showing a rank, if it does."""
        return None

    def replay_remedies(self) -> str | None:
        """What to tell the user when a replay has given other data."""
        return None

    def read_epochs(self) -> dict[str, int]:
        """Counts of epochs that lie inside the target and that its state leaves out, by their paths from it."""
        return {}

    def write_epochs(self, epochs: dict[str, int]) -> None:
        """Set those of the counts that are this library's."""

    def read_orders(self) -> Orders:
        """Of the target's shards, where the library has shuffled them as it was built, perhaps with no seed."""
        return ()

    def write_orders(self, orders: Orders) -> None:
        """Put the same shards in those orders."""

    # What it is told:

    def look_again(self) -> None:
        """The target may have opened more streams."""

    def in_worker(self) -> None:
        """The target is a worker's copy."""

    def before_epoch(self) -> None:
        """An epoch is about to start from its beginning."""

    def at_boundary(self) -> None:
        """The target stands between two epochs."""

    def after_load(self) -> None:
        """The target's `load_state_dict`, or its iterator's, has just been called."""

    def after_end(self) -> None:
        """The target's iterator is exhausted."""

    # For a library whose datasets torch's loader shards and seeds:

    def is_sharded_by_loader(self) -> bool:
        """If so, it also gets a seed in each epoch that is the same on all ranks."""
        return False

    def shard(self, worker: int, num_workers: int, rank: Rank) -> None:
        """Called once in each worker."""

    def agree_on_seed(self, seed: int) -> int:
        """Called in the main process, with this rank's draw."""
        return seed

    def apply_seed(self, seed: int) -> None:
        """Called in each worker, in each epoch."""


AdapterTypes = Sequence[type[StateAdapter]]


class AllAdapters(StateAdapter):
    """Several adapters as one. Each is told everything, and the first that has an answer gives it."""

    def __init__(self, target: Any, kinds: AdapterTypes) -> None:
        super().__init__(target)
        self._adapters = [kind(target) for kind in kinds]

    def starts_afresh(self) -> bool:
        return any(adapter.starts_afresh() for adapter in self._adapters)

    def shows_last_epoch(self) -> bool:
        return any(adapter.shows_last_epoch() for adapter in self._adapters)

    def why_replayed(self) -> str | None:
        return _first(adapter.why_replayed() for adapter in self._adapters)

    def why_distrusted(self) -> str | None:
        return _first(adapter.why_distrusted() for adapter in self._adapters)

    def why_unrepeatable(self) -> str | None:
        return _first(adapter.why_unrepeatable() for adapter in self._adapters)

    def splits_by_worker(self) -> bool:
        return any(adapter.splits_by_worker() for adapter in self._adapters)

    def why_split_by_rank(self) -> str | None:
        return _first(adapter.why_split_by_rank() for adapter in self._adapters)

    def replay_remedies(self) -> str | None:
        return _first(adapter.replay_remedies() for adapter in self._adapters)

    def read_epochs(self) -> dict[str, int]:
        epochs: dict[str, int] = {}
        for adapter in self._adapters:
            epochs |= adapter.read_epochs()
        return epochs

    def write_epochs(self, epochs: dict[str, int]) -> None:
        for adapter in self._adapters:
            adapter.write_epochs(epochs)

    def read_orders(self) -> Orders:
        return next(filter(None, (adapter.read_orders() for adapter in self._adapters)), ())

    def write_orders(self, orders: Orders) -> None:
        for adapter in self._adapters:
            adapter.write_orders(orders)

    def look_again(self) -> None:
        for adapter in self._adapters:
            adapter.look_again()

    def in_worker(self) -> None:
        for adapter in self._adapters:
            adapter.in_worker()

    def before_epoch(self) -> None:
        for adapter in self._adapters:
            adapter.before_epoch()

    def at_boundary(self) -> None:
        for adapter in self._adapters:
            adapter.at_boundary()

    def after_load(self) -> None:
        for adapter in self._adapters:
            adapter.after_load()

    def after_end(self) -> None:
        for adapter in self._adapters:
            adapter.after_end()

    def is_sharded_by_loader(self) -> bool:
        return any(adapter.is_sharded_by_loader() for adapter in self._adapters)

    def shard(self, worker: int, num_workers: int, rank: Rank) -> None:
        for adapter in self._adapters:
            adapter.shard(worker, num_workers, rank)

    def agree_on_seed(self, seed: int) -> int:
        for adapter in self._adapters:
            seed = adapter.agree_on_seed(seed)
        return seed

    def apply_seed(self, seed: int) -> None:
        for adapter in self._adapters:
            adapter.apply_seed(seed)


def _first(answers: Iterable[str | None]) -> str | None:
    return next(filter(None, answers), None)
