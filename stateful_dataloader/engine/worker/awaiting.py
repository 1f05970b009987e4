"""Awaits what a dataset returns, if that is a coroutine.

Only the returned value decides, so an `async def __getitem__` works behind any wrapper.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from types import CoroutineType
from typing import Any

_THREAD_NAME = "stateful_dataloader-loop"
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process


def awaited(value: Any, around: Callable[[], AbstractContextManager[None]] = nullcontext) -> Any:
    """The result of `value` if it is a coroutine, and otherwise `value`. The coroutine runs inside `around()`."""
    if type(value) is not CoroutineType and is_pending(value):
        value = _with_results(value)
    # On the loop itself nothing may block. The caller there is a coroutine of the user's, and can await it.
    if type(value) is not CoroutineType or threading.current_thread().name == _THREAD_NAME:
        return value
    loop = _loops.get(os.getpid()) or _start_loop()
    result, errors = asyncio.run_coroutine_threadsafe(_outcome_of(value, around), loop).result()
    if errors:
        raise errors.pop()  # A variable that held it would make a cycle through the traceback.
    return result


def is_pending(sample: Any) -> bool:
    """Whether it is a coroutine, or a tuple or dict with one among its fields, as `StackDataset` gives."""
    kind = type(sample)
    if kind is tuple or kind is dict:
        return CoroutineType in map(type, sample.values() if kind is dict else sample)
    return kind is CoroutineType


def then(function: Callable[[Any], Any], sample: Any) -> Any:
    """`function` of the awaited sample. On the event loop itself, that is another coroutine."""
    sample = awaited(sample)
    return _call_with_result(function, sample) if type(sample) is CoroutineType else function(sample)


async def _call_with_result(function: Callable[[Any], Any], sample: Any) -> Any:
    return await _result_of(function(await _result_of(sample)))


async def _with_results(sample: Any) -> Any:
    if type(sample) is dict:
        return {key: await _result_of(field) for key, field in sample.items()}
    return tuple([await _result_of(field) for field in sample])


async def _result_of(value: Any) -> Any:
    while type(value) is CoroutineType:  # An `async def` wrapper may return its dataset's coroutine.
        value = await value
    return await _with_results(value) if is_pending(value) else value


def all_awaited(samples: Any, wait: Callable[[Any], Any] = awaited) -> Any:
    """For what `__getitems__` returns: it may be a coroutine, or a list of them."""
    samples = wait(samples)
    if type(samples) is not list or not any(map(is_pending, samples)):
        return samples
    try:
        return list(map(wait, samples))
    finally:
        _close(samples)


def runs_coroutines(collate_fn: Callable[[Any], Any], is_batched: bool) -> bool:
    """Whether it awaits its samples itself, as it must under torch's loader. It is given one that does nothing."""
    sample = asyncio.sleep(0)
    result = None
    with suppress(Exception):  # One that wants plain samples fails, and so may one that has got None from this.
        result = collate_fn([sample] if is_batched else sample)
    has_run = inspect.getcoroutinestate(sample) != inspect.CORO_CREATED
    _close([sample, result])
    return has_run or (inspect.isawaitable(result) and result is not sample)


def _close(values: list[Any]) -> None:
    """Python warns of a coroutine that is dropped unstarted."""
    for value in values:
        if type(value) is CoroutineType and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
            value.close()


async def _outcome_of(
    value: Coroutine[Any, Any, Any], around: Callable[[], AbstractContextManager[None]]
) -> tuple[Any, list[BaseException]]:
    try:
        with around():
            value = await _result_of(value)
    except BaseException as error:  # Even SystemExit, which would end the loop's thread.
        return None, [error]
    return value, []


def _start_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a dataset's connections belong to the loop that opened them."""
    made = asyncio.new_event_loop()
    loop = _loops.setdefault(os.getpid(), made)
    if loop is made:
        threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    else:  # Another reader was quicker.
        made.close()
    return loop
