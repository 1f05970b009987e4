from operator import itemgetter

import albumentations as A
import numpy as np
from albumentations.pytorch import ToTensorV2
from torch.utils.data import Dataset, Subset

from stateful_dataloader import DataLoader

from . import Program


class Images(Dataset):
    def __init__(self, seed):
        self.images = np.random.default_rng(0).integers(256, size=(24, 24, 24, 3), dtype=np.uint8)
        steps = [
            A.RandomCrop(16, 16),
            A.HorizontalFlip(),
            A.OneOf([A.GaussNoise(), A.MotionBlur()], p=0.7),
            A.Affine(rotate=(-20, 20)),
            A.RandomBrightnessContrast(),
            A.CoarseDropout(),
            A.Normalize(),
            ToTensorV2(),
        ]
        self.transform = A.Compose(steps, seed=seed)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(image=self.images[index])["image"], index


def seeded_pipeline(folder, workers):
    return Program(DataLoader(Images(137), 2, shuffle=True, num_workers=workers), itemgetter(0))


def unseeded_in_a_subset(folder, workers):
    dataset = Subset(Images(None), range(20))
    loader = DataLoader(dataset, 2, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    return Program(loader, itemgetter(0))


def seeded_by_the_loader(folder, workers):
    return Program(DataLoader(Images(None), 2, shuffle=True, num_workers=workers, seed=1), itemgetter(0))


PROGRAMS = [seeded_pipeline, unseeded_in_a_subset, seeded_by_the_loader]
