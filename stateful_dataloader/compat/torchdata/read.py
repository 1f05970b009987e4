"""Validates a state that torchdata 0.10 or 0.11 wrote, and reads it into a `TorchdataState`.

Such a state has one shape with workers and another without, and the two releases keep the batch sampler's state in
different places. The record hides those differences.
"""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...checkpoint import values
from ...errors import StateError

_MAX_COUNT = 1 << 63
_BATCH_SAMPLER_KEYS = frozenset({"samples_yielded", "sampler_state", "sampler_iter_state"})

# The state of a dataset or sampler under "object", and that of its iterator under "iterator". Either may be missing.
Parts = dict[str, Any]


class WorkerSnapshot(NamedTuple):
    """The saved state of one worker's copy of the dataset, or of the dataset itself if there were no workers."""

    parts: Parts
    ended: bool  # whether its stream was exhausted


class BatchSamplerState(NamedTuple):
    """The state of torchdata's `BatchSampler`."""

    samples: int  # indices that it had taken from the sampler inside it
    sampler: Parts  # the states of that inner sampler


class TorchdataState(NamedTuple):
    """A state of torchdata's: its last snapshot, and how many batches it delivered after that snapshot."""

    is_stream: bool
    num_workers: int
    workers: tuple[WorkerSnapshot, ...]  # has one item if `num_workers` is 0
    batches: int  # batches delivered before the snapshot
    since_snapshot: int  # batches delivered after the snapshot
    pulled: int  # batches taken from the sampler before the snapshot
    sampler: Parts  # the states of the outermost sampler, which is the batch sampler if there is one
    batch_sampler: BatchSamplerState | None  # parsed from `sampler` if that is torchdata's `BatchSampler`, or None
    turn: int  # the worker that delivers the first batch after the snapshot
    base_seed: int
    shared_seed: int | None  # the seed that all ranks give a DataPipe
    finished: bool  # whether the epoch's iterator was exhausted

    @property
    def steps_of_each_worker(self) -> int:
        """How many batches each worker had delivered at the snapshot: the average, rounded up."""
        return -(-self.batches // len(self.workers))


def is_torchdata_loader(kind: type) -> bool:
    return kind.__module__.startswith("torchdata.stateful_dataloader")


def is_replaced_by(kind: type) -> bool:
    """Whether `replace_torchdata()` has made `kind` the class that importing torchdata's loader gives."""
    return getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None) is kind


def is_torchdata_state(value: object) -> bool:
    return isinstance(value, Mapping) and ("_snapshot" in value or "_sampler_iter_yielded" in value)


def read_torchdata_state(state: Mapping[str, Any]) -> TorchdataState:
    """Return the record for `state`. Raise `StateError` if a field is missing or has an impossible value."""
    if "_snapshot" in state:  # The loader had workers.
        snapshot = _field(state, "_snapshot", Mapping)
        main = _field(snapshot, "_main_snapshot", Mapping)
        by_name = _field(snapshot, "_worker_snapshots", Mapping)
        num_workers = _count(main, "_num_workers", least=1)
        copies = [_field(by_name, f"worker_{number}", Mapping) for number in range(num_workers)]
        batches = _count(snapshot, "_snapshot_step")
        since_snapshot = _count(state, "_steps_since_snapshot")
        turn = (_count(snapshot, "_last_yielded_worker_id") + 1) % num_workers
        base_seed = _count(main, "_base_seed")
    else:
        main = state
        copies = [state]
        batches = _count(state, "_num_yielded")
        num_workers = 0
        since_snapshot = 0
        turn = 0
        base_seed = 0
    sampler = _parts(_field(main, "_index_sampler_state"), _field(main, "_sampler_iter_state"))
    return TorchdataState(
        is_stream=_field(copies[0], "fetcher_state") is not None,
        num_workers=num_workers,
        workers=tuple(map(_worker, copies)),
        batches=batches,
        since_snapshot=since_snapshot,
        pulled=_count(main, "_sampler_iter_yielded"),
        sampler=sampler,
        batch_sampler=_batch_sampler_state(sampler),
        turn=turn,
        base_seed=base_seed,
        shared_seed=None if main.get("_shared_seed") is None else _count(main, "_shared_seed"),
        finished=_field(state, "_iterator_finished", bool),
    )


def _worker(state: Mapping[str, Any]) -> WorkerSnapshot:
    dataset = _field(state, "dataset_state")
    if _field(state, "fetcher_state") is None:
        return WorkerSnapshot(_parts(dataset, None), ended=False)
    fetcher = _field(state, "fetcher_state", Mapping)
    parts = _parts(dataset, _field(fetcher, "dataset_iter_state"))
    return WorkerSnapshot(parts, ended=_field(fetcher, "fetcher_ended", bool))


def _batch_sampler_state(sampler: Parts) -> BatchSamplerState | None:
    """Return the state of torchdata's `BatchSampler`, if any. 0.10 keeps it on the object, and 0.11 on its iterator."""
    for state in sampler.values():
        if isinstance(state, Mapping) and "samples_yielded" in state and _BATCH_SAMPLER_KEYS.issuperset(state):
            inner = _parts(state.get("sampler_state"), state.get("sampler_iter_state"))
            return BatchSamplerState(_count(state, "samples_yielded"), inner)
    return None


def _parts(of_object: Any, of_iterator: Any) -> Parts:
    """Copy the states of a dataset or sampler and of its iterator, moving tensors to the CPU and leaving out a None."""
    parts = {"object": of_object, "iterator": of_iterator}
    return {name: values.unpack(values.pack(part)) for name, part in parts.items() if part is not None}


def _field(state: Mapping[str, Any], name: str, kind: type = object) -> Any:
    if name not in state:
        raise StateError(f"the field {name!r} is missing from torchdata's state, which has {reprlib.repr(list(state))}")
    if not isinstance(state[name], kind):
        expected = "a dict" if kind is Mapping else f"a {kind.__name__}"
        raise _impossible(name, expected, type(state[name]).__name__)
    return state[name]


def _count(state: Mapping[str, Any], name: str, least: int = 0) -> int:
    count: int = _field(state, name, int)
    if isinstance(count, bool) or not least <= count < _MAX_COUNT:
        found = count if abs(count) < _MAX_COUNT else f"a number of {count.bit_length()} bits"
        raise _impossible(name, f"a whole number from {least} to below 2**63", found)
    return count


def _impossible(name: str, expected: str, found: object) -> StateError:
    return StateError(f"the field {name!r} of torchdata's state is impossible: expected {expected}, found {found}")
