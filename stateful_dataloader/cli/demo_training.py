"""The demo's training process: an ordinary script that checkpoints its model and its loader."""

from __future__ import annotations

import zlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from ..loader import StatefulDataLoader

EPOCHS = 2
_WINDOW = 16  # bytes from which the model predicts the next
_MAX_BATCHES = 120
_MAX_BATCH_SIZE = 64
_MIN_BATCHES = 4


class Step(NamedTuple):
    """One training step. It is equal in two runs only if they had the same batch and the same loss."""

    number: int
    batch_checksum: int
    loss: float


class Windows(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Randomly masked windows of the text, each with the byte after it.

    However long the text is, they make from `_MIN_BATCHES` to `_MAX_BATCHES` batches.
    """

    def __init__(self, text: bytes) -> None:
        if len(text) < _WINDOW + _MIN_BATCHES:
            raise ValueError(f"only {len(text)} bytes of text; the demo needs {_WINDOW + _MIN_BATCHES}")
        self.text = text
        self.stride = -(-(len(text) - _WINDOW) // (_MAX_BATCHES * _MAX_BATCH_SIZE))
        self.batch_size = min(_MAX_BATCH_SIZE, len(self) // _MIN_BATCHES)

    def __len__(self) -> int:
        return (len(self.text) - _WINDOW) // self.stride

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        start = index * self.stride
        context = torch.tensor(list(self.text[start : start + _WINDOW]))
        context[torch.rand(_WINDOW) < 0.1] = 0  # the augmentation, with no care taken over its generator
        return context, self.text[start + _WINDOW]


def count_steps(windows: Windows) -> int:
    return -(-len(windows) // windows.batch_size)


def train(windows: Windows, report: Connection, checkpoint: Path | None, save_at: int | None) -> None:
    torch.set_num_threads(1)
    resuming = checkpoint is not None and checkpoint.exists()
    torch.manual_seed(1 if resuming else 0)  # Only the checkpoint can make the resumed run match.
    model = nn.Sequential(
        nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * _WINDOW, 128), nn.ReLU(), nn.Linear(128, 256)
    )
    loader = StatefulDataLoader(
        windows, windows.batch_size, shuffle=True, num_workers=2, multiprocessing_context="fork"
    )
    if checkpoint is not None and resuming:
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])

    for epoch in range(loader.epoch, EPOCHS):
        for contexts, targets in loader:
            loss = nn.functional.cross_entropy(model(contexts), targets)
            with torch.no_grad():
                parameters = list(model.parameters())
                for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                    parameter.sub_(gradient, alpha=0.3)
            number = epoch * len(loader) + loader.progress.batches
            if checkpoint is not None and number == save_at:
                torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
            checksum = zlib.crc32(contexts.numpy().tobytes() + targets.numpy().tobytes())
            report.send(Step(number, checksum, loss.item()))
            report.recv()
