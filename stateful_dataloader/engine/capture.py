"""Reads a checkpoint off a loader without disturbing it."""

from __future__ import annotations

from torch.utils.data import ConcatDataset, Subset

from ..errors import StateError
from ..state.frozen import Frozen
from ..state.protocol import is_stateful
from ..state.records import Checkpoint, Ledger, Place, Seeds, Signature
from ..state.track import Track, trim
from .commons import Commons
from .lanes.source import Source
from .order import layout_of
from .passes import Pass
from .settings import Settings

_UNSIGNED = Signature("iterable", None, "none", None, None, False, None, 0, 1)


def capture(settings: Settings, commons: Commons, current: Pass, next_epoch: int) -> Checkpoint:
    """The caller holds the lock, and adds the signature."""
    moment, skip, program = current.moment, current.skip, commons.program
    ledger = current.saved_ledger()
    seeds: Seeds | None
    if moment is None:
        generators, seeds = program.saved(), commons.seeding.saved(commons.seeding.seeds)
        if ledger.finished:
            ledger = _between_passes(settings, commons, ledger)
        elif current.scheduler and ledger.place and ledger.place.track and ledger.place.track.ended:
            ledger = ledger._replace(
                place=ledger.place._replace(track=_as_it_stands(commons.sampler, ledger.place.track))
            )
    else:
        generators, seeds = program.saved(moment.generators), moment.seeds
    if ledger.plan.template and not ledger.finished:
        ledger = _with_present_template(ledger, template_of(settings, commons))
    place, unseen = ledger.place, program.members.keys() - generators.keys()
    ledger = ledger._replace(
        place=place._replace(track=trim(place.track, unseen)) if place and place.track else place,
        tracks=tuple(trim(track, () if ledger.plan.workers else unseen) for track in ledger.tracks),
    )
    seeds = seeds if settings.seed is None else None
    return Checkpoint(_UNSIGNED, ledger, next_epoch, skip, commons.epochs.upcoming(), seeds, commons.salt, generators)


def warn_of_hidden_state(settings: Settings, commons: Commons) -> None:
    if not (settings.is_stream or is_stateful(settings.dataset)) and _wraps_state(settings.dataset):
        commons.warn(
            f"The dataset's state is not saved: {type(settings.dataset).__name__} hides the state_dict() of what it "
            "wraps. Subclass it, and forward state_dict() and load_state_dict()."
        )


def _wraps_state(dataset: object) -> bool:
    inner = [dataset.dataset] if isinstance(dataset, Subset) else []
    inner += dataset.datasets if isinstance(dataset, ConcatDataset) else []
    return any(is_stateful(part) or _wraps_state(part) for part in inner)


def require_snapshots(checkpoint: Checkpoint) -> None:
    place = checkpoint.ledger.place
    for track in (*checkpoint.ledger.tracks, place and place.track):
        if track and _has_no_snapshot(track):
            raise StateError(
                f'no checkpoint can be taken: {track.problem}. Make the state picklable, or pass resume="replay"'
            )


def _has_no_snapshot(track: Track) -> bool:
    return track.problem is not None and track.objects is None


def template_of(settings: Settings, commons: Commons) -> Frozen | None:
    """The dataset in the main process, which every new worker starts from."""
    wanted = settings.resume != "replay" and settings.snapshot_every_n_steps
    return commons.dataset.try_capture() if wanted else None


def _with_present_template(ledger: Ledger, template: Frozen | None) -> Ledger:
    """A change made in mid-epoch is for the next epoch's workers, and not for those that have yet to report."""
    first = Track(objects=ledger.plan.template)
    if template is None or template == first.objects:
        return ledger
    tracks = tuple(first if track == Track() else track for track in ledger.tracks)
    return ledger._replace(plan=ledger.plan._replace(template=template), tracks=tracks)


def _between_passes(settings: Settings, commons: Commons, ledger: Ledger) -> Ledger:
    """The user may have changed the dataset or the sampler since the loop ended."""
    plan, tracks, place = ledger.plan, ledger.tracks, None
    if not settings.is_stream and layout_of(settings).table is None:
        place = Place(track=_as_it_stands(commons.sampler, ledger.place and ledger.place.track))
    if plan.workers:
        plan = plan._replace(template=template_of(settings, commons))
        tracks = tracks if plan.persistent or any(map(_has_no_snapshot, tracks)) else ()
    elif settings.resume != "replay" and (tracks or settings.snapshot_every_n_steps):
        tracks = (_as_it_stands(commons.dataset, tracks[0] if tracks else None),)
    return Ledger(plan, place, tracks, finished=True)


def _as_it_stands(source: Source, track: Track | None) -> Track:
    objects = source.try_capture()
    if track is None or (objects is not None and not track.ended):
        return Track(ended=True, objects=objects)
    return track if objects is None else track._replace(objects=objects)
