"""Merges the states of all ranks into one, which every rank can load.

A merged state is the ranks' checkpoints in rank order, after a check that they come from one epoch of one job. The
remaining data is divided among the ranks only at the load, by `checkpoint.resharding`, when the world size is known.

Say rank 0 has finished epoch 3, and rank 1 is at batch 40 of it. From its own state, rank 0 would resume in epoch 4. In
the merged state it stays in epoch 3 with no batch left, so both ranks begin epoch 4 together.
"""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..checkpoint.codec import decode, encode
from ..checkpoint.records import Checkpoint, EarlyExit, EpochState, Remaining, Saved
from ..checkpoint.shards import shards_in
from ..checkpoint.sharing import RankSlice, remaining_after
from ..checkpoint.worker_state import WorkerState
from ..engine.control.signature import data_rank
from ..errors import StateError
from ..loader import StatefulDataLoader
from ..ranks import Rank, process_rank
from .groups import Collectives, data_parallel_rank, process_group

if TYPE_CHECKING:
    from .groups import Group

_KEY = "merged"  # the only key of a `DistributedState`'s state
_SAME_STEP_REMEDY = "Take every rank's state at the same step of one run"


def gather_state(loader: StatefulDataLoader[Any], group: Group = None) -> dict[str, Any]:
    """Return one state that holds the states of all ranks, and that any rank can load.

    This is a collective: every process of `group` must call it, and each gets the same result.

    Args:
        loader: This rank's loader.
        group: A process group or a one-dimensional mesh. By default it is all processes, and tensor- or
            pipeline-parallel peers, which have the same data-parallel rank, count once. If you pass a subgroup, and
            neither the stream nor the sampler has `rank` and `world_size` attributes, load the state through
            `DistributedState`.

    Raises:
        StateError: If a rank's state cannot be taken, or the states cannot be merged. Every process raises it, so that
            none is left waiting.
    """
    _check_loader(loader)
    rank, size = data_parallel_rank(group)
    rank_by_group_order = not _knows_its_rank(loader)
    if size == 1:
        return _merge_gathered([loader.state_dict()], rank_by_group_order)
    collectives = Collectives(process_group(group))
    outcome: dict[str, Any] | StateError | None = None
    failure = None
    try:
        own: Any = loader.state_dict()
    except Exception as error:
        own = StateError(f"rank {rank} of the group could not take its state: {error}")
        failure = error
    # Only rank 0 merges. With an all-gather every rank would receive all states, even when the merged state is small.
    if states := collectives.gather(own):
        try:
            outcome = _merge_gathered(states, rank_by_group_order)
        except Exception as error:
            outcome = StateError(str(error))
            failure = failure or error
    merged = collectives.broadcast(outcome)
    if isinstance(merged, StateError):
        raise merged from failure
    return dict(merged)


class DistributedState:
    """Wraps a loader so that `torch.distributed.checkpoint` saves and loads the merged state of all ranks.

    Use it on both sides, as in `dcp.save({"data": DistributedState(loader)}, ...)`. The checkpoint then loads on any
    world size that the data allows. A bare loader can be saved there too, but each process gets only its own state
    back.

    Args:
        loader: This rank's loader.
        group: A process group or a one-dimensional mesh, as for `gather_state`.
    """

    def __init__(self, loader: StatefulDataLoader[Any], group: Group = None) -> None:
        _check_loader(loader)
        self._loader = loader
        self._group = process_group(group)

    def state_dict(self) -> dict[str, Any]:
        """Return the merged state. This is a collective, so every process of the group must call it."""
        # `torch.distributed.checkpoint` flattens dicts and lists into keys, but saves a tuple as one value.
        return {_KEY: (gather_state(self._loader, self._group),)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load this rank's share of a merged state into the loader."""
        wrapped = state_dict.get(_KEY) if isinstance(state_dict, Mapping) else None
        if not isinstance(wrapped, tuple | list) or len(wrapped) != 1:
            raise StateError(
                f"not a DistributedState's state: expected a dict with the key {_KEY!r}, found "
                f"{reprlib.repr(state_dict)}. A loader's own state goes to loader.load_state_dict"
            )
        state = wrapped[0]
        here = data_parallel_rank(self._group)
        if here != process_rank() and not _knows_its_rank(self._loader):
            # The merged state lists one checkpoint for each rank of the subgroup, but the loader would pick its own by
            # the global rank. So pick it here by the subgroup rank, and relabel it with the global rank.
            saved = decode(state)
            if len(saved.checkpoints) != here.world_size:
                raise StateError(
                    f"the state is from a world size of {len(saved.checkpoints)}, and this group's is "
                    f"{here.world_size}. Data without a distributed sampler or a ShardedStream needs the same"
                )
            state = encode(Saved((saved.checkpoints[here.rank].on(process_rank()),)))
        self._loader.load_state_dict(state)


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the `state_dict()` of each data-parallel rank into one state that any rank can load.

    Use it when each rank has saved a file of its own. It needs no process group. The states may come in any order, and
    need not be from the same step: a rank that had finished the epoch before the others resumes inside that epoch, with
    no batch left. A state from a world size of 1 loads as a merged state without this call.

    Raises:
        StateError: Unless there is one state from every rank, and all are from the same epoch of the same job.
    """
    if isinstance(states, Mapping):
        raise TypeError("merge_states takes a list with one state for each rank, got a single dict")
    decoded = [_decode(number, state) for number, state in enumerate(states)]
    if len(decoded) == 1 and decoded[0].merged:
        return encode(decoded[0])
    if any(saved.merged for saved in decoded):
        raise StateError(f"one of the {len(decoded)} states is merged already. Load it as it is, on every rank")
    return _merge_checkpoints([saved.checkpoints[0] for saved in decoded])


def _decode(number: int, state: Mapping[str, Any]) -> Saved:
    try:
        return decode(state)
    except StateError as error:
        raise StateError(f"states[{number}] cannot be merged: {error}") from error


def _check_loader(loader: object) -> None:
    if not isinstance(loader, StatefulDataLoader):
        raise TypeError(f"expected a stateful_dataloader.StatefulDataLoader, got {type(loader)}")


def _knows_its_rank(loader: StatefulDataLoader[Any]) -> bool:
    """Whether the loader's stream or sampler says which rank's data it reads.

    If not, the loader labels its states with the global rank of its process, and only a process group can tell its
    data-parallel rank.
    """
    return data_rank(loader._loader_settings()) is not None


def _merge_gathered(states: Sequence[Any], rank_by_group_order: bool) -> dict[str, Any]:
    """Merge what the processes of a group sent, in the group's order: each one's state, or its `StateError`.

    With `rank_by_group_order`, a state's index in `states` replaces the rank that it is labelled with.
    """
    for state in states:
        if isinstance(state, StateError):
            raise state
    checkpoints = [decode(state).checkpoints[0] for state in states]
    if rank_by_group_order:
        checkpoints = [checkpoint.on(Rank(rank, len(states))) for rank, checkpoint in enumerate(checkpoints)]
    return _merge_checkpoints(_without_peers(checkpoints))


def _without_peers(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Keep the first checkpoint of each data-parallel rank, after checking that its peers are at the same batch.

    Peers are tensor- or pipeline-parallel processes, which read the same data.
    """
    kept: dict[Rank, Checkpoint] = {}
    for checkpoint in checkpoints:
        signature = checkpoint.signature
        peer = kept.setdefault(signature.ranks, checkpoint)
        is_at_same_place = peer.epoch == checkpoint.epoch and peer.state.batches == checkpoint.state.batches
        if peer.signature != signature or not is_at_same_place:
            raise StateError(
                f"two processes have the data-parallel rank {signature.rank} but not the same data or place: one is "
                f"at batch {peer.state.batches} of epoch {peer.epoch}, the other at batch "
                f"{checkpoint.state.batches} of epoch {checkpoint.epoch}. Pass a group of processes that read the data"
            )
    return list(kept.values())


# Merging one checkpoint from each data-parallel rank. Nothing below uses a process group or changes its arguments.


def _merge_checkpoints(checkpoints: Sequence[Checkpoint]) -> dict[str, Any]:
    _check_one_for_each_rank(checkpoints)
    ranks = sorted(checkpoints, key=lambda checkpoint: checkpoint.signature.rank)
    _check_alike([_data_facts(checkpoint) for checkpoint in ranks], "Build the loader alike on every rank")
    running = next((checkpoint for checkpoint in ranks if not checkpoint.state.finished), None)
    has_one_finished = any(checkpoint.state.finished for checkpoint in ranks)
    if running is not None:
        ranks = [_kept_in_epoch(checkpoint, running) for checkpoint in ranks]
    _check_alike([_epoch_facts(checkpoint) for checkpoint in ranks], _SAME_STEP_REMEDY)
    if len(ranks) > 1 and any(each.early_exit for each in ranks) and not _end_together(ranks, has_one_finished):
        # The training loops were left early, as with `break`, and some ranks may have batches left while others have
        # none. A rank with none would resume in the next epoch, ahead of the rest. `waits_for_ranks` prevents that.
        ranks = [
            each._replace(early_exit=each.early_exit and each.early_exit._replace(waits_for_ranks=True))
            for each in ranks
        ]
    if _differ_only_in_rank(ranks):
        ranks = ranks[:1]  # Save only rank 0's checkpoint, so that the state does not grow with the world size.
    return encode(Saved(tuple(ranks), merged=True))


def _check_one_for_each_rank(checkpoints: Sequence[Checkpoint]) -> None:
    sizes = sorted({checkpoint.signature.world_size for checkpoint in checkpoints})
    if not sizes:
        raise StateError("there are no states to merge: expected one for each rank")
    if len(sizes) > 1:
        raise StateError(f"the states are from different world sizes, {sizes}. {_SAME_STEP_REMEDY}")
    counts = Counter(checkpoint.signature.rank for checkpoint in checkpoints)
    repeated = sorted(rank for rank, count in counts.items() if count > 1)
    if repeated:
        raise StateError(
            f"there is more than one state for the ranks {reprlib.repr(repeated)} of {sizes[0]}. "
            "Pass one for each data-parallel rank"
        )
    # A saved world size may be huge, so look for only seven missing ranks: `reprlib` shows six of them and "...".
    missing = [rank for rank in range(min(sizes[0], len(counts) + 7)) if rank not in counts]
    if missing:
        raise StateError(
            f"a world size of {sizes[0]} needs as many states, but there are {len(counts)}: "
            f"the ranks {reprlib.repr(missing)} are missing"
        )


def _check_alike(facts: Sequence[Mapping[str, object]], remedy: str) -> None:
    """Raise `StateError` if two ranks differ in a fact. `facts` is in rank order, and a rank may leave a fact out."""
    first: dict[str, tuple[int, object]] = {}
    for rank, known in enumerate(facts):
        for name, found in known.items():
            other, expected = first.setdefault(name, (rank, found))
            if found != expected:
                raise StateError(
                    f"the states cannot be merged: the {name} is {reprlib.repr(expected)} on rank {other} "
                    f"and {reprlib.repr(found)} on rank {rank}. {remedy}"
                )


def _data_facts(checkpoint: Checkpoint) -> dict[str, object]:
    """Return the facts about the data that all ranks must agree on, under the names that an error message uses."""
    signature = checkpoint.signature
    facts: dict[str, object] = {"kind of dataset": signature.kind, "use of distributed data": signature.distributed}
    facts["count of Partitioned"] = signature.partitions
    if signature.partitions:
        facts["seed"] = signature.seed
    elif not signature.distributed:
        return facts  # Data that is not split by rank may differ between ranks: each gets its own state back.
    return facts | {
        "dataset length": signature.length if signature.kind == "map-style" else None,
        "order": signature.order,
        "length of the order": signature.order_length,
        "seed of the order": signature.order_seed,
        "checksum of the shards": signature.shard_names or signature.shards,
        "padding of the order": signature.unpadded,
        "buffer_size": signature.buffer_size,
    }


def _epoch_facts(checkpoint: Checkpoint) -> dict[str, object]:
    """Return the facts about the current epoch that all ranks must agree on. The batch count is not one of them.

    The keys are the names that an error message uses. "Last resharding" identifies the part of the epoch that was last
    divided among the ranks. It is equal on all ranks if they began the epoch together, or resumed from one state.
    """
    state = checkpoint.state
    facts: dict[str, object] = {"epoch": checkpoint.epoch}
    if not (checkpoint.signature.distributed or checkpoint.signature.partitions):
        return facts
    facts["epoch from set_epoch"] = checkpoint.object_epochs if state.finished else state.config.object_epochs
    if checkpoint.signature.partitions:
        return facts if state.finished else facts | {"batch size": state.config.batch_size}
    if checkpoint.signature.kind == "map-style":
        facts["last resharding of the samples"] = state.sampler.remaining if state.sampler else Remaining()
        if state.sampler and state.sampler.length and state.sampler.fingerprint is not None:
            facts["fingerprint of the order"] = state.sampler.fingerprint
    elif state.finished:
        facts["last resharding of the shards"] = 0
    else:
        running = [worker for worker in state.workers if not worker.ended]
        if running:
            shards = shards_in(running[0])
            facts["last resharding of the shards"] = shards["deal"] if shards else 0
    return facts


def _kept_in_epoch(checkpoint: Checkpoint, running: Checkpoint) -> Checkpoint:
    """If `checkpoint` has finished the epoch that `running` (another rank's) is still in, move it back into that epoch.

    The result resumes there with no batch left. Without this, its rank would resume one epoch ahead of the others, and
    their collectives would not match. Any other `checkpoint` is returned as it is.
    """
    state = checkpoint.state
    signature = checkpoint.signature
    if not state.finished or state.config.epoch != running.epoch or checkpoint.epoch == running.epoch:
        return checkpoint
    sampler = running.state.sampler
    if signature.kind == "iterable" or (signature.order_length is None and not signature.distributed):
        sampler = state.sampler  # A stream has no sampler, and a custom sampler's saved state is already at its end.
    elif signature.distributed and sampler is not None:
        # All ranks share one order. Take it from the running rank, and move to the end of this rank's slice of it.
        sampler = sampler._replace(length=state.sampler.length if state.sampler else sampler.length)
        own = RankSlice(sampler.remaining, signature.order_length or sampler.length, *signature.ranks)
        sampler = sampler._replace(pulled=own.size, undelivered=())
    else:
        raise StateError(
            f"the states cannot be merged: rank {signature.rank} has finished epoch {running.epoch} and rank "
            f"{running.signature.rank} has not. {_SAME_STEP_REMEDY}"
        )
    idle = WorkerState(ended=signature.kind == "iterable")
    workers = state.workers or (idle,) * max(1, state.config.num_workers)
    return checkpoint._replace(
        state=EpochState(state.config, sampler, workers),
        early_exit=running.early_exit and EarlyExit(running.early_exit.is_over),
    )


def _end_together(ranks: Sequence[Checkpoint], has_one_finished: bool) -> bool:
    """Whether the checkpoints prove that no rank has run out of batches while another still has some."""
    signature = ranks[0].signature
    samplers = [each.state.sampler for each in ranks if each.state.sampler is not None]
    length = signature.order_length or max((sampler.length for sampler in samplers), default=0)
    if len(samplers) < len(ranks) or not length or any(each.early_exit is None for each in ranks):
        return False
    # Without padding, the ranks' shares differ in size and equal batch counts prove nothing. So every rank must be out
    # of samples.
    if signature.unpadded:
        return not RankSlice(remaining_after(samplers, length), length).total
    return not has_one_finished and len({(each.state.batches, each.signature.order_length) for each in ranks}) == 1


def _differ_only_in_rank(ranks: Sequence[Checkpoint]) -> bool:
    """Whether the checkpoints are equal but for their rank, as they usually are under a distributed sampler.

    A checkpoint also records a few batches, which a resume makes again to check itself. Those always differ between
    ranks, so they are left out of the comparison.
    """
    first = ranks[0].without_check_batches()
    workers = [worker for rank in ranks for worker in rank.state.workers]
    if not first.signature.distributed or any(worker.tasks or worker.first_uses for worker in workers):
        return False  # `tasks` and `first_uses` hold the user's indices, maybe arrays, so `==` below could raise.
    return all(rank.without_check_batches().on(Rank(0, len(ranks))) == first for rank in ranks)
