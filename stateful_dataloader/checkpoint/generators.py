"""Reads and writes the states of random generators as bytes, cheaply enough to do for every batch.

One small wrapper class for each kind of generator (Python's, NumPy's, torch's) gives them all the same interface:

    generator = wrap_generator(random.Random(0))
    state = generator.read()  # bytes, which can be compared, hashed and saved
    generator.write(state)  # back to where it was

A `GeneratorSet` does the same for several generators by name. The three global ones are named "python", "numpy" and
"torch". Checkpoints hold these bytes, and batches depend on `derive_seed`, so neither may change between releases.
"""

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
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from . import generator_memory
from .generator_memory import KEY_BYTES, SPARE, WORDS, Window, window

States = dict[str, bytes]  # generators' states, by name
Names = frozenset[str]  # generators' names

GLOBAL_NAMES = frozenset({"python", "numpy", "torch"})

_numpy_random: Any = np.random  # Some NumPy releases leave `set_bit_generator` out of their type stubs.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_JSON = json.JSONEncoder(default=lambda value: value.tolist(), check_circular=False)
_WORD = struct.Struct("<I")
# In a saved NumPy state, what follows the Mersenne Twister's 624 words: the position in them, whether a Gaussian value
# is cached for the next draw (the "spare"), and that value.
_NUMPY_TAIL = struct.Struct("<i?d")
_SPARE_AS_SAVED = struct.Struct("<?d")  # the last two fields of `_NUMPY_TAIL`
# The limit on a loaded `SeedSequence`'s count of children. NumPy counts them in 32 bits, so this leaves room for more.
_MAX_CHILDREN = 1 << 31
_TORCH_HEAD = 24  # bytes at the start of torch's state, which hold the seed and the position
_SEEDED_BY_ARRAY = 0x80000000  # a Mersenne Twister's first word after seeding from an array, as `random.seed` does


# Seeds:


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that is a hash of all parts, so that (seed, epoch + 1) is unlike (seed + 1, epoch)."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def epoch_seed(seed: int | None, epoch: int) -> int | None:
    """Return the seed that the loader's `seed=` gives one epoch, or None without `seed=`."""
    return None if seed is None else derive_seed(seed, epoch)


def draw_seed(generator: torch.Generator) -> int:
    """Draw a seed from `generator` exactly as torch's loader and samplers do."""
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))


# Wrappers for a single generator:


class Generator(Protocol):
    """A random generator whose state is bytes. After `write(state)` it gives the numbers that followed that state."""

    def read(self) -> bytes: ...

    def write(self, state: bytes) -> None: ...


class Seedable(Generator, Protocol):
    """A `Generator` that can also be seeded, as `seed=` does to the generators that a user's object holds."""

    def seed(self, seed: int) -> None: ...


def wrap_generator(generator: Any) -> Seedable:
    """Return the wrapper for a Python, NumPy or torch generator, a bit generator or a `SeedSequence`."""
    if isinstance(generator, random.Random):
        return PythonGenerator(generator)
    if isinstance(generator, torch.Generator):
        return TorchGenerator(generator)
    if isinstance(generator, np.random.RandomState):
        return NumpyGenerator(generator)
    if isinstance(generator, np.random.SeedSequence):
        return Spawner(generator)
    return BitsGenerator(getattr(generator, "bit_generator", generator))


class TorchGenerator:
    """Wraps a `torch.Generator`, which may be the global one."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def read(self) -> bytes:
        return _bytes_of(self.generator.get_state())

    def write(self, state: bytes) -> None:
        self.generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def is_freshly_seeded(self) -> bool:
        """Whether the generator has given no number since it was seeded."""
        return self.read() == _fresh_state(self.generator.device, self.generator.initial_seed())


def _bytes_of(state: torch.Tensor) -> bytes:
    # Read the bytes directly, to avoid the call through torch's dispatcher that `.numpy()` would make.
    return ctypes.string_at(state.data_ptr(), state.nbytes)


@functools.lru_cache(maxsize=8)
def _fresh_state(device: torch.device | str, seed: int) -> bytes:
    return TorchGenerator(torch.Generator(device).manual_seed(seed)).read()


class PythonGenerator:
    """Wraps a `random.Random`, by default the one behind the `random` module.

    A state is the Mersenne Twister's 624 words, then its position in them, then the value that `gauss()` has cached for
    its next call, if there is one.
    """

    def __init__(self, instance: random.Random | None = None) -> None:
        self._given = instance
        self._instance: Any = random.getstate.__self__ if instance is None else instance  # type: ignore[attr-defined]
        self.memory = generator_memory.of_python(self._instance)

    def __reduce__(self) -> tuple[Any, ...]:
        # `memory` points into the generator, so a copy or an unpickled wrapper must run `__init__` to point at its own.
        return type(self), (self._given,)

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
        if self.memory is None or position > WORDS:  # `setstate` raises for an invalid position.
            random.Random.setstate(self._instance, (3, tuple(array.array("I", state[: KEY_BYTES + 4])), spare))
        else:
            self.memory.raw = state[KEY_BYTES : KEY_BYTES + 4] + state[:KEY_BYTES]
            self._instance.gauss_next = spare

    def seed(self, seed: int) -> None:
        random.Random.seed(self._instance, seed)


class NumpyGenerator:
    """Wraps a `RandomState`, by default the one behind `np.random`.

    With the usual Mersenne Twister, a state is its words followed by `_NUMPY_TAIL`. With another bit generator it is
    JSON.
    """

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
        return bytes(key.tobytes() + _NUMPY_TAIL.pack(*tail))

    def write(self, state: bytes) -> None:
        if len(state) != KEY_BYTES + _NUMPY_TAIL.size:
            full = json.loads(state)
            self._use_bit_generator(full["bit_generator"])
            self._instance.set_state(full)
            return
        if self.memory is None or self._instance._bit_generator is not self._bits:
            self._use_bit_generator("MT19937")
        position, has_spare, spare = _NUMPY_TAIL.unpack_from(state, KEY_BYTES)
        if not 0 <= position <= WORDS:
            raise ValueError(f"a generator's position must be from 0 to {WORDS}, got {position}")
        if self.memory is None:
            key: Any = array.array("I", state[:KEY_BYTES]).tolist()  # NumPy reads a list faster than an array.
            self._instance.set_state(("MT19937", key, position, has_spare, spare))
        else:
            self.memory[0].raw = state[: KEY_BYTES + 4]
            SPARE.pack_into(self.memory[1], 0, has_spare, spare)

    def seed(self, seed: int) -> None:
        bits = self._instance._bit_generator
        if type(bits) is np.random.MT19937:
            # Use the seed's high bits. torch's generator is a Mersenne Twister too, and is seeded from the low 32 bits,
            # so with those NumPy would give the same numbers as torch.
            self._instance.seed(seed >> 31)
        else:
            self._instance.set_state(type(bits)(seed).state | {"has_gauss": 0, "gauss": 0.0})

    def _find_memory(self) -> None:
        self._bits = self._instance._bit_generator
        self.memory = generator_memory.of_numpy(self._instance, self._bits)

    def _use_bit_generator(self, name: str) -> None:
        """If this wraps the global `RandomState`, switch it to the bit generator class `name`, such as "PCG64"."""
        if self._given is None and type(self._instance._bit_generator).__name__ != name:
            _numpy_random.set_bit_generator(make_bit_generator(name))
        self._find_memory()


class Spawner:
    """Wraps a NumPy `SeedSequence`. It has state, because `spawn()` depends on how many children it has made."""

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def read(self) -> bytes:
        return _as_json(self._sequence.state)

    def write(self, state: bytes) -> None:
        if state != self.read():
            self._sequence.__init__(**json.loads(state))  # Its attributes are read-only, so initialise it again.

    def seed(self, seed: int) -> None:
        """Make `spawn()` depend on `seed`, by setting the count of children that the sequence has spawned.

        The sequence's `entropy` is left alone, because the user's code may rely on it staying constant.
        """
        self._sequence.__init__(**self._sequence.state | {"n_children_spawned": seed % _MAX_CHILDREN})


class BitsGenerator:
    """Wraps a NumPy bit generator, which holds all the state of a `np.random.Generator`.

    A state is one line of JSON. If the bit generator has a `SeedSequence`, a second line holds the sequence's state.
    """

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


def generator_at(state: bytes, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a new torch generator that is in `state`."""
    generator = TorchGenerator(torch.Generator(device))
    generator.write(state)
    return generator.generator


def _as_json(state: Any) -> bytes:
    return _JSON.encode(state).encode()


def make_bit_generator(name: str, seed: int | None = None) -> Any:
    if name not in _BIT_GENERATORS:
        raise ValueError(f"{name!r} is not one of NumPy's bit generators, {_BIT_GENERATORS}")
    return getattr(np.random, name)(seed)


# Sets of generators:


class GeneratorSet:
    """Several generators, by name."""

    def __init__(self, members: Mapping[str, Generator]) -> None:
        self.members = dict(members)

    def read(self, names: Iterable[str] | None = None) -> States:
        if names is None:
            names = self.members
        return {name: self.members[name].read() for name in names}

    def write(self, states: States) -> None:
        """Set each member that `states` names. Other members are left alone, and unknown names are ignored."""
        for name, state in states.items():
            if name in self.members:
                self.members[name].write(state)

    @contextlib.contextmanager
    def kept(self, names: Iterable[str] | None = None) -> Iterator[None]:
        """Restore the named members, by default all of them, when the block ends."""
        states = self.read(names)
        try:
            yield
        finally:
            self.write(states)


class WorkerGenerators(GeneratorSet):
    """The generators that a worker draws from: by default the three global ones.

    A worker that runs in a thread shares the global generators with other threads, so it gets only `own`, a separate
    torch generator.
    """

    def __init__(self, own: torch.Generator | None = None) -> None:
        self.torch = torch.default_generator if own is None else own
        self.is_global = own is None
        super().__init__(global_generators() if own is None else {"torch": TorchGenerator(own)})

    def seed_like_torch(self, base_seed: int, worker: int) -> None:
        """Seed the generators exactly as torch's DataLoader seeds that worker."""
        self.torch.manual_seed(base_seed + worker)
        if self.is_global:
            random.seed(base_seed + worker)
            entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
            np.random.seed(np.random.SeedSequence(entropy).generate_state(4))

    def seed(self, seed: int) -> None:
        self.torch.manual_seed(seed)
        if self.is_global:
            random.seed(seed)
            # Use the seed's high bits. torch's generator is a Mersenne Twister too, and is seeded from the low 32 bits,
            # so with those NumPy would give the same numbers as torch.
            np.random.seed(seed >> 31)


def global_generators() -> dict[str, Generator]:
    return {"python": PythonGenerator(), "numpy": NumpyGenerator(), "torch": TorchGenerator(torch.default_generator)}


@dataclass(slots=True)
class _Reading:
    """The global generators' states, with a copy of their raw memory, which shows cheaply whether they have changed."""

    states: States
    memory: tuple[Any, ...] = (None,) * 4  # copies of the memory of torch, Python, NumPy and NumPy's cached Gaussian
    gauss: float | None = None  # the value that `random.gauss()` has cached for its next call
    tensor: Any = None  # torch's state, as `set_state` takes it


class GlobalGenerators(GeneratorSet):
    """The three global generators, with fast paths for swapping their states around every batch."""

    def __init__(self) -> None:
        self._python = PythonGenerator()
        self._numpy = NumpyGenerator()
        self._torch = TorchGenerator(torch.default_generator)
        super().__init__({"python": self._python, "numpy": self._numpy, "torch": self._torch})
        self._random, self._numpy_state = self._python._instance, self._numpy._instance
        self._bits = self._numpy._bits  # Keeps NumPy's bit generator alive while its memory is viewed.
        python, numpy, torch_memory = self._python.memory, self._numpy.memory, generator_memory.of_torch()
        self._memory = self._heads = None
        # The last two results of `read`, newest first. Two, because the loader alternates between the training script's
        # states and the separate states that it keeps for the sampler and dataset.
        self._recent = (_Reading({}),) * 2
        if python is not None and numpy is not None and torch_memory is not None:
            self._memory = torch_memory, python, *numpy
            self._heads = [
                window(ctypes.addressof(each), size) for each, size in ((python, 12), (numpy[0], 8), (torch_memory, 32))
            ]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def read(self, names: Iterable[str] | None = None) -> States:
        """Return the generators' states. The dict may be cached and returned again, so do not change it."""
        if names is not None:
            return super().read(names)
        if self._memory is None or self._numpy_state._bit_generator is not self._bits:
            return super().read()
        last, earlier = self._recent
        gauss = self._random.gauss_next
        if last.memory == self._memory and last.gauss == gauss:  # This compares the live memory without copying it.
            return last.states
        found = earlier
        if earlier.memory != self._memory or earlier.gauss != gauss:
            found = self._read_changes(last, self._memory, gauss)
            if found.memory != self._memory:
                return super().read()  # Another thread drew during the read, so the result must not be cached.
        self._recent = found, last
        return found.states

    def _read_changes(self, last: _Reading, live: tuple[Window, ...], gauss: float | None) -> _Reading:
        """Read the generators that have changed since `last`, and reuse the states in `last` for the others."""
        torch_memory, python, numpy, spare = last.memory
        live_torch, live_python, live_numpy, live_spare = live
        states, tensor = last.states.copy(), last.tensor
        if python != live_python or gauss != last.gauss:
            python, states["python"] = bytearray(live_python), self._python.read()
        if numpy != live_numpy or spare != live_spare:
            numpy, spare, states["numpy"] = bytearray(live_numpy), bytearray(live_spare), self._numpy.read()
        if torch_memory != live_torch:
            torch_memory, tensor = bytearray(live_torch), self._torch.generator.get_state()
            states["torch"] = _bytes_of(tensor)
        return _Reading(states, (torch_memory, python, numpy, spare), gauss, tensor)

    def change(self, present: States, wanted: States) -> None:
        """Set the generators, which are in the states `present`, to `wanted`.

        If `wanted` is the older of the two results that `read` has cached, this is a fast copy of raw memory.
        """
        reading = self._recent[1]
        if reading.states is not wanted or not self._memory or self._numpy_state._bit_generator is not self._bits:
            self.write({name: wanted[name] for name in differing(wanted, present)})
            return
        _, live_python, live_numpy, live_spare = self._memory
        _, python, numpy, spare = reading.memory
        if present["python"] != wanted["python"]:
            live_python.raw, self._random.gauss_next = python, reading.gauss
        if present["numpy"] != wanted["numpy"]:
            live_numpy.raw, live_spare.raw = numpy, spare
        if present["torch"] != wanted["torch"]:
            self._torch.generator.set_state(reading.tensor)

    def stamp(self) -> object:
        """Return the first few bytes of each generator. If two results are equal, none was seeded in between.

        If the generators' memory cannot be read directly, return a new object, which equals no other result.
        """
        if self._heads is None:
            return object()
        python, numpy, head = self._heads
        return python.raw, numpy.raw, head.raw


# Names and states:


def is_private(name: str) -> bool:
    """Whether `name` denotes a generator held by a dataset or a sampler. Such a name is `<attribute path>:<kind>`."""
    return ":" in name


def without_spawner(state: bytes) -> bytes:
    """Strip the second line from a NumPy bit generator's state. It holds the `SeedSequence`, used only by `spawn()`."""
    return state.partition(b"\n")[0] if state.startswith(b'{"bit_generator"') else state


def initial_seed_of(state: bytes) -> int:
    """Return what `torch.initial_seed()` gives when torch's generator is in `state`."""
    return int.from_bytes(state[:8], "little")


def is_freshly_seeded(name: str, state: bytes) -> bool:
    """Whether the global generator `name`, in this state, has given no number since it was seeded."""
    if name == "torch":
        return state == _fresh_state("cpu", initial_seed_of(state))
    first, second = struct.unpack_from("<II", state)
    # `np.random.seed(n)` computes the Mersenne Twister's second word from its first by this formula. Any draw replaces
    # both words.
    if name == "numpy" and second == (1812433253 * (first ^ first >> 30) + 1) & 0xFFFFFFFF:
        return True
    return bool(first == _SEEDED_BY_ARRAY)


def differing(states: States, others: States) -> Names:
    """Return the names in `states` whose state in `others` is different or missing."""
    return frozenset([name for name, state in states.items() if state != others.get(name)])


def checksums_of(states: States) -> dict[str, int]:
    return {name: zlib.crc32(states[name]) for name in sorted(states)}


def is_close(name: str, state: bytes, other: bytes) -> bool:
    """Whether two states of the global generator `name` have the same 624 Mersenne Twister words.

    Such states are at most 624 outputs apart, so the one that is behind soon repeats the other's numbers.
    """
    words = slice(_TORCH_HEAD, _TORCH_HEAD + KEY_BYTES) if name == "torch" else slice(KEY_BYTES)
    return state[words] == other[words]


def elsewhere(name: str, state: bytes, salt: int = 0) -> bytes:
    """Return a state for the global generator `name` that is derived from `state` but gives unrelated numbers.

    The new state is advanced by a draw or two. A freshly seeded state would make the loader think that the training
    script had just seeded the generator.
    """
    seed = derive_seed(hashlib.blake2b(state).hexdigest(), salt)
    if name == "torch":
        generator = torch.Generator().manual_seed(seed)
        draw_seed(generator)
        return state[:8] + TorchGenerator(generator).read()[8:]  # The first 8 bytes keep `torch.initial_seed()`.
    scratch: Any = random.Random(seed)
    if name == "numpy":
        kind = "MT19937" if len(state) == KEY_BYTES + _NUMPY_TAIL.size else json.loads(state)["bit_generator"]
        scratch = np.random.RandomState(make_bit_generator(kind, seed))
    for _ in range(2):
        scratch.random()
    return wrap_generator(scratch).read()
