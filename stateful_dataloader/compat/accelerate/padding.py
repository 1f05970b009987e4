"""Keeps the samples with which Accelerate's dispatcher pads an epoch's last step.

The dispatcher divides each step's samples among the processes. If those of the last step do not divide evenly, it adds
some that it has kept from its loop's first step. After a resume in mid-epoch, that would be another step. So the kept
samples are saved, and take the place of those that the resumed loop keeps.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch


class Padding:
    """Stands in for a dispatcher's `slice_fn`, whose first call in each loop cuts out the samples to keep."""

    def __init__(self, is_resumed: Callable[[], bool]) -> None:
        """`is_resumed` is asked at a loop's first step, and says whether the epoch had steps before that one."""
        self.tensors: list[torch.Tensor] = []  # the tensors in this epoch's kept samples, on the CPU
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
        found: list[torch.Tensor] = []
        utils.recursively_apply(found.append, samples)
        # Only process 0 reads the loader, so only it knows whether this loop resumes an epoch.
        [saved] = utils.broadcast_object_list([self.tensors if self._is_resumed() else []])
        # The saved samples are too few if there are more processes now.
        if len(saved) != len(found) or any(len(old) < len(new) for old, new in zip(saved, found, strict=True)):
            self.tensors = [each.detach().to("cpu", copy=True) for each in found]
            return samples
        self.tensors, kept = saved, iter(saved)
        return utils.recursively_apply(lambda tensor: next(kept).to(tensor.device), samples)
