"""`dataset_states`: reads the datasets' own states out of a loader's state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .checkpoint.codec import decode
from .checkpoint.frozen import Frozen
from .checkpoint.records import EpochState
from .compat.torchdata import is_torchdata_state, read_torchdata_state


def dataset_states(state: Mapping[str, Any]) -> list[Any]:
    """Return what each worker's dataset gave as its `state_dict()`, in the workers' order.

    Without workers, the list has one item.

    ```python
    rows_read = sum(each["rows"] for each in dataset_states(checkpoint["loader"]) if each)
    ```

    - If only the dataset's iterator has a `state_dict()`, that is what you get. If neither has, you get None.
    - A state of 16 KB or more may be some batches behind, unless the loader has `snapshot_every_n_steps=1`.
    - A worker that has given no batch yet has the state that it starts from. So has every worker between two epochs,
      unless it is persistent.

    Args:
        state: A loader's state, or torchdata's. From a merged state you get rank 0's workers, then rank 1's and so on.

    Raises:
        StateError: `state` is damaged, or is not a loader's state.
    """
    if is_torchdata_state(state):
        return [_own_state(worker.parts) for worker in read_torchdata_state(state).workers]
    saved = decode(state)
    checkpoints = saved.checkpoints
    if saved.merged and len(checkpoints) == 1:
        checkpoints *= checkpoints[0].signature.world_size
    snapshots = (snapshot for checkpoint in checkpoints for snapshot in _snapshots_in(checkpoint.state))
    return [snapshot and _own_state(snapshot.thaw()) for snapshot in snapshots]


def _snapshots_in(state: EpochState) -> Iterator[Frozen | None]:
    """Yield the latest snapshot of each worker's dataset."""
    config = state.config
    if not state.workers or (state.finished and not config.workers_carry_over):
        yield from [config.main_dataset_state] * max(1, config.num_workers)
        return
    for worker in state.workers:
        latest = worker.present or worker.last_state
        if latest and not state.finished and _own_state(latest.thaw()) is not None:
            yield latest
        else:
            yield worker.user_state or (None if worker.steps else config.main_dataset_state)


def _own_state(parts: Mapping[str, Any]) -> Any:
    return parts.get("object", parts.get("iterator"))
