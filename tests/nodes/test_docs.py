import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("page", ["nodes.md", "pretraining.md", "views.md"])
def test_the_code_on_the_page_runs_and_its_assertions_hold(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {"__name__": "page"})
