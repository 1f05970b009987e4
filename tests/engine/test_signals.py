"""Checkpoints and workers under real signals, dying trainers, and low limits on descriptors and memory."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.engine.worker.context import running
from tests import data
from tests.engine.test_faults import sabotaged
from tests.support import (
    ENVIRONMENT,
    ROOT,
    cut,
    epochs,
    eventually,
    output_of,
    plain,
    resumed,
    run,
    script,
    seed_all,
    skips_finally,
)

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextlib.contextmanager
def job(command):
    """Run a trainer in a process group of its own, and kill that group at the end."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("interval", ["auto", 4])
@pytest.mark.parametrize("at", [1, 13])
@pytest.mark.parametrize("kind", [data.Numbers, data.Counting, data.Rewinding, data.OwnIterator])
def test_a_checkpoint_from_a_handler_or_after_ctrl_c_in_mid_batch_loses_nothing(kind, at, interval):
    def build(action=None):
        seed_all(0)
        dataset = sabotaged(kind, action, at, times=bool(action))
        return StatefulDataLoader(dataset, 3, snapshot_every_n_steps=interval)

    def train(batches, into):
        for batch in batches:
            into.append(batch.tolist())
            data.noise()
        return into

    expected, states = train(build(), []), []
    loader = build(lambda: signal.raise_signal(signal.SIGUSR1))
    with handling(signal.SIGUSR1, lambda *_: states.append(loader.state_dict())):
        assert train(loader, []) == expected

    loader, batches = build(lambda: signal.raise_signal(signal.SIGINT)), []
    iterator = iter(loader)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        train(iterator, batches)
    states.append(loader.state_dict())
    assert train(iterator, batches) == expected

    for state in states:
        loader = build()
        seed_all(1)
        assert train(resumed(loader, state), []) == expected[at // 3 :]


def test_a_checkpoint_after_ctrl_c_inside_iter_leads_to_the_same_epoch():
    class Interrupted(data.RewindingSampler):
        interrupts = False

        def __iter__(self):
            for count, index in enumerate(super().__iter__()):
                if count == 3 and self.interrupts:
                    raise KeyboardInterrupt
                yield index

    def build():
        seed_all(0)
        return StatefulDataLoader(data.Numbers(9, noisy=True), sampler=Interrupted(9), num_workers=2)

    expected, loader = epochs(build(), 2)[1], build()
    plain(loader)
    loader.sampler.interrupts = True
    with pytest.raises(KeyboardInterrupt):
        iter(loader)
    assert plain(resumed(build(), loader.state_dict())) == expected


def test_a_checkpoint_taken_during_a_resumes_replay_is_the_one_that_was_loaded():
    def build(times):
        return StatefulDataLoader(sabotaged(data.Stream, lambda: signal.raise_signal(signal.SIGUSR1), 4, times), 2)

    state, states = cut(build(0), 5)[1], []
    loader = resumed(build(1), state)
    with handling(signal.SIGUSR1, lambda *_: states.append(loader.state_dict())):
        plain(loader)
    assert states == [state]


@pytest.mark.timeout(180, method="thread")  # the default method needs SIGALRM
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [data.Counting, data.Deferred])
def test_a_checkpoint_at_any_instant_counts_exactly_the_delivered_batches(kind, workers):
    def build():
        sampler = data.DeferredSampler(60) if kind is data.Counting else None
        return StatefulDataLoader(kind(60), 2, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)

    loader, delivered, saved = build(), [], []

    def save(*_):
        saved.append((len(delivered), loader.state_dict()))
        signal.setitimer(signal.ITIMER_REAL, 0.0002 * (1 + len(saved) % 7))

    with handling(signal.SIGALRM, save):
        save()
        try:
            for _ in range(6):
                delivered.extend(loader)  # C code, so no handler runs between the loader and the list
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)
    expected = plain(delivered)
    assert len(saved) > 10
    for count, state in saved[:: len(saved) // (10 if workers else 100) or 1]:
        with resumed(build(), state) as loader:
            assert [batch for _ in range(loader.epoch, 6) for batch in plain(loader)] == expected[count:]


@pytest.mark.parametrize(
    "build",
    [
        lambda: StatefulDataLoader(data.Counting(8, noisy=True), 2, shuffle=True),
        lambda: StatefulDataLoader(data.Numbers(8), 2, sampler=data.DeferredSampler(8)),
        lambda: StatefulDataLoader(data.Rewinding(7, noisy=True), 2),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C can land in a finalizer.
@pytest.mark.parametrize(("done", "loaded"), [(0, False), (1, False), (4, False), (1, True)])
def test_ctrl_c_at_every_call_inside_next_loses_nothing(build, done, loaded):
    def run(calls):
        def interrupt(frame, event, argument):
            nonlocal calls
            if event == "call" and skips_finally(frame):
                return
            if event in ("call", "c_return") and frame.f_code is not run.__code__:  # where Python looks for signals
                calls -= 1
                if not calls:
                    raise KeyboardInterrupt

        seed_all(0)
        loader = build()
        plain(loader)
        iterator = iter(loader)
        batches = [next(iterator) for _ in range(done)]
        if loaded:
            iterator = iter(resumed(loader, loader.state_dict()))
        try:
            sys.setprofile(interrupt)
            batches.extend(itertools.islice(iterator, 1))
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert running.context is None
        return calls, plain([*batches, *iterator, *loader])

    left, expected = run(-1)
    assert -left > 20
    # A resume makes thousands of calls, so after its first only some are tried.
    tried = [*range(1, 80), *range(80, -left, 23)] if loaded else range(1, -left)
    assert [calls for calls in tried if run(calls)[1] != expected] == []


BUSY_TRAINER = """
import multiprocessing, os, sys, time
from stateful_dataloader import DataLoader

class Busy:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return os.getpid() if index < 2 else sum(range(10**13))  # never lets go of the GIL

if __name__ == "__main__":
    iterator = iter(DataLoader(Busy(), None, num_workers=2, multiprocessing_context=sys.argv[1]))
    pids = next(iterator), next(iterator)
    if os.fork() == 0:  # a bystander that inherits the trainer's descriptors
        time.sleep(100)
    print(*pids, flush=True)
    time.sleep(100)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_busy_workers_are_gone_within_a_second_of_the_trainers_sigkill(method, tmp_path):
    (tmp_path / "train.py").write_text(BUSY_TRAINER)
    with job([sys.executable, tmp_path / "train.py", method]) as trainer:
        workers = [int(pid) for pid in trainer.stdout.readline().split()]
        assert len(workers) == 2
        assert not any("/dev/shm" in region.path for pid in workers for region in psutil.Process(pid).memory_maps())
        trainer.kill()
        assert eventually(lambda: all(map(is_gone, workers)), seconds=1)


def test_signals_to_the_process_group_leave_the_workers_alone():
    source = """
        import os, signal, time
        from stateful_dataloader import DataLoader
        from stateful_dataloader.checkpoint.codec import decode
        from tests.data import Rewinding

        handled = []
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        for number in numbers:
            signal.signal(number, lambda *_: (handled.append(loader.state_dict()), os.write(1, b"handled ")))
        loader = DataLoader(Rewinding(20), 1, num_workers=2, multiprocessing_context="fork")
        iterator, count = iter(loader), 0
        os.killpg(0, numbers.pop())  # while the workers are still starting
        for count, batch in enumerate(iterator, 1):
            if numbers:
                os.killpg(0, numbers.pop())
                time.sleep(0.1)
        print(count, loader.stats().restarts, [decode(state).checkpoints[0].state.batches for state in handled])
    """
    with job(script(source)) as trainer:
        assert trainer.communicate(timeout=120) == ("handled handled handled 20 0 [0, 1, 2]\n", "")


def test_the_preemption_example_ends_where_an_unbroken_run_ends(tmp_path):
    command = [sys.executable, ROOT / "examples" / "preemption.py"]
    unbroken = output_of([*command, tmp_path / "unbroken.pt"])
    with job([*command, tmp_path / "preempted.pt"]) as trainer:
        assert trainer.stdout.readline().startswith("Starting in epoch 0")
        os.killpg(trainer.pid, signal.SIGTERM)
        output, errors = trainer.communicate(timeout=120)
        assert (trainer.returncode, errors) == (128 + signal.SIGTERM, "")
        assert "Preempted" in output
    assert output_of([*command, tmp_path / "preempted.pt"]).splitlines()[-1] == unbroken.splitlines()[-1]
    last = [torch.load(tmp_path / name)["model"] for name in ("unbroken.pt", "preempted.pt")]
    torch.testing.assert_close(*last, rtol=0, atol=0)


def test_kept_batches_nested_loaders_and_stuck_samples_under_a_low_descriptor_limit_exit_cleanly():
    source = """
        import gc, multiprocessing, resource, threading, torch
        from stateful_dataloader import DataLoader

        multiprocessing.set_start_method("fork")
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        rows = torch.arange(3000.0)[:, None].expand(-1, 10_000)
        kept = list(DataLoader(rows, 2, num_workers=2))
        print(len(kept), torch.equal(torch.cat(kept), rows))

        class Collecting(list):
            def __getitem__(self, index):
                globals().pop("first", None)  # the child's copy of the parent's iterator
                gc.collect()
                return index

        first = iter(DataLoader(range(6), None, num_workers=2))
        print(next(first), list(DataLoader(Collecting(range(3)), None, num_workers=2)), list(first))

        class Stuck(list):
            def __getitem__(self, index):
                return threading.Event().wait() if index else index

        stuck = [
            iter(DataLoader(Stuck(range(9)), None, num_workers=2, persistent_workers=True, worker_method=method))
            for method in ("multiprocessing", "thread")
        ]
        print(list(map(next, stuck)))
    """
    result = run(script(source))
    assert (result.stdout, result.stderr, result.returncode) == (
        "1500 True\n0 [0, 1, 2] [1, 2, 3, 4, 5]\n[0, 0]\n",
        "",
        0,
    )


def test_a_small_dev_shm_and_a_full_disk_cause_no_bus_error(tmp_path):
    if not shutil.which("unshare") or run(["unshare", "--map-root-user", "--mount", *script("")]).returncode:
        pytest.skip("needs a mount namespace")
    source = f"""
        import tempfile, torch
        from stateful_dataloader import DataLoader
        from stateful_dataloader.transport import memory

        rows = torch.arange(24.0)[:, None].expand(-1, 1 << 20)
        print(torch.equal(torch.cat(list(DataLoader(rows, 4, num_workers=2))), rows))
        memory._MFD_CLOEXEC = -1  # which the kernel refuses, so that shared memory is a file in /dev/shm
        tempfile.tempdir = {str(tmp_path)!r}
        print(torch.equal(torch.cat(list(DataLoader(rows, 4, num_workers=2))), rows))
    """
    mounts = 'mount -t tmpfs -o size=1m none /dev/shm && mount -t tmpfs -o size=1m none "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts, tmp_path, *script(source)]
    assert output_of(command) == "True\nTrue\n"
