import torch
import torchio as tio

from stateful_dataloader import make_stateful

from . import Program


def subjects_loader(folder, workers):
    volumes = torch.rand(20, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    subjects = [tio.Subject(scan=tio.ScalarImage(tensor=volume)) for volume in volumes]
    transform = tio.Compose([tio.RandomFlip(), tio.OneOf([tio.RandomAffine(), tio.RandomGamma()]), tio.RandomNoise()])
    loader = tio.SubjectsLoader(
        tio.SubjectsDataset(subjects, transform), batch_size=2, shuffle=True, num_workers=workers
    )
    return Program(make_stateful(loader), lambda batch: batch["scan"][tio.DATA])


PROGRAMS = [subjects_loader]
