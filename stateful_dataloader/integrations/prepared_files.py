"""The file in which each process saves the position of a prepared loader."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import StateError, check_integer

_FIELDS = ("epoch", "batches", "in_epoch", "ahead", "state")


class Position(NamedTuple):
    """Where the trainer is, which is behind the loader. It is replaced whole, so a signal handler may save it."""

    epoch: int = 0
    batches: int = 0
    in_epoch: bool = False
    ahead: bool = False  # one batch was read after `state`, and has not been delivered
    state: dict[str, Any] | None = None  # None while the loader can still give it
    after_batch: int | None = None  # what to ask the loader for then


class Saved(NamedTuple):
    """One process's file."""

    processes: int
    position: Position


def file_of(stem: Path, process: int) -> Path:
    return stem.with_name(f"{stem.name}_rank{process}.pt")


def write_file(stem: Path, process: int, saved: Saved) -> None:
    position = {name: getattr(saved.position, name) for name in _FIELDS}
    torch.save({"processes": saved.processes, "position": position}, file_of(stem, process))


def read_own_file(stem: Path, process: int, processes: int) -> Saved:
    """Or the first process's, if their number has changed."""
    # Every save rewrites the first file, so it knows best. Without a shared disk, only one node has it.
    best = 0 if file_of(stem, 0).exists() else process
    saved = read_file(stem, best)
    return read_file(stem, process) if saved.processes == processes and best != process else saved


def read_file(stem: Path, process: int) -> Saved:
    file = file_of(stem, process)
    if not file.exists():
        raise StateError(
            f"the checkpoint has no loader state: {file} is missing. It must be saved by every process, with the "
            "same loaders prepared in the same order"
        )
    try:
        saved = torch.load(file, weights_only=True)
        processes = check_integer("processes", saved["processes"])
        return Saved(processes, Position(*(saved["position"][name] for name in _FIELDS)))
    except Exception as error:
        raise StateError(
            f"{file} cannot be read as a loader's state: {error!r}. Load another checkpoint or, if the dataset's "
            "state holds a class of yours, allow it with torch.serialization.add_safe_globals"
        ) from error
