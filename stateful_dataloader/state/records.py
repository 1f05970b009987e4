"""The records that make up a checkpoint. Their field names are the saved format: see `format`."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from .frozen import Frozen
from .generators import States
from .track import Count, Track


class Signature(NamedTuple):
    """What a loader must have in common with a state to take it."""

    kind: Literal["map-style", "iterable"]
    length: Count | None
    order: Literal["none", "sequential", "shuffled", "sampled", "sampler", "batch_sampler"]
    order_length: Count | None  # over all ranks
    order_seed: int | None
    distributed: bool  # position alone says which samples a rank has had
    seed: int | None
    rank: Count
    world_size: Count
    shards: Count | None = None  # a ShardedStream's checksum of them
    buffer_size: Count = 0  # of a ShardedStream


class Deal(NamedTuple):
    """The part of an epoch's global order that the ranks share out: `holes`, then all from `start`."""

    start: Count = 0
    holes: tuple[Count, ...] = ()


class Place(NamedTuple):
    """How far a map-style pass has come through its order."""

    pulled: Count = 0
    owed: tuple[Count, ...] = ()  # positions below `pulled` that have not been delivered
    # An order that the loader computes:
    drawn: bytes | None = None  # the generator that it was drawn from
    check: Count | None = None  # a fingerprint of its first indices
    overrun: bool = False  # it has been pulled past its end
    deal: Deal = Deal()
    direct: bool = False  # `drawn` gave the shuffle itself, as under torchdata, and not a seed for it
    # An order that a user's sampler yields:
    track: Track | None = None
    pull_size: Count | None = None
    keys: Any = None  # the indices at the positions in `owed`


class Plan(NamedTuple):
    """What is fixed when a pass begins."""

    epoch: int = -1
    workers: Count = 0
    persistent: bool = False
    batch_size: Count | None = None
    base_seed: Count = 0
    pipe_seed: Count | None = None  # for DataPipes
    epochs: dict[str, int] = {}  # noqa: RUF012 - of the dataset and samplers that have `set_epoch`
    announce_epoch: bool = False  # persistent lanes must be told the dataset's
    template: Frozen | None = None  # the state of the dataset that workers copy


class Ledger(NamedTuple):
    """A pass as of its last delivered batch. It is replaced whole, so it is never seen half changed."""

    plan: Plan
    place: Place | None = None
    tracks: tuple[Track, ...] = ()
    turn: Count = 0  # the lane that delivers next
    batches: Count = 0
    samples: Count = 0
    failures: Count = 0  # samples skipped in a row
    finished: bool = False
    pending: tuple[Any, ...] = ()  # prefetched tasks; saved as `place.owed`


class Seeds(NamedTuple):
    """The loader's copy of torch's global generator."""

    copy: bytes
    seed: Count  # torch's `initial_seed()` when last looked at
    first_seed: Count
    renew: bool = False  # the next epoch was going to draw from the global generator, then equal to `copy`


class Checkpoint(NamedTuple):
    """The whole state of one rank's loader."""

    signature: Signature
    ledger: Ledger
    next_epoch: int
    skip: Count = 0
    epochs: dict[str, int] = {}  # noqa: RUF012 - as they stand for the next pass
    seeds: Seeds | None = None
    salt: Count = 0  # keeps ranks that took over one state from drawing the same augmentations
    generators: States = {}  # noqa: RUF012 - the program's

    @property
    def epoch(self) -> int:
        return self.next_epoch if self.ledger.finished else self.ledger.plan.epoch
