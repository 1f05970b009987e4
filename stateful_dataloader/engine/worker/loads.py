"""Splits the loading of samples into the read, which may overlap with others, and the functions that follow it."""

from __future__ import annotations

import bisect
import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from ...protocols import Functions, splits_loading


class Load(NamedTuple):
    """Passing what `read` gives through `functions` is what indexing the dataset does."""

    read: Callable[[], Any]
    functions: Functions = ()
    kind: type | None = None  # of the dataset that is read


def load_of(dataset: Any, index: Any) -> Load:
    kind = type(dataset)
    if kind is Subset and not isinstance(index, list):
        return load_of(dataset.dataset, dataset.indices[index])
    if kind is ConcatDataset and isinstance(index, numbers.Integral) and 0 <= int(index) < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return load_of(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    if splits_loading(dataset) and not isinstance(index, slice):
        source, position, functions = dataset._source_of(index)
        inner = load_of(source, position)
        return inner._replace(functions=inner.functions + functions)
    return Load(functools.partial(operator.getitem, dataset, index), (), kind)


def load_of_many(dataset: Any, indices: Sequence[Any]) -> Load:
    """The same for a dataset that has `__getitems__`."""
    if type(dataset) is Subset:
        return load_of_many(dataset.dataset, [dataset.indices[index] for index in indices])
    if splits_loading(dataset):
        read, functions = dataset._source_of_many(indices)
        return Load(read, tuple(functools.partial(_map_list, function) for function in functions))
    return Load(functools.partial(dataset.__getitems__, indices))


def _map_list(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [function(item) for item in items]


def is_async(dataset: Any) -> bool:
    kind = type(dataset)
    if kind is Subset:
        return is_async(dataset.dataset)
    if kind is ConcatDataset:
        return any(map(is_async, dataset.datasets))
    if splits_loading(dataset):
        return any(map(is_async, dataset._sources()))
    return any(inspect.iscoroutinefunction(getattr(kind, name, None)) for name in ("__getitem__", "__getitems__"))
