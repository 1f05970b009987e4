"""Train a tiny model, kill it in mid-epoch, resume it, and compare with an unbroken run."""

from __future__ import annotations

import argparse
import multiprocessing
import signal
import sys
import sysconfig
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from .demo_corpus import read_corpus
from .demo_training import EPOCHS, Step, Windows, count_steps, train
from .errors import UsageError

_BAR = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        default=Path(sysconfig.get_path("stdlib")),
        help="a folder of text files, or one file (default: the standard library's source)",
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
        unbroken = _watch("unbroken", windows, total, None, None, None)
        killed = _watch("killed", windows, total, checkpoint, save_at, kill_at)
        print(f"{'':9}SIGKILL after step {kill_at}; the checkpoint on disk is from step {save_at}")
        resumed = _watch("resumed", windows, total, checkpoint, None, None)

    return _compare(unbroken, killed[:save_at] + resumed)


def _watch(
    name: str, windows: Windows, total: int, checkpoint: Path | None, save_at: int | None, kill_at: int | None
) -> list[Step]:
    """Run one training process, and collect the steps that it reports."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=train, args=(windows, far, checkpoint, save_at))
    with far:
        process.start()
    try:
        steps = _follow(name, near, total, kill_at)
    finally:
        if kill_at is not None:
            process.kill()
        near.close()
        process.join()
    expected = 0 if kill_at is None else -signal.SIGKILL
    if process.exitcode != expected:
        raise SystemExit(f"error: the {name} training process ended with code {process.exitcode}")
    return steps


def _follow(name: str, connection: Connection, total: int, stop_at: int | None) -> list[Step]:
    steps: list[Step] = []
    while True:
        try:
            steps.append(connection.recv())
        except EOFError:
            break
        if sys.stdout.isatty():
            print(_progress(name, steps[-1], total), end="\r", flush=True)
        if steps[-1].number == stop_at:
            break
        connection.send(None)  # The trainer waits for this, so the kill lands where the output says.
    if steps:
        print(_progress(name, steps[-1], total), flush=True)
    return steps


def _progress(name: str, step: Step, total: int) -> str:
    bar = "#" * (_BAR * step.number // total)
    return f"{name:9}[{bar:{_BAR}}] step {step.number:3}/{total}  loss {step.loss:.6f}"


def _compare(unbroken: list[Step], restarted: list[Step]) -> int:
    for expected, found in zip(unbroken, restarted, strict=False):
        if expected != found:
            print(f"\nDIFFERENT: the unbroken run had {expected}, and the resumed run {found}")
            return 1
    if len(unbroken) != len(restarted):
        print(f"\nDIFFERENT: the unbroken run made {len(unbroken)} steps, and the resumed run {len(restarted)}")
        return 1
    print(f"\nIdentical: all {len(unbroken)} batches and losses equal the unbroken run's, bit for bit.")
    return 0
