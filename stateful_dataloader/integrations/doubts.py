"""A warning for data that an integration is about to split between the ranks, and that may be split already."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import DataLoader

from ..engine.control.signature import doubtful_shares
from ..loader import StatefulDataLoader
from ..streams.ranked import RankedDataset


def warn_if_maybe_sharded(loader: StatefulDataLoader[Any]) -> None:
    """Warn if the loader's stream or sampler has no rank, but holds an object that reads only one rank's share.

    The caller is about to split the data between the ranks. If the data comes from that object, it is split twice and
    most is lost. But the object may be unrelated, such as a validation set, so this only warns.
    """
    for share, found, _ in doubtful_shares(loader._loader_settings()):
        is_another_loaders = any(isinstance(step.value, DataLoader) for step in found.ancestors())
        # A `RankedDataset`, such as `ShardedStream`, needs no warning here: it detects a second split when it is read.
        if not (is_another_loaders or isinstance(found.value, RankedDataset)):
            warnings.warn(
                f"This loader's data is being shared out, but it can reach a {type(found.value).__name__} at "
                f"{found.path} that has only the share of rank {share.rank} of {share.world_size}. If it reads from "
                "that, most of the data will be lost: give the outermost stream or sampler that rank and world_size "
                "as attributes. If it does not, give it rank = 0 and world_size = 1",
                stacklevel=2,
            )
            return
