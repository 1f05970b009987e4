"""Checks that an index means the same sample after a resume, by checksums of a dataset's lists of indices or names.

A checkpoint holds indices. After an unseeded `random_split`, or an `os.listdir` in another order, they mean other
samples, though the dataset's length is the same. For `Subset(ImageFolder(root), indices)`, the checksums cover
"dataset/indices" and the paths in "dataset/dataset/samples". No sample is loaded.

A dataset may also change such a list as it runs, to cache a sample or to resample for an epoch. So a state has each
checksum both from when the run's first loader was built and from the save, and a resume needs only one of the two to
match.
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

MAX_DEPTH = 16  # how many levels of datasets inside datasets are followed
_MAX_NAME = 4096  # A string with more characters is taken for a sample's content, and not for a file name or an id.
_MAX_FIELDS = 32  # A record with more fields is not searched for file names or ids.
_CHUNK = 1 << 16  # how many names are processed at a time
_QUERY = re.compile(r"(://[^?\0]*)\?[^\0]*")
_FILE_NAME = re.compile(r"[/\\]|\.\w{1,8}$")
_NOT_DATASETS = (str, bytes, Mapping, list, tuple, range, np.ndarray, torch.Tensor, torch.nn.Module)

Checksums = dict[str, int]
_NONE: Checksums = {}


class DataIdentity:
    """Checksums of a dataset's lists of indices and file names, to detect if an index means another sample on resume.

    They are cached until `forget`, so that not every save reads the lists.
    """

    def __init__(self, dataset: object, sampler: object = None) -> None:
        self._read = functools.partial(checksums_in, dataset, sampler)
        self._at_build = self._read()  # the checksums when this loader was built
        # The checksums when the run's very first loader was built. A load replaces them with the checkpoint's.
        self._at_first_build = self._at_build
        self._cached: Checksums | None = None

    def forget(self) -> None:
        """Drop the cached checksums.

        Call it at an epoch's start and end and at `set_epoch`, when a dataset may change its lists of indices or files.
        """
        self._cached = None

    def saved(self) -> Identity:
        if self._cached is None:
            self._cached = self._read()
        first = self._at_first_build
        return Identity(first, {name: value for name, value in self._cached.items() if first.get(name) != value})

    def take_up(self, saved: Identity) -> None:
        """Adopt a loaded state's checksums, so that later saves carry them on."""
        if saved.first or saved.changed:
            self._at_first_build, self._cached = saved.first, saved.first | saved.changed

    def differing(self, saved: Identity) -> str | None:
        """Return the attribute path of a list of indices or names that differs from the saved run's, or None.

        Call it after restoring the dataset's state, which may change those lists.
        """
        first = self._at_build
        at_save = saved.first | saved.changed
        suspect = [name for name in at_save if name not in first or first[name] != saved.first.get(name)]
        now = self._read() if suspect else {}
        names = (name for name in suspect if name in saved.first and now.get(name, at_save[name]) != at_save[name])
        return next((name.rpartition(":")[0] for name in names), None)


def checksums_in(dataset: object, sampler: object = None) -> Checksums:
    """Return the checksum of each list that maps indices to samples, such as a `Subset`'s indices or a list of files.

    A key is the list's attribute path and its length, as in "dataset/indices:1000". If a list of files does not have
    one entry for each sample, the key has the checksum of its sorted names in place of the length. Only checksums with
    equal keys are ever compared.
    """
    checksums: Checksums = {}
    # A stream is not read by index, and may shuffle its list of files in place.
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return checksums
    for path, owner in _datasets_in("dataset", dataset, set(), MAX_DEPTH):
        done: set[int] = set()  # `ImageFolder` has one list under two names.
        for name, value in attributes_of(owner).items():
            if id(value) not in done:
                done.add(id(value))
                checksums |= call_or_default(_NONE, _checksums_of, f"{path}/{name}", value, owner)
    if isinstance(dataset, list | tuple):
        checksums |= call_or_default(_NONE, _checksums_of, "dataset", dataset, dataset)
    if isinstance(sampler, torch.utils.data.SubsetRandomSampler):  # This sampler defines a split, as a `Subset` does.
        checksums |= call_or_default(_NONE, _checksums_of, "sampler/indices", sampler.indices, sampler)
    return checksums


def _datasets_in(path: str, value: object, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    """Yield `value` and the map-style datasets inside it, with their paths."""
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
    """Return the checksums of one attribute of the dataset `owner`, or none unless it lists indices, paths or ids.

    A list of records has one checksum for each field that holds strings or paths, and a `DataFrame` has one for each
    such column.
    """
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
            return {f"{path}:{len(value)}": _checksum_of_indices(value)}
        return {
            f"{path}{'' if each is None else f'/{each}'}:{len(value)}": _checksum_of_names(value, each)
            for each in fields
        }
    # A list of files without one entry for each sample may be the dataset's shards, or only a cache that is free to
    # change. So the checksum of the sorted names goes in the key. Only equal keys are compared, so a resume is refused
    # only if the same files come in another order.
    if fields == [None] and _FILE_NAME.search(_as_text(value[0])):
        return {f"{path}:{_checksum_of_names(sorted(map(_as_text, value)), None)}": _checksum_of_names(value, None)}
    return {}


def _checksum_of_indices(indices: Any) -> int:
    if type(indices) is range and len(indices) > _CHUNK:  # A range may have billions of items.
        return zlib.crc32(repr((indices[0], indices.step)).encode())
    return zlib.crc32(np.ascontiguousarray(indices, np.int64).data)


def _fields_with_names(item: Any) -> list[Any]:
    """Return the keys at which the record `item` holds a string or a path, such as [0] for `(path, label)`.

    Return [None] if `item` is itself a string or a path.
    """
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


def _checksum_of_names(items: Sequence[Any], field: Any) -> int:
    """Return a checksum of the names in `items` that does not change when the data moves to another folder.

    For "/data/cats/1.jpg" it covers "1.jpg" if such file names are unique, or else "cats/1.jpg" if those are unique.
    Failing both, it covers each path without the root that all have in common. A URL's query is left out.
    """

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
    common = common_prefix([edge for names in chunks() for edge in (min(names), max(names))])
    common = common.partition("?")[0]
    root = common[: max(common.rfind("/"), common.rfind("\\")) + 1]
    checksum = 0
    for names in chunks():
        text = "\0" + "\0".join(names)
        text = _QUERY.sub(r"\1", text) if "?" in text else text
        checksum = zlib.crc32(text.replace("\0" + root, "\0").encode(errors="surrogatepass"), checksum)
    return checksum


def common_prefix(names: list[str]) -> str:
    """Return the characters that all `names` begin with. `os.path.commonpath` would not do for URLs."""
    first, last = min(names, default=""), max(names, default="")
    return first[: next((at for at, (one, other) in enumerate(zip(first, last, strict=False)) if one != other), None)]
