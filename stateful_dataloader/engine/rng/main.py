"""All the randomness of one iterator in the main process.

| generators                                   | whose they are                                                |
|----------------------------------------------|---------------------------------------------------------------|
| `random`, NumPy's and torch's                | the data has its own, unless `seed=` leaves it no use for any |
| *given* as `generator=`, also to a sampler   | the program can reach them too                                |
| *private* to the dataset or the sampler      | likewise                                                      |

The last two are *held*: they are users' objects, which stand where the iterator that the state follows has left them.
Any other iterator keeps its states `parked`, and has them written in only for its own steps.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch

from ...checkpoint.generators import GLOBAL_NAMES, GeneratorSet, States, TorchGenerator, derive_seed, is_private
from ...checkpoint.records import RngState, new_record
from ...introspection.probing import attribute
from ..settings import Settings
from ..user_state.private_generators import MainPrivateGenerators
from .data import DataGenerators
from .program import ProgramMoment, ProgramSide

T = TypeVar("T")
U = TypeVar("U")

_AS_IT_IS = contextlib.nullcontext()


class GivenGenerators(GeneratorSet):
    """Those of the loader and its samplers. `generator=torch.manual_seed(0)` gives torch's global one."""

    def __init__(self) -> None:
        super().__init__({})
        self.objects: dict[str, torch.Generator] = {}
        self.global_name: str | None = None  # under which torch's global one was given. The data has its own.

    def give(self, name: str, generator: object) -> None:
        if generator is torch.default_generator:
            self.global_name = self.global_name or name
        elif isinstance(generator, torch.Generator) and all(generator is not known for known in self.objects.values()):
            self.objects[name] = generator
            self.members[name] = TorchGenerator(generator)

    def freshly_seeded(self) -> list[str]:
        return [name for name, each in self.objects.items() if TorchGenerator(each).is_freshly_seeded()]


class _BeforeResume(NamedTuple):
    """What trying a loaded epoch can change."""

    generators: States
    seeded: list[str]  # those that have been seeded since the load, by the program or by `set_epoch`


class MainRng:
    """`saved()` holds enough to make every later draw of the loader's the same again, and draws nothing itself."""

    def __init__(self, settings: Settings, private: MainPrivateGenerators) -> None:
        self.private = private
        self.given = GivenGenerators()
        self.data = DataGenerators(ProgramSide()) if settings.seed is None else None
        self.seeds_private = True
        self.parked: States | None = None
        self._salt = 0
        self._loaded: States = {}
        self._named_epoch = 0
        self._before_naming: States = {}
        self._before_resume: _BeforeResume | None = None
        self._last = RngState()  # that `before_fetch` gave, which most fetches can share
        self.bind(settings)

    def bind(self, settings: Settings) -> None:
        """Take up the generators of the loader and its samplers, which may have been swapped since."""
        self.given.give("generator", settings.generator)
        for name, sampler in settings.samplers.items():
            self.given.give(f"{name}.generator", attribute(sampler, "generator"))

    # One for each iterator:

    def fork(self) -> MainRng:
        twin = object.__new__(MainRng)
        vars(twin).update(vars(self))
        twin.data = self.data and self.data.fork()
        twin.parked = None
        return twin

    def set_apart(self, salt: int) -> None:
        """For a pass that is no epoch, while its held generators are written in."""
        if self.data is not None:
            self.data.set_apart(salt)
        for name, generator in self.given.objects.items():
            generator.manual_seed(derive_seed(salt, name, generator.initial_seed()))
        self.private.seed_all(salt)

    def park(self) -> None:
        self.parked = self.read_held()

    def unpark(self) -> None:
        parked = self.parked
        if parked is not None:
            self._write_held(parked)
            self.parked = None

    def programs_moment(self) -> ProgramMoment | None:
        return None if self.data is None else self.data.program.moment()

    def return_programs_to(self, moment: ProgramMoment | None) -> None:
        if self.data is not None and moment is not None:
            self.data.program.return_to(moment)

    # Drawing:

    def run(self, action: Callable[[T], U], argument: T) -> U:
        """For any of the data's code."""
        return action(argument) if self.data is None else self.data.run(action, argument)

    def showing(self, states: States | None = None, is_needed: bool = True) -> contextlib.AbstractContextManager[None]:
        """For the data's code that only looks at the generators, as `state_dict()` may. It changes nothing."""
        return self.data.showing(states) if is_needed and self.data is not None else _AS_IT_IS

    def draw(self, make: Callable[[torch.Generator], T], given: torch.Generator | None) -> tuple[T, bytes]:
        """One of torch's own draws, from `generator=` if that was `given`. Also returns the state that it began at."""
        if self.data is not None and (given is None or given is torch.default_generator):
            return self.data.draw(make)
        assert given is not None
        before = TorchGenerator(given).read()
        return make(given), before

    def salted(self, seed: int) -> int:
        return derive_seed(seed, self._salt) if self._salt else seed

    @property
    def may_have_drawn(self) -> bool:
        """From a generator that a sampler and a dataset could share."""
        return bool(self.given.objects or (self.data and (self.data.notes.drawn or self.data.notes.shared)))

    # Epochs:

    def take_up_seeding(self, is_new_epoch: bool) -> None:
        if self.data is not None:
            self.data.take_up_seeding(is_new_epoch)

    def name_epoch(self, set_epoch: Callable[[int], None], epoch: int, is_loaded: bool) -> None:
        """`set_epoch` may draw an order. After a load it draws that again."""
        if is_loaded and epoch == self._named_epoch:
            self.write(self._before_naming)
        before = self._read_own() | self.private.read()
        self.run(set_epoch, epoch)
        after = self._read_own() | self.private.read()
        self._before_naming = {name: before[name] for name in before if after.get(name, before[name]) != before[name]}
        self._named_epoch = epoch if self._before_naming else 0

    def begin_epoch(self, is_first: bool, is_nested: bool) -> None:
        self.private.expect(None)
        self.private.go_on()
        if self.data is not None:
            self.data.begin_epoch(is_first, is_nested)

    def resume_epoch(self) -> None:
        """Before a loaded epoch goes on."""
        if self._before_resume is None:
            before = self.read()
            moved = [name for name in before.keys() - self.given.objects if before[name] != self._loaded.get(name)]
            self._before_resume = _BeforeResume(before, [*moved, *self.given.freshly_seeded()])
        self.write(self._to_resume_with())
        self.private.go_on()

    def pass_over_epoch(self) -> None:
        """The resumed epoch gives way to the next. Go on as if the checkpoint had been taken after its end."""
        before = self._before_resume
        if before is not None:
            self._loaded = self.read()
            self.write({name: before.generators[name] for name in before.seeded})
            self._before_resume = None

    def undo_resume(self) -> None:
        """The epoch was only tried, to see whether it had a batch left."""
        before = self._before_resume
        if before is not None:
            self.write(before.generators)
            self._before_resume = None

    # Fetches:

    def before_fetch(self) -> RngState:
        """Heeds the program's seeding, and gives what a checkpoint is to hold until a batch is delivered."""
        if self.data is not None:
            self.data.take_up_seeding_at_step()
        return self.as_it_stands()

    def as_it_stands(self) -> RngState:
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
        self.write(before.generators)
        if self.data is not None and before.data is not None:
            self.data.notes = self.data.notes._replace(order_generator=before.data.order_generator)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever is done meanwhile to these generators, or to the program's, is undone."""
        data = self.data
        held = self.read_held()
        with contextlib.ExitStack() as undo:
            undo.callback(self._write_held, held)
            undo.callback(self.private.load, held)
            if data is not None:
                undo.callback(vars(data).update, dict(vars(data)))
                undo.callback(vars(data.program).update, vars(data.program) | {"changes": data.program.changes.copy()})
                undo.callback(data.program.put_stand_ins_at, data.program.moment())
                undo.enter_context(data.program.generators.kept())
            yield

    # Checkpoints:

    def saved(self, is_new_epoch: bool) -> RngState:
        held = self.parked
        if held is None:
            held = self.given.read() | self.private.read(only_known=True)
        if self.data is None:
            return self._state(held, None)
        own, notes = self.data.saved(is_new_epoch)
        return self._state(own | held, notes)

    def saved_for_resume(self) -> RngState:
        """While a loaded epoch waits to go on: as `resume_epoch` will leave them."""
        saved = self.saved(is_new_epoch=False)
        return saved._replace(generators=saved.generators | self._to_resume_with())

    def load(self, state: RngState, origin: object) -> None:
        if given := state.generators.get(self.given.global_name or ""):  # The saved loader had held it as its own.
            generators = state.generators | {"torch": given}
            state = state._replace(generators=generators, data=state.data and state.data._replace(order_generator=None))
        self.given.write(state.generators)
        self.private.load(state.generators)
        self.private.note_load()
        if self.data is not None:
            self.data.load(state.generators, state.data, origin)
        self.seeds_private = state.seeds_private
        self._loaded = state.generators
        self._named_epoch = state.named_epoch
        self._before_naming = state.before_naming
        self._salt = state.salt
        self._before_resume = None

    def read(self) -> States:
        return self._read_own() | self.read_held()

    def read_held(self) -> States:
        return self.given.read() | self.private.read()

    def write(self, states: States) -> None:
        """The program's side of the global generators is never touched."""
        self._write_held(states)
        if self.data is not None:
            self.data.own = self.data.own | {name: states[name] for name in GLOBAL_NAMES.intersection(states)}

    def _read_own(self) -> States:
        return {} if self.data is None else self.data.own

    def _write_held(self, states: States) -> None:
        self.given.write(states)
        self.private.write(states)

    def _state(self, generators: States, notes: object) -> RngState:
        fields = generators, notes, self._salt, self.seeds_private, self._named_epoch, self._before_naming
        return new_record(RngState, fields)

    def _to_resume_with(self) -> States:
        """A loop or its `set_epoch` may have seeded them again, for the epoch that they are in the middle of."""
        names = set(filter(is_private, self._loaded)) - self.private.in_others_use()
        names.update(GLOBAL_NAMES, self.given.freshly_seeded())
        return {name: state for name, state in self._loaded.items() if name in names}
