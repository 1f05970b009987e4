"""The epochs that a dataset and its samplers keep for themselves, through `set_epoch`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...protocols import HasEpoch, follows_loader, read_epoch


class _Imposed(NamedTuple):
    """An interrupted epoch's number, and the one that it keeps waiting."""

    in_force: int
    displaced: int


class ObjectEpochs:
    """Decides which epoch each object in the main process is told. It calls `set_epoch` unasked only to restore.

    Epochs are known by their objects' names: "dataset", "sampler", those of the samplers around that, and the paths
    of their parts.
    """

    def __init__(self) -> None:
        self._objects: dict[str, HasEpoch] = {}
        self._told: dict[str, int] = {}  # stands in for an epoch that an object does not show
        self._imposed: dict[str, _Imposed] = {}
        self._outermost: set[str] = set()
        self._noted: dict[str, int] = {}

    def bind(self, objects: dict[str, HasEpoch], outermost: set[str]) -> None:
        """Outer `objects` come first. The `outermost` are told new epochs, and pass them on as they see fit."""
        self._objects = objects
        self._outermost = outermost

    def read(self) -> dict[str, int]:
        epochs = self._told.copy()
        for name, owner in self._objects.items():
            if (epoch := read_epoch(owner)) is not None:
                epochs[name] = epoch
        return epochs

    def upcoming(self) -> dict[str, int]:
        """Those that the next epoch would begin with."""
        epochs = self.read()
        for name, imposed in self._imposed.items():
            if epochs.get(name) == imposed.in_force:
                epochs[name] = imposed.displaced
        return epochs

    def note(self) -> dict[str, int]:
        """Read them, and count only later changes as the user's."""
        self._noted = self.read()
        return self._noted

    def changed_by_user(self) -> dict[str, int]:
        changed = {name: epoch for name, epoch in self.read().items() if epoch != self._noted.get(name)}
        return {name: epoch for name, epoch in changed.items() if not follows_loader(self._objects.get(name))}

    def set_all(self, epoch: int) -> None:
        self._imposed = {}
        for name in self._objects:
            if name in self._outermost:
                self._tell(name, epoch)

    def write(self, epochs: dict[str, int]) -> None:
        for name, owner in self._objects.items() if epochs else ():
            shown = read_epoch(owner)
            if name in epochs and (self._told.get(name) if shown is None else shown) != epochs[name]:
                self._tell(name, epochs[name])

    def tell_dataset_once(self) -> None:
        """A new one may show epoch 0, and yet lack what `set_epoch(0)` had done in the saved run."""
        if "dataset" in self._objects and "dataset" not in self._told and self.read().get("dataset") == 0:
            self._tell("dataset", 0)

    def advance_own_sampler(self, epoch: int, last: dict[str, int]) -> None:
        """Move a sampler that the loader made for itself, unless the user has moved it since the `last` epoch."""
        sampler = self._objects.get("sampler")
        if sampler is not None and follows_loader(sampler) and read_epoch(sampler) == last.get("sampler"):
            sampler.set_epoch(epoch)

    def own_samplers_in(self, epochs: dict[str, int]) -> dict[str, int]:
        return {name: epoch for name, epoch in epochs.items() if follows_loader(self._objects.get(name))}

    def put_own_sampler_at(self, epochs: dict[str, int]) -> None:
        own = self.own_samplers_in(epochs)
        self._imposed = {name: imposed for name, imposed in self._imposed.items() if name not in own}
        self.write(own)

    def are_later_than(self, epochs: dict[str, int], number: int) -> bool:
        """Whether the user has told an object an epoch beyond both its own in `epochs` and `number`."""
        if not epochs:
            return False
        now = self.upcoming()
        told = now.keys() - self.own_samplers_in(now).keys()
        return any(now[name] > max(epochs[name], number) for name in told & epochs.keys())

    def reach_dataset(self) -> bool:
        return any(name == "dataset" or is_workers_part(name) for name in self._objects)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        epochs = self.read()
        try:
            yield
        finally:
            self.write(epochs)

    def impose(self, epochs: dict[str, int]) -> None:
        """Hold to an interrupted epoch's numbers until `lift`."""
        wanted = self.upcoming()
        self._imposed = {name: _Imposed(epoch, wanted[name]) for name, epoch in epochs.items() if name in wanted}
        self.write(epochs)

    def lift(self, only: Collection[str] | None = None) -> None:
        self.write({name: epoch for name, epoch in self.upcoming().items() if only is None or name in only})
        self._imposed = {name: each for name, each in self._imposed.items() if only is not None and name not in only}

    def _tell(self, name: str, epoch: int) -> None:
        self._objects[name].set_epoch(epoch)
        self._told[name] = epoch


def is_workers_part(name: str) -> bool:
    """Whether it names a part of what the workers have copies of."""
    return name.startswith(("dataset/", "collate_fn"))
