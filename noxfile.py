"""The releases that are tested. `nox` runs the matrix, and `nox -s sweep` the releases in between."""

import nox

nox.options.sessions = ["frameworks", "trainers", "stack"]
nox.options.error_on_missing_interpreters = True

TORCH = "torch==2.13.0"
FRAMEWORK_TESTS = [
    "tests/integrations",
    "tests/compat/test_hugging_face.py",
    "tests/compat/test_hugging_face_releases.py",
]
# What the libraries in `tests/releases/trainers.txt` import on the way to their loaders.
TRAINERS_NEED = (
    "accelerate brotli catalogue codetiming datasets hyperpyyaml joblib matplotlib omegaconf opencv-python-headless "
    "opt-einsum orjson pillow polars python-snappy ray scipy sentencepiece soundfile tensordict transformers "
    "xxhash zstd"
)

# Every release of datasets, and of the others those that behave differently. Each runs beside the set that it is under.
SWEEP = {
    "datasets": {
        "middle": "3.0.0 3.0.1 3.0.2 3.1.0 3.2.0 3.3.0 3.3.1 3.3.2 3.4.0 3.4.1 3.5.0 3.5.1 4.0.0 4.1.0 4.1.1 4.2.0 "
        "4.3.0 4.4.0 4.4.1 4.4.2 4.5.0 4.6.0 4.6.1 4.7.0 4.8.0 4.8.1 4.8.2 4.8.3 4.8.4 4.8.5",
        "newest": "5.0.0 5.0.1 5.1.0",
    },
    "transformers": {
        "oldest": "4.46.3 4.47.1 4.49.0 4.51.3",
        "middle": "4.52.4 4.56.2",
        "newest": "5.0.0 5.2.0 5.3.0 5.12.1 5.24.1",
    },
    "accelerate": {"oldest": "1.3.0", "middle": "1.10.1"},
    "lightning": {"middle": "2.3.3 2.5.0 2.5.6"},
}
SWEEP_TESTS = {
    "datasets": "tests/compat/test_hugging_face_releases.py",
    "transformers": "tests/integrations/test_transformers.py",
    "accelerate": "tests/integrations/test_accelerate.py",
    "lightning": "tests/integrations/test_lightning.py",
}


def install_frameworks(session, age, *pins):
    session.install(*pins, "-r", f"tests/releases/{age}.txt")


def run_tests(session, *tests):
    # uv installs no bytecode. Unless that may be written, each process that a test starts compiles torch again.
    env = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}
    session.run("python", "-m", "pytest", "-n", "3", *tests, *session.posargs, env=env)  # Many tests mostly wait.


@nox.session(venv_backend="venv")
@nox.parametrize("age", [nox.param(age, id=age) for age in ("oldest", "middle", "newest")])
def frameworks(session, age):
    """The adapters and Hugging Face streams, on one set of releases."""
    install_frameworks(session, age, TORCH, "-e", ".[test]")
    run_tests(session, *FRAMEWORK_TESTS)


@nox.session(venv_backend="venv")
def trainers(session):
    """The libraries of `tests/trainers`. Some need torchvision, and so another build of torch."""
    session.install("torch==2.14.1", "torchvision==0.29.1", "-e", ".[test]", *TRAINERS_NEED.split())
    session.install("--no-deps", "-r", "tests/releases/trainers.txt")
    # Mosaic names its shared memory by a count for the whole machine, so its tests must not run side by side.
    run_tests(session, "--dist", "loadfile", "tests/trainers")


@nox.session(venv_backend="uv")
@nox.parametrize(
    ("python", "pins", "age"),
    [
        nox.param("3.10", ["torch==2.6.0", "numpy==1.24.4"], "oldest", id="oldest"),
        nox.param("3.15", ["torch==2.16.0"], "newest", id="newest"),
    ],
)
def stack(session, pins, age):
    """All the tests, on the oldest or the newest Python and torch."""
    session.install(*pins, "-e", ".[test]")
    run_tests(session)  # first, since importing the frameworks slows every fork
    install_frameworks(session, age, *pins)
    run_tests(session, *FRAMEWORK_TESTS)


@nox.session(venv_backend="uv")
@nox.parametrize("package", [nox.param(package, id=package) for package in SWEEP])
def sweep(session, package):
    """One framework's own tests, on each release in turn."""
    for age, versions in SWEEP[package].items():
        install_frameworks(session, age, TORCH, "-e", ".[test]")
        session.run("uv", "pip", "uninstall", "kernels")  # TRL brings it, and other Transformers fail on it.
        for version in versions.split():
            session.install(TORCH, f"{package}=={version}")
            run_tests(session, SWEEP_TESTS[package])
