"""Real libraries' loaders, saved in one process and resumed in another."""

import importlib.util
import json
import re
import sys

import pytest

from tests.libraries.train import EPOCHS
from tests.support import ENVIRONMENT, ROOT, output_of

LIBRARIES = sorted(path.stem.removeprefix("with_") for path in (ROOT / "tests/libraries/programs").glob("with_*.py"))
OFFLINE = ENVIRONMENT | {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def results_of(library, folder, stage):
    output_of([sys.executable, "-m", "tests.libraries.train", library, str(folder), stage], env=OFFLINE)
    return json.loads((folder / f"{stage}.json").read_text())


@pytest.mark.timeout(320)
@pytest.mark.parametrize("library", LIBRARIES)
def test_resumes_are_exact_and_a_killed_worker_changes_nothing(library, tmp_path):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    saved = results_of(library, tmp_path, "save")
    resumed = results_of(library, tmp_path, "resume")
    for program, runs in saved.items():
        expected = runs["unbroken"]["digests"]
        assert len(set(expected)) > 6, program
        if "killed" in runs:
            # In a shorter epoch the worker may have sent all of its batches before it is killed.
            assert len(expected) >= 9 * EPOCHS, program
            assert runs["killed"]["restarts"] == 1, program
        for run, result in runs.items():
            assert result["digests"] == expected, (program, run)
            for cut, steps in result["steps"].items():
                assert resumed[program][run][cut] == expected[steps:], (program, run, cut)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_package_does_not_name_it_and_the_docs_do(library):
    sources = (ROOT / "stateful_dataloader").rglob("*.py")
    assert [path.name for path in sources if re.search(rf"\b{library}\b", path.read_text(), re.IGNORECASE)] == []
    assert f"`{library}`" in (ROOT / "docs" / "libraries.md").read_text()
