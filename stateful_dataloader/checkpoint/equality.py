"""Exact equality of users' values. It must be strict: `load_state_dict` is skipped if an object's state is equal.

`==` is not enough: it ignores a dict's order, takes 1 for True, and is useless for arrays and most objects. Comparing
pickles is too strict: those of equal values can differ in a set's order, or in whether two parts are one object.
"""

from __future__ import annotations

import copyreg
import marshal
import types
from typing import Any

import numpy as np
import torch

from ..introspection.probing import call_or_default
from ..transport.tensors import is_plain, memory_of, reduce_tensor

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_BY_IDENTITY = (type, types.FunctionType, types.ModuleType)


def is_equal(one: Any, other: Any, keys_in_any_order: bool = False) -> bool:
    """Whether two values agree in every type, order and bit. Objects are compared by what their pickles would hold."""
    waiting = [(one, other)]
    seen = {}  # Holds on to the compared pairs, so that no new object can reuse their ids.
    while waiting:
        one, other = waiting.pop()
        if one is other or (id(one), id(other)) in seen:
            continue
        seen[id(one), id(other)] = one, other
        if _type_of(one) is not _type_of(other) or isinstance(one, _BY_IDENTITY):
            return False
        if type(one) in (set, frozenset):
            if not _have_equal_items(one, other):
                return False
            continue
        if keys_in_any_order and type(one) is dict and one.keys() == other.keys():
            other = {key: other[key] for key in one}
        ones, others = _parts_of(one), _parts_of(other)
        if len(ones) != len(others):
            return False
        if not _SCALARS.issuperset(map(type, ones)):
            waiting += zip(ones, others, strict=True)
        elif not _SCALARS.issuperset(map(type, others)) or marshal.dumps(ones, 2) != marshal.dumps(others, 2):
            return False
    return True


def _type_of(value: Any) -> type:
    return np.ndarray if type(value) is np.memmap else type(value)  # A memmap is saved as a plain array.


def _parts_of(value: Any) -> list[Any]:
    """Return the simpler values that `value` consists of. Two values of one type are equal if these are."""
    kind = _type_of(value)
    if kind in _SCALARS:
        return [value]
    if kind in (list, tuple):
        return list(value)
    if kind is dict:
        return [*value, *value.values()]
    if kind is np.ndarray:
        return [repr(value.dtype), value.shape, _content_of(value)]
    if issubclass(kind, torch.Tensor):
        return _parts_of_tensor(value)
    if issubclass(kind, torch.UntypedStorage | torch.TypedStorage):
        return [torch.empty(0, dtype=torch.uint8).set_(value.untyped().cpu())]
    # An object that cannot be pickled equals only itself.
    return call_or_default([id(value)], _pickled_parts, value)


def _content_of(array: Any) -> Any:
    if array.dtype.names:  # Go field by field, since the padding in a structured array may hold anything.
        return [array[name] for name in array.dtype.names]
    return array.reshape(-1).tolist() if array.dtype.hasobject else array.tobytes()


def _parts_of_tensor(tensor: torch.Tensor) -> list[Any]:
    tensor = tensor if tensor.is_meta else tensor.cpu()
    if is_plain(tensor):
        return [str(tensor.dtype), tuple(tensor.shape), bytes(memory_of(tensor.contiguous()))]
    return list(reduce_tensor(tensor))


def _pickled_parts(value: Any) -> list[Any]:
    """Return what pickle would save of `value`: its constructor, arguments, state and items."""
    reducer: Any = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _have_equal_items(one: set[Any], other: set[Any]) -> bool:
    twins = {item: item for item in other}
    common = [item for item in one if item in twins]
    if len(one) != len(other) or not is_equal(common, [twins[item] for item in common]):
        return False
    # Unmatched items can still be equal if they hash by identity, as NaN and most users' objects do. Pair them up.
    left = list(other - one)
    for item in one - other:
        place = next((place for place, twin in enumerate(left) if is_equal(item, twin)), None)
        if place is None:
            return False
        del left[place]
    return True
