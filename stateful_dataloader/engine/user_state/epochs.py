"""Calls `set_epoch` on the dataset, the samplers and the objects inside them, in the main process.

The hard case is a resume in mid-epoch. The objects must go back to the interrupted epoch's numbers, without losing a
number that the training script has set for later. Say that the state is from epoch 3:

    sampler.set_epoch(4)              # the script, after the load
    epochs.impose({"sampler": 3})     # The sampler is at 3 for the rest of the epoch, and `upcoming()` still gives 4.
    epochs.lift()                     # The next epoch starts, and the sampler is at 4 again.

So the loader repeats calls. `set_epoch_draws.py` gives each repeat the random numbers of the original call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...checkpoint.generators import States
from ...protocols import HasEpoch, follows_loader, read_epoch
from .private_generators import MainPrivateGenerators
from .set_epoch_draws import BeforeCall, as_recorded

_MAX_NOTES = 8  # how many times the generators are recorded part of the way through one `loader.set_epoch`


class _Imposed(NamedTuple):
    """One object's two epoch numbers while a resume finishes an interrupted epoch."""

    in_force: int  # the interrupted epoch's number
    displaced: int  # the number that the object gets back afterwards


class ObjectEpochs:
    """Reads and sets the epoch of each object that has a `set_epoch`.

    Epochs are keyed by the object's name: "dataset", "sampler", "sampler_wrapper_1" and so on, or the path of an object
    inside those. Unless the user asks for it, `set_epoch` is called only to restore an epoch, or on a sampler that the
    loader has made for itself.
    """

    def __init__(self, private: MainPrivateGenerators) -> None:
        self._private = private
        # By epoch: the earlier states of the generators that `loader.set_epoch` drew from, so that a repeat draws the
        # same. Two epochs are kept, since the script may set the next one before an interrupted one has been finished.
        self._draws: dict[int, States] = {}
        self._objects: dict[str, HasEpoch] = {}
        # the last epoch set on each object, for those that have no attribute to read it from
        self._told: dict[str, int] = {}
        self._imposed: dict[str, _Imposed] = {}
        self._outermost: set[str] = set()
        self._noted: dict[str, int] = {}  # the epochs at the last `note`

    def bind(self, objects: dict[str, HasEpoch], outermost: set[str]) -> None:
        """Set the `objects` whose epochs are managed. An outer object must come before those inside it.

        `outermost` names those on which `set_all` calls `set_epoch`. It is up to them to pass the epoch on to the rest.
        """
        self._objects = objects
        self._outermost = outermost

    def read(self) -> dict[str, int]:
        epochs = self._told.copy()
        for name, owner in self._objects.items():
            if (epoch := read_epoch(owner)) is not None:
                epochs[name] = epoch
        return epochs

    def upcoming(self) -> dict[str, int]:
        """Return each object's epoch number as the script has chosen it.

        While a resume finishes an interrupted epoch, `impose` keeps the objects at that epoch's numbers. For those
        objects, this gives the number that they get back afterwards.
        """
        epochs = self.read()
        for name, imposed in self._imposed.items():
            if epochs.get(name) == imposed.in_force:
                epochs[name] = imposed.displaced
        return epochs

    def note(self) -> dict[str, int]:
        """Return the current epochs, and remember them, so that `changed_by_user` can report later changes."""
        self._noted = self.read()
        return self._noted

    def changed_by_user(self) -> dict[str, int]:
        """Return the epochs that the script has set directly on its own objects, since the loader last noted them."""
        changed = {name: epoch for name, epoch in self.read().items() if epoch != self._noted.get(name)}
        return {name: epoch for name, epoch in changed.items() if not follows_loader(self._objects.get(name))}

    def set_all(self, epoch: int, before_call: BeforeCall | None = None) -> None:
        """Pass the user's `loader.set_epoch(epoch)` on to each object that is not inside another with `set_epoch`.

        A later repeat may skip some objects, so `before_call` gets the name of each one that could then come first.
        That costs a read of every generator. So it is done only where the class changes, up to `_MAX_NOTES` times.
        """
        self._imposed = {}
        names = [name for name in self._objects if name in self._outermost]
        kinds = [type(self._objects[name]) for name in names]
        noted = [name for name, kind, last in zip(names[1:], kinds[1:], kinds, strict=False) if kind is not last]
        del noted[_MAX_NOTES:]
        for name in names:
            if before_call and name in noted:
                before_call(name)
            self._tell(name, epoch)

    def note_draws(self, epoch: int, before: States) -> None:
        """Record the generators that `loader.set_epoch(epoch)` drew from, in their states `before` the call."""
        others = [item for item in self._draws.items() if item[0] != epoch]
        self._draws = dict([*others[-1:], (epoch, before)])

    def write(self, epochs: dict[str, int], even_if_set: bool = False) -> None:
        """Call `set_epoch(epochs[name])` on each object in `epochs`, unless it is at that epoch already.

        With `even_if_set`, such an object is called anyway, unless it is inside another with `set_epoch`. A new dataset
        may report epoch 0, and yet lack what `set_epoch(0)` did in the saved run.
        """
        with contextlib.ExitStack() as stack:
            has_called = False
            before_call: BeforeCall | None = None
            for name, owner in self._objects.items() if epochs else ():
                shown = read_epoch(owner)
                is_set = (self._told.get(name) if shown is None else shown) == epochs.get(name)
                if name not in epochs or (is_set and not (even_if_set and name in self._outermost)):
                    continue
                if not has_called and (before := self._draws.get(epochs[name])):
                    before_call = stack.enter_context(as_recorded(before, self._private))
                has_called = True
                if before_call:
                    before_call(name)
                self._tell(name, epochs[name])

    def tell_untold(self, epochs: dict[str, int]) -> None:
        """Call `set_epoch` on objects that already report their number in `epochs`, but never got it from this loader.

        The attribute alone does not prove that `set_epoch` has done its work, such as shuffling. A new object reports 0
        without any call, and a `load_state_dict` may restore only the number.
        """
        shown = self.read()
        names = (name for name in self._outermost & epochs.keys() if self._told.get(name) != epochs[name])
        self.write({name: epochs[name] for name in names if shown.get(name) == epochs[name]}, even_if_set=True)

    @property
    def told(self) -> dict[str, int]:
        """The last epoch that the loader has set on each object."""
        return self._told.copy()

    def take_as_told(self, told: dict[str, int]) -> None:
        """Adopt the record of `set_epoch` calls made by the loader that this one is a copy of."""
        self._told = told.copy()

    def untold_in_dataset(self) -> dict[str, int | None]:
        """Return the epoch of each object on the dataset's side that has yet to get a `loader.set_epoch` call.

        That covers the dataset, `collate_fn` and objects inside them, except any inside another with `set_epoch`. The
        epoch is None for an object that has no attribute to read it from.
        """
        names = (name for name in self._outermost - self._told.keys() if name == "dataset" or is_workers_part(name))
        return {name: read_epoch(self._objects[name]) for name in names}

    def advance_own_sampler(self, epoch: int, last: dict[str, int]) -> None:
        """Call `set_epoch(epoch)` on the sampler, if the loader made it (for `shuffle=True` with `seed=`).

        `last` has the objects' numbers in the previous epoch. A sampler whose number has changed since is left alone.
        """
        sampler = self._objects.get("sampler")
        if sampler is not None and follows_loader(sampler) and read_epoch(sampler) == last.get("sampler"):
            sampler.set_epoch(epoch)

    def own_samplers_in(self, epochs: dict[str, int]) -> dict[str, int]:
        """Return the entries of `epochs` that belong to samplers which the loader has made for itself."""
        return {name: epoch for name, epoch in epochs.items() if follows_loader(self._objects.get(name))}

    def put_own_sampler_at(self, epochs: dict[str, int]) -> None:
        """Set the sampler to its entry in `epochs`, if the loader made it (for `shuffle=True` with `seed=`).

        The change is permanent: it cancels any number that the sampler was to get back after a resumed epoch.
        """
        own = self.own_samplers_in(epochs)
        self._imposed = {name: imposed for name, imposed in self._imposed.items() if name not in own}
        self.write(own)

    def are_later_than(self, epochs: dict[str, int], number: int) -> bool:
        """Whether the user has moved any object past the epoch `number`, during which the objects had `epochs`."""
        if not epochs:
            return False
        now = self.upcoming()
        told = now.keys() - self.own_samplers_in(now).keys()
        return any(now[name] > max(epochs[name], number) for name in told & epochs.keys())

    def dataset_has_set_epoch(self) -> bool:
        """Whether the dataset, `collate_fn` or anything inside them has a `set_epoch`."""
        return any(name == "dataset" or is_workers_part(name) for name in self._objects)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Restore the objects' epochs after the block."""
        epochs = self.read()
        try:
            yield
        finally:
            self.write(epochs)

    def impose(self, epochs: dict[str, int]) -> None:
        """Set the objects to their saved `epochs`, to finish an interrupted epoch. `lift` sets them back afterwards."""
        wanted = self.upcoming()
        self._imposed = {name: _Imposed(epoch, wanted[name]) for name, epoch in epochs.items() if name in wanted}
        self.write(epochs)

    def lift(self, only: Collection[str] | None = None) -> None:
        """Give the objects back the epoch numbers that they had before `impose` set those of an interrupted epoch.

        `only` limits this to some of the objects. One whose epoch the user has changed since `impose` keeps that epoch.
        """
        self.write({name: epoch for name, epoch in self.upcoming().items() if only is None or name in only})
        self._imposed = {name: each for name, each in self._imposed.items() if only is not None and name not in only}

    def _tell(self, name: str, epoch: int) -> None:
        self._objects[name].set_epoch(epoch)
        self._told[name] = epoch


def is_workers_part(name: str) -> bool:
    """Whether `name` belongs to `collate_fn` or to an object inside the dataset, of which workers have copies."""
    return name.startswith(("dataset/", "collate_fn"))
