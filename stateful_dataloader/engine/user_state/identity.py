"""Checksums of what says which sample an index is: a `Subset`'s indices, and a dataset's lists of names or paths.

A state holds indices. They mean other samples after an unseeded `random_split`, or an `os.listdir` in another order,
though the length is the same. Those lists are read here, in one pass and with no sample loaded.

A dataset may also change such a list as it runs, to cache a sample or to resample for an epoch. So a state has each
checksum as the run's loader was built and as it stood at the save, and a resume needs only one of the two to agree.
"""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ...checkpoint.records import Identity
from ...introspection.probing import attributes_of, cache_by_class, call_or_default, length_of

MAX_DEPTH = 16  # datasets inside each other
_MAX_NAME = 4096  # characters. A list of longer texts is the data itself.
_MAX_FIELDS = 32  # of a record
_CHUNK = 1 << 16  # items at a time
_QUERY = re.compile(r"(://[^?\0]*)\?[^\0]*")
_FILE_NAME = re.compile(r"[/\\]|\.\w{1,8}$")
_NOT_DATASETS = (str, bytes, Mapping, list, tuple, range, np.ndarray, torch.Tensor, torch.nn.Module)

Checksums = dict[str, int]
_NONE: Checksums = {}


class DataIdentity:
    """Those of one loader's dataset. Each pass over it is kept until `forget`, so that no save repeats it."""

    def __init__(self, dataset: object, sampler: object = None) -> None:
        self._read = functools.partial(checksums_in, dataset, sampler)
        self._first = self._read()  # as this loader was built
        self._runs_first = self._first  # as the run's first loader was
        self._present: Checksums | None = None

    def forget(self) -> None:
        """An epoch begins or ends, or is named."""
        self._present = None

    def saved(self) -> Identity:
        if self._present is None:
            self._present = self._read()
        first = self._runs_first
        return Identity(first, {name: value for name, value in self._present.items() if first.get(name) != value})

    def take_up(self, saved: Identity) -> None:
        if saved.first or saved.changed:
            self._runs_first, self._present = saved.first, saved.first | saved.changed

    def differing(self, saved: Identity) -> str | None:
        """The path of a list that is another than the saved run's. The dataset's state must have been restored."""
        first = self._first
        at_save = saved.first | saved.changed
        doubted = [name for name in at_save if name not in first or first[name] != saved.first.get(name)]
        now = self._read() if doubted else {}
        names = (name for name in doubted if name in saved.first and now.get(name, at_save[name]) != at_save[name])
        return next((name.rpartition(":")[0] for name in names), None)


def checksums_in(dataset: object, sampler: object = None) -> Checksums:
    """By a list's path, a colon and its length, or else the checksum of its sorted names. Only equal keys compare."""
    checksums: Checksums = {}
    if isinstance(dataset, torch.utils.data.IterableDataset):  # It has no indices, and may shuffle its list in place.
        return checksums
    for path, owner in _datasets_in("dataset", dataset, set(), MAX_DEPTH):
        done: set[int] = set()  # `ImageFolder` has one list under two names.
        for name, value in attributes_of(owner).items():
            if id(value) not in done:
                done.add(id(value))
                checksums |= call_or_default(_NONE, _checksums_of, f"{path}/{name}", value, owner)
    if isinstance(dataset, list | tuple):
        checksums |= call_or_default(_NONE, _checksums_of, "dataset", dataset, dataset)
    if isinstance(sampler, torch.utils.data.SubsetRandomSampler):  # It is a split, as a `Subset` is.
        checksums |= call_or_default(_NONE, _checksums_of, "sampler/indices", sampler.indices, sampler)
    return checksums


def _datasets_in(path: str, value: object, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    if not depth or id(value) in seen or not _is_dataset(type(value)):
        return
    seen.add(id(value))
    yield path, value
    for name, part in attributes_of(value).items():
        inner: Any = {name: part}
        if type(part) in (list, tuple) and part and _is_dataset(type(part[0])):
            inner = {f"{name}/{place}": each for place, each in enumerate(part)}
        elif type(part) is dict and part and _is_dataset(type(next(iter(part.values())))):
            inner = {f"{name}/{key}": each for key, each in part.items() if type(key) in (str, int)}
        for key, each in inner.items():
            yield from _datasets_in(f"{path}/{key}", each, seen, depth - 1)


@cache_by_class
def _is_dataset(kind: type) -> bool:
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not hasattr(kind, "keys")
    return is_indexed and not issubclass(kind, _NOT_DATASETS)


def _checksums_of(path: str, value: Any, owner: object) -> Checksums:
    """One for a list of names, or for each field of its records, or each column of a table, that has names."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, pandas.DataFrame):
        columns = (_checksums_of(f"{path}/{name}", column, owner) for name, column in value.items())
        return {key: checksum for each in columns for key, checksum in each.items()}
    if pandas is not None and isinstance(value, pandas.Series) and len(value) and _is_name(value.iloc[0]):
        value = value.to_numpy(object)
    if type(value) not in (list, tuple, range, np.ndarray, torch.Tensor) or len(value) < 2:
        return {}
    is_indices = path.endswith("/indices")
    fields = [] if is_indices or type(value) is torch.Tensor else _fields_with_names(value[0])
    if (is_indices or fields) and len(value) == length_of(owner):
        if is_indices:
            return {f"{path}:{len(value)}": _of_indices(value)}
        return {f"{path}{'' if each is None else f'/{each}'}:{len(value)}": _of_names(value, each) for each in fields}
    # These may be shards, or else the files of a cache. So they count only if they are the same in another order.
    if fields == [None] and _FILE_NAME.search(_as_text(value[0])):
        return {f"{path}:{_of_names(sorted(map(_as_text, value)), None)}": _of_names(value, None)}
    return {}


def _of_indices(indices: Any) -> int:
    if type(indices) is range and len(indices) > _CHUNK:  # It may have billions.
        return zlib.crc32(repr((indices[0], indices.step)).encode())
    return zlib.crc32(np.ascontiguousarray(indices, np.int64).data)


def _fields_with_names(item: Any) -> list[Any]:
    """The keys of a record's names, as in `(path, label)`. None stands for an item that is a name itself."""
    if _is_name(item):
        return [None]
    if type(item) is dict and len(item) <= _MAX_FIELDS:
        return sorted(key for key in item if type(key) is str and _is_name(item[key]))
    if isinstance(item, list | tuple | np.ndarray) and len(item) <= _MAX_FIELDS:
        return [place for place, part in enumerate(item) if _is_name(part)]
    return []


def _is_name(value: object) -> bool:
    return isinstance(value, PurePath) or (isinstance(value, str | np.bytes_) and 0 < len(value) <= _MAX_NAME)


def _as_text(name: Any) -> str:
    return os.fsdecode(name) if isinstance(name, bytes) else str(name)


def _of_names(items: Sequence[Any], field: Any) -> int:
    """Of the files' names, with their last folders if they repeat. If they still do, of all but the common root."""

    def chunks() -> Iterator[list[str]]:
        for start in range(0, len(items), _CHUNK):
            chunk: Any = items[start : start + _CHUNK]
            names = list(chunk if field is None else map(operator.itemgetter(field), chunk))
            yield names if {str}.issuperset(map(type, names)) else list(map(_as_text, names))

    has_folders = "/" in _as_text(items[0] if field is None else items[0][field])
    for depth in (1, 2) if has_folders else ():
        ends = ["/".join(name.partition("?")[0].rsplit("/", depth)[-depth:]) for names in chunks() for name in names]
        if len(set(ends)) == len(ends):
            return zlib.crc32("\0".join(ends).encode(errors="surrogatepass"))
    common = os.path.commonprefix([edge for names in chunks() for edge in (min(names), max(names))])  # noqa: RUF071
    common = common.partition("?")[0]
    root = common[: max(common.rfind("/"), common.rfind("\\")) + 1]
    checksum = 0
    for names in chunks():
        text = "\0" + "\0".join(names)
        text = _QUERY.sub(r"\1", text) if "?" in text else text
        checksum = zlib.crc32(text.replace("\0" + root, "\0").encode(errors="surrogatepass"), checksum)
    return checksum
