from operator import attrgetter

import torch
from torch_geometric import transforms
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader, RandomNodeLoader

from stateful_dataloader import make_stateful

from . import Program


def graph(nodes):
    generator = torch.Generator().manual_seed(nodes)
    edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
    return Data(pos=torch.rand(nodes, 3, generator=generator), edge_index=edges)


class Shapes(InMemoryDataset):
    def __init__(self, transform):
        super().__init__(None, transform)
        self.data, self.slices = self.collate([graph(nodes) for nodes in range(4, 24)])


def batches_of_graphs(folder, workers):
    dataset = Shapes(transforms.Compose([transforms.RandomJitter(0.1), transforms.RandomRotate(30)]))
    loader = DataLoader(dataset, batch_size=2, shuffle=True, num_workers=workers)
    return Program(make_stateful(loader), attrgetter("pos"))


def parts_of_one_graph(folder, workers):
    loader = RandomNodeLoader(graph(100), num_parts=10, shuffle=True, num_workers=workers)
    return Program(make_stateful(loader), attrgetter("pos"))


PROGRAMS = [batches_of_graphs, parts_of_one_graph]
