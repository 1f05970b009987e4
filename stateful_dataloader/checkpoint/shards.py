"""What one worker has left of a `ShardedStream`'s epoch, and how to split that among other workers.

A shard is identified by its *position* in the epoch's order. With 8 shards and 2 workers on one rank, `first_shards`
gives worker 0 the positions 0, 2, 4 and 6. To reshard, `put_back` collects every saved worker's open shard, unread
shards and buffered samples. `part_of` then splits that work evenly among the new ranks, and `resharded_shards` among
each rank's workers.

The `TypedDict`s here are an iterator's `state_dict()`, so they are plain dicts that load with `weights_only=True`.
Their keys are part of the saved format, and must not change.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from ..protocols import Sharding
from .frozen import freeze
from .generators import States, derive_seed
from .worker_state import WorkerState

MAX_SHARDS = 1 << 23
FOLLOW_LOADER = -1  # A stream or a sampler whose epoch is this value uses the loader's epoch.
RETURNED = "returned"  # An optional key in `WorkerShards`: the samples of a batch that failed, which are yielded next.
_MARK_BASE = 1 << 40  # for `progress_mark`: more than the number of samples that one worker yields in an epoch


class WorkerShards(TypedDict):
    """The state of one worker's `ShardedStream` iterator.

    The iterator reads `current`, then `inherited`, then `unread`, and shuffles their samples in `buffer`.
    """

    sharding: list[int]  # the fields of the stream's `Sharding`
    epoch: int
    seed: int  # the seed from which each shard's seed is derived
    # Identifies the latest resharding (a new split of this epoch's remaining work), and is 0 before any. All of a job's
    # workers have the same number. If the stream is a `Mixture`'s source, this counts the stream's restarts instead.
    deal: int
    redealt: bool  # The work was resharded, so this rank's workers are not those that the epoch began with.
    started: int  # how many items of `inherited` and shards of `unread` have been begun
    given: int  # how many samples have been yielded
    random: int  # the state of the generator that picks samples from `buffer`
    current: Bookmark | None  # the open shard
    inherited: list[Bookmark | Lag]  # work that other workers had begun before a resharding
    unread: list[list[int]]  # unopened shards' positions in the epoch's order, as the start, stop and step of ranges
    buffer: list[Any]  # the shuffle buffer


class Bookmark(TypedDict):
    """How far one shard has been read. States from earlier releases may lack any of the last three keys."""

    position: int  # the shard's index in the epoch's order of shards
    seed: int  # seeds this shard's own random states, which replace the worker's while the shard is read
    taken: int  # how many samples have been read from the shard
    reader: Any  # the `state_dict()` of the iterator that the user's `read(shard)` returned, if it has one
    generators: States  # this shard's states of the random generators that `read` draws from, if `reader` is set
    first: int | None  # a checksum of the shard's first sample, which a resume compares, if `reader` is None
    private: States  # the generators that the dataset holds, as they were when the shard was opened
    checksum: int | None  # a checksum of all the samples read so far, which a resume compares, if `reader` is None
    # Whether `get_worker_info()` reports worker 0 of 1 inside the user's `read(shard)`, so that a `read` which splits
    # its data by worker still yields the whole shard.
    is_whole: bool


class Lag(TypedDict):
    """The remaining work of a saved worker that had delivered more samples since its iterator's last `state_dict()`.

    `share` is that `state_dict()`. The worker that inherits this work starts from it, discards samples until the count
    of yielded samples reaches `given`, and goes on from that point.
    """

    share: WorkerShards
    given: int


class WorkerId(NamedTuple):
    """Identifies one worker among those of all ranks."""

    rank: int
    world_size: int
    worker: int
    num_workers: int
    seed: int  # the seed of this epoch on the worker's rank


class Unassigned(NamedTuple):
    """Work that has yet to be given to a worker."""

    begun: list[Bookmark | Lag]  # shards that have been partly read
    unread: list[range]  # unopened shards' positions in the epoch's order
    samples: list[Any]  # samples that were read into a buffer but not yielded


def progress_mark(started: int, given: int) -> int:
    """Pack a worker's counts of shards `started` and samples yielded (`given`) into one number, sent with a batch."""
    return started * _MARK_BASE + given


def first_shards(sharding: Sharding, epoch: int, worker: WorkerId) -> WorkerShards:
    """Return a worker's shards at the start of an epoch. They are dealt in turn to ranks, then to workers."""
    of_rank = range(worker.rank, sharding.shards, worker.world_size)
    positions = of_rank[worker.worker :: worker.num_workers]
    return _assign(sharding, epoch, worker, Unassigned([], [positions], []), resharding=0, is_resharded=False)


def cycle_shards(sharding: Sharding, epoch: int, worker: WorkerId, turn: int, positions: range) -> WorkerShards:
    """Return a worker's starting state for a stream that a `Mixture` reads again each time that it runs out.

    `turn` counts those restarts. `positions` index this worker's own sequence of shards for this time through.
    """
    return _assign(sharding, epoch, worker, Unassigned([], [positions], []), resharding=turn, is_resharded=False)


def resharded_shards(
    sharding: Sharding, epoch: int, worker: WorkerId, work: Unassigned, resharding: int
) -> WorkerShards:
    """Return a worker's shards after a resharding: its part of `work`, which is all that its rank has left."""
    own = part_of(work, worker.worker, worker.num_workers)
    return _assign(sharding, epoch, worker, own, resharding, is_resharded=True)


def shards_in(state: WorkerState) -> WorkerShards | None:
    """Return the last `state_dict()` of a worker's `ShardedStream` iterator, or None if there is none this epoch."""
    if not (state.mid_epoch and state.user_state):
        return None
    shards: WorkerShards = state.user_state.thaw()["iterator"]
    return shards


def returned_in(shards: Mapping[str, Any]) -> list[Any]:
    """Return the samples that this iterator state holds from a batch that failed, to be yielded again first."""
    return list(shards.get(RETURNED, ()))


def state_with(shards: WorkerShards) -> WorkerState:
    """Return the state of a worker that resumes in mid-epoch with `shards`."""
    return WorkerState(started=True, mid_epoch=True, user_state=freeze({"iterator": shards}))


def put_back(work: Unassigned, shards: WorkerShards, mark: int) -> None:
    """Add to `work` all that one saved worker had yet to yield.

    `shards` is its iterator's last `state_dict()`. `mark` packs its counts of shards started and samples yielded, as of
    its last delivered batch. If it delivered samples after `shards` was taken, only reading them again shows where it
    stopped. So `shards` and the shards opened since are added as one `Lag`, for a single new worker to read again.
    """
    started, given = divmod(mark, _MARK_BASE)
    inherited = shards["inherited"]
    unread = unpack_ranges(shards["unread"])
    if given > shards["given"]:
        touched = started - shards["started"]
        opened = max(0, touched - len(inherited))
        behind = shards.copy()
        behind["inherited"] = inherited[:touched]
        behind["unread"] = pack_ranges(_cut(unread, 0, opened))
        work.begun.append(Lag(share=behind, given=given))
        inherited = inherited[touched:]
        unread = _cut(unread, opened, MAX_SHARDS)
    else:
        if shards["current"]:
            work.begun.append(shards["current"])
        work.samples.extend([*returned_in(shards), *shards["buffer"]])
    work.begun.extend(inherited)
    work.unread.extend(unread)


def part_of(work: Unassigned, part: int, parts: int) -> Unassigned:
    """Return part number `part` of `work`, when it is split into `parts` parts.

    The parts' numbers of shards differ by at most one. Unread shards are split into consecutive runs, so that they can
    still be saved as a few ranges.
    """
    begun = len(work.begun)
    total = begun + sum(map(len, work.unread))

    def unread_before(number: int) -> int:
        return _count_before(number, parts, total) - _count_before(number, parts, begun)

    unread = _cut(work.unread, unread_before(part), unread_before(part + 1))
    return Unassigned(work.begun[part::parts], unread, work.samples[parts - 1 - part :: parts])


def pack_ranges(ranges: Iterable[range]) -> list[list[int]]:
    return [[run.start, run.stop, run.step] for run in ranges if run]


def unpack_ranges(packed: Iterable[list[int]]) -> list[range]:
    return [range(*run) for run in packed]


def _count_before(part: int, parts: int, total: int) -> int:
    """Return how many of `total` items the parts before `part` get, when items are dealt to the parts in turn."""
    rounds, extra = divmod(total, parts)
    return part * rounds + min(part, extra)


def _cut(ranges: Iterable[range], start: int, stop: int) -> list[range]:
    """Return the slice `[start:stop]` of the concatenation of `ranges`, as ranges."""
    pieces = []
    for run in ranges:
        if piece := run[max(0, start) : max(0, stop)]:
            pieces.append(piece)
        start -= len(run)
        stop -= len(run)
    return pieces


def _assign(
    sharding: Sharding, epoch: int, worker: WorkerId, work: Unassigned, resharding: int, is_resharded: bool
) -> WorkerShards:
    return WorkerShards(
        sharding=list(sharding),
        epoch=epoch,
        seed=worker.seed,
        deal=resharding,
        redealt=is_resharded,
        started=0,
        given=0,
        random=derive_seed(sharding.seed, epoch, "buffer", resharding, worker.rank, worker.worker),
        current=None,
        inherited=work.begun,
        unread=pack_ranges(work.unread),
        buffer=work.samples,
    )
