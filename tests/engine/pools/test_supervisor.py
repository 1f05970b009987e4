"""Every pool runs any handler, and the supervisor gets each request its reply."""

import os
import signal
import time
from typing import NamedTuple

import pytest

from stateful_dataloader.engine.messages import Reply, Task
from stateful_dataloader.engine.pools import (
    Cancellation,
    InlinePool,
    Supervisor,
    ThreadPool,
    TimedOut,
    Where,
    start_processes,
)


class Calling:
    """A handler whose tasks hold a function and its argument in place of indices."""

    def handle(self, request):
        function, argument = request.indices
        return Reply(request.worker, function(argument), samples=1)


class Callers(NamedTuple):
    size: int
    subject: object = None

    def make(self, numbers, where, cancellation):
        return [Calling() for _ in numbers]


POOLS = {
    "inline": lambda size: InlinePool(Callers(size).make(range(size), Where.INLINE, Cancellation())),
    "threads": lambda size: ThreadPool(Callers(size), 2, pytest.fail),
    "processes": lambda size: start_processes(Callers(size), 2, None),
}


@pytest.fixture
def supervise():
    made = []

    def make(kind, **options):
        made.append(Supervisor(POOLS[kind](3), 3, **options))
        return made[-1]

    yield make
    for supervisor in made:
        supervisor.close()


def die_unless_marked(mark):
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@pytest.mark.parametrize("kind", POOLS)
def test_each_worker_answers_its_own_tasks_in_order(supervise, kind):
    supervisor = supervise(kind)
    for number in range(6):
        supervisor.submit(Task(supervisor.least_busy_worker(), (str, number)))
    assert [supervisor.collect(worker)[1].batch for worker in (2, 2, 0, 1, 0, 1)] == list("250134")


def test_a_dead_process_is_sent_the_tasks_of_all_its_workers_again(supervise, tmp_path):
    restarts = []
    supervisor = supervise("processes", max_restarts=1, on_restart=lambda: restarts.append(1))
    supervisor.submit(Task(0, (die_unless_marked, tmp_path / "mark")))
    supervisor.submit(Task(2, (abs, -5)))
    assert [supervisor.collect(worker)[1].batch for worker in (2, 0)] == [5, "survived"]
    assert restarts == [1]


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_a_timeout_loses_nothing(supervise, kind):
    supervisor = supervise(kind)
    task = Task(1, (time.sleep, 0.5))
    supervisor.submit(task)
    with pytest.raises(TimedOut, match="worker 1"):
        supervisor.collect(None, timeout=0.01)
    assert supervisor.collect(None)[0] is task
