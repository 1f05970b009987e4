"""Every speed row beside another commit's, or beside the portable pool's: `python -m benchmarks.against COMMIT`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from stateful_dataloader import StatefulDataLoader

from .__main__ import measure_apart
from .contenders import LOADERS, OTHER, OURS, PEERS
from .report import describe_machine
from .speed import ROWS
from .timing import spread, table

ROOT = Path(__file__).parent.parent


class PortableLoader(StatefulDataLoader):
    def __iter__(self) -> Iterator[Any]:
        with mock.patch.dict(os.environ, STATEFUL_DATALOADER_TRANSPORT="portable"):
            return super().__iter__()


def loader_at(commit: str, folder: str) -> Any:
    """That commit's loader, imported under another name."""
    archive = subprocess.check_output(["git", "archive", f"{commit}:stateful_dataloader"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    spec = importlib.util.spec_from_file_location("other_dataloader", Path(folder, "__init__.py"))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.StatefulDataLoader


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("other", help='a commit, or "portable"')
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--starts", type=int, default=3, help="sets of workers, each of which runs all the rounds")
    parser.add_argument("--seconds", type=float, default=0.4, help="that each loader runs in each round")
    arguments = parser.parse_args()

    print(describe_machine(), table(["work", f"this tree / {arguments.other}"], []), sep="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        other = PortableLoader if arguments.other == "portable" else loader_at(arguments.other, folder)
        PEERS.clear()
        LOADERS.clear()
        LOADERS.update({OURS: StatefulDataLoader, OTHER: other})
        for name in arguments.only:
            rows = [measure_apart(name, arguments.rounds, arguments.seconds) for _ in range(arguments.starts)]
            ratios = [ratio for row in rows for ratio in row._replace(baseline=OTHER).ratios(OURS)]
            low, _, high = statistics.quantiles(ratios)
            print(f"| {rows[0].name} | {spread(ratios)}; quartiles {low:.2f} and {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
