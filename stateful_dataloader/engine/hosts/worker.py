"""Runs lanes in processes: the worker's side."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection
from time import perf_counter

import torch

from ... import torch_private
from ...state.generators import WorkerGenerators
from ...transport.channel import Channel, Parcel
from ...transport.codec import find_unpicklable
from ..lanes.collate import collate_into
from ..lanes.failure import Failure, describe_indices
from ..lanes.fetch import Cancellation, Cancelled
from ..lanes.lane import Lane
from ..lanes.scope import Scope
from ..lanes.source import Source
from ..messages import Reply
from ..settings import Recipe
from . import lifeline, wire
from .pool import copy_dataset, make_lane

CANCEL_SIGNAL = getattr(signal, "SIGURG", 0)  # harmless by default, and no scheduler sends it
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def serve(connection: socket.socket, watched: Connection, recipe: Recipe, numbers: range) -> None:
    # The collector writes to every object that it visits, which would copy the trainer's pages.
    gc.freeze()
    cancellation = Cancellation()
    torch_private.report_fatal_signals()
    lifeline.ignore_trainer_signals()
    lifeline.die_with_trainer(watched)
    signal.signal(CANCEL_SIGNAL, lambda number, frame: setattr(cancellation, "requested", True))
    _tune_process()
    torch.manual_seed(recipe.base_seed + numbers[0])  # for accelerators; each lane seeds the CPU's generator
    connection.setblocking(True)
    channel = Channel(connection)
    collate_into(channel.arena)
    with contextlib.suppress(EOFError, Cancelled):
        try:
            lanes = _make_lanes(recipe, numbers, cancellation)
        except TypeError as error:
            _refuse(channel, error)
        else:
            _answer(channel, lanes, cancellation)


def _tune_process() -> None:
    torch.set_num_threads(1)
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        # The same share of the CPU, but a worker that is woken with a task does not preempt the trainer.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # glibc would hand each batch's samples back to the kernel, and fault every page in again for the next.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _make_lanes(recipe: Recipe, numbers: range, cancellation: Cancellation) -> dict[int, Lane]:
    lanes = {}
    for number in numbers:
        dataset = recipe.dataset
        if number != numbers[0]:
            dataset = copy_dataset(dataset, "several saved workers finish their epoch in one process")
        scope = Scope(WorkerGenerators(), borrowed=len(numbers) > 1)
        lanes[number] = make_lane(number, recipe, Source(dataset, recipe.role), scope, cancellation, remote=True)
    torch_private.set_worker_info(lanes[numbers[0]].scope.torch_info)
    return lanes


def _next_message(channel: Channel) -> object:
    while not channel.has_message():
        channel.read()
    return channel.pop()


def _answer(channel: Channel, lanes: dict[int, Lane], cancellation: Cancellation) -> None:
    sending = 0.0  # reported with the next reply
    while not cancellation.requested:
        request = wire.rebuild_request(_next_message(channel))
        reply = lanes[request.lane].handle(request)
        started = perf_counter()
        parcel = _pack(channel, reply, sending, getattr(request, "indices", None))
        del request, reply  # Whatever still holds the batch now belongs to the user's code.
        channel.send(parcel)
        sending = perf_counter() - started


def _pack(channel: Channel, reply: Reply, sending: float, indices: object) -> Parcel:
    try:
        return channel.pack(wire.flatten_reply(reply, sending))
    except Exception as cause:
        path = find_unpicklable(reply.batch, "batch")
        error = TypeError(f"{path} cannot be pickled, so it cannot leave its worker: {cause}")
        failure = Failure(error, f"while sending {describe_indices(indices)}", reply.lane)
        return channel.pack(wire.flatten_reply(reply._replace(batch=None, samples=0, failure=failure), sending))


def _refuse(channel: Channel, error: Exception) -> None:
    while True:
        lane = wire.rebuild_request(_next_message(channel)).lane
        channel.send(_pack(channel, Reply(lane, failure=Failure(error, "while starting", lane)), 0.0, None))
