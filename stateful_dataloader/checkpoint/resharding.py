"""Makes a checkpoint for a rank that has none of its own, out of what the saved ranks had left."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ..errors import ResumeWarning, StateError
from ..protocols import Sharding, sharding_of
from . import shards
from .frozen import Frozen
from .generators import GLOBAL_NAMES, States, WorkerGenerators, derive_seed, epoch_seed, is_private
from .records import Checkpoint, Destination, EarlyExit, EpochState, SamplerState, Signature, new_workers
from .shards import FOLLOW_LOADER, Unassigned, WorkerId
from .sharing import RankSlice, remaining_after
from .worker_state import WorkerState

_LOAD_STATE_DICTS_CALLER = 5  # as a `stacklevel`


def has_dataset_state(state: EpochState, parts: Frozen | None) -> bool:
    """Beyond that of the `parts` that the dataset here has anyway."""
    return any(not worker.user_state.matches(parts) if worker.user_state else worker.tasks for worker in state.workers)


def reshard(checkpoints: Sequence[Checkpoint], loader: Destination) -> Checkpoint:
    """`checkpoints` has every rank's, or one that stands for them all."""
    here = loader.signature
    saved_world_size = checkpoints[0].signature.world_size
    ranks = list(checkpoints) * (saved_world_size // len(checkpoints))
    first = next((checkpoint for checkpoint in checkpoints if not checkpoint.state.finished), checkpoints[0])
    salt = 0
    if here.seed is None:
        salt = derive_seed(first.rng.salt, here.rank, here.world_size, first.state.batches)
    state = _with_new_workers(first.state, salt)
    if loader.is_stream and not state.finished:
        state = _reshard_stream(state, ranks, loader)
    elif state.sampler is not None and saved_world_size != here.world_size:
        state = state._replace(sampler=_reshard_order([rank.state.sampler or SamplerState() for rank in ranks], here))
    # The global and the private generators are another rank's, and would give this one its augmentations.
    saved = first.rng.generators
    given = {name: saved[name] for name in saved if not (name in GLOBAL_NAMES or is_private(name))}
    data = first.rng.data  # The order of later epochs stays the same on all ranks.
    if data is not None:
        order = data.just_seeded.get("torch") or data.order_generator or saved.get("torch")
        data = data._replace(order_generator=order, seed=data.last_seed, just_seeded={}, drawn=(), shared=())
    rest = state.sampler and RankSlice(state.sampler.remaining, here.order_length or state.sampler.length).total
    may_end_apart = loader.is_stream or bool(here.unpadded and rest)
    left = first.early_exit and EarlyExit(
        first.early_exit.is_over, is_among_ranks=first.early_exit.is_among_ranks or may_end_apart
    )
    return first._replace(state=state, rng=first.rng._replace(generators=given, data=data, salt=salt), early_exit=left)


def rebatch(checkpoint: Checkpoint, loader: Destination) -> Checkpoint:
    """A replay is counted in batches, so a `ShardedStream` with a new batch size shares its own rest out again."""
    state = checkpoint.state
    if all(worker.ended for worker in state.workers):
        config = state.config._replace(batch_size=loader.batch_size)
        return checkpoint._replace(state=state._replace(config=config, check_batches=()))
    work, resharding = _work_left({loader.signature.rank: checkpoint}, state, loader)
    config = state.config._replace(base_seed=derive_seed(state.config.base_seed, state.batches))
    return checkpoint._replace(state=_assign(state._replace(config=config), work, resharding, loader))


def warn_of_losses(checkpoints: Sequence[Checkpoint], loader: Destination) -> None:
    here = loader.signature
    saved = checkpoints[0].signature.world_size
    if here.kind == "map-style" and any(has_dataset_state(each.state, loader.parts) for each in checkpoints):
        warnings.warn(
            f"The dataset's own state belongs to the {saved} saved ranks, and is dropped on "
            f"{here.world_size}. Every sample is still delivered once.",
            ResumeWarning,
            stacklevel=_LOAD_STATE_DICTS_CALLER,
        )
    if saved != here.world_size and any(checkpoint.skip for checkpoint in checkpoints):
        warnings.warn(
            f"A skip() was waiting when the state was saved. It counts each rank's batches, so it passes over "
            f"other samples on {here.world_size} ranks than it would have on {saved}.",
            ResumeWarning,
            stacklevel=_LOAD_STATE_DICTS_CALLER,
        )


def _with_new_workers(state: EpochState, salt: int) -> EpochState:
    state = state._replace(check_batches=())
    config = state.config._replace(main_generators={})
    if salt:
        config = config._replace(base_seed=derive_seed(config.base_seed, salt))
    if state.finished:
        return state._replace(config=config._replace(persistent=False), workers=(), turn=0, failures=0)
    return state._replace(config=config, workers=new_workers(len(state.workers)), turn=0, failures=0)


def _reshard_order(ranks: Sequence[SamplerState], here: Signature) -> SamplerState:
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
    """What these ranks have left, and the resharding that they had it from."""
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
        # A rank that is between epochs has yet to begin this one.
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
    """`state` with new workers, as many as the loader has now, that share `work`."""
    here = loader.signature
    count = max(1, loader.num_workers)
    epoch = _shuffle_epoch(state)
    sharding = _sharding(state, loader)
    workers = []
    for number in range(count):
        identity = WorkerId(here.rank, here.world_size, number, count, _workers_seed(state, loader))
        worker = shards.state_with(shards.later_shards(sharding, epoch, identity, work, resharding))
        if here.seed is not None:
            # Otherwise it would draw again what its namesake drew at the start of the epoch.
            seed = derive_seed(here.seed, epoch, resharding, state.batches, *identity)
            worker = worker._replace(generators=_seeded(seed))
        workers.append(worker)
    config = state.config._replace(
        num_workers=loader.num_workers, persistent=loader.persistent_workers, batch_size=loader.batch_size
    )
    return state._replace(config=config, workers=tuple(workers), turn=0, check_batches=())


def _sharding(state: EpochState, loader: Destination) -> Sharding:
    sharding = sharding_of(loader.dataset, state.config.shard_count)
    assert sharding is not None
    return sharding


def _shuffle_epoch(state: EpochState) -> int:
    epoch = state.config.object_epochs.get("dataset", FOLLOW_LOADER)
    return state.config.epoch if epoch == FOLLOW_LOADER else epoch


def _workers_seed(state: EpochState, loader: Destination) -> int:
    """The seed that a stream sees in its worker's context."""
    seed = epoch_seed(loader.signature.seed, state.config.seed_number)
    return state.config.base_seed if seed is None else seed


def _seeded(seed: int) -> States:
    generators = WorkerGenerators()
    with generators.kept():
        generators.seed(seed)
        return generators.read()
