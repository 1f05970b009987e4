"""`python -m stateful_dataloader`. Each command is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import check, demo, inspect
from .errors import UsageError

_COMMANDS = {"demo": demo, "check": check, "inspect": inspect}


def main(argv: Sequence[str] | None = None) -> int:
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
