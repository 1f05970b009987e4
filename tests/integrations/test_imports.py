"""Accelerate's integration works where the other frameworks are not installed."""

import sys

import pytest

from tests.support import ROOT, output_of


@pytest.mark.slow
def test_prepare_can_be_imported_without_the_other_frameworks():
    pytest.importorskip("accelerate")
    hide = "import sys; sys.modules.update(transformers=None, lightning=None, pytorch_lightning=None)"
    output_of([sys.executable, "-c", f"{hide}; import stateful_dataloader.integrations.accelerate"], cwd=ROOT)
