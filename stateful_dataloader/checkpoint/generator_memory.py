"""Where Python, NumPy and torch keep their Mersenne Twisters.

Their own `getstate` and `setstate` take about 100 microseconds between them, too long to do for every batch. Copying
the memory takes one. That layout is private, so each is tested on a scratch generator when this module is imported.
If a test fails, the function here gives None, and the callers use the public methods.
"""

from __future__ import annotations

import ctypes
import random
import struct
from typing import Any

import numpy as np
import torch

Window = ctypes.Array[ctypes.c_char]

WORDS = 624  # in the state of a Mersenne Twister
KEY_BYTES = 4 * WORDS
SPARE = struct.Struct("@i d")  # whether NumPy holds a Gaussian over, and its value
_TORCH_SEARCHED = 256  # bytes, of an object that has ten times as many
_TORCH_BYTES = 24 + KEY_BYTES + 24  # the seed and the position, the words, and two spare Gaussians


def window(address: int, size: int) -> Window:
    """It does not keep the owner of the memory alive."""
    return (ctypes.c_char * size).from_address(address)


def of_python(generator: random.Random) -> Window | None:
    """Its position, and then its words."""
    return window(id(generator) + object.__basicsize__, 4 + KEY_BYTES) if _PYTHON_FITS else None


def of_numpy(generator: np.random.RandomState, bits: Any) -> tuple[Window, Window] | None:
    """The words and the position of its bit generator, and its own `SPARE`."""
    if _NUMPY_SPARE is None or type(bits) is not np.random.MT19937:
        return None
    return window(bits.ctypes.state_address, KEY_BYTES + 4), window(id(generator) + _NUMPY_SPARE, SPARE.size)


def of_torch() -> Window | None:
    """The global generator's. It is only ever compared, since torch's own methods are quick."""
    return None if _TORCH_SEED is None else window(_address_of(torch.default_generator) + _TORCH_SEED, _TORCH_BYTES)


def _address_of(generator: Any) -> int:
    return int(generator._cdata)


def _test_python() -> bool:
    scratch = random.Random(1)
    scratch.random()
    *words, position = scratch.getstate()[1]
    if random.Random.__basicsize__ < object.__basicsize__ + 4 + KEY_BYTES:
        return False
    return window(id(scratch) + object.__basicsize__, 4 + KEY_BYTES).raw == struct.pack("<625I", position, *words)


def _find_numpy_spare() -> int | None:
    bits = np.random.MT19937(1)
    scratch: Any = np.random.RandomState(bits)
    scratch.standard_normal()
    _, words, position, has_spare, spare = scratch.get_state()
    if window(bits.ctypes.state_address, KEY_BYTES + 4).raw != struct.pack("<625I", *words, position):
        return None
    memory = window(id(scratch), type(scratch).__basicsize__)
    offset = memory.raw.find(struct.pack("@d", spare)) - (SPARE.size - 8)
    if offset < 0 or SPARE.unpack_from(memory, offset) != (has_spare, spare):
        return None
    scratch.standard_normal()
    return None if SPARE.unpack_from(memory, offset)[0] else offset


def _find_torch_seed() -> int | None:
    seed = 0x1234_5678_9ABC_DEF0
    scratch = torch.Generator().manual_seed(seed)
    if not hasattr(scratch, "_cdata"):
        return None
    offset = window(_address_of(scratch), _TORCH_SEARCHED).raw.find(struct.pack("@Q", seed))
    if offset < 0:
        return None
    memory = window(_address_of(scratch) + offset, _TORCH_BYTES)
    seen = {memory.raw}
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):  # Every second one uses only a spare.
        torch.empty((), dtype=dtype, device="cpu").normal_(generator=scratch)
        seen.add(memory.raw)
    return offset if len(seen) == 5 else None


_PYTHON_FITS = _test_python()
_NUMPY_SPARE = _find_numpy_spare()
_TORCH_SEED = _find_torch_seed()
