"""The mutants still fit the source and the tests. Running them takes minutes, so that is left to `mutants.py`."""

import ast
import re

import pytest

from tests.mutants import MUTANTS, mutated
from tests.support import ROOT


def names_in(source):
    nodes = ast.walk(ast.parse(source))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes if isinstance(node, NAMED)}


NAMED = ast.Name, ast.Attribute
SOURCES = [path.read_text() for path in (ROOT / "stateful_dataloader").rglob("*.py")]


@pytest.mark.parametrize(("name", "file", "old", "new", "tests"), MUTANTS, ids=[mutant[0] for mutant in MUTANTS])
def test_a_mutant_is_up_to_date(name, file, old, new, tests):
    # A name that has gone would crash the tests, and that would pass for noticing the mutant.
    added = names_in(mutated(file, old, new)) - names_in(mutated(file, old, old))
    assert [each for each in added if not any(re.search(rf"\.{each}\b", source) for source in SOURCES)] == []
    path, keyword = tests.split(" -k ")
    assert re.search(rf"^def test_\w*{keyword}", (ROOT / "tests" / path).read_text(), re.MULTILINE)
