"""`python -m tests.torchrun_partitioned` shows one hash of the global batches under real `torchrun`.

It runs a mixed and packed stream with count=12 on 1, 2, 3, 4 and 6 ranks, and then once more through kills that
change both the ranks and the workers.
"""

import hashlib
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.distributed import DistributedState, in_step
from stateful_dataloader.streams import Partitioned
from tests.integrations.support import from_all_ranks, launch
from tests.partitions import COUNT, by_number, pipeline
from tests.support import run

UNBROKEN = [(1, 2), (2, 0), (3, 1), (4, 2), (6, 1)]  # ranks and workers
KILLS = [(2, 1, 7), (3, 0, 5), (4, 2, 3), (6, 1, 2)]  # and the steps before each


def hash_of(batches):
    return hashlib.sha256(repr(batches).encode()).hexdigest()[:16]


def train(folder, workers, kill_after):
    loader = StatefulDataLoader(Partitioned(pipeline(), COUNT, seed=7), 2, num_workers=workers)
    checkpoint = {"data": DistributedState(loader)}
    batches = []
    if (folder / "batches.pt").exists():
        batches = torch.load(folder / "batches.pt")
        dcp.load(checkpoint, checkpoint_id=folder)
    for step, batch in enumerate(in_step(loader), 1):
        ranks = from_all_ranks([] if batch is None else [batch.tolist()])
        batches += by_number(ranks, len(batches))
        if step == kill_after:
            break
    dcp.save(checkpoint, checkpoint_id=folder)
    if dist.get_rank() == 0:
        torch.save(batches, folder / "batches.pt")
    dist.barrier()
    if kill_after:
        os.kill(os.getpid(), signal.SIGKILL)


def after(*runs):
    """The global batches of runs that follow each other."""
    with tempfile.TemporaryDirectory() as folder:
        for ranks, workers, kill_after in runs:
            result = launch(ranks, "-m", "tests.torchrun_partitioned", folder, workers, kill_after, run=run)
            assert "SIGKILL" in result.stderr if kill_after else result.returncode == 0, result.stderr
        return torch.load(Path(folder) / "batches.pt")


def main():
    jobs = {f"{ranks} ranks of {workers} workers": [(ranks, workers, 0)] for ranks, workers in UNBROKEN}
    jobs["killed on 2, 3, 4 and 6 ranks, ended on 1"] = [*KILLS, (1, 3, 0)]
    hashes = set()
    for name, runs in jobs.items():
        batches = after(*runs)
        hashes.add(hash_of(batches))
        print(f"{hash_of(batches)}  {len(batches)} batches, {name}", flush=True)
    sys.exit(len(hashes) != 1)


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(Path(sys.argv[1]), *map(int, sys.argv[2:]))
        dist.destroy_process_group()
    else:
        main()
