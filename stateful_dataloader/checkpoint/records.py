"""The records that a loader keeps its state in. They are values, and a codec decides how they are saved."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from ..ranks import Rank
from .check_batches import CheckBatches
from .frozen import Frozen
from .generators import States, derive_seed, initial_seed_of
from .worker_state import WorkerState

DatasetKind = Literal["map-style", "iterable"]
OrderKind = Literal[
    "none", "sequential", "shuffled", "sampled", "sampler", "batch_sampler", "sharded", "sharded_batches"
]

Orders = tuple[tuple[int, ...], ...]  # fingerprints of shards, list by list

# A named tuple from all of its fields. It is twice as fast as the class, for records that are made for every batch.
new_record = tuple.__new__


class Signature(NamedTuple):
    """What a loader must have in common with a checkpoint to take it."""

    kind: DatasetKind = "iterable"
    length: int | None = None
    order: OrderKind = "none"
    order_length: int | None = None  # over all ranks
    order_seed: int | None = None
    distributed: bool = False  # position alone says which samples a rank has had
    seed: int | None = None
    rank: int = 0
    world_size: int = 1
    shards: int | None = None  # a ShardedStream's checksum of them
    buffer_size: int = 0  # of a ShardedStream
    shard_names: int = 0  # its checksum of them without their common root, or 0 if that is not known
    partitions: int = 0  # the copies of a partitioned stream, over all ranks
    unpadded: bool = False  # some ranks have one position fewer than others

    @property
    def ranks(self) -> Rank:
        return Rank(self.rank, self.world_size)

    def on(self, ranks: Rank) -> Signature:
        return self._replace(rank=ranks.rank, world_size=ranks.world_size)


class Remaining(NamedTuple):
    """The part of an epoch's global order that the ranks share out: `holes`, then all from `start`."""

    start: int = 0
    holes: tuple[int, ...] = ()


class PullAgain(NamedTuple):
    """How to have a sampler yield its undelivered indices once more, where a checkpoint cannot hold them."""

    worker: WorkerState  # from before the first of them
    pulled: int  # by then
    draws: tuple[States, ...]  # the generators at the start of each pull since
    fingerprint: int  # of the indices


class SamplerState(NamedTuple):
    """How far a map-style epoch is through its order. Every position below `pulled` is delivered or listed."""

    pulled: int = 0
    undelivered: tuple[int, ...] = ()

    # Of a seekable order:
    generator: bytes | None = None  # that it was drawn from
    fingerprint: int | None = None
    overrun: bool = False  # it has been pulled past its end
    remaining: Remaining = Remaining()
    shuffled_directly: bool = False  # `generator` gave the shuffle itself, and not a seed for it
    length: int = 0  # of the global order once it is built, if only that tells

    # Of an iterated one:
    worker: WorkerState | None = None  # that runs the sampler
    pull_size: int | None = None
    undelivered_indices: Any = None
    pull_again: PullAgain | None = None  # in place of those
    check_batches: CheckBatches | None = None  # of the worker's steps
    origin: Any = None  # never saved: the reader's note of how it came by the first of them


class EpochConfig(NamedTuple):
    """What is fixed when an epoch starts."""

    epoch: int = -1
    num_workers: int = 0  # logical ones, which may outnumber the processes after a resume
    persistent: bool = False
    batch_size: int | None = None
    base_seed: int = 0
    shared_seed: int | None = None  # the same on all ranks, for a dataset that asks for one
    object_epochs: dict[str, int] = {}  # noqa: RUF012 - of the dataset, the samplers and their parts
    announce_epoch: bool = False  # persistent workers must be told the dataset's
    announced_parts: tuple[str, ...] = ()  # and those of these parts of it
    main_dataset_state: Frozen | None = None  # of the dataset that new workers copy
    main_generators: States = {}  # noqa: RUF012 - its private ones, as they stood when the epoch began
    shard_count: int = 0  # of a ShardedStream when the epoch began, if it has more now
    variant: int = 0  # sets a further pass under the same number apart, under `seed=`
    # A `ShardedStream`'s `read` sees its real worker, and a failed batch's samples are lost. Only a migration sets it.
    reads_unguarded: bool = False

    @property
    def seed_number(self) -> int:
        """What stands for the epoch in all that `seed=` decides."""
        return derive_seed(self.epoch, self.variant) if self.variant else self.epoch

    @property
    def workers_carry_over(self) -> bool:
        """The workers outlive the epoch, so what they end with matters."""
        return self.persistent or not self.num_workers


class EpochState(NamedTuple):
    """An epoch as of its last delivered batch. It is replaced whole, so it is never seen half changed."""

    config: EpochConfig
    sampler: SamplerState | None = None
    workers: tuple[WorkerState, ...] = ()
    turn: int = 0  # the worker that delivers next
    batches: int = 0
    samples: int = 0
    failures: int = 0  # samples skipped in a row
    finished: bool = False
    prefetched: tuple[Any, ...] = ()  # tasks; a checkpoint has them in `sampler.undelivered` instead
    check_batches: tuple[CheckBatches, ...] = ()  # by worker: batches that a resume makes again, to check itself

    @property
    def is_before_first_epoch(self) -> bool:
        # A user may number an epoch -1, but then it has a base seed.
        return self.finished and self.config.epoch < 0 and not self.config.base_seed

    @property
    def steps_to_replay(self) -> int:
        return sum(worker.steps_to_replay for worker in self.workers)


class SeedingNotes(NamedTuple):
    """What goes with the data's own three generators. The names in it are "python", "numpy" and "torch"."""

    # torch's `initial_seed()` at several moments. A resumed script that repeats one is only starting up.
    built_seed: int | None = None  # as the run's loader was built
    first_seed: int | None = None  # as its first epoch began
    epoch_seed: int | None = None  # as its last epoch began
    seed: int = 0  # at the last takeover

    # Checksums of the program's generators. One that stands there again has been seeded with the same number.
    checksums_at_first_epoch: dict[str, int] = {}  # noqa: RUF012 - as the first epoch began
    checksums_at_epoch: dict[str, int] = {}  # noqa: RUF012 - as the last epoch began
    checksums_at_last_batch: dict[str, int] = {}  # noqa: RUF012 - at the last batch before that

    # Where the run seeds, which decides whether seeding after a load counts:
    seeded_before_epoch: tuple[str, ...] | None = None  # those seeded before the last epoch; None for the first
    seeded_steps: dict[str, int] = {}  # noqa: RUF012 - of those seeded in mid-epoch, before how many of the last 2 steps

    not_taken_over: tuple[
        str, ...
    ] = ()  # yet to be taken over. Unless one is in `just_seeded`, the data's state is the program's.
    just_seeded: States = {}  # noqa: RUF012 - the program's, where it had seeded since the loader last ran

    drawn: tuple[str, ...] = ()  # The data has drawn from them, so the program's side has moved elsewhere.
    shared: tuple[str, ...] = ()  # The data has drawn from the program's side, in another thread.
    order_generator: bytes | None = None  # a generator for torch's own draws, where those cannot come from the data's

    @property
    def last_seed(self) -> int:
        """The last number that the run gave `torch.manual_seed`."""
        return initial_seed_of(self.just_seeded["torch"]) if "torch" in self.just_seeded else self.seed


class RngState(NamedTuple):
    """All the randomness of the main process that a resume needs."""

    generators: States = {}  # noqa: RUF012 - the data's own three, the given ones and the private ones
    data: SeedingNotes | None = None  # None under `seed=`
    salt: int = 0  # keeps ranks that took over one state from drawing the same augmentations
    seeds_private: bool = True  # `seed=` seeds the generators that a dataset holds. Only a migration clears it.
    named_epoch: int = 0  # by the last `set_epoch`, if that moved any generator
    before_naming: States = {}  # noqa: RUF012 - those, as they stood before it


class EarlyExit(NamedTuple):
    """How an unfinished epoch was left."""

    is_over: bool = False  # A later epoch had been named too, so nothing goes on with this one.
    is_among_ranks: bool = False  # Others may have batches left where this rank has none, and it must stay with them.
    dataset: WorkerState | None = None  # as the next epoch would find it, if it has a state and no workers
    sampler: WorkerState | None = None  # likewise


class Identity(NamedTuple):
    """Checksums of the lists that say which sample an index is, by their paths."""

    first: dict[str, int] = {}  # noqa: RUF012 - as the run's loader was built
    changed: dict[str, int] = {}  # noqa: RUF012 - those that were others at the save


class Checkpoint(NamedTuple):
    """The whole state of one rank's loader."""

    signature: Signature
    state: EpochState
    next_epoch: int
    skip: int = 0
    object_epochs: dict[str, int] = {}  # noqa: RUF012 - as they stand for the next epoch
    rng: RngState = RngState()
    early_exit: EarlyExit | None = None  # if the epoch is unfinished, and its iterator had been dropped
    identity: Identity = Identity()
    shard_orders: Orders = ()  # of a library's stream that has shuffled its shards as it was built

    @property
    def epoch(self) -> int:
        return self.next_epoch if self.state.finished else self.state.config.epoch

    def on(self, ranks: Rank) -> Checkpoint:
        return self._replace(signature=self.signature.on(ranks))

    def without_check_batches(self) -> Checkpoint:
        """For a loader that cannot be expected to give the delivered batches again."""
        sampler = self.state.sampler and self.state.sampler._replace(check_batches=None)
        return self._replace(state=self.state._replace(sampler=sampler, check_batches=()))


class Saved(NamedTuple):
    """One rank's checkpoint, or every rank's. Ranks that differ only in number are merged into one entry."""

    checkpoints: tuple[Checkpoint, ...]
    merged: bool = False
    was_migrated: bool = False  # as it was read


def new_workers(num_workers: int) -> tuple[WorkerState, ...]:
    """With no workers, one logical worker runs in the main process."""
    return (WorkerState(),) * max(1, num_workers)


# What the checks on a checkpoint know of the loader that is to take it.


class Destination(NamedTuple):
    """Facts that were read off a loader, so that checking cannot change it."""

    signature: Signature
    outer_rank: Rank  # what its rank would be taken for without looking inside wrappers
    dataset: Any
    batch_size: int | None
    num_workers: int
    persistent_workers: bool
    resume: str
    generators: tuple[str, ...]  # the names of those that the loader and its samplers were given
    global_generator: str | None  # that of torch's global one, which is not among them
    seeds: tuple[int | None, int]  # torch's `initial_seed()` as the loader was built, and now
    globals_at: tuple[States, ...]  # the program's generators at those two moments
    parts: Frozen | None  # of a map-style dataset that has no state of its own

    @property
    def is_stream(self) -> bool:
        return self.signature.kind == "iterable"
