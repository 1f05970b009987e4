"""Describes a loader, for comparing it with the one that wrote a state."""

from __future__ import annotations

from typing import Any

from ..probing import attribute, length_of
from ..state.records import Signature
from ..streams.sharded import sharding_of
from .epochs import samplers_of
from .lanes.datapipes import distributed_rank
from .order import layout_of
from .settings import Settings


def own_rank(settings: Settings) -> tuple[int, int] | None:
    """The data-parallel rank and size that a sampler or stream shows, if it does."""
    for owner in [settings.dataset] if settings.is_stream else samplers_of(settings).values():
        rank, size = attribute(owner, "rank"), attribute(owner, "num_replicas")
        size = attribute(owner, "world_size") if size is None else size
        if isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size:
            return rank, size
    return None


def rank_of(settings: Settings) -> tuple[int, int]:
    return own_rank(settings) or distributed_rank()


def signature_of(settings: Settings) -> Signature:
    length, ranks = length_of(settings.dataset), rank_of(settings)
    if sharding := sharding_of(settings.dataset):
        order: Any = "shuffled" if sharding.shuffle else "sequential"
        signature = Signature("iterable", None, order, sharding.shards, sharding.seed, True, settings.seed, *ranks)
        return signature._replace(shards=sharding.checksum, buffer_size=sharding.buffer_size)
    if settings.is_stream:
        return Signature("iterable", length, "none", None, None, False, settings.seed, *ranks)
    layout = layout_of(settings)
    table = layout.table
    if table is None:
        order = "batch_sampler" if layout.yields_batches else "sampler"
        return Signature("map-style", length, order, None, None, False, settings.seed, *ranks)
    return Signature(
        "map-style", length, table.kind, table.length, table.seed, table.distributed, settings.seed, *ranks
    )
