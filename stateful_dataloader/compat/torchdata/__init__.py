"""Loading the checkpoints that torchdata's `StatefulDataLoader` wrote. torchdata itself is not needed.

`read.py` validates such a state and reads it into one record. `convert.py` turns that record into our own checkpoint.
"""

from .convert import convert_torchdata
from .read import TorchdataState, is_replaced_by, is_torchdata_loader, is_torchdata_state, read_torchdata_state

__all__ = [
    "TorchdataState",
    "convert_torchdata",
    "is_replaced_by",
    "is_torchdata_loader",
    "is_torchdata_state",
    "read_torchdata_state",
]
