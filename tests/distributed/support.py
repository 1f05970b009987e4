"""Real process groups, over gloo on the loopback interface."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch.distributed as dist

from tests.support import LOOPBACK

TIMEOUT = datetime.timedelta(seconds=90)


def on_ranks(world_size, function):
    """Run `function` on each rank of a new group, and return the results. Ranks are forked, to import torch once."""

    def main(rank, directory):
        os.environ.update(LOOPBACK)
        dist.init_process_group("gloo", f"file://{directory}/store", TIMEOUT, rank=rank, world_size=world_size)
        try:
            outcome = True, function()
            dist.barrier()
        except BaseException:
            outcome = False, traceback.format_exc()
        Path(directory, str(rank)).write_bytes(pickle.dumps(outcome))

    with tempfile.TemporaryDirectory() as directory:
        context, deadline = multiprocessing.get_context("fork"), time.monotonic() + 120
        processes = [context.Process(target=main, args=(rank, directory)) for rank in range(world_size)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                process.kill()
        outcomes = [pickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(world_size)]
    assert all(passed for passed, _ in outcomes), "\n".join(trace for passed, trace in outcomes if not passed)
    return [result for _, result in outcomes]
