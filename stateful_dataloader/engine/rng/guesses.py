"""Tells the user when a resume has misjudged the training script's seeding.

After a load, `seeding.py` must guess whether a `torch.manual_seed` is the restarted script's start-up code, or is
meant to change the batches. What the script does next can show that the guess was wrong:

    loader.load_state_dict(state)      # The saved run seeded before each epoch, so the loader expects that again.
    for batch in loader: ...           # This run did not seed, so its batches may differ. A warning is logged.

Nothing here changes a batch.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...checkpoint.generators import Names, States
from ...errors import logger, warn_of_resume
from .seeding import Guess

_NONE: Names = frozenset()
_DRAWN_SINCE_LOAD = (
    "This state was saved before the loader's first batch, or just after seeding, and the program or another loader "
    "has drawn random numbers since the load. If the saved run drew there too, the batches now differ from its own. "
    "Save after a batch, and before you seed."
)
_TAKEN_FOR_START_UP = (
    "This resume was probably not exact. Its state is from the end of the first epoch, where the run's first seed is "
    "taken for the script's start-up, and the program has since seeded an epoch with it. Give each epoch a number of "
    "its own, or pass seed= to the loader."
)
_NO_HABIT = (
    "This resume may not have been exact. The program seeds before some epochs or steps and not others, or with one "
    "number again and again, so the loader cannot tell where the saved run would have. Do the start-up's seeding "
    "before the load, put any that is not meant for the data inside torch.random.fork_rng(), or pass seed=."
)


class GuessCheck(NamedTuple):
    """Tests what a resume assumed about the script's seeding (`guess`) against what the script then does.

    It is immutable: `at_epoch` and `after_batch` return an updated copy.
    """

    guess: Guess = Guess()
    is_first_batch: bool = False  # true from a load until its first batch is made
    wrong: dict[str, str] = {}  # noqa: RUF012 - the message to give, for each generator that `guess` got wrong
    drawn: Names = _NONE  # the generators that the sampler or the dataset has begun to draw from since the load
    # The generators that the script drew from between the load and the first batch, if the loader was to start from
    # their checkpointed states (see `StandIn`). Those states lack the script's draws, so the batches may differ.
    stale: Names = _NONE

    @property
    def has_doubts(self) -> bool:
        return bool(self.wrong or self.stale)

    def at_epoch(self, seeded: States, is_nested: bool) -> GuessCheck:
        """Test the guess as an epoch begins. `seeded` has the states that the script's seeding has just left.

        An epoch that begins while an older iterator is still open (`is_nested`) discards the guess untested.
        """
        guess = Guess() if is_nested else self.guess
        message = _TAKEN_FOR_START_UP if guess.was_at_first_end else _NO_HABIT
        return self._with(guess, guess.repeated_by(seeded, True), message)

    def after_batch(self, seeded: States, batches_before: int, seeded_before_epoch: Iterable[str]) -> GuessCheck:
        """Test the guess after a batch, before which the script had seeded the generators in `seeded`.

        Seeding before the first batch after a load proves little, since it may be the script's start-up code. So the
        guess is tested once more, at the next batch of the same kind: the first of an epoch, or one inside an epoch.
        """
        guess = self.guess
        if batches_before:
            missed = guess.before_step.difference(seeded) | guess.repeated_by(seeded, False)
            tested = guess._replace(before_step=_NONE)
        else:
            missed = guess.before_epoch.difference(seeded, seeded_before_epoch)
            tested = guess._replace(before_epoch=_NONE)
        return self._with(guess if self.is_first_batch else tested, missed)._replace(is_first_batch=False)

    def problem(self, used: Iterable[str], stand_ins: Iterable[str]) -> str | None:
        """Return a warning about a misjudged generator, or None if the batches depend on no such generator.

        `used` names the generators that the batches depend on. `stand_ins` names those that the loader copied from the
        checkpoint in place of the script's real generators.
        """
        used = self.drawn.union(used)
        messages = [self.wrong[name] for name in sorted(used.intersection(self.wrong))]
        if self.stale.intersection(used, stand_ins):
            messages.append(_DRAWN_SINCE_LOAD)
        return _TAKEN_FOR_START_UP if _TAKEN_FOR_START_UP in messages else next(iter(messages), None)

    def _with(self, guess: Guess, missed: Iterable[str], message: str = _NO_HABIT) -> GuessCheck:
        return self._replace(guess=guess, wrong=dict.fromkeys(missed, message) | self.wrong)


def report(problem: str) -> None:
    """Give a `ResumeWarning` if the resume was probably inexact, and only a log line if it may be harmless."""
    if problem == _TAKEN_FOR_START_UP:
        warn_of_resume(problem)
    else:
        logger.warning(problem)
