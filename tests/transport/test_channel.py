"""Who owns shared memory, and when it is reused."""

import socket

import psutil
import pytest
import torch

from stateful_dataloader.transport import memory
from stateful_dataloader.transport.channel import Channel
from stateful_dataloader.transport.memory import Segment


class Link:
    """Both ends of a channel, in one process."""

    def __init__(self):
        ends = socket.socketpair()
        for end in ends:
            end.setblocking(False)
        self.worker, self.trainer = map(Channel, ends)
        self.mapped_before = len(Segment.mapped)

    def carry(self, value):
        """Send a value to the trainer and return what arrives. A message back, like a task, returns the slots."""
        received = self._move(self.worker, self.trainer, value)
        self._move(self.trainer, self.worker, None)
        return received

    @staticmethod
    def _move(sender, receiver, value):
        sender.send(sender.pack(value))
        while not receiver.has_message():
            sender.flush()
            receiver.read()
        return receiver.take().open()

    def slots(self):
        """Return how many slots exist. Each is mapped twice, once at each end."""
        return (len(Segment.mapped) - self.mapped_before) // 2


@pytest.fixture(params=["memfd", "temporary file"])
def link(request, monkeypatch):
    if request.param != "memfd":
        monkeypatch.setattr(memory, "_MFD_CLOEXEC", -1)  # which the kernel refuses
    link = Link()
    yield link
    link.worker.close()
    link.trainer.close()


def block(number, size=10_000):
    return torch.full((size,), number)


def test_slots_are_reused_also_when_sizes_vary(link):
    for number in range(200):
        assert torch.equal(link.carry(block(number, 9000 + number * 7 % 900)), block(number, 9000 + number * 7 % 900))
    assert 1 <= link.slots() <= 4


def test_kept_batches_cost_no_descriptors_and_a_bounded_number_of_mappings_which_are_freed_later(link):
    descriptors = psutil.Process().num_fds()
    kept = [link.carry(block(number)) for number in range(1200)]
    assert all(torch.equal(tensor, block(number)) for number, tensor in enumerate(kept))
    assert psutil.Process().num_fds() <= descriptors
    assert link.slots() < 520
    del kept
    for number in range(200):
        link.carry(block(number))
    assert link.slots() <= 3


def test_keeping_a_small_tensor_does_not_hold_the_large_one_beside_it(link):
    labels = [link.carry((block(number), torch.tensor([number])))[1] for number in range(50)]
    assert torch.cat(labels).tolist() == list(range(50))
    assert link.slots() <= 2


def test_a_message_that_cannot_be_pickled_leaks_no_slot(link):
    for _ in range(50):
        with pytest.raises(TypeError):
            link.worker.pack([block(1), (number for number in ())])
    assert torch.equal(link.carry(block(2)), block(2))
    assert link.slots() == 1


def test_the_end_of_the_stream_is_reported(link):
    link.worker.send(link.worker.pack([block(number, 1000) for number in range(7)]))
    link.worker.close()
    with pytest.raises(EOFError):
        for _ in range(100):
            link.trainer.read()
