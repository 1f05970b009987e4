"""An integration works where only its own framework is installed."""

import sys

import pytest

from tests.support import ROOT, output_of

ABSENT = {"accelerate": ["transformers", "lightning", "pytorch_lightning"], "lightning": ["transformers", "accelerate"]}


@pytest.mark.slow
@pytest.mark.parametrize("framework", ABSENT)
def test_it_can_be_imported_without_the_other_frameworks(framework):
    pytest.importorskip(framework)
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT[framework]}))"
    output_of([sys.executable, "-c", f"{hide}; import stateful_dataloader.integrations.{framework}"], cwd=ROOT)
