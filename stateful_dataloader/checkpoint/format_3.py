"""The codec of format version 3, as what it adds to version 2. Its saved names never change.

On the left of each line is the saved name, and on the right the attribute that it is read into.
"""

from __future__ import annotations

from . import format_1, format_2
from .records import EpochConfig, SamplerState, Signature
from .schema import COUNT, FLAG, ByName, Choice, IfAny, Items, OrNone, Row
from .worker_state import Tally, WorkerState

_ORDERS = ("none", "sequential", "shuffled", "sampled", "sampler", "batch_sampler", "sharded", "sharded_batches")

_SIGNATURE = format_1.SIGNATURE.extended(
    Signature,
    order=("order", Choice(*_ORDERS)),
    shard_names=("shard_names", IfAny(COUNT)),
    partitions=("partitions", IfAny(COUNT)),
    unpadded=("unpadded", IfAny(FLAG)),
)

WORKER_STATE = format_2.WORKER_STATE.extended(
    WorkerState,
    tallies=("tallies", IfAny(ByName(Row(Tally, COUNT)))),
)

_SAMPLER_STATE = format_2.SAMPLER_STATE.extended(
    SamplerState,
    length=("length", IfAny(COUNT)),
)

EPOCH_CONFIG = format_2.EPOCH_CONFIG.extended(
    EpochConfig,
    shard_count=("shard_count", IfAny(COUNT)),
)

EPOCH_STATE = format_2.EPOCH_STATE.extended(
    format_2.epoch_state_of,
    plan=("config", EPOCH_CONFIG),
    place=("sampler", OrNone(_SAMPLER_STATE)),
    tracks=("workers", Items(WORKER_STATE)),
)

CHECKPOINT = format_2.CHECKPOINT.extended(
    format_1.checkpoint_of,
    signature=("signature", _SIGNATURE),
    ledger=("state", EPOCH_STATE),
)
