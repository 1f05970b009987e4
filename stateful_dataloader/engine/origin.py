"""The way back to before a look at a batch. It undoes what the look did, and nothing that the program did since."""

from __future__ import annotations

from collections.abc import Callable

from ..checkpoint.generators import GLOBAL_NAMES, States
from ..checkpoint.records import Checkpoint, EpochState
from .as_left import AsLeft
from .rng import MainRng
from .settings import Settings
from .user_objects import UserObjects
from .worker.blanks import Blanks, Made

_CANNOT_GO_BACK = (
    "The batches that were looked at cannot be undone: no snapshot says where the dataset stood before them. "
    "Look with loader.peek()."
)


class Origin:
    """The loader just before its first iterator since it was built or loaded, and how that has left things."""

    def __init__(self, checkpoint: Checkpoint, objects: UserObjects, rng: MainRng) -> None:
        self.checkpoint = checkpoint
        self._objects = objects
        self._rng = rng
        self._globals = self._read_globals()
        self._blanks = Blanks(objects.dataset), Blanks(objects.sampler)
        self._made = [Made(), Made()]
        self._left_generators: States | None = None  # None if it is not known how they were left
        self._as_left: AsLeft | None = None  # likewise

    def note_left(self, state: EpochState, is_first_batch: bool = False) -> None:
        """The loader is about to return to the program, with `state`."""
        if is_first_batch:
            self._made = [blanks.made() for blanks in self._blanks]
        self._left_generators = self._read_globals() | self._rng.private.read()
        # Most looks are at one batch, and a stream that is replayed takes no snapshot of its parts.
        needs_snapshot = is_first_batch and any(
            worker.user_state and worker.steps_to_replay for worker in state.workers
        )
        self._as_left = AsLeft(self._objects, None if needs_snapshot else state)

    def lose_track(self) -> None:
        self._left_generators = self._as_left = None

    def go_back(self, settings: Settings, stop_epochs: Callable[[], None], warn: Callable[[str], None]) -> Checkpoint:
        """Readies the objects and the global generators, and gives the checkpoint to load."""
        left = self._left_generators or {}
        untouched = [name for name, state in self._read_globals().items() if state == left.get(name)]
        checkpoint = self._with_later_changes(settings)
        stop_epochs()
        self._rng.write({name: self._globals[name] for name in untouched})
        for blanks, made in zip(self._blanks, self._made, strict=True):
            blanks.unmake(made)
        state = checkpoint.state
        dataset = self._objects.dataset
        has_snapshot = any(worker.user_state for worker in state.workers)
        had_state = dataset.has_own_state() or self._blanks[0].findings.parts
        if state.finished and dataset.was_iterated and had_state and not has_snapshot:
            warn(_CANNOT_GO_BACK)
        return checkpoint

    def to_save(self, settings: Settings) -> Checkpoint:
        """What a checkpoint would be after `go_back`."""
        checkpoint = self._with_later_changes(settings)
        saved = checkpoint.rng.generators
        left = self._left_generators or {}
        moved = {
            name: state for name, state in self._read_globals().items() if name in saved and state != left.get(name)
        }
        return checkpoint._replace(rng=checkpoint.rng._replace(generators=saved | moved))

    def _with_later_changes(self, settings: Settings) -> Checkpoint:
        state = self.checkpoint.state
        rng = self.checkpoint.rng
        if self._as_left is not None:
            state = self._as_left.with_changes(state)
        if state.config.main_dataset_state is not None:  # No worker has touched it.
            present = self._objects.main_dataset_state(settings)
            state = state._replace(config=state.config._replace(main_dataset_state=present))
        if self._left_generators is not None and state.finished:
            now = self._rng.private.read()
            moved = {name: now[name] for name in now if now[name] != self._left_generators.get(name)}
            rng = rng._replace(generators=rng.generators | moved)
        if state.is_before_first_epoch:  # It draws from the global generator as that stands by then.
            rng = rng._replace(seeds=None)
        return self.checkpoint._replace(state=state, rng=rng)

    def _read_globals(self) -> States:
        program = self._rng.program
        return program.read(GLOBAL_NAMES.intersection(program.members))
