"""Random generators read and written as bytes, cheaply enough to do for every batch."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import hashlib
import json
import random
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from . import generator_memory
from .generator_memory import KEY_BYTES, SPARE, WORDS, window

States = dict[str, bytes]
Names = frozenset[str]

GLOBAL_NAMES = frozenset({"python", "numpy", "torch"})

_numpy_random: Any = np.random  # some releases leave `get_bit_generator` out of their type stubs
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_JSON = json.JSONEncoder(default=lambda value: value.tolist(), check_circular=False)
_WORD = struct.Struct("<I")
_TAIL = struct.Struct("<i?d")  # of NumPy's state: the position, whether a Gaussian is held over, and its value
_SPARE_AS_SAVED = struct.Struct("<?d")
_CHILDREN = 1 << 31  # half of what a `SeedSequence` can count
_TORCH_HEAD = 24  # bytes of its state that hold the seed and the position
_SEEDED_BY_ARRAY = 0x80000000  # the first word that such seeding leaves


def is_private(name: str) -> bool:
    """The name of a generator that a user's object holds is its path there, a colon and its kind."""
    return ":" in name


def derive_seed(*parts: int | str) -> int:
    """63 bits that depend on every part, so that (seed, epoch + 1) is nothing like (seed + 1, epoch)."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def epoch_seed(seed: int | None, epoch: int) -> int | None:
    """What `seed=` becomes for one epoch."""
    return None if seed is None else derive_seed(seed, epoch)


def draw_seed(generator: torch.Generator) -> int:
    """The draw that torch's loader and samplers make for a seed."""
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))


def generator_at(state: bytes, device: torch.device | str = "cpu") -> torch.Generator:
    generator = TorchGenerator(torch.Generator(device))
    generator.write(state)
    return generator.generator


class Generator(Protocol):
    """Writing what was read makes it give the same numbers again."""

    def read(self) -> bytes: ...

    def write(self, state: bytes) -> None: ...


class Seedable(Protocol):
    """The same, for one that a user's object holds."""

    def read(self) -> bytes: ...

    def write(self, state: bytes) -> None: ...

    def seed(self, seed: int) -> None: ...


class TorchGenerator:
    """Any of torch's, the global one included. It keeps no copy, so a read is always of the present state."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def read(self) -> bytes:
        state = self.generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)  # `.numpy()` would go through torch's dispatcher

    def write(self, state: bytes) -> None:
        self.generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def is_freshly_seeded(self) -> bool:
        return self.read() == _fresh_state(self.generator.device, self.generator.initial_seed())


@functools.lru_cache(maxsize=8)
def _fresh_state(device: torch.device | str, seed: int) -> bytes:
    return TorchGenerator(torch.Generator(device).manual_seed(seed)).read()


class PythonGenerator:
    """By default the one behind the `random` module. A state is its words, its position, and any spare Gaussian."""

    def __init__(self, instance: random.Random | None = None) -> None:
        self._given = instance
        self._instance: Any = random.getstate.__self__ if instance is None else instance  # type: ignore[attr-defined]
        self.memory = generator_memory.of_python(self._instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given,)  # A copy must look at the real memory too.

    def read(self) -> bytes:
        if self.memory is None:
            state = array.array("I", random.Random.getstate(self._instance)[1]).tobytes()
        else:
            raw = self.memory.raw
            state = raw[4:] + raw[:4]
        spare = self._instance.gauss_next
        return state if spare is None else state + struct.pack("<d", spare)

    def write(self, state: bytes) -> None:
        [position] = _WORD.unpack_from(state, KEY_BYTES)
        spare = struct.unpack_from("<d", state, KEY_BYTES + 4)[0] if len(state) > KEY_BYTES + 4 else None
        if self.memory is None or position > WORDS:  # which this refuses
            random.Random.setstate(self._instance, (3, tuple(array.array("I", state[: KEY_BYTES + 4])), spare))
        else:
            self.memory.raw = state[KEY_BYTES : KEY_BYTES + 4] + state[:KEY_BYTES]
            self._instance.gauss_next = spare

    def seed(self, seed: int) -> None:
        random.Random.seed(self._instance, seed)


class NumpyGenerator:
    """A `RandomState`, by default that of `np.random`. A state is its words and `_TAIL`, or else JSON."""

    def __init__(self, instance: np.random.RandomState | None = None) -> None:
        self._given = instance
        self._instance: Any = _numpy_random.get_state.__self__ if instance is None else instance
        self._bits: Any = None
        self._find_memory()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given,)

    def read(self) -> bytes:
        if self._instance._bit_generator is not self._bits:
            self._find_memory()
        if self.memory is not None:
            words, spare = self.memory
            return words.raw + _SPARE_AS_SAVED.pack(*SPARE.unpack_from(spare))
        if type(self._bits) is not np.random.MT19937:
            return _as_json(self._instance.get_state(legacy=False))
        _, key, *tail = self._instance.get_state()
        return bytes(key.tobytes() + _TAIL.pack(*tail))

    def write(self, state: bytes) -> None:
        if len(state) != KEY_BYTES + _TAIL.size:
            full = json.loads(state)
            self._use_bit_generator(full["bit_generator"])
            self._instance.set_state(full)
            return
        if self.memory is None or self._instance._bit_generator is not self._bits:
            self._use_bit_generator("MT19937")
        position, has_spare, spare = _TAIL.unpack_from(state, KEY_BYTES)
        if not 0 <= position <= WORDS:
            raise ValueError(f"a generator's position must be from 0 to {WORDS}, got {position}")
        if self.memory is None:
            key: Any = array.array("I", state[:KEY_BYTES]).tolist()  # NumPy reads a list faster than an array
            self._instance.set_state(("MT19937", key, position, has_spare, spare))
        else:
            self.memory[0].raw = state[: KEY_BYTES + 4]
            SPARE.pack_into(self.memory[1], 0, has_spare, spare)

    def seed(self, seed: int) -> None:
        bits = self._instance._bit_generator
        if type(bits) is np.random.MT19937:
            self._instance.seed(seed >> 31)  # torch uses the low bits, with the same algorithm
        else:
            self._instance.set_state(type(bits)(seed).state | {"has_gauss": 0, "gauss": 0.0})

    def _find_memory(self) -> None:
        self._bits = self._instance._bit_generator
        self.memory = generator_memory.of_numpy(self._instance, self._bits)

    def _use_bit_generator(self, name: str) -> None:
        if self._given is None and type(self._instance._bit_generator).__name__ != name:
            _numpy_random.set_bit_generator(make_bit_generator(name))
        self._find_memory()


class Spawner:
    """A `SeedSequence` of NumPy's. Each `spawn()` depends on how many children it has had."""

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def read(self) -> bytes:
        return _as_json(self._sequence.state)

    def write(self, state: bytes) -> None:
        if state != self.read():
            self._sequence.__init__(**json.loads(state))  # Its attributes cannot be set in any other way.

    def seed(self, seed: int) -> None:
        """Only the count, since a program may use the entropy as a constant."""
        self._sequence.__init__(**self._sequence.state | {"n_children_spawned": seed % _CHILDREN})


class BitsGenerator:
    """A bit generator, which is all the state that NumPy's `Generator` has. A second line is its `Spawner`'s."""

    def __init__(self, bits: Any) -> None:
        self._bits = bits
        sequence = getattr(bits, "seed_seq", None)
        self._spawner = Spawner(sequence) if type(sequence) is np.random.SeedSequence else None

    def read(self) -> bytes:
        state = _as_json(self._bits.state)
        return state if self._spawner is None else b"\n".join((state, self._spawner.read()))

    def write(self, state: bytes) -> None:
        state, _, spawner = state.partition(b"\n")
        self._bits.state = json.loads(state)
        if spawner and self._spawner is not None:
            self._spawner.write(spawner)

    def seed(self, seed: int) -> None:
        self._bits.state = type(self._bits)(seed).state
        if self._spawner is not None:
            self._spawner.seed(seed)


def without_spawner(state: bytes) -> bytes:
    """What decides a generator's own numbers."""
    return state.partition(b"\n")[0] if state.startswith(b'{"bit_generator"') else state


def wrap_generator(generator: Any) -> Seedable:
    if isinstance(generator, random.Random):
        return PythonGenerator(generator)
    if isinstance(generator, torch.Generator):
        return TorchGenerator(generator)
    if isinstance(generator, np.random.RandomState):
        return NumpyGenerator(generator)
    if isinstance(generator, np.random.SeedSequence):
        return Spawner(generator)
    return BitsGenerator(getattr(generator, "bit_generator", generator))


def _as_json(state: Any) -> bytes:
    return _JSON.encode(state).encode()


def make_bit_generator(name: str, seed: int | None = None) -> Any:
    if name not in _BIT_GENERATORS:
        raise ValueError(f"{name!r} is not one of NumPy's bit generators, {_BIT_GENERATORS}")
    return getattr(np.random, name)(seed)


class GeneratorSet:
    """Generators by name. Reading moves none, and writing moves only those that are named."""

    def __init__(self, members: Mapping[str, Generator]) -> None:
        self.members = dict(members)

    def read(self, names: Iterable[str] | None = None) -> States:
        if names is None:
            names = self.members
        return {name: self.members[name].read() for name in names}

    def write(self, states: States) -> None:
        """Set the members that `states` names."""
        for name, state in states.items():
            if name in self.members:
                self.members[name].write(state)

    @contextlib.contextmanager
    def kept(self, names: Iterable[str] | None = None) -> Iterator[None]:
        """Whatever is done to these members meanwhile is undone."""
        states = self.read(names)
        try:
            yield
        finally:
            self.write(states)


class WorkerGenerators(GeneratorSet):
    """The three global generators, or one torch generator for a thread, which cannot have globals."""

    def __init__(self, own: torch.Generator | None = None) -> None:
        self.torch = torch.default_generator if own is None else own
        self.is_global = own is None
        super().__init__(global_generators() if own is None else {"torch": TorchGenerator(own)})

    def seed_like_torch(self, base_seed: int, worker: int) -> None:
        self.torch.manual_seed(base_seed + worker)
        if self.is_global:
            random.seed(base_seed + worker)
            entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
            np.random.seed(np.random.SeedSequence(entropy).generate_state(4))

    def seed(self, seed: int) -> None:
        self.torch.manual_seed(seed)
        if self.is_global:
            random.seed(seed)
            np.random.seed(seed >> 31)  # torch uses the low bits, with the same algorithm


def global_generators() -> dict[str, Generator]:
    return {"python": PythonGenerator(), "numpy": NumpyGenerator(), "torch": TorchGenerator(torch.default_generator)}


class GlobalGenerators(GeneratorSet):
    """The three global ones, with the short cuts that swapping them for every batch needs."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = (
            PythonGenerator(),
            NumpyGenerator(),
            TorchGenerator(torch.default_generator),
        )
        super().__init__({"python": self._python, "numpy": self._numpy, "torch": self._torch})
        self._random, self._numpy_state = self._python._instance, self._numpy._instance
        self._bits = self._numpy._bits  # which must outlive the window on it
        python, numpy, torchs = self._python.memory, self._numpy.memory, generator_memory.of_torch()
        self._buffer = memoryview(bytearray(len(self._torch.read())))
        self._tensor = torch.frombuffer(self._buffer, dtype=torch.uint8)  # Making one for each write is slow.
        self._memory = self._heads = None
        self._recent: tuple[tuple[Any, States], ...] = ((None, {}),) * 2  # the program's and the data's, as a rule
        if python is not None and numpy is not None and torchs is not None:
            self._memory = python, *numpy, torchs
            self._heads = [
                window(ctypes.addressof(each), size) for each, size in ((python, 12), (numpy[0], 8), (torchs, 32))
            ]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def read(self, names: Iterable[str] | None = None) -> States:
        """The dict may be given out again, and must not be changed."""
        if names is not None:
            return super().read(names)
        if self._memory is None or self._numpy_state._bit_generator is not self._bits:
            return super().read()
        python, numpy, spare, torchs = self._memory
        memory = python.raw, numpy.raw, spare.raw, torchs.raw, self._random.gauss_next
        last, earlier = self._recent
        if memory == last[0]:
            return last[1]
        found = earlier if memory == earlier[0] else (memory, self._read_each())
        if found is not earlier and memory[:4] != (python.raw, numpy.raw, spare.raw, torchs.raw):
            return found[1]  # Another thread has drawn meanwhile.
        self._recent = found, last
        return found[1]

    def _read_each(self) -> States:
        return {"python": self._python.read(), "numpy": self._numpy.read(), "torch": self._torch.read()}

    def change(self, present: States, wanted: States) -> None:
        """For one thread only."""
        memory, states = self._recent[1]
        if states is wanted and self._memory is not None and self._numpy_state._bit_generator is self._bits:
            python, numpy, spare, _ = self._memory
            python.raw, numpy.raw, spare.raw, _, self._random.gauss_next = memory
        else:
            self.write({name: wanted[name] for name in ("python", "numpy") if present[name] != wanted[name]})
        if present["torch"] != wanted["torch"]:
            self._buffer[:] = wanted["torch"]
            torch.default_generator.set_state(self._tensor)

    def stamp(self) -> object:
        """A few bytes of each. While they stay the same, none has been seeded."""
        if self._heads is None:
            return object()
        python, numpy, head = self._heads
        return python.raw, numpy.raw, head.raw


def initial_seed_of(state: bytes) -> int:
    """What `torch.initial_seed()` gives in this state of torch's generator."""
    return int.from_bytes(state[:8], "little")


def is_freshly_seeded(name: str, state: bytes) -> bool:
    """Whether a global generator in this state has given no number since it was seeded."""
    if name == "torch":
        return state == _fresh_state("cpu", initial_seed_of(state))
    first, second = struct.unpack_from("<II", state)
    if name == "numpy" and second == (1812433253 * (first ^ first >> 30) + 1) & 0xFFFFFFFF:  # by one number
        return True
    return bool(first == _SEEDED_BY_ARRAY)


def differing(states: States, others: States) -> Names:
    return frozenset([name for name, state in states.items() if state != others.get(name)])


def checksums_of(states: States) -> dict[str, int]:
    return {name: zlib.crc32(states[name]) for name in sorted(states)}


def is_close(name: str, state: bytes, other: bytes) -> bool:
    """Whether two states of a global generator have the same words, and so will soon give the same numbers."""
    words = slice(_TORCH_HEAD, _TORCH_HEAD + KEY_BYTES) if name == "torch" else slice(KEY_BYTES)
    return state[words] == other[words]


def elsewhere(name: str, state: bytes, salt: int = 0) -> bytes:
    """Another state for a global generator, which follows from this one. It must not look as if it had been seeded."""
    seed = derive_seed(hashlib.blake2b(state).hexdigest(), salt)
    if name == "torch":
        generator = torch.Generator().manual_seed(seed)
        draw_seed(generator)
        return state[:8] + TorchGenerator(generator).read()[8:]  # Those are `torch.initial_seed()`.
    scratch: Any = random.Random(seed)
    if name == "numpy":
        kind = "MT19937" if len(state) == KEY_BYTES + _TAIL.size else json.loads(state)["bit_generator"]
        scratch = np.random.RandomState(make_bit_generator(kind, seed))
    for _ in range(2):
        scratch.random()
    return wrap_generator(scratch).read()
