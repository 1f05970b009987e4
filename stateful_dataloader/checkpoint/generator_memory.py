"""Direct access to the memory in which Python, NumPy and torch keep their Mersenne Twisters.

The public `getstate` and `setstate` methods take about 100 microseconds in all, which is too slow for every batch.
Copying the memory takes about one. The memory layouts are private, so each is tested on a scratch generator when this
module is imported. If a test fails, `of_python`, `of_numpy` or `of_torch` returns None, and callers fall back on
`getstate` and `setstate`.
"""

from __future__ import annotations

import ctypes
import random
import struct
from typing import Any

import numpy as np
import torch

Window = ctypes.Array[ctypes.c_char]

WORDS = 624  # 32-bit words in the state of a Mersenne Twister
KEY_BYTES = 4 * WORDS
# Gaussians are drawn in pairs, and the second is kept as a spare for the next call. This is how NumPy stores the
# spare: a flag that says whether there is one, and then its value.
SPARE = struct.Struct("@i d")
_TORCH_SEARCHED = 256  # how many bytes of a torch generator are searched for its seed; the object is ten times as large
_TORCH_BYTES = 24 + KEY_BYTES + 24  # the seed and the position, then the words, then two spare Gaussians


def window(address: int, size: int) -> Window:
    """Return a writable view of `size` bytes at `address`. The caller must keep the memory's owner alive."""
    return (ctypes.c_char * size).from_address(address)


def of_python(generator: random.Random) -> Window | None:
    """Return a view of the Mersenne Twister's position and then its 624 words, or None if the layout is unknown."""
    return window(id(generator) + object.__basicsize__, 4 + KEY_BYTES) if _PYTHON_FITS else None


def of_numpy(generator: np.random.RandomState, bits: Any) -> tuple[Window, Window] | None:
    """Return views of the Mersenne Twister in `bits` and of `generator`'s cached Gaussian, or None if unavailable."""
    if _NUMPY_SPARE is None or type(bits) is not np.random.MT19937:
        return None
    return window(bits.ctypes.state_address, KEY_BYTES + 4), window(id(generator) + _NUMPY_SPARE, SPARE.size)


def of_torch() -> Window | None:
    """Return a view of the state of torch's global generator, or None if the layout is unknown.

    The view is only used to notice changes. torch's own methods are fast enough for reading and writing the state.
    """
    return None if _TORCH_SEED is None else window(_address_of(torch.default_generator) + _TORCH_SEED, _TORCH_BYTES)


def _address_of(generator: Any) -> int:
    return int(generator._cdata)


def _test_python() -> bool:
    """Whether a `random.Random` keeps its Mersenne Twister's position and words right after the object header."""
    scratch = random.Random(1)
    scratch.random()
    *words, position = scratch.getstate()[1]
    if random.Random.__basicsize__ < object.__basicsize__ + 4 + KEY_BYTES:
        return False
    return window(id(scratch) + object.__basicsize__, 4 + KEY_BYTES).raw == struct.pack("<625I", position, *words)


def _find_numpy_spare() -> int | None:
    """Return the offset at which a `RandomState` caches its next Gaussian, or None if the layout is unexpected."""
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
    """Return the offset at which a torch generator's state begins, or None if the layout is not as expected."""
    seed = 0x1234_5678_9ABC_DEF0
    scratch = torch.Generator().manual_seed(seed)
    if not hasattr(scratch, "_cdata"):
        return None
    offset = window(_address_of(scratch), _TORCH_SEARCHED).raw.find(struct.pack("@Q", seed))
    if offset < 0:
        return None
    memory = window(_address_of(scratch) + offset, _TORCH_BYTES)
    seen = {memory.raw}
    # Check that every draw changes `memory`. Gaussians are made in pairs, so each second draw only clears a cached one.
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):
        torch.empty((), dtype=dtype, device="cpu").normal_(generator=scratch)
        seen.add(memory.raw)
    return offset if len(seen) == 5 else None


_PYTHON_FITS = _test_python()
_NUMPY_SPARE = _find_numpy_spare()
_TORCH_SEED = _find_torch_seed()
