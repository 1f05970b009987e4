"""The part of a load that cannot wait for the first batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ..checkpoint.generators import GLOBAL_NAMES, GlobalGenerators
from ..checkpoint.records import Checkpoint
from ..errors import StateError
from .assembly import Assembly
from .user_objects import UserObjects


def restore_objects(
    checkpoint: Checkpoint,
    chosen: dict[str, int],
    objects: UserObjects,
    assembly: Assembly,
    verify: Callable[[], None] | None = None,
) -> None:
    """Restore what lives in this process between epochs, so that the user can go on to change it.

    `chosen` are epochs that the user set before the load, which win over the saved ones. `verify` is called last.
    On failure all is put back. The program's generators stay as they are, whatever the objects' states hold.
    """
    state = checkpoint.state
    epochs_before = objects.epochs.upcoming()
    touched = (objects.dataset, objects.sampler) if state.finished or state.config.main_dataset_state else ()
    snapshots_before = [(user, user.try_capture()) for user in touched]
    private_before = objects.generators.read()
    with GlobalGenerators().kept():
        try:
            objects.generators.expect(checkpoint.rng.generators)
            objects.dataset.adapters.write_orders(checkpoint.shard_orders)
            objects.epochs.lift()
            objects.dataset.settle(state.config.main_dataset_state, present_generators=GLOBAL_NAMES)
            if state.finished:
                objects.epochs.write(state.config.object_epochs)
                assembly.restore_between_epochs(state)
            if verify is not None:
                if checkpoint.identity.first:  # The dataset's lists may follow its epoch.
                    objects.epochs.write(checkpoint.object_epochs)
                verify()
            objects.epochs.write(checkpoint.object_epochs | chosen)
        except Exception as error:
            if touched and objects.sampler.attributes is not None:
                objects.sampler.attributes.rewind()
            for user, snapshot in snapshots_before:
                with contextlib.suppress(Exception):
                    user.settle(snapshot)
            objects.epochs.write(epochs_before)
            objects.generators.load(private_before)
            objects.generators.expect(None)
            if isinstance(error, StateError | Warning):
                raise
            raise StateError(f"the dataset or the sampler refused its part of the state: {error!r}") from error
    objects.epochs.note()
