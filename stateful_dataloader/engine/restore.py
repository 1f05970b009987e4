"""The part of a load that cannot wait for the first batch."""

from __future__ import annotations

import contextlib

from ..errors import StateError
from ..probing import length_of
from ..state.records import Checkpoint, Ledger
from . import assembly
from .commons import Commons
from .order import layout_of
from .order.computed import hand_of
from .settings import Settings


def restore_objects(settings: Settings, commons: Commons, checkpoint: Checkpoint, chosen: dict[str, int]) -> None:
    """Restore what lives in this process between passes, so that the user can go on to change it.

    `chosen` are epochs that the user set before the load, which win over the saved ones.
    """
    ledger, epochs = checkpoint.ledger, commons.epochs.upcoming()
    sources = (commons.dataset, commons.sampler) if ledger.finished or ledger.plan.template else ()
    snapshots = [(source, source.try_capture()) for source in sources]
    try:
        commons.epochs.lift()
        _restore(settings, commons, ledger)
    except Exception as error:
        for source, snapshot in snapshots:
            with contextlib.suppress(Exception):
                source.settle(snapshot)
        commons.epochs.write(epochs)
        if isinstance(error, StateError):
            raise
        raise StateError(f"the dataset or the sampler refused its part of the state: {error!r}") from error
    commons.epochs.write(checkpoint.epochs | chosen)
    commons.epochs.note()


def _restore(settings: Settings, commons: Commons, ledger: Ledger) -> None:
    plan = ledger.plan
    commons.dataset.settle(plan.template)
    if not ledger.finished:
        return
    commons.epochs.write(plan.epochs)
    commons.program.watching = False
    order = assembly.make_order(settings, commons, plan, ledger.place)
    if order:
        order.resume()
    if not plan.workers and ledger.tracks and (ledger.tracks[0].objects or ledger.tracks[0].lead_in):
        crew = assembly.make_crew(settings, commons, plan)
        crew.open(ledger.tracks, assembly.opening_for(settings, plan))
        crew.await_opening(None)


def samples_left(settings: Settings, ledger: Ledger) -> int | None:
    """Of a map-style pass whose pending tasks have been put back, if the sampler can say."""
    if settings.is_stream or ledger.place is None:
        return None
    layout, place = layout_of(settings), ledger.place
    if layout.yields_batches:
        return None
    length = hand_of(layout.table, place).size if layout.table else length_of(layout.sampler)
    if length is None:
        return None
    left = max(0, length - place.pulled) + len(place.owed)
    return left - left % layout.size if layout.drop_last else left


def may_be_on_last_batch(settings: Settings, ledger: Ledger) -> bool:
    return not ledger.finished and not samples_left(settings, ledger)
