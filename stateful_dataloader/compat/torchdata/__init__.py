"""Checkpoints that torchdata's `StatefulDataLoader` wrote."""

from .convert import convert_torchdata
from .read import TorchdataState, is_torchdata_loader, is_torchdata_state, read_torchdata_state

__all__ = ["TorchdataState", "convert_torchdata", "is_torchdata_loader", "is_torchdata_state", "read_torchdata_state"]
