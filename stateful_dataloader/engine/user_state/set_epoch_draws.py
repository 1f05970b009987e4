"""The random numbers that a user's `set_epoch` draws, as when it shuffles the dataset's list of files.

One `loader.set_epoch(3)` leads to several calls: on the script's dataset, on each persistent worker's copy, and again
after a load. All must draw the same numbers. Otherwise each would have an order of its own, and the epoch would repeat
some samples and lose others. So:

    the script's call    `MainRng.run_set_epoch` records the generators that it drew from, as they were before it.
    each repeat          runs with those states: `as_recorded` in the trainer, and `as_in_the_trainer` in a worker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from ...checkpoint.cuda_generator import CUDA, TrainersCudaGenerator
from ...checkpoint.generators import States, WorkerGenerators, differing, is_freshly_seeded
from .private_generators import MainPrivateGenerators, PrivateGenerators

_AS_IT_IS = contextlib.nullcontext()


@contextlib.contextmanager
def borrowed(generators: WorkerGenerators, recorded: States, seed: int | None = None) -> Iterator[WorkerGenerators]:
    """Set the global `generators` to their `recorded` states for the block, and the others from `seed`, if given.

    A generator that is not set is not restored either, since the model may be drawing from it on another thread.
    """
    with generators.kept(generators.members.keys() & recorded.keys() if seed is None else None):
        if seed is not None:
            generators.seed(seed)
        generators.write(recorded)
        yield generators


@contextlib.contextmanager
def as_recorded(recorded: States, private: MainPrivateGenerators | PrivateGenerators) -> Iterator[None]:
    """Have a repeated `set_epoch` in the trainer's process draw from the `recorded` states, leaving no trace."""
    cuda = TrainersCudaGenerator()
    with borrowed(WorkerGenerators(), recorded), private.kept(), cuda.kept() if CUDA in recorded else _AS_IT_IS:
        private.write(recorded)
        cuda.write(recorded)
        yield


@contextlib.contextmanager
def as_in_the_trainer(
    recorded: States, seed: int, generators: WorkerGenerators, private: PrivateGenerators, set_apart: Collection[str]
) -> Iterator[None]:
    """Make a worker's `set_epoch` draw the same numbers as the call in the main process did.

    Afterwards the generators are as in a new worker that was started after that call.

    Args:
        recorded: The states, from before the main process's call, of the generators that it drew from.
        seed: Seeds each global generator that has no recorded state. It is the same in all workers, so they agree.
        generators: The global ones.
        private: The generators that the worker's dataset holds.
        set_apart: The names of the generators in `private` that `worker_init_fn` has seeded or created.
    """
    own = {name: state for name, state in private.read().items() if recorded.get(name, state) != state}
    with borrowed(generators, recorded, seed):
        private.write({name: recorded[name] for name in own})
        before = generators.read()
        yield
        after = generators.read()
    # The global generators have just been restored. But if `set_epoch` ended by seeding one, as with
    # `random.seed(epoch)`, the user wants the samples to draw from that seed, so apply it again.
    moved = differing(after, before)
    generators.write({name: after[name] for name in moved if is_freshly_seeded(name, after[name])})
    # The generators that the dataset holds now have the states that the trainer's had after `set_epoch`. Restore this
    # worker's own state for any that `set_epoch` did not draw from, or that `worker_init_fn` seeded.
    now = private.read()
    private.write({name: own[name] for name in own if name in set_apart or now.get(name) == recorded[name]})
