"""Makes all processes log, evaluate and save together, when they do so by epochs and have unequal shares.

Each process begins its next epoch as soon as its own share runs out, so that none waits and no sample is dropped. But
logging, evaluating and saving need every process at once. So they happen at the step on which the last process
finishes the epoch. With shares of 3 and 5 steps, that is after steps 5, 10 and so on.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers import TrainingArguments as Arguments

from ...distributed.groups import Collectives
from ..accelerate.prepared import PreparedLoader
from ..accelerate.sharding import shards_itself
from . import private

# The flag of `TrainerControl` for each thing that can be done by epochs, by the argument that asks for that.
_FLAGS = {"logging_strategy": "should_log", "eval_strategy": "should_evaluate", "save_strategy": "should_save"}
_UNEQUAL_STEPS = (
    "the processes would stop after different numbers of steps, from {0} to {1}, since their shares of an epoch are "
    "unequal. Pass max_steps in place of num_train_epochs"
)


class EpochEnds(TrainerCallback):
    """Moves the by-epoch flags that Transformers' own callback sets to a step on which all processes agree."""

    _prepared: PreparedLoader
    _collectives: Collectives

    def __init__(self) -> None:
        self._flags: list[str] = []  # the flags to move; empty if the processes cannot get out of step
        self._finished = 0  # how many epochs every process had finished at the last step
        self._all_end_here = False  # whether that step ended an epoch on every process

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        prepared = private.training_loader(state, kwargs["train_dataloader"])
        assert isinstance(prepared, PreparedLoader)
        self._prepared = prepared
        self._flags = []
        if args.world_size == 1 or not shards_itself(prepared.loader, args.world_size):
            return
        self._collectives = Collectives(None)
        fewest, negated_most = self._collectives.reduce([state.max_steps, -state.max_steps], dist.ReduceOp.MIN)
        if fewest != -negated_most:
            raise ValueError(_UNEQUAL_STEPS.format(fewest, -negated_most))
        self._flags = [flag for strategy, flag in _FLAGS.items() if getattr(args, strategy) == "epoch"]
        if self._flags:
            self._compare()

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not self._flags:
            return
        before = self._finished
        self._compare()
        if self._finished > before and not (self._all_end_here or control.should_training_stop):
            for flag in self._flags:
                setattr(control, flag, flag != "should_evaluate" or (args.eval_delay or 0) <= self._finished)

    def on_epoch_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not (self._all_end_here or control.should_training_stop):
            for flag in self._flags:
                setattr(control, flag, False)

    def _compare(self) -> None:
        position = self._prepared._position
        ends_here = int(position.in_epoch and not position.ahead)
        self._finished, all_end_here = self._collectives.reduce(
            [position.epoch + ends_here, ends_here], dist.ReduceOp.MIN
        )
        self._all_end_here = bool(all_end_here)
