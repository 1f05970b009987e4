"""torch's global CUDA generator, for data that draws on the GPU, as with `torch.rand(3, device="cuda")`.

| the data runs            | the generator                                                                       |
|--------------------------|-------------------------------------------------------------------------------------|
| in a worker process      | is the worker's own. It is saved, restored and seeded with the three CPU ones.      |
| in the trainer's process | is shared with the model, as under torch. The script saves and restores it.         |

In the trainer's process, a batch that a resume makes again gets the numbers that it drew the first time, and the
generator is put back afterwards. Only the current device's generator is handled, under the name `CUDA`.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterable

import torch

from ... import torch_private
from ...checkpoint.generators import GeneratorSet, GlobalGenerators, States, TorchGenerator, WorkerGenerators

CUDA = "cuda"
_STATE = struct.Struct("<QQ")  # a CUDA generator's whole state: its seed, and how far it has drawn


def _current() -> TorchGenerator:
    return TorchGenerator(torch.cuda.default_generators[torch.cuda.current_device()])


class TrainersCudaGenerator(GeneratorSet):
    """The generator in the trainer's process, as a set of one member or none.

    It is empty until CUDA has started. It is also empty on any thread but the one that built the loader, since the
    model may be drawing meanwhile.
    """

    def __init__(self) -> None:
        super().__init__({})
        self._thread = threading.get_ident()

    def read(self, names: object = None) -> States:
        return {CUDA: _current().read()} if self._is_in_reach() else {}

    def write(self, states: States) -> None:
        if CUDA in states and self._is_in_reach():
            _current().write(states[CUDA])

    def _is_in_reach(self) -> bool:
        return torch.cuda.is_initialized() and threading.get_ident() == self._thread


class WorkersCudaGenerator:
    """The generator in a worker process. Using this does not start CUDA, which takes time and GPU memory.

    Until the dataset starts CUDA, the state is only remembered, and torch is told to apply it at the start.
    """

    def __init__(self, seed: int) -> None:
        """`seed` is the number that this process gives `torch.manual_seed` as it starts."""
        self._waiting = _STATE.pack(seed, 0)

    def read(self) -> bytes:
        return _current().read() if torch.cuda.is_initialized() else self._waiting

    def write(self, state: bytes) -> None:
        if torch.cuda.is_initialized():
            _current().write(state)
        elif state != self._waiting:  # Otherwise leave in force any seed that a `worker_init_fn` has set.
            self._waiting = state
            torch_private.seed_when_cuda_starts(lambda: _current().write(state))

    def seed(self, seed: int) -> None:
        self.write(_STATE.pack(seed, 0))


class ProcessGenerators(WorkerGenerators):
    """A worker's global generators in a process that can use CUDA: the three CPU ones, and `cuda`."""

    def __init__(self, cuda: WorkersCudaGenerator) -> None:
        super().__init__()
        self.members[CUDA] = self._cuda = cuda
        self._on_cpu = GlobalGenerators()  # the same three, but quicker to read after every batch

    def read(self, names: Iterable[str] | None = None) -> States:
        return self._on_cpu.read() | {CUDA: self._cuda.read()} if names is None else super().read(names)

    def seed_like_torch(self, base_seed: int, worker: int) -> None:
        super().seed_like_torch(base_seed, worker)
        self._cuda.seed(base_seed + worker)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._cuda.seed(seed)
