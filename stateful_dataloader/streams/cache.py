"""The local copies behind `simplecache::` and `filecache::`.

fsspec downloads straight into a copy, and later takes any copy for a whole one. So a cut download, a killed job or a
second worker would read part of the file. Here fsspec only says where the copy goes. It is downloaded under another
name, and counts only if a receipt beside it has its size.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

CACHES = ("simplecache", "filecache", "blockcache", "cached")
_WEEK = 7 * 24 * 3600  # fsspec's `expiry_time`, for all but simplecache
_NAMING_OPTIONS = ("cache_storage", "cache_storage_mode")


def local_copy(
    kind: str, url: str, options: Mapping[str, Any], open_source: Callable[[], BinaryIO], version: Callable[[], str]
) -> Path:
    """The path of a whole copy of `url`. It downloads one unless the cache has it."""
    import fsspec

    naming = {name: options[name] for name in _NAMING_OPTIONS if name in options}
    cache = fsspec.filesystem("simplecache", target_protocol="file", **naming)
    name = cache.hash_name(url)  # and never `same_names`, under which two shards would overwrite each other
    copies = [Path(folder, name) for folder in cache.storage]
    expires = kind != "simplecache"
    lifetime = options.get("expiry_time", _WEEK) if expires else None
    identity = url + version() if expires and options.get("check_files") else url
    source = hashlib.sha256(identity.encode()).hexdigest()
    for copy in copies:
        if _is_whole(copy, source, lifetime):
            return copy
    _download(open_source(), copies[-1], source)  # The other folders are only read from.
    return copies[-1]


def _receipt_of(copy: Path) -> Path:
    return copy.with_name(f"{copy.name}.whole")


def _is_whole(copy: Path, source: str, lifetime: float | None) -> bool:
    try:
        status = copy.stat()
        receipt = json.loads(_receipt_of(copy).read_text())
    except (OSError, ValueError):
        return False
    return receipt == [source, status.st_size] and not (lifetime and time.time() - status.st_mtime > lifetime)


def _download(file: BinaryIO, copy: Path, source: str) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    partial = copy.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as target:
            shutil.copyfileobj(file, target)
            size = target.tell()
        os.replace(partial, copy)
        _receipt_of(copy).write_text(json.dumps([source, size]))
    finally:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()
