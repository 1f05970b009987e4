"""The seam for other libraries' datasets. The adapters themselves are in `compat`, which the engine never imports."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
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

    def read_epochs(self) -> dict[str, int]:
        return {path: epoch for adapter in self._adapters for path, epoch in adapter.read_epochs().items()}

    def agree_on_seed(self, seed: int) -> int:
        for adapter in self._adapters:
            seed = adapter.agree_on_seed(seed)
        return seed


def _asking_each(name: str) -> Callable[..., Any]:
    def method(self: AllAdapters, *arguments: Any) -> Any:
        answers = [getattr(adapter, name)(*arguments) for adapter in self._adapters]
        return next(filter(None, answers), None) or default(self, *arguments)

    default = getattr(StateAdapter, name)
    return method


for _name, _method in vars(StateAdapter).items():
    if inspect.isfunction(_method) and _name not in vars(AllAdapters):
        setattr(AllAdapters, _name, _asking_each(_name))
