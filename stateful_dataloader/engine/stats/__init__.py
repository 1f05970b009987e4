"""Where a loader's time goes, and what to do about it."""

from .figures import Latency, Setup, SlowSample, Stats, WorkerStats, setup_of
from .meter import Meter

__all__ = ["Latency", "Meter", "Setup", "SlowSample", "Stats", "WorkerStats", "setup_of"]
