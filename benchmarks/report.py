"""The table and the plot."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import statistics
import textwrap
from pathlib import Path

from .contenders import OURS
from .timing import Row, number, spread, table

_COLOURS = {OURS: "#0072b2", "torchdata": "#e69f00", "Grain": "#009e73", "SPDL": "#cc79a7"}


def describe_machine() -> str:
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(
        f"{name} {installed[name]}" for name in ("torch", "torchdata", "grain", "spdl") if name in installed
    )
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{os.cpu_count()} cores ({model}), {platform.system()}, Python {platform.python_version()}, {versions}"


def speed_table(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.rates))

    def cells(row: Row) -> list[str]:
        against = "" if row.baseline == "torch" else f" x {row.baseline}"
        rates = [number(statistics.median(row.rates[name])) if name in row.rates else "" for name in names]
        return [row.name, f"**{spread(row.ratios(OURS))}**{against}", *rates]

    return table(["work", "ours / torch", *names], map(cells, rows))


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.baseline == "torch"]
    figure = Figure(figsize=(9, 1 + 0.55 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in enumerate(_COLOURS.items()):
        present = [(line, row.ratios(name)) for line, row in enumerate(rows) if name in row.rates]
        for count, (line, ratios) in enumerate(present):
            middle, height = statistics.median(ratios), line + 0.2 * offset - 0.3
            error = [[middle - min(ratios)], [max(ratios) - middle]]
            label = None if count else name
            axes.barh(height, middle - 1, 0.19, left=1, xerr=error, color=colour, ecolor="grey", label=label)
            if name == OURS:
                axes.annotate(f" {number(middle)}x", (max(*ratios, 1), height), va="center", fontsize=8)
    axes.set(xscale="log", xlabel="rate relative to torch's DataLoader (median; whiskers span the rounds)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [textwrap.fill(row.name, 32) for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12)  # for the labels at the bars' ends
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=110)
