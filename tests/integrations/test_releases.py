"""An adapter refuses a release that it cannot work with when it is constructed, and not at the resume."""

import importlib
import re
import sys

import pytest

from stateful_dataloader import DataLoader
from stateful_dataloader.integrations.releases import ACCELERATE, LIGHTNING, TRANSFORMERS
from tests.support import ROOT


def adapter(name):
    return importlib.import_module(f"stateful_dataloader.integrations.{name}")


def construct(package):
    if package == "accelerate":
        return adapter(package).prepare(sys.modules[package].Accelerator(cpu=True), DataLoader(range(4)))
    return adapter(package).ExactResume() if package == "lightning" else adapter(package).StatefulTrainer()


CASES = {
    "accelerate": ("1.0.1", r"1\.1 to", "accelerate.state", "GradientState", "_add_dataloader"),
    "transformers": ("4.45.2", r"4\.46 to", "transformers", "Trainer", "_load_callback_state"),
    "lightning": ("2.1.4", r"2\.2 to", "lightning.pytorch.loops.fit_loop", "_FitLoop", "_should_reload_train_dl"),
}


@pytest.mark.parametrize("package", CASES)
def test_an_older_release_is_refused(package, monkeypatch):
    pytest.importorskip(package)
    adapter(package)
    version, supported, *_ = CASES[package]
    monkeypatch.setattr(sys.modules[package], "__version__", version)
    with pytest.raises(RuntimeError, match=f"supports {package} {supported} .*, and found {version}. Run: pip install"):
        construct(package)


@pytest.mark.parametrize("package", CASES)
def test_a_release_that_lacks_a_name_is_refused(package, monkeypatch):
    pytest.importorskip(package)
    adapter(package)
    _, supported, module, kind, name = CASES[package]
    monkeypatch.delattr(getattr(importlib.import_module(module), kind), name)
    with pytest.raises(RuntimeError, match=f"supports {package} {supported} .*, which lacks .*{name}"):
        construct(package)


@pytest.mark.parametrize("releases", [ACCELERATE, TRANSFORMERS, *LIGHTNING], ids=lambda releases: releases.package)
def test_the_extras_the_matrix_and_the_docs_name_the_same_releases(releases):
    package, oldest, newest = releases
    assert f'"{package}>={oldest}"' in (ROOT / "pyproject.toml").read_text()
    sets = "".join((ROOT / "tests" / "releases" / f"{age}.txt").read_text() for age in ("oldest", "middle", "newest"))
    pinned = re.findall(rf"\b{package}==([\d.]+)", sets)
    assert pinned[0].startswith(oldest) and pinned[-1] == newest
    [row] = [
        line
        for line in (ROOT / "docs" / "compatibility.md").read_text().splitlines()
        if line.startswith(f"| `{package}` ")
    ]
    assert all(version in row for version in pinned)
