"""Train a tiny model, kill it in mid-epoch, resume it, and compare with an unbroken run.

Each of the three runs is a process of its own, which reports every step through a pipe. The killed run's steps up to
its checkpoint, followed by the resumed run's, must equal the unbroken run's.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import signal
import sys
import sysconfig
import tempfile
import zlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from ..errors import UsageError
from ..loader import StatefulDataLoader

EPOCHS = 2
MAX_BYTES = 1_000_000  # the most text that the demo reads, from all files together
_MAX_BYTES_OF_A_FILE = MAX_BYTES // 10  # a limit for each file of a folder, so that several files are read
_MAX_FILES = 20_000  # the most files to open, so that a huge folder with little text does not hold the demo up
_WINDOW = 16  # how many bytes the model sees to predict the next one
_MIN_BATCHES = 4  # the fewest batches in an epoch
_MAX_BATCHES = 120
_MAX_BATCH_SIZE = 64
_BAR_WIDTH = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        default=Path(sysconfig.get_path("stdlib")),
        help="a folder of text files, or one file; the first megabyte is read (default: the standard library)",
    )


def run(arguments: argparse.Namespace) -> int:
    corpus = read_corpus(arguments.path)
    try:
        windows = Windows(corpus.text)
    except ValueError as error:
        raise UsageError(f"{arguments.path}: {error}") from None
    per_epoch = count_steps(windows)
    total = EPOCHS * per_epoch
    save_at = per_epoch // 2
    kill_at = save_at + max(1, per_epoch // 8)
    print(f"Read {len(corpus.text):,} bytes from {corpus.files} text file(s) in {arguments.path}")
    print(f"Training for {EPOCHS} epochs of {per_epoch} batches: 2 workers, shuffled, randomly masked\n")

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "checkpoint.pt")
        unbroken = _run_training("unbroken", windows, total)
        killed = _run_training("killed", windows, total, checkpoint, save_at, kill_at)
        print(f"{'':9}SIGKILL after step {kill_at}; the checkpoint on disk is from step {save_at}")
        resumed = _run_training("resumed", windows, total, checkpoint)

    return _compare(unbroken, killed[:save_at] + resumed)


def _run_training(
    name: str,
    windows: Windows,
    total: int,
    checkpoint: Path | None = None,
    save_at: int | None = None,
    kill_at: int | None = None,
) -> list[Step]:
    """Run `train` in a new process, kill it after step `kill_at` if that is given, and return the steps it reported."""
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=train, args=(windows, child_end, checkpoint, save_at))
    with child_end:
        process.start()
    try:
        steps = _receive_steps(name, parent_end, total, kill_at)
    finally:
        if kill_at is not None:
            process.kill()
        parent_end.close()
        process.join()
    expected = 0 if kill_at is None else -signal.SIGKILL
    if process.exitcode != expected:
        raise SystemExit(f"error: the {name} training process ended with code {process.exitcode}")
    return steps


def _receive_steps(name: str, connection: Connection, total: int, stop_at: int | None) -> list[Step]:
    steps: list[Step] = []
    while True:
        try:
            steps.append(connection.recv())
        except EOFError:
            break
        if sys.stdout.isatty():
            print(_progress_bar(name, steps[-1], total), end="\r", flush=True)
        if steps[-1].number == stop_at:
            break
        connection.send(None)  # `train` waits for this after each step, so it is killed at exactly `stop_at`.
    if steps:
        print(_progress_bar(name, steps[-1], total), flush=True)
    return steps


def _progress_bar(name: str, step: Step, total: int) -> str:
    bar = "#" * (_BAR_WIDTH * step.number // total)
    return f"{name:9}[{bar:{_BAR_WIDTH}}] step {step.number:3}/{total}  loss {step.loss:.6f}"


def _compare(unbroken: list[Step], restarted: list[Step]) -> int:
    """Print whether the two runs made the same steps, and return the exit status."""
    for expected, found in zip(unbroken, restarted, strict=False):
        if expected != found:
            print(f"\nDIFFERENT: the unbroken run had {expected}, and the resumed run {found}")
            return 1
    if len(unbroken) != len(restarted):
        print(f"\nDIFFERENT: the unbroken run made {len(unbroken)} steps, and the resumed run {len(restarted)}")
        return 1
    print(f"\nIdentical: all {len(unbroken)} batches and losses equal the unbroken run's, bit for bit.")
    return 0


# The training process: an ordinary script that checkpoints its model and its loader.


class Step(NamedTuple):
    """What `train` reports of one step. Two runs report equal steps only if their batches and losses are equal."""

    number: int
    batch_checksum: int
    loss: float


class Windows(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """A dataset of randomly masked windows of the text, each with the byte after it as its target.

    The stride and the batch size are chosen so that an epoch has from `_MIN_BATCHES` to `_MAX_BATCHES` batches, however
    long the text is.
    """

    def __init__(self, text: bytes) -> None:
        if len(text) < _WINDOW + _MIN_BATCHES:
            raise ValueError(f"only {len(text)} bytes of text; the demo needs {_WINDOW + _MIN_BATCHES}")
        self.text = text
        self.stride = -(-(len(text) - _WINDOW) // (_MAX_BATCHES * _MAX_BATCH_SIZE))
        self.batch_size = min(_MAX_BATCH_SIZE, len(self) // _MIN_BATCHES)

    def __len__(self) -> int:
        return (len(self.text) - _WINDOW) // self.stride

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        start = index * self.stride
        context = torch.tensor(list(self.text[start : start + _WINDOW]))
        context[torch.rand(_WINDOW) < 0.1] = 0  # an augmentation that draws from torch's global generator
        return context, self.text[start + _WINDOW]


def count_steps(windows: Windows) -> int:
    return -(-len(windows) // windows.batch_size)


def train(windows: Windows, report: Connection, checkpoint: Path | None, save_at: int | None) -> None:
    """Train from `checkpoint` if that file exists, save to it at step `save_at`, and send each `Step` to `report`."""
    torch.set_num_threads(1)
    resuming = checkpoint is not None and checkpoint.exists()
    # A resumed run gets a different seed, so that it can match the unbroken run only through the checkpoint.
    torch.manual_seed(1 if resuming else 0)
    model = nn.Sequential(
        nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * _WINDOW, 128), nn.ReLU(), nn.Linear(128, 256)
    )
    loader = StatefulDataLoader(
        windows, windows.batch_size, shuffle=True, num_workers=2, multiprocessing_context="fork"
    )
    if checkpoint is not None and resuming:
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])

    for epoch in range(loader.epoch, EPOCHS):
        for contexts, targets in loader:
            loss = nn.functional.cross_entropy(model(contexts), targets)
            with torch.no_grad():
                parameters = list(model.parameters())
                for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                    parameter.sub_(gradient, alpha=0.3)
            number = epoch * len(loader) + loader.progress.batches
            if checkpoint is not None and number == save_at:
                torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
            checksum = zlib.crc32(contexts.numpy().tobytes() + targets.numpy().tobytes())
            report.send(Step(number, checksum, loss.item()))
            report.recv()


# The text to train on.


class Corpus(NamedTuple):
    """The text to train on, from 1 to `MAX_BYTES` bytes long, and the number of files that it was joined from."""

    text: bytes
    files: int


def read_corpus(path: Path) -> Corpus:
    """Read the text file at `path`, or the text files under it.

    The model reads bytes, so nothing is decoded. A file with a NUL byte counts as binary, and is skipped.
    """
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    parts: list[bytes] = []
    room = MAX_BYTES
    for _, file in zip(range(_MAX_FILES), _files_under(path), strict=False):
        limit = MAX_BYTES if file == path else _MAX_BYTES_OF_A_FILE
        try:
            with file.open("rb") as reader:
                text = reader.read(min(room, limit))
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from None
        if text and b"\0" not in text:
            parts.append(text)
            room -= len(text)
        if not room:
            break
    if not parts:
        raise UsageError(f"{path} has no text files (empty, hidden, binary and UTF-16 files do not count)")
    return Corpus(b"".join(parts), len(parts))


def _files_under(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the files under it that are not hidden, in a fixed order."""
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)
