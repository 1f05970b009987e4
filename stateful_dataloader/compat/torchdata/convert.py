"""Turns a state of torchdata's into a checkpoint of this loader's, or says why it cannot. It changes nothing.

torchdata saves less: no epoch, no generators and nothing that identifies the data. Those are taken from the
loader as it stands.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from ...checkpoint.records import Checkpoint, EpochConfig, EpochState, RngState, Saved, new_workers
from ...checkpoint.worker_state import WorkerState
from ...engine.adapter import StateAdapter
from ...engine.control.signature import signature_of
from ...engine.order import batching_of
from ...engine.rng.main import MainRng
from ...engine.settings import Settings
from ...errors import ResumeWarning, StateError
from . import states
from .convert_sampler import convert_sampler, generators_after, tasks_since_snapshot
from .read import TorchdataState, Worker, read_torchdata_state
from .states import refusal

_KINDS = {True: "iterable", False: "map-style"}


def convert_torchdata(
    state: Mapping[str, Any], settings: Settings, epoch: int, rng: MainRng, adapters: StateAdapter
) -> Saved:
    """`epoch` numbers the one that is delivered next. `adapters` are the dataset's."""
    old = read_torchdata_state(state)
    if old.is_stream != settings.is_stream:
        raise refusal(f"its dataset was {_KINDS[old.is_stream]}, and this one is {_KINDS[settings.is_stream]}")
    if old.num_workers and not settings.in_order and not old.finished:
        _doubt(settings, "with in_order=False it did not save which batches had been delivered")
    config = EpochConfig(
        epoch=epoch - old.finished,
        num_workers=old.num_workers,
        persistent=settings.persistent_workers and old.num_workers > 0,
        batch_size=settings.batch_size if settings.is_stream else batching_of(settings).size,
        base_seed=old.base_seed,
        shared_seed=old.shared_seed,
    )
    if settings.is_stream:
        converted, skip = _of_stream(old, settings, config, adapters)
    else:
        converted, skip = _of_map_style(old, settings, config, rng)
    checkpoint = Checkpoint(
        signature_of(settings),
        converted._replace(finished=old.finished),
        next_epoch=converted.config.epoch + 1,
        skip=0 if old.finished else skip,
        object_epochs=converted.config.object_epochs,
        rng=RngState(generators_after(old, settings, rng)),
    )
    return Saved((checkpoint,))


def _doubt(settings: Settings, why: str) -> None:
    if settings.resume != "best_effort":
        raise refusal(why, 'Pass resume="best_effort" to go on regardless, or start without the state')
    warnings.warn(f"This resume is not exact: the state is torchdata's, and {why}.", ResumeWarning, stacklevel=2)


def _of_map_style(old: TorchdataState, settings: Settings, config: EpochConfig, rng: MainRng) -> tuple[EpochState, int]:
    """The state, and the batches to skip from it."""
    count = len(old.workers)
    has_state = any(worker.parts for worker in old.workers)
    sampler = convert_sampler(old, settings, functools.partial(_doubt, settings))
    if old.finished and not (has_state and config.workers_carry_over):
        return EpochState(config, sampler.state), 0
    if not has_state:
        turn = sampler.batches % count
        state = EpochState(config, sampler.state, new_workers(count), turn, sampler.batches, sampler.samples)
        return state, sampler.skip
    # The dataset's state has to see the samples that were loaded after the snapshot, so they cannot be skipped.
    tasks, after_tasks = tasks_since_snapshot(old, settings, rng, sampler.state)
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


def _map_style_worker(old: TorchdataState, worker: Worker, tasks: list[Any]) -> WorkerState:
    state = states.in_mid_epoch(worker.parts, old.steps_of_each_worker, len(tasks), tasks or None)
    if not old.finished:
        return state
    if tasks:
        return WorkerState(ended=True, previous_epoch_tail=state)
    return WorkerState(ended=True, after_end=True, converted=True, user_state=state.user_state)


def _of_stream(
    old: TorchdataState, settings: Settings, config: EpochConfig, adapters: StateAdapter
) -> tuple[EpochState, int]:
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
            workers.append(states.at_end(worker.parts))
        elif old.finished:
            workers.append(states.played_to_end(worker.parts, 0, old.since_snapshot))
        elif starts_afresh and number >= old.batches:  # It has read nothing, and shows an earlier epoch's state.
            workers.append(WorkerState())
        else:
            state = states.in_mid_epoch(worker.parts, old.steps_of_each_worker)
            workers.append(state._replace(epoch=config.object_epochs.get("dataset")))
    turns = [(old.turn + step) % count for step in range(count)]
    turn = next((number for number in turns if not workers[number].ended), 0)
    samples = old.batches * (settings.batch_size or 1)
    return EpochState(config, None, tuple(workers), turn, old.batches, samples), old.since_snapshot


def _with_epoch_of(worker: Worker, config: EpochConfig) -> EpochConfig:
    """A Hugging Face stream's state is the only one that names its epoch."""
    state = worker.parts.get("object")
    epoch = state.get("epoch") if isinstance(state, Mapping) else None
    if type(epoch) is not int:
        return config
    return config._replace(epoch=epoch, object_epochs={"dataset": epoch}, announce_epoch=True)


def _check_replay(old: TorchdataState, settings: Settings) -> None:
    delivered = old.batches + old.since_snapshot
    if settings.resume == "state" and delivered:
        raise StateError(
            f'resume="state" forbids replay, but torchdata\'s state has none that can be used for the dataset, so '
            f'{delivered} batches would be replayed. Pass resume="auto"'
        )
    if old.batch_sampler and old.pulled:
        saved = old.batch_sampler.samples // old.pulled
        if saved and saved != settings.batch_size:
            raise refusal(f"it counts batches of {saved}, and the batch size is {settings.batch_size} now")
