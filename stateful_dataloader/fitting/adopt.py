"""Turns a state of torchdata's into a checkpoint of this loader's, or says why it cannot. It changes nothing.

torchdata saves less: no epoch, no generators and nothing that identifies the data. Those are taken from the
loader as it stands, and the tracks get no fingerprint.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ..engine.commons import Commons
from ..engine.order import layout_of
from ..engine.settings import Settings
from ..engine.signature import signature_of
from ..errors import ResumeWarning, StateError
from ..state.format import Saved
from ..state.records import Checkpoint, Ledger, Plan
from ..state.torchdata import TorchdataState, Worker, read_torchdata_state, track_at_end, track_inside
from ..state.track import Track
from .adopt_order import adopt_order, generators_after, refusal, tasks_since_snapshot


def adopt(state: Mapping[str, Any], settings: Settings, commons: Commons, epoch: int) -> Saved:
    """`epoch` numbers the pass that is delivered next."""
    old = read_torchdata_state(state)
    if old.is_stream != settings.is_stream:
        kinds = {True: "iterable", False: "map-style"}
        raise refusal(f"its dataset was {kinds[old.is_stream]}, and this one is {kinds[settings.is_stream]}")
    if old.num_workers and not settings.in_order and not old.finished:
        _doubt(settings, "with in_order=False it did not save which batches had been delivered")
    plan = Plan(
        epoch=epoch - old.finished,
        workers=old.num_workers,
        persistent=settings.persistent_workers and old.num_workers > 0,
        batch_size=settings.batch_size if settings.is_stream else layout_of(settings).size,
        base_seed=old.base_seed,
        pipe_seed=old.pipe_seed,
    )
    adopt_pass = _of_stream if settings.is_stream else _of_map_style
    ledger, skip = adopt_pass(old, settings, commons, plan)
    checkpoint = Checkpoint(
        signature_of(settings),
        ledger._replace(finished=old.finished),
        next_epoch=ledger.plan.epoch + 1,
        skip=0 if old.finished else skip,
        epochs=ledger.plan.epochs,
        seeds=commons.seeding.saved(None) if settings.seed is None else None,
        generators=generators_after(old, settings, commons),
    )
    return Saved((checkpoint,))


def _doubt(settings: Settings, why: str) -> None:
    if settings.resume != "best_effort":
        raise refusal(why, 'Pass resume="best_effort" to go on regardless, or start without the state')
    warnings.warn(f"This resume is not exact: the state is torchdata's, and {why}.", ResumeWarning, stacklevel=2)


def _outlives_pass(plan: Plan) -> bool:
    return plan.persistent or not plan.workers


def _of_map_style(old: TorchdataState, settings: Settings, commons: Commons, plan: Plan) -> tuple[Ledger, int]:
    lanes, has_state = len(old.workers), any(worker.parts for worker in old.workers)
    order = adopt_order(old, settings, lambda why: _doubt(settings, why))
    if old.finished and not (has_state and _outlives_pass(plan)):
        return Ledger(plan, order.place), 0
    ledger = Ledger(plan, order.place, (Track(),) * lanes, order.batches % lanes, order.batches, order.samples)
    if not has_state:
        return ledger, order.skip
    # The dataset's state has to see the samples that were loaded after the snapshot, so they cannot be skipped.
    tasks, place = tasks_since_snapshot(old, settings, commons, order.place)
    tracks = []
    for lane, worker in enumerate(old.workers):
        own = [[task.indices, None] for task in tasks[(lane - old.turn) % lanes :: lanes]]
        track = track_inside(worker.parts, -(-old.batches // lanes), len(own), own or None)
        if old.finished:
            track = Track(ended=True, lead_in=track) if own else Track(ended=True, objects=track.objects)
        tracks.append(track)
    batches, samples = order.batches + len(tasks), order.samples + sum(len(task.positions) for task in tasks)
    place = None if old.finished and tasks else place
    return Ledger(plan, place, tuple(tracks), batches % lanes, batches, samples), order.skip - len(tasks)


def _of_stream(old: TorchdataState, settings: Settings, commons: Commons, plan: Plan) -> tuple[Ledger, int]:
    lanes, size, quirks = len(old.workers), settings.batch_size or 1, commons.dataset.quirks
    if old.finished and (quirks.is_bare or not _outlives_pass(plan)):
        return Ledger(plan), 0
    if quirks.is_bare and old.batches:
        plan = _with_epoch_of(old.workers[0], plan)
    has_state = any(worker.parts for worker in old.workers)
    if not has_state or settings.resume == "replay" or quirks.why_replayed():
        if not old.finished:
            _check_replay(old, settings)
        return Ledger(plan, None, (Track(),) * lanes), old.batches + old.since
    tracks = []
    for lane, worker in enumerate(old.workers):
        if worker.ended:
            tracks.append(track_at_end(worker.parts))
        elif old.finished:  # Its snapshot is from before the end, and is played to there.
            tracks.append(Track(ended=True, lead_in=track_inside(worker.parts, 0, since=old.since + 1)))
        elif quirks.is_bare and lane >= old.batches:  # It has read nothing, and shows an earlier pass's state.
            tracks.append(Track())
        else:
            tracks.append(
                track_inside(worker.parts, -(-old.batches // lanes))._replace(epoch=plan.epochs.get("dataset"))
            )
    turns = [(old.turn + step) % lanes for step in range(lanes)]
    turn = next((lane for lane in turns if not tracks[lane].ended), 0)
    return Ledger(plan, None, tuple(tracks), turn, old.batches, old.batches * size), old.since


def _with_epoch_of(worker: Worker, plan: Plan) -> Plan:
    """A Hugging Face stream's state is the only one that names its epoch."""
    state = worker.parts.get("object")
    epoch = state.get("epoch") if isinstance(state, Mapping) else None
    if type(epoch) is not int:
        return plan
    return plan._replace(epoch=epoch, epochs={"dataset": epoch}, announce_epoch=True)


def _check_replay(old: TorchdataState, settings: Settings) -> None:
    if settings.resume == "state" and old.batches + old.since:
        raise StateError(
            f'resume="state" forbids replay, but torchdata\'s state has none that can be used for the dataset, so '
            f'{old.batches + old.since} batches would be replayed. Pass resume="auto"'
        )
    saved = old.batching.samples // old.pulled if old.batching and old.pulled else None
    if saved and saved != settings.batch_size:
        raise refusal(f"it counts batches of {saved}, and the batch size is {settings.batch_size} now")
