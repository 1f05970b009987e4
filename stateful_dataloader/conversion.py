"""`make_stateful`: makes a stateful loader out of one that a library has built.

The new loader has the old one's attributes, and a class that derives from both the old one's and ours:

    class Library(torch.utils.data.DataLoader): ...
    type(make_stateful(Library(dataset))).__mro__      # Library, StatefulDataLoader, torch's DataLoader

So the library's methods come first, and their `super()` is ours. A class that repeats its sampler for ever also gets
a mixin before and after it in the MRO.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader, RandomSampler

from . import torch_private
from .arguments import DEFAULTS, check_seed, show_argument
from .compat.torchdata import is_torchdata_loader
from .engine.control.iterator import LoaderIterator
from .engine.settings import Settings, samplers_in
from .errors import ResumeWarning
from .introspection.probing import attribute, length_of
from .loader import StatefulDataLoader
from .protocols import follows_loader
from .replacement import forget_probes
from .sampler import PermutationSampler

T = TypeVar("T")

CURRENT = "_loader_current_epoch"  # the loader's attribute for its `CurrentEpoch`
_CONVERT_INNER = "Convert the one inside it: x.{0} = make_stateful(x.{0})"


def make_stateful(loader: DataLoader[T], **arguments: Any) -> StatefulDataLoader[T]:
    """Convert a loader that a library has built. The result is an instance of the library's class, and of ours.

    ```python
    loader = make_stateful(library.create_loader(dataset), seed=0)
    ```

    The original is left as it was. The two share their dataset and their sampler, so use only the new one.

    The library's methods come before ours. That matters for three kinds of class:

    - One with its own `state_dict()` hides ours. A warning says how to call ours.
    - One whose `__iter__` is a generator may read ahead. The state is then as of the last batch that it has yielded. If
      it also changes the batches, they cannot be counted, and a warning asks you to pass `after_batch`.
    - One that keeps its workers alive by repeating its sampler for ever gets persistent workers instead, and its
      sampler is started anew for each epoch. That changes the order, and the sampler learns the epoch's number only
      through `set_epoch` or `epochs()`.

    A class that only wraps another loader is refused. Convert the one inside it.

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
    if type(made) is StatefulDataLoader:
        forget_probes(made)  # They may say how torch's loader was built, which is not how to build this one.
    original = loader if isinstance(loader, StatefulDataLoader) else None
    if original is None:
        show_argument(made, "shuffle", None)  # torch does not keep `shuffle`: it has become the sampler.
    else:
        settings = original._loader_settings()
        arguments = {name: getattr(settings, name) for name in DEFAULTS} | arguments
        for name in vars(made).keys() & DEFAULTS.keys():
            del vars(made)[name]
    arguments = DEFAULTS | arguments | {"seed": check_seed(arguments.get("seed"))}
    if arguments["seed"] is not None and _is_plain_shuffle(made):
        _replace_sampler(made, PermutationSampler._for_loader(made.dataset, arguments["seed"]))
    made._loader_adopt(arguments, original)
    if original is None and (unused := vars(made).pop("next_iter_state", None)):  # what torchdata's loader had loaded
        StatefulDataLoader.load_state_dict(made, unused)
    return made


def _check(loader: object, arguments: dict[str, Any]) -> None:
    attributes = attribute(loader, "__dict__") or {}
    inner = {name: value for name, value in attributes.items() if isinstance(value, DataLoader) and value is not loader}
    if not isinstance(loader, DataLoader):
        advice = f". {_CONVERT_INNER.format(min(inner))}" if inner else ""
        raise TypeError(f"make_stateful takes a torch.utils.data.DataLoader, got {type(loader).__name__}{advice}")
    for name, other in inner.items() if type(loader).__iter__ is not DataLoader.__iter__ else ():
        if attributes.get("dataset", other.dataset) is other.dataset:  # A wrapper has that loader's dataset, or none.
            raise TypeError(
                f"{type(loader).__name__} only wraps another loader, so converting it would save nothing. "
                f"{_CONVERT_INNER.format(name)}. If the wrapper reads ahead, save that with state_dict(after_batch=n). "
                f"If x.{name} serves something else, set it after the conversion"
            )
    if unknown := sorted(arguments.keys() - DEFAULTS.keys()):
        raise TypeError(f"make_stateful takes only the arguments {tuple(DEFAULTS)}, got {unknown}")
    is_known = isinstance(loader, StatefulDataLoader) or is_torchdata_loader(type(loader))
    if hasattr(type(loader), "state_dict") and not is_known:
        warnings.warn(
            f"{type(loader).__name__} has a state_dict() of its own, which hides ours. To save the loader exactly, "
            "call StatefulDataLoader.state_dict(loader) and StatefulDataLoader.load_state_dict(loader, state).",
            ResumeWarning,
            stacklevel=3,
        )


def _is_plain_shuffle(loader: Any) -> bool:
    """Whether the loader's sampler is what `shuffle=True` makes, which `seed=` replaces."""
    sampler = loader.sampler
    if follows_loader(sampler):
        return True
    is_torchs = type(sampler) is RandomSampler and sampler.data_source is loader.dataset and not sampler.replacement
    return is_torchs and sampler.generator is loader.generator and len(sampler) == len(sampler.data_source)


def _replace_sampler(loader: DataLoader[Any], sampler: Any) -> None:
    """Replace the loader's sampler. Batch samplers around it are copied, since the unconverted loader shares them."""
    chain = list(samplers_in(loader.sampler if loader.batch_sampler is None else loader.batch_sampler).values())
    inner = sampler
    for link in chain[1:]:
        link = copy.copy(link)
        link.sampler = inner
        inner = link
    if chain[0] is loader.sampler:
        vars(loader).update(sampler=sampler, batch_sampler=None if loader.batch_sampler is None else inner)


def _new(kind: type, repeats: bool) -> StatefulDataLoader[Any]:
    """Return a blank loader. Its `__init__` is not run: the arguments are unknown, and it may start workers."""
    return cast("StatefulDataLoader[Any]", object.__new__(_stateful_class(kind, repeats)))


@functools.cache
def _stateful_class(kind: type, repeats: bool) -> type:
    """Return the stateful class for loaders of class `kind`. `repeats` says that they repeat their sampler for ever."""
    if issubclass(StatefulDataLoader, kind):
        return StatefulDataLoader
    if issubclass(kind, StatefulDataLoader) and (issubclass(kind, EpochByEpoch) or not repeats):
        return kind
    bases: tuple[type, ...] = (kind, StatefulDataLoader)
    if repeats:
        bases = (EpochByEpoch, kind, UnderRepeating)
    elif is_torchdata_loader(kind):  # Our class goes first, so that its methods override torchdata's.
        bases = (StatefulDataLoader, kind)

    def reduce(loader: StatefulDataLoader[Any], protocol: int) -> tuple[Any, ...]:
        return _new, (kind, repeats), loader.__getstate__()  # Pickle could not find the new class by name.

    namespace = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__reduce_ex__": reduce}
    return types.new_class(kind.__name__, bases, exec_body=lambda body: body.update(namespace))


# Loaders that keep their workers by wrapping their sampler in one that repeats it for ever.
#
# Such a loader holds one endless iterator, and its `__iter__` takes an epoch's worth of batches from it. The classes
# below give it a new, finite iterator for each epoch instead, and keep the workers through `persistent_workers`.


def repeats_its_sampler(loader: DataLoader[Any]) -> bool:
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    length = length_of(attribute(outer, "sampler"))
    if length is None or hasattr(outer, "__len__") or type(loader).__iter__ is DataLoader.__iter__:
        return False
    return length_of(loader) == length


class _EpochIsOver(Exception):
    """Ends the library's `__iter__` early. A generator would turn `StopIteration` into a `RuntimeError`."""


class CurrentEpoch(Iterator[Any]):
    """Replaces the endless iterator of a library's loader, and yields from our iterator over one epoch.

    The library's loop asks for a whole epoch's batches. A resumed epoch has fewer, so `_EpochIsOver` ends that loop.
    """

    _workers = ()  # A library that finds this name of torch's iterators calls `_shutdown_workers`.

    def __init__(self) -> None:
        self._loader: Callable[[], Any] = type(None)  # a weak reference, once the loader has been iterated
        self._epoch: Iterator[Any] | None = None

    @staticmethod
    def of(loader: object) -> CurrentEpoch:
        current: CurrentEpoch = vars(loader)[CURRENT]
        return current

    def begin(self, loader: StatefulDataLoader[Any]) -> None:
        """Have the next fetch start an epoch. Until then, the library may still ask for new workers."""
        self._loader = weakref.ref(loader)
        self._epoch = None

    def __next__(self) -> Any:
        if self._epoch is None and (loader := self._loader()) is not None:
            self._epoch = StatefulDataLoader._get_iterator(loader)
        for batch in self._epoch or ():
            return batch
        raise _EpochIsOver

    def _shutdown_workers(self) -> None:
        if (loader := self._loader()) is not None:
            StatefulDataLoader.close(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return CurrentEpoch, ()


class UnderRepeating(StatefulDataLoader[Any]):
    """The `super()` of a library's loader class whose sampler is in a wrapper that repeats it for ever.

    It has our loader iterate the sampler without that wrapper, so that each epoch ends.
    """

    def __iter__(self) -> Any:
        return CurrentEpoch.of(self)

    def _get_iterator(self) -> Any:
        """Stop the workers. A library calls this to get new workers, for example after it has changed the dataset."""
        StatefulDataLoader.close(self)
        return CurrentEpoch.of(self)

    def _loader_adjust(self, settings: Settings) -> Settings:
        settings = settings._replace(persistent_workers=settings.num_workers > 0)
        if settings.batch_sampler is None:
            return settings._replace(sampler=settings.sampler.sampler)
        return settings._replace(batch_sampler=settings.batch_sampler.sampler)


class EpochByEpoch:
    """Starts a new, finite iterator of ours for each `__iter__` of a library's loader that repeats its sampler.

    It precedes the library's class in the MRO. The library's `__iter__` reads that iterator through `CurrentEpoch`.
    """

    def __iter__(self: Any) -> Iterator[Any]:
        current = CurrentEpoch.of(self)
        current.begin(self)
        with contextlib.suppress(_EpochIsOver):
            yield from super().__iter__()  # type: ignore[misc]
            # The library's loop stops after `len(self)` batches. Fetch once more, since our loader counts an epoch as
            # finished only when its iterator has raised `StopIteration`.
            next(current)
