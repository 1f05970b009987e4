from operator import itemgetter

import numpy as np
from monai import data, transforms

from stateful_dataloader import DataLoader, make_stateful

from . import Program


def scans(kind, **options):
    generator = np.random.default_rng(0)
    rows = [
        {"image": generator.random((1, 12, 12, 12), np.float32), "label": generator.integers(2, size=(1, 12, 12, 12))}
        for _ in range(20)
    ]
    keys = ["image", "label"]
    steps = [
        transforms.ScaleIntensityd("image"),
        transforms.RandCropByPosNegLabeld(keys, "label", (6, 6, 6), num_samples=2),
        transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
        transforms.RandAffined(keys, prob=0.5, rotate_range=0.3),
        transforms.RandGaussianNoised("image", prob=0.5),
    ]
    return kind(rows, transforms.Compose(steps), **options)


def its_transforms(folder, workers):
    loader = DataLoader(scans(data.Dataset), 2, shuffle=True, num_workers=workers, collate_fn=data.list_data_collate)
    return Program(loader, itemgetter("image"))


def its_loader(folder, workers):
    loader = data.DataLoader(scans(data.CacheDataset, progress=False), batch_size=2, shuffle=True, num_workers=workers)
    return Program(make_stateful(loader), itemgetter("image"))


def its_loader_with_a_seed(folder, workers):
    loader = data.DataLoader(scans(data.Dataset), batch_size=2, shuffle=True, num_workers=workers)
    return Program(make_stateful(loader, seed=1), itemgetter("image"))


def its_loader_that_reads_ahead(folder, workers):
    loader = data.ThreadDataLoader(scans(data.Dataset), batch_size=2, shuffle=True, num_workers=workers)
    return Program(make_stateful(loader), itemgetter("image"))


PROGRAMS = [its_transforms, its_loader, its_loader_with_a_seed, its_loader_that_reads_ahead]
