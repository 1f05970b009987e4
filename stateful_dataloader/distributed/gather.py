"""Collects every rank's state, for `torch.save` or for `torch.distributed.checkpoint`."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..checkpoint.codec import decode, encode
from ..checkpoint.records import Checkpoint, Saved
from ..engine.control.signature import data_rank
from ..errors import StateError
from ..loader import StatefulDataLoader
from ..ranks import Rank, process_rank
from .groups import data_parallel_rank, process_group
from .merge import merge_checkpoints
from .own_group import OwnGroup

if TYPE_CHECKING:
    from .groups import Group

_KEY = "merged"


def gather_state(loader: StatefulDataLoader[Any], group: Group = None) -> dict[str, Any]:
    """The merged state of all ranks. It is a collective: every process of `group` calls it, and gets the result.

    Args:
        loader: This rank's.
        group: A process group or a one-dimensional mesh. By default all processes, where peers with one data-parallel
            rank count once. If the data does not show its rank, load a subgroup's state through `DistributedState`.

    Raises:
        StateError: On every process, so that none is left waiting, if a state cannot be taken or merged.
    """
    rank, size = data_parallel_rank(group)
    by_process = not _knows_its_rank(loader)
    if size == 1:
        return _merge([loader.state_dict()], by_process)
    members = OwnGroup(process_group(group))
    outcome: dict[str, Any] | StateError | None = None
    failure = None
    try:
        own: Any = loader.state_dict()
    except Exception as error:
        own = StateError(f"rank {rank} of the group could not take its state: {error}")
        failure = error
    # One process merges, so the traffic grows with the number of ranks only as the merged state does.
    if states := members.gather(own):
        try:
            outcome = _merge(states, by_process)
        except Exception as error:
            outcome = StateError(str(error))
            failure = failure or error
    merged = members.broadcast(outcome)
    if isinstance(merged, StateError):
        raise merged from failure
    return dict(merged)


class DistributedState:
    """A loader as `torch.distributed.checkpoint` needs it: `dcp.save({"data": DistributedState(loader)}, ...)`.

    A bare loader works there too, but each process then gets only its own state back. This holds the merged state, and
    so loads on any world size that the data allows.

    Args:
        loader: This rank's.
        group: As for `gather_state`.
    """

    def __init__(self, loader: StatefulDataLoader[Any], group: Group = None) -> None:
        _check_loader(loader)
        self._loader = loader
        self._group = process_group(group)

    def state_dict(self) -> dict[str, Any]:
        """The merged state. It is a collective, as `gather_state` is."""
        return {_KEY: (gather_state(self._loader, self._group),)}  # The package takes a tuple as one value.

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load this rank's part into the loader."""
        wrapped = state_dict.get(_KEY) if isinstance(state_dict, Mapping) else None
        if not isinstance(wrapped, tuple | list) or len(wrapped) != 1:
            raise StateError(
                f"not a DistributedState's state: expected a dict with the key {_KEY!r}, found "
                f"{reprlib.repr(state_dict)}. A loader's own state goes to loader.load_state_dict"
            )
        state = wrapped[0]
        here = data_parallel_rank(self._group)
        if here != process_rank() and not _knows_its_rank(self._loader):
            saved = decode(state)
            if len(saved.checkpoints) != here.world_size:
                raise StateError(
                    f"the state is from a world size of {len(saved.checkpoints)}, and this group's is "
                    f"{here.world_size}. Data without a distributed sampler or a ShardedStream needs the same"
                )
            state = encode(Saved((saved.checkpoints[here.rank].on(process_rank()),)))
        self._loader.load_state_dict(state)


def _check_loader(loader: object) -> None:
    if not isinstance(loader, StatefulDataLoader):
        raise TypeError(f"expected a stateful_dataloader.StatefulDataLoader, got {type(loader)}")


def _knows_its_rank(loader: StatefulDataLoader[Any]) -> bool:
    """If not, its states bear the number of its process, and only the group can say which data it reads."""
    _check_loader(loader)
    return data_rank(loader._loader_settings()) is not None


def _merge(states: Sequence[Any], by_process: bool) -> dict[str, Any]:
    for state in states:
        if isinstance(state, StateError):
            raise state
    checkpoints = [decode(state).checkpoints[0] for state in states]
    if by_process:
        checkpoints = [checkpoint.on(Rank(rank, len(states))) for rank, checkpoint in enumerate(checkpoints)]
    return merge_checkpoints(_without_peers(checkpoints))


def _without_peers(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Tensor- and pipeline-parallel peers have one data-parallel rank, and the first speaks for all."""
    kept: dict[Rank, Checkpoint] = {}
    for checkpoint in checkpoints:
        signature = checkpoint.signature
        peer = kept.setdefault(signature.ranks, checkpoint)
        is_at_same_place = peer.epoch == checkpoint.epoch and peer.state.batches == checkpoint.state.batches
        if peer.signature != signature or not is_at_same_place:
            raise StateError(
                f"two processes have the data-parallel rank {signature.rank} but not the same data or place: one is "
                f"at batch {peer.state.batches} of epoch {peer.epoch}, the other at batch "
                f"{checkpoint.state.batches} of epoch {checkpoint.epoch}. Pass a group of processes that read the data"
            )
    return list(kept.values())
