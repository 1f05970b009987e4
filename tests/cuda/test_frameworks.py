"""The three adapters resume to the same weights on a GPU."""

import pytest
import torch

from stateful_dataloader import DataLoader
from tests.integrations.support import noisy_numbers
from tests.support import seed_all

STAGING = [{}, {"pin_memory": True}, {"device": "cuda"}]


def loader_with(**options):
    return DataLoader(noisy_numbers(24), 4, shuffle=True, num_workers=2, **options)


@pytest.mark.parametrize("staging", STAGING, ids=str)
def test_lightning(staging, tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    from stateful_dataloader.integrations.lightning import ExactResume

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            assert batch.is_cuda
            self.seen.append(batch.tolist())
            return self.layer(batch.float().sum(1, keepdim=True).sin()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None):
        seed_all(0)
        model = Model()
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
        options = {"logger": False, "enable_progress_bar": False, "accelerator": "cuda", "devices": 1}
        trainer = pl.Trainer(max_epochs=3, callbacks=[ExactResume(), saver], **options)
        trainer.fit(model, loader_with(**staging), ckpt_path=checkpoint)
        return model.seen, model.layer.weight.item()

    batches, weight = fit()
    assert fit(tmp_path / "step=8.ckpt") == (batches[8:], weight)


@pytest.mark.parametrize("staging", STAGING, ids=str)
def test_accelerate(staging, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    from stateful_dataloader.integrations.accelerate import prepare

    def train(resumes):
        seed_all(0)
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator()
        loader, seen = prepare(accelerator, loader_with(**staging)), []
        if resumes:
            accelerator.load_state(tmp_path)
        for _ in range(loader.epoch, 3):
            for batch in loader:
                assert batch.is_cuda
                seen.append([batch.tolist(), torch.rand((), device="cuda").item()])
                if len(seen) == 8 and not resumes:
                    accelerator.save_state(tmp_path)
        return seen

    assert train(False)[8:] == train(True)


def test_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    from stateful_dataloader.integrations.transformers import StatefulTrainer

    class Model(torch.nn.Sequential):
        def forward(self, x):
            assert x.is_cuda
            return {"loss": super().forward(x.float().sum(1, keepdim=True).sin()).sin().mean()}

    def train(checkpoint=None):
        seed_all(0)
        model = Model(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        options = {"max_steps": 14, "save_steps": 4, "per_device_train_batch_size": 4, "dataloader_num_workers": 2}
        arguments = transformers.TrainingArguments(
            tmp_path, learning_rate=0.1, report_to="none", remove_unused_columns=False, **options
        )
        trainer = StatefulTrainer(model, arguments, lambda rows: {"x": torch.stack(rows)}, noisy_numbers(24))
        trainer.train(resume_from_checkpoint=checkpoint)
        return [weight.tolist() for weight in model.parameters()]

    assert train() == train(str(tmp_path / "checkpoint-8"))
