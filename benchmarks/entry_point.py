"""What the entry point costs a Lightning `Trainer` that does not use this package: `python benchmarks/entry_point.py`.

Run it as a script, so that nothing imports the package first.
"""

import importlib.metadata
import logging
import statistics
import sys
import time
import warnings

import lightning.pytorch as pl
import torch

STEPS = 2000
ROUNDS = 7


class Tiny(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def seconds_to_fit(has_callback):
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, **options)
    assert len(trainer.callbacks) == 1, "install the package, for its entry point"
    if not has_callback:
        trainer.callbacks.clear()
    started = time.perf_counter()
    trainer.fit(Tiny(), torch.utils.data.DataLoader(range(STEPS)))
    return time.perf_counter() - started


def main():
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    [point] = importlib.metadata.entry_points(group="lightning.pytorch.callbacks_factory", name="stateful_dataloader")
    started = time.perf_counter()
    point.load()()
    print(f"loading it: {1000 * (time.perf_counter() - started):.1f} ms")
    seconds_to_fit(True)
    rounds = [(seconds_to_fit(True), seconds_to_fit(False)) for _ in range(ROUNDS)]
    added = statistics.median(ours - plain for ours, plain in rounds) / STEPS
    print(
        f"a step: {statistics.median(ours / plain for ours, plain in rounds):.2f} x as long, {1e6 * added:.0f} µs more"
    )
    print("imports the package:", "stateful_dataloader" in sys.modules)


if __name__ == "__main__":
    main()
