"""TRL's trainers that generate a *rollout* of completions, and train on it for several steps, as GRPO does.

No checkpoint holds the rollout. A run that resumes before its last use generates a new one, from a later model.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

from ...errors import ResumeWarning


def warn_if_inside_one(trainer: Any) -> None:
    """Warn, at a save, if `trainer` has a rollout that later steps will still train on."""
    if not getattr(trainer, "_buffered_inputs", None):
        return
    accumulation = trainer.args.gradient_accumulation_steps
    batches = (getattr(trainer.args, "steps_per_generation", None) or accumulation) * getattr(
        trainer, "num_iterations", 1
    )
    if getattr(trainer, "_step", 0) % batches:
        warnings.warn(
            "A resume from this checkpoint will not be exact: later steps still train on the present rollout, which "
            f"no checkpoint holds. Make save_steps a multiple of {batches // math.gcd(batches, accumulation)}",
            ResumeWarning,
            stacklevel=2,
        )
