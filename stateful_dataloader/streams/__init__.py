"""Data too large to index: a stream over shards, and readers for line-based files."""

from .lines import JsonLines, TextLines
from .sharded import ShardedStream

__all__ = ["JsonLines", "ShardedStream", "TextLines"]
