"""Makes a checkpoint for a rank that has none of its own, out of what the saved ranks had left."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ..engine.assembly import opening_for
from ..engine.settings import Settings
from ..errors import ResumeWarning, StateError
from ..state.deal import deal_again
from ..state.generators import States, WorkerGenerators, derive_seed, global_generators
from ..state.records import Checkpoint, Ledger, Place, Signature
from ..state.shares import Pile, Seat, Sharding, first_share, later_share, part_of, put_back, share_in, track_of
from ..state.track import Track
from ..streams.sharded import FOLLOW_LOADER


def has_dataset_state(ledger: Ledger) -> bool:
    return any(track.objects or track.tasks for track in ledger.tracks)


def take_over(checkpoints: Sequence[Checkpoint], here: Signature, settings: Settings) -> Checkpoint:
    """`checkpoints` has every rank's, or one that stands for them all."""
    world_size = checkpoints[0].signature.world_size
    first = next((checkpoint for checkpoint in checkpoints if not checkpoint.ledger.finished), checkpoints[0])
    ranks, ledger = list(checkpoints) * (world_size // len(checkpoints)), first.ledger
    _warn_of_losses(checkpoints, here)
    salt = derive_seed(first.salt, here.rank, here.world_size, ledger.batches) if here.seed is None else 0
    plan = ledger.plan._replace(persistent=ledger.plan.persistent and not ledger.finished)
    if salt:
        plan = plan._replace(base_seed=derive_seed(plan.base_seed, salt))
    tracks = () if ledger.finished else (Track(),) * len(ledger.tracks)
    ledger = ledger._replace(plan=plan, tracks=tracks, turn=0, failures=0)
    if settings.is_stream and not ledger.finished:
        pile, deal = _pile_of(dict(enumerate(ranks)), ledger, here, settings)
        deal = derive_seed(deal, here.world_size, *(track.mark for rank in ranks for track in rank.ledger.tracks))
        ledger = _with_pile(ledger, part_of(pile, here.rank, here.world_size), deal, here, settings)
    elif ledger.place is not None and world_size != here.world_size:
        deal_of_samples = deal_again([rank.ledger.place or Place() for rank in ranks], here.order_length or 0)
        ledger = ledger._replace(place=Place(check=ledger.place.check, deal=deal_of_samples))
    # The program's global generators are another rank's, and would give this one its augmentations.
    given = {name: state for name, state in first.generators.items() if name not in global_generators()}
    return first._replace(ledger=ledger, salt=salt, generators=given)


def rebatch(checkpoint: Checkpoint, here: Signature, settings: Settings) -> Checkpoint:
    """A replay is counted in batches, so a `ShardedStream` with a new batch size deals its own rest again."""
    ledger = checkpoint.ledger
    pile, deal = _pile_of({here.rank: checkpoint}, ledger, here, settings)
    plan = ledger.plan._replace(base_seed=derive_seed(ledger.plan.base_seed, ledger.batches))
    return checkpoint._replace(ledger=_with_pile(ledger._replace(plan=plan), pile, deal, here, settings))


def _warn_of_losses(checkpoints: Sequence[Checkpoint], here: Signature) -> None:
    saved = checkpoints[0].signature.world_size
    if here.kind == "map-style" and any(has_dataset_state(checkpoint.ledger) for checkpoint in checkpoints):
        warnings.warn(
            f"The dataset's own state belongs to the {saved} saved ranks, and is dropped on "
            f"{here.world_size}. Every sample is still delivered once.",
            ResumeWarning,
            stacklevel=6,
        )
    if saved != here.world_size and any(checkpoint.skip for checkpoint in checkpoints):
        warnings.warn(
            f"A skip() was waiting when the state was saved. It counts each rank's batches, so it passes over "
            f"other samples on {here.world_size} ranks than it would have on {saved}.",
            ResumeWarning,
            stacklevel=6,
        )


def _sharding(here: Signature) -> Sharding:
    shuffle = here.order == "shuffled"
    return Sharding(here.order_length or 0, here.shards or 0, shuffle, here.order_seed or 0, here.buffer_size)


def _shuffle_epoch(ledger: Ledger) -> int:
    epoch = ledger.plan.epochs.get("dataset", FOLLOW_LOADER)
    return ledger.plan.epoch if epoch == FOLLOW_LOADER else epoch


def _pass_seed(ledger: Ledger, settings: Settings) -> int:
    """As a lane is told it."""
    seed = opening_for(settings, ledger.plan).seed
    return ledger.plan.base_seed if seed is None else seed


def _pile_of(ranks: dict[int, Checkpoint], running: Ledger, here: Signature, settings: Settings) -> tuple[Pile, int]:
    """What these ranks have left, and the deal that they had it from."""
    if settings.resume == "replay":
        raise StateError(
            'resume="replay" disregards a ShardedStream\'s state, but another world size or batch size needs it. '
            'Pass resume="auto" for the rest of this epoch'
        )
    pile, deal, sharding, epoch = Pile([], [], []), 0, _sharding(here), _shuffle_epoch(running)
    for rank, checkpoint in ranks.items():
        # A rank that is between epochs has yet to begin this one.
        tracks = (Track(),) if checkpoint.ledger.finished else checkpoint.ledger.tracks
        seed = _pass_seed(checkpoint.ledger, settings)
        for worker, track in enumerate(tracks):
            if not track.ended:
                seat = Seat(rank, checkpoint.signature.world_size, worker, len(tracks), seed)
                share = share_in(track) or first_share(sharding, epoch, seat)
                put_back(pile, share, track.mark)
                deal = share["deal"]
    return pile, deal


def _with_pile(ledger: Ledger, pile: Pile, deal: int, here: Signature, settings: Settings) -> Ledger:
    """`ledger` with new lanes, as many as there are workers now, that share `pile`."""
    lanes, sharding, epoch = max(1, settings.num_workers), _sharding(here), _shuffle_epoch(ledger)
    tracks = []
    for worker in range(lanes):
        seat = Seat(here.rank, here.world_size, worker, lanes, _pass_seed(ledger, settings))
        generators = {} if here.seed is None else _seeded(derive_seed(here.seed, epoch, deal, ledger.batches, *seat))
        tracks.append(track_of(later_share(sharding, epoch, seat, pile, deal))._replace(generators=generators))
    plan = ledger.plan._replace(
        workers=settings.num_workers, persistent=settings.persistent_workers, batch_size=settings.batch_size
    )
    return ledger._replace(plan=plan, tracks=tuple(tracks), turn=0)


def _seeded(seed: int) -> States:
    """Under `seed=`, a new lane would otherwise draw again what its namesake drew at the start of the epoch."""
    generators = WorkerGenerators()
    before = generators.read()
    try:
        generators.seed(seed)
        return generators.read()
    finally:
        generators.write(before)
