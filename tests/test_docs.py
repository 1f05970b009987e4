import contextlib
import doctest
import importlib
import inspect
import re

import pytest
import torch

from stateful_dataloader import DataLoader
from tests import guides
from tests.support import ROOT

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
GUIDES = [page for page in MANUAL if guides.blocks(page, "console")]
PACKAGES = ["", ".sampler", ".streams", ".views", ".distributed", ".nodes", ".testing"]
ADAPTERS = ["lightning", "accelerate", "transformers"]


def page_name(page):
    return page.stem


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, ROOT / "CONTRIBUTING.md", *MANUAL], ids=page_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in README.read_text()] == []


def test_the_readmes_loop_resumes(tmp_path, monkeypatch):
    def train_until(stop, folder):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        seen = []

        def train(batch):
            if len(seen) == stop:
                raise InterruptedError
            seen.append(batch.tolist())

        [loop] = guides.blocks(README, "python")
        torch.manual_seed(0)
        with contextlib.suppress(InterruptedError):
            exec(loop, {"DataLoader": DataLoader, "dataset": range(70), "train": train})
        return seen

    broken = train_until(13, tmp_path / "broken") + train_until(None, tmp_path / "broken")
    assert broken == train_until(None, tmp_path / "unbroken") and len(broken) == 30


@pytest.mark.parametrize("page", MANUAL, ids=page_name)
def test_all_python_in_the_manual_is_a_guides_script_or_an_excerpt_of_an_example(page):
    for block in guides.blocks(page, "python"):
        if block.startswith("# From examples/"):
            assert guides.missing_from_example(block) is None
        else:
            script = re.match(r"# (\w+\.py)\n", block)
            assert page in GUIDES and script and script[1] in "".join(guides.blocks(page, "console")), block


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=page_name)
def test_a_guide_prints_what_it_says(page, tmp_path):
    assert guides.follow(page, tmp_path) > 0


def public_objects(package):
    module = importlib.import_module(f"stateful_dataloader{package}")
    named = {name: getattr(module, name) for name in module.__all__}
    return module, {name: value for name, value in named.items() if inspect.isclass(value) or inspect.isfunction(value)}


def is_documented_here(member):
    """The methods of a node are explained once, on its base class."""
    function = member.fget if isinstance(member, property) else member
    return not inspect.isfunction(function) or function.__doc__ or function.__name__ in ("next", "reset", "get_state")


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_a_docstring_of_its_own(package):
    _, objects = public_objects(package)
    assert [name for name, value in objects.items() if not value.__doc__] == []
    members = {f"{name}.{key}": each for name, value in objects.items() for key, each in vars(value).items()}
    assert [name for name, member in members.items() if "._" not in name and not is_documented_here(member)] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_the_examples_in_docstrings_hold(package):
    module, objects = public_objects(package)
    for name, value in {module.__name__: module, **objects}.items():
        examples = doctest.DocTestParser().get_doctest(value.__doc__, dict(objects), name, None, None)
        assert doctest.DocTestRunner().run(examples).failed == 0


def test_the_reference_shows_every_public_name():
    shown = re.findall(r"^::: stateful_dataloader(\S*)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    names = {f".{name}" for name in public_objects("")[1]} - {".DataLoader", ".ShardedStream"}  # which have two names
    assert {*names, *PACKAGES[1:], *(f".integrations.{name}" for name in ADAPTERS)} <= set(shown)
