"""Divides the rest of a saved epoch among another number of ranks, and makes the checkpoint for one of them.

Say a job was saved on 2 ranks and resumes on 3. Every new rank loads the same merged state and calls `reshard`, which
computes the same remainder on each and takes that rank's third, with no communication. The remainder is a part of the
global order for a distributed sampler (`sharing.py`), and shards and buffered samples for a `ShardedStream`
(`shards.py`). The saved workers' own states and generators are dropped, and new workers start.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ..errors import ResumeWarning, StateError
from ..protocols import Sharding, sharding_of
from . import shards
from .batch_sizes import as_at_end
from .frozen import Frozen
from .generators import GLOBAL_NAMES, States, WorkerGenerators, derive_seed, epoch_seed, is_private
from .records import Checkpoint, Destination, EarlyExit, EpochState, RngState, SamplerState, Signature, new_workers
from .shards import FOLLOW_LOADER, Unassigned, WorkerId
from .sharing import RankSlice, remaining_after
from .worker_state import WorkerState

_CALLER_OF_LOAD = 5  # the `stacklevel` that points a warning at the user's call of `load_state_dict`


def reshard(checkpoints: Sequence[Checkpoint], loader: Destination) -> Checkpoint:
    """Return a checkpoint that gives `loader`'s rank its share of what the saved ranks had left of their epoch.

    `checkpoints` has one for each saved rank, or a single one if they differed only in their rank.
    """
    here = loader.signature
    saved_world_size = checkpoints[0].signature.world_size
    ranks = list(checkpoints) * (saved_world_size // len(checkpoints))
    first = next((checkpoint for checkpoint in checkpoints if not checkpoint.state.finished), checkpoints[0])
    salt = 0
    if here.seed is None:
        salt = derive_seed(first.rng.salt, here.rank, here.world_size, first.state.batches)
    state = _with_new_workers(first.state, salt)
    if loader.is_stream and not state.finished:
        if state.config.batch_size != loader.batch_size:
            first = first._replace(batch_size_set=0)
        resizes = as_at_end(state.config.resizes) if state.config.batch_size == loader.batch_size else ()
        state = state._replace(config=state.config._replace(resizes=resizes))
        state = _reshard_stream(state, ranks, loader)
    elif state.sampler is not None and saved_world_size != here.world_size:
        state = state._replace(sampler=_reshard_order([rank.state.sampler or SamplerState() for rank in ranks], here))
    return first._replace(
        state=state,
        rng=_reshard_rng(first.rng, salt),
        early_exit=first.early_exit and _reshard_early_exit(first.early_exit, state, loader),
    )


def rebatch(checkpoint: Checkpoint, loader: Destination) -> Checkpoint:
    """Return a `ShardedStream`'s checkpoint, adapted to `loader`'s batch size.

    A worker is saved as its iterator's last `state_dict()` and a number of batches to make again from there. At another
    batch size, that number would cover other samples. So the rank's unread shards and undelivered samples are pooled
    and split among new workers, as when the world size changes.
    """
    checkpoint = checkpoint._replace(batch_size_set=0)
    state = checkpoint.state._replace(config=checkpoint.state.config._replace(resizes=()))
    if all(worker.ended for worker in state.workers):
        config = state.config._replace(batch_size=loader.batch_size)
        return checkpoint._replace(state=state._replace(config=config, check_batches=()))
    work, resharding = _work_left({loader.signature.rank: checkpoint}, state, loader)
    config = state.config._replace(base_seed=derive_seed(state.config.base_seed, state.batches))
    return checkpoint._replace(state=_assign(state._replace(config=config), work, resharding, loader))


def warn_of_losses(checkpoints: Sequence[Checkpoint], loader: Destination) -> None:
    """Warn about what resharding cannot carry over: a map-style dataset's own state, and a pending `skip()`."""
    here = loader.signature
    saved = checkpoints[0].signature.world_size
    if here.kind == "map-style" and any(has_dataset_state(each.state, loader.parts) for each in checkpoints):
        warnings.warn(
            f"The dataset's own state belongs to the {saved} saved ranks, and is dropped on "
            f"{here.world_size}. Every sample is still delivered once.",
            ResumeWarning,
            stacklevel=_CALLER_OF_LOAD,
        )
    if saved != here.world_size and any(checkpoint.skip for checkpoint in checkpoints):
        warnings.warn(
            f"A skip() was waiting when the state was saved. It counts each rank's batches, so it passes over "
            f"other samples on {here.world_size} ranks than it would have on {saved}.",
            ResumeWarning,
            stacklevel=_CALLER_OF_LOAD,
        )


def has_dataset_state(state: EpochState, parts: Frozen | None) -> bool:
    """Whether any saved worker holds dataset state that would be lost if a new worker took its place.

    `parts` is the present state of the objects inside the dataset, such as a vocabulary, which new workers start from.
    Nothing is lost if a worker's saved state equals it, which is common, since many such objects never change.
    """
    return any(not worker.user_state.matches(parts) if worker.user_state else worker.tasks for worker in state.workers)


def _with_new_workers(state: EpochState, salt: int) -> EpochState:
    """Return `state` with workers that have not started, and with `salt` mixed into their base seed."""
    state = state._replace(check_batches=())
    config = state.config._replace(main_generators={})
    if salt:
        config = config._replace(base_seed=derive_seed(config.base_seed, salt))
    if state.finished:
        return state._replace(config=config._replace(persistent=False), workers=(), turn=0, failures=0)
    return state._replace(config=config, workers=new_workers(len(state.workers)), turn=0, failures=0)


def _reshard_rng(rng: RngState, salt: int) -> RngState:
    """Keep only the random state that decides the order of later epochs, which must be the same on all ranks.

    `rng` comes from one saved rank, and every new rank gets it. So the states of the global generators, and of those
    that the dataset holds, are dropped: with them, all new ranks would draw the same augmentations.
    """
    saved = rng.generators
    given = {name: saved[name] for name in saved if not (name in GLOBAL_NAMES or is_private(name))}
    notes = rng.data
    if notes is not None:
        order = notes.just_seeded.get("torch") or notes.order_generator or saved.get("torch")
        notes = notes._replace(order_generator=order, seed=notes.last_seed, just_seeded={}, drawn=(), shared=())
    return rng._replace(generators=given, data=notes, salt=salt)


def _reshard_early_exit(saved: EarlyExit, state: EpochState, loader: Destination) -> EarlyExit:
    """Adapt the record of a `break` out of the epoch to the new ranks.

    The old rank's dataset and sampler states are dropped. If the new ranks may have unequal numbers of batches left,
    `waits_for_ranks` is set, so that a rank with none left does not get an epoch ahead of the others.
    """
    here = loader.signature
    rest = state.sampler and RankSlice(state.sampler.remaining, here.order_length or state.sampler.length).total
    may_end_apart = loader.is_stream or bool(here.unpadded and rest)
    return EarlyExit(saved.is_over, waits_for_ranks=saved.waits_for_ranks or may_end_apart)


def _reshard_order(ranks: Sequence[SamplerState], here: Signature) -> SamplerState:
    # Take the order's checksum and length from a rank that had computed the order. Other ranks do not know them.
    built = max(ranks, key=lambda rank: (rank.fingerprint is not None, bool(rank.length and rank.pulled)))
    remaining = remaining_after(ranks, here.order_length or built.length)
    return SamplerState(fingerprint=built.fingerprint, remaining=remaining, length=built.length)


def _reshard_stream(state: EpochState, ranks: Sequence[Checkpoint], loader: Destination) -> EpochState:
    here = loader.signature
    work, resharding = _work_left(dict(enumerate(ranks)), state, loader)
    marks = [worker.progress_mark for rank in ranks for worker in rank.state.workers]
    resharding = derive_seed(resharding, here.world_size, *marks)
    return _assign(state, shards.part_of(work, here.rank, here.world_size), resharding, loader)


def _work_left(ranks: dict[int, Checkpoint], running: EpochState, loader: Destination) -> tuple[Unassigned, int]:
    """Return the shards and samples that these ranks have yet to deliver in the epoch `running`.

    Also returns the number that identifies the epoch's latest resharding, or 0 if it has had none.
    """
    if loader.resume == "replay":
        raise StateError(
            'resume="replay" disregards a ShardedStream\'s state, but another world size or batch size needs it. '
            'Pass resume="auto" for the rest of this epoch'
        )
    sharding = _sharding(running, loader)
    epoch = _shuffle_epoch(running)
    work = Unassigned([], [], [])
    resharding = 0
    for rank, checkpoint in ranks.items():
        # A rank whose state is `finished` is still before the epoch `running`, so all its shards are unread.
        workers = (WorkerState(),) if checkpoint.state.finished else checkpoint.state.workers
        seed = _workers_seed(checkpoint.state, loader)
        for number, worker in enumerate(workers):
            if not worker.ended:
                identity = WorkerId(rank, checkpoint.signature.world_size, number, len(workers), seed)
                own = shards.shards_in(worker) or shards.first_shards(sharding, epoch, identity)
                shards.put_back(work, own, worker.progress_mark)
                resharding = own["deal"]
    return work, resharding


def _assign(state: EpochState, work: Unassigned, resharding: int, loader: Destination) -> EpochState:
    """Return `state` with `work` split among as many new workers as `loader` has."""
    here = loader.signature
    count = max(1, loader.num_workers)
    epoch = _shuffle_epoch(state)
    sharding = _sharding(state, loader)
    workers = []
    for number in range(count):
        identity = WorkerId(here.rank, here.world_size, number, count, _workers_seed(state, loader))
        worker = shards.state_with(shards.resharded_shards(sharding, epoch, identity, work, resharding))
        if here.seed is not None:
            # Give the new worker seeds of its own. The usual ones from `seed=` would make it repeat the random numbers
            # that the worker with the same id drew at the start of this epoch.
            seed = derive_seed(here.seed, epoch, resharding, state.batches, *identity)
            worker = worker._replace(generators=_seeded(seed))
        workers.append(worker)
    config = state.config._replace(
        num_workers=loader.num_workers, persistent=loader.persistent_workers, batch_size=loader.batch_size
    )
    return state._replace(config=config, workers=tuple(workers), turn=0, check_batches=())


def _sharding(state: EpochState, loader: Destination) -> Sharding:
    """Return the stream's `Sharding` for this epoch, without any shards that were appended since it began."""
    sharding = sharding_of(loader.dataset, state.config.shard_count)
    assert sharding is not None
    return sharding


def _shuffle_epoch(state: EpochState) -> int:
    """Return the epoch number that the stream shuffles its shards by: the one set on the stream, else the loader's."""
    epoch = state.config.object_epochs.get("dataset", FOLLOW_LOADER)
    return state.config.epoch if epoch == FOLLOW_LOADER else epoch


def _workers_seed(state: EpochState, loader: Destination) -> int:
    """Return the seed that workers give a stream in this epoch: derived from `seed=`, or else torch's base seed."""
    seed = epoch_seed(loader.signature.seed, state.config.seed_number)
    return state.config.base_seed if seed is None else seed


def _seeded(seed: int) -> States:
    """Return the states that the global generators would have after seeding with `seed`, without changing them."""
    generators = WorkerGenerators()
    with generators.kept():
        generators.seed(seed)
        return generators.read()
