from operator import attrgetter, itemgetter

import torch
from tensordict import TensorDict, tensorclass

from stateful_dataloader import DataLoader

from . import Program


@tensorclass
class Digits:
    images: torch.Tensor


def unchanged(batch):
    return batch


def nested(folder, workers):
    rows = TensorDict({"next": {"observation": torch.arange(80.0).view(20, 4)}}, batch_size=[20])
    loader = DataLoader(rows, 2, shuffle=True, num_workers=workers, collate_fn=unchanged)
    return Program(loader, itemgetter(("next", "observation")))


def memory_mapped_class(folder, workers):
    rows = Digits(images=torch.arange(80.0).view(20, 4), batch_size=[20]).memmap_()
    return Program(DataLoader(rows, 2, shuffle=True, num_workers=workers, collate_fn=unchanged), attrgetter("images"))


PROGRAMS = [nested, memory_mapped_class]
