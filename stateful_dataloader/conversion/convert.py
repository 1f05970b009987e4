"""Makes a stateful loader out of one that a library has built."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader

from .. import torch_private
from ..compat.torchdata import is_torchdata_loader
from ..engine.iterator import LoaderIterator
from ..errors import ResumeWarning
from ..loader import OUR_ARGUMENTS, StatefulDataLoader
from ..probing import attribute
from .reading_ahead import AboveGenerator, UnderGenerator
from .repeating import CURRENT, CurrentEpoch, EpochByEpoch, UnderRepeating, repeats_its_sampler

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
