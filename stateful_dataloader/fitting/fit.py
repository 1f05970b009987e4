"""Checks a decoded state against a loader, and fits it to this rank. It changes nothing."""

from __future__ import annotations

from ..engine.commons import Commons
from ..engine.settings import Settings
from ..engine.signature import signature_of
from ..errors import StateError
from ..state.format import Saved
from ..state.generators import global_generators
from ..state.protocol import is_stateful
from ..state.records import Checkpoint, Ledger, Signature
from ..state.shares import share_in
from ..state.track import Track, replays_from_start
from .takeover import has_dataset_state, rebatch, take_over

_ORDERS = {
    "none": "a stream's own",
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
_COMPARED_FOR_STREAMS = _COMPARED | {
    "order_length": "number of shards",
    "order_seed": "stream's seed",
    "shards": "checksum of the shards (their values and their order)",
    "buffer_size": "buffer_size",
}


def fit(saved: Saved, settings: Settings, commons: Commons) -> Checkpoint:
    here = signature_of(settings)
    checkpoint = _for_rank(saved, here, settings)
    _check_generators(checkpoint, commons)
    _check_lanes(checkpoint.ledger, settings)
    if settings.resume == "replay" and settings.is_stream:
        ledger = checkpoint.ledger
        if here.distributed and any(share["redealt"] for share in map(share_in, ledger.tracks) if share):
            raise StateError(
                'resume="replay" would read this rank\'s shards from the start of the epoch, but they have been dealt '
                'out again since. Pass resume="auto" for the rest of this epoch'
            )
        ledger = ledger._replace(plan=ledger.plan._replace(template=None), tracks=tuple(map(_to_replay, ledger.tracks)))
        return checkpoint._replace(ledger=ledger)
    return checkpoint


def _check_signature(there: Signature, here: Signature) -> None:
    for field, meaning in (_COMPARED_FOR_STREAMS if here.kind == "iterable" else _COMPARED).items():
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
    # A sampler of the user's own may make its generator only when it is iterated.
    compared = {"generator"} if checkpoint.signature.order in ("sampler", "batch_sampler") else {*saved, *found}
    if any((name in saved) != (name in found) for name in compared):
        raise StateError(
            f"the state does not fit this loader: it holds the generators {saved}, and the loader and its "
            f"samplers have {found}. Pass generator= as the saved loader did"
        )


def _check_lanes(ledger: Ledger, settings: Settings) -> None:
    if _has_other_batches(ledger, settings):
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
        start = Track(opened=True, epoch=track.epoch, generators=track.opening)
        return start._replace(steps=track.steps, since=track.steps, fingerprint=None, mark=track.mark)
    return track._replace(objects=None, lead_in=None)


def _for_rank(saved: Saved, here: Signature, settings: Settings) -> Checkpoint:
    first = saved.checkpoints[0]
    there = first.signature
    if len(saved.checkpoints) not in (1, there.world_size):
        raise StateError(
            f"the state has {len(saved.checkpoints)} ranks' entries for a world size of {there.world_size}"
        )
    if there.world_size == here.world_size and (saved.merged or there.rank == here.rank):
        own = saved.checkpoints[here.rank % len(saved.checkpoints)]
        _check_signature(own.signature, here)
        return rebatch(own, here, settings) if here.distributed and _has_other_batches(own.ledger, settings) else own
    if there.distributed or here.distributed or there.kind != here.kind:
        _check_signature(there, here)
    is_whole = saved.merged or there.world_size == 1
    if is_whole and not here.distributed:
        raise StateError(
            f"the state is from a world size of {there.world_size}, and this one is {here.world_size}. Only "
            "distributed samplers and ShardedStream can be dealt out again; other data needs the same world size"
        )
    if not is_whole and not _position_decides(first):
        raise StateError(
            f"the state is from rank {there.rank} of {there.world_size}, and this is rank {here.rank} of "
            f"{here.world_size}. Load each rank's own state, or one made by distributed.gather_state; "
            "with torch.distributed.checkpoint, use distributed.DistributedState"
        )
    return take_over(saved.checkpoints, here, settings)


def _has_other_batches(ledger: Ledger, settings: Settings) -> bool:
    return settings.is_stream and not ledger.finished and ledger.plan.batch_size != settings.batch_size


def _position_decides(checkpoint: Checkpoint) -> bool:
    signature, ledger = checkpoint.signature, checkpoint.ledger
    is_sampled = signature.distributed and signature.kind == "map-style"
    return is_sampled and not (has_dataset_state(ledger) or (ledger.place and ledger.place.owed))
