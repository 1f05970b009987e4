"""All the randomness of one iterator in the main process.

There are three kinds of generator:

| kind    | what it is                                      | who keeps it                                  |
|---------|-------------------------------------------------|-----------------------------------------------|
| global  | `random`'s, NumPy's and torch's                 | `DataGenerators`; there is none under `seed=` |
| given   | passed as `generator=` to the loader or sampler | `GivenGenerators`                             |
| private | found inside the dataset or the sampler         | `MainPrivateGenerators`                       |

Given and private generators are *held*: they are objects that the user holds, so all iterators of a loader share them.
They have the states of the iterator that `state_dict()` describes. Any other open iterator stores its own in `parked`:

    outer = iter(loader)
    next(outer)
    inner = iter(loader)   # `inner` gets a copy of `outer`'s `MainRng`, and `outer` stores its states in `parked`.
    next(inner)            # This advances the held generators.
    next(outer)            # `outer`'s states are written back for this batch, so `inner`'s draws do not affect it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

import torch

from ...checkpoint.cuda_generator import CUDA, TrainersCudaGenerator
from ...checkpoint.generators import (
    GLOBAL_NAMES,
    GeneratorSet,
    States,
    TorchGenerator,
    WorkerGenerators,
    derive_seed,
    is_private,
)
from ...checkpoint.records import RngState, SetEpochCall, new_record
from ...introspection.probing import attribute
from ..settings import Settings
from ..user_state.private_generators import MainPrivateGenerators
from ..user_state.set_epoch_draws import BeforeCall, borrowed, record_of
from .data import DataGenerators
from .program import ProgramSide, ProgramSnapshot

T = TypeVar("T")
U = TypeVar("U")

_NO_SWAP = contextlib.nullcontext()


class MainRng:
    """Holds one iterator's random generators in the main process, and saves and restores them.

    The sampler draws from them, and so does the dataset if `num_workers=0`. `saved()` returns enough to repeat every
    later draw of the loader, and draws nothing itself.
    """

    def __init__(self, settings: Settings, private: MainPrivateGenerators) -> None:
        self.private = private
        self.given = GivenGenerators()
        self.cuda = TrainersCudaGenerator()  # The model shares it, so `read`, `write` and `saved` leave it out.
        # This iterator's copies of the global generators. None under `seed=`, where draws derive from that seed.
        self.data = DataGenerators(ProgramSide()) if settings.seed is None else None
        # Whether `seed=` also seeds the generators inside the dataset. False if the run was resumed from a checkpoint
        # of format 1, whose loader did not seed them.
        self.seeds_private = True
        # This iterator's states of the generators in users' objects, while another iterator is drawing from them.
        self.parked: States | None = None
        self._seed = settings.seed
        self._thread = threading.get_ident()  # the thread that built the loader
        self._salt = 0  # mixed into the workers' seeds on a rank that has loaded another rank's state
        self._loaded: States = {}  # the generators' states in the last loaded checkpoint
        # The last `set_epoch` call: whether there was one, its epoch, and the earlier states of the generators that it
        # drew from. With those, a repeat of the call can draw the same numbers.
        self._last_set_epoch: tuple[bool, int, States] = False, 0, {}
        # The `set_epoch` call for the current epoch, if it drew numbers and the script has already set the next epoch.
        self._earlier_set_epoch: SetEpochCall | None = None
        self._before_resume: _BeforeResume | None = None
        self._last = RngState()  # the last result of `current_state`, which most batches can reuse
        self.bind(settings)

    def bind(self, settings: Settings) -> None:
        """Register the `generator=` of the loader and of each sampler, which the user may have replaced."""
        self.given.add("generator", settings.generator)
        for name, sampler in settings.samplers.items():
            self.given.add(f"{name}.generator", attribute(sampler, "generator"))

    # Several iterators:

    def fork(self) -> MainRng:
        """Return a copy for a new iterator. Global generators' states are copied, and users' generators are shared."""
        forked = object.__new__(MainRng)
        vars(forked).update(vars(self))
        forked.data = self.data and self.data.fork()
        forked.parked = None
        return forked

    def set_apart(self, salt: int) -> None:
        """Reseed all generators, so that an extra loop over the loader does not repeat an epoch's draws.

        This also reseeds the generators in users' objects, which all iterators share. So any other open iterator must
        first save its states with `park`.
        """
        if self.data is not None:
            self.data.set_apart(salt)
        for name, generator in self.given.objects.items():
            generator.manual_seed(derive_seed(salt, name, generator.initial_seed()))
        self.private.seed_all(salt)

    def park(self) -> None:
        """Remember the states of the generators in users' objects, before another iterator uses them."""
        self.parked = self.read_held()

    def discard_parked(self) -> None:
        """Forget what `park` remembered, because no other iterator has run after all."""
        self.parked = None

    def unpark(self) -> None:
        """Write the states that `park` remembered back into the generators in users' objects."""
        parked = self.parked
        if parked is not None:
            self._write_held(parked)
            self.parked = None

    def snapshot_program(self) -> ProgramSnapshot | None:
        """Return a snapshot of the real global generators, which the script draws from, for `restore_program`."""
        return None if self.data is None else self.data.program.moment()

    def restore_program(self, moment: ProgramSnapshot | None) -> None:
        """Undo what the loader has done to the real global generators since the snapshot `moment`."""
        if self.data is not None and moment is not None:
            self.data.program.return_to(moment)

    # Drawing:

    def run(self, action: Callable[[T], U], argument: T) -> U:
        """Call `action(argument)`, such as a sampler's step, with this iterator's states in the global generators."""
        return action(argument) if self.data is None else self.data.run(action, argument)

    def swapped_in(
        self, states: States | None = None, is_needed: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the global generators have `states`, or else this iterator's. Draws are discarded.

        It is for user code that may read or set the generators without making a batch, such as a dataset's
        `state_dict()`.
        """
        data = self.data
        return data.program.swapped_in(states or data.own) if is_needed and data is not None else _NO_SWAP

    def draw(self, make: Callable[[torch.Generator], T], given: torch.Generator | None) -> tuple[T, bytes]:
        """Make one of the draws of torch's loader, such as a shuffle, by calling `make(generator)`.

        The generator is `given`, the user's `generator=`, or else this iterator's copy of torch's global one. Returns
        the result, and the generator state from which `make` would give the same result again.
        """
        if self.data is not None and (given is None or given is torch.default_generator):
            return self.data.draw(make)
        assert given is not None
        before = TorchGenerator(given).read()
        return make(given), before

    def salted(self, seed: int) -> int:
        """Return the workers' base `seed`, altered if this rank loaded another's state, so that the two draw apart."""
        return derive_seed(seed, self._salt) if self._salt else seed

    @property
    def may_have_drawn(self) -> bool:
        """Whether the sampler and the dataset may share a generator: a `generator=`, or a global one already in use."""
        return bool(self.given.objects or (self.data and (self.data.notes.drawn or self.data.notes.shared)))

    # Epochs:

    def take_up_seeding(self, is_new_epoch: bool) -> None:
        if self.data is not None:
            self.data.take_up_seeding(is_new_epoch)

    def run_set_epoch(self, set_epoch: Callable[[int, BeforeCall], None], epoch: int, is_saved_call: bool) -> States:
        """Call `set_epoch(epoch)` under this iterator's generators, and return the old states of any it draws from.

        A `set_epoch` may draw the epoch's order. If a resumed script repeats the saved run's last call
        (`is_saved_call`), the generators are first set to their states before that call, to draw the same order.
        Under `seed=`, the global generators are seeded for the call, alike on all ranks. That is skipped on a thread
        that did not build the loader, since the model may be drawing from them at the same time.
        """
        _, last_epoch, before_last = self._last_set_epoch
        before_objects: dict[str, States] = {}

        def note_states(name: str) -> None:
            before_objects[name] = WorkerGenerators().read() | self.private.read() | self.cuda.read()

        with contextlib.ExitStack() as stack:
            if is_saved_call and epoch == last_epoch:
                self.write(before_last)
                if CUDA in before_last:  # The script has restored this one itself, to its state after the saved call.
                    stack.enter_context(self.cuda.kept())
                    self.cuda.write(before_last)
            read_globals = self._read_own
            if self._seed is not None and threading.get_ident() == self._thread:
                seed = derive_seed(self._seed, epoch, "set_epoch")
                read_globals = stack.enter_context(borrowed(WorkerGenerators(), {}, seed)).read
            before = read_globals() | self.private.read() | self.cuda.read()
            self.run(lambda _: set_epoch(epoch, note_states), None)
            after = read_globals() | self.private.read() | self.cuda.read()
        moved = record_of(before, before_objects, after)
        if before_last and epoch != last_epoch and self._earlier_set_epoch is None:
            self._earlier_set_epoch = SetEpochCall(last_epoch, before_last)
        self._last_set_epoch = True, epoch, moved
        return moved

    def before_set_epoch(self, epochs: Collection[int]) -> States:
        """Return the states, from before the call, of the generators that `set_epoch` drew from for one of `epochs`."""
        _, epoch, before = self._last_set_epoch
        if epoch in epochs:
            return before
        earlier = self._earlier_set_epoch
        return earlier.before if earlier and earlier.epoch in epochs else {}

    def begin_epoch(self, is_first: bool, is_nested: bool) -> None:
        self._earlier_set_epoch = None
        self.private.expect(None)
        self.private.claim()
        if self.data is not None:
            self.data.begin_epoch(is_first, is_nested)

    def resume_epoch(self) -> None:
        """Set the generators to their loaded states, just before a loaded epoch goes on.

        The states that this overwrites are remembered. If the epoch turns out to have no batch left, `pass_over_epoch`
        or `undo_resume` needs them back.
        """
        if self._before_resume is None:
            before = self.read()
            moved = [name for name in before.keys() - self.given.objects if before[name] != self._loaded.get(name)]
            self._before_resume = _BeforeResume(before, [*moved, *self.given.freshly_seeded()])
        self.write(self._states_for_resume())
        self.private.claim()

    def pass_over_epoch(self) -> None:
        """Go on as if the checkpoint had been saved after the loaded epoch, which turned out to have no batch left.

        If the script has seeded a generator since the load, that was meant for the next epoch. `resume_epoch` overwrote
        the seeded state, so it is written back here.
        """
        before = self._before_resume
        if before is not None:
            self._loaded = self.read()
            self.write({name: before.generators[name] for name in before.seeded})
            self._before_resume = None

    def undo_resume(self) -> None:
        """Undo `resume_epoch`, because the epoch was only tried to see whether it had a batch left."""
        before = self._before_resume
        if before is not None:
            self.write(before.generators)
            self._before_resume = None

    # Fetches:

    def before_fetch(self) -> RngState:
        """Return the generators' state before the next batch, which is what a save during the fetch will record.

        If the script has seeded a global generator, the seeded state is first written to this iterator's copy of it.
        """
        if self.data is not None:
            self.data.take_up_seeding_at_step()
        return self.current_state()

    def current_state(self) -> RngState:
        """Return the generators' current state, without checking whether the script has seeded a global one.

        This runs for every batch, so it returns its last result again if nothing has changed.
        """
        data = self.data
        last = self._last
        held = self.private.read(only_known=True)
        if self.given.objects:
            held |= self.given.read()
        if data is None:
            return self._state(held, None)
        if held or last.generators is not data.own or last.data is not data.notes:
            last = self._last = self._state(data.own | held if held else data.own, data.notes_to_save())
        return last

    def rewind(self, before: RngState) -> None:
        """Go back to a state from `before_fetch`, to repeat a fetch that failed or was interrupted."""
        self.write(before.generators)
        if self.data is not None and before.data is not None:
            self.data.rewind_order_generator(before.data)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undo the block's draws afterwards: from the global generators, our copies of them, and users' generators."""
        held = self.read_held()
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.cuda.kept())
            undo.callback(self._write_held, held)
            undo.callback(self.private.load, held)
            if self.data is not None:
                self.data.restore_on_exit(undo)
            yield

    # Checkpoints:

    def saved(self, is_new_epoch: bool) -> RngState:
        """Return the state for a checkpoint. `is_new_epoch` says that the next batch will begin an epoch."""
        held = self.parked
        if held is None:
            held = self.given.read() | self.private.read(only_known=True)
        if self.data is None:
            return self._state(held, None)
        own, notes = self.data.saved(is_new_epoch)
        return self._state(own | held, notes)

    def saved_for_resume(self) -> RngState:
        """Return the state to save between a load and its first batch: the one that `resume_epoch` will set."""
        saved = self.saved(is_new_epoch=False)
        return saved._replace(generators=saved.generators | self._states_for_resume())

    def load(self, state: RngState, state_dict: object) -> None:
        """Continue from `state`. `state_dict` is the dict that the user has loaded, or None for an internal load."""
        # The saved run may have passed a separate `generator=`, where this run passes torch's global one. Then this
        # iterator's copy of the global one must continue from that separate generator's saved state.
        if given := state.generators.get(self.given.global_name or ""):
            generators = state.generators | {"torch": given}
            state = state._replace(generators=generators, data=state.data and state.data._replace(order_generator=None))
        self.given.write(state.generators)
        self.private.load(state.generators)
        self.private.note_load()
        if self.data is not None:
            self.data.load(state.generators, state.data, state_dict)
        self.load_records(state)
        self._loaded = state.generators
        self._salt = state.salt
        self._before_resume = None

    def read(self) -> States:
        """Return this iterator's states of the global generators, and those of the generators in users' objects."""
        return self._read_own() | self.read_held()

    def load_records(self, state: RngState) -> None:
        """Take from `state` what its `set_epoch` calls drew, and whether `seed=` seeds the dataset's own generators.

        No generator changes. That is enough to make a batch of the saved epoch again.
        """
        self.seeds_private = state.seeds_private
        self._last_set_epoch = state.has_set_epoch, state.set_epoch_number, state.before_set_epoch
        self._earlier_set_epoch = state.earlier_set_epoch

    def read_held(self) -> States:
        """Return the states of the generators that were passed as `generator=`, or are inside users' objects."""
        return self.given.read() | self.private.read()

    def write(self, states: States) -> None:
        """Set the generators that `states` names: those in users' objects, and our copies of the global ones.

        The global generators themselves, which the model draws from, are never touched.
        """
        self._write_held(states)
        if self.data is not None:
            self.data.write(states)

    def _read_own(self) -> States:
        return {} if self.data is None else self.data.own

    def _write_held(self, states: States) -> None:
        self.given.write(states)
        self.private.write(states)

    def _state(self, generators: States, notes: object) -> RngState:
        set_epochs = *self._last_set_epoch, self._earlier_set_epoch
        return new_record(RngState, (generators, notes, self._salt, self.seeds_private, *set_epochs))

    def _states_for_resume(self) -> States:
        """Return the loaded generator states that must be written again before a loaded epoch goes on.

        Since the load, the script or its `set_epoch` may have seeded generators as for an epoch's start, although this
        epoch is half done. But generators that other code shares must not be rewound. So two kinds are left out: a
        generator inside the dataset or sampler that another loader has used since the load, and a `generator=` that
        has not just been seeded.
        """
        names = set(filter(is_private, self._loaded)) - self.private.claimed_by_others()
        names.update(GLOBAL_NAMES, self.given.freshly_seeded())
        return {name: state for name, state in self._loaded.items() if name in names}


class GivenGenerators(GeneratorSet):
    """The generators that were passed as `generator=` to the loader and to its samplers."""

    def __init__(self) -> None:
        super().__init__({})
        self.objects: dict[str, torch.Generator] = {}
        # If a `generator=` is torch's global one, as with `generator=torch.manual_seed(0)`: its name, such as
        # "sampler.generator". It is not put in `objects`, since `DataGenerators` keeps a copy of it for each iterator.
        self.global_name: str | None = None

    def add(self, name: str, generator: object) -> None:
        if generator is torch.default_generator:
            self.global_name = self.global_name or name
        elif isinstance(generator, torch.Generator) and all(generator is not known for known in self.objects.values()):
            self.objects[name] = generator
            self.members[name] = TorchGenerator(generator)

    def freshly_seeded(self) -> list[str]:
        return [name for name, each in self.objects.items() if TorchGenerator(each).is_freshly_seeded()]


class _BeforeResume(NamedTuple):
    """The generators just before `MainRng.resume_epoch` set them to their loaded states."""

    generators: States
    seeded: list[str]  # the ones that the script or `set_epoch` had seeded since the load
