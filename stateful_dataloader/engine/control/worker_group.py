"""A loader's workers, the processes or threads that run them, and each worker's state as the main process knows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...checkpoint.check_batches import CheckBatches
from ...checkpoint.generators import States, is_private
from ...checkpoint.worker_state import WorkerState, after_start, after_step, with_step_size
from ...errors import Advice
from ..messages import Check, EpochStart, Reply, Start, Task
from ..pools import Pool, Supervisor
from ..tuning.elastic import ExtraWorkers
from ..worker import Worker

_DUPLICATE_DRAWS = (
    "All workers draw the same random numbers: each has a copy of the generator {path}, as under torch's loader. "
    "Pass seed= to the loader, which seeds it for each sample, or seed it in worker_init_fn."
)


class DuplicateDraws:
    """Notices workers that make the same augmentations, because each has a copy of one generator.

    It compares the states of the workers' generators around each worker's first batch of an epoch.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._seen: set[tuple[str, bytes]] = set()

    def note(self, before: States, after: States, made_anew: bool) -> None:
        """Take one worker's generator states around its first batch, and warn if another worker had the same states.

        Normally the states in `before` are compared. But if making the batch created or seeded a generator
        (`made_anew`), they say nothing about what was drawn, so the states in `after` are compared.
        """
        moved = [name for name in after if is_private(name) and after[name] != before.get(name)]
        marks = {(name, after[name] if made_anew else before.get(name, after[name])) for name in moved}
        if duplicates := marks & self._seen:
            name, _ = min(duplicates)
            self._warn(Advice(_DUPLICATE_DRAWS.format(path=name.partition(":")[0])))
        self._seen |= marks


class WorkerStates:
    """Each worker's state as of its last collected reply. If a worker dies, its replacement starts from that state."""

    def __init__(
        self, warn: Callable[[str], None], duplicates: DuplicateDraws | None, read_epochs: Callable[[], dict[str, int]]
    ) -> None:
        """`read_epochs` gives the epochs that the trainer's dataset, and the objects inside it, are now set to."""
        self._read_epochs = read_epochs
        self.all: list[WorkerState] = []
        # A stream's recent batches, which a replacement worker makes again to check that it has resumed exactly.
        self.check_batches: tuple[CheckBatches, ...] = ()
        self.before = WorkerState()  # the state that the latest reply's worker had before it made that batch
        self._epoch = EpochStart()
        self.warn = warn
        self._duplicates = duplicates

    def reset(self, states: Sequence[WorkerState], epoch: EpochStart) -> None:
        self.all = list(states)
        self.check_batches = ()
        self._epoch = epoch

    def set_check_batches(self, check_batches: tuple[CheckBatches, ...]) -> None:
        self.check_batches = check_batches

    def start_request(self, worker: int) -> Start:
        """Return the request that starts a new process or thread in the last known state of `worker`.

        An extra worker under `max_workers` has no state of its own, and gets that of worker 0.
        """
        check = Check(self.check_batches[worker]) if self.check_batches else None
        state = self.all[worker if worker < len(self.all) else 0]
        # The new worker copies the trainer's dataset, on which the script may already have set the next epoch, so the
        # copy must be set back to this epoch. `state` has that number only for objects with an epoch attribute. Add the
        # others'.
        epoch, now = self._epoch, self._read_epochs()
        if state.epoch is None and now.get("dataset") != epoch.dataset_epoch:
            state = state._replace(epoch=epoch.dataset_epoch)
        if moved := {path: number for path, number in epoch.part_epochs.items() if now.get(path) != number}:
            state = state._replace(part_epochs=moved | state.part_epochs)
        return Start(worker, epoch, state, check)

    def record_start(self, reply: Reply) -> None:
        if reply.failure:
            raise reply.failure.take()
        if reply.update and reply.worker < len(self.all):
            self.all[reply.worker] = after_start(self.all[reply.worker], reply.update)
        for warning in reply.warnings:
            self.warn(warning)

    def record_step(self, task: Task, reply: Reply) -> None:
        worker = reply.worker
        if worker < len(self.all):
            before = self.all[worker]
            if task.size:
                before = with_step_size(before, task.size)
            self.before = before
            if (update := reply.update) is not None:
                logged = None if task.indices is None else [task.indices, task.places]
                self.all[worker] = after_step(before, update, logged)
                snapshot = update.snapshot
                if self._duplicates is not None and snapshot is not None and not before.mid_epoch:
                    self._duplicates.note(before.generators, snapshot.generators, bool(snapshot.first_uses))
        for warning in reply.warnings:
            self.warn(warning)


class WorkerGroup:
    """A pool with its supervisor and its workers' states. Persistent workers pass from epoch to epoch as one group."""

    def __init__(
        self, pool: Pool, states: WorkerStates, supervisor: Supervisor, local: Worker | None, extra: ExtraWorkers | None
    ) -> None:
        """`local` is the one worker of `num_workers=0`. `extra` manages the workers that `max_workers` adds."""
        self.pool = pool
        self.states = states
        self.supervisor = supervisor
        self.extra = extra
        self._local = local

    def start(
        self, states: Sequence[WorkerState], epoch: EpochStart, warm: bool = False, checks: Sequence[Check] = ()
    ) -> None:
        """Have each worker begin an epoch from its state. `warm` says that the workers are in those states already."""
        self.states.reset(states, epoch)
        for worker, state in enumerate(states):
            check = checks[worker] if worker < len(checks) else None
            self.supervisor.start(Start(worker, epoch, None if warm else state, check))
        for worker in range(len(states), self.supervisor.size):
            self.supervisor.start(Start(worker, epoch, None))

    def drop_unusable(self) -> None:
        """Drop the extra workers that have yet to start or are being retired. All workers must be idle."""
        if self.extra is not None:
            self.supervisor.resize(self.extra.usable)

    def refreshed(self, states: tuple[WorkerState, ...]) -> tuple[WorkerState, ...]:
        """Return `states` with a fresh snapshot if the dataset is in this process, so that a resume replays less."""
        local = self._local
        return states if local is None else (local.refreshed(states[0]),)

    def close(self) -> None:
        self._local = None
        self.pool.close()
