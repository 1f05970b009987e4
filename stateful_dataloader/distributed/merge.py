"""Makes one state out of every rank's. It needs no process group, and changes nothing."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..checkpoint.codec import decode, encode
from ..checkpoint.records import Checkpoint, EarlyExit, EpochState, Remaining, Saved
from ..checkpoint.shards import shards_in
from ..checkpoint.sharing import RankSlice, remaining_after
from ..checkpoint.worker_state import WorkerState
from ..errors import StateError
from ..ranks import Rank

_ONE_MOMENT = "Take every rank's state at the same step of one run"


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state that loads on any rank, from the `state_dict()` of each data-parallel rank, in any order.

    It needs no process group, and the states need not be from one step. A rank that had finished the epoch before the
    others resumes inside it, with nothing left. A state from a world size of 1 counts as merged already.

    Raises:
        StateError: Unless there is one from every rank, and all are from the same epoch of the same job.
    """
    if isinstance(states, Mapping):
        raise TypeError("merge_states takes a list with one state for each rank, got a single dict")
    decoded = [_decode(number, state) for number, state in enumerate(states)]
    if len(decoded) == 1 and decoded[0].merged:
        return encode(decoded[0])
    if any(saved.merged for saved in decoded):
        raise StateError(f"one of the {len(decoded)} states is merged already. Load it as it is, on every rank")
    return merge_checkpoints([saved.checkpoints[0] for saved in decoded])


def merge_checkpoints(checkpoints: Sequence[Checkpoint]) -> dict[str, Any]:
    _check_ranks(checkpoints)
    ranks = sorted(checkpoints, key=lambda checkpoint: checkpoint.signature.rank)
    _check_alike([_data_of(checkpoint) for checkpoint in ranks], "Build the loader alike on every rank")
    running = next((checkpoint for checkpoint in ranks if not checkpoint.state.finished), None)
    has_one_ended = any(checkpoint.state.finished for checkpoint in ranks)
    if running is not None:
        ranks = [_kept_in_epoch(checkpoint, running) for checkpoint in ranks]
    _check_alike([_moment_of(checkpoint) for checkpoint in ranks], _ONE_MOMENT)
    if len(ranks) > 1 and any(each.early_exit for each in ranks) and not _end_together(ranks, has_one_ended):
        ranks = [
            each._replace(early_exit=each.early_exit and each.early_exit._replace(is_among_ranks=True))
            for each in ranks
        ]
    if _differ_only_in_number(ranks):
        ranks = ranks[:1]
    return encode(Saved(tuple(ranks), merged=True))


def _decode(number: int, state: Mapping[str, Any]) -> Saved:
    try:
        return decode(state)
    except StateError as error:
        raise StateError(f"states[{number}] cannot be merged: {error}") from error


def _check_ranks(checkpoints: Sequence[Checkpoint]) -> None:
    sizes = sorted({checkpoint.signature.world_size for checkpoint in checkpoints})
    if not sizes:
        raise StateError("there are no states to merge: expected one for each rank")
    if len(sizes) > 1:
        raise StateError(f"the states are from different world sizes, {sizes}. {_ONE_MOMENT}")
    counts = Counter(checkpoint.signature.rank for checkpoint in checkpoints)
    repeated = sorted(rank for rank, count in counts.items() if count > 1)
    if repeated:
        raise StateError(
            f"there is more than one state for the ranks {reprlib.repr(repeated)} of {sizes[0]}. "
            "Pass one for each data-parallel rank"
        )
    missing = [rank for rank in range(min(sizes[0], len(counts) + 7)) if rank not in counts]
    if missing:
        raise StateError(
            f"a world size of {sizes[0]} needs as many states, but there are {len(counts)}: "
            f"the ranks {reprlib.repr(missing)} are missing"
        )


def _check_alike(facts: Sequence[Mapping[str, object]], remedy: str) -> None:
    """`facts` are in rank order. A rank leaves out those that it cannot tell."""
    first: dict[str, tuple[int, object]] = {}
    for rank, known in enumerate(facts):
        for name, found in known.items():
            other, expected = first.setdefault(name, (rank, found))
            if found != expected:
                raise StateError(
                    f"the states cannot be merged: the {name} is {reprlib.repr(expected)} on rank {other} "
                    f"and {reprlib.repr(found)} on rank {rank}. {remedy}"
                )


def _data_of(checkpoint: Checkpoint) -> dict[str, object]:
    signature = checkpoint.signature
    facts: dict[str, object] = {"kind of dataset": signature.kind, "use of distributed data": signature.distributed}
    facts["count of Partitioned"] = signature.partitions
    if signature.partitions:
        facts["seed"] = signature.seed
    elif not signature.distributed:
        return facts  # Each rank gets its own state back, so each may have its own data.
    return facts | {
        "dataset length": signature.length if signature.kind == "map-style" else None,
        "order": signature.order,
        "length of the order": signature.order_length,
        "seed of the order": signature.order_seed,
        "checksum of the shards": signature.shard_names or signature.shards,
        "padding of the order": signature.unpadded,
        "buffer_size": signature.buffer_size,
    }


def _moment_of(checkpoint: Checkpoint) -> dict[str, object]:
    state = checkpoint.state
    facts: dict[str, object] = {"epoch": checkpoint.epoch}
    if not (checkpoint.signature.distributed or checkpoint.signature.partitions):
        return facts
    facts["epoch from set_epoch"] = checkpoint.object_epochs if state.finished else state.config.object_epochs
    if checkpoint.signature.partitions:
        return facts if state.finished else facts | {"batch size": state.config.batch_size}
    if checkpoint.signature.kind == "map-style":
        facts["deal of samples"] = state.sampler.remaining if state.sampler else Remaining()
        if state.sampler and state.sampler.length and state.sampler.fingerprint is not None:
            facts["fingerprint of the order"] = state.sampler.fingerprint
    elif state.finished:
        facts["deal of shards"] = 0
    else:
        running = [worker for worker in state.workers if not worker.ended]
        if running:
            shards = shards_in(running[0])
            facts["deal of shards"] = shards["deal"] if shards else 0
    return facts


def _kept_in_epoch(checkpoint: Checkpoint, running: Checkpoint) -> Checkpoint:
    """A rank that has finished the epoch that `running` is in stays in it, with nothing left to read.

    Otherwise it would resume an epoch ahead of the others, and their collectives would not match.
    """
    state = checkpoint.state
    signature = checkpoint.signature
    if not state.finished or state.config.epoch != running.epoch or checkpoint.epoch == running.epoch:
        return checkpoint
    sampler = running.state.sampler
    if signature.kind == "iterable" or (signature.order_length is None and not signature.distributed):
        sampler = state.sampler
    elif signature.distributed and sampler is not None:
        sampler = sampler._replace(length=state.sampler.length if state.sampler else sampler.length)
        own = RankSlice(sampler.remaining, signature.order_length or sampler.length, *signature.ranks)
        sampler = sampler._replace(pulled=own.size, undelivered=())
    else:
        raise StateError(
            f"the states cannot be merged: rank {signature.rank} has finished epoch {running.epoch} and rank "
            f"{running.signature.rank} has not. {_ONE_MOMENT}"
        )
    idle = WorkerState(ended=signature.kind == "iterable")
    workers = state.workers or (idle,) * max(1, state.config.num_workers)
    return checkpoint._replace(
        state=EpochState(state.config, sampler, workers),
        early_exit=running.early_exit and EarlyExit(running.early_exit.is_over),
    )


def _end_together(ranks: Sequence[Checkpoint], has_one_ended: bool) -> bool:
    """Whether it is known that no rank has run out before another."""
    signature = ranks[0].signature
    samplers = [each.state.sampler for each in ranks if each.state.sampler is not None]
    length = signature.order_length or max((sampler.length for sampler in samplers), default=0)
    if len(samplers) < len(ranks) or not length or any(each.early_exit is None for each in ranks):
        return False
    if signature.unpadded:
        return not RankSlice(remaining_after(samplers, length), length).total
    return not has_one_ended and len({(each.state.batches, each.signature.order_length) for each in ranks}) == 1


def _differ_only_in_number(ranks: Sequence[Checkpoint]) -> bool:
    first = ranks[0].without_check_batches()
    workers = [worker for rank in ranks for worker in rank.state.workers]
    if not first.signature.distributed or any(worker.tasks or worker.first_uses for worker in workers):
        return False  # These hold users' indices, which `==` need not be able to compare.
    return all(rank.without_check_batches().on(Rank(0, len(ranks))) == first for rank in ranks)
