"""Follows a page of the manual as a reader would.

A Python block that begins `# name.py` is saved under that name, and one that begins `# From path` is an excerpt of an
example. Each `$` line of a console block is run, and must print what follows it, where `...` stands for anything.
"""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ENVIRONMENT, LOOPBACK, ROOT, run

EXIT_STATUSES = {"Preempted after": 143, "Resume is not exact": 1}  # by what is printed; otherwise 0


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def missing_from_example(block):
    """The first line of an excerpt that its example does not have, or not in that order."""
    heading, *lines = block.splitlines()
    example = iter(line.strip() for line in (ROOT / heading.removeprefix("# From ")).read_text().splitlines())
    return next((line for line in map(str.strip, lines) if line not in ("", "...") and line not in example), None)


def follow(page, folder):
    """Returns how many commands were run."""
    (folder / "examples").symlink_to(ROOT / "examples")
    for block in blocks(page, "python"):
        if saved := re.match(r"# (\w+\.py)\n", block):
            (folder / saved[1]).write_text(block)
    commands = [step for block in blocks(page, "console") for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]
    for step in commands:
        command, _, expected = step.partition("\n")
        printed = _printed_by(command, folder)
        assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), f"$ {command}\n{printed}"
    return len(commands)


def _printed_by(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = ENVIRONMENT | LOOPBACK | {"PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"}  # the last is torchrun's
    result = run(command, shell=True, cwd=folder, env=environment, stdin=subprocess.DEVNULL)
    assert not re.search("Traceback|ResumeWarning", result.stderr), f"$ {command}\n{result.stderr}"
    status = next((status for sign, status in EXIT_STATUSES.items() if sign in result.stdout), 0)
    assert result.returncode == status, f"$ {command}\n{result.stderr}"
    return result.stdout
