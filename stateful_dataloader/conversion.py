"""`make_stateful`: makes a stateful loader out of one that a library has built."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader

from . import torch_private
from .compat.torchdata import is_torchdata_loader
from .engine.control.history import MAX_BATCHES_BACK
from .engine.control.iterator import LoaderIterator
from .engine.control.lifecycle import IteratorId
from .engine.settings import Settings
from .errors import ResumeWarning
from .introspection.probing import attribute, length_of
from .loader import OUR_ARGUMENTS, StatefulDataLoader

# Makes a stateful loader out of one that a library has built.


T = TypeVar("T")


def make_stateful(loader: DataLoader[T], **arguments: Any) -> StatefulDataLoader[T]:
    """Convert a loader that a library has built. The result is an instance of that one's class, and of ours.

    The original is left as it was. The two share their dataset and their sampler, so use only the new one.

    - The subclass's methods come first. If it has a `state_dict()` of its own, a warning says how to call ours.
    - If its `__iter__` is a generator that reads ahead, the state is as of the last batch that it yielded. If it also
      changes the batches, they cannot be counted, and a warning asks for `after_batch`.
    - One that keeps its workers by repeating its sampler for ever gets real epochs on persistent workers, so its
      order changes. Its sampler learns the epoch only through `set_epoch` or `epochs()`.

    Args:
        loader: An instance of torch's `DataLoader`, or of any subclass.
        **arguments: Those that `StatefulDataLoader` adds to torch's, such as `seed`.
    """
    _check(loader, arguments)
    repeats = repeats_its_sampler(loader)
    made = _new(type(loader), repeats)
    attributes = {name: value for name, value in vars(loader).items() if "_StatefulDataLoader__" not in name}
    current = CurrentEpoch() if repeats else None
    for name, value in attributes.items():
        is_iterator = torch_private.is_torchs_iterator(value) or isinstance(value, LoaderIterator | CurrentEpoch)
        vars(made)[name] = current if is_iterator else value
    vars(made).update({"_iterator": None} | ({CURRENT: current} if repeats else {}))
    if isinstance(loader, StatefulDataLoader):
        settings = loader._loader_settings()
        arguments = {name: getattr(settings, name) for name in OUR_ARGUMENTS} | arguments
    made._loader_adopt(_with_defaults(arguments), loader if isinstance(loader, StatefulDataLoader) else None)
    return made


def _check(loader: object, arguments: dict[str, Any]) -> None:
    if not isinstance(loader, DataLoader):
        inner = [name for name, value in (attribute(loader, "__dict__") or {}).items() if isinstance(value, DataLoader)]
        advice = f". Convert the one inside it: x.{inner[0]} = make_stateful(x.{inner[0]})" if inner else ""
        raise TypeError(f"make_stateful takes a torch.utils.data.DataLoader, got {type(loader).__name__}{advice}")
    if unknown := sorted(arguments.keys() - set(OUR_ARGUMENTS)):
        raise TypeError(f"make_stateful takes only the arguments {OUR_ARGUMENTS}, got {unknown}")
    is_known = isinstance(loader, StatefulDataLoader) or is_torchdata_loader(type(loader))
    if hasattr(type(loader), "state_dict") and not is_known:
        warnings.warn(
            f"{type(loader).__name__} has a state_dict() of its own, which hides ours. To save the loader exactly, "
            "call StatefulDataLoader.state_dict(loader) and StatefulDataLoader.load_state_dict(loader, state).",
            ResumeWarning,
            stacklevel=3,
        )


def _with_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(StatefulDataLoader).parameters
    return {name: parameters[name].default for name in OUR_ARGUMENTS} | arguments


def _new(kind: type, repeats: bool) -> StatefulDataLoader[Any]:
    """No `__init__` is run: a subclass's arguments are unknown, and it may draw numbers or start workers."""
    return cast("StatefulDataLoader[Any]", object.__new__(_stateful_class(kind, repeats)))


@functools.cache
def _stateful_class(kind: type, repeats: bool) -> type:
    """The subclass's methods come first, so that its `super()` is ours."""
    if issubclass(StatefulDataLoader, kind):
        return StatefulDataLoader
    if issubclass(kind, StatefulDataLoader) and (issubclass(kind, EpochByEpoch) or not repeats):
        return kind
    bases: tuple[type, ...] = (kind, StatefulDataLoader)
    if repeats:
        bases = (EpochByEpoch, kind, UnderRepeating)
    elif is_torchdata_loader(kind):  # All that it adds is what we replace.
        bases = (StatefulDataLoader, kind)
    elif inspect.isgeneratorfunction(attribute(kind, "__iter__")):
        bases = (AboveGenerator, kind, UnderGenerator)

    def reduce(loader: StatefulDataLoader[Any], protocol: int) -> tuple[Any, ...]:
        return _new, (kind, repeats), loader.__getstate__()  # No module has the class by name.

    namespace = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__reduce_ex__": reduce}
    return types.new_class(kind.__name__, bases, exec_body=lambda body: body.update(namespace))


# Loaders whose own `__iter__` is a generator, which may have taken batches that it has not passed on yet.


_TALLY = "_StatefulDataLoader__tally"  # A copy leaves out names like this.
_TALLIES = "_StatefulDataLoader__tallies"  # of every pass that is under way
_READS_AHEAD = (
    "A resume from this state will lose batches: {name}.__iter__ reads ahead, and changes the batches, so they cannot "
    "be counted. Save with state_dict(after_batch=n), where n is how many of the epoch's the model has seen."
)


class _Tally:
    """One epoch's batches, on their way into the generator and out of it."""

    def __init__(self) -> None:
        self.passed_on: int | None = None  # the place of the last one, if it came out as it went in
        self.has_warned = False
        self.iterator_id: IteratorId | None = None  # of its iterator, which a load puts out of date
        self._inside: deque[tuple[Any, int]] = deque(maxlen=MAX_BATCHES_BACK)  # each with its place
        self._lock = threading.Lock()
        self._thread = threading.get_ident()
        self._has_other_thread = False
        self._lead = 0
        self._first_leads: list[int] = []

    @property
    def reads_ahead(self) -> bool:
        """One that joins batches gets ever further ahead, and is no cause for a warning."""
        leads = self._first_leads
        return self._has_other_thread or (len(leads) == 2 and leads[0] == leads[1] > 0)

    def note_in(self, batch: Any, place: int) -> None:
        with self._lock:
            self._has_other_thread |= threading.get_ident() != self._thread
            self._inside.append((batch, place))
            self._lead += 1

    def note_out(self, batch: Any) -> None:
        with self._lock:
            self._lead -= 1
            self._first_leads = [*self._first_leads, self._lead][:2]
            self.passed_on = next((place for inside, place in self._inside if inside is batch), None)
            # The last stays, since it may be passed on again.
            while self._inside and (self.passed_on is None or self._inside[0][1] < self.passed_on):
                self._inside.popleft()


class _Counted(Iterator[Any]):
    """What the generator reads from."""

    def __init__(self, batches: Any, loader: StatefulDataLoader[Any], tally: _Tally) -> None:
        self._batches = batches
        self._progress = loader._loader_progress
        self._tally = tally

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._tally.note_in(batch, self._progress().batches)
        return batch

    def __len__(self) -> int:
        return len(self._batches)


class UnderGenerator(StatefulDataLoader[Any]):
    """What such a loader's `super()` is. Its state is as of the last batch that was passed on."""

    def __iter__(self) -> Any:
        tally = vars(self).get(_TALLY)
        batches = super().__iter__()
        if tally is None:
            return batches
        tally.iterator_id = self._loader_last_iterator()
        vars(self).setdefault(_TALLIES, weakref.WeakSet()).add(tally)
        return _Counted(batches, self, tally)

    def state_dict(self, *, after_batch: int | None = None) -> dict[str, Any]:
        tally = self._followed_tally()
        if tally is None or after_batch is not None:
            return super().state_dict(after_batch=after_batch)
        if tally.passed_on is None and tally.reads_ahead and not tally.has_warned:
            tally.has_warned = True
            warnings.warn(_READS_AHEAD.format(name=type(self).__name__), ResumeWarning, stacklevel=2)
        return super().state_dict(after_batch=tally.passed_on)

    def _loader_passed_on(self) -> int | None:
        tally = self._followed_tally()
        return None if tally is None else tally.passed_on

    def _followed_tally(self) -> _Tally | None:
        iterator_id = self._loader_followed_iterator()
        return next((tally for tally in list(vars(self).get(_TALLIES, ())) if tally.iterator_id == iterator_id), None)


class AboveGenerator:
    """Comes before such a loader's own class."""

    def __iter__(self) -> Iterator[Any]:
        tally = vars(self)[_TALLY] = _Tally()
        for batch in super().__iter__():  # type: ignore[misc]
            tally.note_out(batch)
            yield batch
        tally.iterator_id = None
        if vars(self).get(_TALLY) is tally:
            del vars(self)[_TALLY]


# Loaders that keep their workers by wrapping their sampler in one that repeats it for ever.
#
# They hold one iterator, and their `__iter__` takes an epoch's worth of batches from it. Here those become real
# epochs on persistent workers.


CURRENT = "_loader_current_epoch"


def repeats_its_sampler(loader: DataLoader[Any]) -> bool:
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    length = length_of(attribute(outer, "sampler"))
    if length is None or hasattr(outer, "__len__") or type(loader).__iter__ is DataLoader.__iter__:
        return False
    return length_of(loader) == length


class _EpochIsOver(Exception):
    """It is no `StopIteration`, which a generator would turn into an error."""


class CurrentEpoch(Iterator[Any]):
    """Stands in for the endless iterator. A resumed epoch is shorter than its owner expects."""

    epoch: Iterator[Any] | None = None

    @staticmethod
    def of(loader: object) -> CurrentEpoch:
        current: CurrentEpoch = vars(loader)[CURRENT]
        return current

    def __next__(self) -> Any:
        for batch in self.epoch or ():
            return batch
        raise _EpochIsOver

    def __reduce__(self) -> tuple[Any, ...]:
        return CurrentEpoch, ()


class UnderRepeating(StatefulDataLoader[Any]):
    """What such a loader's `super()` is."""

    def __iter__(self) -> Any:
        return CurrentEpoch.of(self)

    def _get_iterator(self) -> Any:
        """They call it to have new workers, which see a change to the dataset."""
        StatefulDataLoader.close(self)
        return CurrentEpoch.of(self)

    def _loader_adjust(self, settings: Settings) -> Settings:
        settings = settings._replace(persistent_workers=settings.num_workers > 0)
        if settings.batch_sampler is None:
            return settings._replace(sampler=settings.sampler.sampler)
        return settings._replace(batch_sampler=settings.batch_sampler.sampler)


class EpochByEpoch:
    """Comes before such a loader's own class."""

    def __iter__(self: Any) -> Iterator[Any]:
        current = CurrentEpoch.of(self)
        epoch = current.epoch = StatefulDataLoader._get_iterator(self)
        try:
            yield from super().__iter__()  # type: ignore[misc]
        except _EpochIsOver:
            return
        next(epoch, None)  # They count batches, and never ask for the end.
