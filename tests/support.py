"""Helpers that the tests share."""

import io
import itertools
import os
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import torch

from stateful_dataloader.checkpoint.codec import unseal

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def plain(batches):
    return [batch.tolist() for batch in batches]


def take(batches, count):
    return plain(itertools.islice(batches, count))


def indices(batches):
    return [sample[0] for batch in batches for sample in batch]


def epochs(loader, count):
    return [plain(loader) for _ in range(count)]


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def cut(loader, batches):
    """The first batches, and the state after them."""
    iterator = iter(loader)
    return take(iterator, batches), through_disk(loader.state_dict())


def resumed(loader, state, **options):
    loader.load_state_dict(state, **options)
    return loader


def script(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def run(command, **options):
    options = {"capture_output": True, "text": True, "timeout": 150, "env": ENVIRONMENT} | options
    return subprocess.run(command, **options)


def output_of(command, **options):
    result = run(command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def body(state):
    """What is inside a state's envelope."""
    return unseal(state)[1]


def with_body(state, **fields):
    [key] = state.keys() - {"format", "version"}
    return state | {key: (body(state) | fields,)}


def skips_finally(frame):
    """Whether an error that a profile hook raises as `frame` is entered would skip the frame's `finally` blocks.

    Python 3.10 skips them in a generator that it is resuming. A real signal does not.
    """
    return sys.version_info < (3, 11) and frame.f_lasti >= 0
