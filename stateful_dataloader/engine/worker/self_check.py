"""A resuming worker's check of itself, on the witnesses that `checkpoint/check_batches.py` explains.

| the worker has            | it makes again            | and if that differs                              |
|---------------------------|---------------------------|--------------------------------------------------|
| a map-style dataset       | its last witness          | it warns, and goes on from the state             |
| a stream with state       | its last batch            | it replays the epoch, if that begins as it did   |
| a sampler with state      | its last batch, on a copy | the same if a copy shows that it helps, or logs  |
| no batch left             | one of the epoch before   | it warns                                         |

Making a batch can leave things on a dataset that no load clears, such as a count or a buffer. So it is made on a copy
where it can be.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...checkpoint.check_batches import CheckBatch, CheckBatches, with_outside_changes
from ...checkpoint.frozen import Frozen
from ...checkpoint.worker_state import MAX_AUTO_INTERVAL, WorkerState
from ...errors import logger
from ..failure import describe_indices
from ..pools.heartbeat import busy_is_progress
from ..user_state.changes import LONGEST_WATCHED, ContentsWatch
from ..user_state.copies import copies_of_handles, holds_samples, is_huge, is_quick_to_copy, light_copy_of, throwaway
from ..user_state.search import GLOBAL_GENERATORS
from ..user_state.state import UserState
from .config import WorkerConfig
from .context import WorkerContext, WorkerWarnings
from .restore import Replayer

_SHORT_EPOCH = 32  # batches
_DIFFERS = (
    "This resume is not exact, by its own check: a batch that had been delivered ({which}) came out differently when "
    "it was made again. That is harmless if you have changed the dataset on purpose since. Otherwise the likely causes "
    "and their remedies are: {causes}. check_resume() shows which field differs."
)
_CAUSES = (
    "a counter or a buffer in a module, or in an object without state_dict() (put it in a state_dict())",
    "a generator that Python cannot see, such as OpenCV's or the system's (seed it for each sample from a global one)",
    "files or code that have changed (restore them)",
)
_IN_THREAD = "a thread that reads the loader, where the data shares the model's generators (pass seed=)"
_FORGETS = "a state_dict() that leaves out a buffer or an order (add it)"
_SAMPLER_DIFFERS = (
    "This resume may not be exact: the sampler's last batch came out differently when it was made again. That is "
    "harmless if the sampler follows the training, and your script has restored what it goes by. Otherwise its "
    "state_dict() leaves something out."
)
_LOSSY = (
    "This resume is exact, but slow: the {1}'s state_dict() leaves out something that its batches depend on, such "
    "as a buffer, so its {0} batches of this epoch were made again. Every resume will cost as much as loading the "
    'epoch up to the save. Add what is missing to the state, or pass resume="best_effort" to go on without it.'
)


class SelfCheck:
    """`replayer` works on the worker's own dataset, and `replayer_for` makes one for a copy of it."""

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        caveats: WorkerWarnings,
        replayer: Replayer,
        replayer_for: Callable[[WorkerConfig, UserState], Replayer],
    ) -> None:
        self._config = config
        self._user = user
        self._context = context
        self._caveats = caveats
        self._replayer = replayer
        self._replayer_for = replayer_for
        self._saved: Frozen | None = None  # a snapshot from after the witness
        self._was_changed = False  # by the trainer, between the two

    def restore(self, state: WorkerState, check_batches: CheckBatches) -> str | None:
        """As `Replayer.restore`, but it mends or reports what a witness shows."""
        first, last = check_batches
        replayer = self._replayer
        self._saved, self._was_changed = state.present or state.user_state, False
        if last is None or (self._config.is_stream and not state.mid_epoch):  # The replay from its start is the check.
            return replayer.restore(state)
        if not self._config.is_stream:
            is_same = state.needs_replay or self._is_same(last, outlasts_batch=True)
            if replayer.restore(state) is not None or not is_same:
                self._warn(last)
            return None
        return self._restore_stream(state, first, last)

    def _restore_stream(self, state: WorkerState, first: CheckBatch | None, last: CheckBatch) -> str | None:
        replayer = self._replayer
        # A proof tries several ways itself, and needs generators that a closure makes at first use to be unmade.
        may_keep_things = self._user.has_state() and not self._user.starts_afresh() and state.proof is None
        with self._on_copy(may_keep_things) as copy:
            is_sound = copy is None or self._leads_on(copy, state, last)
        if is_sound and self._leads_on(replayer, state, last):
            return None
        if first is not None and self._may_replay_epoch(first):
            with self._on_copy(may_keep_things) as copy:
                begins_alike = copy is None or copy.makes_again(first)
            if begins_alike and self._replays_epoch(replayer, state, first, last):
                self._caveats.add(_LOSSY.format(state.steps, "dataset"))
                return None
        self._warn(last)
        problem = replayer.restore(state)
        return problem if replayer.has_ended else None

    def between_epochs(self, check_batches: CheckBatches, carries_over: bool, saved: Frozen | None) -> None:
        """The worker is started for this alone. `carries_over` if the dataset that it stands for outlives an epoch."""
        check_batch, last = check_batches
        assert check_batch is not None
        self._saved = None if self._config.is_stream else saved  # A stream's end changes its state too.
        with self._context.rehearsal(), busy_is_progress():
            before = self._user.try_capture() if self._context.main is not None and self._user.has_state() else None
            try:
                is_same = self._is_same(check_batch, carries_over, epoch_length=last.step if last else None)
            finally:
                if before is not None:  # A copy shares a position that is kept in a global or a closure.
                    self._user.settle(before, after_end=self._config.is_stream)
            if not is_same:
                self._warn(check_batch)

    def before_first_task(self, check_batch: CheckBatch | None) -> None:
        """For a new worker that has taken the place of a map-style dataset's saved one."""
        with self._context.rehearsal(), self._context.own_kept():
            if check_batch is not None and not self._is_same(check_batch, outlasts_batch=False):
                self._warn(check_batch)

    def _is_same(self, check_batch: CheckBatch, outlasts_batch: bool, epoch_length: int | None = None) -> bool:
        """True too if it cannot be tried.

        A hidden count is still right at a worker's first batch. So if the dataset `outlasts_batch`, that one is made
        twice.
        """
        if not self._can_make_again(check_batch):
            return True
        is_stream = self._config.is_stream
        with self._on_copy(True) as copy:
            is_trainers = self._context.main is not None
            if copy is None and is_trainers and (is_stream or (self._user.has_state() and epoch_length is not None)):
                logger.warning("This resume is not checked, because the dataset cannot be copied.")
                return True
            replayer = copy or self._replayer
            contents = ContentsWatch(replayer.roots) if is_stream and copy and outlasts_batch else None
            if contents is not None:
                contents.note(longest=LONGEST_WATCHED)
            if not self._makes_again(replayer, check_batch):
                return False
            if copy is None or not outlasts_batch or check_batch.step > 1 or replayer.has_made_any or self._was_changed:
                return True
            if self._user.starts_afresh() or (contents and not self._leave_epoch(replayer, contents, epoch_length)):
                return True
            return replayer.makes_again(check_batch)

    def _leave_epoch(self, replayer: Replayer, before: ContentsWatch, length: int | None) -> bool:
        """Whether a stream that has given its first batch could be left as the end of its epoch would leave it.

        One that keeps its position on itself rewinds only as it ends, and only a short one is read that far.
        """
        if not replayer.has_ended and (length or _SHORT_EPOCH) < _SHORT_EPOCH:
            replayer.pass_over(_SHORT_EPOCH)
        if replayer.has_ended or self._user.has_state() or not before.has_changed():
            return replayer.has_ended
        before.note(longest=LONGEST_WATCHED)
        replayer.pass_over(1)
        return not (before.has_changed() or before.has_iterator())

    def _makes_again(self, replayer: Replayer, check_batch: CheckBatch) -> bool:
        if replayer.makes_again(check_batch):
            return True
        if self._context.main is None:
            return False
        changed = with_outside_changes(check_batch, replayer.snapshot(), self._saved)
        self._was_changed |= changed is not None
        return changed is not None and replayer.makes_again(changed)

    def _can_make_again(self, check_batch: CheckBatch) -> bool:
        """A dataset with state needs a snapshot to go back to, and that must not lie far back."""
        before = check_batch.before
        if before is None or before.steps_to_replay > MAX_AUTO_INTERVAL:
            return False
        return before.user_state is not None or not self._user.has_state() or self._user.starts_afresh()

    def _leads_on(self, replayer: Replayer, state: WorkerState, last: CheckBatch) -> bool:
        """Brings a stream to `state` by way of at least one batch, and returns whether those came out right."""
        if not state.needs_replay and self._can_make_again(last):
            if not self._makes_again(replayer, last):
                return False
            # To go on from here is exact even if the last snapshot is lossy. But the trainer may have changed the
            # stream since that batch, which only the last snapshot holds.
            if not replayer.has_ended and (self._context.main is None or replayer.shows(state)):
                return True
        return replayer.restore(state) is None

    def _may_replay_epoch(self, first: CheckBatch) -> bool:
        return self._config.resume == "auto" and bool(first.before and not self._replayer.cannot_go_back(first.before))

    def _replays_epoch(self, replayer: Replayer, state: WorkerState, first: CheckBatch, last: CheckBatch) -> bool:
        """The way to the place of a stream whose snapshots are lossy. The epoch must begin and end as it did."""
        if not replayer.makes_again(first):
            return False
        if replayer is self._replayer:
            logger.warning("Replaying %d batches, since the %s's state_dict() is lossy", state.steps, self._config.role)
        if last.step > first.step:
            replayer.pass_over(last.step - first.step - 1)
            if replayer.has_ended or not replayer.next_is(last):
                return False
        replayer.pass_over(state.steps - last.step)
        return not replayer.has_ended

    @contextlib.contextmanager
    def _on_copy(self, is_wanted: bool) -> Iterator[Replayer | None]:
        """None if it is not wanted, or if the dataset cannot be copied, or not quickly."""
        with throwaway({}) as made:
            user = self._copy_of_user(made) if is_wanted else None
            if user is None:
                yield None
                return
            replayer = self._replayer_for(self._config._replace(collate_fn=made[id(self._config.collate_fn)]), user)
            try:
                with self._user.private.kept():  # Those of a class or a module are not copied.
                    self._context.attach(user.private, self._caveats.add)
                    yield replayer
                    replayer.drop_iterator()
            finally:
                self._context.attach(self._user.private, self._caveats.add)

    def _copy_of_user(self, made: dict[int, Any]) -> UserState | None:
        """A stream or a sampler may shuffle any of its lists in place, so its copy shares only huge arrays."""
        whole = self._user.target, self._config.collate_fn
        indexed, given = self._shared_with_copy()

        def is_shared(part: object) -> bool:
            return is_huge(part) or id(part) in made

        try:
            if not is_quick_to_copy(indexed, holds_samples) or self._user.private.read_borrowed():
                return None
            made.update(copies_of_handles(whole))
            made.update({id(each): each for each in (*GLOBAL_GENERATORS, *given)})
            made.update(zip(map(id, indexed), light_copy_of(indexed, indexed, made), strict=True))
            if self._config.is_stream:
                if not is_quick_to_copy(whole, is_shared):
                    return None
                made.update(zip(map(id, whole), light_copy_of(whole, whole, made, is_shared), strict=True))
            return self._user.for_copy(made)
        except Exception:
            return None

    def _shared_with_copy(self) -> tuple[tuple[object, ...], Collection[object]]:
        """The objects whose samples it shares, and the generators that it shares beside the global ones."""
        return () if self._config.is_stream else (self._user.target, self._config.collate_fn), ()

    def _warn(self, check_batch: CheckBatch) -> None:
        if self._was_changed:
            logger.warning("This resume is not checked: the trainer was changing the dataset's state as it was saved.")
            return
        which = describe_indices(check_batch.task[0]) if check_batch.task else f"batch {check_batch.step} of its stream"
        causes = [_FORGETS, *_CAUSES] if self._user.has_state() or self._config.is_stream else list(_CAUSES)
        data = self._context.main and self._context.main.data
        if data and not data.program.may_swap:
            causes.insert(0, _IN_THREAD)
        self._caveats.add(_DIFFERS.format(which=which, causes="; ".join(causes)))


class SamplerCheck(SelfCheck):
    """A sampler may count what it gives, or follow the training.

    So it is tried on copies, and is itself run only if its state has proved lossy and the other way has proved right.
    """

    def _restore_stream(self, state: WorkerState, first: CheckBatch | None, last: CheckBatch) -> str | None:
        replayer = self._replayer
        generators = self._context.read_shared()
        with self._on_copy(state.proof is None) as copy, self._context.rehearsal():
            is_sound = copy is None or self._leads_on(copy, state, last)
            following = copy and is_sound and copy.next_under(generators)
        with self._on_copy(bool(following)) as copy, self._context.rehearsal():
            is_lossy_now = copy is not None and (copy.restore(state) or copy.next_under(generators) != following)
        if is_lossy_now and self._leads_on(replayer, state, last):
            return None
        if not is_sound and not self._was_changed and first is not None:
            with self._on_copy(self._may_replay_epoch(first)) as copy, self._context.rehearsal():
                can_replay = copy is not None and self._replays_epoch(copy, state, first, last)
            if can_replay and self._replays_epoch(replayer, state, first, last):
                self._caveats.add(_LOSSY.format(state.steps, "sampler"))
                return None
            logger.warning(_SAMPLER_DIFFERS)
        return replayer.restore(state)

    def _shared_with_copy(self) -> tuple[tuple[object, ...], Collection[object]]:
        assert self._context.main is not None
        return self._user.outside, self._context.main.given.objects.values()
