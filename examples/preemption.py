"""Checkpoint when the scheduler sends SIGTERM, and carry on from there at the next start.

python examples/preemption.py checkpoint.pt
"""

import signal
import sys
import threading
import time
from pathlib import Path

import torch

from stateful_dataloader import DataLoader


class NoisyLine(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 400

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.tensor([index / len(self)])
        return x, 3 * x + 0.1 * torch.randn(1)


def main(path: Path) -> int:
    # The handler only sets a flag. The loader could be saved at any instant, but the model could not.
    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda number, frame: preempted.set())

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = DataLoader(NoisyLine(), batch_size=8, shuffle=True, num_workers=2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path, weights_only=True).items():
            parts[name].load_state_dict(state)

    for epoch in loader.epochs(3):
        print(f"epoch {epoch}, from batch {loader.progress.batches}", flush=True)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            time.sleep(0.01)  # a real model's step
            if preempted.is_set():
                # Writing beside it and renaming means that a kill in mid-save spoils nothing.
                torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
                print(f"Preempted at {loader.progress}")
                return 128 + signal.SIGTERM
    print(f"weight {model.weight.item()!r}, bias {model.bias.item()!r}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.pt")))
