"""Training that saves as it goes and on SIGTERM, and carries on from there at the next start.

python examples/preemption.py checkpoint.pt
"""

import argparse
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

from stateful_dataloader import DataLoader


class NoisyLine(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        x = torch.tensor([index / len(self)])
        return x, 3 * x + 0.1 * torch.randn(1)  # The noise stands for an augmentation.


def save(checkpoint, path):
    """A kill at any moment leaves either the old file or the new one."""
    partial = path.with_suffix(".part")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(path, preempt_at):
    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda number, frame: preempted.set())

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = DataLoader(NoisyLine(), batch_size=8, shuffle=True, num_workers=2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if path.exists():
        checkpoint = torch.load(path)
        step = checkpoint["step"]
        torch.set_rng_state(checkpoint["rng"])  # for dropout
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    print(f"Starting in epoch {loader.epoch}, after batch {loader.progress.batches}", flush=True)
    for _ in loader.epochs(3):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            time.sleep(0.01)  # for the time that a real model takes
            step += 1
            if step == preempt_at:
                os.kill(os.getpid(), signal.SIGTERM)  # as a cluster's scheduler would

            must_stop = preempted.is_set()
            if must_stop or step % 30 == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                save(states | {"step": step, "rng": torch.get_rng_state()}, path)
            if must_stop:
                print(f"Preempted after step {step}")
                sys.exit(128 + signal.SIGTERM)
    print(f"Done after step {step}: the weights add up to {sum(each.sum() for each in model.parameters()):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, nargs="?", default=Path("checkpoint.pt"))
    parser.add_argument("--preempt-at", type=int, help="the step at which it sends itself SIGTERM")
    arguments = parser.parse_args()
    train(arguments.checkpoint, arguments.preempt_at)
