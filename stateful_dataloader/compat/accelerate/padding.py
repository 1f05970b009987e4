"""Keeps the samples with which Accelerate's dispatcher pads an epoch's last step.

The dispatcher divides each step's samples among the processes. If those of the last step do not divide evenly, it adds
some that it has kept from its loop's first step. After a resume in mid-epoch, that would be another step. So the kept
samples are saved, and take the place of those that the resumed loop keeps.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch


class Padding:
    """Stands in for a dispatcher's `slice_fn`, whose first call in each loop cuts out the samples to keep."""

    def __init__(self, is_resumed: Callable[[], bool]) -> None:
        """`is_resumed` is asked at a loop's first step, and says whether the epoch had steps before that one."""
        self.samples: Any = None  # those kept for this epoch, as plain data on the CPU
        self._is_resumed = is_resumed
        self._is_first_call = False
        self._slice_fn: Any = None

    def begin_loop(self, dispatcher: Any) -> None:
        if dispatcher.slice_fn is not self:
            self._slice_fn, dispatcher.slice_fn = dispatcher.slice_fn, self
        self._is_first_call = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        samples = self._slice_fn(*args, **kwargs)
        if not self._is_first_call:
            return samples
        self._is_first_call = False
        utils = sys.modules["accelerate.utils"]
        # Only process 0 reads the loader, so only it knows whether this loop resumes an epoch.
        [saved] = utils.broadcast_object_list([self.samples if self._is_resumed() else None])
        # The saved samples are too few if there are more processes now.
        if saved is None or utils.find_batch_size(saved) < utils.find_batch_size(samples):
            self.samples = _plain(samples)
            return samples
        self.samples = saved
        return utils.send_to_device(saved, utils.find_device(samples))


def _plain(samples: Any) -> Any:
    """Copy `samples` into dicts and lists, which `torch.load` accepts. Accelerate only indexes them."""
    if isinstance(samples, Mapping):
        return {key: _plain(value) for key, value in samples.items()}
    if isinstance(samples, list | tuple):
        return list(map(_plain, samples))
    return samples.detach().to("cpu", copy=True) if isinstance(samples, torch.Tensor) else samples
