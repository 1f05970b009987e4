"""Checks that a decoded state fits a loader, and picks or makes the checkpoint for that loader's rank.

Nothing here changes the loader, so a `StateError` leaves it as it was. For a loader on rank 1 of 2, `validate` takes:

    rank 1's state, or a merged state of 2 ranks    its checkpoint for rank 1
    a merged state of 4 ranks                       a checkpoint with its half of what is left, if the data can be split
    rank 0's state alone                            a checkpoint made from it, if it shows where every rank was

In this file `there` is the saved loader's signature, and `here` that of the loader that is loading.
"""

from __future__ import annotations

from ..errors import StateError
from ..introspection.probing import has_method
from .generators import GLOBAL_NAMES, States, checksums_of, elsewhere, is_private
from .migrate import are_same_shards
from .other_rank import without_own_indices
from .records import Checkpoint, Destination, EpochState, Saved, Signature
from .resharding import has_dataset_state, rebatch, reshard, warn_of_losses
from .shards import shards_in
from .sharing import RankSlice, repartition
from .worker_state import to_replay

# How error messages describe each `OrderKind`.
_ORDERS = {
    "none": "a stream's own",
    "sequential": "unshuffled",
    "shuffled": "shuffled",
    "sampled": "a weighted or subset sampler's",
    "sampler": "a custom sampler's",
    "batch_sampler": "a custom batch sampler's",
    "sharded": "a ShardedSampler's",
    "sharded_batches": "a ShardedSampler's of batches",
}
# The fields of `Signature` that must match, with their names in error messages.
_COMPARED = {
    "kind": "kind of dataset",
    "partitions": "count of Partitioned",
    "length": "dataset length",
    "order": "order",
    "seed": "seed=",
    "order_length": "number of samples in an epoch",
    "order_seed": "sampler's seed",
    "distributed": "use of a distributed sampler",
    "unpadded": "use of pad=False",
}
_COMPARED_FOR_STREAMS = _COMPARED | {
    "order_length": "number of shards",
    "order_seed": "stream's seed",
    "shards": "checksum of the shards (their values and their order)",
    "buffer_size": "buffer_size",
}


def validate(saved: Saved, loader: Destination) -> Checkpoint:
    """Return the checkpoint that `loader` can resume from. Raise `StateError` if the state does not fit."""
    checkpoint = _for_rank(saved, loader)
    _check_generators(checkpoint, loader)
    _check_batch_size(checkpoint.state, loader)
    _check_dataset(checkpoint.state, loader)
    if loader.resume == "state":
        forbid_replay(checkpoint.state)
    if loader.resume == "replay" and loader.is_stream:
        return checkpoint._replace(state=_without_dataset_state(checkpoint.state, loader))
    return checkpoint


# Choosing this rank's checkpoint:


def _for_rank(saved: Saved, loader: Destination) -> Checkpoint:
    """Return the loader's own checkpoint if the state has it, and otherwise make one from other ranks'."""
    here = loader.signature
    there = saved.checkpoints[0].signature
    if len(saved.checkpoints) not in (1, there.world_size):
        raise StateError(
            f"the state has {len(saved.checkpoints)} ranks' entries for a world size of {there.world_size}"
        )
    own = _own_checkpoint(saved, loader)
    if own is not None:
        _check_signature(own.signature, here)
        # A merged state may hold one checkpoint for all ranks. Its checksums of delivered batches, which a resume
        # compares, are rank 0's. They would not match another rank's batches, so drop them.
        if len(saved.checkpoints) == 1 and saved.merged and here.rank:
            own = own.without_check_batches()
        if here.distributed and _has_other_batch_size(own.state, loader):
            return rebatch(own, loader)
        return own
    if there.distributed or here.distributed or there.partitions or here.partitions or there.kind != here.kind:
        _check_signature(there, here)
    if loader.shares_one_order and there.world_size == here.world_size:
        return _in_step_with(saved.checkpoints[0], loader)
    has_every_rank = saved.merged or there.world_size == 1
    if has_every_rank and not (here.distributed or here.partitions):
        raise StateError(
            f"the state is from a world size of {there.world_size}, and this one is {here.world_size}. Only "
            "distributed samplers, ShardedStream and Partitioned can be shared out again; other data needs the same "
            "world size"
        )
    if not has_every_rank and not _stands_for_all_ranks(saved.checkpoints[0], loader):
        raise StateError(
            f"the state is from rank {there.rank} of {there.world_size}, and this is rank {here.rank} of "
            f"{here.world_size}. Load each rank's own state, or one made by distributed.gather_state; "
            "with torch.distributed.checkpoint, use distributed.DistributedState"
        )
    if not has_every_rank and there.world_size == here.world_size and _was_seeded_alike(saved.checkpoints[0], loader):
        return _adapt_to_this_rank(saved.checkpoints[0], loader)
    warn_of_losses(saved.checkpoints, loader)
    return repartition(saved.checkpoints, here.ranks) if here.partitions else reshard(saved.checkpoints, loader)


def _own_checkpoint(saved: Saved, loader: Destination) -> Checkpoint | None:
    """Return the checkpoint that was saved for the loader's rank and world size, if there is one."""
    there = saved.checkpoints[0].signature
    # The two ranks can differ if the user's sampler or stream wraps a distributed one: `signature.ranks` is then the
    # inner object's, and `outer_rank` the wrapper's or the process's. Try both, since a state from an older version of
    # this package may be labelled with `outer_rank`.
    for rank, world_size in (loader.signature.ranks, loader.outer_rank):
        if there.world_size == world_size and (saved.merged or there.rank == rank):
            return saved.checkpoints[rank % len(saved.checkpoints)]
    return None


def _in_step_with(checkpoint: Checkpoint, loader: Destination) -> Checkpoint:
    """Return another rank's checkpoint for use on this rank, if a framework's sampler moves all ranks together."""
    _check_signature(checkpoint.signature, loader.signature)
    if has_dataset_state(checkpoint.state, loader.parts):
        raise StateError(
            f"the state is from rank {checkpoint.signature.rank}, and holds the state of that rank's dataset. "
            "Save on every rank, and load each rank's own state"
        )
    checkpoint = without_own_indices(checkpoint)
    if loader.signature.seed is not None:
        return checkpoint
    # The framework keeps a sampler's generator equal on all ranks, so only the loader's own can set them apart.
    if _was_seeded_alike(checkpoint, loader._replace(generators=tuple({"generator"} & {*loader.generators}))):
        return _adapt_to_this_rank(checkpoint, loader)
    generators = checkpoint.rng.generators
    adapted = reshard([checkpoint], loader)
    of_sampler = {name: state for name, state in generators.items() if name.startswith("sampler")}
    return adapted._replace(rng=adapted.rng._replace(generators=adapted.rng.generators | of_sampler))


def _stands_for_all_ranks(checkpoint: Checkpoint, loader: Destination) -> bool:
    """Whether one rank's checkpoint shows where every other rank was.

    It does if the sampler is distributed, so that all ranks advance together, and it holds nothing particular to its
    rank: no state of the dataset, and no samples that are undelivered although later ones have been delivered.
    """
    if not checkpoint.signature.distributed or checkpoint.signature.kind != "map-style":
        return False
    state = checkpoint.state
    has_gaps = state.sampler is not None and bool(state.sampler.undelivered)
    return not (has_gaps or _may_have_run_out(checkpoint) or has_dataset_state(state, loader.parts))


def _may_have_run_out(checkpoint: Checkpoint) -> bool:
    """Whether the rank that saved `checkpoint` may have read all its samples, under a sampler with `pad=False`.

    Without padding, some ranks have one sample more than others. The checkpoint of a rank that has run out does not
    tell whether they had read that extra sample.
    """
    sampler = checkpoint.state.sampler
    signature = checkpoint.signature
    if not (signature.unpadded and sampler and sampler.length) or checkpoint.state.finished:
        return False
    return sampler.pulled >= RankSlice(sampler.remaining, sampler.length).total // signature.world_size


def _was_seeded_alike(checkpoint: Checkpoint, loader: Destination) -> bool:
    """Whether this process has seeded torch with the same number as the rank that saved `checkpoint`.

    The current seed alone can mislead: before the load, the script may have restored that other rank's generator, seed
    included, from the model's checkpoint. So the seeds from when the two loaders were built must match too, unless the
    saved run had seeded again between building its loader and its first epoch.
    """
    notes = checkpoint.rng.data
    if notes is None or notes.built_seed is None or loader.generators:
        return False
    at_build, now = loader.seeds
    was_built_alike = at_build == notes.built_seed or notes.built_seed != notes.first_seed
    return was_built_alike and now in (notes.first_seed, notes.last_seed)


def _adapt_to_this_rank(checkpoint: Checkpoint, loader: Destination) -> Checkpoint:
    """Return another rank's checkpoint for use on this rank, given that both seeded torch with the same number.

    The saved state of torch's generator is kept. So is that of `random` or NumPy if both ranks started it from the same
    state, or if the saved script seeded it before the epoch. Otherwise it is replaced with a state that depends on this
    rank, so that the ranks do not draw the same numbers.
    """
    rng = checkpoint.rng
    assert rng.data is not None
    first = rng.data.checksums_at_first_epoch or checksums_of(rng.generators)
    alike = {name for states in loader.globals_at for name, _ in checksums_of(states).items() & first.items()}
    apart = GLOBAL_NAMES.intersection(rng.generators) - {"torch", *alike, *(rng.data.seeded_before_epoch or ())}

    def set_apart(states: States) -> States:
        return states | {name: elsewhere(name, states[name], loader.signature.rank) for name in apart & states.keys()}

    rng = rng._replace(
        generators=set_apart(rng.generators), data=rng.data._replace(just_seeded=set_apart(rng.data.just_seeded))
    )
    return checkpoint.without_check_batches()._replace(rng=rng)


# Checks that refuse a state:


def _check_signature(there: Signature, here: Signature) -> None:
    compared = _COMPARED_FOR_STREAMS if here.kind == "iterable" else _COMPARED
    for field, meaning in compared.items():
        saved = getattr(there, field)
        found = getattr(here, field)
        is_same = saved == found or (field == "shards" and None not in (saved, found) and are_same_shards(saved, found))
        if not is_same:
            raise StateError(
                f"the state does not fit this loader: the {meaning} was {_ORDERS.get(saved, saved)} when it was "
                f"saved, and is {_ORDERS.get(found, found)} now. Build the loader as it was, or start without the state"
            )


def _check_generators(checkpoint: Checkpoint, loader: Destination) -> None:
    """Raise unless the loader and its samplers have a `generator=` exactly where the saved ones had one."""
    names = checkpoint.rng.generators.keys() - {*GLOBAL_NAMES, loader.global_generator}
    saved = sorted(name for name in names if not is_private(name))
    found = sorted(loader.generators)
    compared = {*saved, *found}
    if checkpoint.signature.order in ("sampler", "batch_sampler"):
        # Compare only the loader's own `generator=`, since a custom sampler may not have created its generator yet.
        compared = {"generator"}
    if any((name in saved) != (name in found) for name in compared):
        raise StateError(
            f"the state does not fit this loader: it holds the generators {saved}, and the loader and its "
            f"samplers have {found}. Pass generator= as the saved loader did"
        )


def _has_other_batch_size(state: EpochState, loader: Destination) -> bool:
    return loader.is_stream and not state.finished and state.config.batch_size != loader.batch_size


def _check_batch_size(state: EpochState, loader: Destination) -> None:
    if _has_other_batch_size(state, loader):
        raise StateError(
            f"an iterable dataset cannot change its batch size within an epoch: it was {state.config.batch_size} "
            f"when the state was saved, and is {loader.batch_size} now. Finish the epoch at the saved size"
        )


def _check_dataset(state: EpochState, loader: Destination) -> None:
    """Raise if the checkpoint has a state for the dataset, but the dataset has no method to load it."""
    if loader.resume == "replay" or has_method(loader.dataset, "load_state_dict"):
        return
    snapshot = next((worker.user_state for worker in state.workers if worker.user_state), None)
    if snapshot and "object" in snapshot.thaw():
        or_replay = ', or pass resume="replay"' if loader.is_stream else ""
        raise StateError(
            f"the checkpoint has a state for the dataset, but {type(loader.dataset).__name__} has no "
            f"state_dict() and load_state_dict(). Give it those methods again{or_replay}"
        )


def forbid_replay(state: EpochState) -> None:
    """Raise `StateError` if a resume would replay the epoch from its start, which `resume="state"` forbids."""
    workers = [("dataset", worker) for worker in state.workers]
    if state.sampler and state.sampler.worker:
        workers.insert(0, ("sampler", state.sampler.worker))
    for role, worker in workers:
        if worker.replays_from_start:
            raise StateError(
                f'resume="state" forbids replay, but the checkpoint has no state for the {role}, so '
                f"{worker.steps_to_replay} batches would be replayed. Give it state_dict() and load_state_dict(), "
                'or pass resume="auto"'
            )


# Under `resume="replay"`


def _without_dataset_state(state: EpochState, loader: Destination) -> EpochState:
    """Return `state` without the stream's `state_dict()`s, so that a resume replays the epoch from its start."""
    if loader.signature.distributed and any(shards["redealt"] for shards in map(shards_in, state.workers) if shards):
        raise StateError(
            'resume="replay" would read this rank\'s shards from the start of the epoch, but they have been dealt '
            'out again since. Pass resume="auto" for the rest of this epoch'
        )
    config = state.config._replace(main_dataset_state=None)
    has_snapshot = any(each.before and each.before.user_state for pair in state.check_batches for each in pair if each)
    check_batches = () if has_snapshot else state.check_batches
    return state._replace(config=config, workers=tuple(map(to_replay, state.workers)), check_batches=check_batches)
