"""A hook counts only if a class defines it, and no subclass has overridden the method that it describes."""

import ast

from torch.utils.data import DistributedSampler

from stateful_dataloader import ShardedStream, protocols
from stateful_dataloader.sampler import PermutationSampler, StatefulDistributedSampler
from stateful_dataloader.views import View
from tests.support import ROOT


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def overriding(kind, method=None):
    return type("Mine", (kind,), {method: lambda self: None} if method else {})


def test_a_wrapper_that_forwards_attributes_declares_nothing():
    stream, view, sampler = ShardedStream(range, [1]), View(range(3)), PermutationSampler(3)
    hooks = [
        (protocols.sharding_of, stream),
        (protocols.reports_progress, iter(stream)),
        (protocols.loops_over_items, view),
        (protocols.computes_order, sampler),
        (protocols.counts_indices, sampler),
    ]
    assert [(bool(has(value)), bool(has(Forwarding(value)))) for has, value in hooks] == [(True, False)] * 5


def test_a_subclass_keeps_a_hook_until_it_overrides_the_method_that_it_describes():
    assert protocols.sharding_of(overriding(ShardedStream)(range, [1]))
    assert not protocols.sharding_of(overriding(ShardedStream, "__iter__")(range, [1]))
    assert not protocols.computes_order(overriding(PermutationSampler, "__iter__")(3))
    assert not protocols.counts_indices(overriding(PermutationSampler, "state_dict")(3))
    for method, is_torchs in [(None, True), ("__iter__", False)]:
        sampler = overriding(StatefulDistributedSampler, method)(range(4), 2, 0)
        assert (protocols.order_of(sampler) is DistributedSampler.__iter__) == is_torchs


def test_every_class_says_what_it_is_and_nothing_reads_a_stack_frame():
    for file in (ROOT / "stateful_dataloader").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            assert not isinstance(node, ast.ClassDef) or ast.get_docstring(node), (file, node.name)
            assert getattr(node, "attr", "") not in ("_getframe", "currentframe", "f_back", "f_locals"), file
