"""Checks a decoded state against a loader, and fits it to this rank. It changes nothing."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ..errors import ResumeWarning, StateError
from ..state.deal import deal_again
from ..state.format import Saved
from ..state.generators import derive_seed, global_generators
from ..state.protocol import is_stateful
from ..state.records import Checkpoint, Ledger, Place, Signature
from ..state.track import Track, replays_from_start
from .commons import Commons
from .settings import Settings
from .signature import signature_of

_ORDERS = {
    "sequential": "unshuffled",
    "shuffled": "shuffled",
    "sampled": "a weighted or subset sampler's",
    "sampler": "a custom sampler's",
    "batch_sampler": "a custom batch sampler's",
}
_COMPARED = {
    "kind": "kind of dataset",
    "length": "dataset length",
    "order": "order",
    "seed": "seed=",
    "order_length": "number of samples in an epoch",
    "order_seed": "sampler's seed",
    "distributed": "use of a distributed sampler",
}


def fit(saved: Saved, settings: Settings, commons: Commons) -> Checkpoint:
    here = signature_of(settings)
    _check_signature(saved.checkpoints[0].signature, here)
    checkpoint = _for_rank(saved, here)
    _check_generators(checkpoint, commons)
    _check_lanes(checkpoint.ledger, settings)
    if settings.resume == "replay" and settings.is_stream:
        ledger = checkpoint.ledger
        ledger = ledger._replace(plan=ledger.plan._replace(template=None), tracks=tuple(map(_to_replay, ledger.tracks)))
        return checkpoint._replace(ledger=ledger)
    return checkpoint


def _check_signature(there: Signature, here: Signature) -> None:
    for field, meaning in _COMPARED.items():
        saved, found = getattr(there, field), getattr(here, field)
        if saved != found:
            saved, found = _ORDERS.get(saved, saved), _ORDERS.get(found, found)
            raise StateError(
                f"the state does not fit this loader: the {meaning} was {saved} when it was saved, "
                f"and is {found} now. Build the loader as it was, or start without the state"
            )


def _check_generators(checkpoint: Checkpoint, commons: Commons) -> None:
    saved = sorted(checkpoint.generators.keys() - global_generators().keys())
    found = sorted(commons.program.given)
    if saved != found:
        raise StateError(
            f"the state does not fit this loader: it holds the generators {saved}, and the loader and its "
            f"samplers have {found}. Pass generator= as the saved loader did"
        )


def _check_lanes(ledger: Ledger, settings: Settings) -> None:
    if settings.is_stream and not ledger.finished and ledger.plan.batch_size != settings.batch_size:
        raise StateError(
            f"an iterable dataset cannot change its batch size within an epoch: it was {ledger.plan.batch_size} "
            f"when the state was saved, and is {settings.batch_size} now"
        )
    snapshot = next((track.objects for track in ledger.tracks if track.objects), None)
    if snapshot and settings.resume != "replay" and not is_stateful(settings.dataset) and "object" in snapshot.thaw():
        raise StateError(
            f"the checkpoint has a state for the dataset, but {type(settings.dataset).__name__} has no "
            "state_dict() and load_state_dict()"
        )
    sampler = ledger.place.track if ledger.place else None
    for role, track in [("sampler", sampler), *(("dataset", track) for track in ledger.tracks)]:
        if settings.resume == "state" and track and replays_from_start(track):
            raise StateError(
                f'resume="state" forbids replay, but the checkpoint has no state for the {role}, so '
                f"{track.since} batches would be replayed. Give it state_dict() and load_state_dict(), "
                'or pass resume="auto"'
            )


def _to_replay(track: Track) -> Track:
    """Disregard the dataset's own state. Steps that a snapshot covered left no fingerprint."""
    if track.inside:
        return Track(True, False, track.steps, track.epoch, None, track.opening, since=track.steps, fingerprint=None)
    return track._replace(objects=None, lead_in=None)


def _for_rank(saved: Saved, here: Signature) -> Checkpoint:
    first = saved.checkpoints[0]
    there = first.signature
    if there.world_size == here.world_size and (saved.merged or there.rank == here.rank):
        return saved.checkpoints[here.rank % len(saved.checkpoints)]
    if saved.merged and not here.distributed:
        raise StateError(
            f"the state is from a world size of {there.world_size}, and this one is {here.world_size}. Only "
            "distributed samplers and ShardedStream can be dealt out again; other data needs the same world size"
        )
    if not saved.merged and not (here.distributed and _position_decides(first.ledger)):
        raise StateError(
            f"the state is from rank {there.rank} of {there.world_size}, and this is rank {here.rank} of "
            f"{here.world_size}. Load each rank's own state, or one made by distributed.gather_state"
        )
    return _take_over(saved.checkpoints, here)


def _has_dataset_state(ledger: Ledger) -> bool:
    return any(track.objects or track.tasks for track in ledger.tracks)


def _position_decides(ledger: Ledger) -> bool:
    return not (_has_dataset_state(ledger) or (ledger.place and ledger.place.owed))


def _take_over(checkpoints: Sequence[Checkpoint], here: Signature) -> Checkpoint:
    """A checkpoint for a rank that has none of its own. Ranks left out are taken to be in step."""
    first = checkpoints[0]
    ledger, world_size = first.ledger, first.signature.world_size
    if any(_has_dataset_state(checkpoint.ledger) for checkpoint in checkpoints):
        warnings.warn(
            f"The dataset's own state belongs to the {world_size} saved ranks, and is dropped on "
            f"{here.world_size}. Every sample is still delivered once.",
            ResumeWarning,
            stacklevel=2,
        )
    place = ledger.place
    if place is not None and world_size != here.world_size:
        places = [checkpoint.ledger.place or place for checkpoint in checkpoints] * (world_size // len(checkpoints))
        place = Place(check=place.check, deal=deal_again(places, here.order_length or 0))
    salt = derive_seed(first.salt, here.rank, here.world_size, ledger.batches) if here.seed is None else 0
    plan = ledger.plan._replace(persistent=ledger.plan.persistent and not ledger.finished)
    if salt:
        plan = plan._replace(base_seed=derive_seed(plan.base_seed, salt))
    tracks = () if ledger.finished else (Track(),) * len(ledger.tracks)
    # The program's global generators are another rank's, and would give this one its augmentations.
    given = {name: state for name, state in first.generators.items() if name not in global_generators()}
    ledger = ledger._replace(plan=plan, place=place, tracks=tracks, turn=0, failures=0)
    return first._replace(ledger=ledger, salt=salt, generators=given)
