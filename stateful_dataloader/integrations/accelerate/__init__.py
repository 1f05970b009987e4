"""Exact resume through Accelerate's `save_state` and `load_state`."""

# prepared.py   `prepare`, the loader that it returns, and the file in which each process saves its position
# sharding.py   how a loader's data is split between the processes
# private.py    every use of Accelerate's private names

from .prepared import PreparedLoader, prepare

__all__ = ["PreparedLoader", "prepare"]
