"""Runs every loader on the same work, and writes a table and a plot."""

from __future__ import annotations

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .footprint import TABLES
from .report import describe_machine, plot, speed_table
from .speed import ROWS

# Few enough for the README, and those with the least gain among them.
PLOTTED = ("small", "tokens", "images", "saving", "albumentations", "buffer", "jpeg", "cpu", "inline")


def measure(name: str, rounds: int, seconds: float) -> Any:
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    return ROWS[name](rounds, seconds) if name in ROWS else TABLES[name][1](rounds)


def measure_apart(name: str, rounds: int, seconds: float) -> Any:
    """In a process of its own, so that no measurement forks the memory or the threads of an earlier one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(measure, name, rounds, seconds).result()


def main() -> None:
    names = [*ROWS, *TABLES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="that each loader runs in each round")
    parser.add_argument("--output", type=Path, help="a folder for benchmark-results.md and benchmark.png")
    arguments = parser.parse_args()

    rows, sections = {}, []
    for name in arguments.only:
        result = measure_apart(name, arguments.rounds, arguments.seconds)
        if name in ROWS:
            rows[name] = result
            print(speed_table([result]).splitlines()[-1], flush=True)
        else:
            sections.append(f"## {TABLES[name][0]}\n\n{result}")
            print(sections[-1], flush=True)
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
        if rows:
            plotted = [rows[name] for name in PLOTTED if name in rows] or list(rows.values())
            plot(plotted, arguments.output / "benchmark.png")
            legend = f"Batches, resumes or epochs a second: the median of {arguments.rounds} rounds."
            sections.insert(0, f"## Speed\n\n{legend}\n\n{speed_table(list(rows.values()))}")
        head = f"# Benchmark results\n\nWritten by `python -m benchmarks` on {describe_machine()}."
        (arguments.output / "benchmark-results.md").write_text("\n\n".join([head, *sections]) + "\n")


if __name__ == "__main__":
    main()
