"""DDP training that is killed, and goes on with another number of ranks. Run these one after another:

    torchrun --standalone --nproc-per-node 2 examples/ddp.py checkpoints --crash-at 13
    torchrun --standalone --nproc-per-node 3 examples/ddp.py checkpoints --crash-at 18
    torchrun --standalone --nproc-per-node 1 examples/ddp.py checkpoints

The first two kill themselves, which torchrun reports at length.
The checkpoint also counts how often each sample was trained on, and the last run prints those counts.
"""

import argparse
import os
import signal
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

from stateful_dataloader import ShardedStream, StatefulDataLoader
from stateful_dataloader.distributed import DistributedState, in_step
from stateful_dataloader.sampler import StatefulDistributedSampler

SAMPLES, EPOCHS, SAVE_EVERY = 360, 2, 5
SHARD_ENDS = [0, 17, 70, 95, 160, 171, 230, 262, 300, 311, SAMPLES]  # uneven, as real shards are


def sample(number):
    x = torch.tensor([number / SAMPLES])
    return number, x, 3 * x + 1


def read(start, stop):
    return map(sample, range(start, stop))


def make_loader(kind):
    if kind == "stream":
        shards = {"start": SHARD_ENDS[:-1], "stop": SHARD_ENDS[1:]}
        return StatefulDataLoader(ShardedStream(read, shards, shuffle=True, buffer_size=16), 6, num_workers=1)
    dataset = [sample(number) for number in range(SAMPLES)]
    return StatefulDataLoader(dataset, 6, sampler=StatefulDistributedSampler(dataset), num_workers=1)


def save(checkpoint, directory):
    dcp.save(checkpoint, checkpoint_id=directory / f"step-{int(checkpoint['step']):06}")


def load_newest(checkpoint, directory):
    # The metadata is written last, so a checkpoint without it was cut short.
    complete = sorted(directory.glob("step-*/.metadata"))
    if complete:
        dcp.load(checkpoint, checkpoint_id=complete[-1].parent)


def train(directory, kind, crash_at):
    loader = make_loader(kind)
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)  # which has no state to save
    step, seen = torch.tensor(0), torch.zeros(SAMPLES, dtype=torch.int64)
    checkpoint = {"model": model, "data": DistributedState(loader), "step": step, "seen": seen}
    load_newest(checkpoint, directory)
    say(f"Starting at step {int(step)} of epoch {loader.epoch} on {dist.get_world_size()} ranks")

    for _ in loader.epochs(EPOCHS):
        for batch in in_step(loader):
            # A rank that has run out still takes part in the step, with no samples.
            numbers, x, y = batch or (torch.zeros(0, dtype=torch.int64), torch.zeros(0, 1), torch.zeros(0, 1))
            optimizer.zero_grad()
            ((model(x) - y).square().sum() / loader.batch_size).backward()
            optimizer.step()

            counts = torch.bincount(numbers, minlength=SAMPLES)
            dist.all_reduce(counts)
            seen += counts
            step += 1
            if step % SAVE_EVERY == 0:
                save(checkpoint, directory)
            if step == crash_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    for times, samples in sorted(Counter(seen.tolist()).items()):
        say(f"{samples} samples were trained on {times} times")


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="for checkpoints")
    parser.add_argument("--data", choices=["stream", "indexed"], default="stream")
    parser.add_argument("--crash-at", type=int, default=-1, help="the step after which every rank is killed")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.directory, arguments.data, arguments.crash_at)
    dist.destroy_process_group()
