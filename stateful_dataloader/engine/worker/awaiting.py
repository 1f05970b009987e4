"""Awaits the coroutines that an `async` dataset returns, on one background event loop for each process.

Only the returned value decides whether to await, so an `async def __getitem__` works behind any wrapper:

    sample = awaited(dataset[3])    # blocks for the result of a coroutine; a plain sample is returned as it is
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
# Each process's event loop, by process id. A forked child needs its own, since a fork does not copy the loop's thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def awaited(value: Any, around: Callable[[], AbstractContextManager[None]] = nullcontext) -> Any:
    """Await `value` inside `around()` if it is a coroutine, or a tuple or dict that holds some. Return the result."""
    if type(value) is not CoroutineType and is_pending(value):
        value = _with_results(value)
    # On the event loop's own thread, blocking would deadlock. The caller there is a coroutine, which can await `value`.
    if type(value) is not CoroutineType or threading.current_thread().name == _THREAD_NAME:
        return value
    loop = _loops.get(os.getpid()) or _start_loop()
    result, errors = asyncio.run_coroutine_threadsafe(_outcome_of(value, around), loop).result()
    if errors:
        raise errors.pop()  # An error held in a variable would form a reference cycle with its traceback.
    return result


def is_pending(sample: Any) -> bool:
    """Whether `sample` is a coroutine, or a tuple or dict with one among its fields, as `StackDataset` gives."""
    kind = type(sample)
    if kind is tuple or kind is dict:
        return CoroutineType in map(type, sample.values() if kind is dict else sample)
    return kind is CoroutineType


def then(function: Callable[[Any], Any], sample: Any) -> Any:
    """Return `function` applied to the awaited sample.

    The event loop's own thread cannot block to wait, so there this returns a coroutine that gives the same result.
    """
    sample = awaited(sample)
    return _call_with_result(function, sample) if type(sample) is CoroutineType else function(sample)


async def _call_with_result(function: Callable[[Any], Any], sample: Any) -> Any:
    return await _result_of(function(await _result_of(sample)))


async def _with_results(sample: Any) -> Any:
    """Return the tuple or dict `sample` with each field awaited."""
    if type(sample) is dict:
        return {key: await _result_of(field) for key, field in sample.items()}
    return tuple([await _result_of(field) for field in sample])


async def _result_of(value: Any) -> Any:
    while type(value) is CoroutineType:  # An `async def` wrapper may return its dataset's coroutine.
        value = await value
    return await _with_results(value) if is_pending(value) else value


def all_awaited(samples: Any, wait: Callable[[Any], Any] = awaited) -> Any:
    """Await what `__getitems__` returned, which may be a coroutine or a list of coroutines."""
    samples = wait(samples)
    if type(samples) is not list or not any(map(is_pending, samples)):
        return samples
    try:
        return list(map(wait, samples))
    finally:
        _close(samples)


def runs_coroutines(collate_fn: Callable[[Any], Any], is_batched: bool) -> bool:
    """Whether `collate_fn` awaits an `async` dataset's samples itself, as it must under torch's loader.

    To find out, it is called with a coroutine that does nothing.
    """
    sample = asyncio.sleep(0)
    result = None
    # A `collate_fn` that expects plain samples fails here, and so may one that awaits the dummy and gets None.
    with suppress(Exception):
        result = collate_fn([sample] if is_batched else sample)
    has_run = inspect.getcoroutinestate(sample) != inspect.CORO_CREATED
    _close([sample, result])
    return has_run or (inspect.isawaitable(result) and result is not sample)


def _close(values: list[Any]) -> None:
    """Close the coroutines in `values` that never started, since Python warns when it collects one."""
    for value in values:
        if type(value) is CoroutineType and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
            value.close()


async def _outcome_of(
    value: Coroutine[Any, Any, Any], around: Callable[[], AbstractContextManager[None]]
) -> tuple[Any, list[BaseException]]:
    """Await `value`, and return its result and a list that holds its error, if it raised one."""
    try:
        with around():
            value = await _result_of(value)
    except BaseException as error:  # Catch `SystemExit` too, or it would end the event loop's thread.
        return None, [error]
    return value, []


def _start_loop() -> asyncio.AbstractEventLoop:
    """Start this process's event loop. It is never replaced, since connections belong to the loop that opened them."""
    made = asyncio.new_event_loop()
    loop = _loops.setdefault(os.getpid(), made)
    if loop is made:
        threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    else:  # Another thread has started one first.
        made.close()
    return loop
