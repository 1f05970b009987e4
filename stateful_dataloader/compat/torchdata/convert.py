"""Turns a state that torchdata saved into one of our checkpoints, or raises with the reason why it cannot.

torchdata saves less than we do: no epoch, no generators and nothing that identifies the data. Those are taken from the
loader that is loading the state. Converting changes nothing, in the state or in the loader.

A torchdata state is a snapshot, and a count of the batches delivered since. For example, with
`snapshot_every_n_steps=4`, a state from after batch 6 has the snapshot from after batch 4, and a count of 2. For a
stream, that becomes a checkpoint at batch 4 with `skip=2`, so the resume reads those two batches and drops them.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...checkpoint.frozen import freeze
from ...checkpoint.generators import States, TorchGenerator
from ...checkpoint.records import (
    Checkpoint,
    EpochConfig,
    EpochState,
    Remaining,
    RngState,
    SamplerState,
    Saved,
    new_workers,
)
from ...checkpoint.worker_state import WorkerState
from ...engine.adapter import AllAdapters
from ...engine.control.signature import signature_of
from ...engine.messages import Task
from ...engine.order import Batching, SeekableReader, batching_of
from ...engine.rng.main import MainRng
from ...engine.settings import Settings
from ...errors import ResumeWarning, StateError
from ...protocols import counts_indices, has_epoch, is_stateful
from ...sampler import RandomSampler
from .read import Parts, TorchdataState, WorkerSnapshot, read_torchdata_state

_KINDS = {True: "iterable", False: "map-style"}  # a dataset's kind in messages, keyed by `is_stream`
_SAME_LOADER = "Build the loader as it was, or start without the state"


def convert_torchdata(
    state: Mapping[str, Any], settings: Settings, epoch: int, rng: MainRng, adapters: AllAdapters
) -> Saved:
    """Return our checkpoint for torchdata's `state`.

    `epoch` is the number to give the epoch that delivers the next batch, and `adapters` are those of the dataset.
    """
    old = read_torchdata_state(state)
    if old.is_stream != settings.is_stream:
        raise _refusal(f"its dataset was {_KINDS[old.is_stream]}, and this one is {_KINDS[settings.is_stream]}")
    if old.num_workers and not settings.in_order and not old.finished:
        _report_inexact(settings, "with in_order=False it did not save which batches had been delivered")
    config = EpochConfig(
        epoch=epoch - old.finished,
        num_workers=old.num_workers,
        persistent=settings.persistent_workers and old.num_workers > 0,
        batch_size=settings.batch_size if settings.is_stream else batching_of(settings).size,
        base_seed=old.base_seed,
        shared_seed=old.shared_seed,
    )
    if settings.is_stream:
        converted, skip = _convert_stream(old, settings, config, adapters)
    else:
        converted, skip = _convert_map_style(old, settings, config, rng)
    checkpoint = Checkpoint(
        signature_of(settings),
        converted._replace(finished=old.finished),
        next_epoch=converted.config.epoch + 1,
        skip=0 if old.finished else skip,
        object_epochs=converted.config.object_epochs,
        rng=RngState(_generators_after_shuffle(old, settings, rng)),
    )
    return Saved((checkpoint,))


def _refusal(why: str, remedy: str = _SAME_LOADER) -> StateError:
    return StateError(f"this loader cannot finish the epoch in torchdata's state: {why}. {remedy}")


def _report_inexact(settings: Settings, why: str) -> None:
    """Raise because the rest of the epoch would differ from the saved run's. Under "best_effort", only warn."""
    if settings.resume != "best_effort":
        raise _refusal(why, 'Pass resume="best_effort" to go on regardless, or start without the state')
    warnings.warn(f"This resume is not exact: the state is torchdata's, and {why}.", ResumeWarning, stacklevel=2)


# Streams:


def _convert_stream(
    old: TorchdataState, settings: Settings, config: EpochConfig, adapters: AllAdapters
) -> tuple[EpochState, int]:
    """Return the epoch's state for an iterable dataset, and how many batches to skip from that state."""
    count = len(old.workers)
    starts_afresh = adapters.starts_afresh()
    if old.finished and (starts_afresh or not config.workers_carry_over):
        return EpochState(config), 0
    if starts_afresh and old.batches:
        config = _with_epoch_of(old.workers[0], config)
    has_state = any(worker.parts for worker in old.workers)
    if not has_state or settings.resume == "replay" or adapters.why_replayed():
        if not old.finished:
            _check_replay(old, settings)
        return EpochState(config, None, new_workers(count)), old.batches + old.since_snapshot
    workers = []
    for number, worker in enumerate(old.workers):
        if worker.ended:
            workers.append(_worker_at_end(worker.parts))
        elif old.finished:
            workers.append(_worker_replayed_to_end(worker.parts, 0, old.since_snapshot))
        elif starts_afresh and number >= old.batches:
            # This worker had delivered no batch in this epoch, so torchdata saved its state from an earlier one.
            workers.append(WorkerState())
        else:
            state = _worker_in_mid_epoch(worker.parts, old.steps_of_each_worker)
            workers.append(state._replace(epoch=config.object_epochs.get("dataset")))
    turns = [(old.turn + step) % count for step in range(count)]
    turn = next((number for number in turns if not workers[number].ended), 0)
    samples = old.batches * (settings.batch_size or 1)
    return EpochState(config, None, tuple(workers), turn, old.batches, samples), old.since_snapshot


def _with_epoch_of(worker: WorkerSnapshot, config: EpochConfig) -> EpochConfig:
    """Return `config` with the "epoch" from the dataset's saved state, if it has one, as a Hugging Face stream does."""
    state = worker.parts.get("object")
    epoch = state.get("epoch") if isinstance(state, Mapping) else None
    if type(epoch) is not int:
        return config
    return config._replace(epoch=epoch, object_epochs={"dataset": epoch}, announce_epoch=True)


def _check_replay(old: TorchdataState, settings: Settings) -> None:
    """Raise if reading the stream again up to the saved batch is forbidden, or would stop at another sample."""
    delivered = old.batches + old.since_snapshot
    if settings.resume == "state" and delivered:
        raise StateError(
            f'resume="state" forbids replay, but torchdata\'s state has none that can be used for the dataset, so '
            f'{delivered} batches would be replayed. Pass resume="auto"'
        )
    if old.batch_sampler and old.pulled:
        saved = old.batch_sampler.samples // old.pulled
        if saved and saved != settings.batch_size:
            raise _refusal(f"it counts batches of {saved}, and the batch size is {settings.batch_size} now")


# Map-style datasets:


def _convert_map_style(
    old: TorchdataState, settings: Settings, config: EpochConfig, rng: MainRng
) -> tuple[EpochState, int]:
    """Return the epoch's state for a map-style dataset, and how many batches to skip from that state."""
    count = len(old.workers)
    has_state = any(worker.parts for worker in old.workers)
    sampler = _convert_sampler(old, settings)
    if old.finished and not (has_state and config.workers_carry_over):
        return EpochState(config, sampler.state), 0
    if not has_state:
        turn = sampler.batches % count
        state = EpochState(config, sampler.state, new_workers(count), turn, sampler.batches, sampler.samples)
        return state, sampler.skip
    # Loading a sample can change the dataset's state. So the batches delivered after torchdata's last snapshot cannot
    # be skipped: each worker has to load again the ones that it made.
    tasks, after_tasks = _tasks_since_snapshot(old, settings, rng, sampler.state)
    workers = []
    for number, worker in enumerate(old.workers):
        own_tasks = tasks[(number - old.turn) % count :: count]
        workers.append(_map_style_worker(old, worker, [[task.indices, None] for task in own_tasks]))
    batches = sampler.batches + len(tasks)
    samples = sampler.samples + sum(len(task.positions) for task in tasks)
    if old.finished and tasks:
        after_tasks = None
    state = EpochState(config, after_tasks, tuple(workers), batches % count, batches, samples)
    return state, sampler.skip - len(tasks)


def _tasks_since_snapshot(
    old: TorchdataState, settings: Settings, rng: MainRng, state: SamplerState | None
) -> tuple[list[Task], SamplerState | None]:
    """Return the indices of the batches that were delivered after the snapshot, and the sampler's state after them."""
    if not old.since_snapshot:
        return [], state
    batching = batching_of(settings)
    if state is None or not _gives_saved_order(batching, state):
        raise _refusal(
            f"the dataset's state is {old.since_snapshot} batches older than the checkpoint, and this sampler cannot "
            "say which samples those held",
            "Load a checkpoint from a step that is a multiple of snapshot_every_n_steps",
        )
    # When it is exhausted, torch's `RandomSampler` draws from its generator once more. `overrun=True` says that this
    # draw was made already, so that reading to the end here does not advance the user's generator.
    reader = SeekableReader(batching, state._replace(overrun=True), rng, None, None)
    tasks: list[Task] = []
    while len(tasks) < old.since_snapshot and (task := reader.pull(0)):
        tasks.append(task)
    return tasks, reader.state


def _gives_saved_order(batching: Batching, state: SamplerState) -> bool:
    """Whether the saved run's order of indices follows from `state` alone, without the epoch or a new random draw."""
    if batching.seekable is None or has_epoch(batching.sampler):
        return False
    return state.generator is not None or not batching.seekable.draws


def _map_style_worker(old: TorchdataState, worker: WorkerSnapshot, tasks: list[Any]) -> WorkerState:
    """Return the state of a worker that restores its dataset's snapshot, and reloads the batches listed in `tasks`."""
    state = _worker_in_mid_epoch(worker.parts, old.steps_of_each_worker, len(tasks), tasks or None)
    if not old.finished:
        return state
    if tasks:
        return WorkerState(ended=True, previous_epoch_tail=state)
    return WorkerState(ended=True, after_end=True, converted=True, user_state=state.user_state)


# Samplers. For a *seekable* one, the loader computes the order itself, so its state is a position in that order. Any
# other sampler is iterated as if it were a worker's stream, so its state is a `WorkerState`.


class _ConvertedSampler(NamedTuple):
    """The sampler's state in our format, and the point of the epoch that it describes."""

    state: SamplerState | None  # None if the epoch is over and there is nothing to restore
    batches: int = 0  # the batches delivered before the position that `state` describes
    samples: int = 0  # the samples in those batches
    skip: int = 0  # the batches delivered after that position, which a resume has to pass over


def _convert_sampler(old: TorchdataState, settings: Settings) -> _ConvertedSampler:
    batching = batching_of(settings)
    if batching.seekable is not None and batching.seekable.kind == "sharded":
        raise _refusal("it has no place in the global order of a ShardedSampler", "Finish its epoch under torchdata")
    parts = _sampler_parts(batching, old, settings.batch_size is not None)
    samples = _samples_before_snapshot(old, batching)
    if old.finished and batching.seekable is not None and not old.since_snapshot:
        return _ConvertedSampler(None)
    inner = old.batch_sampler
    if inner and inner.samples and inner.sampler and old.since_snapshot and not old.pulled:
        raise _refusal(
            "0.10 saved the sampler as it was in the epoch before, as it does until an epoch's first snapshot",
            "Load another checkpoint",
        )
    if batching.seekable is not None:
        state = _seekable_state(old, settings, batching, parts, samples)
        return _ConvertedSampler(state, old.pulled, state.pulled, old.since_snapshot)
    # With no state to load, the sampler starts from its beginning, and the delivered batches are skipped.
    if not parts:
        if settings.resume == "state" and not old.finished and old.pulled + old.since_snapshot:
            raise _refusal('it has no state for the sampler, and resume="state" forbids replay', 'Pass resume="auto"')
        skip = _batches_before_snapshot(old, batching, samples) + old.since_snapshot
        return _ConvertedSampler(SamplerState(), skip=skip)
    if "object" in parts and not is_stateful(batching.sampler):
        raise _cannot_load(batching.sampler)
    state = SamplerState(samples, worker=_iterated_sampler_state(old, batching, parts, samples))
    return _ConvertedSampler(state, old.pulled, samples, old.since_snapshot)


def _cannot_load(sampler: object) -> StateError:
    return _refusal(f"it has a state for the sampler, and {type(sampler).__name__} has no load_state_dict()")


def _sampler_parts(batching: Batching, old: TorchdataState, has_batch_size: bool) -> Parts:
    """Return the saved states for `batching.sampler`, which may be the sampler inside torchdata's `BatchSampler`."""
    if old.batch_sampler is None:
        if has_batch_size:
            raise _refusal("it was written with batch_size=None or a batch_sampler, and this loader has neither")
        return old.sampler
    if batching.lazy and not batching.yields_batches:  # This loader groups the inner sampler's indices itself.
        return old.batch_sampler.sampler
    if not isinstance(batching.sampler, torch.utils.data.BatchSampler):
        raise _refusal("its indices were batched by a BatchSampler, and this loader's are not")
    [state] = old.sampler.values()
    return {"object" if is_stateful(batching.sampler) else "iterator": state}


def _samples_before_snapshot(old: TorchdataState, batching: Batching) -> int:
    # Prefer the batch sampler's own count of samples. In torchdata 0.10 that count is out of date before an epoch's
    # first batch and straight after a load, so in those cases multiply the batch count by the batch size.
    if old.batch_sampler and old.batch_sampler.samples and old.pulled:
        return old.batch_sampler.samples
    return old.pulled * batching.size


def _batches_before_snapshot(old: TorchdataState, batching: Batching, samples: int) -> int:
    """Return how many of this loader's batches the epoch's first `samples` samples make up.

    Raise if those samples end in mid-batch, as they may if the batch size has changed. A short last batch is fine.
    """
    batches, rest = divmod(samples, batching.size)
    if rest and batches + 1 != old.pulled and not old.finished:
        raise _refusal(f"it had delivered {samples} samples, which batches of {batching.size} cannot skip")
    return batches + bool(rest)


def _seekable_state(
    old: TorchdataState, settings: Settings, batching: Batching, parts: Parts, samples: int
) -> SamplerState:
    """Return the state of a sampler whose order the loader computes: a position, and any saved shuffle's generator."""
    order = batching.seekable
    sampler = batching.sampler
    assert order is not None
    size = order.slice_of(Remaining()).size
    if old.batch_sampler and samples > size:
        raise _refusal(f"it had delivered {samples} samples, and an epoch has {size} now")
    state = SamplerState(min(samples, size))
    if shuffle := _shuffle_state(parts):
        _check_can_shuffle(sampler, order.length)
        return state._replace(generator=shuffle["generator"].numpy().tobytes(), shuffled_directly=True, overrun=True)
    if parts and not (counts_indices(sampler) and parts.keys() == {"object"}):
        raise _cannot_load(sampler)
    if old.finished:
        return state
    name = type(sampler).__name__
    if order.draws and old.pulled + old.since_snapshot:
        _report_inexact(settings, f"it does not hold the order that {name} drew, or was not shuffled at all")
    elif not parts and counts_indices(sampler) and not order.distributed:
        _report_inexact(settings, f"it was not written with a {name}")
    return state


def _iterated_sampler_state(old: TorchdataState, batching: Batching, parts: Parts, samples: int) -> WorkerState:
    """Return the state of a sampler that the loader has to iterate, and whose own state torchdata saved in `parts`."""
    # A sampler may reset its position when it is exhausted, so its saved state cannot tell whether it had run out. The
    # only sign of that is a last batch with fewer samples than the batch size.
    whole_batches, rest = divmod(samples, batching.size)
    ran_out = batching.lazy and rest > 0 and whole_batches + 1 == old.pulled
    if old.finished and old.num_workers and not ran_out:
        return _worker_replayed_to_end(parts, old.pulled, old.since_snapshot)
    if old.finished or ran_out:
        return _worker_at_end(parts)
    return _worker_in_mid_epoch(parts, old.pulled)


def _shuffle_state(parts: Parts) -> Mapping[str, Any] | None:
    """Return the state of the iterator of torchdata's `RandomSampler`, or None if `parts` are another sampler's."""
    state = parts.get("iterator")
    if not isinstance(state, Mapping) or state.keys() != {"generator", "yielded"}:
        return None
    try:
        torch.Generator().set_state(state["generator"])
    except (RuntimeError, TypeError) as error:
        raise StateError(f"the field 'generator' of torchdata's state is impossible: {error}") from error
    return state


def _check_can_shuffle(sampler: object, length: int) -> None:
    """Raise unless `sampler` shuffles the whole dataset without replacement, so that it can take a saved shuffle."""
    if not isinstance(sampler, torch.utils.data.RandomSampler):
        raise _refusal(
            f"it was shuffled by a RandomSampler, and this loader has a {type(sampler).__name__}",
            "Finish this epoch with shuffle=True and without seed=",
        )
    if sampler.replacement or length != len(sampler.data_source):
        raise _refusal(
            "torch's RandomSampler cannot take the state of torchdata's", "Import it from stateful_dataloader.sampler"
        )


def _generators_after_shuffle(old: TorchdataState, settings: Settings, rng: MainRng) -> States:
    """Return the states for the generators that the user gave the loader and its sampler.

    torchdata saves the sampler's generator as it was before the epoch's shuffle. The result has it as it was after that
    shuffle, or else the next epoch could repeat the same order.
    """
    given = rng.given.objects | ({rng.given.global_name: torch.default_generator} if rng.given.global_name else {})
    generators = rng.given.read()
    sampler: Any = settings.samplers.get("sampler")
    shuffle = _shuffle_state(old.batch_sampler.sampler if old.batch_sampler else old.sampler)
    if not shuffle or not hasattr(sampler, "replacement"):
        return generators
    for name, generator in given.items():
        if generator is getattr(sampler, "generator", None):
            scratch = RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, torch.Generator())
            iter(scratch).load_state_dict(shuffle)
            generators[name] = TorchGenerator(scratch.generator).read()
    return generators


# Our `WorkerState` for a stream, a dataset or a sampler, from the states that torchdata saved for it:


def _worker_in_mid_epoch(parts: Parts, steps: int, steps_to_replay: int = 0, tasks: Any = None) -> WorkerState:
    """Return the state of a worker whose snapshot was taken after `steps` batches.

    A resume loads the snapshot, and makes the next `steps_to_replay` batches again (from the indices in `tasks`, if
    map-style). It cannot verify them, since torchdata saves no checksums of batches.
    """
    return WorkerState(
        started=True,
        steps=steps + steps_to_replay,
        user_state=freeze(parts),
        mid_epoch=True,
        converted=True,
        steps_to_replay=steps_to_replay,
        fingerprint=None,
        tasks=tasks,
    )


def _worker_at_end(parts: Parts) -> WorkerState:
    """Return the state of a worker whose snapshot was taken after its stream or sampler was exhausted.

    The iterator's state is kept as `previous_epoch_tail`, which a resume loads first. The iterator has no items left,
    but its `load_state_dict` may restore something in the dataset or sampler that the next epoch uses.
    """
    user_state = freeze({"object": parts["object"]}) if "object" in parts else None
    tail = _worker_in_mid_epoch(parts, 0) if "iterator" in parts else None
    return WorkerState(ended=True, after_end=True, converted=True, user_state=user_state, previous_epoch_tail=tail)


def _worker_replayed_to_end(parts: Parts, steps: int, since_snapshot: int) -> WorkerState:
    """Return the state of a worker that ran out after its last snapshot, so that a resume reads on to the end again.

    That takes at most `since_snapshot` batches, and one more fetch to get `StopIteration`.
    """
    return WorkerState(ended=True, previous_epoch_tail=_worker_in_mid_epoch(parts, steps, since_snapshot + 1))
