"""Exact resume for Transformers' `Trainer`, without reading the epoch's earlier batches again."""

# trainer.py      `StatefulTrainer`, and the callback that keeps `Trainer`'s counts in line with the loader
# epoch_ends.py   logging, evaluating and saving by epochs, if the processes have unequal shares
# rollouts.py     a warning for a checkpoint that lacks one of TRL's rollouts
# private.py      every use of Transformers' private names

from .trainer import StatefulTrainer

__all__ = ["StatefulTrainer"]
