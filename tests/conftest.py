"""Hypothesis profiles, command-line options, and the process settings that all tests share."""

import gc
import multiprocessing
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.spawning import pickle_local_definitions

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("quick", max_examples=60, stateful_step_count=25, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1500, stateful_step_count=50, **_COMMON)
settings.register_profile("explore", settings.get_profile("quick"), phases=[Phase.generate])
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--portable", action="store_true", help="use the portable pool under spawn, as other systems do")
    parser.addoption("--preload", action="store_true", help="with --portable, a fork server that has imported torch")
    parser.addoption("--one-case", action="store_true", help="run only the last case of each test")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        items[:] = {item.nodeid.partition("[")[0]: item for item in items}.values()


def pytest_configure(config):
    if config.getoption("--portable"):
        os.environ["STATEFUL_DATALOADER_TRANSPORT"] = "portable"
        pickle_local_definitions()
    if config.getoption("--preload"):
        multiprocessing.set_forkserver_preload(["stateful_dataloader", "pytest", "hypothesis"])


@pytest.fixture(autouse=True)
def start_method(request):
    """Use fork unless `--portable` is given, since many tests define their datasets inside functions.

    A test marked `forks` always gets fork.
    """
    spawns = request.config.getoption("--portable") and "forks" not in request.keywords
    pickling = "forkserver" if request.config.getoption("--preload") else "spawn"
    multiprocessing.set_start_method(pickling if spawns else "fork", force=True)


@pytest.fixture(autouse=True, scope="session")
def one_torch_thread():
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def imports_out_of_the_collectors_way():
    """Freeze the imported objects, for speed: every resume searches the unfrozen ones for an `itertools.cycle`.

    This is repeated for each file, since tests import more as they run.
    """
    gc.collect()
    gc.freeze()
