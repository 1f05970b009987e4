"""Stop an Accelerate loop in mid-epoch, resume it, and compare it with an unbroken one."""

import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.integrations.accelerate import prepare


def train(folder, stop_after=None, resume=False):
    set_seed(0)
    accelerator, model = Accelerator(gradient_accumulation_steps=2), torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    loader = prepare(accelerator, StatefulDataLoader(torch.arange(40.0)[:, None], batch_size=4, shuffle=True))
    if resume:
        accelerator.load_state(folder)

    batches = []
    for _ in range(loader.epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            batches.append(batch.tolist())
            if len(batches) == stop_after:
                accelerator.save_state(folder)
                return batches
    return batches


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(folder)
        before = train(folder, stop_after=14)
        after = train(folder, resume=True)
    print(f"{len(before)} + {len(after)} batches, the same as the unbroken run: {before + after == unbroken}")
