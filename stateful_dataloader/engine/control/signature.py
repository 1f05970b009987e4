"""Describes a loader's data, order and rank, so that a state can be compared with the loader that is to load it."""

from __future__ import annotations

import torch

from ...checkpoint.records import Destination, OrderKind, Signature
from ...introspection.probing import length_of
from ...protocols import sharding_of, shares_order
from ...ranks import ONLY_RANK, FoundShare, Rank, RankReader, find_rank, find_shares, process_rank, shown_rank
from ..order import batching_of
from ..rng.main import MainRng
from ..settings import Settings
from .user_objects import UserObjects


def data_rank(settings: Settings) -> Rank | None:
    """Return the rank whose share of the data the loader reads, to record in its states, or None if it is unknown.

    It comes from the `rank` and `world_size` attributes of the stream or sampler, or else of an object inside it.
    """
    shown = _shown_rank(settings)
    if shown and (shown.world_size > 1 or settings.partitions):
        return shown
    return find_rank(*_where_to_look(settings)) or shown


def doubtful_shares(settings: Settings) -> list[FoundShare]:
    """If the stream or sampler has no `rank` attribute, return the objects inside it that read one rank's share.

    If its data comes from such an object, a framework that splits the loader among ranks would split the data a second
    time, and most of it would never be read.
    """
    return [] if _shown_rank(settings) else list(find_shares(*_where_to_look(settings)))


def _where_to_look(settings: Settings) -> tuple[object, list[RankReader], list[object]]:
    """Return the arguments of `find_rank`: where to search, adapters' `rank_of` functions, and objects to skip."""
    readers: list[RankReader] = [adapter.rank_of for adapter in settings.adapters]
    if settings.is_stream:
        return settings.dataset, readers, []
    return settings.index_sampler, readers, [settings.dataset]


def outer_rank(settings: Settings) -> Rank:
    """Return the rank that goes into seeds: the `rank` attribute of the stream or sampler, or else the process's.

    Unlike `data_rank`, it does not look inside the stream or sampler for an object with a rank, so that seeds never
    depend on what such a search happens to find.
    """
    return ONLY_RANK if settings.partitions else _shown_rank(settings) or process_rank()


def _shown_rank(settings: Settings) -> Rank | None:
    """Return the rank in the `rank` and `world_size` attributes of the stream, or of the loader's samplers."""
    if settings.partitions:
        return settings.partitions.rank
    owners = [settings.dataset] if settings.is_stream else settings.samplers.values()
    return next(filter(None, map(shown_rank, [*filter(shares_order, owners), *owners])), None)


def has_equal_shares(settings: Settings, objects: UserObjects) -> bool:
    """Whether several processes each read a share of a map-style dataset, and expect equally many batches."""
    if process_rank().world_size == 1 or signature_of(settings).unpadded:
        return False
    return (data_rank(settings) or ONLY_RANK).world_size > 1 or objects.sampler.adapters.shares_one_order()


def signature_of(settings: Settings) -> Signature:
    signature = _of_stream(settings) if settings.is_stream else _of_map_style(settings)
    return signature._replace(seed=settings.seed).on(data_rank(settings) or process_rank())


def destination_of(settings: Settings, rng: MainRng, objects: UserObjects) -> Destination:
    """Return all that `checkpoint.validation` needs to know of this loader."""
    return Destination(
        signature=signature_of(settings),
        outer_rank=_shown_rank(settings) or process_rank(),
        dataset=settings.dataset,
        batch_size=settings.batch_size,
        num_workers=settings.num_workers,
        persistent_workers=settings.persistent_workers,
        resume=settings.resume,
        generators=tuple(rng.given.objects),
        global_generator=rng.given.global_name,
        seeds=(None if rng.data is None else rng.data.program.built_seed, torch.initial_seed()),
        globals_at=() if rng.data is None else (rng.data.program.at_build, rng.data.program.generators.read()),
        parts=objects.parts_alone(settings),
        shares_one_order=settings.in_order and objects.sampler.adapters.shares_one_order(),
    )


def _of_stream(settings: Settings) -> Signature:
    sharding = sharding_of(settings.dataset)
    partitions = settings.partitions.copies if settings.partitions else 0
    if sharding is None:
        return Signature("iterable", length_of(settings.dataset), partitions=partitions)
    return Signature(
        "iterable",
        order="shuffled" if sharding.shuffle else "sequential",
        order_length=sharding.shards,
        order_seed=sharding.seed,
        distributed=not partitions,
        shards=sharding.checksum,
        buffer_size=sharding.buffer_size,
        shard_names=sharding.names,
        partitions=partitions,
    )


def _of_map_style(settings: Settings) -> Signature:
    length = length_of(settings.dataset)
    batching = batching_of(settings)
    order = batching.seekable
    if order is None:
        return Signature("map-style", length, "batch_sampler" if batching.yields_batches else "sampler")
    if order.kind == "sharded":
        kind: OrderKind = "sharded_batches" if batching.yields_batches else "sharded"
        return Signature("map-style", length, kind, None, order.seed, distributed=True, unpadded=not order.is_padded)
    return Signature("map-style", length, order.kind, order.length, order.seed, order.distributed)
