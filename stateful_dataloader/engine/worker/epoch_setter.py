"""Calls `set_epoch` for a worker: as its epoch begins, and whenever a restore needs the dataset at another number.

A persistent stream that resumes at the start of epoch 3 first replays the end of epoch 2:

    setter.restore(user, 2, {})     # for that replay
    setter.restore(user, 3, {})     # If `set_epoch` shuffles, this must give the order that the script's call drew.

So every call runs with the random numbers of the script's own call. See `user_state/set_epoch_draws.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator

from ...checkpoint.generators import WorkerGenerators, derive_seed
from ..messages import EpochStart
from ..pools.threads import GLOBAL_GENERATORS_LOCK
from ..user_state.private_generators import PrivateGenerators
from ..user_state.set_epoch_draws import BeforeCall, as_in_the_trainer, as_recorded
from ..user_state.state import UserState
from .config import WorkerConfig
from .context import WorkerContext


class EpochSetter:
    """Sets the epoch of one worker's dataset or sampler, or of a copy of it."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._epoch = EpochStart()
        self._set_apart: Collection[str] = ()

    def begin(self, epoch: EpochStart, set_apart: Collection[str]) -> None:
        """Prepare for `epoch`. `set_apart` names the dataset's generators that `worker_init_fn` has seeded or made."""
        self._epoch = epoch
        self._set_apart = set_apart

    def write(
        self, user: UserState, epoch: int | None, part_epochs: dict[str, int], again: Collection[str] = ()
    ) -> None:
        """Call `user.write_epoch` with these arguments, under the random numbers of the script's `set_epoch`."""
        with contextlib.ExitStack() as stack:
            # Usually every object has its number already. So set the generators only once a call is about to be made.
            drawing = functools.cache(lambda: stack.enter_context(self._drawing(user.private)))

            def before_call(name: str) -> None:
                if set_generators_for := drawing():
                    set_generators_for(name)

            user.write_epoch(epoch, part_epochs, again, before_call)

    def restore(self, user: UserState, epoch: int | None, part_epochs: dict[str, int]) -> None:
        """Give the objects that have an `epoch` attribute the numbers that a snapshot has for them.

        A stream without that attribute may draw in its `set_epoch`, and then call that of a transform which has one.
        Called alone, the transform would draw other numbers. So if the snapshot is from the epoch that is
        starting, every call of that epoch is repeated.
        """
        start = self._epoch
        shown = user.parts.read_epochs()
        stale = {path: number for path, number in part_epochs.items() if shown.get(path) != number}
        is_of_starting_epoch = stale.items() <= start.part_epochs.items()
        if stale and is_of_starting_epoch and start.before_set_epoch:
            self.write(user, start.dataset_epoch, start.part_epochs)
        self.write(user, epoch, part_epochs)

    def align_counters(self, user: UserState, config: WorkerConfig) -> None:
        """Before an epoch's `iter()`, have a library's stream that counts its own epochs take the loader's number.

        In an epoch that began under checkpoint format 1 to 3, a new copy of such a stream always counted from 0.
        """
        is_new_copy = not (config.carries_over or user.is_shared)
        epoch = self._epoch
        if config.role == "dataset" and not (is_new_copy and epoch.has_old_read_rules):
            was_set = epoch.dataset_epoch is not None or bool(epoch.part_epochs)
            user.adapters.align_epochs(epoch.number, is_new_copy, was_set)

    @contextlib.contextmanager
    def _drawing(self, private: PrivateGenerators) -> Iterator[BeforeCall | None]:
        context, recorded = self._context, self._epoch.before_set_epoch
        if context.main is not None:  # There are no workers, or this runs a sampler.
            with as_recorded(recorded, private) if recorded else contextlib.nullcontext() as before_call:
                yield before_call
            return
        if not (context.global_names or self._epoch.trainer_waits):
            # A worker thread shares the global generators with the script, which may be drawing from them now.
            yield None
            return
        with contextlib.ExitStack() as stack:
            generators = context.ambient_generators() if context.global_names else WorkerGenerators()
            if not context.global_names:  # Other threads must not see the change, and the script must get all back.
                stack.enter_context(GLOBAL_GENERATORS_LOCK)
                stack.enter_context(generators.kept())
            seed = derive_seed(context.seed, "set_epoch", self._epoch.number)
            yield stack.enter_context(as_in_the_trainer(recorded, seed, generators, private, self._set_apart))
