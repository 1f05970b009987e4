"""What one worker has left of a `ShardedStream`'s epoch, and the arithmetic of sharing that out again.

A shard is known by its *position* in the epoch's order. The records are plain dicts, because they are an
iterator's state and must load with `weights_only=True`. So their keys are saved, and never change.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from ..protocols import Sharding
from .frozen import freeze
from .generators import States, derive_seed
from .worker_state import WorkerState

MAX_SHARDS = 1 << 23
FOLLOW_LOADER = -1  # as a stream's epoch
RETURNED = "returned"  # in `WorkerShards`, after an error: the samples of the batch that failed, which come next
_MARK_BASE = 1 << 40  # more samples than one worker gives in an epoch


class Bookmark(TypedDict):
    """A place inside a shard. Any of the last three keys may be missing."""

    position: int
    seed: int  # of the shard's generators
    taken: int  # samples
    reader: Any  # the state of `read`'s iterator, if it has one
    generators: States  # and then those that it draws from
    first: int | None  # if it has none, a fingerprint of its first sample
    private: States  # the dataset's own generators as the shard was opened
    checksum: int | None  # if the reader has no state, of all that it has given
    is_whole: bool  # `read` sees one worker


class Lag(TypedDict):
    """A worker whose snapshot was behind. Its successor plays `share` on until it has given `given` samples."""

    share: WorkerShards
    given: int


class WorkerShards(TypedDict):
    """A worker reads `current`, then `inherited`, then `unread`, all through `buffer`."""

    sharding: list[int]
    epoch: int
    seed: int  # that the shards' generators are derived from
    deal: int  # names the last resharding of this epoch, or 0; the same for all of a job's workers
    redealt: bool  # this rank's workers are not those that the epoch began with
    started: int  # entries taken from `inherited` and `unread`
    given: int  # samples
    random: int  # picks from the buffer
    current: Bookmark | None
    inherited: list[Bookmark | Lag]
    unread: list[list[int]]  # the start, stop and step of ranges of positions
    buffer: list[Any]


class WorkerId(NamedTuple):
    """One worker among all of a job's."""

    rank: int
    world_size: int
    worker: int
    num_workers: int
    seed: int  # of its rank's epoch


class Unassigned(NamedTuple):
    """Work that belongs to no worker."""

    begun: list[Bookmark | Lag]
    unread: list[range]
    samples: list[Any]


def progress_mark(started: int, given: int) -> int:
    """A worker's exact progress, as the one number that goes with every batch."""
    return started * _MARK_BASE + given


def first_shards(sharding: Sharding, epoch: int, worker: WorkerId) -> WorkerShards:
    of_rank = range(worker.rank, sharding.shards, worker.world_size)
    positions = of_rank[worker.worker :: worker.num_workers]
    return _assign(sharding, epoch, worker, Unassigned([], [positions], []), resharding=0, is_resharded=False)


def cycle_shards(sharding: Sharding, epoch: int, worker: WorkerId, turn: int, positions: range) -> WorkerShards:
    """For one of a mixture's cycles, in which each worker has positions of its own."""
    return _assign(sharding, epoch, worker, Unassigned([], [positions], []), resharding=turn, is_resharded=False)


def later_shards(sharding: Sharding, epoch: int, worker: WorkerId, work: Unassigned, resharding: int) -> WorkerShards:
    """A worker's part of its rank's `work`."""
    own = part_of(work, worker.worker, worker.num_workers)
    return _assign(sharding, epoch, worker, own, resharding, is_resharded=True)


def shards_in(state: WorkerState) -> WorkerShards | None:
    """A worker's last snapshot, unless it has taken none in this epoch."""
    if not (state.mid_epoch and state.user_state):
        return None
    shards: WorkerShards = state.user_state.thaw()["iterator"]
    return shards


def returned_in(shards: Mapping[str, Any]) -> list[Any]:
    return list(shards.get(RETURNED, ()))


def state_with(shards: WorkerShards) -> WorkerState:
    return WorkerState(started=True, mid_epoch=True, user_state=freeze({"iterator": shards}))


def put_back(work: Unassigned, shards: WorkerShards, mark: int) -> None:
    """Add what a worker has left. `shards` is its last snapshot, and `mark` says how far it has come since."""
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
    """Every part gets as many shards as any other, or one fewer. Unread ones go in runs, which stay compact."""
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
    """How many of `total` things the parts before this one get, when each gets one in turn."""
    rounds, extra = divmod(total, parts)
    return part * rounds + min(part, extra)


def _cut(ranges: Iterable[range], start: int, stop: int) -> list[range]:
    """A slice of the ranges laid end to end."""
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
