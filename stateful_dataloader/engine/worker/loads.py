"""Splits the loading of samples into the read, which may overlap with others, and the functions that follow it."""

from __future__ import annotations

import bisect
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

from torch.utils.data import ConcatDataset, StackDataset, Subset

from ...protocols import Functions, loops_over_items, splits_loading
from .awaiting import awaited


class Load(NamedTuple):
    """Passing what `read` gives through `functions` is what indexing the dataset does."""

    read: Callable[[], Any]
    functions: Functions = ()
    kind: type | None = None  # of the dataset that is read
    is_batch: bool = False


def load_of(dataset: Any, index: Any) -> Load:
    if _is_subset(dataset) and not isinstance(index, list):
        return load_of(dataset.dataset, dataset.indices[index])
    if _is_concatenation(dataset) and isinstance(index, numbers.Integral) and 0 <= int(index) < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return load_of(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    if splits_loading(dataset) and not isinstance(index, slice):
        source, position, functions = dataset._source_of(index)
        inner = load_of(source, position)
        return inner._replace(functions=inner.functions + functions)
    return Load(functools.partial(operator.getitem, dataset, index), (), type(dataset))


def load_of_many(dataset: Any, indices: Sequence[Any]) -> Load:
    """The same for a dataset that has `__getitems__`."""
    if _is_subset(dataset):
        return load_of_many(dataset.dataset, [dataset.indices[index] for index in indices])
    if splits_loading(dataset):
        read, functions = dataset._source_of_many(indices)
        return Load(read, tuple(functools.partial(_map_list, function) for function in functions), is_batch=True)
    return Load(functools.partial(dataset.__getitems__, indices), is_batch=True)


def _map_list(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [awaited(function(item)) for item in items]


def gets_many(dataset: Any) -> bool:
    """Whether its `__getitems__` is more than a loop over single items, which the loader can run for itself."""
    while _is_subset(dataset):
        dataset = dataset.dataset
    if _keeps_methods_of(StackDataset, dataset):
        return any(
            map(gets_many, dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
        )
    return not loops_over_items(dataset) and bool(getattr(dataset, "__getitems__", None))


def _is_subset(dataset: object) -> TypeGuard[Subset[Any]]:
    return _keeps_methods_of(Subset, dataset)


def _keeps_methods_of(wrapper: type, dataset: object) -> bool:
    """A subclass counts for as long as it leaves torch's ways of loading alone."""
    names = "__getitem__", "__getitems__"
    return all(getattr(type(dataset), name, None) is getattr(wrapper, name) for name in names)


def _is_concatenation(dataset: object) -> TypeGuard[ConcatDataset[Any]]:
    return getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__
