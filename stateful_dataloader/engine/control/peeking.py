"""`loader.peek()`: gets the next batch and changes nothing. There are two ways.

In mid-epoch, the running iterator makes its next batch early and keeps it for the loop (`early_batch.py`).

But an early batch would change a dataset or a sampler that has state, and between epochs there is no iterator to ask.
Those cases use a *twin*: a throwaway loader of the same class, on copies of the objects. It loads this loader's
checkpoint and gives one batch, through its class's own `__iter__`.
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
from ..user_state.search import global_generator_objects
from .controller import Controller
from .following import Opening
from .iterator import LoaderIterator
from .saving import early_exit_at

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
    """A throwaway copy of a loader."""

    batches: Any  # the copy itself
    controller: Controller
    settings: Settings


class Peeking(NamedTuple):
    """The parts of a loader that `peek` uses."""

    loader: Any
    controller: Controller
    settings: Settings
    # Makes a throwaway copy of the loader. Its argument maps the `id` of the dataset and of each sampler to a copy.
    make_twin: Callable[[dict[int, Any]], Twin]
    changes_batches: bool  # A subclass overrides `__iter__` or `_get_iterator`, so `peek` must run on a copy.
    # Set if a subclass's iterator reads ahead: how many batches the training loop has had. `peek` gives the next one.
    after_batch: int | None


Read = Callable[[Peeking, Twin], Any]  # gets a batch from a throwaway copy of the loader


def peek(loader: Peeking) -> Any:
    manager = loader.controller.manager
    running = None if loader.changes_batches else manager.running_epoch()
    names = manager.objects.names()
    must_copy = manager.objects.has_state_here(loader.settings)
    with throwaway({}) as copies:
        failure = _copy_objects(loader, copies, with_handles=running is None) if must_copy else None
        if running is not None and (failure or not must_copy) and (delivery := running.peek()) is not None:
            # Return a copy, since the loop will get this batch too. If it cannot be copied, as with a tensor that has
            # autograd history, return the batch itself.
            return call_or_default(delivery.batch, copy.deepcopy, delivery.batch)
        if failure is not None:
            raise StateError(_UNCOPYABLE.format(failure)) from failure
        if not must_copy:
            _copy_objects(loader, copies)
        batch = _from_twin(loader, copies, _first_batch)
    if loader.changes_batches and loader.after_batch is None and _iterator_keeps_things(loader):
        manager.warn(_KEEPS_THINGS.format(type(loader.loader).__name__))
    # The batch came from a copy of the loader, which shares globals, closures and sources such as a queue with the
    # original. Warn if peeking has created a random generator or a stateful object in those, or has used up a batch,
    # which shows as a second peek giving a different one.
    role = _role_without_state(loader)
    manager.objects.poll()
    if loader.settings.seed is None and (made := manager.objects.names() - names):
        manager.warn(_MADE.format(min(made).partition(":")[0]))
    elif role and fingerprint(batch) != call_or_default(None, _fingerprint_of, loader, _first_batch):
        manager.warn(_UNREPEATABLE.format(role))
    return batch


def stand_in_for(name: str, value: Any, iterate: Callable[[], Iterator[Any]], copies: dict[int, Any]) -> Any:
    """Return the value that `peek()`'s copy of the loader gets for one attribute. `iterate` iterates that copy.

    A subclass may keep a running iterator in an attribute, and the copy must not take batches from the real one.
    """
    if isinstance(value, LoaderIterator):
        # A generator, so that `iterate()` is called only at the first `next()`, after the copy has loaded its state.
        return (batch for _ in range(1) for batch in iterate())
    shared = _refusal(name) if isinstance(value, Iterator) and not isinstance(value, io.IOBase) else value
    return call_or_default(shared, _copy_whole, value, copies)


def _copy_whole(value: Any, copies: dict[int, Any]) -> Any:
    """Copy `value`, with `copies` as `deepcopy`'s memo. If that raises, remove the entries that it added."""
    count = len(copies)
    try:
        return light_copy_of(value, value, copies)
    except Exception:
        with throwaway({key: copies.pop(key) for key in list(copies)[count:]}):
            raise


def _refusal(name: str) -> Iterator[Any]:
    """Return an iterator that raises if it is read."""
    raise StateError(f"peek() would take a batch from the loader's attribute {name!r}, which cannot be copied")
    yield


def _fingerprint_of(loader: Peeking, read: Read) -> int:
    with throwaway({}) as copies:
        _copy_objects(loader, copies)
        return fingerprint(_from_twin(loader, copies, read))


def _iterator_keeps_things(loader: Peeking) -> bool:
    """Whether a loader subclass's iterator has state of its own, such as a count, which a new iterator would lack.

    To find out, one copy of the loader gives two batches from one iterator, and another copy opens a new iterator for
    its second batch.
    """
    running = loader.controller.manager.running_epoch()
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
        twin.controller.load(twin.settings, twin.controller.manager.checkpoint(twin.settings))
        batches = iter(twin.batches)
    return next(batches)


def _copy_objects(loader: Peeking, copies: dict[int, Any], with_handles: bool = True) -> Exception | None:
    """Copy the loader's dataset, samplers, `collate_fn` and `generator`, as far as making a batch could change them.

    This fills `copies`, which maps an original's `id()` to its copy. If copying raises and `with_handles` is true, a
    slower second try gives the copies new locks and reopened files. If no try succeeds, each `id()` is mapped to the
    original itself, and the exception is returned.
    """
    failure = _try_to_copy(loader, copies, with_handles=False)
    return _try_to_copy(loader, copies, with_handles=True) if failure and with_handles else failure


def _try_to_copy(loader: Peeking, copies: dict[int, Any], with_handles: bool) -> Exception | None:
    settings = loader.settings
    objects = loader.controller.manager.objects
    whole = settings.dataset, settings.collate_fn, settings.generator, *settings.samplers.values()
    # `made` is `deepcopy`'s memo, so an object that maps to itself is shared and not copied. Share the loader and the
    # global generators, since bound methods such as `loader.collate` and `random.uniform` lead to them.
    made = {id(loader.loader): loader.loader}
    made |= {id(each): each for each in global_generator_objects()}
    made |= copies_of_handles(whole) if with_handles else {}
    is_changed = objects.dataset.has_state() or objects.epochs.dataset_has_set_epoch()
    try:
        if settings.num_workers and not is_changed:  # Share the dataset and `collate_fn`: workers copy them anyway.
            copy_of(whole, whole[:2], made)
        elif settings.is_stream or is_changed:
            copy_of(whole, (), made)
        else:  # Reading a stateless map-style dataset changes only generators or lazy attributes, so share its samples.
            light_copy_of(whole, settings.dataset, made)
    except Exception as error:
        with throwaway(made):
            copies.update({id(each): each for each in whole})
        return error
    copies.update(made)
    return None


def _from_twin(loader: Peeking, copies: dict[int, Any], read: Read) -> Any:
    manager = loader.controller.manager
    # After the block, restore what the throwaway loader shares with the original: generators in closures, classes and
    # modules, and the epoch numbers of any dataset or sampler that was not copied.
    # A library's stream may keep its count of epochs in shared memory, which its copy shares too.
    adapters = manager.objects.dataset.adapters
    counters = adapters.read_epochs()
    with manager.rng.kept(), GlobalGenerators().kept(), manager.objects.epochs.kept():
        twin = loader.make_twin(copies)
        try:
            _bring_to_next_batch(loader, twin)
            return read(loader, twin)
        finally:
            twin.controller.manager.close(kills=False)
            if adapters.read_epochs() != counters:
                adapters.write_epochs(counters)


def _bring_to_next_batch(loader: Peeking, twin: Twin) -> None:
    """Load the loader's copy, `twin`, with a checkpoint whose first batch is the one that the real loop gets next."""
    controller, manager = loader.controller, loader.controller.manager
    epoch, status = manager.described()
    checkpoint = manager.checkpoint(loader.settings, loader.after_batch)
    rng = epoch.rng
    goes_on = manager.is_loaded or manager.running_epoch() is not None
    opening = Opening.NEXT if goes_on else controller.next_opening()
    # If the last iterator was a lone `next(iter(loader))`, the next `iter()` will rewind to `bookmark`, the state from
    # before that call. So start the copy there too.
    if opening is Opening.AGAIN and controller.bookmark is not None:
        checkpoint = controller.bookmark.checkpoint._replace(signature=checkpoint.signature)
        rng = controller.bookmark.rng
    elif not goes_on:  # The next batch begins a new epoch.
        early_exit = (
            None if checkpoint.state.finished else early_exit_at(epoch, epoch.status.state, True, manager.objects)
        )
        if opening in (Opening.SAME_NUMBER, Opening.ANOTHER_TRY):
            status = status.renumbered(epoch.status)
        skip = 0 if early_exit else status.skip_at_start(epoch.status)
        checkpoint = checkpoint._replace(next_epoch=status.next_epoch, early_exit=early_exit, skip=skip)
    elif manager.is_loaded and manager.is_passing_over and checkpoint.early_exit:
        checkpoint = checkpoint._replace(early_exit=checkpoint.early_exit._replace(is_over=True))
    twins = twin.controller.manager
    twins.objects.epochs.take_as_told(manager.objects.epochs.told)
    if twins.objects.sampler.attributes is not None and manager.objects.sampler.attributes is not None:
        twins.objects.sampler.attributes.imitate(manager.objects.sampler.attributes)
    twin.controller.load(twin.settings, checkpoint)
    if twins.rng.data is not None and rng.data is not None and loader.after_batch is None:
        twins.rng.data.imitate(rng.data)
    if checkpoint.early_exit and not goes_on:
        twin.controller.skip(status.skip_at_start(epoch.status))
    variant = epoch.status.state.config.variant + 1 if opening is Opening.ANOTHER_TRY else 0
    twins.vary_next_epoch(variant)


def _first_batch(loader: Peeking, twin: Twin) -> Any:
    # After a load in mid-epoch, that epoch may have no batch left. A second `iter()` then starts the next epoch.
    for _ in range(1 + twin.controller.manager.resumes_in_mid_epoch):
        if loader.controller.is_in_own_loop and twin.controller.manager.begins_unnamed_epoch:
            twin.controller.set_epoch(twin.controller.manager.epoch_number)
        for batch in twin.batches:
            return batch
    raise ValueError("there is no batch to peek at: the next epoch is empty. Check the dataset and drop_last")


def _role_without_state(loader: Peeking) -> str | None:
    """Return "stream", "sampler" or "dataset" if this process reads such an object that has no `state_dict()`.

    `peek()` reads a copy of that object. If the two share a source, such as a queue, the real loop may lose a batch.
    """
    settings = loader.settings
    objects = loader.controller.manager.objects
    if settings.is_stream:
        return None if settings.num_workers or objects.dataset.has_state() else "stream"
    if not (batching_of(settings).seekable or objects.sampler.has_state()):
        return "sampler"
    return None if settings.num_workers or objects.dataset.has_state() else "dataset"
