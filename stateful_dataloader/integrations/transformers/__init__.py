"""Exact resume for Transformers' `Trainer`, without reading the epoch's earlier batches again."""

# trainer.py   `StatefulTrainer`, and the callback that keeps `Trainer`'s counts in line with the loader
# private.py   every use of Transformers' private names

from .trainer import StatefulTrainer

__all__ = ["StatefulTrainer"]
