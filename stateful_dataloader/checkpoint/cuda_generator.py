"""torch's global CUDA generator, for data that draws on the GPU, as with `torch.rand(3, device="cuda")`.

| the data runs            | the generator                                                                  |
|--------------------------|--------------------------------------------------------------------------------|
| in a worker process      | is the worker's own. It is saved, restored and seeded with the three CPU ones. |
| in the trainer's process | is shared with the model, as under torch. The script saves and restores it.    |

In the trainer's process, a batch that a resume makes again gets the numbers that it drew the first time, and the
generator is put back afterwards. Only the current device's generator is handled, under the name `CUDA`.
"""

from __future__ import annotations

import contextlib
import struct
import threading
from collections.abc import Callable, Iterable, Iterator

import torch

from .. import torch_private
from ..errors import Advice
from .generators import GlobalGenerators, States, TorchGenerator, WorkerGenerators

CUDA = "cuda"
SHARED_WITH_MODEL = Advice(
    "The data draws from the GPU's global generator: the model shares that, so the loader's state does not hold it. To "
    "resume exactly, save torch.cuda.get_rng_state() beside the state and restore it before you load the state, or "
    "draw from a torch.Generator('cuda') that the dataset or the sampler holds."
)
_STATE = struct.Struct("<QQ")  # a CUDA generator's whole state: its seed, and how far it has drawn


def _current() -> TorchGenerator:
    return TorchGenerator(torch.cuda.default_generators[torch.cuda.current_device()])


class CudaGenerator:
    """Wraps the generator without starting CUDA, which takes time and GPU memory.

    Until other code starts CUDA, torch only remembers the last seed, and applies it at the start. A state that is
    written meanwhile is handed to torch in the same way.
    """

    def __init__(self) -> None:
        # The last state that was written before CUDA had started, and the function that torch will call to apply it.
        self._waiting: tuple[bytes, Callable[[], None] | None] = b"", None

    def read(self) -> bytes:
        if torch.cuda.is_initialized():
            return _current().read()
        state, apply = self._waiting
        queued = torch_private.call_that_seeds_cuda()
        # Any other function is from `torch.manual_seed`, as in a `worker_init_fn`.
        return state if queued is apply else _STATE.pack(torch_private.seed_in(queued) % 2**64, 0)

    def write(self, state: bytes) -> None:
        def apply() -> None:
            _current().write(state)

        if torch.cuda.is_initialized():
            apply()
        else:
            self._waiting = state, apply
            torch_private.seed_when_cuda_starts(apply)

    def seed(self, seed: int) -> None:
        self.write(_STATE.pack(seed, 0))


class GeneratorsWithCuda(WorkerGenerators):
    """The three global CPU generators, and the GPU's. Call `torch.manual_seed` before use, or start CUDA."""

    def __init__(self, cuda: CudaGenerator) -> None:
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


class TrainersCudaGenerator:
    """The generator in the trainer's process, read and written as a dict that has its state or is empty.

    It is empty until CUDA has started. It is also empty on any thread but the one that made this object, since the
    model may be drawing meanwhile.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._at_start: States = {}  # the state that CUDA started with, if `write` had to start it

    def read(self) -> States:
        is_in_reach = torch.cuda.is_initialized() and threading.get_ident() == self._thread
        return {CUDA: _current().read()} if is_in_reach else {}

    def write(self, states: States) -> None:
        if CUDA not in states or threading.get_ident() != self._thread:
            return
        # A checkpoint has this generator only if the data drew from it. So the data is about to start CUDA anyway.
        if not torch.cuda.is_initialized() and torch_private.can_start_cuda() and torch.cuda.is_available():
            torch.cuda.init()
            self._at_start = self.read()
        if torch.cuda.is_initialized():
            _current().write(states[CUDA])

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undo the block's draws from the generator."""
        before = self.read()
        try:
            yield
        finally:
            self.write(before or self._at_start)
