"""Breaks a copy of the package on purpose, to confirm that the tests notice: `python -m tests.mutants`.

`test_mutants.py` runs with the quick tests, and fails as soon as a rename has put a mutant out of date.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

# The name, the file, the text to replace, its replacement, and the tests that should fail.
MUTANTS = [
    (
        "drop a delta",
        "engine/control/worker_group.py",
        "if (update := reply.update) is not None:",
        "if (update := reply.update) is not None and (before.steps != 2 or update.ended):",
        "loader/test_properties.py -k any_cut",
    ),
    (
        "skip a generator",
        "engine/worker/snapshots.py",
        "if state != sent.get(name)}",
        'if state != sent.get(name) and name != "numpy"}',
        "loader/test_properties.py -k any_cut",
    ),
    (
        "commit a prefetched batch",
        "engine/control/scheduler.py",
        "tuple(self._prefetcher.tasks) if",
        "tuple(self._prefetcher.tasks[1:]) if",
        "loader/test_properties.py -k any_cut",
    ),
    (
        "reuse a slot that is still viewed",
        "transport/memory.py",
        'return memoryview(lease).cast("B")[:size]',
        "return memoryview(self._owner)[:size]",
        "loader/test_drop_in.py -k for_ever",
    ),
    (
        "let go of memory when torch swaps the storage",
        "transport/tensors.py",
        "tensor.untyped_storage().wrapped = memory",
        "pass",
        "transport/test_ownership.py -k outlives",
    ),
    (
        "reuse a slot after a fork",
        "transport/arena.py",
        "if segment is not None and segment.is_reachable:",
        "if segment is not None and False:",
        "transport/test_ownership.py -k fork",
    ),
    (
        "read a half-fetched dataset",
        "engine/control/epoch.py",
        "status.phase is not Phase.READY or self.is_ahead:\n            return self.put_back",
        "status.state.finished or self.is_ahead:\n            return self.put_back",
        "engine/test_signals.py -k mid_batch",
    ),
]


def mutated(file, old, new):
    source = (ROOT / "stateful_dataloader" / file).read_text()
    assert source.count(old) == 1, f"{file} has changed; update the mutant"
    return source.replace(old, new)


def is_noticed(file, old, new, tests):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("stateful_dataloader", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        Path(folder, "stateful_dataloader", file).write_text(mutated(file, old, new))
        command = [sys.executable, "-m", "pytest", "-x", *f"tests/{tests}".split()]
        environment = os.environ | {"HYPOTHESIS_PROFILE": "explore"}
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode == 1


if __name__ == "__main__":
    missed = 0
    for name, *mutant in MUTANTS:
        noticed = is_noticed(*mutant)
        missed += not noticed
        print(f"{'noticed' if noticed else 'MISSED':8}{name}", flush=True)
    sys.exit(missed)
