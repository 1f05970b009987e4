"""Lists what one object holds, one level down, without running the object's properties or iteration.

`references_of` knows where each kind of object keeps things, and `walk.py` applies it recursively:

    an instance          its attributes and slots                 "rng"
    a function           its closure, defaults and globals        "rng", "__defaults__", "RNG", "utils.RNG"
    a class              its attributes, and what methods hold    "rng", "__getitem__/RNG"
    a partial            its function and arguments               "func", "args", "keywords"
    a bound method       its object and its function              "__self__", "__func__"
    a cached function    its results                              "#0"

The names on the right become steps of the paths in checkpoints. So those names, their order, and the rules for what is
left out are all part of the checkpoint format.
"""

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

# Code in these places is not the user's own: the standard library, installed packages, and this package.
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    os.path.dirname(os.path.dirname(__file__)),
)
_LIBRARY_PATHS = ("<frozen", *(os.path.join(folder, "") for folder in _LIBRARY_FOLDERS))

_OUR_PACKAGE = __name__.partition(".")[0]
# Instances of classes from these modules are the loader's own machinery, so the search does not look inside them.
# Moving a class into or out of them changes the paths in checkpoints.
_OPAQUE_MODULES = tuple(f"{_OUR_PACKAGE}.{name}" for name in ("engine", "checkpoint", "nodes.cursor", "nodes.ahead"))
# The one exception to `_OPAQUE_MODULES`. A dataset may hold the iterator from another loader's `cycle()`, which is
# defined in `loops` and leads to that loader's dataset.
_LOOPS_MODULE = f"{_OUR_PACKAGE}.engine.control.loops"
# These packages' class attributes and global variables are not searched, though instances of their classes may be.
_PACKAGES_WITHOUT_STATE = frozenset({*sys.stdlib_module_names, "torch", "numpy", _OUR_PACKAGE})

# The attributes that every `nn.Module` has, such as its hooks and parameters, which are not searched. `_modules` is
# searched, since submodules may be transforms.
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"_modules"}
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_CACHED_FUNCTION = type(functools.cache(len))
_MAX_CACHED_RESULTS = 16

# The search does not look inside these types: they are plain data, or hold nothing of the dataset's that can be saved.
_INERT = (
    *(type(None), str, bytes, bytearray, int, float, complex, range, slice, set, frozenset, enum.Enum),
    *(torch.Tensor, torch.dtype, torch.device, np.ndarray, np.generic, np.dtype, pathlib.PurePath),
    *(type, types.ModuleType, types.GeneratorType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(logging.Logger, threading.Thread, queue.Queue, io.IOBase),
    *weakref.ProxyTypes,  # A dead proxy raises on any access.
)


class Reference(NamedTuple):
    """One thing that an object holds, and where it is held.

    `read(holder, key)` gives what is in that place now, which lets the engine notice that `value` has been replaced.
    """

    name: str  # what this adds to a path such as "dataset/rng": an attribute's name, a key or an index
    value: Any
    holder: Any  # the `__dict__`, container, closure cell or object with slots that `value` is in, or None
    key: Any  # where in `holder`: a key, an index or a slot's descriptor
    is_global: bool = False  # `value` is a global variable that a function reads, so other code may use it too.


def references_of(value: Any) -> Iterable[Reference]:
    """Return what `value` holds, apart from a container's items. An empty slot or closure cell has the value None."""
    kind = type(value)
    if issubclass(kind, type):
        return _of_class(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if issubclass(kind, functools.partial):
        return _read_only(func=value.func, args=value.args, keywords=value.keywords)
    if issubclass(kind, _METHODS) or kind.__name__ == "cython_function_or_method":
        return _read_only(__self__=attribute(value, "__self__"), __func__=attribute(value, "__func__"))
    return _of_cache(value) if kind is _CACHED_FUNCTION else _of_instance(value)


def read(holder: Any, key: Any) -> Any:
    """Return what a `Reference`'s `holder` now has at `key`, or None if that is empty or cannot be read again."""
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


# What each kind of object holds.


def _of_instance(value: Any) -> Iterator[Reference]:
    kind = type(value)
    attributes = own_attributes(value)
    if attributes is not None and attributes is not value:
        names = list(dict.keys(attributes))  # a copy, since a background thread may be adding attributes
        if issubclass(kind, DataLoader):
            names = [name for name in names if not torch_private.is_torchs_iterator(attributes[name])]
        elif issubclass(kind, torch.nn.Module):
            names = [name for name in names if name not in _MODULE_BOOKKEEPING]
        for name in names:
            yield Reference(str(name), dict.get(attributes, name), attributes, name)
    for name, slot in slots_of(kind).items():
        yield Reference(name, read(value, slot), value, slot)


def _of_class(kind: type) -> Iterator[Reference]:
    """Yield the class attributes of `kind` and its bases, and what their methods and property getters hold."""
    for base in filter(is_searched_class, kind.__mro__):
        attributes = vars(base)
        for name, value in list(attributes.items()):
            function: Any = value.fget if type(value) is property else value
            if type(function) in (staticmethod, classmethod):
                function = function.__func__
            if type(function) is types.FunctionType:
                function = _undecorated(function)
                # Skip `__init__`, which does not run while samples load. What it stored is found as attributes.
                if name != "__init__" and _is_searched_function(function):
                    yield from (part._replace(name=f"{name}/{part.name}") for part in _of_function(function))
            elif not name.startswith(("__", "_abc_")):
                yield Reference(name, value, attributes, name)


def _of_function(function: types.FunctionType) -> Iterator[Reference]:
    """Yield a function's closure variables, default arguments and attributes, and the globals that it reads."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield Reference(name, read(cell, None), cell, None)
    if function.__defaults__ or function.__kwdefaults__:
        yield from _read_only(__defaults__=function.__defaults__, __kwdefaults__=function.__kwdefaults__)
    if function.__dict__:
        yield from _of_instance(function)
    module = function.__globals__
    for name in _globals_read_by(code) if _is_searched_function(function) else ():
        if name in module:
            yield Reference(name, module[name], module, name, is_global=True)
            yield from _of_module(name, module[name], code)


def _of_module(name: str, value: Any, code: types.CodeType) -> Iterator[Reference]:
    """If the global `name` is a module, yield those of its variables that `code` may read, such as `utils.RNG`."""
    variables = vars(value) if type(value) is types.ModuleType else {}
    if isinstance(path := variables.get("__file__"), str) and _has_searched_globals(path, variables):
        for each in filter(variables.__contains__, code.co_names):
            yield Reference(f"{name}.{each}", variables[each], variables, each, is_global=True)


def _of_cache(cached: Any) -> list[Reference]:
    """Return what a `functools.cache` holds, which only the garbage collector can see.

    A small cache may hold a generator, as for a cached `get_rng()`. A large one is taken to hold samples, and is
    skipped.
    """
    if cached.cache_info().currsize > _MAX_CACHED_RESULTS:
        return []
    parts = [part for part in gc.get_referents(cached) if part is not vars(cached) and not callable(part)]
    return [Reference(f"#{number}", part, None, None) for number, part in enumerate(parts)]


def _read_only(**parts: Any) -> list[Reference]:
    """Return a `Reference` for each argument that is not None. They have no `holder`, so a replacement goes unseen."""
    return [Reference(name, part, None, name) for name, part in parts.items() if part is not None]


def own_attributes(value: object) -> dict[str, Any] | None:
    """Return the object's `__dict__` itself, not a copy, or None if it has none.

    `__dictoffset__` is tested first: asking an object that has only slots for `__dict__` would run its `__getattr__`.
    """
    attributes = attribute(value, "__dict__") if type(value).__dictoffset__ or _is_thread_local(value) else None
    return attributes if issubclass(type(attributes), dict) else None


def _is_thread_local(value: object) -> bool:
    return issubclass(type(value), threading.local)


def _undecorated(function: types.FunctionType) -> types.FunctionType:
    """Return the function inside a library's decorator, such as `torch.no_grad()`, or else `function` itself."""
    inner = function if _is_searched_function(function) else inspect.unwrap(function)
    return inner if type(inner) is types.FunctionType else function


@functools.lru_cache(maxsize=4096)
def _globals_read_by(code: types.CodeType) -> tuple[str, ...]:
    """Return the global names that `code` reads, also in its nested functions and comprehensions, once each."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            names += _globals_read_by(constant)
    return tuple(dict.fromkeys(names))


# Which objects and which code are worth looking into.


@cache_by_class
def is_inert(kind: type) -> bool:
    """Whether the search for a dataset's generators and state skips instances of `kind`, as they can hold neither."""
    module = str(kind.__module__)
    return issubclass(kind, _INERT) or (module.startswith(_OPAQUE_MODULES) and module != _LOOPS_MODULE)


@cache_by_class
def is_searched_class(kind: type) -> bool:
    """Whether to search the class itself for state: yes, unless it is Python's, torch's, NumPy's or this package's."""
    return str(kind.__module__).partition(".")[0] not in _PACKAGES_WITHOUT_STATE


def _is_searched_function(function: types.FunctionType) -> bool:
    """Whether to look for random generators and state in the globals that `function` reads.

    If not, and `function` is a method, its closure and defaults are skipped too.

    A wrapper made by a library's decorator has the wrapped function's `__module__`, but the library's `__globals__`. A
    generator among those is not the dataset's. So if `__module__` and `__globals__` disagree, the globals are searched
    only if the function's file is the user's own code.
    """
    module = function.__globals__
    return _has_searched_globals(
        function.__code__.co_filename, module if module.get("__name__") == function.__module__ else {}
    )


def _has_searched_globals(path: str, module: Mapping[str, Any]) -> bool:
    """Whether the global variables of `module`, whose code is in the file `path`, are searched.

    Those of the user's own code always are. Following the globals of installed libraries would never end, so a
    library's module is searched only if one of its variables is a random generator.
    """
    if not path.startswith(_LIBRARY_PATHS):
        return True
    if str(module.get("__name__")).partition(".")[0] in _PACKAGES_WITHOUT_STATE:
        return False
    return any(map(_is_generator, set(map(type, list(module.values())))))


@cache_by_class
def _is_generator(kind: type) -> bool:
    return issubclass(kind, GENERATOR_TYPES)


def is_container(value: object) -> bool:
    return issubclass(type(value), dict | list | tuple | deque)


def base_of(container: object) -> Any:
    """Return `dict`, `list`, `tuple` or `deque`, whichever `container` is an instance of.

    Read the container through that type's methods, since a subclass's own may load or compute its items.
    """
    return _base_of(type(container))


@cache_by_class
def _base_of(kind: type) -> Any:
    return next(base for base in (dict, list, tuple, deque) if issubclass(kind, base))
