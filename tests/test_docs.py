import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_examples_for_slow_samples_run():
    sources = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "slow-samples.md").read_text(), re.DOTALL)
    assert len(sources) == 2
    for source in sources:
        exec(source, {})


def test_the_stateful_dataset_example_resumes():
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "stateful-datasets.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(source, names)
    assert names["resumed"].epoch == 1
