"""How much shared memory a loader holds."""

import contextlib
import itertools
import os
import re
from pathlib import Path

import psutil
import pytest
import torch

from stateful_dataloader import StatefulDataLoader
from tests.support import eventually, output_of, script

pytestmark = pytest.mark.slow

MB = 1 << 20


class Sized:
    def __init__(self, megabytes):
        self.sizes = [int(size * MB) for size in megabytes]

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return torch.ones(self.sizes[index], dtype=torch.uint8)


def shared_bytes():
    """Return the resident bytes of the loader's shared memory in this process and its children, each file once."""
    files = {}
    region = re.compile(r"^\S+ \S+ \S+ \S+ (\d+) +/memfd:stateful.*\n(?:.*\n){3}Rss: +(\d+) kB", re.MULTILINE)
    for process in (psutil.Process(), *psutil.Process().children()):
        with contextlib.suppress(OSError):
            for inode, kilobytes in region.findall(Path(f"/proc/{process.pid}/smaps").read_text()):
                files[inode] = max(files.get(inode, 0), 1024 * int(kilobytes))
    return sum(files.values())


@pytest.fixture
def held():
    before = shared_bytes()
    return lambda: shared_bytes() - before


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    "megabytes", [[0.2 * step for step in range(1, 60)], [(7 * step) % 12 + 0.5 for step in range(60)]]
)
def test_the_peak_is_at_most_twice_what_is_in_flight_or_held(megabytes, batch_size, held):
    peak = max(held() for _ in StatefulDataLoader(Sized(megabytes), batch_size, num_workers=2))
    # Four are prefetched, and the loop holds two while it asks for the next.
    most_at_once = max(sum(megabytes[start : start + 6]) for start in range(len(megabytes)))
    assert 10 < peak / MB <= 2 * most_at_once


def test_memory_shrinks_with_the_batches(held):
    iterator = iter(StatefulDataLoader(Sized([12] * 10 + [0.1] * 200), None, num_workers=2))
    assert sum(1 for _ in itertools.islice(iterator, 100)) == 100
    assert held() < 8 * MB


def test_a_loader_holds_nothing_between_epochs_and_kept_batches_go_when_they_are_dropped(held):
    with StatefulDataLoader(Sized([2] * 40), None, num_workers=2, persistent_workers=True) as loader:
        kept = list(loader)
        assert held() >= 80 * MB
        del kept
        assert eventually(lambda: held() <= 0)


def test_a_paused_loader_holds_only_what_it_has_prefetched(held):
    iterator = iter(StatefulDataLoader(Sized([12] * 10 + [1] * 100), None, num_workers=2, prefetch_factor=2))
    assert sum(1 for _ in itertools.islice(iterator, 16)) == 16
    assert eventually(lambda: held() <= 7 * MB)


def test_a_python_without_memfd_create_uses_no_file_on_disk():
    source = """
        import os
        vars(os).pop("memfd_create", None)
        import psutil, torch
        from stateful_dataloader import DataLoader

        batch = next(iter(DataLoader([torch.ones(3, 224, 224)] * 16, batch_size=8, num_workers=1)))
        for region in psutil.Process().memory_maps(grouped=False):
            start, end = (int(address, 16) for address in region.addr.split("-"))
            if start <= batch.data_ptr() < end:
                print(region.path)
    """
    assert output_of(script(source)).startswith("/memfd:")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may have any number of descriptors in flight")
def test_batches_arrive_when_the_user_may_send_no_more_descriptors():
    source = """
        import resource, socket, torch
        from stateful_dataloader import DataLoader

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        sender, receiver = socket.socketpair()
        try:
            while True:
                socket.send_fds(sender, [b"."], [0] * 50)
        except OSError as error:
            print(error.strerror)
        rows = torch.arange(80.0)[:, None].expand(-1, 20_000)
        loader = DataLoader(rows, 4, num_workers=2)
        print(torch.equal(torch.cat(list(loader)), rows), loader.stats().restarts)
    """
    assert output_of(script(source)).splitlines() == ["Too many references: cannot splice", "True 0"]


def test_many_workers_with_many_tensors_a_batch_under_an_ordinary_descriptor_limit():
    source = """
        import resource, time, torch, warnings
        from stateful_dataloader import DataLoader

        warnings.simplefilter("ignore")
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        images = torch.arange(1920.0)[:, None].expand(-1, 3 * 64 * 64)
        train = DataLoader(images, 32, collate_fn=list, num_workers=12, prefetch_factor=4)
        batches = iter(train)
        first = next(batches)
        time.sleep(1)
        validation = DataLoader(images[:96], 32, collate_fn=list, num_workers=1)
        print(torch.equal(torch.stack(sum(validation, [])), images[:96]), validation.stats().restarts)
        print(torch.equal(torch.stack(sum(batches, first)), images), train.stats().restarts)
    """
    assert output_of(script(source)) == "True 0\nTrue 0\n"
