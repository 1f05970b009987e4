"""Gets the next batch and leaves all as it was."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.records import Checkpoint, EpochState, SamplerState
from ..checkpoint.worker_state import WorkerState, carry_over
from ..holdings import own_attributes
from ..protocols import EPOCH_ATTRIBUTES
from .controller import Controller
from .iterator import LoaderIterator
from .lifecycle import Phase
from .settings import Settings
from .worker import UserState

_UNREPEATABLE = (
    "peek() has changed the stream: it gave another first batch when it was asked again, so it can be read only once "
    "or is not repeatable. The batches that were looked at may be missing from the loop. Give it a state_dict()."
)


def peek(controller: Controller, settings: Settings) -> Any:
    running = controller.running_epoch()
    delivery = None if running is None else running.peek()
    if delivery is not None:
        return copy.deepcopy(delivery.batch)  # The loop is to get it too, and unchanged.
    batch = _from_a_twin(controller, settings)
    is_read_directly = settings.is_stream and not (settings.num_workers or controller.objects.dataset.has_state())
    if is_read_directly and fingerprint(batch) != fingerprint(_from_a_twin(controller, settings)):
        controller.warn(_UNREPEATABLE)
    return batch


def _from_a_twin(controller: Controller, settings: Settings) -> Any:
    """A second loader on the same objects resumes from this one's checkpoint, and then the objects are put back."""
    objects = controller.objects
    status = controller.current_status
    is_left = not (status.state.finished or status.awaits_iterator or controller.running_epoch())
    if status.phase in (Phase.STARTING, Phase.FETCHING):
        is_left = False
    with controller.lent(settings) as checkpoint:
        if is_left:
            checkpoint = _after_break(checkpoint, objects.dataset, objects.sampler)
        twin = Controller(settings)
        twin.warn = controller.warn
        try:
            with _put_back(objects.dataset, checkpoint), _put_back(objects.sampler, checkpoint):
                try:
                    twin.load(settings, checkpoint, skip_finished_epoch=True)
                    for batch in LoaderIterator(twin, None, lambda _: settings):
                        return batch
                finally:
                    twin.close(kills=False)
        finally:
            controller.restore(settings, checkpoint)
    raise ValueError("there is no batch to peek at: the next epoch is empty")


def _after_break(checkpoint: Checkpoint, dataset: UserState, sampler: UserState) -> Checkpoint:
    """The next iterator will start a new epoch, from where the old one has left the objects."""

    def between_epochs(worker: WorkerState, user: UserState) -> WorkerState:
        needs_replay = user.has_state() or checkpoint.state.config.num_workers
        return (carry_over(worker) if needs_replay else WorkerState())._replace(ended=True)

    state = checkpoint.state
    order = (
        state.sampler and state.sampler.worker and SamplerState(worker=between_epochs(state.sampler.worker, sampler))
    )
    workers = [between_epochs(worker, dataset) for worker in state.workers if state.config.workers_carry_over]
    return checkpoint._replace(state=EpochState(state.config, order or None, tuple(workers), finished=True), skip=0)


@contextlib.contextmanager
def _put_back(user: UserState, checkpoint: Checkpoint) -> Iterator[None]:
    """What a checkpoint may not hold: the state when snapshots are off, a count of epochs, and what first use makes."""
    mark = user.search.mark()
    snapshot = user.try_capture()
    attributes = own_attributes(user.target)
    counts = {}
    if attributes is not None and not user.has_own_state():
        counts = {name: count for name in EPOCH_ATTRIBUTES if type(count := getattr(user.target, name, None)) is int}
    try:
        yield
    finally:
        user.search.unmake_since(mark)
        if not (snapshot and snapshot.matches(user.try_capture())) or user.waiting:
            user.note_moved()
            user.settle(snapshot, after_end=user.was_iterated and checkpoint.state.finished)
        for name, count in counts.items():
            if attributes is not None and name in attributes:
                attributes[name] = count
