"""Each loader, set up as its documentation advises."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from stateful_dataloader import StatefulDataLoader

OURS, TORCH = "ours", "torch"
OTHER = "other"  # another version of ours
LOADERS: dict[str, Any] = {OURS: StatefulDataLoader, TORCH: torch.utils.data.DataLoader, "torchdata": TorchdataLoader}


def build(name: str, dataset: Any, workers: int = 2, **options: Any) -> Any:
    return LOADERS[name](dataset, dataset.batch_size, num_workers=workers, collate_fn=dataset.collate_fn, **options)


def saving(loader: Any) -> Iterator[Any]:
    for batch in loader:
        loader.state_dict()
        yield batch


def grain_batches(work: type, workers: int) -> Iterator[Any]:
    """NumPy samples, which Grain sends through shared memory, and no reader threads for data in memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    dataset = work(as_numpy=True)
    pipeline = grain.MapDataset.source(dataset)
    if dataset.batch_size:
        collate = dataset.collate_fn
        to_numpy = collate and (lambda rows: {key: value.numpy() for key, value in collate(rows).items()})
        pipeline = pipeline.batch(dataset.batch_size, batch_fn=to_numpy)
    reading = pipeline.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
    with contextlib.closing(iter(reading.mp_prefetch(options))) as batches:
        yield from batches


def spdl_batches(work: type, workers: int) -> Iterator[Any]:
    """A pipeline of threads, in order, that loads and collates a batch in each call."""
    from spdl.pipeline import PipelineBuilder

    dataset = work()
    size, collate = dataset.batch_size, dataset.collate_fn or torch.utils.data.default_collate

    def load(start: int) -> Any:
        if size is None:
            return torch.utils.data.default_convert(dataset[start])
        return collate([dataset[index] for index in range(start, start + size)])

    builder = PipelineBuilder().add_source(range(0, len(dataset), size or 1))
    pipeline = builder.pipe(load, concurrency=workers, output_order="input").add_sink(4).build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline


PEERS = {"Grain": grain_batches, "SPDL": spdl_batches}


def installed_peers() -> dict[str, Callable[[type, int], Iterator[Any]]]:
    return {name: start for name, start in PEERS.items() if importlib.util.find_spec(name.lower())}
