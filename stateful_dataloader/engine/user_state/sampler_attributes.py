"""The plain attributes that a sampler without `state_dict()` changes as it is iterated. They are its state.

    def __iter__(self):
        self.calls += 1                  # a count
        random.shuffle(self.indices)     # a list that is shuffled in place
        return iter(self.indices)

Both carry over into the next epoch. So they are saved as they stand between epochs, and a resume in mid-epoch replays
the sampler from there. An attribute that the trainer sets while the sampler waits is the trainer's to restore, and is
left out. Who has changed a list in place cannot be told cheaply, so a state from mid-epoch has it as it stands too.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from ...checkpoint import values
from ...checkpoint.equality import is_equal
from ...introspection.probing import attribute, attributes_of, call_or_default
from ...introspection.references import has_references
from ...protocols import EPOCH_ATTRIBUTES, has_epoch, is_stateful

MAX_ITEMS = 1 << 22  # of one attribute
_SCALARS = (type(None), bool, int, float, str, np.generic)
_CONTAINERS = (list, tuple, dict, set, deque, defaultdict, OrderedDict, Counter)
_PLAIN = (*_SCALARS, *_CONTAINERS, range, np.ndarray, np.dtype)
_FILLED = (list, dict, np.ndarray, torch.Tensor)
_RUNNING = (types.GeneratorType, itertools.count)
_ABSENT = object()

Pickles = dict[str, bytes]


class ChangedAttributes:
    """An attribute goes by its owner's name and its own, as in "sampler/calls"."""

    def __init__(self, owners: dict[str, Any], dataset: object) -> None:
        self.known: frozenset[str] = frozenset()  # to be changed by iteration
        self._samplers = owners
        self._owners = owners | {path: each for name in owners for path, each in _iterators_in(name, owners[name])}
        self._dataset = dataset
        self._as_built: Pickles = {}  # those that are known, before the first iteration that changed them
        self._at_iter: Pickles | None = None  # all, while an iteration is under way or was left
        self._trainers: set[str] = set()  # those that the trainer has set in this iteration
        self._bound: dict[str, Any] = {}  # what the samplers' attributes held as a step last began or ended
        self._is_in_step = False
        self._has_iterated = False  # One iteration is over.
        self._running = {name: value for name, value in self._read_bound().items() if type(value) in _RUNNING}

    def gaps(self) -> tuple[str, ...]:
        """What has carried over from one iteration to the next, and cannot be saved."""
        bound = self._read_bound() if self._running and self._has_iterated else {}
        kept = (name for name, value in self._running.items() if bound.get(name) is value)
        return tuple(f"{name} is a running iterator, whose position cannot be saved" for name in kept)

    def read(self) -> dict[str, Any]:
        """Their present values. It changes nothing."""
        names = self._changed()
        bound = self._read_bound() if names else {}
        return {name: bound[name] for name in sorted(names) if self._pickle(bound.get(name, _ABSENT))}

    def read_at_iter(self) -> dict[str, Any]:
        return {name: pickle.loads(data) for name, data in sorted((self._at_iter or {}).items()) if name in self.known}

    def read_moved(self) -> dict[str, Any]:
        """In mid-epoch, the containers that are no longer as they were at `iter()`."""
        bound = self._read_bound() if self.known else {}
        containers = {
            name: bound[name] for name in sorted(self.known & bound.keys()) if not isinstance(bound[name], _SCALARS)
        }
        return {name: value for name, value in containers.items() if self._has_moved(name, value)}

    def catch_up(self, moved: dict[str, Any]) -> None:
        """After a replay. What that has not changed, the trainer had."""
        bound = self._read_bound()
        self.write({name: value for name, value in moved.items() if not self._has_moved(name, bound.get(name))})

    def _has_moved(self, name: str, value: Any) -> bool:
        at_iter = (self._at_iter or {}).get(name)
        return at_iter is not None and self._pickle(value) not in (None, at_iter)

    def write(self, saved: dict[str, Any]) -> None:
        """Lists and arrays are filled in place, since the dataset may hold them too."""
        bound = self._read_bound()  # all before any is filled, since one may be a view of another
        new = saved.keys() & bound.keys() - self._as_built.keys()
        self._as_built |= {name: data for name in new if (data := self._pickle(bound[name]))}
        for name, value in saved.items():
            owner_name, _, key = name.rpartition("/")
            if (owner := self._owners.get(owner_name)) is None:
                continue
            present = attribute(owner, key, _ABSENT)
            self.known |= {name}
            if not is_equal(present, value) and (filled := _filled(present, value)) is not present:
                setattr(owner, key, filled)

    def rewind(self) -> None:
        """Before a state is loaded, which lacks those that had yet to change when it was saved."""
        self.end()
        self.write({name: pickle.loads(data) for name, data in self._as_built.items()})

    def imitate(self, other: ChangedAttributes) -> None:
        """For copies of the samplers that `other` has, so that a load can `rewind` them."""
        changed = other._changed()
        self._as_built = {name: data for name, data in (other._at_iter or {}).items() if name in changed}
        self._as_built |= other._as_built

    def begin(self) -> None:
        """Just before `iter()`."""
        self.end()
        self._bound = self._read_bound(self._samplers)
        self._at_iter = self._read_pickles()
        self._trainers = set()

    def end(self) -> None:
        self._has_iterated |= self._at_iter is not None
        self._learn(self._changed())
        self._at_iter = None

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around each call of the sampler. Whatever is set between two of these, the trainer has set."""
        if self._at_iter is not None:
            self._trainers |= self._rebound()
        self._bound = self._read_bound(self._samplers)
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = False
            if self._at_iter is not None:
                self._learn(self._rebound())
                self._bound = self._read_bound(self._samplers)

    def disregard(self, known_before: frozenset[str]) -> None:
        """The last step has raised. What only that has changed, such as a count of tries, must not be set back."""
        self._trainers |= self.known - known_before
        self.known = known_before
        self._as_built = {name: data for name, data in self._as_built.items() if name in known_before}

    def _changed(self) -> frozenset[str]:
        if self._at_iter is None:
            return self.known
        trainers = self._trainers if self._is_in_step else self._trainers | self._rebound()
        return self.known | self._savable(_differing(self._read_pickles(), self._at_iter) - trainers)

    def _learn(self, names: Collection[str]) -> None:
        for name in self._savable(names):
            self.known |= {name}
            if self._at_iter and name in self._at_iter:
                self._as_built.setdefault(name, self._at_iter[name])

    def _savable(self, names: Collection[str]) -> set[str]:
        """Those that are new, and that plain `torch.load` would accept."""
        new = set(names) - self.known
        bound = self._read_bound() if new else {}
        plain = (name for name in new if self._pickle(bound.get(name, _ABSENT)))
        return {name for name in plain if call_or_default(False, values.is_standard, bound[name])}

    def _rebound(self) -> set[str]:
        """It is asked at every step, so it leaves out the iterators, which may be thousands."""
        bound = self._read_bound(self._samplers)
        return {name for name, value in bound.items() if value is not self._bound.get(name, _ABSENT)}

    def _read_bound(self, owners: dict[str, Any] | None = None) -> dict[str, Any]:
        bound = {}
        for owner_name, owner in (owners or self._owners).items():
            told = EPOCH_ATTRIBUTES if has_epoch(owner) else ()  # `set_epoch` is saved already.
            # A count often begins as a class attribute.
            defaults = {key: value for key, value in vars(type(owner)).items() if type(value) is int}
            for key, value in (defaults | attributes_of(owner)).items():
                if key not in told and not key.startswith("__") and value is not self._dataset:
                    bound[f"{owner_name}/{key}"] = value
        return bound

    def _read_pickles(self) -> Pickles:
        return {name: data for name, value in self._read_bound().items() if (data := self._pickle(value))}

    def _pickle(self, value: Any) -> bytes | None:
        """None unless it is plain data within the limit."""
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
    """The user's own that it holds, such as an endless one for each class. Their attributes count as its own do."""
    for key, value in attributes_of(sampler).items():
        items = value.items() if type(value) is dict else enumerate(value if type(value) in (list, tuple) else [value])
        for place, each in items:
            if not (hasattr(type(each), "__next__") and has_references(type(each))) or is_stateful(each):
                break
            yield f"{name}/{key}/{place}", each


class _PlainPickler(pickle.Pickler):
    """It gives up at the first object that is no plain data, so it never goes through a dataset or a model."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            return torch.tensor, (value.numpy(),)
        if isinstance(value, _PLAIN) or (callable(value) and hasattr(value, "__qualname__")):
            return NotImplemented
        raise TypeError(f"{type(value)} is no plain data")


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    pickler = _PlainPickler(file, 4)
    pickler.fast = True  # It keeps no table of the objects that it has seen, which takes most of the time.
    pickler.dump(value)
    return file.getvalue()


def _differing(pickles: Pickles, others: Pickles) -> set[str]:
    return {name for name, data in pickles.items() if data != others.get(name)}


def _filled(present: Any, value: Any) -> Any:
    """`present` with the contents of `value` if it can take them, and otherwise `value`."""
    kind = type(present)
    if kind is not type(value):
        return value
    if kind is list:
        # Its items may be views, or lists that something else holds. One that is there twice cannot take two values.
        keeps_items = (
            bool(present) and type(present[0]) in _FILLED and len(value) == len(set(map(id, present))) == len(present)
        )
        present[:] = map(_filled, present[:], value) if keeps_items else value
    elif kind is tuple and len(present) == len(value) and all(type(each) in _FILLED for each in present):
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
