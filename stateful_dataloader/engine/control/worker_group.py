"""A loader's logical workers on their pool, and what the main process knows of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...checkpoint.check_batches import CheckBatches
from ...checkpoint.generators import States, is_private
from ...checkpoint.worker_state import WorkerState, after_start, after_step
from ...errors import Advice
from ..messages import Check, EpochStart, Reply, Start, Task
from ..pools import Pool, Supervisor
from ..tuning.elastic import ExtraWorkers
from ..worker import Worker

_TWINS = (
    "All workers draw the same random numbers: each has a copy of the generator {path}, as under torch's loader. "
    "Pass seed= to the loader, which seeds it for each sample, or seed it in worker_init_fn."
)


class DuplicateDraws:
    """Notices workers that make the same augmentations, because each has a copy of one generator.

    It is shown each worker's generators before and after its first snapshot of an epoch.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._seen: set[tuple[str, bytes]] = set()

    def note(self, before: States, after: States, made_anew: bool) -> None:
        """If the step has `made_anew` or seeded any, only where they have come to says whether they are copies."""
        moved = [name for name in after if is_private(name) and after[name] != before.get(name)]
        marks = {(name, after[name] if made_anew else before.get(name, after[name])) for name in moved}
        if twins := marks & self._seen:
            name, _ = min(twins)
            self._warn(Advice(_TWINS.format(path=name.partition(":")[0])))
        self._seen |= marks


class WorkerStates:
    """Each worker's state as of its last collected reply, which is where a replacement for it starts."""

    def __init__(self, warn: Callable[[str], None], twins: DuplicateDraws | None = None) -> None:
        self.all: list[WorkerState] = []
        self.check_batches: tuple[CheckBatches, ...] = ()  # of a stream, so that a replacement too mends a lossy state
        self.before = WorkerState()  # the step that was recorded last
        self._epoch = EpochStart()
        self.warn = warn
        self._twins = twins

    def reset(self, states: Sequence[WorkerState], epoch: EpochStart) -> None:
        self.all = list(states)
        self.check_batches = ()
        self._epoch = epoch

    def start_request(self, worker: int) -> Start:
        """An extra worker has no state of its own, and starts as the first would."""
        check = Check(self.check_batches[worker]) if self.check_batches else None
        return Start(worker, self._epoch, self.all[worker if worker < len(self.all) else 0], check)

    def record_start(self, reply: Reply) -> None:
        if reply.failure:
            raise reply.failure.take()
        if reply.update and reply.worker < len(self.all):
            self.all[reply.worker] = after_start(self.all[reply.worker], reply.update)
        for warning in reply.warnings:
            self.warn(warning)

    def record_step(self, task: Task, reply: Reply) -> None:
        update = reply.update
        if reply.worker < len(self.all):
            self.before = self.all[reply.worker]
        if update is not None and reply.worker < len(self.all):
            logged = None if task.indices is None else [task.indices, task.places]
            before = self.before
            self.all[reply.worker] = after_step(before, update, logged)
            if self._twins is not None and update.snapshot is not None and not before.mid_epoch:
                self._twins.note(before.generators, update.snapshot.generators, bool(update.snapshot.first_uses))
        for warning in reply.warnings:
            self.warn(warning)


class WorkerGroup:
    """Persistent workers pass from one epoch's scheduler to the next as one of these."""

    def __init__(self, pool: Pool, states: WorkerStates, supervisor: Supervisor, local: Worker | None) -> None:
        """`local` is the one worker that there is with `num_workers=0`."""
        self.pool = pool
        self.states = states
        self.supervisor = supervisor
        self.extra: ExtraWorkers | None = None
        self._local = local

    def start(
        self, states: Sequence[WorkerState], epoch: EpochStart, warm: bool = False, checks: Sequence[Check] = ()
    ) -> None:
        """Begin an epoch. `warm` workers already stand where their states say."""
        self.states.reset(states, epoch)
        for worker, state in enumerate(states):
            check = checks[worker] if worker < len(checks) else None
            self.supervisor.start(Start(worker, epoch, None if warm else state, check))
        for worker in range(len(states), self.supervisor.size):
            self.supervisor.start(Start(worker, epoch, None))

    def drop_unusable(self) -> None:
        """Extra workers that have yet to start, or were being retired, do not pass to the next epoch. All are idle."""
        if self.extra is not None:
            self.supervisor.resize(self.extra.usable)

    def refreshed(self, states: tuple[WorkerState, ...]) -> tuple[WorkerState, ...]:
        """`states` with a snapshot taken now, if the dataset is in this process. That saves a replay."""
        local = self._local
        return states if local is None else (local.refreshed(states[0]),)

    def close(self) -> None:
        self._local = None
        self.pool.close()
