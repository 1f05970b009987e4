"""The Hypothesis machine again. The restarted job also has random delays, threads, a changing pool and kills."""

import contextlib
import dataclasses
import functools
import os
import signal

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule, run_state_machine_as_test

from stateful_dataloader.engine.tuning.sizing import PoolSizer
from stateful_dataloader.views import View
from tests import data
from tests.engine.tuning.support import doze
from tests.loader.test_properties import Lifetime
from tests.loader.test_properties import pytestmark as slow_and_never_warns
from tests.recipes import MAP_STYLE, ORDERS, recipes

pytestmark = [*slow_and_never_warns, pytest.mark.filterwarnings("ignore:threads_per_worker", "ignore:.*max_workers")]


def add_noise(sample):
    sample[-1] = data.noise()
    return sample


def mapped(kind, length, noisy):
    view = View(kind(length))
    return view.map(add_noise) if noisy else view


def delayed(kind):
    class Delayed(kind):
        def sample(self, *fields):
            doze(0.02 if os.urandom(1)[0] < 16 else 0.001)
            return super().sample(*fields)

    return Delayed


class HurriedLifetime(Lifetime):
    @initialize(choose=st.data())
    def start(self, choose):
        orders = tuple(ORDERS.keys() - {"dataset's generator"})
        recipe = choose.draw(recipes((0, 1, 2, 3), tuple(sorted(orders))).filter(lambda it: it.dataset in MAP_STYLE))
        kind = choose.draw(st.sampled_from([data.Numbers, data.Numbers, recipe.dataset]))
        wrap = (lambda kind: kind) if choose.draw(st.booleans()) else lambda kind: functools.partial(mapped, kind)
        recipe.length *= 3
        recipe.options["seed"] = choose.draw(st.sampled_from([11, 11, None]))
        options = {"threads_per_worker": choose.draw(st.sampled_from([1, 3, 8])), "max_worker_restarts": 999}
        if recipe.options["seed"] and recipe.options["num_workers"]:
            options["max_workers"] = choose.draw(st.sampled_from([5, None]))
        self.recipe = dataclasses.replace(recipe, dataset=wrap(delayed(kind)), options=recipe.options | options)
        self.begin(dataclasses.replace(recipe, dataset=wrap(kind)))

    @rule(which=st.integers(0, 4))
    def kill_a_worker(self, which):
        scheduler = self.broken.loader._StatefulDataLoader__manager.current._scheduler
        pids = scheduler._workers.pool.pids() if scheduler else []
        with contextlib.suppress(ProcessLookupError):
            if pids:
                os.kill(pids[which % len(pids)], signal.SIGKILL)


def resize_at_random(sizer, usage, cores, are_threads):
    least, most = sizer._bounds
    sizer.size = least + os.urandom(1)[0] % (most - least + 1)


@pytest.mark.forks
@pytest.mark.timeout(3600 if settings().max_examples > 100 else 300)
def test_no_batch_and_no_order_depends_on_timing(monkeypatch):
    monkeypatch.setattr(PoolSizer, "is_enough", lambda sizer, usage: True)
    monkeypatch.setattr(PoolSizer, "decide", resize_at_random)
    run_state_machine_as_test(HurriedLifetime, settings=settings(max_examples=settings().max_examples // 2))
