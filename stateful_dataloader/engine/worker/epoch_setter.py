"""Calls `set_epoch` for a worker: as its epoch begins, and whenever a restore needs the dataset at another number.

A persistent stream that resumes at the start of epoch 3 first replays the end of epoch 2:

    setter.write(user, 2, {})     # for that replay
    setter.write(user, 3, {})     # If `set_epoch` shuffles, this must give the order that the script's call drew.

So every call runs with the random numbers of the script's own call. See `user_state/set_epoch_draws.py`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from ...checkpoint.generators import WorkerGenerators, derive_seed
from ..messages import EpochStart
from ..pools.threads import GLOBAL_GENERATORS_LOCK
from ..user_state.private_generators import PrivateGenerators
from ..user_state.set_epoch_draws import as_in_the_trainer, as_recorded
from ..user_state.state import UserState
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
        if (epoch is not None or part_epochs) and not user.is_shared:
            with self._drawing(user.private):
                user.write_epoch(epoch, part_epochs, again)

    @contextlib.contextmanager
    def _drawing(self, private: PrivateGenerators) -> Iterator[None]:
        context, recorded = self._context, self._epoch.before_set_epoch
        seed = derive_seed(context.seed, "set_epoch", self._epoch.number)
        if context.main is not None:  # There are no workers, or this runs a sampler.
            with as_recorded(recorded, private) if recorded else contextlib.nullcontext():
                yield
        elif context.global_names:
            with as_in_the_trainer(recorded, seed, context.ambient_generators(), private, self._set_apart):
                yield
        elif self._epoch.trainer_waits:
            # A worker thread shares the global generators with the script. So it may set them only while the script is
            # waiting for it to start, and must put them all back.
            shared = WorkerGenerators()
            with (
                GLOBAL_GENERATORS_LOCK,
                shared.kept(),
                as_in_the_trainer(recorded, seed, shared, private, self._set_apart),
            ):
                yield
        else:
            yield
