"""What one lane has left of a `ShardedStream`'s epoch, and the arithmetic of dealing that out again.

A shard is known by its *position* in the epoch's order. The records are plain dicts, because they are an
iterator's state and must load with `weights_only=True`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

from .frozen import freeze
from .generators import States, derive_seed
from .track import Track

MAX_SHARDS = 1 << 23
_MARK_BASE = 1 << 40  # more samples than one lane gives in an epoch


class Sharding(NamedTuple):
    """What decides a stream's order, apart from the epoch."""

    shards: int
    checksum: int
    shuffle: bool
    seed: int
    buffer_size: int


class Bookmark(TypedDict):
    """A place inside a shard."""

    position: int
    seed: int  # of the shard's generators
    taken: int  # samples
    reader: Any  # the state of `read`'s iterator, if it has one
    generators: States  # and then those that it draws from
    first: int | None  # if it has none, a fingerprint of its first sample


class Lag(TypedDict):
    """A lane whose snapshot was behind. Its heir plays `share` on until it has given `given` samples."""

    share: Share
    given: int


class Share(TypedDict):
    """A lane reads `current`, then `inherited`, then `unread`, all through `buffer`."""

    sharding: list[int]
    epoch: int
    seed: int  # that the shards' generators are derived from
    deal: int  # 0 until the epoch is dealt out again; the same for all of a job's lanes
    redealt: bool  # this rank's lanes are not those that the epoch began with
    started: int  # entries taken from `inherited` and `unread`
    given: int  # samples
    random: int  # picks from the buffer
    current: Bookmark | None
    inherited: list[Bookmark | Lag]
    unread: list[list[int]]  # the start, stop and step of ranges of positions
    buffer: list[Any]


class Seat(NamedTuple):
    """One lane among all of a job's."""

    rank: int
    world_size: int
    worker: int
    workers: int
    seed: int  # of its rank's pass


class Pile(NamedTuple):
    """Work that belongs to no lane."""

    begun: list[Bookmark | Lag]
    unread: list[range]
    samples: list[Any]


def mark_of(started: int, given: int) -> int:
    """A lane's exact progress, as the one number that goes with every batch."""
    return started * _MARK_BASE + given


def first_share(sharding: Sharding, epoch: int, seat: Seat) -> Share:
    positions = range(seat.rank, sharding.shards, seat.world_size)[seat.worker :: seat.workers]
    return _share(sharding, epoch, seat, Pile([], [positions], []), deal=0, redealt=False)


def later_share(sharding: Sharding, epoch: int, seat: Seat, pile: Pile, deal: int) -> Share:
    """A lane's part of its rank's `pile`."""
    return _share(sharding, epoch, seat, part_of(pile, seat.worker, seat.workers), deal, redealt=True)


def share_in(track: Track) -> Share | None:
    """A lane's last snapshot, unless it has taken none in this pass."""
    return track.objects.thaw()["iterator"] if track.inside and track.objects else None


def track_of(share: Share) -> Track:
    return Track(opened=True, inside=True, objects=freeze({"iterator": share}))


def put_back(pile: Pile, share: Share, mark: int) -> None:
    """Add what a lane has left. `share` is its last snapshot, and `mark` says how far it has come since."""
    started, given = divmod(mark, _MARK_BASE)
    inherited, unread = share["inherited"], unpack_ranges(share["unread"])
    if given > share["given"]:
        touched = started - share["started"]
        opened = max(0, touched - len(inherited))
        behind = share.copy()
        behind["inherited"], behind["unread"] = inherited[:touched], pack_ranges(_cut(unread, 0, opened))
        pile.begun.append(Lag(share=behind, given=given))
        inherited, unread = inherited[touched:], _cut(unread, opened, MAX_SHARDS)
    else:
        pile.begun.extend([share["current"]] if share["current"] else [])
        pile.samples.extend(share["buffer"])
    pile.begun.extend(inherited)
    pile.unread.extend(unread)


def part_of(pile: Pile, part: int, parts: int) -> Pile:
    """Every part gets as many shards as any other, or one fewer. Unread ones go in runs, which stay compact."""
    begun = len(pile.begun)
    total = begun + sum(map(len, pile.unread))

    def unread_before(number: int) -> int:
        return _dealt_before(number, parts, total) - _dealt_before(number, parts, begun)

    unread = _cut(pile.unread, unread_before(part), unread_before(part + 1))
    return Pile(pile.begun[part::parts], unread, pile.samples[parts - 1 - part :: parts])


def pack_ranges(ranges: Iterable[range]) -> list[list[int]]:
    return [[run.start, run.stop, run.step] for run in ranges if run]


def unpack_ranges(packed: Iterable[list[int]]) -> list[range]:
    return [range(*run) for run in packed]


def _dealt_before(part: int, parts: int, cards: int) -> int:
    rounds, extra = divmod(cards, parts)
    return part * rounds + min(part, extra)


def _cut(ranges: Iterable[range], start: int, stop: int) -> list[range]:
    """A slice of the ranges laid end to end."""
    pieces = []
    for run in ranges:
        if piece := run[max(0, start) : max(0, stop)]:
            pieces.append(piece)
        start, stop = start - len(run), stop - len(run)
    return pieces


def _share(sharding: Sharding, epoch: int, seat: Seat, pile: Pile, deal: int, redealt: bool) -> Share:
    return Share(
        sharding=list(sharding),
        epoch=epoch,
        seed=seat.seed,
        deal=deal,
        redealt=redealt,
        started=0,
        given=0,
        random=derive_seed(sharding.seed, epoch, "buffer", deal, seat.rank, seat.worker),
        current=None,
        inherited=pile.begun,
        unread=pack_ranges(pile.unread),
        buffer=pile.samples,
    )
