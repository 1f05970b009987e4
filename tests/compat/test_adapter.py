"""`AllAdapters` passes every hook of `StateAdapter` on, so that a new library's adapter is never ignored."""

import inspect
from unittest import mock

import pytest
from torch.utils.data import ConcatDataset

from stateful_dataloader import DataLoader
from stateful_dataloader.engine.adapter import AllAdapters, StateAdapter

HOOKS = [name for name, value in vars(StateAdapter).items() if inspect.isfunction(value) and name != "__init__"]
ANSWERS = {
    "None": None,
    "bool": True,
    "int": 7,
    "str | None": "why",
    "dict[str, int]": {"path": 2},
    "dict[str, Any]": {"buffer": [2]},
    "tuple[int, ...] | None": (),
    "ShardOrders": ((1,),),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_reaches_an_adapter_between_two_that_keep_the_default(hook):
    signature = inspect.signature(getattr(StateAdapter, hook))
    arguments = range(len(signature.parameters) - 1)
    override = mock.Mock(return_value=ANSWERS[signature.return_annotation])
    kind = type("Overriding", (StateAdapter,), {hook: override})

    assert getattr(AllAdapters(None, [StateAdapter, kind, StateAdapter]), hook)(*arguments) == override.return_value
    override.assert_called_once_with(*arguments)
    assert getattr(AllAdapters(None, [StateAdapter]), hook)(*arguments) == getattr(StateAdapter(None), hook)(*arguments)


def test_a_concat_dataset_without_its_list_is_left_alone():
    class Own(ConcatDataset):
        __init__, __len__, __getitem__ = object.__init__, lambda self: 2, lambda self, index: index

    assert list(DataLoader(Own(), None)) == [0, 1]
