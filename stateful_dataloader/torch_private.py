"""Every private torch name that the package uses, so that a torch upgrade has one place to break."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader  # Bound at import: a script may later patch torch to use our loader.
from torch.utils.data._utils import collate, pin_memory, worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

TorchWorkerInfo = worker.WorkerInfo


def make_worker_info(id: int, num_workers: int, seed: int, dataset: Any) -> Any:
    """Build what `torch.utils.data.get_worker_info()` returns."""
    return worker.WorkerInfo(id=id, num_workers=num_workers, seed=seed, dataset=dataset)


def set_worker_info(info: Any) -> None:
    """Set what `torch.utils.data.get_worker_info()` returns in this process."""
    worker._worker_info = info


def collate_functions() -> dict[Any, Callable[..., Any]]:
    """Return the registry that `default_collate` reads. It is documented, though it lives in a private module."""
    return collate.default_collate_fn_map


def is_stock_collate(function: Callable[..., Any]) -> bool:
    """Whether `function` is one of torch's own collate functions, and not one that a user has registered."""
    return getattr(function, "__module__", None) == collate.__name__


def pin(batch: Any, device: str | None = None) -> Any:
    """Pin a batch by torch's rules, which honour a batch's own `pin_memory()` method."""
    return pin_memory.pin_memory(batch, device)


def pin_function(pin_memory: bool, pin_memory_device: str) -> Callable[[Any], Any] | None:
    """Return a function that pins a batch as torch's loader would under these arguments, or None if it would not.

    torch's rules differ between releases, so this builds an empty torch loader and reads what its iterator decided.
    Doing so also issues torch's own warnings about these arguments.
    """
    if not (pin_memory or pin_memory_device):
        return None
    nothing: Any = ()
    with torch.device("cpu"):
        options: dict[str, Any] = {"pin_memory": pin_memory, "pin_memory_device": pin_memory_device}
        iterator = iter(DataLoader(nothing, generator=torch.Generator(), **options))
    if iterator._pin_memory:
        return functools.partial(pin, device=iterator._pin_memory_device)
    if pin_memory and torch.__version__ < "2.7":  # From 2.7, torch's own loader has warned above.
        warnings.warn("pin_memory=True has no effect: no accelerator is found that takes pinned memory", stacklevel=2)
    return None


def is_lost_by_fork(device: torch.device) -> bool:
    """Whether this process cannot use `device`, because it was forked from one that had started that kind of device."""
    return bool(getattr(torch.get_device_module(device), "_is_in_bad_fork", bool)())


def can_start_cuda() -> bool:
    """Whether this process may be able to use CUDA. This does not ask the driver, which is slow."""
    return torch.backends.cuda.is_built() and not is_lost_by_fork(torch.device("cuda"))


def seed_when_cuda_starts(seed: Callable[[], None]) -> None:
    """Have torch call `seed` as it starts CUDA, in place of any earlier `torch.cuda.manual_seed`.

    That public function does the same, but formats the whole call stack, which is too slow to do for each sample.
    """
    torch.cuda._lazy_seed_tracker.queue_seed(seed, [])


def call_that_seeds_cuda() -> Any:
    """Return the function that will seed the current GPU when CUDA starts. Something must have seeded it already."""
    call, _ = torch.cuda._lazy_seed_tracker.get_calls()[-1]
    return call


def seed_in(call: Any) -> int:
    """Return the seed of a `call_that_seeds_cuda` that `torch.manual_seed` or `torch.cuda.manual_seed` has made."""
    return int(call.__closure__[call.__code__.co_freevars.index("seed")].cell_contents)


def reported_length(loader: DataLoader[Any]) -> int | None:
    """Return the length that an `IterableDataset` gave when `len(loader)` was last called, if it ever was."""
    return loader._IterableDataset_len_called


def is_torchs_iterator(iterator: object) -> bool:
    return isinstance(iterator, _BaseDataLoaderIter)


def store_under(prefix: str, group: Any = None) -> Any:
    """Return a process group's key-value store, with `prefix` put before every key."""
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_process_group_store(group or dist.group.WORLD))


def new_gloo_group_like(group: Any) -> Any:
    """Make a gloo group with the members and the timeout of `group`. Only those members need to call this.

    `dist.new_group` will not do, because every process of the job would have to call it.
    """
    backend = group._get_backend(torch.device("cpu"))
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG puts a wrapper around it.
    timeout = backend.options._timeout
    return dist.ProcessGroupGloo(store_under("stateful_dataloader", group), group.rank(), group.size(), timeout)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sparse tensor's indices and values. The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def reduce_around_bare_tensor(tensor: torch.Tensor) -> Any:
    """Return the `__reduce_ex__` value of a tensor subclass or a tensor with attributes, with a plain tensor as data.

    torch's own value holds the tensor's whole storage. With a plain tensor in its place, our pickler can send just the
    elements that the tensor views, as it does for any plain tensor.
    """
    reduced: Any = tensor.__reduce_ex__(5)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    rebuild, kind, arguments, state = reduced[1]
    utils = torch._utils
    if rebuild not in (utils._rebuild_tensor_v2, utils._rebuild_tensor_v3, utils._rebuild_qtensor):
        return reduced
    return reduced[0], (_itself, kind, (rebuild(*arguments),), state), *reduced[2:]


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


# torch's own function, not a wrapper, since it is called for every batch.
profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled


def version_of(tensor: torch.Tensor) -> int:
    """Return a counter that rises whenever the tensor is changed in place. It is always 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version
