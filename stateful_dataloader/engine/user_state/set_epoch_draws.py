"""The random numbers that a user's `set_epoch` draws, as when it shuffles the dataset's list of files.

One `loader.set_epoch(3)` leads to several calls: on the script's dataset, on each persistent worker's copy, and again
after a load. All must draw the same numbers. Otherwise each would have an order of its own, and the epoch would repeat
some samples and lose others. So:

    the script's call    `MainRng.run_set_epoch` records the generators that it drew from, as they were before it.
    each repeat          runs with those states: `as_recorded` in the trainer, and `as_in_the_trainer` in a worker.

A repeat may leave objects out. If the dataset draws and then the sampler does, a repeat for the sampler alone must not
get the dataset's numbers. So the record also has the states from before such a later object's call:

    {"python": b"...", "<sampler>python": b"..."}
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

from ...checkpoint.cuda_generator import CUDA, TrainersCudaGenerator
from ...checkpoint.generators import States, WorkerGenerators, differing, is_freshly_seeded
from .private_generators import MainPrivateGenerators, PrivateGenerators

# Takes the name of the object whose `set_epoch` is about to be called.
BeforeCall = Callable[[str], None]

_AS_IT_IS = contextlib.nullcontext()


def record_of(before: States, before_objects: dict[str, States], after: States) -> States:
    """Return the record of one `loader.set_epoch`, from the generators' states before it, during it and after it."""
    recorded = {name: state for name, state in before.items() if after.get(name, state) != state}
    # An object needs no state of a generator that nothing had drawn from before it, or that nothing drew from later.
    later = {
        f"<{owner}>{name}": states[name]
        for owner, states in before_objects.items()
        for name in recorded
        if states.get(name, before[name]) not in (before[name], after[name])
    }
    return recorded | later


def _setter_for_objects(recorded: States, *writes: Callable[[States], None]) -> BeforeCall:
    """Return a function that passes each of `writes` the states that were recorded before one object's call."""
    later = {key: state for key, state in recorded.items() if key.startswith("<")}

    def before_call(owner: str) -> None:
        prefix = f"<{owner}>"
        states = {key.removeprefix(prefix): state for key, state in later.items() if key.startswith(prefix)}
        for write in writes if states else ():
            write(states)

    return before_call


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
def as_recorded(recorded: States, private: MainPrivateGenerators | PrivateGenerators) -> Iterator[BeforeCall]:
    """Have a repeated `set_epoch` in the trainer's process draw from the `recorded` states, leaving no trace."""
    cuda = TrainersCudaGenerator()
    generators = WorkerGenerators()
    with borrowed(generators, recorded), private.kept(), cuda.kept() if CUDA in recorded else _AS_IT_IS:
        private.write(recorded)
        cuda.write(recorded)
        yield _setter_for_objects(recorded, generators.write, private.write, cuda.write)


@contextlib.contextmanager
def as_in_the_trainer(
    recorded: States, seed: int, generators: WorkerGenerators, private: PrivateGenerators, set_apart: Collection[str]
) -> Iterator[BeforeCall]:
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
        yield _setter_for_objects(recorded, generators.write, private.write)
        after = generators.read()
    # The global generators have just been restored. But if `set_epoch` ended by seeding one, as with
    # `random.seed(epoch)`, the user wants the samples to draw from that seed, so apply it again.
    moved = differing(after, before)
    generators.write({name: after[name] for name in moved if is_freshly_seeded(name, after[name])})
    # The generators that the dataset holds now have the states that the trainer's had after `set_epoch`. Restore this
    # worker's own state for any that `set_epoch` did not draw from, or that `worker_init_fn` seeded.
    now = private.read()
    private.write({name: own[name] for name in own if name in set_apart or now.get(name) == recorded[name]})
