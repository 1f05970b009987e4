import numpy as np
from audiomentations import AddGaussianNoise, Compose, Gain, OneOf, PolarityInversion, Shift
from torch.utils.data import Dataset

from stateful_dataloader import DataLoader

from . import Program


class Clips(Dataset):
    def __init__(self):
        self.clips = np.random.default_rng(0).uniform(-0.3, 0.3, (20, 800)).astype(np.float32)
        self.augment = Compose([AddGaussianNoise(), OneOf([Gain(), PolarityInversion()]), Shift()])

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        return self.augment(samples=self.clips[index], sample_rate=16000)


def composed(folder, workers):
    return Program(DataLoader(Clips(), 2, shuffle=True, num_workers=workers), lambda batch: batch)


PROGRAMS = [composed]
