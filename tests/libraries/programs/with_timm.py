from operator import itemgetter

import numpy as np
import torch
from PIL import Image
from timm.data import FastCollateMixup, create_dataset, create_loader

from stateful_dataloader import make_stateful

from . import Program


def timms_loader(folder, workers, **options):
    generator = np.random.default_rng(0)
    for number in range(20):
        path = folder / "train" / f"class{number % 3}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(path)
    return create_loader(
        create_dataset("", str(folder), split="train"),
        input_size=(3, 24, 24),
        batch_size=2,
        is_training=True,
        auto_augment="rand-m9-mstd0.5",
        num_workers=workers,
        persistent_workers=workers > 0,
        device=torch.device("cpu"),
        **options,
    )


def create_loader_alone(folder, workers):
    return Program(make_stateful(timms_loader(folder, workers, use_prefetcher=False, re_prob=0.5)), itemgetter(0))


def its_prefetcher(folder, workers):
    prefetcher = timms_loader(folder, workers, collate_fn=FastCollateMixup(mixup_alpha=0.8, num_classes=3))
    prefetcher.loader = make_stateful(prefetcher.loader)
    return Program(prefetcher.loader, itemgetter(0), prefetcher)


def multi_epochs_loader(folder, workers):
    loader = timms_loader(folder, workers, use_prefetcher=False, use_multi_epochs_loader=True)
    return Program(make_stateful(loader), itemgetter(0))


PROGRAMS = [create_loader_alone, its_prefetcher, multi_epochs_loader]
