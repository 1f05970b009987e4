"""The sampler's side of converting a state of torchdata's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...checkpoint.generators import States, TorchGenerator
from ...checkpoint.records import Remaining, SamplerState
from ...checkpoint.worker_state import WorkerState
from ...engine.messages import Task
from ...engine.order import Batching, SeekableReader, batching_of
from ...engine.rng.main import MainRng
from ...engine.settings import Settings
from ...errors import StateError
from ...protocols import counts_indices, has_epoch, is_stateful
from ...sampler import RandomSampler
from . import states
from .read import Parts, TorchdataState
from .states import refusal


class ConvertedSampler(NamedTuple):
    """A state, the batches and samples that lie before it, and the batches to skip from it."""

    state: SamplerState | None
    batches: int = 0
    samples: int = 0
    skip: int = 0


def convert_sampler(old: TorchdataState, settings: Settings, doubt: Callable[[str], None]) -> ConvertedSampler:
    """`doubt` is told why the rest of the epoch will not be the saved run's."""
    batching = batching_of(settings)
    if batching.seekable is not None and batching.seekable.kind == "sharded":
        raise refusal("it has no place in the global order of a ShardedSampler", "Finish its epoch under torchdata")
    parts = _state_for(batching, old, settings.batch_size is not None)
    samples = _samples_before(old, batching)
    if old.finished and batching.seekable is not None and not old.since_snapshot:
        return ConvertedSampler(None)
    inner = old.batch_sampler
    if inner and inner.samples and inner.sampler and old.since_snapshot and not old.pulled:
        raise refusal(
            "0.10 saved the sampler as it was in the epoch before, as it does until an epoch's first snapshot",
            "Load another checkpoint",
        )
    if batching.seekable is not None:
        state = _seekable_state(old, batching, parts, samples, doubt)
        return ConvertedSampler(state, old.pulled, state.pulled, old.since_snapshot)
    if not parts:
        if settings.resume == "state" and not old.finished and old.pulled + old.since_snapshot:
            raise refusal('it has no state for the sampler, and resume="state" forbids replay', 'Pass resume="auto"')
        return ConvertedSampler(SamplerState(), skip=_batches_before(old, batching, samples) + old.since_snapshot)
    if "object" in parts and not is_stateful(batching.sampler):
        raise _cannot_load(batching.sampler)
    state = SamplerState(samples, worker=_worker_state(old, batching, parts, samples))
    return ConvertedSampler(state, old.pulled, samples, old.since_snapshot)


def tasks_since_snapshot(
    old: TorchdataState, settings: Settings, rng: MainRng, state: SamplerState | None
) -> tuple[list[Task], SamplerState | None]:
    """The batches that were delivered after the snapshot, and the state after them."""
    if not old.since_snapshot:
        return [], state
    batching = batching_of(settings)
    if state is None or not _gives_saved_order(batching, state):
        raise refusal(
            f"the dataset's state is {old.since_snapshot} batches older than the checkpoint, and this sampler cannot "
            "say which samples those held",
            "Load a checkpoint from a step that is a multiple of snapshot_every_n_steps",
        )
    reader = SeekableReader(batching, state._replace(overrun=True), rng, None, None)
    tasks: list[Task] = []
    while len(tasks) < old.since_snapshot and (task := reader.pull(0)):
        tasks.append(task)
    return tasks, reader.state


def generators_after(old: TorchdataState, settings: Settings, rng: MainRng) -> States:
    """The generators that the user gave, with the saved shuffle drawn, so that the next epoch has another."""
    given = rng.given.objects | ({rng.given.global_name: torch.default_generator} if rng.given.global_name else {})
    generators = rng.given.read()
    sampler: Any = settings.samplers.get("sampler")
    shuffle = _shuffle_in(old.batch_sampler.sampler if old.batch_sampler else old.sampler)
    if not shuffle or not hasattr(sampler, "replacement"):
        return generators
    for name, generator in given.items():
        if generator is getattr(sampler, "generator", None):
            twin = RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, torch.Generator())
            iter(twin).load_state_dict(shuffle)
            generators[name] = TorchGenerator(twin.generator).read()
    return generators


def _cannot_load(sampler: object) -> StateError:
    return refusal(f"it has a state for the sampler, and {type(sampler).__name__} has no load_state_dict()")


def _state_for(batching: Batching, old: TorchdataState, has_batch_size: bool) -> Parts:
    """The state of the sampler that this loader reads, which may be the one inside torchdata's `BatchSampler`."""
    if old.batch_sampler is None:
        if has_batch_size:
            raise refusal("it was written with batch_size=None or a batch_sampler, and this loader has neither")
        return old.sampler
    if batching.lazy and not batching.yields_batches:
        return old.batch_sampler.sampler
    if not isinstance(batching.sampler, torch.utils.data.BatchSampler):
        raise refusal("its indices were batched by a BatchSampler, and this loader's are not")
    [state] = old.sampler.values()
    return {"object" if is_stateful(batching.sampler) else "iterator": state}


def _samples_before(old: TorchdataState, batching: Batching) -> int:
    # Before an epoch's first batch, and straight after a load, 0.10's own count is out of date.
    if old.batch_sampler and old.batch_sampler.samples and old.pulled:
        return old.batch_sampler.samples
    return old.pulled * batching.size


def _batches_before(old: TorchdataState, batching: Batching, samples: int) -> int:
    batches, rest = divmod(samples, batching.size)
    if rest and batches + 1 != old.pulled and not old.finished:
        raise refusal(f"it had delivered {samples} samples, which batches of {batching.size} cannot skip")
    return batches + bool(rest)


def _shuffle_in(parts: Parts) -> Mapping[str, Any] | None:
    """The state of the iterator of torchdata's `RandomSampler`."""
    state = parts.get("iterator")
    if not isinstance(state, Mapping) or state.keys() != {"generator", "yielded"}:
        return None
    try:
        torch.Generator().set_state(state["generator"])
    except (RuntimeError, TypeError) as error:
        raise StateError(f"the field 'generator' of torchdata's state is impossible: {error}") from error
    return state


def _gives_saved_order(batching: Batching, state: SamplerState) -> bool:
    if batching.seekable is None or has_epoch(batching.sampler):
        return False
    return state.generator is not None or not batching.seekable.draws


def _seekable_state(
    old: TorchdataState, batching: Batching, parts: Parts, samples: int, doubt: Callable[[str], None]
) -> SamplerState:
    order = batching.seekable
    sampler = batching.sampler
    assert order is not None
    size = order.slice_of(Remaining()).size
    if old.batch_sampler and samples > size:
        raise refusal(f"it had delivered {samples} samples, and an epoch has {size} now")
    state = SamplerState(min(samples, size))
    if shuffle := _shuffle_in(parts):
        _check_can_shuffle(sampler, order.length)
        return state._replace(generator=shuffle["generator"].numpy().tobytes(), shuffled_directly=True, overrun=True)
    if parts and not (counts_indices(sampler) and parts.keys() == {"object"}):
        raise _cannot_load(sampler)
    if old.finished:
        return state
    if order.draws and old.pulled + old.since_snapshot:
        doubt(f"it does not hold the order that {type(sampler).__name__} drew, or was not shuffled at all")
    elif not parts and counts_indices(sampler) and not order.distributed:
        doubt(f"it was not written with a {type(sampler).__name__}")
    return state


def _check_can_shuffle(sampler: object, length: int) -> None:
    if not isinstance(sampler, torch.utils.data.RandomSampler):
        raise refusal(
            f"it was shuffled by a RandomSampler, and this loader has a {type(sampler).__name__}",
            "Finish this epoch with shuffle=True and without seed=",
        )
    if sampler.replacement or length != len(sampler.data_source):
        raise refusal(
            "torch's RandomSampler cannot take the state of torchdata's", "Import it from stateful_dataloader.sampler"
        )


def _worker_state(old: TorchdataState, batching: Batching, parts: Parts, samples: int) -> WorkerState:
    # A sampler may rewind itself when exhausted, so only a short batch shows that it was.
    whole_batches, rest = divmod(samples, batching.size)
    ran_out = batching.lazy and rest > 0 and whole_batches + 1 == old.pulled
    if old.finished and old.num_workers and not ran_out:
        return states.played_to_end(parts, old.pulled, old.since_snapshot)
    if old.finished or ran_out:
        return states.at_end(parts)
    return states.in_mid_epoch(parts, old.pulled)
