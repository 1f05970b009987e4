"""Show the loader states inside a file that torch.save wrote."""

from __future__ import annotations

import argparse
import pickle
import re
import warnings
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.codec import decode, is_state
from ..compat.torchdata import is_torchdata_state, read_torchdata_state
from ..errors import StateError, redact
from ..nodes import format as pipeline_format
from .errors import UsageError
from .inspect_summary import Line, summarise, summarise_pipeline, summarise_torchdata

_MAX_DEPTH = 32
_CONTAINERS = (Mapping, list, tuple)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="it is read with weights_only=True, so no code in it runs")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.checkpoint
    states = list(_find_states(_load(path)))
    if not states:
        raise UsageError(
            f"{path} holds no loader state within {_MAX_DEPTH} levels of dicts and lists "
            "(one that was pickled to bytes is not looked into)"
        )
    blocks = []
    problems = []
    for where, state in states:
        try:
            lines = _summary_of(state)
        except StateError as error:
            problems.append(f"{where}: {error}")
        else:
            blocks.append("\n".join([where, *(f"  {line.label:14}{line.text}" for line in lines)]))
    if blocks:
        print(redact("\n\n".join(blocks)))  # The keys of a state may be signed URLs.
    if problems:
        raise UsageError(redact(f"{path}: {'; '.join(problems)}"))
    return 0


def _summary_of(state: Any) -> list[Line]:
    if is_state(state):
        return summarise(decode(state))
    if pipeline_format.is_state(state):
        return summarise_pipeline(pipeline_format.decode(state), pipeline_format.rank_in(state))
    return summarise_torchdata(read_torchdata_state(state))


def _load(path: Path) -> Any:
    if path.is_dir():
        raise UsageError(
            f"{path} is a folder: name a file in it, or convert a distributed checkpoint with "
            "python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE"
        )
    try:
        path.open("rb").close()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Mapped, so that the model's weights beside the state are never read.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+) ", str(error))
        if refused:
            raise UsageError(
                f"{path} holds a {refused[1]}, which weights_only=True refuses. If you trust the file, "
                "load it yourself and save the loader's state alone"
            ) from None
        if "not in the zipfile format" in str(error) and _starts_as_pickle(path):
            raise UsageError(
                f"{path} is in torch's old file format, which this torch does not read with weights_only=True. "
                "If you trust the file, load it yourself and save it again"
            ) from None
        raise UsageError(f"{path} is truncated, or was not written by torch.save ({type(error).__name__})") from None


def _starts_as_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _find_states(root: Any) -> Iterator[tuple[str, Any]]:
    waiting = deque([("checkpoint", root, 0)])
    seen = {id(root)}
    while waiting:
        where, value, depth = waiting.popleft()
        if is_state(value) or pipeline_format.is_state(value) or is_torchdata_state(value):
            yield where, value
        elif isinstance(value, _CONTAINERS) and depth < _MAX_DEPTH:
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            for key, part in parts:
                if isinstance(part, _CONTAINERS) and id(part) not in seen:
                    seen.add(id(part))
                    waiting.append((f"{where}[{key!r}]", part, depth + 1))
