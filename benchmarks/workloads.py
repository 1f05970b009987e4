"""The work that every loader is given. Samples are cheap to make unless the name says otherwise."""

from __future__ import annotations

import io
import os
import random
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

PAGE = 4096


def touch(batch: Any) -> int:
    """Read every page of a batch, as a model would, so that no loader gains by mapping memory lazily."""
    if isinstance(batch, torch.Tensor):
        batch = batch.numpy()
    if isinstance(batch, Mapping):
        return sum(map(touch, batch.values()))
    if isinstance(batch, list | tuple):
        return sum(map(touch, batch))
    return len(np.asarray(batch).reshape(-1).view(np.uint8)[::PAGE].tobytes())


class Work(Dataset[Any]):
    batch_size: int | None = 32
    collate_fn: Any = None

    def __init__(self, length: int = 4_000_000, as_numpy: bool = False) -> None:
        self.length, self.as_numpy = length, as_numpy
        self.rows = [self.convert(row) for row in self.make_rows(np.random.default_rng(0))]

    def make_rows(self, generator: np.random.Generator) -> Any:
        return []

    def convert(self, array: Any) -> Any:
        return array if self.as_numpy or not isinstance(array, np.ndarray) else torch.from_numpy(array)

    def row(self, index: int) -> Any:
        return self.rows[index % len(self.rows)]

    def __len__(self) -> int:
        return self.length


class Small(Work):
    def make_rows(self, generator: np.random.Generator) -> Any:
        return generator.random((1024, 16), np.float32)

    def __getitem__(self, index: int) -> Any:
        return self.row(index), index


class Tokens(Work):
    batch_size = 8

    def make_rows(self, generator: np.random.Generator) -> Any:
        return generator.integers(50_000, size=(256, 2048))

    def __getitem__(self, index: int) -> Any:
        return {"input_ids": self.row(index), "attention_mask": self.row(index + 1), "labels": self.row(index + 2)}


class Images(Small):
    batch_size = 64

    def make_rows(self, generator: np.random.Generator) -> Any:
        return generator.random((64, 3, 224, 224), np.float32)


class FreshSmall(Work):
    def __getitem__(self, index: int) -> Any:
        return self.convert(np.full(16, index, np.float32)), index


class FreshImages(Work):
    batch_size = 64

    def __getitem__(self, index: int) -> Any:
        return self.convert(np.full((3, 224, 224), index, np.float32)), index


def pad(rows: list[Any]) -> dict[str, Any]:
    tokens = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens != 0}


class Padded(Work):
    batch_size = 16
    collate_fn = staticmethod(pad)

    def make_rows(self, generator: np.random.Generator) -> Any:
        return [generator.integers(1, 50_000, size) for size in generator.integers(128, 2048, 251)]

    def __getitem__(self, index: int) -> Any:
        return self.row(index)


class NumpyBatches(Work):
    batch_size = None

    def make_rows(self, generator: np.random.Generator) -> Any:
        self.as_numpy = True
        return generator.random((16, 256, 256), np.float32)

    def __getitem__(self, index: int) -> Any:
        return {"features": self.row(index), "labels": np.arange(256)}


class Jpeg(Work):
    def make_rows(self, generator: np.random.Generator) -> Any:
        from PIL import Image

        for _ in range(16):
            file = io.BytesIO()
            Image.fromarray(generator.integers(256, size=(48, 64, 3), dtype=np.uint8)).resize((500, 375)).save(
                file, "JPEG"
            )
            yield file.getvalue()

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        left, top = random.randrange(500 - 224), random.randrange(375 - 224)
        image = Image.open(io.BytesIO(self.row(index))).crop((left, top, left + 224, top + 224))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return self.convert(np.array(image)), index


class Augmented(Work):
    """A usual pipeline for classification, whose transforms hold generators of their own."""

    def make_rows(self, generator: np.random.Generator) -> Any:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        import albumentations as A
        import cv2

        cv2.setNumThreads(0)
        transforms = [
            A.RandomResizedCrop((128, 128)),
            A.HorizontalFlip(),
            A.VerticalFlip(p=0.1),
            A.Affine(rotate=(-15, 15)),
            A.RandomBrightnessContrast(),
            A.HueSaturationValue(),
            A.RandomGamma(),
            A.GaussianBlur(p=0.2),
            A.CoarseDropout(),
            A.Normalize(),
        ]
        self.transform = A.Compose(transforms, seed=0)
        self.as_numpy = True
        return generator.integers(256, size=(64, 192, 192, 3), dtype=np.uint8)

    def __getitem__(self, index: int) -> Any:
        return self.transform(image=self.row(index))["image"], index


class CpuBound(Small):
    def __getitem__(self, index: int) -> Any:
        return self.row(sum(number * number for number in range(5000))), index


class Waiting(Small):
    batch_size = 8

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.005)
        return super().__getitem__(index)


class ShuffleBuffer(IterableDataset[Any]):
    """An endless stream whose state is its buffer: lists of 128 Python integers."""

    batch_size = 32
    collate_fn = None

    def __init__(self, rows: int = 2000) -> None:
        self.generator, self.read = random.Random(0), rows
        self.buffer = [self.row(number) for number in range(rows)]

    @staticmethod
    def row(number: int) -> list[int]:
        first = number * 7919 % 50_000
        return list(range(first, first + 128))

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            slot = self.generator.randrange(len(self.buffer))
            row, self.buffer[slot] = self.buffer[slot], self.row(self.read)
            self.read += 1
            yield torch.tensor(row)

    def state_dict(self) -> dict[str, Any]:
        # A copy of the list, without which torchdata would not see it change.
        return {"buffer": list(self.buffer), "read": self.read, "generator": self.generator.getstate()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer, self.read = state["buffer"], state["read"]
        self.generator.setstate(state["generator"])


class Records(Dataset[int]):
    """A large list of Python objects, each sample of which makes enough garbage to wake the collector."""

    def __init__(self, length: int) -> None:
        self.records = [{"path": f"images/{number}.jpg", "boxes": [number]} for number in range(length)]
        self.cache: list[Any] = []

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> int:
        self.cache = self.cache[-5000:] if len(self.cache) > 50_000 else self.cache
        self.cache += ([] for _ in range(50))
        return len(self.records[index]["path"])
