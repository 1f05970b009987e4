"""Tells the trainer's changes to its objects from those of a peek or a look, which are to be undone."""

from __future__ import annotations

from typing import Any

from ..checkpoint.equality import is_equal
from ..checkpoint.frozen import Frozen, freeze
from ..checkpoint.records import EpochState
from ..checkpoint.worker_state import WorkerState
from .user_objects import UserObjects


class AsLeft:
    """The states of the sampler and the dataset in this process, as the loader has just left them."""

    def __init__(self, objects: UserObjects, state: EpochState | None = None) -> None:
        """Given the present `state`, it makes do with the snapshots in that, and takes none."""
        self._objects = objects
        if state is None:
            self._left = self._read()
        else:
            dataset = None if state.config.num_workers or not state.workers else state.workers[0]
            self._left = _current_snapshot(dataset), _current_snapshot(state.sampler.worker if state.sampler else None)

    def has_changed(self) -> bool:
        return any(map(_differs, self._left, self._read()))

    def with_changes(self, state: EpochState) -> EpochState:
        """An earlier `state`, with the entries that the trainer has changed since."""
        dataset, sampler = zip(self._left, self._read(), strict=True)
        if state.sampler and state.sampler.worker:
            state = state._replace(sampler=state.sampler._replace(worker=_changed(state.sampler.worker, *sampler)))
        if state.config.num_workers:
            return state
        return state._replace(workers=tuple(_changed(worker, *dataset) for worker in state.workers))

    def _read(self) -> tuple[Frozen | None, Frozen | None]:
        return self._objects.dataset.try_capture(), self._objects.sampler.try_capture()


def _current_snapshot(worker: WorkerState | None) -> Frozen | None:
    return None if worker is None or worker.steps_to_replay else worker.user_state


def _differs(left: Frozen | None, now: Frozen | None) -> bool:
    return left is not None and now is not None and not left.matches(now)


def _changed(worker: WorkerState, left: Frozen | None, now: Frozen | None) -> WorkerState:
    base = worker.present or _current_snapshot(worker)
    if base is None or left is None or now is None or left.matches(now):
        return worker
    states = left.thaw()
    states.pop("iterator", None)  # No trainer has it.
    merged = freeze(_merged(base.thaw(), states, now.thaw()))
    return worker._replace(present=merged) if worker.present else worker._replace(user_state=merged)


def _merged(base: Any, left: Any, now: Any) -> Any:
    if not all(type(state) is dict for state in (base, left, now)):
        return now
    kept = {key: value for key, value in base.items() if key in now or key not in left}
    changed = [key for key in now if (not is_equal(left[key], now[key]) if key in left else key not in base)]
    merged = kept | {key: _merged(base.get(key), left.get(key), now[key]) for key in changed}
    is_reordered = [key for key in now if key in left] != [key for key in left if key in now]
    return {key: merged[key] for key in now if key in merged} | merged if is_reordered else merged
