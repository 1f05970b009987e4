"""Runs one library's programs in this process: `python -m tests.libraries.train LIBRARY FOLDER save|resume`."""

import hashlib
import importlib
import json
import multiprocessing
import os
import signal
import sys
import warnings
from pathlib import Path

import torch

from stateful_dataloader import ResumeWarning
from tests.support import seed_all

EPOCHS = 3
CUTS = {
    "inside the first epoch": (0, 2),
    "at the top of the second": (1, 0),
    "inside the second": (1, 1),
    "after the second": (1, None),
}


def train(program, save=None, kills_at=None):
    """A digest of each batch. `save` is given the epoch, the batch or None at the end, and the steps so far."""
    loader = program.loader
    others = set(multiprocessing.active_children())
    digests = []
    with loader:
        for epoch in loader.epochs(EPOCHS):
            if save:
                save(epoch, 0, len(digests))
            for count, batch in enumerate(program.reader or loader, loader.progress.batches + 1):
                digests.append(hashlib.sha1(program.values(batch).numpy().tobytes()).hexdigest())
                if save:
                    save(epoch, count, len(digests))
                if (epoch, count) == kills_at:
                    os.kill(min(child.pid for child in set(multiprocessing.active_children()) - others), signal.SIGKILL)
            if save:
                save(epoch, None, len(digests))
    return digests


def saving(program, path, **options):
    """The digests of a run, and its checkpoints with the steps before each."""
    saved = {}

    def save(epoch, count, steps):
        state = program.loader.state_dict(after_batch=count if program.reader else None)
        saved[epoch, count] = steps, state

    digests = train(program, save, **options)
    torch.save({name: saved[cut][1] for name, cut in CUTS.items()}, path)
    return {"digests": digests, "steps": {name: saved[cut][0] for name, cut in CUTS.items()}}


def save_all(make, workers, folder, stem):
    seed_all(0)
    program = make(folder, workers)
    start = program.loader.state_dict()
    runs = {"unbroken": saving(program, f"{stem}-unbroken.pt")}
    if workers:
        seed_all(0)
        program = make(folder, workers)
        program.loader.load_state_dict(start)  # Some libraries seed themselves from the system.
        runs["killed"] = saving(program, f"{stem}-killed.pt", kills_at=(0, 1))
        runs["killed"]["restarts"] = program.loader.stats().restarts
    return runs


def resume_all(make, workers, folder, stem):
    runs = {}
    for run in ("unbroken", "killed") if workers else ("unbroken",):
        runs[run] = {}
        for name, state in torch.load(f"{stem}-{run}.pt").items():
            seed_all(1)
            program = make(folder, workers)
            program.loader.load_state_dict(state)
            runs[run][name] = train(program)
    return runs


def main(library, folder, stage):
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    programs = importlib.import_module(f"tests.libraries.programs.with_{library}").PROGRAMS
    warnings.simplefilter("error", ResumeWarning)
    run = save_all if stage == "save" else resume_all
    results = {
        f"{make.__name__} on {workers}": run(make, workers, folder, folder / f"{make.__name__}-{workers}")
        for make in programs
        for workers in (0, 2)
    }
    (folder / f"{stage}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
