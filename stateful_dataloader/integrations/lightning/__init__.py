"""Exact resume for Lightning's `Trainer.fit`, in the packages `lightning` and `pytorch_lightning`."""

# callback.py   `ExactResume`: tracks the latest point that can be resumed from, saves it and goes back to it
# automatic.py  the `ExactResume` that joins a trainer without being passed
# loaders.py    which training loaders it accepts, and what `in_step(loader)` needs under Lightning
# private.py    every use of Lightning's private names

from .callback import ExactResume

__all__ = ["ExactResume"]
