"""Runs a short round of `tests/chaos.py`, in a process group of its own."""

import json
import sys

import pytest

from tests.support import ROOT, output_of

pytestmark = pytest.mark.slow


def test_random_faults_lose_and_repeat_nothing_and_leak_nothing():
    result = json.loads(output_of([sys.executable, "-m", "tests.chaos", "150"], cwd=ROOT, start_new_session=True))
    assert len(result["faults"]) == 4
    assert (result["lost"], result["repeated"], result["runs_that_differ"]) == (0, 0, 0)
    assert result["after"].pop("megabytes") < result["before"].pop("megabytes") + 40
    assert result["after"] == result["before"]
