"""Gets a loader's next batch and changes nothing.

In mid-epoch the running pass makes its next batch early, and *holds* it for the loop. That would show in a dataset or a
sampler with state, and between epochs there is no pass to ask. There a *copy* of the loader, on copies of the objects,
resumes from this one's checkpoint and is iterated once, through its class's own `__iter__`.
"""

from __future__ import annotations

import copy
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...checkpoint.fingerprint import fingerprint
from ...checkpoint.generators import GlobalGenerators
from ...errors import StateError
from ...introspection.probing import call_or_default
from ..order import batching_of
from ..settings import Settings
from ..user_state.copies import copies_of_handles, copy_of, light_copy_of, throwaway
from ..user_state.search import GLOBAL_GENERATORS
from .controller import Controller
from .iterator import LoaderIterator

_UNREPEATABLE = (
    "peek() has changed the {0}: it gave another first batch when it was asked again, so it can be read only once "
    "or is not repeatable. The batches that were looked at may be missing from the loop. Give it a state_dict()."
)
_MADE = (
    "peek() has changed the dataset: its first use made {0} in a class, a module or a closure, which a copy shares. "
    "Make that in __init__, or pass seed= to the loader."
)
_KEEPS_THINGS = (
    "peek() may not give the loop's next batch: the iterator of {0} keeps something from one batch to the next, such "
    "as a count or a batch that it has read ahead, and a running iterator cannot be copied. Store it on the loader."
)
_UNCOPYABLE = (
    "peek() needs a copy of a dataset or sampler with state here, but copy.deepcopy raised {0!r}. "
    "Keep that object in a local variable of __iter__, or define __deepcopy__"
)


class Twin(NamedTuple):
    """A copy of a loader."""

    batches: Any
    controller: Controller
    settings: Settings


class Peeking(NamedTuple):
    """What `peek` needs of a loader."""

    loader: Any
    controller: Controller
    settings: Settings
    make_twin: Callable[[dict[int, Any]], Twin]  # given the copies so far, by the ids of their originals
    changes_batches: bool  # Its class has an iterator of its own.
    after_batch: int | None  # of those that this has passed on


Read = Callable[[Peeking, Twin], Any]  # gets a batch from the copy


def peek(loader: Peeking) -> Any:
    controller = loader.controller
    running = None if loader.changes_batches else controller.running_epoch()
    names = controller.objects.names()
    must_copy = controller.objects.has_state_here(loader.settings)
    with throwaway({}) as copies:
        failure = _copy_objects(loader, copies, with_handles=running is None) if must_copy else None
        if running is not None and (failure or not must_copy) and (delivery := running.peek()) is not None:
            # The loop is to get it too, and unchanged. A tensor with a gradient's history cannot be copied.
            return call_or_default(delivery.batch, copy.deepcopy, delivery.batch)
        if failure is not None:
            raise StateError(_UNCOPYABLE.format(failure)) from failure
        if not must_copy:
            _copy_objects(loader, copies)
        batch = _from_twin(loader, copies, _first_batch)
    if loader.changes_batches and loader.after_batch is None and _iterator_keeps_things(loader):
        controller.warn(_KEEPS_THINGS.format(type(loader.loader).__name__))
    role = _role_without_state(loader)
    controller.objects.poll()
    if loader.settings.seed is None and (made := controller.objects.names() - names):
        controller.warn(_MADE.format(min(made).partition(":")[0]))
    elif role and fingerprint(batch) != call_or_default(None, _fingerprint_of, loader, _first_batch):
        controller.warn(_UNREPEATABLE.format(role))
    return batch


def stand_in_for(name: str, value: Any, iterate: Callable[[], Iterator[Any]], copies: dict[int, Any]) -> Any:
    """For an attribute of the loader, in its copy. A subclass may keep one iterator, which the copy must not read."""
    if isinstance(value, LoaderIterator):
        return (batch for _ in range(1) for batch in iterate())  # It is opened once the copy is in its place.
    shared = _refusal(name) if isinstance(value, Iterator) and not isinstance(value, io.IOBase) else value
    return call_or_default(shared, light_copy_of, value, value, copies)


def _refusal(name: str) -> Iterator[Any]:
    raise StateError(f"peek() would take a batch from the loader's attribute {name!r}, which cannot be copied")
    yield


def _fingerprint_of(loader: Peeking, read: Read) -> int:
    with throwaway({}) as copies:
        _copy_objects(loader, copies)
        return fingerprint(_from_twin(loader, copies, read))


def _iterator_keeps_things(loader: Peeking) -> bool:
    """Whether a copy's second batch is another if a new iterator gives it, as one has to for `peek()`."""
    running = loader.controller.running_epoch()
    if running is None or not running.given:
        return False
    try:
        found = {_fingerprint_of(loader, functools.partial(_second_batch, anew=anew)) for anew in (False, True)}
    except Exception:  # The epoch has no second batch, or its loop will meet this error too.
        return False
    return len(found) > 1


def _second_batch(loader: Peeking, twin: Twin, anew: bool) -> Any:
    batches = iter(twin.batches)
    next(batches)
    if anew:
        twin.controller.load(twin.settings, twin.controller.checkpoint(twin.settings))
        batches = iter(twin.batches)
    return next(batches)


def _copy_objects(loader: Peeking, copies: dict[int, Any], with_handles: bool = True) -> Exception | None:
    """Adds those that running would change to `copies`. If that fails it returns why, and adds the real ones."""
    failure = _try_to_copy(loader, copies, with_handles=False)  # Looking for handles takes time.
    return _try_to_copy(loader, copies, with_handles=True) if failure and with_handles else failure


def _try_to_copy(loader: Peeking, copies: dict[int, Any], with_handles: bool) -> Exception | None:
    settings = loader.settings
    objects = loader.controller.objects
    whole = settings.dataset, settings.collate_fn, settings.generator, *settings.samplers.values()
    made = {id(loader.loader): loader.loader}  # A method of the loader may be its `collate_fn`.
    made |= {id(each): each for each in GLOBAL_GENERATORS}  # as behind a held `random.uniform`
    made |= copies_of_handles(whole) if with_handles else {}
    is_changed = objects.dataset.has_state() or objects.epochs.reach_dataset()
    try:
        if settings.num_workers and not is_changed:  # Each worker copies it.
            copy_of(whole, whole[:2], made)
        elif settings.is_stream or is_changed:
            copy_of(whole, (), made)
        else:  # All that reading may change is a generator, or what first use makes.
            light_copy_of(whole, settings.dataset, made)
    except Exception as error:
        with throwaway(made):
            copies.update({id(each): each for each in whole})
        return error
    copies.update(made)
    return None


def _from_twin(loader: Peeking, copies: dict[int, Any], read: Read) -> Any:
    controller = loader.controller
    # A generator in a closure, a class or a module is not copied, and one that cannot be copied may have an epoch.
    with controller.rng.kept(), GlobalGenerators().kept(), controller.objects.epochs.kept():
        twin = loader.make_twin(copies)
        try:
            controller.copy_next_place(loader.settings, twin.controller, twin.settings, loader.after_batch)
            return read(loader, twin)
        finally:
            twin.controller.close(kills=False)


def _first_batch(loader: Peeking, twin: Twin) -> Any:
    for _ in range(1 + twin.controller.resumes_in_mid_epoch):  # The rest of that epoch may be empty.
        if loader.controller.is_in_own_loop and twin.controller.begins_unnamed_epoch:
            twin.controller.set_epoch(twin.controller.epoch)
        for batch in twin.batches:
            return batch
    raise ValueError("there is no batch to peek at: the next epoch is empty. Check the dataset and drop_last")


def _role_without_state(loader: Peeking) -> str | None:
    """Of what is iterated in this process, and may read from something that its copy shares."""
    settings = loader.settings
    objects = loader.controller.objects
    if settings.is_stream:
        return None if settings.num_workers or objects.dataset.has_state() else "stream"
    if not (batching_of(settings).seekable or objects.sampler.has_state()):
        return "sampler"
    return None if settings.num_workers or objects.dataset.has_state() else "dataset"
