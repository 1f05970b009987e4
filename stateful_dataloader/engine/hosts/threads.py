"""Runs lanes in threads, for datasets that wait or that release the GIL."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from time import monotonic

import torch

from ...state.generators import GeneratorSet, States, WorkerGenerators, global_generators
from ...state.protocol import is_stateful
from ..lanes.failure import Failure
from ..lanes.fetch import Cancellation, Cancelled
from ..lanes.lane import Lane
from ..lanes.scope import Scope
from ..lanes.source import Source
from ..messages import Open, Reply, Request
from ..settings import Recipe
from .pool import GRACE, Pool, copy_dataset, make_lane

_GLOBAL_DRAW = (
    "The dataset drew from a global random generator in a thread worker. Threads share those, so the draws "
    "will not resume exactly: use stateful_dataloader.get_worker_info().generator."
)
_DUPLICATED = (
    "every thread worker would yield the whole stream, because the dataset never asked which worker it is. "
    "Shard it with stateful_dataloader.get_worker_info(): torch's function is per process and returns None here"
)


class ThreadPool(Pool):
    def __init__(self, recipe: Recipe, hosts: int, warn: Callable[[str], None]) -> None:
        cancellation = Cancellation()
        self._lanes = [_make_lane(number, recipe, cancellation) for number in range(recipe.workers)]
        self._must_shard = recipe.is_stream and recipe.workers > 1 and not _is_pipe(recipe)
        self._requests: list[queue.SimpleQueue[Request | None]] = [queue.SimpleQueue() for _ in range(hosts)]
        self._replies: queue.SimpleQueue[Reply | BaseException] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(
                target=_serve,
                args=(self._lanes, requests, self._replies),
                name=f"stateful_dataloader-worker-{host}",
                daemon=True,  # a sample that never returns must not hold up the interpreter's exit
            )
            for host, requests in enumerate(self._requests)
        ]
        self._started = False
        self._warn = warn
        self._globals = GeneratorSet(global_generators())
        self._watched: States | None = None
        self._stop = weakref.finalize(self, _stop, self._threads, self._requests, self._replies, cancellation)

    def send(self, request: Request) -> None:
        self._requests[request.lane % len(self._requests)].put(request)

    def receive(self, lane: int | None, timeout: float | None) -> Reply | None:
        if not self._started:
            # The first batch is made while the trainer waits, so any global draw is the dataset's.
            self._started, self._watched = True, self._globals.read()
            for thread in self._threads:
                thread.start()
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(reply, BaseException):
            raise reply
        if reply.samples:
            self._check(reply.lane)
        return reply

    def close(self) -> None:
        self._stop()

    def _check(self, lane: int) -> None:
        if self._must_shard and not self._lanes[lane].scope.context.info_was_read:
            raise RuntimeError(_DUPLICATED)
        if self._watched is not None:
            watched, self._watched = self._watched, None
            if watched != self._globals.read():
                self._warn(_GLOBAL_DRAW)


def _is_pipe(recipe: Recipe) -> bool:
    return isinstance(recipe.dataset, torch.utils.data.IterDataPipe)  # the lane shards those itself


def _make_lane(number: int, recipe: Recipe, cancellation: Cancellation) -> Lane:
    dataset = recipe.dataset
    if recipe.is_stream or is_stateful(dataset):
        dataset = copy_dataset(dataset, "thread workers each keep their own place in the data")
    scope = Scope(WorkerGenerators(torch.Generator()))
    return make_lane(number, recipe, Source(dataset, recipe.role), scope, cancellation)


def _serve(
    lanes: list[Lane], requests: queue.SimpleQueue[Request | None], replies: queue.SimpleQueue[Reply | BaseException]
) -> None:
    while (request := requests.get()) is not None:
        try:
            replies.put(lanes[request.lane].handle(request))
        except Cancelled:
            return
        except BaseException as error:  # such as SystemExit, which would end the thread in silence
            where = "while starting" if isinstance(request, Open) else "while making a batch"
            replies.put(Failure(error, where, request.lane).take())


def _stop(
    threads: list[threading.Thread],
    requests: list[queue.SimpleQueue[Request | None]],
    replies: queue.SimpleQueue[Reply | BaseException],
    cancellation: Cancellation,
) -> None:
    cancellation.requested = True
    replies.put(RuntimeError("the loader was closed while a batch was awaited"))
    for inbox in requests:
        inbox.put(None)
    deadline = monotonic() + GRACE
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - monotonic()))
