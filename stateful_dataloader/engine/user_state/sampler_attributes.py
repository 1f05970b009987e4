"""Saves the plain attributes that a sampler without `state_dict()` changes while it is iterated.

    def __iter__(self):
        self.calls += 1                  # a count
        random.shuffle(self.indices)     # a list that is shuffled in place
        return iter(self.indices)

Both changes carry over into the next epoch, so they are the sampler's state. Their values between epochs are saved,
and a resume in mid-epoch replays the sampler from those values. A list that `set_epoch` shuffles is saved likewise.

An attribute that the training script assigns between two calls of the sampler is left for the script to restore.
There is no cheap way to tell who has changed a list in place, so a state from mid-epoch also has the list's current
contents.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ...checkpoint import values
from ...checkpoint.equality import is_equal
from ...checkpoint.generators import differing
from ...introspection.probing import attribute, attributes_of, call_or_default
from ...introspection.references import is_searched_class
from ...protocols import EPOCH_ATTRIBUTES, has_epoch, is_stateful

MAX_ITEMS = 1 << 22  # An attribute with more items than this is not saved.
_SCALARS = (type(None), bool, int, float, str, np.generic)
_CONTAINERS = (list, tuple, dict, set, deque, defaultdict, OrderedDict, Counter)
_PLAIN = (*_SCALARS, *_CONTAINERS, range, np.ndarray, np.dtype)
_FILLED_IN_PLACE = (list, dict, np.ndarray, torch.Tensor)
_RUNNING_ITERATORS = (types.GeneratorType, itertools.count, itertools.cycle)
_ABSENT = object()

Pickles = dict[str, bytes]


class ChangedAttributes:
    """Finds, saves and restores the attributes that iteration changes in a loader's samplers.

    An attribute is named by its owner and its key, as in "sampler/calls". A change is found by comparing pickles with
    those taken at `iter()`, or by seeing an attribute be assigned during a *step*, which is one `iter()` or `next()`
    call on the sampler.
    """

    def __init__(self, owners: dict[str, Any], dataset: object) -> None:
        self.tracked: frozenset[str] = frozenset()  # the attributes that iteration is known to change
        self._samplers = owners
        self._owners = owners | {path: each for name in owners for path, each in _iterators_in(name, owners[name])}
        self._dataset = dataset
        self._as_built: Pickles = {}  # the `tracked` attributes, as they were before iteration first changed them
        self._at_iter: Pickles | None = None  # all plain attributes at `iter()`, until that iteration reaches its end
        self._set_by_trainer: set[str] = set()  # the attributes that the trainer has assigned in this iteration
        self._at_last_step: dict[str, Any] = {}  # the attributes when a call of the sampler last began or ended
        self._is_in_step = False
        self._has_iterated = False  # Whether at least one iteration over the sampler has ended.
        self._running_iterators = {
            name: value for name, value in self._read_values().items() if type(value) in _RUNNING_ITERATORS
        }

    def for_copy(self, made: dict[int, Any]) -> ChangedAttributes:
        """Return a `ChangedAttributes` for deep copies of the samplers. `made` maps each original's id to its copy."""
        copies = {name: made[id(each)] for name, each in self._samplers.items() if id(each) in made}
        return ChangedAttributes(copies, made.get(id(self._dataset), self._dataset))

    def gaps(self) -> tuple[str, ...]:
        """Return a message for each running iterator that a sampler has kept between epochs, which cannot be saved."""
        current = self._read_values() if self._running_iterators and self._has_iterated else {}
        kept = (name for name, value in self._running_iterators.items() if current.get(name) is value)
        return tuple(f"{name} is a running iterator, whose position cannot be saved" for name in kept)

    def read(self) -> dict[str, Any]:
        """Return the current values of the attributes that iteration has changed. This has no side effect."""
        names = self._changed()
        current = self._read_values() if names else {}
        return {name: current[name] for name in sorted(names) if self._pickle(current.get(name, _ABSENT))}

    def read_at_iter(self) -> dict[str, Any]:
        """Return the attributes that iteration is known to change, with their values from when this iteration began."""
        return {
            name: pickle.loads(data) for name, data in sorted((self._at_iter or {}).items()) if name in self.tracked
        }

    def read_changed_containers(self) -> dict[str, Any]:
        """Return the `tracked` lists, dicts and arrays that have changed since `iter()`, for a save in mid-epoch."""
        current = self._read_values() if self.tracked else {}
        containers = {
            name: current[name]
            for name in sorted(self.tracked & current.keys())
            if not isinstance(current[name], _SCALARS)
        }
        return {name: value for name, value in containers.items() if self._has_moved(name, value)}

    def catch_up(self, moved: dict[str, Any]) -> None:
        """Restore the containers that the training script had changed in place before the save.

        `moved` has the saved contents of every container that changed between `iter()` and the save. The resume has
        already iterated the sampler up to the checkpoint, which repeated the sampler's own changes. So a container that
        is still as it was at `iter()` must have been changed by the script, and only those are written.
        """
        current = self._read_values()
        self.write({name: value for name, value in moved.items() if not self._has_moved(name, current.get(name))})

    def _has_moved(self, name: str, value: Any) -> bool:
        at_iter = (self._at_iter or {}).get(name)
        return at_iter is not None and self._pickle(value) not in (None, at_iter)

    def write(self, saved: dict[str, Any]) -> None:
        """Set the `saved` attributes. Containers and arrays are filled in place, as the dataset may share them."""
        # Pickle all the old values before any is overwritten, since one may be a view of another.
        current = self._read_values()
        new = saved.keys() & current.keys() - self._as_built.keys()
        self._as_built |= {name: data for name in new if (data := self._pickle(current[name]))}
        for name, value in saved.items():
            owner_name, _, key = name.rpartition("/")
            if (owner := self._owners.get(owner_name)) is None:
                continue
            present = attribute(owner, key, _ABSENT)
            self.tracked |= {name}
            if not is_equal(present, value) and (filled := _filled(present, value)) is not present:
                setattr(owner, key, filled)

    def rewind(self) -> None:
        """Before a load, undo every change that iteration has made to the samplers' attributes.

        A state leaves out any attribute that had not changed yet at the save, so the load alone would not reset it.
        """
        self.end()
        self.write({name: pickle.loads(data) for name, data in self._as_built.items()})

    def imitate(self, other: ChangedAttributes) -> None:
        """Copy from `other` the values that the attributes had before iteration changed them, which `rewind` restores.

        This object's samplers are copies of `other`'s, and may have been made after those changes.
        """
        changed = other._changed()
        self._as_built = {name: data for name, data in (other._at_iter or {}).items() if name in changed}
        self._as_built |= other._as_built

    def begin(self) -> None:
        """Record all plain attributes, just before `iter(sampler)`."""
        self.end()
        self._at_last_step = self._read_values(self._samplers)
        self._at_iter = self._read_pickles()
        self._set_by_trainer = set()

    def end(self) -> None:
        """Treat any running iteration as over, and add the attributes that it changed to those that are saved."""
        with self.ending():
            pass

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Treat any running iteration as over, and add the attributes that it changed to those that are saved.

        Their values from `iter()` are kept until the block ends, so that `read_at_iter` can return them inside it.
        """
        self._has_iterated |= self._at_iter is not None
        self._track(self._changed())
        yield
        self._at_iter = None

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Wrap one `iter()` or `next()` on the sampler, to tell its own assignments from the training script's."""
        if self._at_iter is not None:
            self._set_by_trainer |= self._reassigned()
        self._at_last_step = self._read_values(self._samplers)
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = False
            if self._at_iter is not None:
                self._track(self._reassigned())
                self._at_last_step = self._read_values(self._samplers)

    @contextlib.contextmanager
    def setting_epoch(self) -> Iterator[None]:
        """Wrap a call of `set_epoch`, so that any container which it shuffles in place is saved from then on.

        Its order depends on all earlier calls, so a resume cannot rebuild it. A container that `set_epoch` assigns,
        or fills with other items, is left out: a resume rebuilds that one, and it may be this rank's share of the data.
        """
        held = {name: value for name, value in self._read_values().items() if name not in self.tracked}
        before = {name: data for name, value in held.items() if (data := self._pickle(value))}
        yield
        current = self._read_values()
        changed = [
            name for name in before if current.get(name) is held[name] and self._pickle(held[name]) != before[name]
        ]
        for name in self._savable(changed):
            if Counter(_items_in(held[name])) == Counter(_items_in(pickle.loads(before[name]))):
                # `_track` would record the old order too, and restoring that before a load would undo the shuffle.
                self.tracked |= {name}

    def forget_failed_step(self, tracked_before: frozenset[str]) -> None:
        """Stop tracking the attributes that were changed only by a call of the sampler which raised.

        Such an attribute may count failed attempts. If the loader set it back before each retry, the sampler would
        see a first attempt every time, and could fail for ever.
        """
        self._set_by_trainer |= self.tracked - tracked_before
        self.tracked = tracked_before
        self._as_built = {name: data for name, data in self._as_built.items() if name in tracked_before}

    def _changed(self) -> frozenset[str]:
        """Return the `tracked` attributes, and any others that the running iteration has changed so far."""
        if self._at_iter is None:
            return self.tracked
        set_by_trainer = self._set_by_trainer if self._is_in_step else self._set_by_trainer | self._reassigned()
        return self.tracked | self._savable(differing(self._read_pickles(), self._at_iter) - set_by_trainer)

    def _track(self, names: Collection[str]) -> None:
        for name in self._savable(names):
            self.tracked |= {name}
            if self._at_iter and name in self._at_iter:
                self._as_built.setdefault(name, self._at_iter[name])

    def _savable(self, names: Collection[str]) -> set[str]:
        """Return the attributes in `names` that are not yet in `tracked`, and that plain `torch.load` accepts."""
        new = set(names) - self.tracked
        current = self._read_values() if new else {}
        plain = (name for name in new if self._pickle(current.get(name, _ABSENT)))
        return {name for name in plain if call_or_default(False, values.is_standard, current[name])}

    def _reassigned(self) -> set[str]:
        """Return the attributes that were assigned since a call of the sampler last began or ended.

        This runs at every call, so it skips the attributes of the samplers' iterators, of which there may be thousands.
        """
        current = self._read_values(self._samplers)
        return {name for name, value in current.items() if value is not self._at_last_step.get(name, _ABSENT)}

    def _read_values(self, owners: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the attributes of `owners`, by default of all samplers and their iterators, without copying them."""
        current = {}
        for owner_name, owner in (owners or self._owners).items():
            epoch_keys = EPOCH_ATTRIBUTES if has_epoch(owner) else ()  # The epoch is saved separately.
            # Include the class's integers: a count `calls = 0` is not on the instance until `self.calls += 1` runs.
            defaults = {key: value for key, value in vars(type(owner)).items() if type(value) is int}
            for key, value in (defaults | attributes_of(owner)).items():
                if key not in epoch_keys and not key.startswith("__") and value is not self._dataset:
                    current[f"{owner_name}/{key}"] = value
        return current

    def _read_pickles(self) -> Pickles:
        return {name: data for name, value in self._read_values().items() if (data := self._pickle(value))}

    def _pickle(self, value: Any) -> bytes | None:
        """Return the pickle of `value`, or None unless it is plain data of at most `MAX_ITEMS` items."""
        kind = type(value)
        if kind in (np.ndarray, torch.Tensor):
            size = int(np.prod(value.shape))
        elif kind in _CONTAINERS:
            size = len(value)
        elif not isinstance(value, _SCALARS):
            return None
        else:
            size = 0
        return call_or_default(None, _dumps, value) if size <= MAX_ITEMS else None


def _iterators_in(name: str, sampler: object) -> Iterator[tuple[str, Any]]:
    """Yield the user-defined iterator objects that `sampler` holds, such as an endless one for each class label.

    Their attributes are saved like the sampler's own.
    """
    for key, value in attributes_of(sampler).items():
        items = value.items() if type(value) is dict else enumerate(value if type(value) in (list, tuple) else [value])
        for number, (place, each) in enumerate(items):
            if not (hasattr(type(each), "__next__") and is_searched_class(type(each))) or is_stateful(each):
                break
            # A dict key with the default `repr` prints its address, which differs from run to run. Use its position.
            shows_address = type(place).__repr__ is object.__repr__
            yield f"{name}/{key}/{number if shows_address else place}", each


class _PlainPickler(pickle.Pickler):
    """A pickler that raises at the first object that is not plain data, so it never reads a dataset or a model."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            return torch.tensor, (value.numpy(),)
        if isinstance(value, _PLAIN) or (callable(value) and hasattr(value, "__qualname__")):
            return NotImplemented
        raise TypeError(f"{type(value)} is no plain data")


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    pickler = _PlainPickler(file, 4)
    pickler.fast = True  # Keep no memo of the objects seen, which would take most of the time.
    pickler.dump(value)
    return file.getvalue()


def _items_in(value: Any) -> Iterable[Any]:
    """Return the scalars inside plain data, at any depth."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return _items_in(value.tolist())
    if not isinstance(value, _CONTAINERS):
        return (value,)
    parts = list(value.items()) if isinstance(value, dict) else value
    return parts if set(map(type, parts)) <= {int, str} else itertools.chain.from_iterable(map(_items_in, parts))


def _filled(present: Any, value: Any) -> Any:
    """Copy the contents of `value` into `present` and return `present`. If that is not possible, return `value`."""
    kind = type(present)
    if kind is not type(value):
        return value
    if kind is list:
        # Fill the items in place too, since they may be views of an array, or be held by other objects. That cannot
        # work if the list has the same object twice, as it might need two different contents.
        keeps_items = (
            bool(present)
            and type(present[0]) in _FILLED_IN_PLACE
            and len(value) == len(set(map(id, present))) == len(present)
        )
        present[:] = map(_filled, present[:], value) if keeps_items else value
    elif kind is tuple and len(present) == len(value) and all(type(each) in _FILLED_IN_PLACE for each in present):
        return present if all(_filled(old, new) is old for old, new in zip(present, value, strict=True)) else value
    elif isinstance(present, dict):
        items = {key: _filled(present.get(key), each) for key, each in value.items()}
        present.clear()
        for key, each in items.items():
            present[key] = each
    elif kind in (np.ndarray, torch.Tensor) and (present.shape, present.dtype) == (value.shape, value.dtype):
        present[...] = value
    else:
        return value
    return present
