"""Check that a loader of your own resumes exactly, from many points of a run."""

from __future__ import annotations

import argparse
import inspect
import os
import pkgutil
import sys
from typing import Any

from ..errors import StateError, UsageError
from ..testing.check import ResumeMismatch, SetupError, check_resume


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = check_resume.__kwdefaults__ or {}
    parser.add_argument("function", metavar="module:function", help="builds the loader and its dataset anew")
    for name, meaning in {
        "epochs": "epochs to run",
        "cuts": "points in each epoch to resume from",
        "max_batches": "stop if an epoch is longer than this",
    }.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=defaults[name], metavar="N", help=f"{meaning} (%(default)s)")
    parser.add_argument("--no-set-epoch", action="store_true", help="do not call loader.set_epoch before each epoch")


def run(arguments: argparse.Namespace) -> int:
    try:
        report = check_resume(
            _import_function(arguments.function),
            epochs=arguments.epochs,
            cuts=arguments.cuts,
            max_batches=arguments.max_batches,
            set_epoch=not arguments.no_set_epoch,
        )
    except SetupError as error:
        raise UsageError(error) from None
    except (ResumeMismatch, StateError) as error:
        print(error)
        return 1
    print(report)
    return 0


def _import_function(name: str) -> Any:
    """Import "package.module:function" or "path/to/file.py:function", and check that it needs no arguments."""
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise UsageError(f"expected module:function, such as my_project.data:make_loader, found {name!r}")
    if module.endswith(".py") and os.path.isfile(module):
        # Import the file as a module on `sys.path`, so that workers started by `spawn` can import it too.
        sys.path.insert(0, os.path.dirname(os.path.abspath(module)))
        module = os.path.basename(module).removesuffix(".py")
    try:
        function = pkgutil.resolve_name(f"{module}:{attribute}")
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UsageError(f"cannot import {name}: {error}") from None
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UsageError(f"{name} must be a function that needs no arguments: {error}") from None
    return function
