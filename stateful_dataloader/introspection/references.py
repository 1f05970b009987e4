"""What one object holds, one level down. None of the object's own code is run to find that out."""

from __future__ import annotations

import dis
import enum
import functools
import gc
import inspect
import io
import logging
import os
import pathlib
import queue
import random
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from .. import torch_private
from .probing import attribute, cache_by_class, slots_of

GENERATOR_TYPES = (
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    np.random.SeedSequence,
    torch.Generator,
)
_FOLDERS = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    os.path.dirname(os.path.dirname(__file__)),
)
_NOT_THE_USERS = ("<frozen", *(os.path.join(folder, "") for folder in _FOLDERS))
_OUR_PACKAGE = __name__.partition(".")[0]
_OUR_WORKINGS = tuple(f"{_OUR_PACKAGE}.{name}" for name in ("engine", "checkpoint", "nodes.cursor", "nodes.ahead"))
_OUR_LOOPS = f"{_OUR_PACKAGE}.engine.control.loops"  # A dataset may hold another loader's `cycle()`.
_CLASSES_WITHOUT_STATE = frozenset({*sys.stdlib_module_names, "torch", "numpy", _OUR_PACKAGE})
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"_modules"}
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_CACHE = type(functools.cache(len))
_FEW_RESULTS = 16
_INERT = (
    *(type(None), str, bytes, bytearray, int, float, complex, range, slice, set, frozenset, enum.Enum),
    *(torch.Tensor, torch.dtype, torch.device, np.ndarray, np.generic, np.dtype, pathlib.PurePath),
    *(type, types.ModuleType, types.GeneratorType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(logging.Logger, threading.Thread, queue.Queue, io.IOBase),
    *weakref.ProxyTypes,  # A dead one raises when it is looked at.
)


class Reference(NamedTuple):
    """`value` is what `read(holder, key)` gives."""

    name: str
    value: Any
    holder: Any
    key: Any
    is_global: bool = False  # a function names it, and the rest of the program can too


@cache_by_class
def is_inert(kind: type) -> bool:
    """Its instances hold no generator and no state of the user's that can be seen."""
    module = str(kind.__module__)
    return issubclass(kind, _INERT) or (module.startswith(_OUR_WORKINGS) and module != _OUR_LOOPS)


def is_container(value: object) -> bool:
    return issubclass(type(value), dict | list | tuple | deque)


def base_of(container: object) -> Any:
    """The built-in type through which it is read, since a subclass's methods may load or compute its items."""
    return _base_of(type(container))


@cache_by_class
def _base_of(kind: type) -> Any:
    return next(base for base in (dict, list, tuple, deque) if issubclass(kind, base))


def read(holder: Any, key: Any) -> Any:
    """None if nothing is there."""
    try:
        if issubclass(type(holder), dict):
            return dict.get(holder, key)
        if type(holder) is types.CellType:
            return holder.cell_contents
        if type(key) is types.MemberDescriptorType:
            return key.__get__(holder)
        return holder[key] if type(holder) in (list, deque, types.MappingProxyType) else None
    except (AttributeError, LookupError, ValueError):
        return None


def own_attributes(value: object) -> dict[str, Any] | None:
    """Its `__dict__` itself."""
    attributes = attribute(value, "__dict__") if type(value).__dictoffset__ or _is_local(value) else None
    return attributes if issubclass(type(attributes), dict) else None


def references_of(value: Any) -> Iterable[Reference]:
    """All but the items of a container. Empty slots and cells are among them."""
    kind = type(value)
    if issubclass(kind, type):
        return _of_class(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if issubclass(kind, functools.partial):
        return _fixed(func=value.func, args=value.args, keywords=value.keywords)
    if issubclass(kind, _METHODS) or kind.__name__ == "cython_function_or_method":
        return _fixed(__self__=attribute(value, "__self__"), __func__=attribute(value, "__func__"))
    return _of_cache(value) if kind is _CACHE else _of_instance(value)


@cache_by_class
def has_references(kind: type) -> bool:
    """Whether a class itself is worth a look."""
    return str(kind.__module__).partition(".")[0] not in _CLASSES_WITHOUT_STATE


def _is_local(value: object) -> bool:
    return issubclass(type(value), threading.local)


def _fixed(**parts: Any) -> list[Reference]:
    return [Reference(name, part, None, name) for name, part in parts.items() if part is not None]


def _of_instance(value: Any) -> Iterator[Reference]:
    kind = type(value)
    attributes = own_attributes(value)
    if attributes is not None and attributes is not value:
        names = list(dict.keys(attributes))  # a copy, since a background thread may be changing it
        if issubclass(kind, DataLoader):
            names = [name for name in names if not torch_private.is_torchs_iterator(attributes[name])]
        elif issubclass(kind, torch.nn.Module):
            names = [name for name in names if name not in _MODULE_BOOKKEEPING]
        for name in names:
            yield Reference(str(name), dict.get(attributes, name), attributes, name)
    for name, slot in slots_of(kind).items():
        yield Reference(name, read(value, slot), value, slot)


def _of_class(kind: type) -> Iterator[Reference]:
    for base in filter(has_references, kind.__mro__):
        attributes = vars(base)
        for name, value in list(attributes.items()):
            function: Any = value.fget if type(value) is property else value
            if type(function) in (staticmethod, classmethod):
                function = function.__func__
            if type(function) is types.FunctionType:
                function = _undecorated(function)
                if name != "__init__" and _is_users_function(function):
                    yield from (part._replace(name=f"{name}/{part.name}") for part in _of_function(function))
            elif not name.startswith(("__", "_abc_")):
                yield Reference(name, value, attributes, name)


def _of_function(function: types.FunctionType) -> Iterator[Reference]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield Reference(name, read(cell, None), cell, None)
    if function.__defaults__ or function.__kwdefaults__:
        yield from _fixed(__defaults__=function.__defaults__, __kwdefaults__=function.__kwdefaults__)
    if function.__dict__:
        yield from _of_instance(function)
    module = function.__globals__
    for name in _names_in(code) if _is_users_function(function) else ():
        if name in module:
            yield Reference(name, module[name], module, name, is_global=True)
            yield from _of_module(name, module[name], code)


def _of_module(name: str, value: Any, code: types.CodeType) -> Iterator[Reference]:
    """The variables of another of the user's modules that `code` may name."""
    variables = vars(value) if type(value) is types.ModuleType else {}
    if isinstance(path := variables.get("__file__"), str) and _is_users(path, variables):
        for each in filter(variables.__contains__, code.co_names):
            yield Reference(f"{name}.{each}", variables[each], variables, each, is_global=True)


def _of_cache(cached: Any) -> list[Reference]:
    """Only the garbage collector can see into `functools.cache`. A large one holds samples."""
    if cached.cache_info().currsize > _FEW_RESULTS:
        return []
    parts = [part for part in gc.get_referents(cached) if part is not vars(cached) and not callable(part)]
    return [Reference(f"#{number}", part, None, None) for number, part in enumerate(parts)]


def _undecorated(function: types.FunctionType) -> types.FunctionType:
    """The user's own, if a library's decorator has wrapped it."""
    inner = function if _is_users_function(function) else inspect.unwrap(function)
    return inner if type(inner) is types.FunctionType else function


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            names += _names_in(constant)
    return tuple(dict.fromkeys(names))


def _is_users(path: str, module: Mapping[str, Any]) -> bool:
    """There is no end to the globals of installed libraries, so only a module that keeps a generator is searched."""
    if not path.startswith(_NOT_THE_USERS):
        return True
    if str(module.get("__name__")).partition(".")[0] in _CLASSES_WITHOUT_STATE:
        return False
    return any(map(_is_generator, set(map(type, list(module.values())))))


@cache_by_class
def _is_generator(kind: type) -> bool:
    return issubclass(kind, GENERATOR_TYPES)


def _is_users_function(function: types.FunctionType) -> bool:
    """A library's decorator bears the module of what it wraps, and its own module's generator is not the data's."""
    module = function.__globals__
    return _is_users(function.__code__.co_filename, module if module.get("__name__") == function.__module__ else {})
