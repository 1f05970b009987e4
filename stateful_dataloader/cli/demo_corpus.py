"""The demo's input: the bytes of the text files under a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import UsageError

MAX_BYTES = 1_000_000
MAX_FILES_LOOKED_AT = 20_000
_MAX_BYTES_OF_A_FILE = MAX_BYTES // 10


class Corpus(NamedTuple):
    """The bytes of so many files, end to end: never empty, and at most `MAX_BYTES`."""

    text: bytes
    files: int


def read_corpus(path: Path) -> Corpus:
    """The model reads bytes, so nothing is decoded. A file with a NUL byte is not taken for text."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    parts: list[bytes] = []
    room = MAX_BYTES
    for _, file in zip(range(MAX_FILES_LOOKED_AT), _files_under(path), strict=False):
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
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)
