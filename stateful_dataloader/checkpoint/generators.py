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
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch

States = dict[str, bytes]

GLOBAL_NAMES = frozenset({"python", "numpy", "torch"})

_numpy_random: Any = np.random  # some releases leave `get_bit_generator` out of their type stubs
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_JSON = json.JSONEncoder(default=np.ndarray.tolist, check_circular=False)
_WORDS = 624  # in the state of a Mersenne Twister
_KEY_BYTES = 4 * _WORDS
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


def _window(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(address)


class Generator(Protocol):
    """Writing what was read makes it give the same numbers again."""

    def read(self) -> bytes: ...

    def write(self, state: bytes) -> None: ...

    def is_freshly_seeded(self) -> bool: ...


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
        return _window(state.data_ptr(), state.nbytes).raw  # `.numpy()` would go through torch's dispatcher

    def write(self, state: bytes) -> None:
        self.generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def is_freshly_seeded(self) -> bool:
        return self.read() == _fresh_state(self.generator.device, self.generator.initial_seed())


@functools.lru_cache(maxsize=8)
def _fresh_state(device: torch.device, seed: int) -> bytes:
    return TorchGenerator(torch.Generator(device).manual_seed(seed)).read()


class PythonGenerator:
    """By default the one behind the `random` module. The last state is used again only if its memory is unchanged."""

    def __init__(self, instance: random.Random | None = None) -> None:
        self._given = instance
        self._instance: Any = random.getstate.__self__ if instance is None else instance  # type: ignore[attr-defined]
        header = object.__basicsize__
        self._memory = _window(id(self._instance) + header, random.Random.__basicsize__ - header)
        self._last: tuple[Any, bytes] = (None, b"")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given,)  # A copy must look at the real memory too.

    def read(self) -> bytes:
        # `getstate` builds 625 integers, so first look at the generator's memory to learn whether it has moved.
        memory = self._memory.raw, self._instance.gauss_next
        seen, state = self._last
        if memory != seen:
            _, words, spare = self._instance.getstate()
            state = array.array("I", words).tobytes()
            if spare is not None:
                state += struct.pack("<d", spare)
            seen = memory if state[:_KEY_BYTES] in memory[0] else None  # unless it lies elsewhere
            self._last = seen, state
        return state

    def write(self, state: bytes) -> None:
        words = state[: _KEY_BYTES + 4]
        spare = state[_KEY_BYTES + 4 :]
        gaussian = struct.unpack("<d", spare)[0] if spare else None
        self._instance.setstate((3, tuple(array.array("I", words)), gaussian))

    def seed(self, seed: int) -> None:
        random.Random.seed(self._instance, seed)

    def is_freshly_seeded(self) -> bool:
        words = self._instance.getstate()[1]
        return bool(words[0] == _SEEDED_BY_ARRAY and words[-1] == _WORDS)


class NumpyGenerator:
    """A `RandomState`, by default that of `np.random`. The last state is used again only if it cannot have moved."""

    _TAIL = struct.Struct("<i?d")  # the position, whether a Gaussian is held over, and its value

    def __init__(self, instance: np.random.RandomState | None = None) -> None:
        self._given = instance
        self._instance: Any = np.random if instance is None else instance
        self._last: tuple[bytes | None, bytes] = (None, b"")
        self._bits: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given,)

    def read(self) -> bytes:
        bits = self._bit_generator()
        if type(bits) is not np.random.MT19937:
            return _as_json(self._instance.get_state(legacy=False))
        # `get_state` is slow, so first look at the generator's memory to learn whether it has moved.
        if bits is not self._bits:
            self._memory = _window(bits.ctypes.state_address, _KEY_BYTES + 4)
            self._bits = bits
        memory = self._memory.raw
        seen, state = self._last
        if memory != seen:
            full: Any = self._instance.get_state()
            _, key, position, has_spare, spare = full
            state = key.tobytes() + self._TAIL.pack(position, has_spare, spare)
            seen = None if has_spare else memory  # using the spare would not show in memory
            self._last = seen, state
        return state

    def write(self, state: bytes) -> None:
        if len(state) != _KEY_BYTES + self._TAIL.size:
            full = json.loads(state)
            self._use_bit_generator(full["bit_generator"])
            self._instance.set_state(full)
            return
        self._use_bit_generator("MT19937")
        key: Any = array.array("I", state[:_KEY_BYTES]).tolist()  # NumPy reads a list faster than an array
        position, has_spare, spare = self._TAIL.unpack_from(state, _KEY_BYTES)
        self._instance.set_state(("MT19937", key, position, has_spare, spare))
        seen = None if has_spare else state[: _KEY_BYTES + 4]
        self._last = seen, state

    def is_freshly_seeded(self) -> bool:
        first, second = struct.unpack_from("<II", self.read())
        seeded_by_number = second == (1812433253 * (first ^ first >> 30) + 1) & 0xFFFFFFFF
        return bool(first == _SEEDED_BY_ARRAY or seeded_by_number)

    def seed(self, seed: int) -> None:
        bits = self._bit_generator()
        if type(bits) is np.random.MT19937:
            self._instance.seed(seed >> 31)  # torch uses the low bits, with the same algorithm
        else:
            self._instance.set_state(type(bits)(seed).state | {"has_gauss": 0, "gauss": 0.0})

    def _bit_generator(self) -> Any:
        return _numpy_random.get_bit_generator() if self._given is None else self._instance._bit_generator

    def _use_bit_generator(self, name: str) -> None:
        if self._given is None and type(self._bit_generator()).__name__ != name:
            _numpy_random.set_bit_generator(make_bit_generator(name))


class BitsGenerator:
    """A bit generator, which is all the state that NumPy's `Generator` has."""

    def __init__(self, bits: Any) -> None:
        self._bits = bits

    def read(self) -> bytes:
        return _as_json(self._bits.state)

    def write(self, state: bytes) -> None:
        self._bits.state = json.loads(state)

    def seed(self, seed: int) -> None:
        self._bits.state = type(self._bits)(seed).state


def wrap_generator(generator: Any) -> Seedable:
    if isinstance(generator, random.Random):
        return PythonGenerator(generator)
    if isinstance(generator, torch.Generator):
        return TorchGenerator(generator)
    if isinstance(generator, np.random.RandomState):
        return NumpyGenerator(generator)
    return BitsGenerator(getattr(generator, "bit_generator", generator))


def _as_json(state: Any) -> bytes:
    return _JSON.encode(state).encode()


def make_bit_generator(name: str) -> Any:
    if name not in _BIT_GENERATORS:
        raise ValueError(f"{name!r} is not one of NumPy's bit generators, {_BIT_GENERATORS}")
    return getattr(np.random, name)()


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
