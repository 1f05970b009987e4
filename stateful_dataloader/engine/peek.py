"""Gets the next batch and leaves all as it was."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.generators import GLOBAL_NAMES
from ..checkpoint.worker_state import WorkerState
from ..holdings import own_attributes
from ..probing import unless_it_raises
from ..protocols import EPOCH_ATTRIBUTES
from .breaks import after_break
from .controller import Controller
from .iterator import LoaderIterator
from .lifecycle import Phase
from .settings import Settings
from .worker import UserState
from .worker.blanks import Blanks

_UNREPEATABLE = (
    "peek() has changed the stream: it gave another first batch when it was asked again, so it can be read only once "
    "or is not repeatable. The batches that were looked at may be missing from the loop. Give it a state_dict()."
)


def peek(controller: Controller, settings: Settings) -> Any:
    running = controller.running_epoch()
    delivery = None if running is None else running.peek()
    if delivery is not None:
        # The loop is to get it too, and unchanged. A tensor with a gradient's history cannot be copied.
        return unless_it_raises(delivery.batch, copy.deepcopy, delivery.batch)
    batch = _from_a_twin(controller, settings)
    is_read_directly = settings.is_stream and not (settings.num_workers or controller.objects.dataset.has_state())
    if is_read_directly and fingerprint(batch) != fingerprint(_from_a_twin(controller, settings)):
        controller.warn(_UNREPEATABLE)
    return batch


def _from_a_twin(controller: Controller, settings: Settings) -> Any:
    """A second loader on the same objects resumes from this one's checkpoint, and then the objects are put back."""
    objects = controller.objects
    current = controller.current
    left = after_break(current.left_state(), objects, objects_are_current=True) if _is_left(controller) else None
    goes_on = left is None and current.is_running and not current.status.state.finished
    with current.disturbed() if goes_on else contextlib.nullcontext(), controller.lent(settings) as checkpoint:
        if left is not None:
            checkpoint = checkpoint._replace(state=left, skip=controller.next_epochs_skip)
        ended = checkpoint.state.finished
        dataset = None if checkpoint.state.config.num_workers else next(iter(checkpoint.state.workers), None)
        sampler = checkpoint.state.sampler.worker if checkpoint.state.sampler else None
        twin = controller.twin(settings)
        try:
            with _put_back(objects.dataset, dataset, ended), _put_back(objects.sampler, sampler, ended):
                try:
                    twin.load(settings, checkpoint, skip_finished_epoch=True)
                    for batch in LoaderIterator(twin, None, lambda _: settings):
                        return batch
                finally:
                    twin.close(kills=False)
        finally:
            controller.restore(settings, checkpoint)
    raise ValueError("there is no batch to peek at: the next epoch is empty. Check the dataset and drop_last")


def _is_left(controller: Controller) -> bool:
    """The current epoch is unfinished, and the next batch will be the first of another."""
    status = controller.current.status
    if status.phase in (Phase.STARTING, Phase.FETCHING):
        return False
    return not (status.state.finished or status.awaits_iterator or controller.running_epoch())


@contextlib.contextmanager
def _put_back(user: UserState, saved: WorkerState | None, is_between_epochs: bool) -> Iterator[None]:
    """What a checkpoint may not hold: the state when snapshots are off, a count of epochs, and what first use makes."""
    blanks = Blanks(user)
    snapshot = user.try_capture()
    attributes = own_attributes(user.target)
    counts = {}
    if attributes is not None and not user.has_own_state():
        counts = {name: count for name in EPOCH_ATTRIBUTES if type(count := getattr(user.target, name, None)) is int}
    try:
        yield
    finally:
        blanks.unmake(blanks.made())
        if is_between_epochs and saved is not None and saved.previous_epoch_tail:
            user.note_moved()  # Playing the tail is the surer way back.
        elif not (snapshot and snapshot.matches(user.try_capture())) or user.waiting:
            user.note_moved()
            user.settle(snapshot, user.was_iterated and is_between_epochs, GLOBAL_NAMES)
        for name, count in counts.items():
            if attributes is not None and name in attributes:
                attributes[name] = count
