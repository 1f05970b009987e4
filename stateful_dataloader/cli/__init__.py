"""The command line, `python -m stateful_dataloader`.

- `demo.py` trains a tiny model, kills it and resumes it.
- `check.py` runs `testing.check_resume` on a user's loader.
- `inspect.py` describes the loader states in a checkpoint file.

Each command is a module with `add_arguments(parser)`, and `run(arguments)`, which returns the exit status. The first
line of its docstring is its help text.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from ..errors import UsageError
from . import check, demo, inspect

_COMMANDS = {"demo": demo, "check": check, "inspect": inspect}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 0 for success, 1 if a resume was not exact, and 2 for bad input."""
    parser = argparse.ArgumentParser(prog="python -m stateful_dataloader")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return status
