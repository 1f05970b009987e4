"""Tells the user when a resume has misjudged the training script's seeding.

After a load, `seeding.py` must guess whether a `torch.manual_seed` is the script's start-up or is meant for the data.
What the script does next can show that the guess was wrong:

    loader.load_state_dict(state)      # The saved run had seeded before each of its epochs, so that is expected.
    for batch in loader: ...           # This run did not, and may now differ from the unbroken one. That is logged.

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
    """A resume's `guess`, and the evidence against it so far. Each method returns an updated copy."""

    guess: Guess = Guess()
    is_first_batch: bool = False  # true from a load until its first batch is made
    wrong: dict[str, str] = {}  # noqa: RUF012 - the message to give, for each generator that `guess` got wrong
    drawn: Names = _NONE  # the generators that the sampler or the dataset has begun to draw from since the load
    # The generators that the script has drawn from since the load, while the data is to start from their saved states
    # (see `StandIn`). Those states lack the script's draws.
    stale: Names = _NONE

    @property
    def has_doubts(self) -> bool:
        return bool(self.wrong or self.stale)

    def at_epoch(self, seeded: States, is_nested: bool) -> GuessCheck:
        """Test the guess as an epoch begins. `seeded` has the states that the script's seeding has just left.

        An epoch that begins while an older iterator is still open (`is_nested`) is no test, and ends the guessing.
        """
        guess = Guess() if is_nested else self.guess
        message = _TAKEN_FOR_START_UP if guess.was_at_first_end else _NO_HABIT
        return self._with(guess, guess.repeated_by(seeded, True), message)

    def after_batch(self, seeded: States, batches_before: int, seeded_before_epoch: Iterable[str]) -> GuessCheck:
        """Test the guess after a batch, before which the script had seeded the generators in `seeded`.

        A match at the first batch after a load proves little, since the script's start-up may have seeded there. So the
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
        """Return what to tell the user, or None if no generator in doubt is among those that the batches have `used`.

        `stand_ins` names the generators for which the data has started from the saved states.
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
