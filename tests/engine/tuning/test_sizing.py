"""How many workers `max_workers` settles on, for simulated work, and the limits that it reads."""

import pytest

from stateful_dataloader.engine.tuning import sizing
from stateful_dataloader.engine.tuning.sizing import PoolSizer, Usage


def sizes(computing, waiting, step, cores=2, served=999, sizer=None, seconds=60):
    """A server takes `served` requests at a time."""
    sizer = sizer or PoolSizer()
    sizer.bound(2, 32)
    found = []
    for _ in range(seconds):
        blocked = waiting * max(1, sizer.size / served)
        busy = max(computing + blocked, computing * sizer.size / cores)
        elapsed = max(step, busy / sizer.size)
        count = round(1 / elapsed)
        sizer.decide(
            Usage(count, *(count * each for each in (elapsed, elapsed - step, busy, computing, blocked))), cores
        )
        found.append(sizer.size)
    return found


def test_waiting_work_gets_all_the_workers_in_two_steps():
    assert sizes(0.001, 0.3, 0.0001)[:3] == [8, 32, 32]


@pytest.mark.parametrize(("cores", "expected"), [(1, 2), (2, 2), (2.5, 2), (6, 6)])
def test_computing_work_gets_one_for_each_core(cores, expected):
    assert max(sizes(0.05, 0.002, 0.0001, cores)) == expected


def test_mixed_work_gets_as_many_as_fill_the_cores():
    assert set(sizes(0.02, 0.1, 0.0001)[2:]) <= set(range(12, 17))


def test_a_slow_model_gets_as_many_as_keep_up_with_it():
    assert 10 <= sizes(0.001, 0.3, 0.03)[-1] <= 14
    assert set(sizes(0.001, 0.3, 0.5)) == {2}


def test_growth_that_a_server_cannot_serve_is_undone_and_seldom_tried_again():
    found = sizes(0.001, 0.1, 0.0001, served=2, seconds=300)
    assert found.count(2) >= 294


def test_the_pool_shrinks_once_the_model_is_slower_but_not_for_one_pause():
    sizer = PoolSizer()
    sizes(0.001, 0.3, 0.0001, sizer=sizer)
    sizer.decide(Usage(32, 600.0, 0.0, 9.6, 0.03, 9.57), 2)
    assert sizer.size == 32
    assert sizes(0.001, 0.3, 0.1, sizer=sizer)[-1] == 4


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_the_tightest_limit_of_the_groups_above_a_process_counts(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/job\n",
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/memory.max": "5000\n",
        "sys/fs/cgroup/pod/memory.current": "4000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 3000\ninactive_file 700\n",
        "sys/fs/cgroup/pod/job/memory.max": "max\n",
        "sys/fs/cgroup/pod/job/memory.current": "10\n",
    }
    assert (sizing.usable_cores(machine(tmp_path, files)), sizing.free_memory(tmp_path)) == (0.5, 1700)


def test_the_first_version_of_control_groups_is_read_too(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "25000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "800\n",
    }
    assert (sizing.usable_cores(machine(tmp_path, files)), sizing.free_memory(tmp_path)) == (0.25, 100)


def test_a_system_that_says_nothing_sets_no_limit(tmp_path):
    assert sizing.usable_cores(tmp_path) >= 1
    assert sizing.free_memory(tmp_path) is None
