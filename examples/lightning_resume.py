"""Stop a Lightning run on an epoch's last batch, resume it, and compare it with an unbroken one."""

import tempfile

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from stateful_dataloader import StatefulDataLoader


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.batches = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.batches.append(batch.tolist())
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(folder, steps, checkpoint=None):
    pl.seed_everything(0)
    model = Model()
    loader = StatefulDataLoader(torch.arange(40.0)[:, None], batch_size=4, shuffle=True)
    callbacks = [ModelCheckpoint(folder, "{step}", every_n_train_steps=10)]
    trainer = pl.Trainer(max_steps=steps, callbacks=callbacks, devices=1, logger=False, enable_progress_bar=False)
    trainer.fit(model, loader, ckpt_path=checkpoint)
    return model.batches


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(f"{folder}/unbroken", steps=25)
        before = train(f"{folder}/broken", steps=10)
        after = train(f"{folder}/broken", steps=25, checkpoint=f"{folder}/broken/step=10.ckpt")
    print(f"{len(before)} + {len(after)} batches, the same as the unbroken run: {before + after == unbroken}")
