"""How worker processes start, run and end, in both the Linux pool and the portable pool."""

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import textwrap
import threading
import time
import traceback

import psutil
import pytest
import torch

from stateful_dataloader import StatefulDataLoader, nodes
from tests import data
from tests.engine.test_faults import sabotaged, start
from tests.engine.test_signals import is_gone, job
from tests.support import ENVIRONMENT, epochs, eventually, output_of, plain, run, script, take

pytestmark = pytest.mark.slow

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True, params=["auto", "portable"])
def transport(request, monkeypatch):
    monkeypatch.setenv("STATEFUL_DATALOADER_TRANSPORT", request.param)
    monkeypatch.setitem(ENVIRONMENT, "STATEFUL_DATALOADER_TRANSPORT", request.param)
    return request.param


def program(tmp_path, source, *arguments):
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    return [sys.executable, tmp_path / "train.py", *arguments]


def test_only_the_fast_pool_uses_shared_memory(transport):
    batch = next(iter(StatefulDataLoader(torch.ones(4, 50_000), 2, num_workers=1)))
    regions = psutil.Process().memory_maps(grouped=False)
    [region] = [each for each in regions if batch.data_ptr() in range(*(int(a, 16) for a in each.addr.split("-")))]
    assert ("memfd" in region.path) == (transport == "auto")


def test_an_unknown_transport_is_named(monkeypatch):
    monkeypatch.setenv("STATEFUL_DATALOADER_TRANSPORT", "pigeon")
    with pytest.raises(ValueError, match=r"STATEFUL_DATALOADER_TRANSPORT.*pigeon"):
        iter(StatefulDataLoader(range(4), num_workers=1))


@pytest.mark.parametrize("number", [signal.SIGURG, signal.SIGWINCH, signal.SIGCHLD, signal.SIGCONT, signal.SIGPIPE])
def test_a_stray_signal_that_is_harmless_under_torch_is_harmless(number):
    class Signalling(data.Numbers):
        def __getitem__(self, index):
            os.kill(os.getpid(), number)
            return index

    loader = StatefulDataLoader(Signalling(8), 4, num_workers=1)
    assert (plain(loader), loader.stats().restarts) == ([[0, 1, 2, 3], [4, 5, 6, 7]], 0)


def test_a_dead_worker_does_not_kill_a_trainer_whose_sigpipe_is_at_its_default():
    source = """
        import multiprocessing, signal, time
        from stateful_dataloader import DataLoader

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        batches = iter(DataLoader(range(40), None, num_workers=2))
        first = next(batches)
        time.sleep(0.3)
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
        print([first, *batches] == list(range(40)))
    """
    assert output_of(script(source)) == "True\n"


SIGNALLED = """
    import multiprocessing, os, signal, sys, time

    if __name__ != "__main__" and multiprocessing.current_process().name != "MainProcess":
        os.killpg(0, signal.SIGTERM)  # while this worker is importing

    from stateful_dataloader import DataLoader

    class Pids:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            time.sleep(0.25)
            return os.getpid()

    if __name__ == "__main__":
        signal.signal(signal.SIGTERM, lambda *_: None)
        loader, pids = DataLoader(Pids(), None, num_workers=1, multiprocessing_context=sys.argv[1]), set()
        for pid in loader:
            pids.add(pid)
            os.killpg(0, signal.SIGTERM)
        print(len(pids), loader.stats().restarts, flush=True)
        batches = iter(loader)
        pid = next(batches)
        os.killpg(0, signal.SIGTERM)
        os.kill(pid, signal.SIGKILL)
        print(len(list(batches)), loader.stats().restarts)
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_sigterm_to_the_job_costs_no_worker_and_a_real_death_is_still_noticed(method, tmp_path):
    with job(program(tmp_path, SIGNALLED, method)) as trainer:
        output, errors = trainer.communicate(timeout=150)
        assert output == "1 0\n5 1\n", errors


FAILS_AT_IMPORT = """
    import multiprocessing, os, sys, time

    if __name__ != "__main__" and multiprocessing.current_process().name != "MainProcess":
        print(os.getpid(), flush=True)
        time.sleep(float(sys.argv[2]))
        os._exit(3)

    if __name__ == "__main__":
        import signal
        from stateful_dataloader import DataLoader

        signal.signal(signal.SIGINT, signal.default_int_handler)
        multiprocessing.set_forkserver_preload([])  # or newer Pythons import this in the server, not the worker
        list(DataLoader(list(range(500_000)), num_workers=1, multiprocessing_context=sys.argv[1]))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_dies_at_import_is_reported_however_large_the_dataset(method, tmp_path):
    result = run(program(tmp_path, FAILS_AT_IMPORT, method, "0"))
    assert result.returncode == 1
    assert "exited with code 3" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_ctrl_c_ends_a_start_that_hangs(method, tmp_path):
    with job(program(tmp_path, FAILS_AT_IMPORT, method, "600")) as trainer:
        worker = int(trainer.stdout.readline())
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.wait(timeout=30) == -signal.SIGINT
        assert eventually(lambda: is_gone(worker))


def test_what_a_datasets_module_does_at_import_does_not_undo_a_spawned_workers_set_up(tmp_path, monkeypatch):
    source = """
        import os, signal, torch

        if os.environ["IMPORTED_FIRST_BY"] != str(os.getpid()):
            torch.set_num_threads(2)
            signal.signal(signal.SIGTERM, lambda *_: os._exit(1))

        def report(batch):
            signal.raise_signal(signal.SIGTERM)
            return torch.get_num_threads()
    """
    (tmp_path / "meddling.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("IMPORTED_FIRST_BY", str(os.getpid()))
    monkeypatch.delitem(sys.modules, "meddling", raising=False)
    options = {"collate_fn": importlib.import_module("meddling").report, "multiprocessing_context": "spawn"}
    assert list(StatefulDataLoader([0], num_workers=1, max_worker_restarts=0, **options)) == [1]


def test_a_worker_that_ends_while_another_is_awaited_leaves_no_descriptor():
    class Uneven(data.Numbers):
        def __getitem__(self, index):
            if index == 0:
                threading.Thread(target=time.sleep, args=(0.2,)).start()
            time.sleep(5 * (index == 3))
            return index

    gc.collect()
    before = psutil.Process().num_fds()
    with StatefulDataLoader(Uneven(4), num_workers=2) as loader:
        iterator = iter(loader)
        take(iterator, 3)
    assert eventually(lambda: psutil.Process().num_fds() <= before)


class Caching(data.Numbers):
    """Writes a file for each sample in a background thread, once the test has created the file `go`."""

    def __init__(self, folder):
        super().__init__(4)
        self.folder = folder

    def __getitem__(self, index):
        threading.Thread(target=self.write, args=(index,)).start()
        return index

    def write(self, index):
        if eventually((self.folder / "go").exists, 60):
            time.sleep(1)
            (self.folder / f"{index}.cached").touch()


def test_workers_finish_background_writes_after_an_epoch_and_the_trainer_does_not_wait(tmp_path):
    iterator, workers = start(StatefulDataLoader(Caching(tmp_path), num_workers=2))
    assert len(plain(iterator)) == 4
    (tmp_path / "go").touch()
    assert eventually(lambda: not any(worker.is_running() for worker in workers))
    assert len(list(tmp_path.glob("*.cached"))) == 4


def test_background_work_that_never_ends_is_cut_off(tmp_path):
    iterator, workers = start(StatefulDataLoader(Caching(tmp_path), num_workers=2))
    plain(iterator)
    assert all(worker.is_running() for worker in workers)
    assert eventually(lambda: not any(worker.is_running() for worker in workers), 30)


@pytest.mark.parametrize("persistent", [False, True])
def test_background_writes_are_finished_when_the_program_ends(persistent, tmp_path):
    source = f"""
        from pathlib import Path
        from stateful_dataloader import DataLoader
        from tests.engine.pools.test_processes import Caching

        folder = Path({str(tmp_path)!r})
        loader = DataLoader(Caching(folder), num_workers=2, persistent_workers={persistent})
        list(loader)
        (folder / "go").touch()
    """
    output_of(script(source))
    assert len(list(tmp_path.glob("*.cached"))) == 4


def test_a_worker_that_is_left_in_mid_sample_finishes_it_before_the_next_epoch_begins(tmp_path):
    lock = FORK.Lock()

    class Slow(data.Numbers):
        def __getitem__(self, index):
            path = tmp_path / str(index)
            if not path.exists():
                with lock, path.open("w") as file:
                    print("head", end="", file=file, flush=True)
                    time.sleep(1.5 * (index == 1))
                    print("tail", end="", file=file)
            return path.read_text()

    loader = StatefulDataLoader(Slow(3), None, num_workers=1, timeout=20)
    for _ in loader:
        assert eventually((tmp_path / "1").exists)
        break
    assert list(loader) == ["headtail"] * 3


def test_close_ends_a_worker_that_is_stuck_in_a_sample():
    loader = StatefulDataLoader(sabotaged(data.Numbers, threading.Event().wait, at=1), num_workers=1)
    iterator, [worker] = start(loader)
    next(iterator)
    loader.close()
    assert not worker.is_running()


def in_forked_child(function):
    """Call `function` in a forked child, and return its result."""
    receiver, sender = FORK.Pipe(duplex=False)
    child = FORK.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (data.Rewinding, {}),
        (data.Counting, {}),
        (data.Rewinding, {"device": "cpu"}),
        (data.Counting, {"worker_method": "thread"}),
    ],
)
@pytest.mark.parametrize("batches", [2, 99])
def test_a_persistent_loader_goes_on_in_a_forked_child_as_in_its_parent(kind, batches, options):
    with StatefulDataLoader(kind(20), 2, num_workers=2, persistent_workers=True, **options) as loader:
        iterator = iter(loader)
        take(iterator, batches)

        def go_on():
            return plain(iterator), epochs(loader, 2)

        assert in_forked_child(go_on) == go_on()
        assert loader.stats().restarts == 0


def test_a_pipeline_goes_on_in_a_forked_child():
    pipeline = nodes.ParallelMapper(nodes.IterableWrapper(range(20)), abs, 2, method="process")
    assert next(pipeline) == 0
    assert in_forked_child(lambda: list(pipeline)) == list(pipeline) == list(range(1, 20))


def is_in_our_start(frame):
    """Whether the frame is inside `start_processes`, but not in the standard library, which leaks if interrupted."""
    for at, _ in traceback.walk_stack(frame):
        if at.f_globals.get("__name__", "").startswith(("multiprocessing", "threading", "enum")):
            return False
        if at.f_code.co_name == "start_processes":
            return True
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C can land in a finalizer.
def test_ctrl_c_anywhere_in_the_start_of_a_worker_leaks_nothing():
    trainer = os.getpid()

    def begin(calls):
        def interrupt(frame, event, argument):
            nonlocal calls
            if event in ("call", "c_return") and is_in_our_start(frame) and os.getpid() == trainer:
                calls -= 1
                if not calls:
                    raise KeyboardInterrupt

        with StatefulDataLoader(range(2), num_workers=1) as loader, contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                iter(loader)
            finally:
                sys.setprofile(None)
        return calls

    def resources():
        gc.collect()
        multiprocessing.active_children()
        return psutil.Process().num_fds(), len(psutil.Process().children()), threading.active_count()

    plain(StatefulDataLoader(range(2), num_workers=1))  # so that no import is counted
    calls = -begin(-1)
    before = resources()
    assert calls > 50
    for call in range(1, calls):
        begin(call)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
    assert eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True))), (
        resources(),
        before,
    )


def exit_slowly(worker):
    atexit.register(time.sleep, 1)


def test_a_spawned_worker_whose_interpreter_is_slow_to_exit_is_gone_when_the_loop_ends():
    before = set(multiprocessing.active_children())
    loader = StatefulDataLoader(range(2), num_workers=1, worker_init_fn=exit_slowly, multiprocessing_context="spawn")
    assert plain(loader) == [[0], [1]]
    assert set(multiprocessing.active_children()) <= before
