"""The checksums that fingerprints are made of. Saved states depend on these numbers, so they never change.

A replay that goes wrong gives other samples, not one other byte, so large buffers are only sampled.
"""

from __future__ import annotations

import zlib

import numpy as np
import torch

from ..transport.tensors import every_nth_byte, sparse_parts

LOW_HALF = 0xFFFFFFFF
_SAMPLED_BYTES = 8192
_HUGE = 1 << 30  # bytes


def chain(checksum: int, part: int) -> int:
    return zlib.crc32(part.to_bytes(4, "little"), checksum)


def widened(low: int, high: int) -> int:
    """Two checksums as one number, whose high half is never 0."""
    return (high or 1) << 32 | low


def of_plain_tensor(tensor: torch.Tensor, checksum: int) -> int:
    if tensor.nbytes > _HUGE:  # It may be expanded, and too large to fill out.
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    size = tensor.nbytes
    return _of_sample(every_nth_byte(tensor.contiguous(), _stride(size)), size, checksum)


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    parts = sparse_parts(tensor)
    if parts:
        return parts
    if tensor.is_nested:
        return tensor.unbind()
    return (tensor.to_dense(),)


def of_memory(memory: memoryview, checksum: int) -> int:
    size = memory.nbytes
    if size > _SAMPLED_BYTES:
        memory = np.frombuffer(memory, np.uint8)[:: _stride(size)].copy().data
    return _of_sample(memory, size, checksum)


def _stride(size: int) -> int:
    # An odd stride visits every byte of an element, not only the high ones that are mostly zero.
    return size // _SAMPLED_BYTES * 2 + 1 if size > _SAMPLED_BYTES else 1


def _of_sample(sample: bytes | memoryview, size: int, checksum: int) -> int:
    return zlib.crc32(sample, chain(checksum, size & LOW_HALF))
